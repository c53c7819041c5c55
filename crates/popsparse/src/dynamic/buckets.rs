//! The host's side of a dynamic layer: putting a pattern's blocks into buckets.
//!
//! A bucket has its blocks' values, and 16-bit words that say where they belong. For each cell that it has blocks of,
//! those are the cell and its number of rows, and then for each row: the row, its number of blocks, and their columns.

use poplar_sim::half::f16;
use poplar_sim::{DType, Data, Result, ensure};

use super::DynamicPlan;
use super::plan::Layout;
use crate::{Pattern, SparseMatrix};

/// Stands where the next cell would.
const END: u16 = u16::MAX;

/// One pattern and its values for each group, ready to be [written](crate::DynamicWeights::write) to the device.
#[derive(Clone, Debug)]
pub struct Buckets {
    pub(super) values: Data,
    pub(super) words: Data,
    pub(super) layout: Layout,
    hops: usize,
    /// Each group's pattern, and the place of each of its blocks among all buckets'.
    places: Vec<(Pattern, Vec<usize>)>,
}

impl Buckets {
    /// The extra steps that each pass takes to bring spilled blocks to their cells. It is 0 if none spilled.
    pub fn hops(&self) -> usize {
        self.hops
    }

    /// What goes into each of [the weights' parts](DynamicPlan::part_types).
    pub fn parts(&self) -> [Data; 3] {
        [self.values.clone(), self.words.clone(), Data::scalar(self.hops as u32)]
    }

    /// Where each block of a group's pattern is among the values, counted in blocks.
    pub fn places(&self, group: usize) -> &[usize] {
        &self.places[group].1
    }

    /// The matrices that have these buckets' patterns and other values, such as a weight gradient from the device.
    pub fn unpack(&self, values: &Data) -> Result<Vec<SparseMatrix>> {
        ensure!(
            values.len() == self.values.len(),
            "buckets",
            "hold {} values, not {}",
            self.values.len(),
            values.len()
        );
        let values = if values.dtype() == DType::F16 {
            values.to_vec::<f16>()?.into_iter().map(f32::from).collect()
        } else {
            values.to_vec::<f32>()?
        };
        let matrix = |(pattern, places): &(Pattern, Vec<usize>)| {
            SparseMatrix::new(
                pattern.clone(),
                places
                    .iter()
                    .flat_map(|place| &values[place * pattern.area()..][..pattern.area()])
                    .copied()
                    .collect(),
            )
        };
        self.places.iter().map(matrix).collect()
    }
}

/// Calls `visit(place, row, column)` for each of a bucket's blocks that belongs to `cell`.
pub(super) fn for_each_block(
    mut words: &[u16],
    cell: u16,
    mut visit: impl FnMut(usize, usize, usize),
) -> Option<()> {
    let mut place = 0;
    while let [owner, rows, rest @ ..] = words
        && *owner != END
    {
        words = rest;
        for _ in 0..*rows {
            let (&[row, count], rest) = words.split_first_chunk()?;
            let columns;
            (columns, words) = rest.split_at_checked(count.into())?;
            if *owner == cell {
                (place..).zip(columns).for_each(|(place, &column)| visit(place, row.into(), column.into()));
            }
            place += columns.len();
        }
    }
    Some(())
}

/// A block that is waiting for a bucket: its number in its pattern, and its row and column within its cell.
type Waiting = (u32, u16, u16);

#[derive(Clone, Default)]
struct Bucket {
    words: Vec<u16>,
    blocks: Vec<u32>,
}

impl Bucket {
    /// Takes up to `most` blocks of `cell` from the front of `waiting`, as far as there is room.
    fn fill(&mut self, plan: &DynamicPlan, cell: usize, waiting: &mut &[Waiting], most: usize) {
        let header = self.words.len();
        let limit = plan.capacity.min(self.blocks.len() + most);
        while let Some(&(_, row, _)) = waiting.first() {
            let room = plan
                .words
                .saturating_sub(self.words.len().max(header + 2) + 2)
                .min(limit - self.blocks.len());
            let count = waiting.iter().take(room).take_while(|block| block.1 == row).count();
            if count == 0 {
                return;
            }
            if self.words.len() == header {
                self.words.extend([cell as u16, 0]);
            }
            self.words[header + 1] += 1;
            self.words
                .extend([row, count as u16].into_iter().chain(waiting[..count].iter().map(|block| block.2)));
            self.blocks.extend(waiting[..count].iter().map(|block| block.0));
            *waiting = &waiting[count..];
        }
    }
}

