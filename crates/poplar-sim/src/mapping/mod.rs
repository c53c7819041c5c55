//! Which tile is home to each element of a variable, and helpers that choose such mappings.

mod blocked;
mod grouping;
mod layout;
mod linear;
mod runs;

pub use blocked::{Block, Grid};
pub use grouping::Grouping;
pub(crate) use layout::Layout;
pub use linear::LinearMapping;
pub(crate) use runs::Runs;
