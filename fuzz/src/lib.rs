//! What the fuzz targets share. Any error is a right answer to a fuzzer; a panic, a hang or a huge allocation is not.

mod protobuf;

use std::sync::Once;

use popart_ir::{Array, Dim, ElementType, Ir, Model, Result, Session, SessionOptions};
use poplar_sim::{Data, Target};
pub use protobuf::mutate_message;

/// A few tiles, and no threads but the fuzzer's own.
pub fn small_device() -> SessionOptions {
    static THREADS: Once = Once::new();
    THREADS.call_once(|| {
        rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build_global().unwrap()
    });
    SessionOptions::default().target(Target::ipu2().with_tiles_per_ipu(3))
}

/// A broadcast costs the device nothing, but as an output it is written out. The IR prints types as `: f32[2, 3]`.
fn has_large_tensor(ir: &Ir) -> bool {
    ir.to_string()
        .split(" : ")
        .skip(1)
        .filter_map(|rest| rest.split(['[', ']']).nth(1))
        .any(|shape| shape.split(", ").filter_map(|size| size.parse::<f64>().ok()).product::<f64>() > 1e6)
}

/// Compiles, with 2 for every open dimension, and runs on zeros if that is sure to be quick.
pub fn compile_and_run(model: &Model, mut options: SessionOptions) -> Result<()> {
    for input in model.inputs() {
        let size = |dim: &Dim| if let Dim::Fixed(size) = dim { *size } else { 2 };
        options = options.shape(&input.name, &input.dims.iter().flatten().map(size).collect::<Vec<_>>());
    }
    let shapes = options.input_shapes(model, &[])?;
    let mut session = Session::new(model.clone(), options)?;
    let profile = session.compile(&[])?;
    // A note may say that a loop's count is not known.
    let is_slow = profile.cycles.total > 1_000_000 || !profile.notes.is_empty();
    if is_slow || session.ir().is_some_and(has_large_tensor) {
        return Ok(());
    }
    let mut inputs = Vec::new();
    for (input, shape) in model.inputs().iter().zip(shapes) {
        if poplar_sim::element_count(&shape)? > 1 << 20 {
            return Ok(());
        }
        let dtype = input.element_type.map_or(poplar_sim::DType::F32, ElementType::on_device);
        inputs.push((&*input.name, Array::from(Data::zeros(dtype, &shape)?)));
    }
    session.run(&inputs).map(drop)
}