impl DynamicPlan {
    /// Fills the buckets from one matrix for each group. A pattern that does not fit is an error.
    #[doc(alias = "createSparsityDataImpl")]
    pub fn partition(&self, matrices: &[SparseMatrix]) -> Result<Buckets> {
        let params = self.params;
        let area = self.params.area();
        let is_for_layer = |matrix: &SparseMatrix| {
            matrix.pattern().shape() == params.sizes[..2] && matrix.pattern().block() == params.block
        };
        let needed =
            format!("{} matrices of {:?} in blocks of {:?}", params.groups, &params.sizes[..2], params.block);
        ensure!(
            matrices.len() == params.groups && matrices.iter().all(is_for_layer),
            "sparse layer",
            "needs {needed}"
        );

        let mut values = vec![0.0; self.room() * area];
        let mut words = vec![END; self.tiles() * self.words];
        let mut places = Vec::new();
        let mut hops = 0;
        for (group, matrix) in matrices.iter().enumerate() {
            let (buckets, furthest) = self.fill_group(group, matrix.pattern())?;
            let mut own_places = vec![0; matrix.pattern().positions().len()];
            for (tile, bucket) in (self.tile(group, [0; 3])..).zip(buckets) {
                words[tile * self.words..][..bucket.words.len()].copy_from_slice(&bucket.words);
                for (place, block) in (tile * self.capacity..).zip(bucket.blocks) {
                    values[place * area..][..area]
                        .copy_from_slice(&matrix.values()[block as usize * area..][..area]);
                    own_places[block as usize] = place;
                }
            }
            places.push((matrix.pattern().clone(), own_places));
            hops = hops.max(furthest);
        }
        let halve = |value: f32| {
            f16::from_f32(if value.is_finite() {
                value.clamp(f16::MIN.into(), f16::MAX.into())
            } else {
                value
            })
        };
        let values = if params.dtype == DType::F16 {
            values.into_iter().map(halve).collect::<Vec<_>>().into()
        } else {
            values.into()
        };
        Ok(Buckets { values, words: words.into(), layout: self.layout(), hops, places })
    }

    /// Also returns how far the furthest block spilled. Nearer buckets are tried first by all cells, to keep that low.
    fn fill_group(&self, group: usize, pattern: &Pattern) -> Result<(Vec<Bucket>, usize)> {
        let [_, inputs, shares] = self.counts();
        let cells = self.cells();
        let blocks = pattern.positions().len();
        let place = format!("the pattern of group {group} does not fit");
        ensure!(
            blocks <= self.room() / self.params.groups && blocks <= u32::MAX as usize,
            place,
            "it has {blocks} blocks, and the layer was planned for {}",
            self.params.blocks()
        );
        let sides = [0, 1].map(|axis| self.split[axis] / self.params.block[axis]);
        let mut by_cell = vec![Vec::new(); cells];
        for (&[row, column], number) in pattern.positions().iter().zip(0..) {
            by_cell[row / sides[0] * inputs + column / sides[1]].push((
                number,
                (row % sides[0]) as u16,
                (column % sides[1]) as u16,
            ));
        }
        let (mut waiting, mut buckets): (Vec<&[Waiting]>, _) =
            (by_cell.iter().map(Vec::as_slice).collect(), vec![Bucket::default(); cells * shares]);
        for distance in 0..cells {
            for (cell, waiting) in waiting.iter_mut().enumerate() {
                // A cell's buckets are filled evenly first, since the weight gradient works on each by itself.
                for most in [waiting.len().div_ceil(shares), self.capacity] {
                    buckets[(cell + distance) % cells * shares..][..shares]
                        .iter_mut()
                        .for_each(|bucket| bucket.fill(self, cell, waiting, most));
                }
            }
            if waiting.iter().all(|waiting| waiting.is_empty()) {
                return Ok((buckets, distance));
            }
        }
        let left: usize = waiting.iter().map(|waiting| waiting.len()).sum();
        Err(poplar_sim::Error::invalid(
            place,
            format!("{left} of its {blocks} blocks find no room; plan for a higher density"),
        ))
    }
}
