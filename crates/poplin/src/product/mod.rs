//! What matrix products and convolutions have in common: two operands and a result, each of which has some of a
//! problem's axes. Every axis is cut into blocks over tiles, and one may also be cut into passes over time. The axes
//! that the result lacks are summed over.

mod build;
pub(crate) mod kernel;
mod price;
pub(crate) mod summing;

use std::fmt;

pub(crate) use build::Build;
use poplar_sim::{Axis, DType, Graph, Result, ensure};
pub(crate) use price::Search;

use crate::MatMulOptions;

/// Exchange code for one operand may take this fraction of a tile before the operand is transposed instead.
pub(crate) const CODE_FRACTION: u64 = 128;
/// The position of the result among a product's three tensors.
pub(crate) const RESULT: usize = 2;

#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct Problem<const A: usize> {
    pub dtype: DType,
    /// That of the result.
    pub result: DType,
    pub partials: DType,
    pub sizes: [usize; A],
    /// The axis that each dimension of each tensor follows.
    pub axes: [&'static [usize]; 3],
    /// Each tensor's sizes by axis. They differ from `sizes` only where a convolution's operand is seen through windows.
    pub extents: [[usize; A]; 3],
    /// Which operands the plan creates.
    pub created: [bool; 2],
    /// The axes in the order in which their blocks are dealt to tiles, outermost first.
    pub tile_order: [usize; A],
    pub tiles: usize,
    /// The tile of the first block.
    pub first_tile: usize,
    pub budget: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Split<const A: usize> {
    /// What one pass covers. It is the whole problem, except along the axis that is split over time.
    pub pass: [usize; A],
    /// What one tile covers in a pass.
    pub block: [usize; A],
    pub cycles: u64,
    pub temporary_bytes: u64,
}

/// The power of two by which the fp8 unit scales each operand. With it, the sums of 1.4.3 codes stay within f16.
pub const FP8_SCALE: f32 = 1.0 / 256.0;

/// The type of a product or convolution of operands of `dtype`. The fp8 unit gives f16.
pub fn result_type(dtype: DType) -> DType {
    if dtype.is_ipu_fp8() { DType::F16 } else { dtype }
}

impl MatMulOptions {
    /// The type of the partials, and the bytes that temporaries may take.
    pub(crate) fn resolve(self, graph: &Graph, dtype: DType, place: &str) -> Result<(DType, u64)> {
        let Self { partials, memory_proportion: proportion } = self;
        ensure!(partials.is_float(), place, "partials must be f16 or f32, not {partials}");
        if dtype.is_ipu_fp8() {
            let target = graph.target();
            ensure!(
                target.amp_units_fp8 > 0,
                place,
                "target `{}` has no fp8 unit, as ipu21 has",
                target.name
            );
        } else {
            dtype.check_arithmetic(place)?;
        }
        Ok((
            if dtype == DType::F16 { partials } else { result_type(dtype) },
            poplar_sim::kit::memory_budget(graph.target(), proportion, place)?,
        ))
    }
}

impl<const A: usize> Split<A> {
    /// The number of blocks along each axis.
    pub(crate) fn counts(&self) -> [usize; A] {
        std::array::from_fn(|axis| self.pass[axis].div_ceil(self.block[axis]))
    }
}

impl<const A: usize> Problem<A> {
    /// The axis that is split over time, if any.
    pub(crate) fn serial_axis(&self, pass: &[usize; A]) -> Option<usize> {
        (0..A).find(|&axis| pass[axis] < self.sizes[axis])
    }

    /// A tensor's shape in one pass.
    pub(crate) fn shape(&self, tensor: usize, pass: &[usize; A]) -> Vec<usize> {
        let size = |&axis: &usize| {
            if pass[axis] < self.sizes[axis] { pass[axis] } else { self.extents[tensor][axis] }
        };
        self.axes[tensor].iter().map(size).collect()
    }

    /// Says how `split` cuts each axis that is longer than 1.
    pub(crate) fn describe(
        &self,
        split: &Split<A>,
        names: [&str; A],
        f: &mut fmt::Formatter<'_>,
    ) -> fmt::Result {
        let long: Vec<_> = (0..A).filter(|&axis| self.sizes[axis] != 1).collect();
        let text =
            |of: &dyn Fn(usize) -> String| long.iter().map(|&axis| of(axis)).collect::<Vec<_>>().join("×");
        let [sizes, block] = [self.sizes, split.block].map(|sizes| text(&|axis| sizes[axis].to_string()));
        let legend = text(&|axis| names[axis].into());
        let tiles = split.counts().iter().product::<usize>();
        write!(f, "{} {sizes} ({legend}) in blocks of {block} on {tiles} tiles", self.dtype)?;
        if let Some(axis) = self.serial_axis(&split.pass) {
            write!(f, ", {} passes over {}", self.sizes[axis].div_ceil(split.pass[axis]), names[axis])?;
        }
        write!(f, ": {} cycles, {} B temporary", split.cycles, split.temporary_bytes)
    }

    /// The size along `axis` of the blocks in which a tensor is stored.
    fn stored_block(&self, tensor: usize, axis: usize, block: usize) -> usize {
        let size = self.sizes[axis];
        let extent = self.extents[tensor][axis];
        if size == extent { block } else { extent.div_ceil(size.max(1).div_ceil(block)).max(1) }
    }

    /// The axes along which tiles share a block of this tensor, innermost first.
    fn lacking(&self, tensor: usize) -> impl Iterator<Item = usize> {
        self.tile_order.into_iter().rev().filter(move |axis| !self.axes[tensor].contains(axis))
    }

    /// Whether the tiles that share a block of this tensor are pairs of neighbours.
    fn is_shared_by_pairs(&self, counts: &[usize; A], tensor: usize) -> bool {
        let innermost = self
            .tile_order
            .iter()
            .rev()
            .take_while(|&axis| counts[*axis] == 1 || !self.axes[tensor].contains(axis));
        let neighbours: usize = innermost.map(|&axis| counts[axis]).product();
        neighbours.is_multiple_of(2) && self.tiles.is_multiple_of(2) && self.users(counts, tensor) > 2
    }

    fn tile(&self, counts: &[usize; A], position: &[usize; A]) -> usize {
        let number = self.tile_order.iter().fold(0, |number, &axis| number * counts[axis] + position[axis]);
        (self.first_tile + number) % self.tiles
    }

    /// The tile of the `user`th vertex that works on the block of a tensor at `position`.
    fn user(&self, counts: &[usize; A], tensor: usize, position: &[usize], mut user: usize) -> usize {
        let mut full = [0; A];
        self.axes[tensor].iter().zip(position).for_each(|(&axis, &at)| full[axis] = at);
        for axis in self.lacking(tensor) {
            (user, full[axis]) = (user / counts[axis], user % counts[axis]);
        }
        self.tile(counts, &full)
    }

    /// How many of its `users` hold a part of a block of `len` elements. Each part of an operand is a message to all users,
    /// so it is not made very small.
    fn homes(&self, tensor: usize, len: usize, users: usize) -> usize {
        /// That of PopLibs for weights.
        const MIN_SHARE_BYTES: usize = 256;
        if tensor == RESULT { users } else { (len * self.dtype.size() / MIN_SHARE_BYTES).clamp(1, users) }
    }

    fn users(&self, counts: &[usize; A], tensor: usize) -> usize {
        counts.iter().product::<usize>()
            / self.axes[tensor].iter().map(|&axis| counts[axis]).product::<usize>()
    }
}

/// How the host is best to cut the columns of a right operand that has `rows` rows: not at all if it fits the cache.
pub(crate) fn suit_columns(columns: Axis, dtype: DType, [rows, len]: [usize; 2]) -> Axis {
    const CACHED_ELEMENTS: usize = 16 << 10;
    if rows.saturating_mul(len) <= CACHED_ELEMENTS {
        columns.grain(kernel::PANEL)
    } else {
        // Halves of the left operand are widened again for each panel, so theirs are wider.
        columns.panels(kernel::PANEL * DType::F32.size() / dtype.size().min(DType::F32.size()))
    }
}
