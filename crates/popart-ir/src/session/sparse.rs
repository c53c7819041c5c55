//! Checks the planners' choice of sparse layers against the whole model, and changes the patterns of a session.

use poplar_sim::{SparseChoice, SparseLayer, Sparsity};
use tracing::subscriber::{NoSubscriber, with_default};

use super::compile::Compiled;
use crate::ir::Masks;
use crate::options::Goal;
use crate::{Array, Model, Result, Session, SessionOptions};

impl Compiled {
    /// A layer's layout bears on those around it, so the model is compiled dense too, and the better of the two is kept.
    pub(super) fn with_best_sparsity(
        model: &Model,
        options: &SessionOptions,
        batch: &[(&str, Array)],
    ) -> Result<Self> {
        if !options.is_sparse() {
            return Self::with_best_layouts(model, options, batch);
        }
        let mut lenient = options.clone().allow_out_of_memory(true);
        let mut best = Self::with_best_layouts(model, &lenient, batch)?;
        let mut again = |goal: Goal| {
            lenient.sparse.goal = goal;
            // The first time has given the warnings.
            with_default(NoSubscriber::new(), || Self::with_best_layouts(model, &lenient, batch))
        };
        if !best.executable.profile().fits && best.ir.has_spare_zeros {
            let smaller = again(Goal::Memory)?;
            if smaller.executable.profile().fits {
                best = smaller;
            }
        }

        let mut sparsity = Sparsity { layers: best.ir.sparse_layers.clone(), ..Sparsity::default() };
        let is_sparse = |layer: &SparseLayer| layer.choice != SparseChoice::Dense;
        if sparsity.layers.iter().any(is_sparse) {
            let dense = again(Goal::Dense)?;
            if dense.drawbacks() <= best.drawbacks() {
                best = dense;
                for layer in sparsity.layers.iter_mut().filter(|layer| is_sparse(layer)) {
                    layer.choice = SparseChoice::Dense;
                    layer.reason = "the model as a whole does better with no sparse layer".into();
                }
            } else {
                sparsity.dense_cycles = Some(dense.executable.profile().cycles.total);
                sparsity.dense_fits = Some(dense.executable.profile().fits);
            }
        }
        best.executable.note_sparsity(sparsity);
        best.if_allowed(options)
    }

    fn drawbacks(&self) -> (bool, u64) {
        let profile = self.executable.profile();
        (!profile.fits, profile.cycles.total)
    }

    /// Has it load other patterns from now on, if it serves them all.
    fn with_masks(mut self, masks: &Masks) -> Option<Self> {
        for (name, mask) in masks {
            for &source in &self.written_on_load {
                let packing = &mut self.ir[source].packing;
                if let Some(own) = packing.as_mut().filter(|own| own.weight == *name && own.mask != *mask) {
                    *own = own.with_mask(mask)?;
                }
            }
            let mut holders = self.state.get(name).into_iter().flatten();
            holders.all(|&source| self.ir[source].packing.is_some()).then_some(())?;
        }
        Some(self)
    }
}

impl Session {
    /// Those of the trained weights.
    pub(super) fn masks(&self) -> Masks {
        self.options.sparse.masks.clone().unwrap_or_default()
    }

    /// Goes on with other masks. The device must not be loaded.
    pub(super) fn set_masks(&mut self, masks: Masks) {
        if masks == self.masks() {
            return;
        }
        let had_compiled = self.compiled.is_some();
        let is_dynamic = self.options.sparse.is_dynamic;
        let may_serve = is_dynamic && self.masks().keys().all(|name| masks.contains_key(name));
        self.compiled =
            self.compiled.take().filter(|_| may_serve).and_then(|compiled| compiled.with_masks(&masks));
        if is_dynamic && had_compiled && self.compiled.is_none() {
            tracing::warn!(
                "a new pattern does not suit the blocks that were planned for, so the model is compiled again"
            );
        }
        self.options.sparse.masks = Some(masks);
    }
}
