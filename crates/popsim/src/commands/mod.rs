//! One module for each command.

pub(crate) mod check;
pub(crate) mod demo;
pub(crate) mod generate;
pub(crate) mod ir;
pub(crate) mod report;
pub(crate) mod run;
pub(crate) mod sparse;
pub(crate) mod targets;
pub(crate) mod train;
