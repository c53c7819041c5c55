//! How a product may be carried out.

use poplar_sim::{DType, Graph};

/// How a matrix product or a convolution may be carried out.
#[derive(Clone, Copy, Debug, PartialEq)]
#[doc(alias = "ConvOptions")]
pub struct MatMulOptions {
    pub(crate) partials: DType,
    pub(crate) memory_proportion: f64,
}

impl Default for MatMulOptions {
    fn default() -> Self {
        Self { partials: DType::F32, memory_proportion: poplar_sim::kit::MEMORY_PROPORTION }
    }
}

impl MatMulOptions {
    /// The type in which f16 products accumulate: f32 by default, or f16, which is twice as fast. Other operands
    /// accumulate in their own type.
    #[doc(alias = "partialsType")]
    pub fn partials(self, partials: DType) -> Self {
        Self { partials, ..self }
    }

    /// The share of a tile's memory that temporaries may take. The default is 0.6.
    #[doc(alias = "availableMemoryProportion")]
    pub fn memory_proportion(self, memory_proportion: f64) -> Self {
        Self { memory_proportion, ..self }
    }

    /// Adds what is not at its default to the profile's settings.
    pub fn note_in(self, graph: &Graph) {
        if self.partials != Self::default().partials {
            graph.note_setting("partials", self.partials);
        }
        if self.memory_proportion != Self::default().memory_proportion {
            graph.note_setting("memory-proportion", self.memory_proportion);
        }
    }

    /// The partials and the memory proportion.
    pub fn settings(self) -> (DType, f64) {
        (self.partials, self.memory_proportion)
    }
}
