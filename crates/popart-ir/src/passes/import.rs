//! Turns a model into IR, for given input shapes.

use indexmap::IndexSet;
use poplar_sim::DType;

use crate::ir::{Ir, Origin, Packing, Type};
use crate::ops::import::{Names, Settings, Sizing, import_nodes, on_device};
use crate::{Array, Model, Result, VirtualGraphMode};

/// Gives IR that has no outputs yet. `shapes` has the shape of each of the model's inputs, `given` is consulted if an
/// input's value decides a shape, and when training, `weights` names the initializers that are not constant.
pub(crate) fn import(
    model: &Model,
    shapes: &[Vec<usize>],
    given: &[(&str, Array)],
    weights: Option<&IndexSet<String>>,
    mode: VirtualGraphMode,
    parts: usize,
    sizing: Option<&Sizing>,
) -> Result<(Ir, Names)> {
    let (mut ir, mut names) = (Ir::default(), Names::default());
    for (input, shape) in model.inputs().iter().zip(shapes) {
        let ty =
            Type::new(input.element_type.map_or(DType::F32, |declared| on_device(&mut ir, declared)), shape);
        names.insert(&input.name, ir.add_value(&input.name, ty, Origin::Input));
    }
    let placement = (mode != VirtualGraphMode::Off).then_some(model.0.placement);
    let is_training = weights.is_some();
    let settings = Settings {
        opset: model.0.opset,
        placement,
        is_training,
        is_evaluating: model.0.is_evaluated,
        parts,
        given,
        past: None,
        sizing,
    };
    let names = add_model(&mut ir, model, names, weights, settings)?;
    Ok((ir, names))
}

/// Adds a model's initializers and nodes. `names` has its inputs, and comes back with all its tensors.
pub(super) fn add_model(
    ir: &mut Ir,
    model: &Model,
    mut names: Names,
    weights: Option<&IndexSet<String>>,
    settings: Settings<'_>,
) -> Result<Names> {
    for (name, array) in &model.0.initializers {
        let values = array.to_device(on_device(ir, array.element_type()))?;
        let ty = Type::new(values.dtype(), values.shape());
        let is_weight = weights.is_some_and(|weights| weights.contains(name));
        let origin = if is_weight { Origin::Weight(values) } else { Origin::Constant(values) };
        let source = ir.add_value(name, ty, origin);
        ir[source].packing = model.0.masks.get(name).map(|mask| Packing::dense(name, mask));
        names.insert(name, source);
    }
    import_nodes(ir, names, &model.0.nodes, settings)
}
