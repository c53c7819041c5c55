//! What the fuzz targets share. Any error is a right answer to a fuzzer; a panic, a hang or a huge allocation is not.

mod protobuf;

use std::sync::Once;

use popart_ir::{Array, Dim, ElementType, Model, Result, Session, SessionOptions};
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
    if profile.cycles.total > 1_000_000 || profile.host_bytes > 1 << 20 || !profile.notes.is_empty() {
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
