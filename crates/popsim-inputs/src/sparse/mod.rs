//! A static or dynamic sparse layer on its own, to compare with the dense one.
#![allow(missing_docs)]

mod files;

use popart_ir::{Array, Result};
use poplar_sim::{Cx, DType, Data, Graph, Program, Target, Tensor, ensure};
use poplin::{MatMulOptions, MatMulParams, MatMulPlan};
use popsparse::{
    DynamicParams, DynamicPlan, DynamicWeights, Pattern, Product, SampledParams, SampledPlan, SparseMatrix,
    StaticParams, StaticPlan,
};

use crate::{invalid, random};

/// Making a random pattern takes about 40 bytes a block on the host.
const MAX_RANDOM_BLOCKS: usize = 1 << 27;

/// The weights of a layer.
pub struct Weights {
    pub shape: [usize; 2],
    pub block: [usize; 2],
    pub blocks: usize,
    /// A dynamic layer can be compiled without one.
    pub matrix: Option<SparseMatrix>,
}

impl Weights {
    /// A share of the blocks. With a `seed` they are chosen at random, and have values.
    pub fn of_density(shape: [usize; 2], side: usize, density: f64, seed: Option<u64>) -> Result<Self> {
        ensure!(
            density > 0.0 && density <= 1.0,
            "the density",
            "must be above 0 and at most 1, not {density}"
        );
        let block = [side; 2];
        Pattern::new(shape, block, [])?;
        let across = shape[1] / side;
        let all = shape[0] / side * (shape[1] / side);
        ensure!(all > 0, "the weights", "have no rows or no columns");
        let blocks = ((all as f64 * density).round() as usize).clamp(1, all);
        let Some(seed) = seed else { return Ok(Self { shape, block, blocks, matrix: None }) };
        ensure!(
            blocks * side * side <= MAX_RANDOM_BLOCKS * 8 && blocks <= MAX_RANDOM_BLOCKS,
            format!("{blocks} blocks"),
            "are too many to make a random pattern of"
        );
        let chosen = rand::seq::index::sample(&mut random::generator(seed, 0), all, blocks);
        let pattern = Pattern::new(shape, block, chosen.into_iter().map(|at| [at / across, at % across]))?;
        let values = random::array(seed, 1, DType::F32.into(), &pattern.tensor_shape())?.to_array::<f32>()?;
        Ok(Self {
            shape,
            block,
            blocks,
            matrix: Some(SparseMatrix::new(pattern, values.into_raw_vec_and_offset().0)?),
        })
    }

    pub fn of_matrix(matrix: &SparseMatrix, side: usize) -> Result<Self> {
        let shape = matrix.pattern().shape();
        let block = [side; 2];
        ensure!(!shape.contains(&0), "the matrix", "has no rows or no columns");
        let matrix = matrix.with_block(block)?;
        Ok(Self { shape, block, blocks: matrix.pattern().positions().len(), matrix: Some(matrix) })
    }

    /// Those of a Matrix Market, `.npz` or `.npy` file.
    pub fn read(path: &std::path::Path, side: usize) -> Result<Self> {
        let read = || {
            let bytes = std::fs::read(path).map_err(|error| error.to_string())?;
            Self::of_matrix(&files::read(&bytes).map_err(|error| error.to_string())?, side)
                .map_err(|error| error.to_string())
        };
        read().map_err(|problem| invalid(format!("cannot use {}", path.display()), problem))
    }
}

pub struct Problem {
    pub weights: Weights,
    pub batch: usize,
    pub dtype: DType,
    pub dynamic: bool,
    pub train: bool,
    pub target: Target,
    pub partials: DType,
    pub memory_proportion: f64,
}

impl Problem {
    pub fn passes(&self) -> usize {
        if self.train { 3 } else { 1 }
    }

    /// As the flags that would plan such a layer.
    fn note_in(&self, graph: &Graph) {
        let Weights { shape: [rows, columns], block: [side, _], blocks, .. } = self.weights;
        for (flag, size) in [("rows", rows), ("cols", columns), ("batch", self.batch), ("block", side)] {
            graph.note_setting(flag, size);
        }
        graph.note_setting("density", (blocks * side * side) as f32 / (rows * columns) as f32);
        let switches = [("dynamic", self.dynamic), ("train", self.train), ("half", self.dtype == DType::F16)];
        graph.note_switches(&switches);
        MatMulOptions::default()
            .partials(self.partials)
            .memory_proportion(self.memory_proportion)
            .note_in(graph);
    }
}

/// The streams of the output, and of the gradients of the input and of the weights.
pub const RESULTS: [&str; 3] = ["output", "input gradient", "weight gradient"];
/// The streams of the input, and of the gradient of the output.
pub const OPERANDS: [&str; 2] = ["input", "output gradient"];

pub struct Layer {
    pub graph: Graph,
    pub program: Program,
    pub description: String,
    pub predicted_cycles: u64,
    pub dynamic: Option<(DynamicPlan, DynamicWeights)>,
}

