//! Binds the shapes of a model's inputs, from options and from arrays.

use std::collections::{BTreeMap, BTreeSet};

use poplar_sim::ensure;
use rustc_hash::FxHashMap;

use crate::error::unknown;
use crate::limits::checked_len;
use crate::{Array, Dim, Error, Model, Result, SessionOptions, ValueInfo};

impl SessionOptions {
    /// The shape of each of the model's inputs, from these options and from whichever arrays are `given`.
    pub fn input_shapes(&self, model: &Model, given: &[(&str, Array)]) -> Result<Vec<Vec<usize>>> {
        if self.generation.is_some() {
            return Ok(Vec::new());
        }
        let inputs = &self.for_whole_batch(model, given);
        let positions: FxHashMap<_, _> = inputs.iter().map(|input| &*input.name).zip(0..).collect();
        let dim_names = || {
            inputs
                .iter()
                .flat_map(|input| input.dims.iter().flatten())
                .filter_map(|dim| if let Dim::Named(name) = dim { Some(&**name) } else { None })
        };
        if let Some(name) = self.dims.keys().find(|name| !dim_names().any(|known| known == *name)) {
            return Err(unknown("dimension", name, dim_names()));
        }
        let (mut sizes, mut shapes) = (BTreeMap::<_, BTreeSet<_>>::new(), vec![None; inputs.len()]);
        let options = self.shapes.iter().map(|(name, shape)| (&**name, &**shape));
        for (name, shape) in options.chain(given.iter().map(|(name, array)| (*name, array.shape()))) {
            let Some(&position) = positions.get(name) else {
                if self.loss_inputs().any(|input| input == name) {
                    continue;
                }
                ensure!(
                    !model.0.initializers.contains_key(name),
                    format!("input `{name}`"),
                    "is an initializer, whose values are part of the model and cannot be fed"
                );
                return Err(unknown(
                    "input",
                    name,
                    inputs.iter().map(|input| &*input.name).chain(self.labels()),
                ));
            };
            for (name, size) in bind(&inputs[position], shape, &self.dims)? {
                sizes.entry(name).or_default().insert(size);
            }
            let earlier = shapes[position].get_or_insert_with(|| shape.to_vec());
            ensure!(
                earlier == shape,
                format!("input `{name}`"),
                "is given both the shape {earlier:?} and {shape:?}"
            );
        }
        // Exporters give one name to dimensions that differ. Such a name says nothing about a further input.
        let mut dims = self.dims.clone();
        for (name, mut sizes) in sizes.into_iter().filter(|(_, sizes)| sizes.len() == 1) {
            dims.extend(sizes.pop_first().map(|size| (name.to_owned(), size)));
        }
        let mut inputs = inputs.to_vec();
        for (input, shape) in inputs.iter_mut().zip(&shapes) {
            if let Some(batch_size) = self.batch_size {
                bind_batch(input, shape.as_deref(), batch_size, &mut dims)?;
            }
        }
        let complete = |(input, shape): (&ValueInfo, Option<Vec<usize>>)| {
            let shape = shape.map_or_else(|| declared_shape(input, &dims), Ok)?;
            checked_len(&shape).map_err(|error| error.within(format!("input `{}`", input.name)))?;
            Ok(shape)
        };
        inputs.iter().zip(shapes).map(complete).collect()
    }

    /// The model's inputs. If it fixes their first dimension at the size of one part, that is widened to the batch's.
    fn for_whole_batch(&self, model: &Model, given: &[(&str, Array)]) -> Vec<ValueInfo> {
        let mut inputs = model.inputs().to_vec();
        let given: FxHashMap<_, _> = given.iter().map(|(name, array)| (*name, array.shape())).collect();
        for ValueInfo { name, dims, .. } in &mut inputs {
            let shape = given.get(&**name).copied().or(self.shapes.get(name).map(Vec::as_slice));
            let batch = shape.and_then(|shape| shape.first().copied()).or(self.batch_size);
            if let Some(Dim::Fixed(size)) = dims.iter_mut().flatten().next() {
                *size = batch.filter(|&batch| batch == size.saturating_mul(self.parts())).unwrap_or(*size);
            }
        }
        inputs
    }
}

fn describe(dims: &[Dim]) -> String {
    format!("[{}]", dims.iter().map(Dim::to_string).collect::<Vec<_>>().join(", "))
}

/// Checks `shape` against what `input` declares and the sizes that were `chosen`, and gives its named dimensions.
fn bind<'a>(
    input: &'a ValueInfo,
    shape: &[usize],
    chosen: &BTreeMap<String, usize>,
) -> Result<Vec<(&'a str, usize)>> {
    let mut named = Vec::new();
    let Some(dims) = &input.dims else { return Ok(named) };
    let place = format!("input `{}`", input.name);
    let fits = dims.len() == shape.len()
        && dims.iter().zip(shape).all(|(dim, size)| !matches!(dim, Dim::Fixed(fixed) if fixed != size));
    ensure!(fits, place, "has the shape {shape:?}, but the model needs {}", describe(dims));
    for (dim, &size) in dims.iter().zip(shape) {
        let Dim::Named(name) = dim else { continue };
        named.push((&**name, size));
        let bound = chosen.get(name).copied().unwrap_or(size);
        ensure!(
            bound == size,
            place,
            "has the shape {shape:?} for {}, but `{name}` is already {bound}",
            describe(dims)
        );
    }
    Ok(named)
}

/// Fixes the first dimension of `input`, unless it has another size already.
fn bind_batch(
    input: &mut ValueInfo,
    shape: Option<&[usize]>,
    batch_size: usize,
    known: &mut BTreeMap<String, usize>,
) -> Result<()> {
    let Some(first) = input.dims.iter_mut().flatten().next() else { return Ok(()) };
    let size = match std::mem::replace(first, Dim::Fixed(batch_size)) {
        Dim::Fixed(size) => size,
        Dim::Named(name) => shape.map_or_else(|| *known.entry(name).or_insert(batch_size), |shape| shape[0]),
        Dim::Unnamed => shape.map_or(batch_size, |shape| shape[0]),
    };
    ensure!(
        size == batch_size,
        format!("input `{}`", input.name),
        "its first dimension is {size}, not the batch size {batch_size}"
    );
    Ok(())
}

fn declared_shape(input: &ValueInfo, known: &BTreeMap<String, usize>) -> Result<Vec<usize>> {
    let size = |dim: &Dim| match dim {
        Dim::Fixed(size) => Some(*size),
        Dim::Named(name) => known.get(name).copied(),
        Dim::Unnamed => None,
    };
    input.dims.as_ref().and_then(|dims| dims.iter().map(size).collect()).ok_or_else(|| Error::UnboundShape {
        input: input.name.clone(),
        declared: input.dims.as_deref().map_or_else(|| "of any rank".into(), describe),
        unbound: input.dims.iter().flatten().filter(|dim| size(dim).is_none()).cloned().collect(),
    })
}

/// The inputs whose first dimension may count examples, and its size. If the model leaves any open, it is those.
pub(crate) fn batched_inputs<'a>(model: &'a Model, shapes: &[Vec<usize>]) -> Vec<(&'a str, usize)> {
    let all = || model.inputs().iter().zip(shapes).filter(|(_, shape)| !shape.is_empty());
    let is_open = |input: &crate::ValueInfo| !matches!(input.dims.as_deref(), Some([Dim::Fixed(_), ..]));
    let any_is_open = all().any(|(input, _)| is_open(input));
    all()
        .filter(|(input, _)| is_open(input) || !any_is_open)
        .map(|(input, shape)| (&*input.name, shape[0]))
        .collect()
}
