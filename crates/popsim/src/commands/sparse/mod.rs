//! `popsim sparse`

mod layer;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use layer::{Layer, Problem};
use poplar_sim::{Cx, Graph, HalfOverflow, Profile, Program};
use poplin::{MatMulParams, MatMulPlan};
use popsparse::{Pattern, SparseMatrix};

use crate::flags::{Device, DeviceFlags, OutputFlags, at_least_one};
use crate::random;
use crate::report::{Report, timed};
use crate::summary::grouped;

/// Making a random pattern takes about 40 bytes a block on the host.
const MAX_RANDOM_BLOCKS: usize = 1 << 27;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The rows of the weights: the layer's outputs
    #[arg(long, value_name = "N", value_parser = at_least_one(), required_unless_present = "pattern")]
    rows: Option<usize>,
    /// The columns of the weights: the layer's inputs
    #[arg(long, value_name = "N", value_parser = at_least_one(), required_unless_present = "pattern")]
    cols: Option<usize>,
    /// The columns of the dense operand
    #[arg(long, value_name = "N", value_parser = at_least_one(), default_value = "1")]
    batch: usize,
    /// The fraction of blocks that are present, chosen at random
    #[arg(long, value_name = "D", required_unless_present = "pattern")]
    density: Option<f64>,
    /// The side of a block
    #[arg(long, value_name = "B", value_parser = at_least_one(), default_value = "1")]
    block: usize,
    /// Take the weights from a Matrix Market file
    #[arg(long, value_name = "FILE.mtx", conflicts_with_all = ["rows", "cols", "density"])]
    pattern: Option<PathBuf>,
    /// Let the pattern change without compiling again
    #[arg(long)]
    dynamic: bool,
    /// Add the gradients of the input and of the weights
    #[arg(long)]
    train: bool,
    /// Run on random data, and compare with products on the host
    #[arg(long)]
    verify: bool,
    #[command(flatten)]
    device: DeviceFlags,
    #[command(flatten)]
    output: OutputFlags,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let (device, mut report) = (args.device.open(HalfOverflow::Saturate)?, Report::new(&args.output)?);
    ensure!(device.target.ipus == 1, "a sparse layer is planned for one IPU, not {}", device.target.ipus);
    let problem = timed(&mut report.wall.load_s, || args.problem(&device))?;
    let layer = timed(&mut report.wall.compile_s, || Layer::new(&problem, &device))?;
    let dense = dense_cycles(&problem, &device)?;
    report
        .extra
        .extend([("plan".into(), layer.description.clone().into()), ("dense_cycles".into(), dense.into())]);
    report.extra.insert("predicted_cycles".into(), layer.predicted_cycles.into());
    report.lines.push(format!("Plan: {}.", layer.description));
    let executable = report
        .compile(|| Ok(layer.graph.compile_with(std::slice::from_ref(&layer.program), device.compile)?))?;

    // Spills depend on the pattern, so a dynamic layer that is given one is run too.
    let mut profile = executable.profile().clone();
    if let Some(matrix) =
        problem.matrix.as_ref().filter(|_| args.verify || (args.dynamic && args.pattern.is_some()))
    {
        let mut seconds = 0.0;
        let (measured, error) =
            timed(&mut seconds, || layer.verify(executable, &problem, matrix, &device, args.device.seed))?;
        report.wall.run_s.push(seconds);
        report.lines.push(format!(
            "Verified against the host: the largest error is {error:.1e} of the largest value."
        ));
        profile = measured;
    }
    report.lines.push(comparison(&problem, &profile, dense));
    report.finish_with(&profile, None)
}

impl Args {
    fn problem(&self, device: &Device) -> Result<Problem> {
        let (block, dtype, batch, dynamic, train) =
            ([self.block; 2], device.float_type, self.batch, self.dynamic, self.train);
        let problem =
            |shape, blocks, matrix| Problem { shape, block, blocks, matrix, batch, dtype, dynamic, train };
        if let Some(path) = &self.pattern {
            let read = || {
                Ok::<_, anyhow::Error>(
                    SparseMatrix::from_matrix_market(&String::from_utf8_lossy(&std::fs::read(path)?))?
                        .with_block(block)?,
                )
            };
            let matrix = read().with_context(|| format!("cannot use {}", path.display()))?;
            ensure!(!matrix.pattern().shape().contains(&0), "{} has no rows or no columns", path.display());
            return Ok(problem(matrix.pattern().shape(), matrix.pattern().positions().len(), Some(matrix)));
        }
        let (shape, density) =
            ([self.rows.unwrap_or(0), self.cols.unwrap_or(0)], self.density.unwrap_or(0.0));
        ensure!(density > 0.0 && density <= 1.0, "--density must be above 0 and at most 1, not {density}");
        Pattern::new(shape, block, [])?;
        let (across, all) = (shape[1] / self.block, shape[0] / self.block * (shape[1] / self.block));
        let blocks = ((all as f64 * density).round() as usize).clamp(1, all);
        if dynamic && !self.verify {
            return Ok(problem(shape, blocks, None));
        }
        ensure!(
            blocks * self.block * self.block <= MAX_RANDOM_BLOCKS * 8 && blocks <= MAX_RANDOM_BLOCKS,
            "{} blocks are too many to make a random pattern of",
            grouped(blocks as u64)
        );
        let chosen = rand::seq::index::sample(&mut random::generator(self.device.seed, 0), all, blocks);
        let pattern = Pattern::new(shape, block, chosen.into_iter().map(|at| [at / across, at % across]))?;
        let values =
            random::array(self.device.seed, 1, poplar_sim::DType::F32.into(), &pattern.tensor_shape())?
                .to_array::<f32>()?;
        Ok(problem(shape, blocks, Some(SparseMatrix::new(pattern, values.into_raw_vec_and_offset().0)?)))
    }
}

/// The cycles of the same passes with dense weights, each on operands in its own best layout, if they all fit.
fn dense_cycles(problem: &Problem, device: &Device) -> Result<Option<u64>> {
    let ([rows, columns], batch) = (problem.shape, problem.batch);
    let passes = [[rows, columns, batch], [columns, rows, batch], [rows, batch, columns]];
    let of_pass = |[m, k, n]: [usize; 3]| {
        let (graph, mut program) = (Graph::new(device.target.clone())?, Program::new());
        let plan = MatMulPlan::new(&graph, MatMulParams::new(problem.dtype, m, k, n), device.matmul)?;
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
        > device.target.tile_bytes * device.target.tiles() as u64
    {
        return Ok(None);
    }
    passes.into_iter().take(problem.passes()).map(of_pass).sum()
}

fn comparison(problem: &Problem, profile: &Profile, dense: Option<u64>) -> String {
    let rate = |elements: usize| {
        2.0 * elements as f64 * (problem.batch * problem.passes()) as f64 / profile.device_seconds / 1e12
    };
    let (useful, effective) = (
        rate(problem.blocks * problem.block[0] * problem.block[1]),
        rate(problem.shape[0] * problem.shape[1]),
    );
    let against = dense.map_or("The dense layer does not fit.".into(), |dense| {
        format!(
            "The dense layer takes {} cycles, so the speed-up is {:.2}×.",
            grouped(dense),
            dense as f64 / profile.cycles.total as f64
        )
    });
    format!(
        "{useful:.2} TFLOP/s on the stored weights, and an effective {effective:.2} counting the zeros. {against}"
    )
}
