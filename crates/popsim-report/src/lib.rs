//! Shows a [`Profile`]: as tables for a terminal, as one self-contained HTML page, and as a trace
//! that Perfetto opens.
//!
//! ```
//! use popsim_report::poplar_sim::{DType, Graph, Program, Target};
//!
//! let graph = Graph::new(Target::ipu2())?;
//! let from = graph.add_linear_variable(DType::F32, &[4096], "from")?;
//! let to = graph.add_linear_variable(DType::F32, &[4096], "to")?;
//! let executable = graph.compile(&[Program::copy(&from.reverse(0)?, &to)])?;
//!
//! assert!(popsim_report::summary(executable.profile()).starts_with("Fits ipu2"));
//! let page = popsim_report::html(executable.profile(), None);
//! assert!(page.starts_with("<!doctype html>"));
//! # Ok::<(), popsim_report::poplar_sim::Error>(())
//! ```
#![forbid(unsafe_code)]

mod comparison;
mod facts;
mod html;
mod ipus;
mod remedies;
mod sparsity;
mod summary;
#[doc(hidden)]
pub mod text;
mod trace;
mod verdict;

pub use comparison::comparison;
pub use html::{generation_html, html};
pub use poplar_sim::{self, Profile};
pub use remedies::{Remedy, remedies};
pub use summary::summary;
pub use trace::trace;
