//! Lets an operator that is written for the types that the chip computes in take the other formats too.

use poplar_sim::DType;

use super::Import;
use crate::Result;
use crate::ir::ValueId;
use crate::ops::Emit;

/// The operators that take every format as it is. They move elements, or convert them themselves.
const TAKE_ANY_FORMAT: &str = "\
    Cast CastLike Concat Constant ConstantOfShape DequantizeLinear Expand EyeLike Flatten Gather GatherBlockQuantized \
    GatherElements GatherND Identity If Loop QLinearMatMul QuantizeLinear Reshape Scan SequenceAt Shape Size Slice \
    Split SplitToSequence Squeeze Tile Transpose Unsqueeze Where";

/// Those that also compute in f64.
const TAKE_DOUBLES: &str = "\
    Abs Acos Acosh Add ArgMax ArgMin Asin Asinh Atan Atanh Ceil Celu Clip Cos Cosh CumProd CumSum DepthToSpace Detach \
    Div DynamicAdd DynamicSlice DynamicUpdate Einsum Elu Equal Erf Exp Floor Gelu Gemm Greater GreaterOrEqual \
    HardSigmoid HardSwish Hardmax IsInf IsNaN LeakyRelu Less LessOrEqual Log LogSoftmax MatMul Max Mean Min Mish Mod \
    Mul Neg OneHot PRelu Pad Pow Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean \
    ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu ReverseSequence Round Scatter ScatterElements ScatterND Selu \
    Sigmoid Sign Sin Sinh Softmax Softplus Softsign SpaceToDepth Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu TopK Trilu";

impl Import<'_> {
    /// Casts the inputs that the operator cannot compute with. Gives the float format that its results must return to.
    pub(super) fn widen_inputs(&mut self) -> Result<Option<DType>> {
        let name = &self.proto().op_type;
        let is_in = |list: &str| list.split_whitespace().any(|listed| listed == name);
        let mut format = None;
        for position in 0..self.inputs.len() {
            let Some(input) = self.inputs[position] else { continue };
            let given = self.dtype(input);
            let is_rounded = given == DType::F64 && !is_in(TAKE_DOUBLES);
            if !(is_rounded || given.is_narrow()) || is_in(TAKE_ANY_FORMAT) {
                continue;
            }
            self.ir.rounding_f64.extend(is_rounded.then(|| name.clone()));
            self.inputs[position] =
                Some(self.cast(input, if is_rounded { DType::F32 } else { given.working() })?);
            // The first float input says what the results are.
            let mut earlier = self.inputs[..position].iter().flatten();
            if given.is_real() && !earlier.any(|&input| self.dtype(input).is_real()) {
                format = Some(given);
            }
        }
        Ok(format)
    }

    /// Casts the results that were computed in f32 to `format`.
    pub(super) fn restore_format(&mut self, results: &mut [ValueId], format: DType) -> Result<()> {
        // A norm's statistics are f32, and so is whatever an attribute asks to be.
        let count = if self.proto().op_type == "LayerNormalization" { 1 } else { results.len() };
        let names_type = self.proto().attribute.iter().any(|attribute| attribute.name == "dtype");
        for result in results.iter_mut().take(if names_type { 0 } else { count }) {
            if self.dtype(*result) == DType::F32 {
                *result = self.cast(*result, format)?;
            }
        }
        Ok(())
    }
}
