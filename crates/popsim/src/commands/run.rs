//! `popsim run` and `popsim profile`

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Result, bail};
use popart_ir::{Array, DataFlow, Model, Session, SessionOptions, as_inputs};
use poplar_sim::Data;
use popsim_inputs::{numpy, random};
use popsim_options::{ModelOptions, TrainingOptions};

use crate::fit::FitFlag;
use crate::flags::{InputFlags, OutputFlags, start_threads};
use crate::report::{Report, timed};
use crate::{console, files, interrupt};

/// Random inputs up to this size are made before compiling, in case their values decide a shape. Larger ones wait
/// until the model is known to fit.
const EARLY_RANDOM_ELEMENTS: usize = 1 << 16;

#[derive(clap::Args)]
pub(crate) struct CommonArgs {
    /// An ONNX file, or hf:OWNER/REPO/PATH on Hugging Face
    model: PathBuf,
    #[command(flatten)]
    inputs: InputFlags,
    #[command(flatten)]
    training: TrainingOptions,
    #[command(flatten)]
    options: ModelOptions,
    #[command(flatten)]
    fit: FitFlag,
    #[command(flatten)]
    output: OutputFlags,
}

#[derive(clap::Args)]
pub(crate) struct RunArgs {
    /// Make up values for inputs that have none: floats in -1..1, and integers that are 0 or 1
    #[arg(long)]
    random_inputs: bool,
    /// Give this tensor in place of the outputs: any of the model's, or with --loss, Gradient___ and the name of one
    #[arg(long = "output", value_name = "NAME")]
    tensors: Vec<String>,
    /// Write each output under its name
    #[arg(long, value_name = "FILE.npz")]
    out: Option<PathBuf>,
    /// Write the model as it runs, so with what --prune has made of it
    #[arg(long, value_name = "FILE.onnx")]
    save: Option<PathBuf>,
    /// Give each output's error against a run in f32, and the nodes where the error grows most
    #[arg(long, conflicts_with = "loss")]
    compare_f32: bool,
    /// Run this many times, and time each
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..), conflicts_with = "loss")]
    repeat: u32,
    #[command(flatten)]
    common: CommonArgs,
}

impl CommonArgs {
    fn open(&self, outs: &[&PathBuf]) -> Result<(Report<'_>, Model, SessionOptions)> {
        let written = || outs.iter().copied().chain(self.output.files());
        files::check_writable(written())?;
        let read = self.inputs.files().chain([self.model.clone()]).chain(self.options.device.target.file());
        files::check_not_read(written(), read)?;
        start_threads(&self.options.device)?;
        self.options.check()?;
        let mut report = Report::new(&self.output, &self.options.device, popsim_inputs::title(&self.model))?;
        let file = files::model_file(&self.model)?;
        let model = timed(&mut report.wall.load_s, || Model::load(file))?;
        files::check_not_read(written(), model.data_files().to_vec())?;
        let options = self.training.one_step(&self.options.device, self.options.for_model(&model)?)?;
        let model = timed(&mut report.wall.load_s, || self.options.pruned(&model))?;
        Ok((report, model, options))
    }
}

pub(crate) fn profile(args: &CommonArgs) -> Result<()> {
    let (mut report, model, options) = args.open(&[])?;
    let inputs = args.inputs.read(&model)?;
    let inputs = as_inputs(&inputs);
    let model = model.with_overrides(&inputs).with_elements_of(&inputs);
    let options = args.fit.apply(&model, options, &inputs, &mut report)?;
    let mut session = Session::new(model, options)?;
    report.compile(|| session.compile(&inputs).map(drop))?;
    report.finish(&session)
}

