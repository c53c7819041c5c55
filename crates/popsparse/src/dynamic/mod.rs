//! A fully-connected layer whose sparsity pattern can change without compiling again.
//!
//! Each group's weights are cut into *cells* of outputs and inputs, and the batch into shares. A tile works on one cell
//! and one share, and holds one *bucket* of fixed size. The host fills a cell's buckets with its blocks, and what does
//! not fit *spills* into those of the following cells. On the device, buckets then travel round the ring of cells until
//! every spilled block has reached its own. Where memory is short, all that is repeated for slices of the batch.

mod buckets;
mod codelet;
mod passes;
mod plan;

pub use buckets::Buckets;
pub use passes::DynamicWeights;
pub use plan::DynamicPlan;
use poplar_sim::DType;
use poplin::MatMulOptions;

/// A dynamically sparse layer: `[groups, outputs, inputs] × [groups, inputs, batch]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DynamicParams {
    dtype: DType,
    /// Outputs, inputs and batch.
    sizes: [usize; 3],
    groups: usize,
    block: [usize; 2],
    limit: Limit,
    input_gradient: bool,
    weight_gradient: bool,
    options: MatMulOptions,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Limit {
    Density(f64),
    Blocks(usize),
}

impl DynamicParams {
    /// One group with blocks of one element, with room for a random pattern of this `density`. Buckets have some to
    /// spare, so a denser pattern may fit too. It is planned for the forward pass alone.
    #[doc(alias = "createWithNzRatio")]
    pub fn new(dtype: DType, outputs: usize, inputs: usize, batch: usize, density: f64) -> Self {
        let sizes = [outputs, inputs, batch];
        let limit = Limit::Density(density);
        Self {
            dtype,
            sizes,
            groups: 1,
            block: [1, 1],
            limit,
            input_gradient: false,
            weight_gradient: false,
            options: MatMulOptions::default(),
        }
    }

    /// Plans room for this many blocks in each group, instead of for a density.
    #[doc(alias = "createWithNumNonZeroValues")]
    pub fn max_blocks(self, blocks: usize) -> Self {
        Self { limit: Limit::Blocks(blocks), ..self }
    }

    /// This many independent layers.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// The outputs and inputs of a block.
    pub fn block(self, block: [usize; 2]) -> Self {
        Self { block, ..self }
    }

    /// Which backward passes to plan for too.
    pub fn gradients(self, of_input: bool, of_weights: bool) -> Self {
        Self { input_gradient: of_input, weight_gradient: of_weights, ..self }
    }

    /// As [`MatMulOptions::partials`].
    pub fn partials(self, partials: DType) -> Self {
        Self { options: self.options.partials(partials), ..self }
    }

    /// As [`MatMulOptions::memory_proportion`].
    pub fn memory_proportion(self, memory_proportion: f64) -> Self {
        Self { options: self.options.memory_proportion(memory_proportion), ..self }
    }

    fn area(&self) -> usize {
        self.block[0] * self.block[1]
    }

    /// The most blocks that a group may have.
    fn blocks(&self) -> usize {
        let all = self.sizes[0] * self.sizes[1] / self.area();
        match self.limit {
            Limit::Density(density) => (all as f64 * density).ceil() as usize,
            Limit::Blocks(blocks) => blocks.min(all),
        }
    }
}
