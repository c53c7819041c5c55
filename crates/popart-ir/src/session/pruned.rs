//! The patterns of the weights that a session trains.

use std::sync::Arc;

use poplar_sim::{DType, Data, SparseChoice, Sparsity, ensure};

use crate::ir::{Mask, Masks};
use crate::training::update::MOMENTS;
use crate::{Array, Result, Session, TrainingSession};

impl TrainingSession {
    /// For each pruned weight, bools of its shape that say which elements are trained. The others stay zero.
    pub fn read_patterns(&self) -> Result<Vec<(String, Array)>> {
        let as_bools = |(name, mask): (String, Arc<Mask>)| {
            let bools = mask.to_bools(self.weights.initializers()[&name].shape())?;
            Ok((name, bools.into()))
        };
        self.masks().into_iter().map(as_bools).collect()
    }

    /// From now on, trains a matrix of weights only where `pattern` is not zero. What leaves the pattern becomes zero, with
    /// its moments, and what joins it starts from zero.
    ///
    /// With [`dynamic`](crate::SessionOptions::dynamic) layers that needs no new compilation, unless the pattern has
    /// smaller blocks than the one that was compiled, or so many more that they find no room.
    pub fn set_pattern(&mut self, weight: &str, pattern: &Array) -> Result<()> {
        self.check_weight(weight, pattern)?;
        ensure!(
            matches!(pattern.shape(), [.., _, _]) && pattern.len() > 0,
            format!("weight `{weight}`"),
            "is no matrix, so it has no pattern"
        );
        let bools = Data::from(pattern.to_f64().mapv(|value| value != 0.0));
        let mask = Arc::new(Mask::of_bools(&bools));

        let first = self.first_values(weight)?;
        let session = &mut self.session;
        session.unload()?;
        session.parked.entry(weight.into()).or_insert(first);
        for name in MOMENTS.iter().map(|prefix| format!("{prefix}{weight}")).chain([weight.into()]) {
            if let Some(values) = session.parked.get_mut(&name) {
                *values = mask.apply(values)?;
            }
        }
        let mut masks = session.masks();
        masks.insert(weight.into(), mask);
        session.set_masks(masks);
        Ok(())
    }
}

impl Session {
    /// A dynamic program outlives the patterns that it was planned for.
    pub(super) fn show_current_patterns(&self, sparsity: &mut Sparsity) {
        let masks = self.masks();
        for layer in &mut sparsity.layers {
            let Some(mask) = layer.weight.as_ref().and_then(|weight| masks.get(weight)) else { continue };
            if layer.choice == SparseChoice::Dense && layer.gain.is_some() && layer.density != mask.density()
            {
                layer.reason = format!("it was planned for a density of {:.2}%", 100.0 * layer.density);
            }
            layer.density = mask.density();
        }
    }
}

/// Refuses values that the weight's pattern would drop.
pub(super) fn check_covered(masks: &Masks, weight: &str, values: &Data) -> Result<()> {
    let Some(mask) = masks.get(weight) else { return Ok(()) };
    ensure!(
        mask.covers(&Array::from(values.clone()).to_device(DType::F32)?),
        format!("weight `{weight}`"),
        "is pruned, but has values outside its pattern; make them zero, or set another pattern first"
    );
    Ok(())
}
