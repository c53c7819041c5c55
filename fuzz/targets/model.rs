//! An ONNX model, from its bytes through compiling, for inference and for training.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use popart_ir::{Loss, Model, Optimizer, Training};
use popsim_fuzz::{compile_and_run, mutate_message, small_device};

fuzz_mutator!(|data: &mut [u8], size: usize, max: usize, seed: u32| {
    mutate_message(data, size, max, seed)
});

fuzz_target!(|bytes: &[u8]| {
    let Ok(model) = Model::from_bytes(bytes.to_vec()) else { return };
    if compile_and_run(&model, small_device()).is_ok() {
        let training = Training::new(Loss::MeanSquaredError("labels".into()), Optimizer::sgd(0.1));
        let _ =
            compile_and_run(&model, small_device().training(training).half(bytes.len().is_multiple_of(2)));
    }
});
