//! Checks a sparse layer against the host.

use anyhow::{Context, Result};
use popart_ir::Array;
use poplar_sim::{DType, Engine, EngineOptions, Executable, Profile};
use popsim_inputs::random;
use popsim_inputs::sparse::{Layer, OPERANDS, Problem, RESULTS};
use popsparse::SparseMatrix;

use crate::{Failed, console};

/// Runs on random operands. Returns the run's profile, and the largest error relative to the largest value.
pub(super) fn verify(
    layer: &Layer,
    executable: Executable,
    problem: &Problem,
    matrix: &SparseMatrix,
    options: EngineOptions,
    seed: u64,
) -> Result<(Profile, f64)> {
    let mut engine = Engine::with_options(executable, options).map_err(popart_ir::Error::from)?;
    let buckets = layer.dynamic.as_ref().map(|(plan, weights)| {
        let buckets = plan.partition(std::slice::from_ref(matrix))?;
        weights.write(&mut engine, &buckets).map(|()| buckets)
    });
    let buckets = buckets.transpose()?;
    let mut operands = Vec::new();
    for (operand, features) in
        [problem.weights.shape[1], problem.weights.shape[0]].into_iter().enumerate().take(problem.passes())
    {
        let values =
            random::array(seed, 2 + operand as u64, problem.dtype.into(), &[features * problem.batch])?;
        engine.feed(OPERANDS[operand], values.to_device(problem.dtype)?)?;
        operands.push(values.to_f64().into_raw_vec_and_offset().0);
    }
    engine.run(0).map_err(popart_ir::Error::from)?;

    let mut worst = 0.0_f64;
    for (pass, expected) in host_results(problem, matrix, &operands).into_iter().enumerate() {
        let mut result = engine.drain(RESULTS[pass])?.pop().context("a pass gave no result")?;
        if let Some(buckets) = buckets.as_ref().filter(|_| pass == 2) {
            result = buckets.unpack(&result)?[0].values().into();
        }
        let largest = expected.iter().fold(f64::MIN_POSITIVE, |largest, value| largest.max(value.abs()));
        let error = Array::from(result)
            .to_f64()
            .iter()
            .zip(expected)
            .map(|(value, expected)| (value - expected).abs() / largest)
            .max_by(f64::total_cmp);
        worst = error.into_iter().chain([worst]).max_by(f64::total_cmp).unwrap_or(worst);
        if worst.is_nan() || worst > if problem.dtype == DType::F16 { 1e-2 } else { 1e-4 } {
            console::note(format_args!(
                "error: the {} differs from the host's by {worst:.1e} of its largest value",
                RESULTS[pass]
            ));
            return Err(Failed.into());
        }
    }
    Ok((engine.profile(), worst))
}

/// The result of each pass, by a plain loop over the stored weights.
fn host_results(problem: &Problem, matrix: &SparseMatrix, operands: &[Vec<f64>]) -> Vec<Vec<f64>> {
    let [height, width] = problem.weights.block;
    let batch = problem.batch;
    let lens = [problem.weights.shape[0] * batch, problem.weights.shape[1] * batch, matrix.values().len()];
    let mut results: Vec<_> = lens.into_iter().take(problem.passes()).map(|len| vec![0.0; len]).collect();
    for (at, &weight) in matrix.values().iter().enumerate() {
        let [row, column] = matrix.pattern().positions()[at / (height * width)];
        let output = (row * height + at / width % height) * batch;
        let input = (column * width + at % width) * batch;
        for example in 0..batch {
            results[0][output + example] += f64::from(weight) * operands[0][input + example];
            if let Some(gradient) = operands.get(1) {
                results[1][input + example] += f64::from(weight) * gradient[output + example];
                results[2][at] += gradient[output + example] * operands[0][input + example];
            }
        }
    }
    results
}
