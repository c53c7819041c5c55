//! Sparse matrices on the simulated IPU.
//!
//! A [`Pattern`] says which blocks are present. On the device, the matrix is a tensor of `[blocks, block area]`, with
//! blocks and their elements both in row-major order. On the host it is a [`SparseMatrix`]. Where the pattern must
//! change without compiling again, use a [`DynamicPlan`].
//!
//! ```
//! use popsparse::poplar_sim::{Cx, DType, Engine, Graph, Program, Target};
//! use popsparse::{Product, SparseMatrix, StaticParams, StaticPlan};
//!
//! let matrix = SparseMatrix::from_matrix_market("%%MatrixMarket matrix coordinate real general\n2 3 2\n1 3 10\n2 1 -1")?;
//! let (graph, mut program) = (Graph::new(Target::ipu2())?, Program::new());
//! let plan = StaticPlan::new(&graph, StaticParams::new(DType::F32, matrix.pattern(), Product::SparseDense, 1))?;
//! let (weights, x) = (plan.create_sparse(&graph, "weights")?, plan.create_dense(&graph, "x")?);
//! graph.set_initial_value(&weights, matrix.values())?;
//! graph.set_initial_value(&x, [1.0_f32, 2.0, 3.0])?;
//! graph.create_host_read("y", &plan.build(&mut Cx::new(&graph, &mut program), &weights, &x)?)?;
//!
//! let mut engine = Engine::new(graph.compile(&[program])?)?;
//! engine.run(0)?;
//! assert_eq!(engine.read("y")?.to_vec::<f32>()?, [30.0, -1.0]);
//! # Ok::<(), popsparse::poplar_sim::Error>(())
//! ```
#![forbid(unsafe_code)]

mod cells;
mod cost;
mod dense;
mod dynamic;
mod host;
mod kernel;
mod pattern;
mod product;
mod sampled;
mod serial;
mod softmax;

pub use dynamic::{Buckets, DynamicParams, DynamicPlan, DynamicWeights};
pub use host::{Compressed, Coo, SparseMatrix};
pub use pattern::Pattern;
pub use poplar_sim;
pub use product::{Product, StaticParams, StaticPlan, matmul};
pub use sampled::{SampledParams, SampledPlan, sampled_matmul};
pub use softmax::{SoftmaxOptions, SubBlockMask, softmax, softmax_gradient, softmax_in_place};
