//! An ONNX `.pb` tensor. What is read must be written back as itself.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use popart_ir::Array;

fuzz_mutator!(|data: &mut [u8], size: usize, max: usize, seed: u32| {
    popsim_fuzz::mutate_message(data, size, max, seed)
});

fuzz_target!(|bytes: &[u8]| {
    let Ok((name, array)) = Array::from_onnx(bytes.to_vec()) else { return };
    let written = array.to_onnx(&name);
    assert_eq!(Array::from_onnx(written.clone()).unwrap().1.to_onnx(&name), written);
    assert_eq!(array.to_f64().shape(), array.shape());
});
