//! Checks the arrays that a run is given.

use indexmap::IndexMap;
use poplar_sim::half::f16;
use poplar_sim::{DType, Data, ensure};
use rustc_hash::FxHashMap;

use super::compile::Compiled;
use super::shares::share;
use crate::error::unknown;
use crate::ir::{PART_NUMBER, RANDOM_SEED};
use crate::{Array, Error, Model, Result, SessionOptions};

pub(super) fn find<'a>(inputs: &'a [(&str, Array)], name: &str) -> Result<&'a Array> {
    let found = inputs.iter().find(|(given, _)| *given == name);
    found.map(|(_, array)| array).ok_or_else(|| missing(name))
}

fn missing(name: &str) -> Error {
    Error::invalid(format!("input `{name}`"), "has no values")
}

/// One array for each of the model's inputs, converted if nothing but precision is lost, and those of the loss.
pub(super) fn in_declared_types<'a>(
    model: &Model,
    options: &SessionOptions,
    inputs: &[(&'a str, Array)],
) -> Result<Vec<(&'a str, Array)>> {
    let mut needed: IndexMap<_, _> =
        model.inputs().iter().map(|input| (&*input.name, input.element_type)).collect();
    options.loss_inputs().for_each(|name| _ = needed.entry(name).or_default());
    let mut converted = IndexMap::new();
    for (name, array) in inputs {
        let place = format!("input `{name}`");
        let given = array.element_type();
        let declared =
            needed.get(name).ok_or_else(|| unknown("input", name, needed.keys().copied()))?.unwrap_or(given);
        ensure!(!converted.contains_key(name), place, "is given twice");
        if declared != given && declared == DType::F16.into() {
            check_fits_half(name, array, false)?;
        }
        converted.insert(*name, array.convert(declared).map_err(|error| error.within(&place))?);
        if declared != given {
            tracing::warn!("{place} is {declared}, so its {given} values are converted");
        }
    }
    let absent = needed.keys().find(|name| !converted.contains_key(**name));
    absent.map_or_else(|| Ok(converted.into_iter().collect()), |name| Err(missing(name)))
}

/// What the streams of one program need for one batch, in order: the copy of the program, the stream, and the values.
pub(super) fn stream_items<'a>(
    compiled: &'a Compiled,
    entry: usize,
    options: &SessionOptions,
    batch: &[(&str, Array)],
    seed: u64,
) -> Result<Vec<(usize, &'a str, Data)>> {
    let arrays: FxHashMap<_, _> = batch.iter().map(|(name, array)| (*name, array)).collect();
    let parts = options.parts();
    let shards = options.tensor_parallel;
    let mut items = Vec::new();
    for feed in compiled.feeds.iter().filter(|feed| feed.entry == entry) {
        let input = &compiled.ir[feed.input];
        let name = &*input.name;
        let convert = |array: &&Array| {
            if input.ty.dtype == DType::F16 && options.engine.chosen_half_overflow().is_none() {
                check_fits_half(name, array, compiled.ir.mask_inputs.contains(name))?;
            }
            array.to_device(input.ty.dtype).map_err(|error| error.within(format!("input `{name}`")))
        };
        let whole = arrays.get(name).map(convert).transpose()?;
        for part in 0..parts {
            let of_part = match (&whole, name) {
                (Some(whole), _) => share(whole, input.part, part, parts)?,
                (None, RANDOM_SEED) => [seed, part as u64].into(),
                (None, PART_NUMBER) => Data::scalar(part as u32),
                (None, _) => return Err(missing(name)),
            };
            for shard in 0..shards {
                let copy = part / options.accumulation * shards + shard;
                items.push((copy, &*feed.stream, share(&of_part, input.shard, shard, shards)?));
            }
        }
    }
    Ok(items)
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
