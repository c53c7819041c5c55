//! Splitting arrays over the parts of a batch or the shards of a group, and joining their results.

use poplar_sim::{DType, Data};

use crate::array::{from_integers, integers};
use crate::ir::{Split, Spread, Type};
use crate::{Array, Result};

/// The share of one of so many `members`. Without a `split`, each has all.
pub(super) fn share(values: &Data, split: Option<Split>, member: usize, members: usize) -> Result<Data> {
    let Some(split) = split else { return Ok(values.clone()) };
    let Type { dtype, shape } = split.of(&Type::new(values.dtype(), values.shape()), members);
    if let Some(fill) = values.as_splat() {
        return Ok(fill.splat(&shape)?);
    }
    let all = values.to_bytes();
    let stretches = all.chunks(stretch_bytes(dtype, &shape, split)).skip(member).step_by(members);
    Ok(Data::from_bytes(dtype, &shape, stretches.collect::<Vec<_>>().concat())?)
}

/// Cuts the elements into so many equal slices, and fills the last up with zeros.
pub(super) fn slices(values: &Data, count: usize) -> Result<Vec<Data>> {
    let dtype = values.dtype();
    let len = values.len().div_ceil(count);
    let mut bytes = values.to_bytes().to_vec();
    bytes.resize(count * len * dtype.size(), 0);
    bytes
        .chunks(len * dtype.size())
        .map(|slice| Ok(Data::from_bytes(dtype, &[len], slice.to_vec())?))
        .collect()
}

/// Undoes [`slices`].
pub(super) fn join_slices(slices: &[Data], shape: &[usize]) -> Result<Data> {
    let dtype = slices[0].dtype();
    let mut bytes = slices.iter().map(Data::to_bytes).collect::<Vec<_>>().concat();
    bytes.truncate(shape.iter().product::<usize>() * dtype.size());
    Ok(Data::from_bytes(dtype, shape, bytes)?)
}

/// One result from those of all members.
pub(super) fn combine(items: &[Data], spread: Spread) -> Result<Data> {
    match spread {
        Spread::Split(split) if items.len() > 1 => join(items, split),
        Spread::Partial if items.len() > 1 => sum(items),
        _ => Ok(items[0].clone()),
    }
}

/// What a member has of one run, in a share of this `shape`.
fn stretch_bytes(dtype: DType, shape: &[usize], split: Split) -> usize {
    (shape[split.axis..].iter().product::<usize>() / split.runs * dtype.size()).max(1)
}

fn join(items: &[Data], split: Split) -> Result<Data> {
    let dtype = items[0].dtype();
    let mut shape = items[0].shape().to_vec();
    let width = stretch_bytes(dtype, &shape, split);
    let all: Vec<_> = items.iter().map(Data::to_bytes).collect();
    let stretches =
        (0..all[0].len() / width).flat_map(|run| all.iter().map(move |bytes| &bytes[run * width..][..width]));
    shape[split.axis] *= items.len();
    Ok(Data::from_bytes(dtype, &shape, stretches.collect::<Vec<_>>().concat())?)
}

fn sum(items: &[Data]) -> Result<Data> {
    let first = &items[0];
    if first.dtype().is_real() {
        let values = |item: &Data| Array::from(item.clone()).to_f64();
        let total = items[1..].iter().fold(values(first), |sum, item| sum + values(item));
        return Array::from(total).to_device(if first.dtype() == DType::F64 {
            DType::F64
        } else {
            DType::F32
        });
    }
    let add = |sums: Vec<i128>, terms: Vec<i128>| {
        sums.into_iter().zip(terms).map(|(sum, term)| sum + term).collect()
    };
    let sums = items.iter().filter_map(integers).reduce(add).unwrap_or_default();
    Ok(from_integers(&sums, first.dtype())?.reshape(first.shape())?)
}
