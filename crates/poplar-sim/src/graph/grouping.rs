//! Finding which dimensions of a view are contiguous on tiles.

use num_integer::gcd;

use crate::{Graph, Result, Tensor, ensure};

/// A dimension, and how many consecutive positions of it are stored together.
pub type Grouping = (usize, usize);

impl Graph {
    /// How the elements of `tensor` are grouped in memory, innermost first.
    #[doc(alias = "detectDimGroupings")]
    pub fn detect_dim_groupings(&self, tensor: &Tensor) -> Result<Vec<Grouping>> {
        ensure!(tensor.rank() > 0, "detect_dim_groupings", "a scalar has no dimensions");
        let mut found = Vec::new();
        if tensor.is_empty() {
            return Ok(found);
        }
        // What is left of each dimension, then one axis that holds the groups found so far.
        let rank = tensor.rank();
        let mut rest = tensor.reshape(&[tensor.shape(), &[1]].concat())?;
        loop {
            let grouped = rest.shape()[rank];
            let mut best = (0, 1);
            for axis in (0..rank).filter(|&axis| rest.shape()[axis] > 1) {
                let row = (0..rank)
                    .filter(|&other| other != axis)
                    .try_fold(rest.clone(), |row, other| row.slice(other, 0..1))?;
                let measured = self.row_grouping(&row.flatten())?;
                let size =
                    if measured % grouped == 0 { gcd(measured / grouped, rest.shape()[axis]) } else { 1 };
                if size > best.1 {
                    best = (axis, size);
                }
            }
            let (axis, size) = best;
            if size == 1 {
                return Ok(found);
            }
            found.push(best);
            let mut shape = rest.shape().to_vec();
            shape[axis] /= size;
            let split = rest.reshape(&[&shape[..=axis], &[size], &shape[axis + 1..]].concat())?;
            let order: Vec<_> = (0..=axis).chain(axis + 2..=rank).chain([axis + 1, rank + 1]).collect();
            shape[rank] *= size;
            rest = split.dim_shuffle(&order)?.reshape(&shape)?;
        }
    }

    fn row_grouping(&self, row: &Tensor) -> Result<usize> {
        let mut contiguous = 1;
        let mut broken = row.len() + 1;
        while broken - contiguous > 1 {
            let middle = contiguous.midpoint(broken);
            if row.slice(0, 0..middle)?.is_contiguous() {
                contiguous = middle;
            } else {
                broken = middle;
            }
        }
        if contiguous == 1 {
            return Ok(1);
        }
        let parts = self.shared_parts(row)?;
        let parts = parts.iter().filter(|(tile, _)| tile.is_some());
        let longest = parts.flat_map(|(_, part)| part.intervals()).map(|interval| interval.len()).max();
        let size = gcd(contiguous, longest.unwrap_or(0));
        Ok(if row.len().is_multiple_of(size) { size } else { 1 })
    }
}
