//! Tests of models through the public interface.

mod control;
mod cuts;
mod doubles;
mod expansions;
mod faults;
mod files;
mod fine_tuning;
mod formats;
mod generation;
mod gradients;
mod half;
mod hosts;
mod integers;
mod layer_gradients;
mod layers;
mod limits;
mod losses;
mod operators;
mod own;
mod parameters;
mod patterns;
mod random_graphs;
mod scaling;
mod session;
mod snapshots;
mod softmax_grad_direct;
mod sparse_attention;
mod sparse_weights;
mod streaming;
mod tensor_parallel;
mod training;

use popart_ir::{Array, Builder, Dim, Model, Result, Session, SessionOptions};
use poplar_sim::{EngineOptions, ExecutorKind, Target};

fn options(tiles: usize) -> SessionOptions {
    SessionOptions::default().target(Target::ipu2().with_tiles_per_ipu(tiles))
}

/// Runs on both executors, which must agree.
#[track_caller]
fn run_with(model: &Model, options: SessionOptions, inputs: &[(&str, Array)]) -> Result<Vec<Array>> {
    let [fast, strict] = [ExecutorKind::Fast, ExecutorKind::Strict].map(|executor| {
        let mut session =
            Session::new(model.clone(), options.clone().engine(EngineOptions::default().executor(executor)))?;
        session.run(inputs).map(|outputs| outputs.into_iter().map(|(_, array)| array).collect::<Vec<_>>())
    });
    assert_eq!(fast.as_ref().map_err(ToString::to_string), strict.as_ref().map_err(ToString::to_string));
    fast
}

/// A model whose inputs `a`, `b` and so on are like `arrays`, and whose output is what `body` returns.
fn model_of(opset: i64, arrays: &[Array], body: impl FnOnce(&mut Builder) -> String) -> Result<Model> {
    let mut builder = Builder::new(opset);
    for (name, array) in named(arrays) {
        builder.input(
            name,
            array.element_type().on_device(),
            &array.shape().iter().map(|&size| Dim::from(size)).collect::<Vec<_>>(),
        );
    }
    let output = body(&mut builder);
    builder.output(&output);
    builder.model()
}

fn named(arrays: &[Array]) -> Vec<(&'static str, Array)> {
    ["a", "b", "c", "d"].into_iter().zip(arrays.iter().cloned()).collect()
}

#[track_caller]
fn eval(opset: i64, arrays: &[Array], body: impl FnOnce(&mut Builder) -> String) -> Result<Array> {
    Ok(run_with(&model_of(opset, arrays, body)?, options(37), &named(arrays))?.remove(0))
}

#[track_caller]
fn assert_close(actual: &Array, expected: &popart_ir::ndarray::ArrayD<f64>, tolerance: f64) {
    test_device::assert_close(&actual.to_f64().mapv(|value| value as f32).into(), expected, tolerance);
}

/// Adds a list of integers as an initializer.
fn ints(builder: &mut Builder, name: &str, values: &[i64]) -> String {
    builder.initializer(name, popart_ir::ndarray::arr1(values))
}
