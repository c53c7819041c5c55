//! Pruning the weights of products by magnitude.

use std::sync::Arc;

use poplar_sim::kit::scramble;
use poplar_sim::{Graph, ensure};

use crate::ir::{Mask, as_one_matrix};
use crate::{Array, Model, Result};

/// The blocks that all random patterns may have together. Compiling takes about 50 bytes for each.
const MAX_RANDOM_BLOCKS: usize = 1 << 26;

/// How much of each product's weights to keep.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pruning {
    density: f64,
    block: usize,
    seed: u64,
}

impl Pruning {
    /// This share of the elements.
    pub fn new(density: f64) -> Self {
        Self { density, block: 1, seed: 0 }
    }

    /// That share of square blocks with this side, instead.
    pub fn block(self, block: usize) -> Self {
        Self { block, ..self }
    }

    /// The seed of the patterns that fills get.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub(crate) fn note_in(self, graph: &Graph) {
        graph.note_setting("prune", self.density);
        graph.note_setting("block", self.block);
    }

    fn grid(self, shape: [usize; 2]) -> [usize; 2] {
        shape.map(|size| size.div_ceil(self.block))
    }

    /// How many blocks a matrix keeps.
    fn kept(self, shape: [usize; 2]) -> usize {
        ((self.grid(shape).iter().product::<usize>() as f64 * self.density).round() as usize).max(1)
    }

    /// The blocks with the highest `scores`, and of equal ones the first.
    fn best(self, shape: [usize; 2], scores: &[f64]) -> Mask {
        let count = self.kept(shape);
        let least = *scores.to_vec().select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a)).1;
        let that_are =
            |order| (0..scores.len()).filter(move |&block| scores[block].total_cmp(&least) == order);
        let ranked = that_are(std::cmp::Ordering::Greater).chain(that_are(std::cmp::Ordering::Equal));
        Mask::new(shape, self.block, ranked.take(count))
    }

    /// By the sum of a block's squares.
    fn largest(self, weights: &Array) -> Mask {
        let shape = as_one_matrix(weights.shape());
        let [down, across] = self.grid(shape);
        let mut scores = vec![0.0; down * across];
        for (row, values) in weights.to_f64().rows().into_iter().enumerate() {
            let scores = &mut scores[row / self.block * across..];
            values
                .iter()
                .enumerate()
                .for_each(|(column, value)| scores[column / self.block] += value * value);
        }
        self.best(shape, &scores)
    }

    /// It depends on the name, so that files which share a weight give it the same pattern.
    fn random(self, name: &str, shape: [usize; 2]) -> Mask {
        let key = xxhash_rust::xxh3::xxh3_64_with_seed(name.as_bytes(), self.seed);
        let blocks = 0..self.grid(shape).iter().product::<usize>() as u64;
        self.best(shape, &Vec::from_iter(blocks.map(|block| scramble(key.wrapping_add(block)) as f64)))
    }
}

impl Model {
    /// A copy in which each product's weights keep only their blocks of largest magnitude. Weights that are fills keep a
    /// random choice. Those that have other uses too, as a tied embedding has, stay whole.
    ///
    /// To gain from the zeros, run it with [`sparse_weights`](crate::SessionOptions::sparse_weights).
    pub fn pruned(&self, pruning: Pruning) -> Result<Self> {
        let Pruning { density, block, .. } = pruning;
        ensure!(
            density > 0.0 && density <= 1.0,
            "the density",
            "must be above 0 and at most 1, not {density}"
        );
        ensure!(
            (1..1 << 16).contains(&block),
            "the block",
            "must be at least 1 and below 65536, not {block}"
        );
        // PyTorch's fills are tensors that its code made, and never weights.
        let is_exported = self.0.header.producer_name == "pytorch";
        let model = if is_exported { self.clone() } else { self.with_fills_as_weights()? };
        let own = model.product_weights().into_iter().filter(|weight| !weight.has_other_uses);
        let names = Vec::from_iter(own.map(|weight| weight.name));
        ensure!(
            !names.is_empty(),
            "pruning",
            "needs a product whose weights are an initializer of f32 or f16"
        );

        let mut pruned = Vec::new();
        let mut masks = Vec::new();
        let mut random_blocks = 0;
        for name in names {
            let weights = &model.0.initializers[name];
            if !matches!(weights, Array::Device(values) if values.as_splat().is_some()) {
                pruned.push((name.to_owned(), pruning.largest(weights).apply_to(weights)));
                continue;
            }
            let shape = as_one_matrix(weights.shape());
            random_blocks += pruning.kept(shape);
            ensure!(
                random_blocks.max(pruning.grid(shape).iter().product::<usize>() / 4) <= MAX_RANDOM_BLOCKS,
                "the model's fills",
                "have too many blocks to make random patterns of; choose a larger block"
            );
            masks.push((name.to_owned(), Arc::new(pruning.random(name, shape))));
        }
        Ok(model.with_initializers(pruned).edited(|contents| {
            contents.masks.extend(masks);
            contents.pruning = Some(pruning);
        }))
    }
}
