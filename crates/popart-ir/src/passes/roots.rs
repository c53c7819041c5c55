//! Marks what a run must produce: anchors, the loss, and the gradients of weights.

use poplar_sim::ensure;
use rustc_hash::FxHashMap;

use crate::ir::{Ir, Origin, Output, Sink, ValueId};
use crate::ops::import::Names;
use crate::{AnchorKind, Array, ElementType, GRADIENT_PREFIX, Model, Result, SessionOptions};

pub(super) fn add(
    ir: &mut Ir,
    names: &mut Names,
    model: &Model,
    options: &SessionOptions,
    given: &[(&str, Array)],
) -> Result<()> {
    options.data_flow.validate()?;
    let mut defaults: Vec<_> = model.outputs().iter().map(|output| &*output.name).collect();
    if let Some(training) = &options.training {
        let measures = training.loss.import(ir, names, model, given, training.is_evaluating)?;
        measures.iter().for_each(|&(name, value)| names.insert(name, value));
        defaults = measures.iter().map(|&(name, _)| name).collect();
        if !training.is_evaluating {
            add_updates(ir, measures[0]);
        }
    }

    let mut anchors: Vec<_> = options.data_flow.anchors().collect();
    if anchors.is_empty() {
        anchors.extend(defaults.into_iter().map(|name| (name, AnchorKind::All)));
    }
    for name in &options.data_flow.extras {
        if anchors.iter().all(|(anchored, _)| anchored != name) {
            anchors.push((name, AnchorKind::All));
        }
    }
    let infos = model.outputs().iter().chain(model.inputs());
    let declared: FxHashMap<_, _> = infos.map(|info| (&*info.name, info.element_type)).collect();
    let mut tensors = Vec::new();
    for (name, kind) in anchors {
        tensors.extend(names.elements(name)?.into_iter().map(|element| (element, kind)));
    }
    for (name, kind) in tensors.iter().map(|(name, kind)| (&**name, *kind)) {
        let differentiated = name.strip_prefix(GRADIENT_PREFIX).filter(|_| !names.contains(name));
        let place = format!("anchor `{name}`");
        let tensor = differentiated.unwrap_or(name);
        let seems_a_gradient = differentiated.is_none() && name.starts_with("Gradient");
        let hint = if seems_a_gradient {
            format!(" (a gradient's name begins with `{GRADIENT_PREFIX}`)")
        } else {
            String::new()
        };
        let value = names.get("tensor", tensor).map_err(|error| error.within(format!("{place}{hint}")))?;
        let dtype = ir[value].ty.dtype;
        ensure!(
            differentiated.is_none() || options.training.is_some(),
            place,
            "is a gradient, but nothing is being trained"
        );
        ensure!(
            differentiated.is_none() || dtype.is_real(),
            place,
            "is the gradient of {dtype}, which has none"
        );
        ensure!(
            kind != AnchorKind::Sum || dtype != poplar_sim::DType::Bool,
            place,
            "holds bools, which cannot be summed"
        );

        let declared = declared.get(tensor).copied().flatten();
        let element_type = declared
            .or(model.0.initializers.get(tensor).map(Array::element_type))
            .unwrap_or(ElementType::from(dtype));
        ensure!(
            element_type.on_device() == dtype,
            format!("output `{tensor}`"),
            "is declared as {element_type}, but is {dtype}"
        );
        ir.add_output(Output {
            wants_gradient: differentiated.is_some(),
            ..Output::new(name, value, Sink::Anchor(kind, element_type))
        });
    }
    Ok(())
}

fn add_updates(ir: &mut Ir, (name, loss): (&str, ValueId)) {
    ir.add_output(Output::new(name, loss, Sink::Loss));
    for weight in ir.value_ids() {
        if matches!(ir[weight].origin, Origin::Weight(_)) && !ir.is_assigned(weight) {
            let update = Output::new(&ir[weight].name, weight, Sink::Update(weight));
            ir.add_output(Output { wants_gradient: true, ..update });
        }
    }
}
