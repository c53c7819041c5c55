//! The operations of the IR, and the ONNX operators that import as them. One file holds all of one operator or family.

mod activation;
mod attention;
mod batch_norm;
mod cast;
mod concat;
mod constant;
mod control;
mod conv;
mod cumulative;
mod einsum;
mod elementwise;
mod expand;
mod fused;
mod gather;
mod generate;
mod identity;
mod indexing;
mod logic;
mod loss;
mod lrn;
mod matmul;
mod norm;
mod pad;
mod pool;
mod prelude;
mod random;
mod ranking;
mod rearrange;
mod recurrent;
mod reduce;
mod registry;
mod reshape;
mod resize;
mod sequence;
mod slice;
mod softmax;
mod sum;
mod transpose;
mod window;

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

pub(crate) use batch_norm::{BATCH_NORM, UNBIASED_VARIANCE};
pub(crate) use cast::Cast;
pub(crate) use concat::Concat;
pub(crate) use control::Control;
pub(crate) use conv::Conv;
pub(crate) use elementwise::Elementwise;
pub(crate) use expand::Expand;
pub(crate) use fused::Fused;
pub(crate) use generate::Iota;
pub(crate) use identity::{Detach, Identity, IpuCopy};
pub(crate) use loss::NllOp;
pub(crate) use matmul::MatMul;
pub(crate) use norm::Normalize;
pub(crate) use pool::Pooling;
use poplar_sim::{Cx, Error, Graph, Result, Target, Tensor};
use popops::Expr;
pub(crate) use reduce::Reduce;
use registry::Operator;
pub use registry::operator_table;
pub(crate) use registry::{GRAPHCORE, find, is_conduit, is_standard};
pub(crate) use reshape::Reshape;
pub(crate) use slice::{Cut, Slice};
pub(crate) use softmax::{Softmax, SoftmaxGrad};
pub(crate) use sum::Sum;
pub(crate) use transpose::Transpose;

use crate::autodiff::{Backward, Gradients};
use crate::ir::{Type, ValueId};
use crate::lower::Site;

const REGISTRY: &[&[Operator]] = &[
    activation::OPERATORS,
    attention::OPERATORS,
    batch_norm::OPERATORS,
    cast::OPERATORS,
    concat::OPERATORS,
    constant::OPERATORS,
    control::OPERATORS,
    conv::OPERATORS,
    cumulative::OPERATORS,
    einsum::OPERATORS,
    elementwise::OPERATORS,
    expand::OPERATORS,
    gather::OPERATORS,
    generate::OPERATORS,
    identity::OPERATORS,
    indexing::OPERATORS,
    logic::OPERATORS,
    loss::OPERATORS,
    lrn::OPERATORS,
    matmul::OPERATORS,
    norm::OPERATORS,
    pad::OPERATORS,
    pool::OPERATORS,
    random::OPERATORS,
    ranking::OPERATORS,
    rearrange::OPERATORS,
    recurrent::OPERATORS,
    reduce::OPERATORS,
    reshape::OPERATORS,
    resize::OPERATORS,
    sequence::OPERATORS,
    slice::OPERATORS,
    softmax::OPERATORS,
    sum::OPERATORS,
    transpose::OPERATORS,
];

/// The value of each of a node's outputs.
type Values = crate::Result<Vec<ValueId>>;

/// An operation. Its `Debug` form is how the IR prints it.
pub(crate) trait Op: Any + Debug + Send + Sync {
    /// The name by which patterns and users know it.
    fn kind(&self) -> &'static str;

    /// The types of the outputs.
    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>>;

    /// Adds the gradients of the inputs. Left out, differentiating through it is an error that names the node.
    fn gradient(&self, _: &mut Backward<'_>) -> crate::Result<Gradients> {
        Err(no_gradient())
    }

    /// Whether gradients flow back through it at all.
    fn passes_gradient(&self) -> bool {
        true
    }

    fn lower(&self, cx: &mut Cx<'_>, site: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>>;

    /// Whether it only selects or reorders elements, and so adds no program.
    fn is_view(&self, _inputs: &[&Type]) -> bool {
        false
    }

    /// Whether its output is simply its first input.
    fn is_identity(&self, _inputs: &[&Type]) -> bool {
        false
    }

    /// Whether elements affect each other along this axis of the result.
    fn works_along(&self, _axis: usize) -> bool {
        false
    }

    /// The axis of its first input in which it looks up positions, if it does.
    fn looks_up_along(&self) -> Option<usize> {
        None
    }

    /// About how many multiply-adds it has, if it is a product.
    fn multiply_adds(&self, _inputs: &[&Type], _result: &Type) -> f64 {
        0.0
    }

    /// The expression, if it is element-wise and so can be fused with its neighbours.
    fn expr(&self, _inputs: usize) -> Option<Expr> {
        None
    }

    /// The operation to use instead when f32 runs as f16, if it names that type itself.
    fn halved(&self) -> Option<Arc<dyn Op>> {
        None
    }

    /// How much the layout of an input matters. Above 0, [`create_input`](Self::create_input) must be given.
    fn layout_priority(&self, _position: usize) -> u8 {
        0
    }

    fn create_input(
        &self,
        _graph: &Graph,
        _site: &Site<'_>,
        _position: usize,
        _name: &str,
    ) -> Result<Tensor> {
        Err(Error::invalid(self.kind(), "lays out no input"))
    }

    /// Whether it is a view that has every element of its one input once. Then [`unwind`](Self::unwind) must be given.
    fn can_unwind(&self) -> bool {
        false
    }

    /// The input for which this view would be `output`.
    fn unwind(&self, _input: &Type, _output: &Tensor) -> Result<Tensor> {
        Err(Error::invalid(self.kind(), "cannot be unwound"))
    }
}

fn no_gradient() -> crate::Error {
    crate::Error::invalid("gradient", "is not implemented for this operation")
}

/// The shape rule of a view: take it of placeholders, and see what comes out.
fn infer_view(inputs: &[&Type], view: impl FnOnce(&[Tensor]) -> Result<Tensor>) -> Result<Vec<Type>> {
    let graph = Graph::new(Target::ipu2())?;
    let placeholders =
        inputs.iter().map(|ty| graph.add_variable(ty.dtype, &ty.shape, "")).collect::<Result<Vec<_>>>()?;
    let result = view(&placeholders)?;
    Ok(vec![Type::new(result.dtype(), result.shape())])
}

/// The order that undoes the shuffle `order`.
fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    order.iter().enumerate().for_each(|(position, &axis)| inverse[axis] = position);
    inverse
}

/// Whether `shape` stretches to `full`, by NumPy's rules.
pub(crate) fn broadcasts_to(shape: &[usize], full: &[usize]) -> bool {
    popops::broadcast_shape([full, shape]).is_ok_and(|joint| joint == full)
}
