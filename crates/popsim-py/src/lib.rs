//! The native half of the Python package. Options, targets and profiles cross as JSON, and arrays as bytes;
//! `python/popsim` makes Python objects of them.
#![forbid(unsafe_code)]

mod arrays;
mod generator;
mod model;
mod own_operator;
mod poplar;
mod profiles;
mod session;
mod sparse;
mod training;
mod worker;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::generator::{Generator, TextModel};
    #[pymodule_export]
    use super::model::Model;
    #[pymodule_export]
    use super::own_operator::register_operator;
    #[pymodule_export]
    use super::poplar::{ComputeSet, Cx, Engine, Expr, Graph, Program, Stream, Tensor};
    #[pymodule_export]
    use super::profiles::{
        comparison, generation_html, html, load_target, read_profile, summary, target_from_toml,
        target_to_toml, trace, write_text,
    };
    #[pymodule_export]
    use super::session::{Session, compare_f32, fit, profile};
    #[pymodule_export]
    use super::sparse::plan_sparse;
    #[pymodule_export]
    use super::training::Trainer;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
