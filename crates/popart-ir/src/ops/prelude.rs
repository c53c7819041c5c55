//! What nearly every operator's file needs. `Result` is that of the op libraries.

pub(super) use std::sync::Arc;

pub(super) use poplar_sim::{Cx, DType, Data, Result, Tensor, ensure};
pub(super) use popops::{Expr, ReduceOp, arg};

pub(super) use super::import::{Import, Item, axes, axis, required};
pub(super) use super::registry::Takes::{Any, Bools, Floats, Integers, Numbers};
pub(super) use super::registry::{Operator, graphcore, microsoft, operator, preview};
pub(super) use super::{Emit, Values};
pub(super) use crate::Error;
pub(super) use crate::ir::{
    Axes, Backward, Division, Gradients, Linearity, Op, Operand, Request, Site, Spread, Type, ValueId,
};
pub(super) use crate::limits::sizes;
