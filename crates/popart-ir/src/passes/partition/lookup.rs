//! Proves that a lookup along the examples stays within each part, as `x[arange(batch), position]` does.

use std::sync::Arc;

use poplar_sim::{DType, Data};
use popops::arg;
use rustc_hash::FxHashMap;

use super::batch::Batch;
use crate::array::integers;
use crate::ir::{Ir, NodeId, Split, Spread, ValueId};
use crate::lower::{can_evaluate, evaluate};
use crate::ops::{Emit, Gather, Offset};
use crate::{Array, Result};

impl Batch<'_> {
    /// `table` says how the axis of the lookup is split.
    pub(super) fn divide_lookup(&mut self, node: NodeId, table: Split) -> Result<()> {
        let original = self.part.whole[node].clone();
        let ways = self.part.ways;
        let (rows, indices) = (original.inputs()[0], original.inputs()[1]);
        let size = self.part.whole[rows].ty.shape[table.axis];
        let shape = self.part.whole[indices].ty.shape.clone();
        let stretch = size / table.runs / ways;

        let bounds = [0, -1].map(|stand_in| bound(&self.part.whole, indices, stand_in, size));
        let stays_within_parts = |split: &Split| {
            let [Some(lowest), Some(highest)] = &bounds else { return false };
            let per_stretch = shape[split.axis..].iter().product::<usize>() / split.runs / ways;
            let is_own = |(element, (low, high)): (usize, (&usize, &usize))| {
                low / stretch == high / stretch && low / stretch % ways == element / per_stretch % ways
            };
            lowest.iter().zip(highest).enumerate().all(is_own)
        };
        let candidates = match self.part.spread(indices) {
            Spread::Split(split) => vec![split],
            _ => (0..shape.len()).map(Split::along).filter(|split| split.fits(&shape, ways)).collect(),
        };
        let Some(split) = candidates.into_iter().find(stays_within_parts) else {
            return Err(self.refusal(node, "may look up one example for another"));
        };

        let own = self.part.obtain(indices, Some(split), &original.provenance)?;
        let row = arg(0).index_into(size as i64);
        let stretch = stretch as i64;
        let run = (size / table.runs) as i64;
        let local = (&mut *self.part.ir, original.provenance.clone())
            .map(row.clone() / run * stretch + row % stretch, &[own])?;
        self.part
            .spreads
            .insert(original.outputs()[0], Spread::Split(Split { axis: table.axis + split.axis, ..split }));
        self.part.ir.retype_node(node, Arc::new(Gather::rows(table.axis)), &[rows, local])
    }
}

/// The rows, of `size`, that `indices` name if all data in them is `stand_in`. Views and offsets keep the order of
/// indices, so the first and the last index give the lowest and the highest rows.
fn bound(whole: &Ir, indices: ValueId, stand_in: i64, size: usize) -> Option<Vec<usize>> {
    let mut ir = Ir::default();
    let mut twins = FxHashMap::default();
    // The twins that stand for data, as opposed to those that are known.
    let mut guesses = Vec::new();
    let twin = |ir: &mut Ir, twins: &FxHashMap<_, _>, value: ValueId| {
        twins.get(&value).copied().or_else(|| Some(ir.add_constant("", whole.constant(value)?.clone())))
    };
    let guess = |ir: &mut Ir, value: ValueId| {
        let filled = Array::from(Data::scalar(stand_in))
            .to_device(DType::I64)
            .ok()?
            .splat(&whole[value].ty.shape)
            .ok()?;
        (whole[value].ty.dtype == DType::I64).then(|| ir.add_constant("", filled))
    };
    for id in whole.schedule_for([indices]) {
        let node = &whole[id];
        let keeps_order = node.op.is_view(&whole.input_types(id)) || node.downcast::<Offset>().is_some();
        let known: Vec<_> = node.inputs().iter().map(|&input| twin(&mut ir, &twins, input)).collect();
        let is_exact =
            known.iter().all(|input| input.is_some_and(|input| guesses.binary_search(&input).is_err()));
        if !is_exact && !keeps_order {
            continue;
        }
        let inputs = known
            .into_iter()
            .zip(node.inputs())
            .map(|(known, &input)| known.or_else(|| guess(&mut ir, input)));
        let Some(inputs) = inputs.collect::<Option<Vec<_>>>() else { continue };
        let outputs = ir.add_node(&node.provenance, node.op.clone(), &inputs).ok()?;
        guesses.extend(outputs.iter().filter(|_| !is_exact));
        twins.extend(node.outputs().iter().copied().zip(outputs));
    }
    let root = twin(&mut ir, &twins, indices)
        .or_else(|| guess(&mut ir, indices))
        .filter(|&root| can_evaluate(&ir, root))?;
    let rows = integers(&evaluate(&mut ir, &[root], &[]).ok()?[0])?;
    let size = size as i128;
    rows.into_iter().map(|row| (-size..size).contains(&row).then(|| row.rem_euclid(size) as usize)).collect()
}
