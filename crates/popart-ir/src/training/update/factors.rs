//! The numbers that every weight's update uses: the gradients' scale, the learning rate, and Adam's corrections.

use indexmap::IndexMap;
use poplar_sim::Data;
use popops::ReduceOp;

use super::{
    BIASES, Factor, Factors, LEARNING_RATE, LOSS_SCALE, MAX_LOSS_SCALE, SKIPPED, STEPS, Step, Update,
};
use crate::Result;
use crate::ir::ValueId;
use crate::ops::{Emit, Reduce, Sum};

/// Smaller gradients share a reduction, which saves steps. For larger ones, the copy that joins them would cost memory.
const MIN_LEN_ALONE: usize = 1 << 15;

impl Step<'_> {
    pub(super) fn factors(&mut self, updates: &[Update]) -> Result<Factors> {
        Ok(Factors {
            // This comes first, since it decides whether the others' state moves on.
            gradient: self.gradient_factor(updates)?,
            learning_rate: self.learning_rate()?,
            corrections: self.corrections()?,
        })
    }

    /// Undoes the loss scaling, and clips.
    fn gradient_factor(&mut self, updates: &[Update]) -> Result<Factor> {
        let unscale = match self.optimizer.loss_scaling {
            Some(scale) => Factor::Constant(1.0 / f64::from(scale)),
            None => {
                self.skip_unless_finite(updates)?;
                let scale = self.scalar_state(LOSS_SCALE, Data::scalar(MAX_LOSS_SCALE));
                Factor::OnDevice(self.compute(|args| 1.0 / args.value(scale))?)
            }
        };
        let Some(limit) = self.optimizer.clip_norm.map(f64::from) else { return Ok(unscale) };
        let squares = self.total(updates, |step, gradients| {
            gradients.iter().map(|&gradient| step.sum_of_squares(gradient, unscale)).collect()
        })?;
        let clipped =
            self.compute(|args| limit / args.value(squares).sqrt().max(limit) * args.factor(unscale))?;
        Ok(Factor::OnDevice(clipped))
    }

    /// A mean is finite just if all its terms are, and unlike a test of each it needs no temporary.
    fn skip_unless_finite(&mut self, updates: &[Update]) -> Result<()> {
        let total = self.total(updates, |step, gradients| {
            let mut groups = IndexMap::<_, Vec<_>>::new();
            for &gradient in gradients {
                let len = step.ty(gradient).len();
                let flat = step.reshaped(gradient, &[len])?;
                let alone = (len >= MIN_LEN_ALONE).then_some(gradient);
                groups.entry((step.dtype(flat), alone)).or_default().push(flat);
            }
            groups.values().map(|flats| step.mean_of_all(flats)).collect()
        })?;
        let flag = self.scalar_state(SKIPPED, Data::scalar(0.0_f32));
        self.skipped = Some(self.assign(flag, |old, args| {
            let total = args.value(total);
            total.abs().less(f64::INFINITY).select(0, 1).cast_like(old)
        })?);
        Ok(())
    }

    fn mean_of_all(&mut self, lists: &[ValueId]) -> Result<ValueId> {
        let all = self.joined(lists, 0)?;
        let op = if self.shape(all) == [0] { ReduceOp::Sum } else { ReduceOp::Mean };
        let mean = self.add(Reduce { op, axes: vec![0], keep_dims: false }, &[all])?;
        self.cast(mean, self.working)
    }

    fn learning_rate(&mut self) -> Result<Factor> {
        let optimizer = self.optimizer;
        let peak = match optimizer.is_constant() {
            true => Factor::Constant(optimizer.learning_rate.into()),
            false => {
                Factor::OnDevice(self.scalar_state(LEARNING_RATE, Data::scalar(optimizer.learning_rate)))
            }
        };
        if optimizer.schedule.is_constant() {
            return Ok(peak);
        }
        let counter = self.scalar_state(STEPS, Data::scalar(0.0_f32));
        let steps = self.assign(counter, |old, _| old + 1.0)?;
        let rate =
            self.compute(|args| optimizer.schedule.factor(args.value(steps) - 1.0) * args.factor(peak))?;
        Ok(Factor::OnDevice(rate))
    }

    fn corrections(&mut self) -> Result<Vec<Factor>> {
        let mut corrections = Vec::new();
        if self.optimizer.is_sgd() {
            return Ok(corrections);
        }
        for (name, beta) in BIASES.into_iter().zip(self.optimizer.betas.map(f64::from)) {
            // The moment of a gradient that is always 1. A power would cost thousands of cycles.
            let old = self.scalar_state(name, Data::zeros(self.working, &[])?);
            let bias = self.assign(old, |old, _| old * beta + (1.0 - beta))?;
            corrections.push(Factor::OnDevice(self.compute(|args| 1.0 / args.value(bias))?));
        }
        Ok(corrections)
    }

    /// The sum of the numbers that `measure` makes of the gradients. Each IPU first adds up its own, so that IPUs meet once and not for
    /// every weight.
    fn total(
        &mut self,
        updates: &[Update],
        measure: impl Fn(&mut Self, &[ValueId]) -> Result<Vec<ValueId>>,
    ) -> Result<ValueId> {
        let home = self.provenance.ipu;
        let mut groups = IndexMap::<_, Vec<_>>::new();
        for update in updates {
            groups.entry((update.ipu, self.division(update))).or_default().push(update.gradient);
        }
        let mut sums = Vec::new();
        for ((ipu, division), gradients) in groups {
            self.provenance.ipu = ipu;
            let each = measure(self, &gradients)?;
            let list = self.stacked(&each, 0)?;
            let sum = self.sum(list)?;
            sums.extend(self.over_copies(division, &[sum])?);
        }
        self.provenance.ipu = home;
        self.add(Sum, &sums)
    }
}
