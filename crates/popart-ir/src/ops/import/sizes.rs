//! Sizes that depend on data. Each is measured for the data at hand, and the device computes it again in every run.

use poplar_sim::Data;
use rustc_hash::FxHashSet;

use super::Import;
use crate::ir::{AnchorKind, Ir, Output, Sink, Size, ValueId};
use crate::lower::{evaluate, measure};
use crate::ops::Emit;
use crate::{Error, Result};

/// What sizes are measured with, besides the inputs.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Sizing {
    /// That of the next run's random numbers.
    pub seed: u64,
    /// Set once the device has disagreed, as it does if it rounds otherwise than the compiler. The program then also
    /// sends the host what the sizes follow from, and this has what the last run of such a program sent.
    pub found: Option<Vec<Size>>,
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
        let mut known = self.ir.outputs_of(value).filter_map(|output| output.size.as_ref());
        if let Some(size) = known.find(|size| !size.is_evidence) {
            return Ok(size.values.clone());
        }
        drop(known);
        if self.sizing()?.found.is_some() {
            roundings(self.ir, value).into_iter().try_for_each(|rounded| self.take_evidence(rounded))?;
        }
        let values = self.estimate(value)?;
        self.confirm(values.clone(), value);
        Ok(values)
    }

    /// The iterations of a loop. The same count must go to [`confirm`](Self::confirm) next, with what checks it.
    pub(crate) fn iterations(&mut self, count: ValueId) -> Result<usize> {
        let values = self.found(count)?.map_or_else(|| self.estimate(count), Ok)?;
        Ok(values.to_vec::<i64>()?[0].max(0) as usize)
    }

    /// Has each run send `value` to the host, which compares it with `values`.
    pub(crate) fn confirm(&mut self, values: Data, value: ValueId) {
        self.send(values, value, false);
    }

    /// Has `value` be measured as what the device found, so that all sizes which follow from it agree.
    fn take_evidence(&mut self, value: ValueId) -> Result<()> {
        if self.ir.outputs_of(value).any(|output| output.size.is_some()) {
            return Ok(());
        }
        if let Some(values) = self.found(value)? {
            self.ir.descendants([value]).into_iter().for_each(|stale| self.ir[stale].sample = None);
            self.ir[value].sample = Some(values);
        }
        self.send(Data::zeros(self.dtype(value), &self.shape(value))?, value, true);
        Ok(())
    }

    fn send(&mut self, values: Data, value: ValueId, is_evidence: bool) {
        let number = self.ir.outputs().len();
        let node = self.name().to_owned();
        let sink = Sink::Anchor(AnchorKind::All, self.dtype(value).into());
        let output = Output::new(&format!("{node} (size {number})"), value, sink);
        self.ir.add_output(Output { size: Some(Size { number, node, values, is_evidence }), ..output });
    }

    /// What the device found for the next thing that is sent, if that is like `value`.
    fn found(&self, value: ValueId) -> Result<Option<Data>> {
        let number = self.ir.outputs().len();
        let ty = &self.ir[value].ty;
        let is_same = |found: &&Size| {
            (found.number, &*found.node) == (number, self.name())
                && (found.values.dtype(), found.values.shape()) == (ty.dtype, &*ty.shape)
        };
        Ok(self.sizing()?.found.iter().flatten().find(is_same).map(|found| found.values.clone()))
    }

    fn estimate(&mut self, value: ValueId) -> Result<Data> {
        let seed = self.sizing()?.seed;
        match &self.ir[value].sample {
            Some(values) => Ok(values.clone()),
            None if self.ir.is_fixed(value) => Ok(evaluate(self.ir, &[value], &[])?.remove(0)),
            None => measure(self.ir, value, self.scope.settings.given, seed),
        }
    }

    fn sizing(&self) -> Result<&Sizing> {
        let problem = "depends on data, which is not supported with replicas, micro-batches, \
                       several batches per step, or generation";
        self.scope.settings.sizing.ok_or_else(|| Error::invalid("a size", problem))
    }
}

/// The last values before `value` that are made from floats. It follows from those exactly.
fn roundings(ir: &Ir, value: ValueId) -> Vec<ValueId> {
    let mut found = Vec::new();
    let mut seen = FxHashSet::default();
    let mut pending = vec![value];
    while let Some(next) = pending.pop() {
        let Some(node) = ir.producer(next).filter(|_| seen.insert(next)) else { continue };
        if ir[node].inputs().iter().chain([&next]).any(|&operand| ir[operand].ty.dtype.is_real()) {
            found.push(next);
        } else {
            pending.extend(ir[node].inputs());
        }
    }
    found
}
