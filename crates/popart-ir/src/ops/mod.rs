//! The operations of the IR, and the ONNX operators that import as them. One file holds all of one operator or family.

mod cast;
mod concat;
mod constant;
mod elementwise;
mod expand;
mod fused;
mod gather;
mod identity;
mod layer_norm;
mod loss;
mod matmul;
mod reduce;
mod reshape;
mod slice;
mod softmax;
mod sum;
mod transpose;

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

pub(crate) use cast::Cast;
pub(crate) use elementwise::Elementwise;
pub(crate) use expand::Expand;
pub(crate) use fused::Fused;
pub(crate) use identity::{Identity, IpuCopy};
pub(crate) use layer_norm::LayerNorm;
pub(crate) use loss::NllOp;
use poplar_sim::{Cx, Error, Graph, Result, Target, Tensor};
use popops::Expr;
pub(crate) use reduce::Reduce;
pub(crate) use reshape::Reshape;
pub(crate) use softmax::{Softmax, SoftmaxGrad};
pub(crate) use sum::Sum;
pub(crate) use transpose::Transpose;

use crate::autodiff::{Backward, Gradients};
use crate::import::Import;
use crate::ir::{Type, ValueId};
use crate::lower::Site;

const REGISTRY: &[&[Operator]] = &[
    cast::OPERATORS,
    concat::OPERATORS,
    constant::OPERATORS,
    elementwise::OPERATORS,
    expand::OPERATORS,
    gather::OPERATORS,
    identity::OPERATORS,
    layer_norm::OPERATORS,
    loss::OPERATORS,
    matmul::OPERATORS,
    reduce::OPERATORS,
    reshape::OPERATORS,
    slice::OPERATORS,
    softmax::OPERATORS,
    sum::OPERATORS,
    transpose::OPERATORS,
];

/// Reads one ONNX node, adds IR for it, and returns the value of each of its outputs.
type Importer = fn(&mut Import<'_>) -> crate::Result<Vec<ValueId>>;

/// An ONNX operator, in every opset's form.
pub(crate) struct Operator {
    domain: &'static str,
    name: &'static str,
    /// The first opset that has it.
    pub since: i64,
    pub import: Importer,
    /// The inputs that are settings rather than data, so that an initializer there is not trained.
    pub parameters: &'static [usize],
}

impl Operator {
    const fn with_parameters(self, parameters: &'static [usize]) -> Self {
        Self { parameters, ..self }
    }
}

/// The domain of PopART's own operators.
pub(crate) const GRAPHCORE: &str = "ai.graphcore";

const fn graphcore(name: &'static str, import: Importer) -> Operator {
    Operator { domain: GRAPHCORE, ..operator(name, 1, import) }
}

const fn operator(name: &'static str, since: i64, import: Importer) -> Operator {
    Operator { domain: "", name, since, import, parameters: &[] }
}

pub(crate) fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

pub(crate) fn find(domain: &str, name: &str) -> Option<&'static Operator> {
    let domain = if is_standard(domain) { "" } else { domain };
    REGISTRY.iter().copied().flatten().find(|operator| (operator.domain, operator.name) == (domain, name))
}

/// An operation. Its `Debug` form is how the IR prints it.
pub(crate) trait Op: Any + Debug + Send + Sync {
    /// The name by which patterns and users know it.
    fn kind(&self) -> &'static str;

    /// The types of the outputs.
    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>>;

    /// Adds the gradients of the inputs. Only an operation that autodiff itself adds may leave this out.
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
