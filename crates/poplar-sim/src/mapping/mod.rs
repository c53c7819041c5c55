//! Which tile is home to each element of a variable, and shapes that are cut into blocks.

mod grid;
mod layout;
mod runs;

pub use grid::{Block, Grid};
pub(crate) use layout::Layout;
pub(crate) use runs::Runs;
