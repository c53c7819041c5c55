//! `popsim run` and `popsim profile`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use popart_ir::{Array, Model, Session, SessionOptions};
use poplar_sim::HalfOverflow;

use crate::flags::{DeviceFlags, OutputFlags, ShapeFlags};
use crate::report::{Report, timed};
use crate::{files, random};

/// Random inputs up to this size are made before compiling, in case their values decide a shape. Larger ones wait
/// until the model is known to fit.
const EARLY_RANDOM_ELEMENTS: usize = 1 << 16;

#[derive(clap::Args)]
pub(crate) struct ProfileArgs {
    /// An ONNX file
    model: PathBuf,
    /// Values for one input, from a .npy, .npz or ONNX .pb file
    #[arg(long, value_name = "NAME=FILE")]
    input: Vec<String>,
    /// Values for several inputs, by name
    #[arg(long, value_name = "FILE.npz")]
    inputs: Option<PathBuf>,
    #[command(flatten)]
    shapes: ShapeFlags,
    #[command(flatten)]
    device: DeviceFlags,
    #[command(flatten)]
    output: OutputFlags,
}

#[derive(clap::Args)]
pub(crate) struct RunArgs {
    /// Make up values for inputs that have none: floats in -1..1, and integers that are 0 or 1
    #[arg(long)]
    random_inputs: bool,
    /// Write each output under its name
    #[arg(long, value_name = "FILE.npz")]
    out: Option<PathBuf>,
    /// Run this many times, and time each
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..))]
    repeat: u32,
    #[command(flatten)]
    common: ProfileArgs,
}

pub(crate) fn borrowed(arrays: &[(String, Array)]) -> Vec<(&str, Array)> {
    arrays.iter().map(|(name, array)| (&**name, array.clone())).collect()
}

impl ProfileArgs {
    fn open(&self) -> Result<(Report<'_>, Model, SessionOptions)> {
        let options = self.shapes.bind(self.device.session_options(HalfOverflow::Saturate)?)?;
        let mut report = Report::new(&self.output)?;
        let model = timed(&mut report.wall.load_s, || Model::load(&self.model))?;
        Ok((report, model, options))
    }

    /// `--input` takes the place of an array of the same name in `--inputs`.
    fn read_inputs(&self, model: &Model) -> Result<Vec<(String, Array)>> {
        let mut arrays = self.inputs.as_deref().map(files::read_arrays).transpose()?.unwrap_or_default();
        ensure!(
            arrays.iter().all(|(name, _)| !name.is_empty()),
            "--inputs needs arrays with names, as in a .npz; use --input NAME=FILE"
        );
        let mut named = Vec::new();
        for text in &self.input {
            // Both names and paths may hold `=`.
            let known = model
                .inputs()
                .iter()
                .find_map(|input| Some((&*input.name, text.strip_prefix(&input.name)?.strip_prefix('=')?)));
            let (name, path) = known
                .or(text.split_once('='))
                .with_context(|| format!("--input needs NAME=FILE, not `{text}`"))?;
            let mut found = files::read_arrays(Path::new(path))?;
            let position =
                found.iter().position(|(inside, _)| inside == name).or((found.len() == 1).then_some(0));
            let position = position
                .with_context(|| format!("{path} has {} arrays, and none is named `{name}`", found.len()))?;
            arrays.retain(|(other, _)| other != name);
            named.push((name.to_owned(), found.swap_remove(position).1));
        }
        Ok([arrays, named].concat())
    }
}

pub(crate) fn profile(args: &ProfileArgs) -> Result<()> {
    let (mut report, model, options) = args.open()?;
    let inputs = args.read_inputs(&model)?;
    let mut session = Session::new(model, options)?;
    let profile = report.compile(|| session.compile(&borrowed(&inputs)).cloned())?;
    report.finish(&profile, session.ir())
}

pub(crate) fn run(args: &RunArgs) -> Result<()> {
    let (report, model, options) = args.common.open()?;
    args.out.iter().try_for_each(|path| files::check_writable(path))?;
    let inputs = args.common.read_inputs(&model)?;
    let seed = args.random_inputs.then_some(args.common.device.seed);
    Job { model, options, inputs, seed, repeat: args.repeat, out: args.out.as_deref() }.run(report)
}

/// One model to compile, run and report on.
pub(crate) struct Job<'a> {
    pub model: Model,
    pub options: SessionOptions,
    pub inputs: Vec<(String, Array)>,
    /// The seed of the inputs that have no values, if they are to be made up.
    pub seed: Option<u64>,
    pub repeat: u32,
    pub out: Option<&'a Path>,
}

impl Job<'_> {
    pub(crate) fn run(mut self, mut report: Report<'_>) -> Result<()> {
        let mut session = Session::new(self.model.clone(), self.options.clone())?;
        self.add_random_inputs(EARLY_RANDOM_ELEMENTS)?;
        report.compile(|| session.load(&borrowed(&self.inputs)))?;
        self.add_random_inputs(usize::MAX)?;
        if let Some(input) =
            self.model.inputs().iter().find(|input| self.inputs.iter().all(|(name, _)| *name != input.name))
        {
            bail!(
                "input `{0}` has no values; give --input {0}=FILE, --inputs FILE.npz or --random-inputs",
                input.name
            );
        }

        let (inputs, mut outputs) = (borrowed(&self.inputs), Vec::new());
        for _ in 0..self.repeat {
            let mut seconds = 0.0;
            outputs.clear();
            outputs = timed(&mut seconds, || session.run(&inputs))?;
            report.wall.run_s.push(seconds);
        }
        if let Some(path) = self.out {
            files::write_whole(path, |file| files::write_npz(file, &outputs))?;
        }
        report.lines.extend(outputs.iter().map(|(name, array)| describe(name, array)));
        if let Some(bytes) = session.bytes_moved() {
            report.extra.insert("bytes_moved".into(), (bytes / u64::from(self.repeat)).into());
        }
        report.finish(&session.profile().context("nothing was compiled")?, session.ir())
    }

    fn add_random_inputs(&mut self, max_elements: usize) -> Result<()> {
        let Some(seed) = self.seed else { return Ok(()) };
        let shapes = self.options.input_shapes(&self.model, &borrowed(&self.inputs))?;
        for ((input, shape), stream) in self.model.inputs().iter().zip(shapes).zip(0..) {
            let is_wanted = self.inputs.iter().all(|(name, _)| *name != input.name)
                && shape.iter().product::<usize>() <= max_elements;
            if let Some(element_type) = input.element_type.filter(|_| is_wanted) {
                self.inputs.push((input.name.clone(), random::array(seed, stream, element_type, &shape)?));
            }
        }
        Ok(())
    }
}

fn describe(name: &str, array: &Array) -> String {
    const SHOWN: usize = 4;
    let (values, is_float) = (array.to_f64(), array.element_type().on_device().is_float());
    let shown = values
        .iter()
        .take(SHOWN)
        .map(|value| if is_float { format!("{value:.4}") } else { value.to_string() });
    let shown: Vec<_> = shown.chain((values.len() > SHOWN).then(|| "…".into())).collect();
    let not_finite = values.iter().filter(|value| !value.is_finite()).count();
    let warning =
        if not_finite > 0 { format!(", of which {not_finite} are NaN or infinite") } else { String::new() };
    format!("Output {name}: {}{:?} = [{}]{warning}", array.element_type(), array.shape(), shown.join(", "))
}
