//! Adds the gradients of the loss.

use poplar_sim::{DType, Data, ensure};
use popops::arg;

use crate::ir::{Ir, Origin, Output, Provenance, Sink, Type, ValueId};
use crate::ops::{Emit, backpropagate};
use crate::training::update::{LOSS_SCALE, MAX_LOSS_SCALE};
use crate::{Array, GRADIENT_PREFIX, Result};

/// Adds the gradients that the IR's outputs ask for, and points those outputs at them.
///
/// The loss's own gradient is `loss_scaling`, or without one a scale that the host sets. Every other is that many times
/// too large.
pub(crate) fn differentiate(ir: &mut Ir, loss_scaling: Option<f32>) -> Result<()> {
    let Some(loss) = ir.outputs().iter().find(|output| output.sink == Sink::Loss).map(|output| output.value)
    else {
        return Ok(());
    };
    let (name, ty) = (ir[loss].name.clone(), ir[loss].ty.clone());
    ensure!(ty.dtype.is_real() && ty.len() == 1, format!("loss `{name}`"), "must be one float, but is {ty}");

    let forward = ir.schedule_for([loss]);
    let wanted =
        ir.outputs().iter().filter(|output| output.wants_gradient).map(|output| output.value).collect();
    let seed_name = format!("{GRADIENT_PREFIX}{name}");
    let (seed, automatic) = match loss_scaling {
        Some(scale) => (ir.add_constant(&seed_name, fixed_scale(scale, &ty)?), None),
        None => {
            let first = Origin::Weight(Data::scalar(MAX_LOSS_SCALE));
            let scale = ir.add_value(LOSS_SCALE, Type::new(DType::F32, &[]), first);
            let emit = &mut beside(ir, loss, &seed_name);
            let narrow = emit.cast(scale, ty.dtype)?;
            (emit.reshaped(narrow, &ty.shape)?, Some(scale))
        }
    };
    let mut sums = backpropagate(ir, &forward, wanted, &[(loss, seed)])?;

    for mut output in ir.take_outputs(0).into_iter().filter(|output| output.sink != Sink::Loss) {
        if std::mem::take(&mut output.wants_gradient) {
            let Type { dtype, shape } = ir[output.value].ty.clone();
            output.value = match sums.total(ir, output.value)? {
                Some(gradient) => gradient,
                // A weight that the loss does not depend on is left as it is.
                None if matches!(output.sink, Sink::Update(_)) => continue,
                None => ir.add_constant(&output.name, Data::zeros(dtype, &shape)?),
            };
            if let (Some(scale), Sink::Anchor(..)) = (automatic, output.sink) {
                let wide = if dtype == DType::F64 { dtype } else { DType::F32 };
                let unscaled = arg(0).cast(wide) / arg(1).cast(wide);
                output.value =
                    beside(ir, output.value, &output.name).map(unscaled, &[output.value, scale])?;
            }
        }
        ir.add_output(output);
    }
    Ok(())
}

fn fixed_scale(scale: f32, loss: &Type) -> Result<Data> {
    let values = Array::from(Data::scalar(scale)).to_device(loss.dtype)?.reshape(&loss.shape)?;
    let is_exact = |held: &f64| (held / f64::from(scale) - 1.0).abs() < 1e-3;
    ensure!(
        Array::from(values.clone()).to_f64().iter().all(is_exact),
        "loss scaling",
        "{scale} is not a value of {}",
        loss.dtype
    );
    Ok(values)
}

/// For nodes of the backward pass on the IPU of `value`.
fn beside<'a>(ir: &'a mut Ir, value: ValueId, name: &str) -> (&'a mut Ir, Provenance) {
    let provenance =
        Provenance { name: name.into(), ipu: ir.home(value), is_backward: true, ..Provenance::default() };
    (ir, provenance)
}

/// Lets each term of a weight's gradient be added up by itself, where and when it arises.
pub(crate) fn separate_terms(ir: &mut Ir) {
    for output in ir.take_outputs(0) {
        let sum = ir.producer(output.value).filter(|_| matches!(output.sink, Sink::Update(_)));
        let terms = sum.map_or(vec![output.value], |sum| ir[sum].inputs().to_vec());
        terms.into_iter().for_each(|value| ir.add_output(Output { value, ..output.clone() }));
    }
}
