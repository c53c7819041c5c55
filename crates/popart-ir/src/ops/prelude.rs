//! What nearly every operator's file needs. `Result` is that of the op libraries.

pub(super) use poplar_sim::{Cx, DType, Data, Result, Tensor, ensure};
pub(super) use popops::{Expr, ReduceOp, arg};

pub(super) use super::registry::Takes::{Any, Bools, Floats, Integers, Numbers};
pub(super) use super::registry::{Operator, graphcore, operator};
pub(super) use super::{Op, Values};
pub(super) use crate::Error;
pub(super) use crate::autodiff::{Backward, Gradients};
pub(super) use crate::import::{Import, axes, axis, required, sizes};
pub(super) use crate::ir::{Emit, Type, ValueId};
pub(super) use crate::lower::Site;
