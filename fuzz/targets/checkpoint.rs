//! The message of a checkpoint, for the model among the fixtures. The signature and the checksum are added here.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use popart_ir::ndarray::Array2;
use popart_ir::{Loss, Model, Optimizer, Training, TrainingSession};
use popsim_fuzz::{mutate_message, small_device};

const MODEL: &[u8] = include_bytes!("../../crates/popsim/tests/fixtures/model.onnx");

fuzz_mutator!(|data: &mut [u8], size: usize, max: usize, seed: u32| {
    mutate_message(data, size, max, seed)
});

fuzz_target!(|message: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    let checksum = xxhash_rust::xxh3::xxh3_64(message);
    std::fs::write(&file, [b"popsim checkpoint\n", message, &checksum.to_le_bytes()].concat()).unwrap();
    let training = Training::new(Loss::mean_squared_error("t"), Optimizer::adam(0.1));
    let mut session =
        TrainingSession::new(Model::from_bytes(MODEL).unwrap(), training, small_device()).unwrap();
    if session.load_checkpoint(&file).is_ok() {
        session.step(&["x", "t"].map(|name| (name, Array2::<f32>::ones((2, 2)).into()))).unwrap();
        session.read_weights().unwrap();
    }
});