pub(crate) fn run(args: &RunArgs) -> Result<()> {
    let (mut report, model, options) =
        args.common.open(&Vec::from_iter(args.out.iter().chain(&args.save)))?;
    let mut inputs = args.common.inputs.read(&model)?;
    if let Some(path) = &args.save {
        let _writing = interrupt::hold_off()?;
        model.save(path)?;
    }
    let model = model.with_overrides(&as_inputs(&inputs)).with_elements_of(&as_inputs(&inputs));
    let options =
        options.data_flow(args.tensors.iter().fold(DataFlow::default(), |flow, name| flow.also(name)));
    let names =
        |inputs: &[(String, Array)]| inputs.iter().map(|(name, _)| name.clone()).collect::<HashSet<_>>();
    let add_random_inputs = |inputs: &mut Vec<(String, Array)>, max_elements: usize| -> Result<()> {
        let shapes =
            if args.random_inputs { options.input_shapes(&model, &as_inputs(inputs))? } else { Vec::new() };
        let given = names(inputs);
        for ((input, shape), stream) in model.inputs().iter().zip(shapes).zip(0..) {
            let is_wanted = !given.contains(&input.name) && shape.iter().product::<usize>() <= max_elements;
            if let Some(element_type) = input.element_type.filter(|_| is_wanted) {
                inputs.push((
                    input.name.clone(),
                    random::array(args.common.options.device.engine.seed, stream, element_type, &shape)?,
                ));
            }
        }
        Ok(())
    };

    add_random_inputs(&mut inputs, EARLY_RANDOM_ELEMENTS)?;
    let mut load = |inputs: &[(String, Array)]| -> Result<_> {
        let fitted = args.common.fit.apply(&model, options.clone(), &as_inputs(inputs), &mut report)?;
        let mut session = Session::new(model.clone(), fitted.clone())?;
        report.compile(|| session.load(&as_inputs(inputs)))?;
        Ok((fitted, session))
    };
    let (fitted, mut session) = match load(&inputs) {
        Err(error)
            if args.random_inputs
                && matches!(error.downcast_ref(), Some(popart_ir::Error::NeedsValues { .. })) =>
        {
            add_random_inputs(&mut inputs, usize::MAX)?;
            load(&inputs)?
        }
        loaded => loaded?,
    };
    add_random_inputs(&mut inputs, usize::MAX)?;
    let given = names(&inputs);
    if let Some(input) = model.inputs().iter().find(|input| !given.contains(&input.name)) {
        bail!(
            "input `{0}` has no values; give --input {0}=FILE, --inputs FILE.npz or --random-inputs",
            input.name
        );
    }

    let inputs = as_inputs(&inputs);
    let mut outputs = Vec::new();
    for _ in 0..args.repeat {
        let mut seconds = 0.0;
        outputs.clear();
        outputs = timed(&mut seconds, || session.run(&inputs))?;
        report.wall.run_s.push(seconds);
    }
    if !args.tensors.is_empty() {
        // A sequence comes as `NAME[0]` and so on.
        let is_part = |tensor: &str, of: &str| {
            tensor.strip_prefix(of).is_some_and(|rest| rest.is_empty() || rest.starts_with('['))
        };
        outputs.retain(|(name, _)| args.tensors.iter().any(|wanted| is_part(name, wanted)));
    }
    if let Some(path) = &args.out {
        files::write(path, |file| numpy::write_npz(file, &outputs).map_err(std::io::Error::other))?;
    }
    if outputs.iter().any(|(_, array)| values(array).any(f64::is_nan)) {
        console::note("warning: an output holds NaN, and --trap names the node where it first appears");
    }
    report.lines.extend(outputs.iter().map(|(name, array)| describe(name, array)));
    if args.compare_f32 {
        let comparison = fitted.compare_f32(&model, &inputs)?;
        report.lines.push(crate::summary::comparison(&comparison));
        report.extra.insert("compare_f32".into(), serde_json::json!(comparison));
    }
    report.finish(&session)
}

/// The elements, converted a few at a time.
fn values(array: &Array) -> Box<dyn Iterator<Item = f64> + '_> {
    const AT_ONCE: usize = 1 << 14;
    let Array::Device(data) = array else { return Box::new(array.to_f64().into_iter()) };
    let (bytes, dtype) = (data.to_bytes(), data.dtype());
    Box::new((0..data.len()).step_by(AT_ONCE).flat_map(move |start| {
        let len = AT_ONCE.min(data.len() - start);
        let part =
            Data::from_bytes(dtype, &[len], bytes.slice(start * dtype.size()..(start + len) * dtype.size()));
        Array::from(part.expect("it has the bytes of so many elements")).to_f64()
    }))
}

fn describe(name: &str, array: &Array) -> String {
    const SHOWN: usize = 4;
    let len = array.shape().iter().product::<usize>();
    let is_float = array.element_type().on_device().is_real();
    let shown = values(array)
        .take(SHOWN)
        .map(|value| if is_float { format!("{value:.4}") } else { value.to_string() });
    let shown: Vec<_> = shown.chain((len > SHOWN).then(|| "…".into())).collect();
    let not_finite = values(array).filter(|value| !value.is_finite()).count();
    let warning =
        if not_finite > 0 { format!(", of which {not_finite} are NaN or infinite") } else { String::new() };
    format!("Output {name}: {}{:?} = [{}]{warning}", array.element_type(), array.shape(), shown.join(", "))
}
