//! Element-wise, reducing, gathering and rearranging operations on the simulated IPU.
//!
//! An operation takes a [`Cx`](poplar_sim::Cx) and tensors, adds vertices, and returns tensors.
//!
//! ```
//! use popops::poplar_sim::{Cx, Engine, Graph, Program, Target};
//! use popops::{ReduceOp, arg};
//!
//! let (graph, mut program) = (Graph::new(Target::ipu2())?, Program::new());
//! let x = graph.add_constant([1.0_f32, 2.0, 3.0], "x");
//! graph.map_tensor_linearly(&x)?;
//!
//! let cx = &mut Cx::new(&graph, &mut program);
//! let y = popops::map(cx, &(arg(0) * arg(0) + 1.0), &[&x])?;
//! graph.create_host_read("sum", &popops::reduce(cx, &y, &[0], ReduceOp::Sum)?)?;
//!
//! let mut engine = Engine::new(graph.compile(&[program])?)?;
//! engine.run(0)?;
//! assert_eq!(engine.read("sum")?.to_vec::<f32>()?, [17.0]);
//! # Ok::<(), popops::poplar_sim::Error>(())
//! ```
#![forbid(unsafe_code)]

mod arg_reduce;
mod bit_cast;
mod collectives;
mod cumulative;
pub mod cycles;
mod dynamic;
mod extremes;
mod fill;
mod gather;
mod iota;
mod loops;
mod map;
mod number;
mod packed;
mod pad;
mod random;
mod reduce;
mod reduce_op;
mod regroup;
pub mod replicas;
mod scan;
mod sequence;
mod slots;
mod sort;
mod stash;
mod transpose;

pub use arg_reduce::{arg_max, arg_min};
pub use bit_cast::bit_cast;
pub use collectives::{all_gather, all_reduce, reduce_scatter};
pub use cumulative::{cumulative, cumulative_exclusive};
pub use dynamic::{dynamic_slice, dynamic_update};
pub use extremes::extremes;
pub use fill::{fill, zero, zeros};
pub use gather::{GatherPlan, ScatterOp, gather, gather_elements, scatter, scatter_elements};
pub use iota::{iota, one_hot};
pub use loops::{choose_slice, counted_loop, mapped_like, update_chosen};
pub use map::{Expr, arg, broadcast_shape, cast, map, map_in_place, map_reusing, scaled_add};
pub use number::Number;
pub use packed::{pack, unpack};
pub use pad::{PadMapping, Padding, pad};
pub use poplar_sim;
pub use random::{Distribution, dropout, random};
pub use reduce::{reduce, reduce_as, sum_partials};
pub use reduce_op::ReduceOp;
pub use regroup::regroup_if_possible;
pub use scan::{Scan, Trip};
pub use sequence::Sequence;
pub use sort::{SortOrder, Sorted, sort, top_k};
pub use stash::Stash;
pub use transpose::transpose;
