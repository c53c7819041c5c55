//! A `.npy` or `.npz` file. What is read must be written back with its shape.
#![no_main]

#[allow(dead_code)]
#[path = "../../crates/popsim-inputs/src/numpy.rs"]
mod numpy;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = numpy::read_npz(bytes, |_| true);
    let Ok(array) = numpy::read_npy(bytes) else { return };
    let mut written = Vec::new();
    numpy::write_npz(&mut written, &[("x".into(), array.clone())]).unwrap();
    assert_eq!(numpy::read_npz(&written, |_| true).unwrap()[0].1.shape(), array.shape());
});
