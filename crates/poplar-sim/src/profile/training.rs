//! What a profile keeps of a training run.

use serde::{Deserialize, Serialize};

use super::Profile;

const DIVERGED: &str = "Training diverged";
/// A loss that ends so many times as high as it began is no longer noise.
const RISE: f64 = 10.0;

/// How a model did on held-out data.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Evaluated {
    /// The steps of training before it.
    pub step: u64,
    /// The mean loss.
    pub loss: f64,
    /// The share of labels that the model got right, if it has classes.
    pub accuracy: Option<f64>,
}

impl Profile {
    /// Says so, if the loss has ceased to be finite or has grown tenfold.
    pub fn divergence(&self) -> Option<String> {
        let noted = self.notes.iter().find(|note| note.starts_with(DIVERGED)).cloned();
        let ends = self.losses.first().zip(self.losses.last());
        let risen = ends.filter(|&(&first, &last)| first > 0.0 && last > RISE * first);
        noted.or(risen.map(|(first, last)| {
            format!("{DIVERGED}: the loss ends {:.1e} times as high as it began.", last / first)
        }))
    }

    /// JSON has no NaN, so the losses end before the first that is not finite, and a note says so.
    pub fn record_training(&mut self, losses: &[f64], evaluations: &[Evaluated]) {
        let (finite, rest) = losses.split_at(losses.iter().take_while(|loss| loss.is_finite()).count());
        self.losses = finite.into();
        if let Some(loss) = rest.first() {
            self.notes.push(format!("{DIVERGED}: the loss is {loss} at step {}.", finite.len() + 1));
        }
        self.evaluations =
            evaluations.iter().copied().filter(|evaluated| evaluated.loss.is_finite()).collect();
    }
}