impl Layer {
    pub fn new(problem: &Problem) -> Result<Self> {
        ensure!(
            problem.target.ipus == 1,
            "a sparse layer",
            "is planned for one IPU, not {}",
            problem.target.ipus
        );
        let graph = Graph::new(problem.target.clone())?;
        problem.note_in(&graph);
        let program = Program::new();
        let mut layer = Self {
            graph: graph.clone(),
            program,
            description: String::new(),
            predicted_cycles: 0,
            dynamic: None,
        };
        let [rows, columns] = problem.weights.shape;
        let dtype = problem.dtype;
        let batch = problem.batch;
        let Some(matrix) = problem.weights.matrix.as_ref().filter(|_| !problem.dynamic) else {
            let params = DynamicParams::new(dtype, rows, columns, batch, 1.0)
                .max_blocks(problem.weights.blocks)
                .block(problem.weights.block)
                .partials(problem.partials);
            let plan = DynamicPlan::new(
                &graph,
                params.gradients(problem.train, problem.train).memory_proportion(problem.memory_proportion),
            )?;
            let weights = plan.create_weights(&graph, "weights")?;
            let x = layer.fed(plan.create_input(&graph, OPERANDS[0])?, 0)?;
            layer.add_pass(0, |cx| plan.forward(cx, &weights, &x))?;
            if problem.train {
                let dy = layer.fed(plan.create_output(&graph, OPERANDS[1])?, 1)?;
                layer.add_pass(1, |cx| plan.input_gradient(cx, &weights, &dy))?;
                layer.add_pass(2, |cx| plan.weight_gradient(cx, &weights, &dy, &x))?;
            }
            return Ok(Self {
                description: format!("dynamic; {plan}"),
                predicted_cycles: plan.cycles(),
                dynamic: Some((plan, weights)),
                ..layer
            });
        };
        let plan_for = |product| {
            let params =
                StaticParams::new(dtype, matrix.pattern(), product, batch).partials(problem.partials);
            StaticPlan::new(&graph, params.memory_proportion(problem.memory_proportion))
        };
        let plan = plan_for(Product::SparseDense)?;
        let weights = plan.create_sparse(&graph, "weights")?;
        let x = layer.fed(plan.create_dense(&graph, OPERANDS[0])?, 0)?;
        graph.set_initial_value(&weights, Array::from(Data::from(matrix.values())).to_device(dtype)?)?;
        layer.add_pass(0, |cx| plan.build(cx, &weights, &x))?;
        let mut predicted = plan.cycles();
        if problem.train {
            let backward = plan_for(Product::TransposedSparseDense)?;
            let dy = layer.fed(backward.create_dense(&graph, OPERANDS[1])?, 1)?;
            layer.add_pass(1, |cx| backward.build(cx, &weights, &dy))?;
            let params = SampledParams::new(dtype, matrix.pattern(), batch).transposed(false, true);
            let sampled = SampledPlan::new(
                &graph,
                params.partials(problem.partials).memory_proportion(problem.memory_proportion),
            )?;
            layer.add_pass(2, |cx| sampled.build(cx, &dy, &x))?;
            predicted += backward.cycles() + sampled.cycles();
        }
        Ok(Self {
            description: format!("static; in the forward pass, {plan}"),
            predicted_cycles: predicted,
            ..layer
        })
    }

    fn fed(&mut self, tensor: Tensor, operand: usize) -> Result<Tensor> {
        let stream = self.graph.add_input_stream(OPERANDS[operand], tensor.dtype(), &[tensor.len()])?;
        self.program.push(Program::copy_from_host(stream, &tensor));
        Ok(tensor)
    }

    fn add_pass(
        &mut self,
        pass: usize,
        build: impl FnOnce(&mut Cx<'_>) -> poplar_sim::Result<Tensor>,
    ) -> Result<()> {
        let result = build(&mut Cx::new(&self.graph.scoped(RESULTS[pass]), &mut self.program))?;
        self.program.push(Program::copy_to_host(
            &result,
            self.graph.add_output_stream(RESULTS[pass], result.dtype(), &[result.len()])?,
        ));
        Ok(())
    }
}

/// The cycles of the same passes with dense weights, each on operands in its own best layout, if they all fit.
pub fn dense_cycles(problem: &Problem) -> Result<Option<u64>> {
    let [rows, columns] = problem.weights.shape;
    let batch = problem.batch;
    let passes = [[rows, columns, batch], [columns, rows, batch], [rows, batch, columns]];
    let of_pass = |[m, k, n]: [usize; 3]| {
        let graph = Graph::new(problem.target.clone())?;
        let mut program = Program::new();
        let plan = MatMulPlan::new(
            &graph,
            MatMulParams::new(problem.dtype, m, k, n),
            MatMulOptions::default().partials(problem.partials).memory_proportion(problem.memory_proportion),
        )?;
        plan.build(
            &mut Cx::new(&graph, &mut program),
            &plan.create_lhs(&graph, "lhs")?,
            &plan.create_rhs(&graph, "rhs")?,
        )?;
        match graph.compile(&[program]) {
            Err(poplar_sim::Error::OutOfMemory(_)) => Ok(None),
            compiled => Ok(Some(compiled?.profile().cycles.total)),
        }
    };
    if (rows * columns * problem.dtype.size()) as u64
        > problem.target.tile_bytes * problem.target.tiles() as u64
    {
        return Ok(None);
    }
    passes.into_iter().take(problem.passes()).map(of_pass).sum()
}
