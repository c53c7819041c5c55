//! An ONNX model, from its bytes through compiling, for inference and for training.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use popart_ir::{Loss, Model, Optimizer, Target, Training};
use popsim_fuzz::{compile_and_run, mutate_message, small_device};

fuzz_mutator!(|data: &mut [u8], size: usize, max: usize, seed: u32| {
    mutate_message(data, size, max, seed)
});

fuzz_target!(|bytes: &[u8]| {
    let Ok(model) = Model::from_bytes(bytes.to_vec()) else { return };
    // The length chooses the settings, so that every model is a seed as it is.
    let choice = bytes.len();
    let tiles = if choice.is_multiple_of(11) { 1472 } else { 1 + choice % 7 };
    let device =
        || small_device().target(Target::ipu2().with_tiles_per_ipu(tiles).with_ipus(1 + choice / 2 % 2));
    if compile_and_run(&model, device()).is_ok() {
        let training = Training::new(Loss::mean_squared_error("labels"), Optimizer::sgd(0.1));
        let options =
            device().training(training).half(choice.is_multiple_of(2)).recompute(choice.is_multiple_of(3));
        let _ = compile_and_run(&model, options.accumulate(if choice.is_multiple_of(5) { 2 } else { 1 }));
    }
});
