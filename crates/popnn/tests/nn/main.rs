//! Each operation against its definition in f64, on both executors.

mod norms;
mod ops;
mod pool;
mod recurrent;

use poplar_sim::ndarray::ArrayD;
use test_device::{floats, random};

/// Checks a gradient by the change in `loss` along one random direction.
#[track_caller]
fn check_slope(gradient: &poplar_sim::Data, at: &ArrayD<f64>, loss: impl Fn(&ArrayD<f64>) -> f64) {
    let direction = random(9, at.shape()).mapv(f64::from);
    let expected = (loss(&(at + &direction * 1e-6)) - loss(&(at - &direction * 1e-6))) / 2e-6;
    let terms = floats(gradient) * direction;
    assert!(
        (terms.sum() - expected).abs() <= 1e-5 * (1.0 + terms.abs().sum()),
        "{} is not {expected}",
        terms.sum()
    );
}
