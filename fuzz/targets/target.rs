//! A target file, and a small model on it.
#![no_main]

use popart_ir::Builder;
use poplar_sim::{DType, Target};
use popsim_fuzz::{compile_and_run, small_device};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(target) = Target::from_toml(text) else { return };
    assert_eq!(Target::from_toml(&target.to_toml().unwrap()).unwrap(), target);
    let mut builder = Builder::new(13);
    let x = builder.input("x", DType::F16, &[1.into(), 2.into(), 8.into(), 8.into()]);
    let product = builder.op("MatMul", [&x, &x]).add();
    let softmax = builder.op("Softmax", [&product]).add();
    let y = builder.op("Conv", [&x, &softmax]).add();
    builder.output(&y);
    let ipus = target.ipus.min(3);
    let tiles = target.tiles_per_ipu.min(5);
    let options = small_device().target(target.with_ipus(ipus).with_tiles_per_ipu(tiles));
    let _ = compile_and_run(&builder.model().unwrap(), options);
});
