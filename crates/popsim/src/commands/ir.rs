//! `popsim ir`

use std::path::PathBuf;

use anyhow::Result;
use popart_ir::{Ir, Model, Pass, as_inputs};
use popsim_options::{ModelOptions, TrainingOptions};

use crate::flags::InputFlags;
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
    #[command(flatten)]
    inputs: InputFlags,
    #[command(flatten)]
    training: TrainingOptions,
    #[command(flatten)]
    options: ModelOptions,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    args.options.check()?;
    let model = args.options.pruned(&Model::load(files::model_file(&args.model)?)?)?;
    let options = args.training.one_step(&args.options.device, args.options.for_model(&model)?)?;
    let inputs = args.inputs.read(&model)?;
    let inputs = as_inputs(&inputs);
    let ir = Ir::prepare_until(&model.with_overrides(&inputs), &options, &inputs, args.after)?;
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
