//! Lays out a planned product's tensors, and adds its passes.

use std::hash::Hash;
use std::ops::Range;

use poplar_sim::{Axis, Block, Codelet, Cx, DType, Graph, Grid, Part, Result, Tensor, Vertices};
use popops::{choose_slice, counted_loop, mapped_like, sum_partials, update_chosen, zero, zeros};
use smallvec::SmallVec;

use super::{Problem, RESULT, Split};

/// A planned product. Only its vertices differ from one kind to the next.
pub(crate) trait Build<const A: usize> {
    fn planned(&self) -> (&Problem<A>, &Split<A>);

    /// Adds one compute set, which has a vertex for each block of `pass`. `partials` stacks tensors of the result's shape.
    fn multiply(
        &self,
        cx: &mut Cx<'_>,
        operands: &[Tensor; 2],
        partials: &Tensor,
        pass: &[usize; A],
        accumulates: bool,
    ) -> Result<()>;

    fn create(&self, graph: &Graph, tensor: usize, name: &str) -> Result<Tensor> {
        let (problem, split) = self.planned();
        let serial_axis = problem.serial_axis(&split.pass);
        let Some(position) = problem.axes[tensor].iter().position(|&axis| Some(axis) == serial_axis) else {
            return self.create_for_pass(graph, tensor, &problem.sizes, name);
        };
        let axis = problem.axes[tensor][position];
        let passes = (0..problem.sizes[axis]).step_by(split.pass[axis]).map(|start| {
            let mut pass = split.pass;
            pass[axis] = pass[axis].min(problem.sizes[axis] - start);
            self.create_for_pass(graph, tensor, &pass, name)
        });
        Tensor::concat(&passes.collect::<Result<Vec<_>>>()?, position)
    }

    /// Each block is dealt over tiles that use it.
    fn create_for_pass(&self, graph: &Graph, tensor: usize, pass: &[usize; A], name: &str) -> Result<Tensor> {
        let (problem, split) = self.planned();
        let block =
            problem.axes[tensor].iter().map(|&axis| problem.stored_block(tensor, axis, split.block[axis]));
        let grid = Grid::new(&problem.shape(tensor, pass), &block.collect::<Vec<_>>())?;
        let counts = split.counts();
        let dtype = if tensor == RESULT { problem.result } else { problem.dtype };
        graph.add_blocked_variable(dtype, &grid, name, |block| {
            let position = SmallVec::<[_; 6]>::from_slice(block.position());
            let users = problem.users(&counts, tensor);
            let homes = problem.homes(tensor, block.ranges().iter().map(Range::len).product(), users);
            (0..homes).map(move |home| problem.user(&counts, tensor, &position, home * users / homes))
        })
    }

    fn product(&self, cx: &mut Cx<'_>, operands: &[Tensor; 2]) -> Result<Tensor> {
        let (problem, split) = self.planned();
        if problem.extents.as_flattened().contains(&0) {
            return zeros(cx, problem.result, &problem.shape(RESULT, &problem.sizes), "out");
        }
        match problem.serial_axis(&split.pass) {
            None => self.whole_pass(cx, operands, &split.pass),
            Some(axis) => self.in_passes(cx, operands, axis),
        }
    }

    fn whole_pass(&self, cx: &mut Cx<'_>, operands: &[Tensor; 2], pass: &[usize; A]) -> Result<Tensor> {
        let partials = self.create_partials(cx, pass)?;
        self.multiply(cx, operands, &partials, pass, false)?;
        self.finish(cx, &partials, pass)
    }

    /// A loop over the passes of full size, then one more pass over what is left.
    fn in_passes(&self, cx: &mut Cx<'_>, operands: &[Tensor; 2], axis: usize) -> Result<Tensor> {
        let (problem, Split { pass, .. }) = self.planned();
        let size = problem.sizes[axis];
        let step = pass[axis];
        let mut last = *pass;
        let count = size / step;
        let position_in = |tensor: usize| problem.axes[tensor].iter().position(|&own| own == axis);
        last[axis] = size % step;

        let mut current = operands.clone();
        let mut rest = operands.clone();
        let mut choices = [Vec::new(), Vec::new()];
        for side in 0..2 {
            let Some(position) = position_in(side) else { continue };
            let slice = |range| operands[side].slice(position, range);
            current[side] = self.create_for_pass(cx, side, pass, "slice")?;
            rest[side] = slice(count * step..size)?;
            let slices = (0..count).map(|number| slice(number * step..(number + 1) * step));
            choices[side] = mapped_like(cx, slices.collect::<Result<_>>()?, &current[side])?;
        }
        let choose = |cx: &mut Cx<'_>, index: &Tensor| {
            let mut sliced = choices.iter().zip(&current).filter(|(choices, _)| !choices.is_empty());
            sliced.try_for_each(|(choices, current)| choose_slice(cx, choices, index, current))
        };

