//! Cuts a known pattern into pieces of equal work, however unevenly its blocks lie.
//!
//! A *line* is a row or a column of blocks. Neighbouring lines make a *band*, and each band is cut across into as many
//! *cells* as its blocks need. A cell is worked on by a row of tiles, each of which takes one *share* of the dense side.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use poplar_sim::{Data, Graph, Part, Result, Tensor};

use crate::Pattern;

/// The numbers of cells in a band that are tried.
const CUTS: [usize; 11] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64];
/// A dense operand is fetched in runs of about this many features, since each run is a message.
pub(crate) const RUN: usize = 16;
/// Each block has two positions within its cell, nearly always of 16 bits each.
pub(crate) const POSITION_BYTES: usize = 4;

/// A line that has blocks.
struct Line {
    index: usize,
    /// The blocks of this line and of all before it.
    end: usize,
    /// From its first block to its last.
    span: Range<usize>,
}

/// A pattern's lines along one axis.
pub(crate) struct Lines<'a> {
    pattern: &'a Pattern,
    axis: usize,
    /// The numbers of the blocks, line by line.
    order: Vec<usize>,
    occupied: Vec<Line>,
    /// The cuts that have been made, by their limit on cells.
    known: RefCell<BTreeMap<usize, Vec<Cut>>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Band {
    pub lines: Range<usize>,
    /// Its part of the blocks, line by line.
    blocks: Range<usize>,
    pub cells: usize,
}

/// A way to cut, with the most that any of its cells has to do.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cut {
    pub bands: Arc<[Band]>,
    /// The lines and the cells of each band, without repeats.
    pub kinds: Arc<BTreeSet<(usize, usize)>>,
    pub cells: usize,
    pub blocks: usize,
    /// The features along the lines' axis, and those that it fetches along the other.
    pub own: usize,
    pub fetched: usize,
    /// The cells of one band.
    pub terms: usize,
}

pub(crate) struct Cell {
    /// The features of its band.
    pub own: Range<usize>,
    /// Those along the other axis that its blocks need.
    pub fetched: Vec<Range<usize>>,
    /// The numbers of its blocks, in order.
    pub blocks: Vec<usize>,
    /// Where each block is among the cell's own and fetched features, counted in blocks.
    positions: Vec<[usize; 2]>,
}

impl<'a> Lines<'a> {
    pub(crate) fn new(pattern: &'a Pattern, axis: usize) -> Self {
        let positions = pattern.positions();
        let mut order: Vec<_> = (0..positions.len()).collect();
        order.sort_by_key(|&block| positions[block][axis]);
        let mut end = 0;
        let line = |blocks: &[usize]| {
            let [first, last] = [blocks[0], blocks[blocks.len() - 1]].map(|block| positions[block]);
            end += blocks.len();
            Line { index: first[axis], end, span: first[1 - axis]..last[1 - axis] + 1 }
        };
        let occupied = order.chunk_by(|&a, &b| positions[a][axis] == positions[b][axis]).map(line).collect();
        Self { pattern, axis, order, occupied, known: RefCell::default() }
    }

    /// The cuts into at most `cells` that are worth pricing.
    pub(crate) fn cuts(&self, cells: usize) -> Vec<Cut> {
        self.known.borrow_mut().entry(cells).or_insert_with(|| self.new_cuts(cells)).clone()
    }

    fn new_cuts(&self, cells: usize) -> Vec<Cut> {
        let lens = (0..self.occupied.len()).map(|line| self.occupied[line].end - self.before(line));
        let whole_lines = self.evenest(cells, 1, lens.max().unwrap_or(0));
        let across =
            CUTS.into_iter().filter(|&terms| terms <= cells).map(|terms| self.evenest(cells, terms, 0));
        [whole_lines].into_iter().chain(across).collect()
    }

    /// The blocks before an occupied line.
    fn before(&self, line: usize) -> usize {
        line.checked_sub(1).map_or(0, |previous| self.occupied[previous].end)
    }

