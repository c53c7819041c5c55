//! Linear algebra on the simulated IPU.
//!
//! [`matmul`] multiplies tensors as they lie. For weights, make a [`MatMulPlan`] first and let it create them, so
//! that they are already where the product needs them. [`convolution`] and [`ConvPlan`] work the same way.
//!
//! ```
//! use poplin::poplar_sim::{Cx, DType, Graph, Program, Target};
//! use poplin::{MatMulOptions, MatMulParams, MatMulPlan};
//!
//! let (graph, mut program) = (Graph::new(Target::ipu2())?, Program::new());
//! let params = MatMulParams::new(DType::F16, 512, 1024, 4096);
//! let plan = MatMulPlan::new(&graph, params, MatMulOptions::default().partials(DType::F16))?;
//! let (x, weights) = (plan.create_lhs(&graph, "x")?, plan.create_rhs(&graph, "weights")?);
//! let y = plan.build(&mut Cx::new(&graph, &mut program), &x, &weights)?;
//! assert_eq!(y.shape(), [1, 512, 4096]);
//!
//! let cycles = graph.compile(&[program])?.profile().cycles.total;
//! assert!(cycles.abs_diff(plan.cycles()) < cycles / 10);
//! # Ok::<(), poplin::poplar_sim::Error>(())
//! ```
#![forbid(unsafe_code)]

mod conv;
pub mod images;
mod matmul;
mod options;
mod product;
mod window;

pub use conv::{ConvParams, ConvPass, ConvPlan, convolution};
pub use matmul::{MatMulParams, MatMulPlan, block_cycles, matmul, matmul_with};
pub use options::MatMulOptions;
pub use poplar_sim;
pub use product::{FP8_SCALE, result_type};
pub use window::{Reach, Window};
