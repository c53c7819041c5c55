//! The jobs of a chain that begins by making partials and adding them up.

use super::{Described, Drafter, keep_vertices_cuts, part_of, stack_height};
use crate::DType;
use crate::engine::fast::cuts::{self, Ranges};
use crate::engine::fast::jobs::{Operand, Place, Slot};
use crate::vertices::Cutting;
use crate::view::Piece;

/// A stack of partials should fit the second-level cache.
const STACK_BYTES: usize = 512 << 10;
/// But it grows rather than have a chain make more calls than this.
const MAX_STACKING_CALLS: usize = 8192;
/// The rows that are needed to add up any number of partials as they are made.
const RUNNING_ROWS: usize = 4;

/// One call that adds to a partial.
struct Term {
    pass: usize,
    step: usize,
    described: Described,
}

impl Drafter<'_> {
    /// Makes each block's partials in the thread's buffer, and adds them up there.
    pub(super) fn summed(&mut self, clear: Option<usize>, passes: &[usize], sum: usize) -> Option<()> {
        let first = passes[0];
        let space = self.space(passes[0])?;
        let [stack, out] = &self.group(sum).tensors[..] else { return None };
        let field = self.group(first).result_field()?;
        let height = stack.len() / out.len();
        let adds_by_itself = clear.is_none()
            && stack_height(space) == height
            && space.axes.iter().all(|axis| axis.cutting != Cutting::AsVertices);

        let size = stack.dtype().size();
        let mut demand = self.demand(out.len());
        let keeps_total =
            !adds_by_itself && height > RUNNING_ROWS && [stack.dtype(), out.dtype()] == [DType::F32; 2];
        let rows = if adds_by_itself {
            1
        } else if keeps_total {
            RUNNING_ROWS
        } else {
            height
        };
        if !adds_by_itself {
            let stacks = (rows * out.len() * size).div_ceil(STACK_BYTES);
            demand.for_cache = demand.for_cache.max(stacks.min(MAX_STACKING_CALLS / (height * passes.len())));
        }
        let mut cuts = cuts::cut(&space.axes, demand);
        if !adds_by_itself {
            // The first partial stands for them all.
            keep_vertices_cuts(space, &mut cuts);
            let fixed =
                cuts.iter_mut().zip(&space.axes).filter(|(_, axis)| axis.cutting != Cutting::Anywhere);
            fixed.for_each(|(ranges, _)| ranges.truncate(1));
        }
        let mut covered = 0;
        for (block, described) in self.in_streaming_order(first, &cuts)? {
            let top = described.operands[field].clone();
            let part = part_of(top.pieces.iter().map(|(_, piece)| piece.clone()));
            (part.end() <= out.len()).then_some(())?;
            self.claim(&top, true);
            covered += top.len;

            let total = self.result(self.operand(out, &part), false);
            let is_final = adds_by_itself && out.dtype() == stack.dtype();
            let stack = if is_final { total.slot } else { self.private(rows * top.bytes()) };
            if adds_by_itself {
                self.make(first, described, stack, None);
                if !is_final {
                    self.call(sum, None, vec![stack, total.slot]);
                }
            } else {
                let partials = self.partials(passes, &block, &top, [height, out.len()])?;
                (clear.is_some() || partials.iter().all(|calls| calls.len() == 1)).then_some(())?;
                self.add_up(partials, (clear, sum), (stack, rows), total.slot);
            }
            self.finish_job(vec![total]);
        }
        (covered == out.len()).then_some(())
    }

    /// The calls that make each partial under `top`, in a stack of so many rows of so many elements.
    fn partials(
        &self,
        passes: &[usize],
        block: &Ranges,
        top: &Operand,
        [height, width]: [usize; 2],
    ) -> Option<Vec<Vec<Term>>> {
        let mut partials: Vec<Vec<Term>> = (0..height).map(|_| Vec::new()).collect();
        for (pass, &step) in passes.iter().enumerate() {
            let space = self.space(step)?;
            let is_alike = space.axes.len() == block.len()
                && space.axes.iter().zip(&self.space(passes[0])?.axes).all(|(own, first)| {
                    own.cutting == first.cutting && (own.cutting != Cutting::Anywhere || own.len == first.len)
                });
            let mut cuts: Vec<Ranges> = block.iter().map(|range| vec![range.clone()]).collect();
            is_alike.then(|| keep_vertices_cuts(space, &mut cuts))?;
            for block in cuts::blocks(&cuts) {
                let described = self.describe(step, &block)?;
                let row = row_under(top, &described.operands[self.group(step).result_field()?], width)?;
                partials.get_mut(row)?.push(Term { pass, step, described });
            }
        }
        Some(partials)
    }

    /// Makes the partials in a stack of so many rows, and their sum in `total`.
    ///
    /// If they do not all fit, the stack is two pairs of a total so far and a partial. Each pair's sum starts the other.
    fn add_up(
        &mut self,
        partials: Vec<Vec<Term>>,
        (clear, sum): (Option<usize>, usize),
        (stack, rows): (Slot, usize),
        total: Slot,
    ) {
        let Place::Private(start) = stack.place else { unreachable!("a stack is in the thread's buffer") };
        let bytes = stack.bytes / rows;
        let slot = |row: usize, count: usize| Slot {
            place: Place::Private(start + row * bytes),
            bytes: count * bytes,
        };
        let height = partials.len();
        let keeps_total = partials.len() > rows;
        for (number, terms) in partials.into_iter().enumerate() {
            let row = if keeps_total && number > 0 { 3 - 2 * (number % 2) } else { number };
            clear.into_iter().for_each(|clear| self.call(clear, None, vec![slot(row, 1)]));
            for Term { pass, step, described } in terms {
                self.make(step, described, slot(row, 1), clear.map(|_| pass));
            }
            if keeps_total && number > 0 {
                let next = if number + 1 == height { total } else { slot(3 - row, 1) };
                self.call(sum, None, vec![slot(row - 1, 2), next]);
            }
        }
        if !keeps_total {
            self.call(sum, None, vec![stack, total]);
        }
    }

    /// Calls a block's codelet with its one result in `result`.
    fn make(
        &mut self,
        step: usize,
        Described { operands, params }: Described,
        result: Slot,
        pass: Option<usize>,
    ) {
        let fields = operands.into_iter().zip(&self.group(step).fields);
        let slots = fields
            .map(|(operand, field)| if field.access.writes() { result } else { self.input(operand, pass) });
        let slots = slots.collect();
        self.call(step, Some(params), slots);
    }
}

/// How many rows of `width` elements lie between `top` and `own`, if they are otherwise the same.
fn row_under(top: &Operand, own: &Operand, width: usize) -> Option<usize> {
    let distance = own.pieces.first()?.1.index - top.pieces.first()?.1.index;
    let moved =
        top.pieces.iter().map(|(id, piece)| (*id, Piece { index: piece.index + distance, ..piece.clone() }));
    let distance = usize::try_from(distance).ok()?;
    (distance.is_multiple_of(width) && moved.eq(own.pieces.iter().cloned())).then_some(distance / width)
}
