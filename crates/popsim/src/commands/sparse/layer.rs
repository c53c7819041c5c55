//! Builds a static or dynamic sparse layer, and checks it against the host.

use anyhow::{Context, Result};
use popart_ir::Array;
use poplar_sim::{Cx, DType, Data, Engine, Executable, Graph, Profile, Program, Tensor};
use popsparse::{DynamicParams, DynamicPlan, DynamicWeights, Product, SparseMatrix, StaticPlan};

use crate::flags::Device;
use crate::{Failed, console, random};

pub(super) struct Problem {
    pub shape: [usize; 2],
    pub block: [usize; 2],
    pub blocks: usize,
    /// A dynamic layer can be compiled without one.
    pub matrix: Option<SparseMatrix>,
    pub batch: usize,
    pub dtype: DType,
    pub dynamic: bool,
    pub train: bool,
}

impl Problem {
    pub(super) fn passes(&self) -> usize {
        if self.train { 3 } else { 1 }
    }
}

/// The streams of the output, and of the gradients of the input and of the weights.
const RESULTS: [&str; 3] = ["output", "input gradient", "weight gradient"];
/// The streams of the input, and of the gradient of the output.
const OPERANDS: [&str; 2] = ["input", "output gradient"];

pub(super) struct Layer {
    pub graph: Graph,
    pub program: Program,
    pub description: String,
    /// If the plan covers every pass.
    pub predicted_cycles: Option<u64>,
    dynamic: Option<(DynamicPlan, DynamicWeights)>,
}

