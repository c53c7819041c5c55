//! Checks the arrays that a run is given.

use poplar_sim::half::f16;
use poplar_sim::{DType, Data, ensure};

use crate::error::unknown;
use crate::{Array, Error, Model, Result, SessionOptions};

pub(super) fn find<'a>(inputs: &'a [(&str, Array)], name: &str) -> Result<&'a Array> {
    let found = inputs.iter().find(|(given, _)| *given == name);
    found.map(|(_, array)| array).ok_or_else(|| Error::invalid(format!("input `{name}`"), "has no values"))
}

/// One array for each of the model's inputs, converted if nothing but precision is lost, and those of the loss.
pub(super) fn in_declared_types<'a>(
    model: &Model,
    options: &SessionOptions,
    inputs: &[(&'a str, Array)],
) -> Result<Vec<(&'a str, Array)>> {
    let needed = || model.inputs().iter().map(|input| &*input.name).chain(options.loss_inputs());
    let mut converted: Vec<(&str, Array)> = Vec::new();
    for (name, array) in inputs {
        let (place, given) = (format!("input `{name}`"), array.element_type());
        if needed().all(|needed| needed != *name) {
            return Err(unknown("input", name, needed()));
        }
        ensure!(find(&converted, name).is_err(), place, "is given twice");
        let declared = model
            .inputs()
            .iter()
            .find(|input| input.name == *name)
            .and_then(|input| input.element_type)
            .unwrap_or(given);
        if declared != given && declared == DType::F16.into() {
            check_fits_half(name, array, false)?;
        }
        converted.push((name, array.convert(declared).map_err(|error| error.within(&place))?));
        if declared != given {
            tracing::warn!("{place} is {declared}, so its {given} values are converted");
        }
    }
    needed().try_for_each(|name| find(&converted, name).map(drop))?;
    Ok(converted)
}

/// Refuses a value that f16 would clamp. A mask loses nothing by that.
pub(super) fn check_fits_half(name: &str, array: &Array, is_mask: bool) -> Result<()> {
    let is_beyond =
        |value: f64| value.is_finite() && f16::from_f64(value).is_infinite() && !(is_mask && value < 0.0);
    let Some(value) = array.find(|value| value.abs() > f16::MAX.to_f64() && is_beyond(value)) else {
        return Ok(());
    };
    Err(Error::invalid(
        format!("input `{name}`"),
        format!(
            "holds {value:e}, but runs as f16, which ends at 65504. `--half-overflow saturate` clamps it"
        ),
    ))
}

/// Splits each array along the dimension that counts a step's batches. There is at least one batch, if an empty one.
pub(super) fn batches<'a>(inputs: &[(&'a str, Array)], count: usize) -> Result<Vec<Vec<(&'a str, Array)>>> {
    if count == 1 || inputs.is_empty() {
        return Ok(vec![inputs.to_vec()]);
    }
    let part = |number: usize, (name, array): &(&'a str, Array)| {
        let shape = array.shape();
        ensure!(
            shape.first() == Some(&count),
            format!("input `{name}`"),
            "has the shape {shape:?}, which does not begin with the {count} batches per step"
        );
        Ok((*name, array.rows(&[number])?.reshape(&shape[1..])?))
    };
    (0..count).map(|number| inputs.iter().map(|input| part(number, input)).collect()).collect()
}

/// Joins one or more equal arrays along a new first dimension.
pub(super) fn stack(items: &[Data]) -> Result<Data> {
    let bytes = items.iter().map(Data::to_bytes).collect::<Vec<_>>().concat();
    Ok(Data::from_bytes(items[0].dtype(), &[&[items.len()], items[0].shape()].concat(), bytes)?)
}
