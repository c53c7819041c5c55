//! How the learning rate changes from step to step.

use std::f64::consts::PI;

use poplar_sim::{Graph, ensure};
use popops::Expr;

use crate::Result;

/// Steps are counted on the device in f32, which holds every whole number up to this.
const MAX_STEPS: u64 = 1 << 24;

/// A factor of the learning rate for each step, as in Hugging Face's `get_scheduler`. The device computes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    warmup: u64,
    /// With the steps of the whole run, after which the rate is 0.
    decay: Option<(Decay, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Decay {
    Linear,
    Cosine,
}

impl Schedule {
    /// The rate as it is.
    pub fn constant() -> Self {
        Self::default()
    }

    /// A straight line down to 0, which it reaches after `total_steps`.
    pub fn linear(total_steps: u64) -> Self {
        Self { warmup: 0, decay: Some((Decay::Linear, total_steps)) }
    }

    /// Half a cosine wave down to 0, which it reaches after `total_steps`.
    pub fn cosine(total_steps: u64) -> Self {
        Self { warmup: 0, decay: Some((Decay::Cosine, total_steps)) }
    }

    /// First rises from 0 for so many steps. They count towards the total.
    pub fn warmup(self, steps: u64) -> Self {
        Self { warmup: steps, ..self }
    }

    pub(crate) fn total_steps(self) -> Option<u64> {
        self.decay.map(|(_, total)| total)
    }

    pub(crate) fn is_constant(self) -> bool {
        self == Self::constant()
    }

    pub(crate) fn note_in(self, graph: &Graph) {
        if let Some((decay, total)) = self.decay {
            graph.note_setting("schedule", format!("{decay:?}").to_lowercase());
            graph.note_setting("total-steps", total);
        }
        if self.warmup > 0 {
            graph.note_setting("warmup", self.warmup);
        }
    }

    pub(crate) fn validate(self) -> Result<()> {
        let total = self.total_steps().unwrap_or(MAX_STEPS);
        ensure!(
            (1..=MAX_STEPS).contains(&total),
            "schedule",
            "must have 1 to {MAX_STEPS} steps, not {total}"
        );
        ensure!(self.warmup <= total, "warm-up", "has {} steps, but the whole run has {total}", self.warmup);
        Ok(())
    }

    /// The factor for the step that follows so many `earlier` ones.
    pub(crate) fn factor(self, earlier: Expr) -> Expr {
        let warmup = self.warmup as f64;
        let rising = (earlier.clone() / warmup.max(1.0)).min(1);
        let Some((decay, total)) = self.decay else { return rising };
        let progress = ((earlier.clone() - warmup) / (total as f64 - warmup).max(1.0)).min(1);
        let falling = match decay {
            Decay::Linear => 1.0 - progress,
            Decay::Cosine => ((progress * PI).cos() + 1.0) * 0.5,
        };
        earlier.less(warmup).select(rising, falling)
    }
}