        let Some(position) = position_in(RESULT) else {
            let partials = self.create_partials(cx, pass)?;
            zero(cx, &partials)?;
            counted_loop(cx, count, |cx, index| {
                choose(cx, index)?;
                self.multiply(cx, &current, &partials, pass, true)
            })?;
            if last[axis] > 0 {
                self.multiply(cx, &rest, &partials, &last, true)?;
            }
            return self.finish(cx, &partials, pass);
        };
        let mut results =
            (0..count).map(|_| self.create_for_pass(cx, RESULT, pass, "out")).collect::<Result<Vec<_>>>()?;
        zero(cx, &Tensor::concat(&results, 0)?)?;
        counted_loop(cx, count, |cx, index| {
            choose(cx, index)?;
            let result = self.whole_pass(cx, &current, pass)?;
            update_chosen(cx, &results, index, &result)
        })?;
        if last[axis] > 0 {
            results.push(self.whole_pass(cx, &rest, &last)?);
        }
        Tensor::concat(&results, position)
    }

    /// A vertex for each block of `pass`. `describe` gives a block's part of each operand, and its parameters. `suit`
    /// says how the host is best to cut an axis that the result has. Both must follow from the plan and the codelet.
    fn vertices<C: Codelet + Clone + Hash>(
        &self,
        graph: &Graph,
        codelet: C,
        tensors @ [_, _, partials]: [&Tensor; 3],
        pass: &[usize; A],
        suit: impl Fn(usize, Axis) -> Axis,
        describe: impl Fn(&[Range<usize>]) -> ([Part; 2], C::Params) + Send + Sync + 'static,
    ) -> Result<Vertices<C>> {
        let (&problem, &split) = self.planned();
        let counts = split.counts();
        let axis = |axis: usize| match (pass[axis], split.block[axis]) {
            (len, block) if problem.axes[RESULT].contains(&axis) => suit(axis, Axis::independent(len, block)),
            (len, block) if problem.partials == DType::F32 => Axis::summed(len, block),
            (len, block) => Axis::fixed(len, block),
        };
        let shape = partials.shape()[1..].to_vec();
        let summed: Vec<_> = problem.lacking(RESULT).filter(|&axis| counts[axis] > 1).collect();
        let describe = move |ranges: &[Range<usize>]| {
            let ([first, second], params) = describe(ranges);
            let place =
                |number, &axis: &usize| number * counts[axis] + ranges[axis].start / split.block[axis];
            let partial = summed.iter().rev().fold(0, place);
            let own: SmallVec<[_; 6]> =
                problem.axes[RESULT].iter().map(|&axis| ranges[axis].clone()).collect();
            (
                [first, second, Part::block(&shape, &own).shifted(partial * shape.iter().product::<usize>())],
                params,
            )
        };
        let tile_of =
            |block: &Block| problem.tile(&counts, &std::array::from_fn(|axis| block.position()[axis]));
        let key = (codelet.clone(), problem, split.pass, split.block, pass, tensors.map(Tensor::shape));
        let axes: [_; A] = std::array::from_fn(axis);
        graph
            .try_cached_plan(&key, || Vertices::in_blocks(codelet, tensors, &axes, tile_of, describe))?
            .with_tensors(tensors)
    }

    /// A result for each block of the axes that are summed over, each part of it on the tile that computes it.
    fn create_partials(&self, graph: &Graph, pass: &[usize; A]) -> Result<Tensor> {
        let (problem, split) = self.planned();
        let counts = split.counts();
        let shape = [vec![problem.users(&counts, RESULT)], problem.shape(RESULT, pass)].concat();
        let block: Vec<_> =
            [1].into_iter().chain(problem.axes[RESULT].iter().map(|&axis| split.block[axis])).collect();
        let tile_of =
            |block: &Block| [problem.user(&counts, RESULT, &block.position()[1..], block.position()[0])];
        graph.add_blocked_variable(problem.partials, &Grid::new(&shape, &block)?, "partials", tile_of)
    }

    fn finish(&self, cx: &mut Cx<'_>, partials: &Tensor, pass: &[usize; A]) -> Result<Tensor> {
        if partials.shape()[0] == 1 && partials.dtype() == self.planned().0.result {
            return partials.index(0);
        }
        let out = self.create_for_pass(cx, RESULT, pass, "out")?;
        sum_partials(cx, partials, &out).map(|()| out)
    }
}
