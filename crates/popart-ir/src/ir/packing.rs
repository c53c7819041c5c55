//! How a pruned matrix lies on the device. The host always sees it dense, with its zeros.

use std::sync::Arc;

use poplar_sim::Data;
use poplar_sim::host_memory::zeroed;
use popsparse::{Buckets, DynamicPlan, SparseMatrix};

use super::Mask;
use crate::{Error, Result};

/// That of a weight, of the optimizer's state for it, or of what tells the device its pattern.
#[derive(Clone, Debug)]
pub(crate) struct Packing {
    pub weight: String,
    pub mask: Arc<Mask>,
    pub form: Form,
}

#[derive(Clone, Debug)]
pub(crate) enum Form {
    /// As the host has it.
    Dense,
    /// Not the values, but a bool for each that says whether it is kept.
    Kept,
    /// The blocks of this side that have anything in them.
    Blocks(usize),
    /// One of [the parts](DynamicPlan::part_types) of a dynamic layer, whose rows may be the matrix's columns.
    Buckets { plan: Arc<DynamicPlan>, side: usize, is_transposed: bool, part: usize },
}

impl Packing {
    pub(crate) fn dense(weight: &str, mask: &Arc<Mask>) -> Self {
        Self { weight: weight.into(), mask: mask.clone(), form: Form::Dense }
    }

    /// The same for another mask, if the program that was compiled for this one serves it too.
    pub(crate) fn with_mask(&self, mask: &Arc<Mask>) -> Option<Self> {
        let new = Self { mask: mask.clone(), ..self.clone() };
        let serves = match &self.form {
            Form::Dense | Form::Kept => true,
            Form::Blocks(_) => false,
            // Each element of a block that is there would be trained.
            Form::Buckets { side, .. } => {
                mask.with_side(*side).elements() == mask.elements() && new.buckets().is_ok()
            }
        };
        serves.then_some(new)
    }

    /// Where a dynamic layer has its blocks.
    pub(crate) fn buckets(&self) -> Result<Buckets> {
        let Form::Buckets { plan, side, is_transposed, .. } = &self.form else {
            return Err(Error::invalid(&self.weight, "is no dynamic layer"));
        };
        let pattern = self.mask.with_side(*side).pattern(*is_transposed)?;
        let zeros = zeroed(pattern.tensor_shape().iter().product())?;
        Ok(plan.partition(&[SparseMatrix::new(pattern, zeros)?])?)
    }

    /// What the device holds for the dense `values`, in its `shape`.
    pub(crate) fn pack(&self, values: &Data, shape: &[usize]) -> Result<Data> {
        match self.form {
            Form::Dense => return self.mask.apply(values),
            Form::Kept => return self.mask.to_bools(values.shape()),
            Form::Buckets { part: part @ 1.., .. } => {
                return Ok(self.buckets()?.parts()[part].reshape(shape)?);
            }
            Form::Blocks(_) | Form::Buckets { .. } => {}
        }
        let dense = self.mask.apply(values)?.to_bytes();
        let size = values.dtype().size();
        let mut packed = zeroed(shape.iter().product::<usize>() * size)?;
        self.for_each_element(|from, to| {
            packed[to * size..][..size].copy_from_slice(&dense[from * size..][..size])
        })?;
        Ok(Data::from_bytes(values.dtype(), shape, packed)?)
    }

    /// Undoes [`pack`](Self::pack), for values.
    pub(crate) fn unpack(&self, values: Data) -> Result<Data> {
        if let Form::Dense = self.form {
            return Ok(values);
        }
        let packed = values.to_bytes();
        let size = values.dtype().size();
        let shape = self.mask.shape();
        let mut dense = zeroed(shape[0] * shape[1] * size)?;
        self.for_each_element(|to, from| {
            dense[to * size..][..size].copy_from_slice(&packed[from * size..][..size])
        })?;
        Ok(Data::from_bytes(values.dtype(), &shape, dense)?)
    }

    /// Calls `visit` with the dense and the packed position of each element of each block.
    fn for_each_element(&self, mut visit: impl FnMut(usize, usize)) -> Result<()> {
        let (side, is_transposed, buckets) = match self.form {
            Form::Buckets { side, is_transposed, .. } => (side, is_transposed, Some(self.buckets()?)),
            Form::Blocks(side) => (side, false, None),
            Form::Dense | Form::Kept => return Ok(()),
        };
        let blocks = self.mask.with_side(side);
        let [row_stride, column_stride] = if is_transposed { [1, side] } else { [side, 1] };
        for (number, &[first, second]) in blocks.pattern(is_transposed)?.positions().iter().enumerate() {
            let start = side * side * buckets.as_ref().map_or(number, |buckets| buckets.places(0)[number]);
            let [rows, columns] =
                blocks.extent(if is_transposed { [second, first] } else { [first, second] });
            for (down, row) in rows.enumerate() {
                for (across, column) in columns.clone().enumerate() {
                    visit(
                        row * blocks.shape()[1] + column,
                        start + down * row_stride + across * column_stride,
                    );
                }
            }
        }
        Ok(())
    }
}
