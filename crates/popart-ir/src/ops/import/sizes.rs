//! Sizes that depend on data. Each is measured for the data at hand, and the device computes it again in every run.

use poplar_sim::Data;

use super::Import;
use crate::ir::{AnchorKind, Output, Sink, Size, ValueId};
use crate::lower::{evaluate, measure};
use crate::ops::Emit;
use crate::{Error, Result};

/// What sizes are measured with, besides the inputs.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Sizing {
    /// That of the next run's random numbers.
    pub seed: u64,
    /// What the device has found for the same data.
    pub found: Vec<Size>,
}

impl Import<'_> {
    pub(crate) fn can_measure(&self) -> bool {
        self.scope.settings.sizing.is_some()
    }

    /// One i64 that is not negative.
    pub(crate) fn size(&mut self, count: ValueId) -> Result<usize> {
        let is_fixed = self.ir[count].sample.is_none() && self.ir.is_fixed(count);
        let values =
            if is_fixed { evaluate(self.ir, &[count], &[])?.remove(0) } else { self.measured(count)? };
        Ok(values.to_vec::<i64>()?[0].max(0) as usize)
    }

    /// The values that the rest of the model is compiled for.
    pub(super) fn measured(&mut self, value: ValueId) -> Result<Data> {
        if let Some(size) = self.ir.outputs_of(value).find_map(|output| output.size.as_ref()) {
            return Ok(size.assumed.clone());
        }
        let size = self.measure(value)?;
        let assumed = size.assumed.clone();
        self.confirm(size, value);
        Ok(assumed)
    }

    /// The result must go to [`confirm`](Self::confirm).
    pub(crate) fn measure(&mut self, value: ValueId) -> Result<Size> {
        let sizing = self.scope.settings.sizing.ok_or_else(|| {
            let problem = "depends on data, which is not supported with replicas, micro-batches, \
                           several batches per step, or generation";
            Error::invalid("a size", problem)
        })?;
        let estimate = if self.ir.is_fixed(value) {
            evaluate(self.ir, &[value], &[])?.remove(0)
        } else {
            measure(self.ir, value, self.scope.settings.given, sizing.seed)?
        };
        let (number, node) = (self.ir.outputs().len(), self.name().to_owned());
        // Another estimate than before means that an earlier size has been put right, and what was found is stale.
        let is_same =
            |found: &&Size| (found.number, &found.node, &found.estimate) == (number, &node, &estimate);
        let assumed = sizing.found.iter().find(is_same).map_or(&estimate, |found| &found.assumed).clone();
        Ok(Size { number, node, estimate, assumed })
    }

    /// Has each run send `value` to the host, which compares it with `size`.
    pub(crate) fn confirm(&mut self, size: Size, value: ValueId) {
        let sink = Sink::Anchor(AnchorKind::All, self.dtype(value).into());
        let output = Output::new(&format!("{} (size {})", size.node, size.number), value, sink);
        self.ir.add_output(Output { size: Some(size), ..output });
    }
}
