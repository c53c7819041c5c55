//! `popsim ir`

use std::path::PathBuf;

use anyhow::Result;
use popart_ir::{Ir, Model, Pass, SessionOptions};
use poplar_sim::Target;

use crate::flags::{InputFlags, PatternFlags, ScalingFlags, ShapeFlags, SparsityFlags, TrainingFlags};
use crate::{console, files, summary};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// An ONNX file, or hf:OWNER/REPO/PATH on Hugging Face
    model: PathBuf,
    /// Stop after import, cut, fold, recognize, half, quantize, parallel, sparsify, shard, autodiff, simplify, recompute, fuse, update, place or stream
    #[arg(long, value_name = "PASS", default_value = "place")]
    after: Pass,
    /// Print a Graphviz graph instead of text
    #[arg(long)]
    dot: bool,
    /// Run f32 tensors as f16
    #[arg(long)]
    half: bool,
    /// IPUs in all, to shard a model without annotations over [default: one for each replica]
    #[arg(long, value_name = "N")]
    ipus: Option<usize>,
    #[command(flatten)]
    scaling: ScalingFlags,
    #[command(flatten)]
    sparsity: SparsityFlags,
    #[command(flatten)]
    inputs: InputFlags,
    #[command(flatten)]
    shapes: ShapeFlags,
    #[command(flatten)]
    training: TrainingFlags,
    #[command(flatten)]
    patterns: PatternFlags,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let target = Target::default().with_ipus(args.ipus.unwrap_or(args.scaling.copies()));
    let options = args
        .scaling
        .apply(SessionOptions::default())
        .target(target)
        .half(args.half)
        .patterns(args.patterns.patterns()?);
    let (options, model) =
        (args.training.apply(args.shapes.bind(options)?)?, Model::load(files::model_file(&args.model)?)?);
    let (options, model) = (args.sparsity.apply(options), args.sparsity.prune(model, 0)?);
    let ir =
        Ir::prepare_until(&model, &options, &popart_ir::as_inputs(&args.inputs.read(&model)?), args.after)?;
    if args.dot {
        return console::print(ir.to_dot().trim_end());
    }
    let declined = ir.pattern_events().iter().filter_map(|event| {
        Some(format!(
            "\n# {} declined at `{}`: {}",
            event.pattern,
            event.node,
            event.declined.as_ref()?.replace('\n', " ")
        ))
    });
    console::print(format_args!("{ir}\n# {}{}", summary::patterns(&ir), declined.collect::<String>()))
}
