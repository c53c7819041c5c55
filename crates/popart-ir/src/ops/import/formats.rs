//! Lets an operator that is written for the types that the chip computes in take the other formats too.

use poplar_sim::DType;

use super::Import;
use crate::Result;
use crate::ir::ValueId;
use crate::ops::Emit;

/// The operators that take every format as it is. They move elements, or convert them themselves.
const TAKE_ANY_FORMAT: &str = "\
    BitCast Cast CastLike Compress Concat ConcatFromSequence Constant ConstantOfShape DequantizeLinear Expand EyeLike \
    Flatten Gather GatherBlockQuantized GatherElements GatherND Identity If Loop Optional OptionalGetElement \
    OptionalHasElement QLinearMatMul QuantizeLinear Reshape Scan SequenceAt SequenceConstruct SequenceInsert SequenceMap \
    Shape Size Slice Split SplitToSequence Squeeze Tile Transpose Unsqueeze Where";

impl Import<'_> {
    /// Casts the inputs that the operator cannot compute with. Gives the float format that its results must return to.
    pub(super) fn widen_inputs(&mut self) -> Result<Option<DType>> {
        let name = &self.proto().op_type;
        if TAKE_ANY_FORMAT.split_whitespace().any(|listed| listed == name) {
            return Ok(None);
        }
        let mut format = None;
        for position in 0..self.inputs.len() {
            let Some(input) = self.inputs[position].filter(|&input| self.dtype(input).is_narrow()) else {
                continue;
            };
            let given = self.dtype(input);
            self.inputs[position] = Some(self.cast(input, given.working())?);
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
