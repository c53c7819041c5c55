//! Turns a model into IR, for given input shapes.

use indexmap::IndexSet;
use poplar_sim::{DType, ensure};

use crate::ir::{Ir, Origin, Type};
use crate::ops::import::{Names, Settings, import_nodes, on_device};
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
) -> Result<(Ir, Names)> {
    let (mut ir, mut names) = (Ir::default(), Names::default());
    for (input, shape) in model.inputs().iter().zip(shapes) {
        let ty =
            Type::new(input.element_type.map_or(DType::F32, |declared| on_device(&mut ir, declared)), shape);
        names.insert(&input.name, ir.add_value(&input.name, ty, Origin::Input));
    }
    for (name, array) in &model.0.initializers {
        let values = array.to_device(on_device(&mut ir, array.element_type()))?;
        let (ty, origin) = (
            Type::new(values.dtype(), values.shape()),
            if weights.is_some_and(|weights| weights.contains(name)) {
                Origin::Weight
            } else {
                Origin::Constant
            },
        );
        names.insert(name, ir.add_value(name, ty, origin(values)));
    }
    let placement = (mode != VirtualGraphMode::Off).then_some(model.0.placement);
    let settings = Settings { opset: model.0.opset, placement, is_training: weights.is_some(), parts, given };
    let names = import_nodes(&mut ir, names, &model.0.nodes, settings)?;
    for output in model.outputs() {
        ensure!(
            names.contains(&output.name),
            format!("output `{}`", output.name),
            "is a sequence, which cannot be returned"
        );
    }
    Ok((ir, names))
}
