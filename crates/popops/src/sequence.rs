//! What a device loop reads or writes one item of in each iteration.

use poplar_sim::{Cx, DType, Program, Result, Tensor};

use crate::{GatherPlan, ScatterOp, zero};

/// A tensor whose first dimension a device loop steps through.
pub struct Sequence {
    plan: GatherPlan,
    all: Tensor,
}

impl Sequence {
    /// A copy of `values`, laid out so that reading one item moves little.
    pub fn of(cx: &mut Cx<'_>, values: &Tensor) -> Result<Self> {
        let sequence = Self::create(cx, values.dtype(), values.shape())?;
        cx.push(Program::copy(values, &sequence.all));
        Ok(sequence)
    }

    /// A sequence to write to.
    pub fn zeros(cx: &mut Cx<'_>, dtype: DType, shape: &[usize]) -> Result<Self> {
        let sequence = Self::create(cx, dtype, shape)?;
        zero(cx, &sequence.all).map(|()| sequence)
    }

    fn create(cx: &Cx<'_>, dtype: DType, shape: &[usize]) -> Result<Self> {
        let plan = GatherPlan::new(cx, dtype, shape, 0, 1)?;
        Ok(Self { all: plan.create_table(cx, "sequence")?, plan })
    }

    /// The item at `index`, which is a scalar.
    pub fn read(&self, cx: &mut Cx<'_>, index: &Tensor) -> Result<Tensor> {
        self.plan.build(cx, &self.all, index)
    }

    /// Replaces the item at `index`.
    pub fn write(&self, cx: &mut Cx<'_>, index: &Tensor, item: &Tensor) -> Result<()> {
        self.plan.update(cx, &self.all, index, item, ScatterOp::Replace)
    }

    /// Every item.
    pub fn all(&self) -> &Tensor {
        &self.all
    }
}