    /// The cut with the fewest blocks in a cell, but at least `least`, whose bands have about so many `terms`.
    fn evenest(&self, cells: usize, terms: usize, least: usize) -> Cut {
        let mut too_few = self.order.len().div_ceil(cells).max(least).max(1) - 1;
        let mut leap = 1 + too_few / 64;
        let mut bands = loop {
            match self.bands(cells, terms, too_few + leap) {
                Some(bands) => break bands,
                None => (too_few, leap) = (too_few + leap, 2 * leap),
            }
        };
        // Within a per cent of the best is as good.
        while leap > 1 + too_few / 128 {
            match self.bands(cells, terms, too_few + leap / 2) {
                Some(smaller) => (bands, leap) = (smaller, leap / 2),
                None => (too_few, leap) = (too_few + leap / 2, leap - leap / 2),
            }
        }
        self.measured(bands)
    }

    /// Bands of up to `terms` cells of `most` blocks, unless they need more than `cells`.
    fn bands(&self, mut cells: usize, terms: usize, most: usize) -> Option<Vec<Band>> {
        let lines = self.pattern.grid()[self.axis];
        // Empty lines still have to be cleared and sent.
        let tallest = (2 * terms * lines).div_ceil(cells);
        let mut bands = Vec::new();
        let mut start = 0;
        let mut first = 0;
        while start < lines {
            let rest = &self.occupied[first..];
            let before = self.before(first);
            let fitting = rest.partition_point(|line| line.end - before <= terms * most);
            let end = rest.get(fitting).map_or(lines, |line| line.index).clamp(start + 1, start + tallest);
            first += rest.partition_point(|line| line.index < end);
            let blocks = before..self.before(first);
            let own = blocks.len().div_ceil(most).max(1);
            cells = cells.checked_sub(own)?;
            bands.push(Band { lines: start..end, blocks, cells: own });
            start = end;
        }
        Some(bands)
    }

    fn measured(&self, bands: Vec<Band>) -> Cut {
        let [own_side, side] = self.sides();
        let run = self.blocks_per_run();
        let mut cut = Cut::default();
        let mut rest = &self.occupied[..];
        for band in &bands {
            let lines;
            (lines, rest) = rest.split_at(rest.partition_point(|line| line.index < band.lines.end));
            let first = lines.iter().map(|line| line.span.start).min().unwrap_or(0);
            let end = lines.iter().map(|line| line.span.end).max().unwrap_or(0);
            let blocks = band.blocks.len().div_ceil(band.cells);
            let runs = (end.div_ceil(run) - first / run).div_ceil(band.cells).min(blocks);
            cut.cells += band.cells;
            cut.blocks = cut.blocks.max(blocks);
            cut.own = cut.own.max(band.lines.len() * own_side);
            cut.fetched = cut.fetched.max((runs * run * side).min(self.pattern.shape()[1 - self.axis]));
            cut.terms = cut.terms.max(band.cells);
        }
        let kinds = Arc::new(bands.iter().map(|band| (band.lines.len(), band.cells)).collect());
        Cut { bands: bands.into(), kinds, ..cut }
    }

    /// Those of a block, along the lines' axis and along the other.
    fn sides(&self) -> [usize; 2] {
        [self.axis, 1 - self.axis].map(|axis| self.pattern.block()[axis])
    }

    fn blocks_per_run(&self) -> usize {
        (RUN / self.sides()[1]).max(1)
    }

    /// The cells of a cut, band by band.
    pub(crate) fn cells(&self, cut: &Cut) -> Vec<Cell> {
        let mut cells = Vec::new();
        for band in cut.bands.iter() {
            let mut blocks = self.order[band.blocks.clone()].to_vec();
            blocks.sort_by_key(|&block| self.pattern.positions()[block][1 - self.axis]);
            let bound = |cell: usize| cell * blocks.len() / band.cells;
            cells.extend((0..band.cells).map(|cell| self.cell(band, &blocks[bound(cell)..bound(cell + 1)])));
        }
        cells
    }

