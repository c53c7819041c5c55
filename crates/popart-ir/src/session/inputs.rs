//! Checks the arrays that a run is given.

use poplar_sim::ensure;

use crate::error::unknown;
use crate::{Array, Error, Model, Result};

pub(super) fn find<'a>(inputs: &'a [(&str, Array)], name: &str) -> Result<&'a Array> {
    let found = inputs.iter().find(|(given, _)| *given == name);
    found.map(|(_, array)| array).ok_or_else(|| Error::invalid(format!("input `{name}`"), "has no values"))
}

/// One array for each of the model's inputs, converted if nothing but precision is lost.
pub(super) fn in_declared_types<'a>(
    model: &Model,
    inputs: &[(&'a str, Array)],
) -> Result<Vec<(&'a str, Array)>> {
    let mut converted: Vec<(&str, Array)> = Vec::new();
    for (name, array) in inputs {
        let (place, given) = (format!("input `{name}`"), array.element_type());
        let input = model.inputs().iter().find(|input| input.name == *name);
        let input =
            input.ok_or_else(|| unknown("input", name, model.inputs().iter().map(|input| &*input.name)))?;
        ensure!(find(&converted, name).is_err(), place, "is given twice");
        let declared = input.element_type.unwrap_or(given);
        converted.push((name, array.convert(declared).map_err(|error| error.within(&place))?));
        if declared != given {
            tracing::warn!("{place} is {declared}, so its {given} values are converted");
        }
    }
    model.inputs().iter().try_for_each(|input| find(&converted, &input.name).map(drop))?;
    Ok(converted)
}
