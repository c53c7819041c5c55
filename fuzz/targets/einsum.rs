//! The equation of an Einsum, after two bytes that give the number and the ranks of its operands.
#![no_main]

use libfuzzer_sys::fuzz_target;
use popart_ir::{Builder, Dim};
use poplar_sim::DType;
use popsim_fuzz::{compile_and_run, small_device};

fuzz_target!(|bytes: &[u8]| {
    let [count, ranks, equation @ ..] = bytes else { return };
    let mut builder = Builder::new(13);
    let operand = |number| {
        let dims = vec![
            Dim::Fixed(1 + usize::from(count >> (2 + number) & 1));
            usize::from(ranks >> (2 * number) & 3)
        ];
        builder.input(&format!("x{number}"), DType::F32, &dims)
    };
    let operands: Vec<_> = (0..=count & 3).map(operand).collect();
    let result =
        builder.op("Einsum", operands).attribute("equation", &*String::from_utf8_lossy(equation)).add();
    builder.output(&result);
    let _ = builder.model().and_then(|model| compile_and_run(&model, small_device()));
});
