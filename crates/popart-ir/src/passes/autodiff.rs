//! Adds the gradients of the loss.

use poplar_sim::{Data, ensure};

use crate::ir::{Ir, Output, Sink, Type};
use crate::ops::backpropagate;
use crate::{Array, GRADIENT_PREFIX, Result};

/// Adds the gradients that the IR's outputs ask for, and points those outputs at them.
///
/// The loss's own gradient is `loss_scaling`, so every other is that many times too large.
pub(crate) fn differentiate(ir: &mut Ir, loss_scaling: f32) -> Result<()> {
    let Some(loss) = ir.outputs().iter().find(|output| output.sink == Sink::Loss).map(|output| output.value)
    else {
        return Ok(());
    };
    let (name, ty) = (ir[loss].name.clone(), ir[loss].ty.clone());
    ensure!(ty.dtype.is_real() && ty.len() == 1, format!("loss `{name}`"), "must be one float, but is {ty}");
    let scale = Array::from(Data::scalar(loss_scaling)).to_device(ty.dtype)?.reshape(&ty.shape)?;
    let is_exact = Array::from(scale.clone())
        .to_f64()
        .iter()
        .all(|&held| (held / f64::from(loss_scaling) - 1.0).abs() < 1e-3);
    ensure!(is_exact, "loss scaling", "{loss_scaling} is not a value of {}", ty.dtype);

    let forward = ir.schedule_for([loss]);
    let wanted =
        ir.outputs().iter().filter(|output| output.wants_gradient).map(|output| output.value).collect();
    let seed = ir.add_constant(&format!("{GRADIENT_PREFIX}{name}"), scale);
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
        }
        ir.add_output(output);
    }
    Ok(())
}

/// Lets each term of a weight's gradient be added up by itself, where and when it arises.
pub(crate) fn separate_terms(ir: &mut Ir) {
    for output in ir.take_outputs(0) {
        let sum = ir.producer(output.value).filter(|_| matches!(output.sink, Sink::Update(_)));
        let terms = sum.map_or(vec![output.value], |sum| ir[sum].inputs().to_vec());
        terms.into_iter().for_each(|value| ir.add_output(Output { value, ..output.clone() }));
    }
}
