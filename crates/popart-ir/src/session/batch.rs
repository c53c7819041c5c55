//! Cutting a batch into the parts that replicas and micro-batches work on, and joining their results.

use poplar_sim::{Data, ensure};

use crate::array::{from_integers, integers};
use crate::ir::Combine;
use crate::{Array, Dim, Model, Result, SessionOptions};

/// Which inputs are cut along their first dimension, and into how many parts. The others go whole to every part.
#[derive(Clone, Debug, Default)]
pub(crate) struct Parts {
    pub count: usize,
    pub inputs: Vec<String>,
}

impl Parts {
    /// `shapes` are those of the model's inputs, for a whole batch.
    pub(crate) fn new(model: &Model, options: &SessionOptions, shapes: &[Vec<usize>]) -> Result<Self> {
        let (count, replicas, accumulation) = (options.parts(), options.replicas, options.accumulation);
        if count == 1 {
            return Ok(Self { count, inputs: Vec::new() });
        }
        let candidates = batched_inputs(model, shapes);
        let place = format!("{replicas} replicas × {accumulation} micro-batches");
        ensure!(!candidates.is_empty(), place, "cannot share a batch, since no input has a first dimension");
        let size = candidates[0].1;
        ensure!(
            size > 0 && size.is_multiple_of(count),
            place,
            "do not divide the batch of {size} (the first dimension of `{}`)",
            candidates[0].0
        );
        let inputs = candidates.iter().filter(|(_, first)| *first == size).map(|(name, _)| *name).chain(
            options.loss_inputs().filter(|labels| model.inputs().iter().all(|input| input.name != *labels)),
        );
        Ok(Self { count, inputs: inputs.map(String::from).collect() })
    }

    pub(crate) fn cuts(&self, input: &str) -> bool {
        self.inputs.iter().any(|name| name == input)
    }

    /// The shapes of the model's inputs in one part.
    pub(crate) fn shapes(&self, model: &Model, whole: &[Vec<usize>]) -> Vec<Vec<usize>> {
        let mut shapes = whole.to_vec();
        model
            .inputs()
            .iter()
            .zip(&mut shapes)
            .filter(|(input, _)| self.cuts(&input.name))
            .for_each(|(_, shape)| shape[0] /= self.count);
        shapes
    }

    pub(crate) fn part<'a>(
        &self,
        batch: &[(&'a str, Array)],
        number: usize,
    ) -> Result<Vec<(&'a str, Array)>> {
        let cut = |(name, array): &(&'a str, Array)| {
            let Some(&rows) = array.shape().first().filter(|_| self.cuts(name)) else {
                return Ok((*name, array.clone()));
            };
            ensure!(
                rows % self.count == 0,
                format!("input `{name}`"),
                "has {rows} rows, which do not make {} equal parts",
                self.count
            );
            let each = rows / self.count;
            Ok((*name, array.rows(&(number * each..(number + 1) * each).collect::<Vec<_>>())?))
        };
        batch.iter().map(cut).collect()
    }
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

/// One result from those of one or more parts.
pub(super) fn combine(items: &[Data], how: Combine) -> Result<Data> {
    let (first, dtype) = (&items[0], items[0].dtype());
    let (axis, runs) = match how {
        _ if items.len() == 1 => return Ok(first.clone()),
        Combine::Same => return Ok(first.clone()),
        Combine::Join { axis, runs } => (axis, runs),
        Combine::Sum if !dtype.is_float() => {
            let add = |sums: Vec<i128>, terms: Vec<i128>| {
                sums.into_iter().zip(terms).map(|(sum, term)| sum + term).collect()
            };
            return Ok(from_integers(
                &items.iter().filter_map(integers).reduce(add).unwrap_or_default(),
                dtype,
            )?
            .reshape(first.shape())?);
        }
        Combine::Sum | Combine::Mean => {
            let values = |item: &Data| Array::from(item.clone()).to_f64();
            let total = items[1..].iter().fold(values(first), |sum, item| sum + values(item));
            return Array::from(total / if how == Combine::Mean { items.len() as f64 } else { 1.0 })
                .to_device(poplar_sim::DType::F32);
        }
    };
    let (mut shape, all) = (first.shape().to_vec(), items.iter().map(Data::to_bytes).collect::<Vec<_>>());
    let width = shape[axis..].iter().product::<usize>() / runs * dtype.size();
    let rows = (0..shape[..axis].iter().product::<usize>() * runs)
        .flat_map(|row: usize| all.iter().map(move |bytes| &bytes[row * width..][..width]));
    let bytes = rows.collect::<Vec<_>>().concat();
    shape[axis] *= items.len();
    Ok(Data::from_bytes(dtype, &shape, bytes)?)
}