    /// `blocks` come in their order along the other axis.
    fn cell(&self, band: &Band, blocks: &[usize]) -> Cell {
        let ([own_side, side], run) = (self.sides(), self.blocks_per_run());
        let features = self.pattern.shape()[1 - self.axis];
        let (mut runs, mut placed) = (Vec::new(), Vec::new());
        for &block in blocks {
            let position = self.pattern.positions()[block];
            let line = position[self.axis];
            let across = position[1 - self.axis];
            if runs.last() != Some(&(across / run)) {
                runs.push(across / run);
            }
            placed.push((block, [line - band.lines.start, (runs.len() - 1) * run + across % run]));
        }
        placed.sort_unstable();
        let as_features =
            |runs: &[usize]| runs[0] * run * side..features.min((runs[0] + runs.len()) * run * side);
        let (blocks, positions) = placed.into_iter().unzip();
        Cell {
            own: band.lines.start * own_side..band.lines.end * own_side,
            fetched: runs.chunk_by(|a, b| a + 1 == *b).map(as_features).collect(),
            blocks,
            positions,
        }
    }
}

/// The tiles of cells and shares.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiling {
    pub shares: usize,
    pub first: usize,
    pub tiles: usize,
}

impl Tiling {
    pub(crate) fn tile(self, cell: usize, share: usize) -> usize {
        (self.first + cell * self.shares + share) % self.tiles
    }

    /// Deals `items` over a cell's tiles, in multiples of `grain`. Cells begin at different shares, so that small ones
    /// spread.
    fn deal(self, cell: usize, items: usize, grain: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let each = items.div_ceil(self.shares).max(1).next_multiple_of(grain);
        let dealt = (0..items).step_by(each).map(move |first| first..items.min(first + each));
        (cell..).zip(dealt).map(move |(share, items)| (self.tile(cell, share % self.shares), items))
    }

    /// Maps a tensor of blocks, so that each cell's lie on its own tiles.
    pub(crate) fn map_blocks(self, graph: &Graph, tensor: &Tensor, cells: &[Cell]) -> Result<()> {
        let area = tensor.shape()[1];
        // The exchange moves whole words.
        let grain = 4_usize.div_ceil(area * tensor.dtype().size());
        let mut homes = Vec::new();
        for (number, cell) in cells.iter().enumerate() {
            let dealt = self.deal(number, cell.blocks.len(), grain);
            homes.extend(dealt.map(|(tile, own)| (tile, part_of(&cell.blocks[own], area))));
        }
        graph.set_tile_parts(tensor, &homes)
    }

    /// The blocks' positions within their cells, as a constant that takes tile memory, and each cell's part of it.
    pub(crate) fn add_positions(self, graph: &Graph, cells: &[Cell]) -> Result<(Tensor, Vec<Part>)> {
        let (mut positions, mut parts, mut homes) = (Vec::new(), Vec::new(), Vec::new());
        for (number, cell) in cells.iter().enumerate() {
            let start = positions.len();
            positions.extend(cell.positions.as_flattened().iter().map(|&index| index as u32));
            let part = |blocks: Range<usize>| Part::range(start + 2 * blocks.start..start + 2 * blocks.end);
            homes.extend(self.deal(number, cell.blocks.len(), RUN).map(|(tile, own)| (tile, part(own))));
            parts.push(part(0..cell.blocks.len()));
        }
        let narrow: Result<Vec<u16>, _> = positions.iter().map(|&index| index.try_into()).collect();
        let constant =
            graph.add_constant(narrow.map_or_else(|_| Data::from(positions), Data::from), "positions");
        graph.set_tile_parts(&constant, &homes)?;
        Ok((constant, parts))
    }
}

/// The elements of these blocks, in a tensor of blocks.
pub(crate) fn part_of(blocks: &[usize], area: usize) -> Part {
    let runs = blocks.chunk_by(|a, b| a + 1 == *b);
    runs.map(|run| Part::range(run[0] * area..(run[0] + run.len()) * area)).collect()
}
