//! Which argument of a call of PyTorch's has become which input of an ONNX node.

use super::record::Call;
use crate::model::parameters::recipe::Recipe;
use crate::onnx::proto::NodeProto;

/// Where a node's input comes from.
pub(super) enum Argument<'a> {
    /// The value of this name, as the exporter has rearranged it.
    Value(&'a str, Recipe),
    /// A number in the call, or one that the exporter needed.
    Literal,
}

/// Nothing, if that is not known for this kind of call.
pub(super) fn argument<'a>(call: &'a Call, node: &NodeProto, position: usize) -> Option<Argument<'a>> {
    let as_it_is = |at: usize| (at, Recipe::default());
    let vector = |at: usize| (at, Recipe { is_vector: true, ..Recipe::default() });
    let is_exact_clip =
        call.rules.is_empty() || ["FuseMaxMinToClip", "FuseMinMaxToClip"].contains(&&*call.rules);
    let (at, recipe) = match (&*call.operator, &*node.op_type, position) {
        _ if call.has_factor() => return None,
        ("linear", "MatMul", 1) => (1, Recipe::transposed()),
        ("linear", "Transpose", 0) => as_it_is(1),
        ("linear", "Add", 1) => as_it_is(2),
        ("linear", "Gemm" | "MatMul", _) => as_it_is(position),
        ("addmm", "Gemm", _) => as_it_is((position + 1) % 3),
        (operator, "Conv" | "ConvTranspose", _) if operator.starts_with("conv") => as_it_is(position),
        (operator, "BatchNormalization", _) if operator.contains("batch_norm") => as_it_is(position),
        ("instance_norm", "InstanceNormalization", _) => as_it_is(position),
        ("layer_norm" | "native_layer_norm", "LayerNormalization", 1..) => as_it_is(position + 1),
        ("group_norm", "GroupNormalization", 1..) | ("rms_norm", "RMSNormalization", 1) => {
            as_it_is(position + 1)
        }
        ("group_norm", "InstanceNormalization", 1..) => return Some(Argument::Literal),
        ("group_norm", "Mul", 1) => vector(2),
        ("group_norm", "Add", 1) => vector(3),
        ("prelu", "PRelu", 1) => vector(1),
        ("clamp", "Clip", _) if is_exact_clip => as_it_is(position),
        ("clamp", "Max", 1) if is_exact_clip => as_it_is(1),
        ("clamp", "Min", 1) if is_exact_clip => as_it_is(2),
        ("maximum" | "clamp_min", "Clip", 1) | ("minimum" | "clamp_max", "Clip", 2) if is_exact_clip => {
            as_it_is(1)
        }
        ("maximum" | "clamp_min", "Max", _) | ("minimum" | "clamp_max", "Min", _) if is_exact_clip => {
            as_it_is(position)
        }
        ("cat", "Concat", _) | ("einsum", "Einsum", _) if call.references().count() == node.input.len() => {
            return call.references().nth(position).map(|name| Argument::Value(name, Recipe::default()));
        }
        ("add", "Add", _) | ("sub", "Sub", _) | ("mul", "Mul", _) | ("div", "Div", _) | ("pow", "Pow", _) => {
            as_it_is(position)
        }
        ("matmul" | "mm" | "bmm", "MatMul", _) | ("where", "Where", _) => as_it_is(position),
        ("embedding" | "index_select", "Gather", 0) | ("expand", "Expand", 0) | ("slice", "Slice", 0) => {
            as_it_is(0)
        }
        ("permute" | "t" | "transpose", "Transpose", 0) | ("view", "Reshape", 0) => as_it_is(0),
        _ => return None,
    };
    Some(call.reference(at).map_or(Argument::Literal, |name| Argument::Value(name, recipe)))
}
