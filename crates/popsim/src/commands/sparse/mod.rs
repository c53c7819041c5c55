//! `popsim sparse`

mod verify;

use std::path::PathBuf;

use anyhow::Result;
use poplar_sim::Profile;
use popsim_inputs::sparse::{Layer, Problem, Weights, dense_cycles};
use popsim_options::{DeviceOptions, at_least_one};
use popsim_report::text::grouped;
use verify::verify;

use crate::files;
use crate::flags::{OutputFlags, start_threads};
use crate::report::{Report, timed};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The rows of the weights: the layer's outputs
    #[arg(long, value_name = "N", value_parser = at_least_one(), required_unless_present = "pattern")]
    rows: Option<usize>,
    /// The columns of the weights: the layer's inputs
    #[arg(long, value_name = "N", value_parser = at_least_one(), required_unless_present = "pattern")]
    cols: Option<usize>,
    /// The columns of the dense operand
    #[arg(long, value_name = "N", value_parser = at_least_one(), default_value = "1", alias = "batch-size")]
    batch: usize,
    /// The fraction of blocks that are present, chosen at random
    #[arg(long, value_name = "D", required_unless_present = "pattern")]
    density: Option<f64>,
    /// The side of a block
    #[arg(long, value_name = "B", value_parser = at_least_one(), default_value = "1")]
    block: usize,
    /// Take the weights from a Matrix Market file (.mtx or .mtx.gz), SciPy's .npz or a dense .npy
    #[arg(long, value_name = "FILE", conflicts_with_all = ["rows", "cols", "density"])]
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
    device: DeviceOptions,
    #[command(flatten)]
    output: OutputFlags,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    args.device.refuse_formats()?;
    start_threads(&args.device)?;
    let mut report = Report::new(&args.output, &args.device, "Sparse layer".into())?;
    files::check_not_read(
        args.output.files(),
        args.pattern.iter().cloned().chain(args.device.target.file()),
    )?;
    let problem = timed(&mut report.wall.load_s, || args.problem())?;
    let layer = timed(&mut report.wall.compile_s, || Layer::new(&problem))?;
    let dense = dense_cycles(&problem)?;
    report
        .extra
        .extend([("plan".into(), layer.description.clone().into()), ("dense_cycles".into(), dense.into())]);
    report.extra.insert("predicted_cycles".into(), layer.predicted_cycles.into());
    report.lines.push(format!("Plan: {}.", layer.description));
    let executable = report.compile(|| {
        Ok(layer.graph.compile_with(std::slice::from_ref(&layer.program), args.device.engine.compile())?)
    })?;

    // Spills depend on the pattern, so a dynamic layer that is given one is run too.
    let mut profile = executable.profile().clone();
    if let Some(matrix) =
        problem.weights.matrix.as_ref().filter(|_| args.verify || (args.dynamic && args.pattern.is_some()))
    {
        let mut seconds = 0.0;
        let (measured, error) = timed(&mut seconds, || {
            verify(&layer, executable, &problem, matrix, args.device.engine.engine(), args.device.engine.seed)
        })?;
        report.wall.run_s.push(seconds);
        report.lines.push(format!(
            "Verified against the host: the largest error is {error:.1e} of the largest value."
        ));
        profile = measured;
    }
    report.lines.push(comparison(&problem, &profile, dense));
    report.finish_with(profile)
}

impl Args {
    fn problem(&self) -> Result<Problem> {
        let shape = [self.rows, self.cols].map(|size| size.unwrap_or(0));
        let seed = (self.verify || !self.dynamic).then_some(self.device.engine.seed);
        Ok(Problem {
            weights: match &self.pattern {
                Some(path) => Weights::read(path, self.block)?,
                None => Weights::of_density(shape, self.block, self.density.unwrap_or(0.0), seed)?,
            },
            batch: self.batch,
            dtype: self.device.float_type(),
            dynamic: self.dynamic,
            train: self.train,
            target: self.device.target.target()?,
            partials: self.device.partials(),
            memory_proportion: self.device.memory_proportion,
        })
    }
}

fn comparison(problem: &Problem, profile: &Profile, dense: Option<u64>) -> String {
    let rate = |elements: usize| {
        2.0 * elements as f64 * (problem.batch * problem.passes()) as f64 / profile.device_seconds / 1e12
    };
    let useful = rate(problem.weights.blocks * problem.weights.block[0] * problem.weights.block[1]);
    let effective = rate(problem.weights.shape[0] * problem.weights.shape[1]);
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
