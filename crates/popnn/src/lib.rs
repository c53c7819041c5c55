//! Neural-network operations on the simulated IPU.
//!
//! ```
//! use popnn::poplar_sim::{Cx, Engine, Graph, Program, Target};
//!
//! let (graph, mut program) = (Graph::new(Target::ipu2())?, Program::new());
//! let logits = graph.add_constant([1000.0_f32, 1000.0, f32::NEG_INFINITY], "logits");
//! graph.map_tensor_linearly(&logits)?;
//! let probabilities = popnn::softmax(&mut Cx::new(&graph, &mut program), &logits, 0)?;
//! graph.create_host_read("p", &probabilities)?;
//!
//! let mut engine = Engine::new(graph.compile(&[program])?)?;
//! engine.run(0)?;
//! assert_eq!(engine.read("p")?.to_vec::<f32>()?, [0.5, 0.5, 0.0]);
//! # Ok::<(), popnn::poplar_sim::Error>(())
//! ```
#![forbid(unsafe_code)]

mod loss;
mod non_linearity;
mod norm;
mod pool;
mod recurrent;
mod rows;
mod softmax;

pub use loss::{Nll, Reduction};
pub use non_linearity::{NonLinearity, non_linearity};
pub use norm::{LocalResponseNorm, Norm, Statistics};
pub use pool::{Pool, PoolKind};
pub use poplin::Window;
pub use recurrent::{Cell, Recurrent, RecurrentInputs};
pub use softmax::{log_softmax, log_softmax_gradient, softmax, softmax_gradient};
pub use {poplar_sim, poplin, popops};

/// A gradient that merely broadcast to its tensor would give wrong sums.
fn check_gradient(
    place: &str,
    of: &poplar_sim::Tensor,
    gradient: &poplar_sim::Tensor,
) -> poplar_sim::Result<()> {
    let fits = of.dtype().is_float() && (of.dtype(), of.shape()) == (gradient.dtype(), gradient.shape());
    poplar_sim::ensure!(fits, place, "{gradient:?} is not a gradient of {of:?}");
    Ok(())
}
