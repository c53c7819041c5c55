//! Automatic loss scaling. The device skips an update whose gradients are not finite, and the host tries a smaller scale.

use poplar_sim::{DType, Data};

use super::Session;
use crate::ir::Sink;
use crate::training::update::{LOSS_SCALE, MAX_LOSS_SCALE, SKIPPED};
use crate::{Array, Error, GRADIENT_PREFIX, Result};

/// The least normal number of f16.
const MIN_LOSS_SCALE: f32 = 1.0 / 16384.0;
/// Gradients shrink as training goes on, so after every so many steps twice the scale is tried.
const GROWTH_PERIOD: u64 = 100;

impl Session {
    /// The loss scale of the last step, if it is [automatic](crate::Optimizer::automatic_loss_scaling).
    pub fn loss_scale(&self) -> Option<f32> {
        self.options.scales_loss_automatically().then(|| self.scalar(LOSS_SCALE).unwrap_or(MAX_LOSS_SCALE))
    }

    /// The anchors of a run in which no gradient overflowed. The runs before it leave no trace.
    pub(super) fn run_at_right_scale(
        &mut self,
        batches: &[Vec<(&str, Array)>],
    ) -> Result<Vec<(String, Array)>> {
        let Some(last) = self.loss_scale() else { return self.run_with_right_sizes(batches) };
        let grows = (self.runs + 1).is_multiple_of(GROWTH_PERIOD);
        let mut scale = if grows { MAX_LOSS_SCALE.min(2.0 * last) } else { last };
        let statistics = self.running_statistics(&batches[0])?;
        loop {
            self.set_state(LOSS_SCALE, Data::scalar(scale))?;
            let anchors = self.run_with_right_sizes(batches)?;
            if !self.has_skipped() {
                return Ok(anchors);
            }
            statistics.iter().try_for_each(|(name, values)| self.set_state(name, values.clone()))?;
            scale /= 2.0;
            if scale < MIN_LOSS_SCALE {
                self.set_state(LOSS_SCALE, Data::scalar(last))?;
                // A loss that is not finite speaks for itself.
                let is_plain =
                    anchors.iter().any(|(_, array)| array.find(|value| !value.is_finite()).is_some());
                let problem = "are not finite at any loss scale, so the step is not taken; `--trap` names the node at fault";
                return if is_plain { Ok(anchors) } else { Err(Error::invalid("the gradients", problem)) };
            }
        }
    }

    /// A gradient that is read by name has its true size. One that is anchored keeps a fixed scale.
    pub(super) fn without_fixed_scale(&self, (name, array): (String, Array)) -> Result<(String, Array)> {
        let flow = &self.options.data_flow;
        let is_read = flow.extras.contains(&name) && flow.anchors().all(|(anchored, _)| anchored != name);
        let scale = self.options.training.as_ref().and_then(|training| training.optimizer.loss_scaling);
        let Some(scale) = scale.filter(|&scale| scale != 1.0 && is_read && name.starts_with(GRADIENT_PREFIX))
        else {
            return Ok((name, array));
        };
        let unscaled = Array::from(array.to_f64() / f64::from(scale));
        let wide = if array.element_type() == DType::F64.into() { DType::F64 } else { DType::F32 };
        Ok((name, unscaled.convert(wide.into())?))
    }

    /// Whether the last run has left the weights as they were.
    pub(super) fn has_skipped(&self) -> bool {
        let can_skip = self.compiled.as_ref().is_some_and(|compiled| compiled.state.contains_key(SKIPPED));
        can_skip && self.scalar(SKIPPED) == Some(1.0)
    }

    /// The forward pass changes them, even if the update is skipped.
    fn running_statistics(&mut self, batch: &[(&str, Array)]) -> Result<Vec<(String, Data)>> {
        self.keep_if_right(batch)?;
        let (compiled, engine) = self.loaded(batch)?;
        let assigned = compiled.ir.outputs().iter().filter(|output| matches!(output.sink, Sink::Assign(_)));
        assigned.map(|output| Ok((output.name.clone(), compiled.read(engine, &output.name)?))).collect()
    }

    pub(super) fn scalar(&self, name: &str) -> Option<f32> {
        let values = match (&self.compiled, &self.engine) {
            (Some(compiled), Some(engine)) if compiled.state.contains_key(name) => {
                compiled.read(engine, name).ok()?
            }
            _ => self.parked.get(name)?.clone(),
        };
        Array::from(values).to_f64().first().map(|&value| value as f32)
    }
}
