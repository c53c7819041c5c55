//! Bounds on a model that are far above real use, so that a damaged one is refused at once. `docs/limits.md` lists them.

use poplar_sim::{element_count, ensure};

use crate::{Error, Result};

/// Twice NumPy's limit, since some operators are imported through views of twice their rank.
const MAX_RANK: usize = 128;
pub(crate) const MAX_NODES: usize = 1 << 20;
/// How often subgraphs may be imported. Loops within loops multiply, and each may be tried in several ways.
pub(crate) const MAX_SUBGRAPHS: usize = 1 << 17;

/// The number of elements of a shape, if it is within the limits.
pub(crate) fn checked_len(shape: &[usize]) -> Result<usize> {
    ensure!(
        shape.len() <= MAX_RANK,
        "a shape",
        "has {} dimensions, and the limit is {MAX_RANK}",
        shape.len()
    );
    Ok(element_count(shape)?)
}

/// Numbers that must not be negative.
pub(crate) fn sizes(name: &str, given: &[i64]) -> Result<Vec<usize>> {
    let sizes: Result<_, _> = given.iter().map(|&size| size.try_into()).collect();
    sizes.map_err(|_| Error::invalid(format!("{name} {given:?}"), "has a negative size"))
}
