//! Tests of the simulator through its public interface.

mod codelets;
mod half;
mod mappings;
mod programs;
mod promises;
mod targets;
mod views;

/// The message of the error that `result` must hold.
#[track_caller]
fn error_of<T>(result: poplar_sim::Result<T>) -> String {
    result.err().expect("this should be an error").to_string()
}
