//! Splits a product over time: a device loop takes the dense operands one slice after another.

use poplar_sim::{Cx, DType, Graph, Result, Target, Tensor};
use popops::cycles::{choose_slice_cycles, fill_cycles};
use popops::{choose_slice, counted_loop, mapped_like, update_chosen, zero};

use crate::cost::Price;

/// The numbers of passes that are tried.
const COUNTS: [usize; 13] = [2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128];

/// An axis of `len` positions, of which each pass takes `step`. The last may take fewer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Passes {
    pub len: usize,
    pub step: usize,
}

/// Makes a variable for a slice of this length. Slices of one length are mapped alike.
pub(crate) type Layout<'a> = &'a dyn Fn(&Graph, usize) -> Result<Tensor>;

/// A tensor, the axis along which the passes go, and the layout that they need.
pub(crate) type Sliced<'a> = (&'a Tensor, usize, Layout<'a>);

impl Passes {
    /// The best of the plans that `search` gives. Passes only add work, so they are tried only if memory is short.
    pub(crate) fn best<P, I: Iterator<Item = P>>(
        len: usize,
        search: impl Fn(Self) -> I,
        price: impl Fn(&P) -> Price,
    ) -> Option<P> {
        let mut fastest = u64::MAX;
        let whole = search(Self { len, step: len.max(1) })
            .inspect(|plan| fastest = fastest.min(price(plan).cycles))
            .min_by_key(|plan| price(plan).rank())?;
        if price(&whole).cycles == fastest && !price(&whole).is_over_budget() {
            return Some(whole);
        }
        let split = COUNTS
            .into_iter()
            .filter(|&count| count <= len)
            .map(|count| Self { len, step: len.div_ceil(count) });
        [whole].into_iter().chain(split.flat_map(search)).min_by_key(|plan| price(plan).rank())
    }

    pub(crate) fn count(self) -> usize {
        self.len.div_ceil(self.step).max(1)
    }

    /// Adds the loop to the price of one pass, in which a tile has so many elements of each tensor that is sliced.
    pub(crate) fn repeat(self, target: &Target, dtype: DType, pass: Price, slices: &[usize]) -> Price {
        if self.count() == 1 {
            return pass;
        }
        let counting = target.step_cycles(0, fill_cycles(target, DType::U32, 1));
        let choosing: u64 =
            slices.iter().map(|&len| target.step_cycles(4, choose_slice_cycles(target, dtype, len))).sum();
        // Each slice is padded to whole words, and its vertex keeps its address.
        let held: usize = slices.iter().map(|len| len * dtype.size() + 8 * self.count()).sum();
        Price {
            cycles: (pass.cycles + counting + choosing).saturating_mul(self.count() as u64),
            temporary_bytes: pass.temporary_bytes + held as u64,
            ..pass
        }
    }

    /// A tensor whose slices along `axis` have the `layout`.
    pub(crate) fn create(self, graph: &Graph, axis: usize, layout: Layout<'_>) -> Result<Tensor> {
        if self.count() == 1 {
            return layout(graph, self.len);
        }
        let slices =
            (0..self.len).step_by(self.step).map(|start| layout(graph, self.step.min(self.len - start)));
        Tensor::concat(&slices.collect::<Result<Vec<_>>>()?, axis)
    }

    /// Has `body` add its steps for each slice of the `operands`. Within the loop, it is also given the loop's counter.
    pub(crate) fn for_each<const N: usize>(
        self,
        cx: &mut Cx<'_>,
        operands: [Sliced<'_>; N],
        mut body: impl FnMut(&mut Cx<'_>, &[Tensor], Option<&Tensor>) -> Result<()>,
    ) -> Result<()> {
        if self.count() == 1 {
            return body(cx, &operands.map(|(tensor, ..)| tensor.clone()), None);
        }
        let full = self.len / self.step;
        let (mut current, mut choices, mut rest) = (Vec::new(), Vec::new(), Vec::new());
        for (tensor, axis, layout) in operands {
            let slices =
                (0..full).map(|number| tensor.slice(axis, number * self.step..(number + 1) * self.step));
            let own = layout(cx, self.step)?;
            choices.push(mapped_like(cx, slices.collect::<Result<_>>()?, &own)?);
            current.push(own);
            rest.push(tensor.slice(axis, full * self.step..self.len)?);
        }
        counted_loop(cx, full, |cx, counter| {
            for (choices, current) in choices.iter().zip(&current) {
                choose_slice(cx, choices, counter, current)?;
            }
            body(cx, &current, Some(counter))
        })?;
        if full < self.count() { body(cx, &rest, None) } else { Ok(()) }
    }

    /// Joins what `body` makes of each slice of `operand`, along the same axis. Each result has the `layout`.
    pub(crate) fn map(
        self,
        cx: &mut Cx<'_>,
        operand: Sliced<'_>,
        layout: Layout<'_>,
        body: impl Fn(&mut Cx<'_>, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (tensor, axis, _) = operand;
        if self.count() == 1 {
            return body(cx, tensor);
        }
        let mut results =
            (0..self.len / self.step).map(|_| layout(cx, self.step)).collect::<Result<Vec<_>>>()?;
        zero(cx, &Tensor::concat(&results, axis)?)?;
        self.for_each(cx, [operand], |cx, slices, counter| {
            let result = body(cx, &slices[0])?;
            match counter {
                Some(counter) => update_chosen(cx, &results, counter, &result)?,
                None => results.push(result),
            }
            Ok(())
        })?;
        Tensor::concat(&results, axis)
    }
}

impl std::fmt::Display for Passes {
    /// What follows a tile's share in the description of a plan.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.count() == 1 { Ok(()) } else { write!(f, " in each of {} passes", self.count()) }
    }
}
