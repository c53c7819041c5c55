//! Chooses the blocks in which the host runs a group's vertices.

use std::cmp::Reverse;
use std::ops::Range;

use crate::vertices::{Axis, Cutting};
use crate::view::{Piece, row_major_strides};
use crate::{Part, Tensor};

/// A block's results should stay in the cache until the steps that follow have used them.
pub(super) const RESULTS_PER_JOB: usize = 32 << 10;
/// Each thread gets about this many jobs at least, so that none is left idle for long.
const JOBS_PER_THREAD: usize = 3;

pub(super) type Ranges = Vec<Range<usize>>;

/// How many jobs are wanted.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    /// So that each fits the cache.
    pub for_cache: usize,
    pub threads: usize,
}

/// `0..len` in steps of `width`.
pub(super) fn every(width: usize, len: usize) -> Ranges {
    (0..len).step_by(width).map(|start| start..len.min(start.saturating_add(width))).collect()
}

/// The ranges along each independent axis. The others are left whole.
pub(super) fn cut(axes: &[Axis], Demand { for_cache, threads }: Demand) -> Vec<Ranges> {
    let is_free = |axis: &Axis| axis.cutting == Cutting::Anywhere;
    let panels = |axis: &Axis| every(if is_free(axis) { axis.widest } else { axis.len }, axis.len);
    let mut cuts: Vec<Ranges> = axes.iter().map(panels).collect();
    let wanted = for_cache.max(if threads > 1 { JOBS_PER_THREAD * threads } else { 1 });
    for (number, axis) in axes.iter().enumerate() {
        if !is_free(axis) || cuts[number].len() > 1 {
            continue;
        }
        let jobs: usize = cuts.iter().map(Vec::len).product();
        let grains = axis.len.div_ceil(axis.grain);
        // A few jobs must come out even among the threads.
        let is_even = |parts: &usize| (parts * jobs).is_multiple_of(threads) || parts * jobs >= 16 * threads;
        let parts = (wanted.div_ceil(jobs)..grains).find(is_even).unwrap_or(grains);
        let boundary = |part: usize| {
            ((part as u128 * grains as u128 / parts as u128) as usize * axis.grain).min(axis.len)
        };
        cuts[number] = (0..parts).map(|part| boundary(part)..boundary(part + 1)).collect();
        if parts * jobs >= wanted {
            break;
        }
    }
    cuts
}

/// Every choice of one range along each axis, in row-major order.
pub(super) fn blocks(cuts: &[Ranges]) -> Vec<Ranges> {
    cuts.iter().fold(vec![Vec::new()], |blocks, ranges| {
        let longer =
            |block: &Ranges, range: &Range<usize>| [&block[..], std::slice::from_ref(range)].concat();
        blocks.iter().flat_map(|block| ranges.iter().map(|range| longer(block, range))).collect()
    })
}

/// Boxes that together make `tensor`, each with its elements in the order in which they lie in memory.
pub(super) fn boxes(tensor: &Tensor, demand: Demand) -> Vec<Part> {
    const VECTOR: usize = 16;
    let shape = tensor.shape();
    let strides = row_major_strides(tensor.shape());
    let place =
        |element: i64| tensor.pieces(Piece::run(0, element, 1)).next().map_or(0, |(_, piece)| piece.index);
    let mut order: Vec<usize> = (0..shape.len()).filter(|&axis| shape[axis] > 1).collect();
    order.sort_by_cached_key(|&axis| Reverse(place(strides[axis]).abs_diff(place(0))));
    let grain = |axis: &usize| if Some(axis) == order.last() { VECTOR } else { 1 };
    let axes: Vec<_> =
        order.iter().map(|axis| Axis::independent(shape[*axis], 1).grain(grain(axis))).collect();
    let part_of = |block: &Ranges| {
        let sides = || block.iter().zip(order.iter().map(|&axis| strides[axis]));
        let first = sides().map(|(range, stride)| range.start as i64 * stride).sum();
        let mut part = Part::default();
        part.push(
            Piece::dense(first, sides().map(|(range, stride)| (range.len() as i64, stride))).normalized(),
        );
        part
    };
    blocks(&cut(&axes, demand)).iter().map(part_of).collect()
}
