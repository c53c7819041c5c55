//! The operations of the IR, and the ONNX operators that import as them. One file holds all of one operator or family.

mod activation;
mod attention;
mod backpropagate;
mod batch_norm;
mod cache;
mod cached_attention;
mod cast;
mod collective;
mod concat;
mod constant;
mod control;
mod conv;
mod cumulative;
mod determinant;
mod doubles;
mod einsum;
mod elementwise;
mod embedding;
mod emit;
mod expand;
mod fused;
mod gather;
mod generate;
mod identity;
pub(crate) mod import;
mod indexing;
mod integer_product;
mod linear_attention;
mod logic;
mod loss;
mod lrn;
mod matmul;
mod multi_head;
mod norm;
mod own;
mod packed;
mod pad;
mod pool;
mod prelude;
mod quantize;
mod random;
mod ranking;
mod rearrange;
mod recurrent;
mod reduce;
mod registry;
mod remote;
mod reshape;
mod resize;
mod rotary;
mod selection;
mod sequence;
mod signal;
mod skip_norm;
mod slice;
mod softmax;
mod sparse;
mod state;
mod sum;
mod suppression;
mod transpose;
mod unique;
mod vision;
mod window;

pub(crate) use backpropagate::backpropagate;
pub(crate) use batch_norm::{BATCH_NORM, UNBIASED_VARIANCE};
pub(crate) use cache::{PastLength, WriteCache};
pub(crate) use cast::Cast;
pub(crate) use collective::{AllGather, AllReduce, Member, ReplicaSlice, Shared};
pub(crate) use concat::Concat;
pub(crate) use control::{Control, Flow};
pub(crate) use conv::Conv;
pub(crate) use cumulative::Cumulative;
pub(crate) use elementwise::Elementwise;
pub(crate) use emit::Emit;
pub(crate) use expand::Expand;
pub(crate) use fused::Fused;
pub(crate) use gather::Gather;
pub(crate) use generate::Iota;
pub(crate) use identity::{Detach, Identity, IpuCopy};
pub(crate) use indexing::Offset;
pub(crate) use loss::{NllOp, likelihood_loss};
pub(crate) use matmul::MatMul;
pub(crate) use norm::Normalize;
pub use own::{AttributeValue, Attributes, GradientOperands, OwnOperator, register_operator};
pub(crate) use own::{Own, is_registered};
pub(crate) use packed::Unpack;
pub(crate) use pool::Pooling;
use poplar_sim::{Graph, Result, Target, Tensor};
pub(crate) use quantize::{Granularity, dequantize};
pub(crate) use random::Random;
pub(crate) use ranking::{Position, TopK};
pub(crate) use reduce::Reduce;
use registry::Operator;
pub use registry::operator_table;
pub(crate) use registry::{GRAPHCORE, find, is_conduit};
pub(crate) use remote::{Load, LoadRows, Store};
pub(crate) use reshape::Reshape;
pub(crate) use slice::{Cut, Slice};
pub(crate) use softmax::{Softmax, SoftmaxGrad};
pub(crate) use sparse::{DynamicMatMul, DynamicPass, SampledMatMul, SparseMatMul, SparseSoftmax};
pub(crate) use state::{Assign, Complete, LaidOutLike, Restore, Stash, Zeros};
pub(crate) use sum::Sum;
pub(crate) use transpose::Transpose;

use crate::ir::{Type, ValueId, no_gradient};

const REGISTRY: &[&[Operator]] = &[
    activation::OPERATORS,
    attention::OPERATORS,
    batch_norm::OPERATORS,
    cached_attention::OPERATORS,
    cast::OPERATORS,
    concat::OPERATORS,
    constant::OPERATORS,
    control::OPERATORS,
    conv::OPERATORS,
    cumulative::OPERATORS,
    determinant::OPERATORS,
    einsum::OPERATORS,
    elementwise::OPERATORS,
    embedding::OPERATORS,
    expand::OPERATORS,
    gather::OPERATORS,
    generate::OPERATORS,
    identity::OPERATORS,
    indexing::OPERATORS,
    integer_product::OPERATORS,
    linear_attention::OPERATORS,
    logic::OPERATORS,
    loss::OPERATORS,
    lrn::OPERATORS,
    matmul::OPERATORS,
    multi_head::OPERATORS,
    norm::OPERATORS,
    packed::OPERATORS,
    pad::OPERATORS,
    pool::OPERATORS,
    quantize::OPERATORS,
    random::OPERATORS,
    ranking::OPERATORS,
    rearrange::OPERATORS,
    recurrent::OPERATORS,
    reduce::OPERATORS,
    reshape::OPERATORS,
    resize::OPERATORS,
    rotary::OPERATORS,
    selection::OPERATORS,
    sequence::OPERATORS,
    signal::filters::OPERATORS,
    signal::transforms::OPERATORS,
    skip_norm::OPERATORS,
    slice::OPERATORS,
    softmax::OPERATORS,
    sum::OPERATORS,
    suppression::OPERATORS,
    transpose::OPERATORS,
    unique::OPERATORS,
    vision::deform::OPERATORS,
    vision::grid::OPERATORS,
    vision::patches::OPERATORS,
    vision::regions::OPERATORS,
];

/// The value of each of a node's outputs.
type Values = crate::Result<Vec<ValueId>>;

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