impl Layer {
    pub(super) fn new(problem: &Problem, device: &Device) -> Result<Self> {
        let (graph, program) = (Graph::new(device.target.clone())?, Program::new());
        let mut layer = Self {
            graph: graph.clone(),
            program,
            description: String::new(),
            predicted_cycles: None,
            dynamic: None,
        };
        let ([rows, columns], dtype, batch) = (problem.shape, problem.dtype, problem.batch);
        let Some(matrix) = problem.matrix.as_ref().filter(|_| !problem.dynamic) else {
            let params = DynamicParams::new(dtype, rows, columns, batch, 1.0)
                .max_blocks(problem.blocks)
                .block(problem.block);
            let plan = DynamicPlan::new(
                &graph,
                params.gradients(problem.train, problem.train).memory_proportion(device.memory_proportion),
            )?;
            let (weights, x) = (
                plan.create_weights(&graph, "weights")?,
                layer.fed(plan.create_input(&graph, OPERANDS[0])?, 0)?,
            );
            layer.add_pass(0, |cx| plan.forward(cx, &weights, &x))?;
            if problem.train {
                let dy = layer.fed(plan.create_output(&graph, OPERANDS[1])?, 1)?;
                layer.add_pass(1, |cx| plan.input_gradient(cx, &weights, &dy))?;
                layer.add_pass(2, |cx| plan.weight_gradient(cx, &weights, &dy, &x))?;
            }
            return Ok(Self {
                description: format!("dynamic; {plan}"),
                predicted_cycles: Some(plan.cycles()),
                dynamic: Some((plan, weights)),
                ..layer
            });
        };
        let plan = StaticPlan::new(&graph, matrix.pattern(), Product::SparseDense, dtype, batch)?;
        let (weights, x) =
            (plan.create_sparse(&graph, "weights")?, layer.fed(plan.create_dense(&graph, OPERANDS[0])?, 0)?);
        graph.set_initial_value(&weights, on_device(&Data::from(matrix.values()).into(), dtype)?)?;
        layer.add_pass(0, |cx| plan.build(cx, &weights, &x))?;
        if problem.train {
            let backward =
                StaticPlan::new(&graph, matrix.pattern(), Product::TransposedSparseDense, dtype, batch)?;
            let dy = layer.fed(backward.create_dense(&graph, OPERANDS[1])?, 1)?;
            layer.add_pass(1, |cx| backward.build(cx, &weights, &dy))?;
            layer.add_pass(2, |cx| popsparse::sampled_matmul(cx, matrix.pattern(), &dy, &x, true))?;
        }
        Ok(Self {
            description: format!("static; in the forward pass, {plan}"),
            predicted_cycles: (!problem.train).then(|| plan.cycles()),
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

    /// Runs on random operands. Returns the run's profile, and the largest error relative to the largest value.
    pub(super) fn verify(
        &self,
        executable: Executable,
        problem: &Problem,
        matrix: &SparseMatrix,
        device: &Device,
        seed: u64,
    ) -> Result<(Profile, f64)> {
        let mut engine = Engine::with_options(executable, device.engine).map_err(popart_ir::Error::from)?;
        let buckets = self.dynamic.as_ref().map(|(plan, weights)| {
            let buckets = plan.partition(std::slice::from_ref(matrix))?;
            weights.write(&mut engine, &buckets).map(|()| buckets)
        });
        let (buckets, mut operands) = (buckets.transpose()?, Vec::new());
        for (operand, features) in
            [problem.shape[1], problem.shape[0]].into_iter().enumerate().take(problem.passes())
        {
            let values =
                random::array(seed, 2 + operand as u64, problem.dtype.into(), &[features * problem.batch])?;
            engine.feed(OPERANDS[operand], on_device(&values, problem.dtype)?)?;
            operands.push(values.to_f64().into_raw_vec_and_offset().0);
        }
        engine.run(0).map_err(popart_ir::Error::from)?;

        let mut worst = 0.0_f64;
        for (pass, expected) in host_results(problem, matrix, &operands).into_iter().enumerate() {
            let mut result = engine.drain(RESULTS[pass])?.pop().context("a pass gave no result")?;
            if let Some(buckets) = buckets.as_ref().filter(|_| pass == 2) {
                result = buckets.unpack(&result)?[0].values().into();
            }
            let largest = expected.iter().fold(f64::MIN_POSITIVE, |largest, value| largest.max(value.abs()));
            let error = Array::from(result)
                .to_f64()
                .iter()
                .zip(expected)
                .map(|(value, expected)| (value - expected).abs() / largest)
                .max_by(f64::total_cmp);
            worst = error.into_iter().chain([worst]).max_by(f64::total_cmp).unwrap_or(worst);
            if worst.is_nan() || worst > if problem.dtype == DType::F16 { 1e-2 } else { 1e-4 } {
                console::note(format_args!(
                    "error: the {} differs from the host's by {worst:.1e} of its largest value",
                    RESULTS[pass]
                ));
                return Err(Failed.into());
            }
        }
        Ok((engine.profile(), worst))
    }
}

fn on_device(values: &Array, dtype: DType) -> Result<Data> {
    let Array::Device(values) = values.convert(dtype.into())? else {
        anyhow::bail!("{dtype} is not a type of the device")
    };
    Ok(values)
}

/// The result of each pass, by a plain loop over the stored weights.
fn host_results(problem: &Problem, matrix: &SparseMatrix, operands: &[Vec<f64>]) -> Vec<Vec<f64>> {
    let ([height, width], batch) = (problem.block, problem.batch);
    let lens = [problem.shape[0] * batch, problem.shape[1] * batch, matrix.values().len()];
    let mut results: Vec<_> = lens.into_iter().take(problem.passes()).map(|len| vec![0.0; len]).collect();
    for (at, &weight) in matrix.values().iter().enumerate() {
        let [row, column] = matrix.pattern().positions()[at / (height * width)];
        let (output, input) =
            ((row * height + at / width % height) * batch, (column * width + at % width) * batch);
        for example in 0..batch {
            results[0][output + example] += f64::from(weight) * operands[0][input + example];
            if let Some(gradient) = operands.get(1) {
                results[1][input + example] += f64::from(weight) * gradient[output + example];
                results[2][at] += gradient[output + example] * operands[0][input + example];
            }
        }
    }
    results
}
