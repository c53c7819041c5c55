//! The sparse planner.

use std::path::PathBuf;

use popart_ir::Result;
use poplar_sim::{CompileOptions, ensure};
use popsim_inputs::sparse::{Layer, Problem, Weights, dense_cycles};
use popsim_options::{DeviceOptions, Keywords, invalid};
use popsparse::{Pattern, SparseMatrix};
use pyo3::prelude::*;

use crate::profiles::to_json;
use crate::worker::{Workers, keywords};

fn weights(options: &Keywords, is_dynamic: bool) -> Result<Weights> {
    let side = options.or("block", 1)?;
    if let Some(path) = options.get::<PathBuf>("file")? {
        return Weights::read(&path, side);
    }
    let needed = |name: &str| invalid(format!("`{name}`"), "is needed, unless there is a `pattern`");
    let size = |name| options.get::<usize>(name)?.ok_or_else(|| needed(name));
    let shape = [size("rows")?, size("cols")?];
    if let Some(positions) = options.get::<Vec<[usize; 2]>>("positions")? {
        let ones = vec![1.0; positions.len()];
        return Weights::of_matrix(&SparseMatrix::new(Pattern::new(shape, [1, 1], positions)?, ones)?, side);
    }
    let density = options.get("density")?.ok_or_else(|| needed("density"))?;
    Weights::of_density(shape, side, density, Some(options.or("seed", 0)?).filter(|_| !is_dynamic))
}

/// Gives the plan in words, the dense layer's cycles, and the profile.
#[pyfunction]
pub(crate) fn plan_sparse(py: Python<'_>, options: &str) -> PyResult<(String, Option<u64>, String)> {
    let options = keywords(options)?;
    Workers::new(&options)?.run(py, move || {
        let device: DeviceOptions = options.parse()?;
        device.refuse_formats()?;
        let batch = options.or("batch", 1)?;
        let dynamic = options.or("dynamic", false)?;
        ensure!(batch > 0, "`batch`", "must be at least 1");
        let problem = Problem {
            weights: weights(&options, dynamic)?,
            batch,
            dtype: device.float_type(),
            dynamic,
            train: options.or("train", false)?,
            target: device.target.target()?,
            partials: device.partials(),
            memory_proportion: device.memory_proportion,
        };
        let Layer { graph, program, description, .. } = Layer::new(&problem)?;
        let executable =
            graph.compile_with(&[program], CompileOptions::default().allow_out_of_memory(true))?;
        Ok((description, dense_cycles(&problem)?, to_json(executable.profile().clone(), "Sparse layer")?))
    })
}
