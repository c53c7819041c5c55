//! Fits a checkpoint to the model that it is loaded for.

use std::sync::Arc;

use indexmap::IndexMap;
use poplar_sim::{DType, Data, ensure};

use super::checkpoint::{Checkpoint, FORMAT};
use super::pruned::check_covered;
use crate::ir::{Mask, Masks};
use crate::training::Weights;
use crate::training::update::{MOMENTS, PATTERN, SCALARS, STEPS};
use crate::{Array, Error, Model, Result, Training};

const PLACE: &str = "checkpoint";

/// The model and the training with which a checkpoint goes on.
pub(super) struct Restored {
    pub model: Model,
    pub training: Training,
    pub weights: Weights,
    pub masks: Masks,
    pub checkpoint: Checkpoint,
}

pub(super) fn restore(
    given: &Model,
    training: &Training,
    is_sparse: bool,
    mut checkpoint: Checkpoint,
) -> Result<Restored> {
    let patterns = Vec::from_iter(checkpoint.tensors.extract_if(.., |name, _| name.starts_with(PATTERN)));
    let saved = &checkpoint.optimizer;
    let own = training.optimizer.describe_state();
    ensure!(*saved == own, PLACE, "was saved by {saved}, but this session uses {own}");
    let needs_migration = checkpoint.format == 1 && !is_unaffected(given, training, &checkpoint)?;
    if needs_migration {
        let weights = checkpoint.tensors.iter().filter(|(name, _)| !is_optimizer_state(name));
        checkpoint.replaced = weights.map(|(name, values)| (name.clone(), values.clone().into())).collect();
    }
    let mut training = training.clone();
    training.is_settled = !checkpoint.replaced.is_empty();
    let model = if training.is_settled { with_replaced(given, &checkpoint.replaced)? } else { given.clone() };
    let weights = training.weights(&model)?;
    if needs_migration {
        migrate(&mut checkpoint, &weights)?;
    }
    checkpoint.format = FORMAT;
    check(&checkpoint, &weights)?;
    // A run without a schedule does not count its steps on the device.
    if training.optimizer.schedule.is_constant() {
        checkpoint.tensors.shift_remove(STEPS);
    } else {
        checkpoint.tensors.entry(STEPS.into()).or_insert(Data::scalar(checkpoint.steps as f32));
    }
    let mut masks = weights.first_masks(is_sparse)?;
    for (name, pattern) in patterns {
        let weight = &name[PATTERN.len()..];
        check_shape(&name, pattern.shape(), checkpoint.tensors.get(weight).map(|values| values.shape()))?;
        let is_pattern =
            pattern.dtype() == DType::Bool && matches!(pattern.shape(), [.., _, _]) && !pattern.is_empty();
        ensure!(
            is_pattern && weights.names.contains(weight),
            PLACE,
            "has `{name}`, which is no pattern of a weight"
        );
        masks.insert(weight.into(), Arc::new(Mask::of_bools(&pattern)));
    }
    masks.keys().try_for_each(|name| check_covered(&masks, name, &checkpoint.tensors[name]))?;
    Ok(Restored { model, training, weights, masks, checkpoint })
}

fn is_scalar_state(name: &str) -> bool {
    SCALARS.contains(&name)
}

/// The prefix and the weight, if `name` is that of a moment.
fn as_moment(name: &str) -> Option<(&'static str, &str)> {
    MOMENTS.iter().find_map(|&prefix| Some((prefix, name.strip_prefix(prefix)?)))
}

fn is_optimizer_state(name: &str) -> bool {
    is_scalar_state(name) || as_moment(name).is_some()
}

/// Whether the initializers that format 1 trained are just the model's parameters.
fn is_unaffected(given: &Model, training: &Training, checkpoint: &Checkpoint) -> Result<bool> {
    let weights = training.weights(given)?;
    Ok(!weights.has_doubts() && check(checkpoint, &weights).is_ok())
}

fn with_replaced(given: &Model, replaced: &[(String, Array)]) -> Result<Model> {
    let model = given.with_fills_as_weights()?;
    let convert = |(name, values): &(String, Array)| {
        let first = model.0.initializers.get(name).filter(|first| first.is_float());
        check_shape(name, values.shape(), first.map(Array::shape))?;
        Ok((name.clone(), values.convert(model.0.initializers[name].element_type())?))
    };
    Ok(model.with_initializers(replaced.iter().map(convert).collect::<Result<_>>()?))
}

/// The model now has the checkpoint's values, so only the moments are left to hand on. A parameter that was merged
/// with others starts with their common ones.
fn migrate(checkpoint: &mut Checkpoint, weights: &Weights) -> Result<()> {
    let on_device = |array: &Array| array.to_device(array.element_type().on_device());
    let mut tensors = IndexMap::new();
    for name in &weights.names {
        tensors.insert(name.clone(), on_device(&weights.initializers()[name])?);
    }
    for (name, values) in &checkpoint.tensors {
        if is_scalar_state(name) {
            tensors.insert(name.clone(), values.clone());
        }
        let Some((prefix, initializer)) = as_moment(name) else { continue };
        let values = Array::from(values.clone());
        let shares = weights.trainable.parameters.distribute(initializer, &values);
        for (weight, share) in [(initializer, values)].into_iter().chain(shares) {
            if weights.names.contains(weight) && weights.initializers()[weight].shape() == share.shape() {
                tensors.insert(format!("{prefix}{weight}"), share.to_device(DType::F32)?);
            }
        }
    }
    checkpoint.tensors = tensors;
    Ok(())
}

fn check(checkpoint: &Checkpoint, weights: &Weights) -> Result<()> {
    if let Some(name) = weights.names.iter().find(|name| !checkpoint.tensors.contains_key(*name)) {
        return Err(Error::invalid(PLACE, format!("has no weight `{name}`")));
    }
    for (name, values) in &checkpoint.tensors {
        let weight = as_moment(name).map_or(&**name, |(_, weight)| weight);
        let of_weight = weights.names.contains(weight).then(|| weights.initializers()[weight].shape());
        check_shape(name, values.shape(), if is_scalar_state(name) { Some(&[]) } else { of_weight })?;
        ensure!(values.dtype().is_real(), PLACE, "has `{name}` as {}, not as floats", values.dtype());
    }
    Ok(())
}

fn check_shape(name: &str, shape: &[usize], wanted: Option<&[usize]>) -> Result<()> {
    let unknown = || Error::invalid(PLACE, format!("has `{name}`, which this session does not train"));
    let wanted = wanted.ok_or_else(unknown)?;
    ensure!(shape == wanted, PLACE, "has `{name}` in the shape {shape:?}, not {wanted:?}");
    Ok(())
}
