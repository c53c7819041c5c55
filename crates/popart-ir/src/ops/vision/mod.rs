//! Operators that read images between their pixels, or put patches together.

pub(super) mod deform;
pub(super) mod grid;
pub(super) mod patches;
mod pixels;
pub(super) mod regions;
