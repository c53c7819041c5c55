//! `popsim check`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{CommandFactory, FromArgMatches, Parser};
use popart_ir::ndarray::Dimension;
use popart_ir::{
    AnchorKind, Array, DataFlow, GRADIENT_PREFIX, Model, Optimizer, Session, SessionOptions, Training,
    ValueInfo, as_inputs,
};
use popsim_options::ModelOptions;
use serde::Deserialize;

use crate::flags::start_threads;
use crate::{Cli, Command, Failed, console, files};

/// How far below a given folder cases are looked for. It also ends a loop of links.
const MAX_DEPTH: usize = 8;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A case (model.onnx and test_data_set_N folders), or a folder of cases
    #[arg(value_name = "DIR", required = true)]
    folders: Vec<PathBuf>,
    /// Relative tolerance [default: the case's data.json, else 1e-3]
    #[arg(long, value_name = "X", value_parser = tolerance)]
    rtol: Option<f64>,
    /// Absolute tolerance [default: the case's data.json, else 1e-7]
    #[arg(long, value_name = "X", value_parser = tolerance)]
    atol: Option<f64>,
    #[command(flatten)]
    options: ModelOptions,
}

/// The command line's flags followed by those in a case's `flags.txt`, if it has one.
fn options_of(case: &Path) -> Result<Option<ModelOptions>> {
    let Some(text) = read_if_there(&case.join("flags.txt"))? else { return Ok(None) };
    let own = shlex::split(&text.replace('\r', "\n")).context("a quote is not closed")?;
    let given = std::env::args_os().filter(|word| word != "--");
    let command = Cli::command().mut_subcommand("check", |check| check.args_override_self(true));
    let first_line = |error: clap::Error| anyhow!("{}", error.to_string().lines().next().unwrap_or_default());
    let matches =
        command.try_get_matches_from(given.chain(own.into_iter().map(Into::into))).map_err(first_line)?;
    match (Cli::from_arg_matches(&matches)?.command, Cli::parse().command) {
        (Command::Check(own), Command::Check(given)) if own.folders == given.folders => Ok(Some(own.options)),
        _ => bail!("it has a word that is neither a flag nor a flag's value"),
    }
}

fn read_if_there(path: &Path) -> Result<Option<String>> {
    match std::fs::read_to_string(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        text => Ok(Some(text?.trim_start_matches('\u{feff}').into())),
    }
}

fn tolerance(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|value: &f64| *value >= 0.0 && value.is_finite())
        .ok_or_else(|| "must be a number that is not negative".into())
}

#[derive(Deserialize)]
#[serde(default)]
struct Tolerance {
    rtol: f64,
    atol: f64,
}

impl Default for Tolerance {
    fn default() -> Self {
        Self { rtol: 1e-3, atol: 1e-7 }
    }
}

pub(crate) fn run(args: &Args) -> Result<()> {
    start_threads(&args.options.device)?;
    args.options.check()?;
    let mut cases = Vec::new();
    let mut seen = std::collections::HashSet::new();
    for folder in &args.folders {
        let found = find_cases(folder, 0)?;
        ensure!(
            !found.is_empty(),
            "{} holds no case: a case is a folder with a model.onnx",
            folder.display()
        );
        cases.extend(
            found
                .into_iter()
                .filter(|case| seen.insert(case.canonicalize().unwrap_or_else(|_| case.clone()))),
        );
    }
    let mut failed = 0;
    for case in &cases {
        match check_case(case, args) {
            Ok(()) => console::print(format_args!("ok    {}", case.display()))?,
            Err(error) if case.join("may-refuse").exists() && is_refusal(&error) => {
                console::print(format_args!("ok    {}, which is refused: {error:#}", case.display()))?;
            }
            Err(error) => {
                failed += 1;
                console::print(format_args!("FAIL  {}: {error:#}", case.display()))?;
            }
        }
    }
    console::print(format_args!("{} passed, {failed} failed", cases.len() - failed))?;
    if failed > 0 { Err(Failed.into()) } else { Ok(()) }
}

/// The model's own refusal, as against a wrong value, or a case whose files cannot be read.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Refusal(popart_ir::Error);

fn is_refusal(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|Refusal(error)| !matches!(error, popart_ir::Error::Io { .. }))
}

fn subfolders(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut folders: Vec<PathBuf> = entries.with_context(|| format!("cannot read {}", folder.display()))?;
    folders.retain(|path| path.is_dir());
    folders.sort();
    Ok(folders)
}

fn data_sets(case: &Path) -> Result<Vec<PathBuf>> {
    let is_data_set = |path: &PathBuf| {
        path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("test_data_set_"))
    };
    Ok(subfolders(case)?.into_iter().filter(is_data_set).collect())
}

fn find_cases(folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
    // A case that has lost its model must fail rather than go unnoticed.
    if folder.join("model.onnx").exists() || !data_sets(folder)?.is_empty() {
        return Ok(vec![folder.to_owned()]);
    }
    let below = subfolders(folder)?
        .into_iter()
        .filter(|_| depth < MAX_DEPTH)
        .map(|inner| find_cases(&inner, depth + 1));
    Ok(below.collect::<Result<Vec<_>>>()?.concat())
}

/// `kind_0.pb`, `kind_1.pb` and so on. A gap in the numbers is an error once they are read.
fn numbered(data_set: &Path, kind: &str) -> Result<Vec<PathBuf>> {
    let is_of_kind = |name: &str| name.starts_with(&format!("{kind}_")) && name.ends_with(".pb");
    let count = data_set
        .read_dir()?
        .flatten()
        .filter(|entry| is_of_kind(&entry.file_name().to_string_lossy()))
        .count();
    Ok((0..count).map(|number| data_set.join(format!("{kind}_{number}.pb"))).collect())
}

/// The tensors of the inputs or outputs that a model declares.
fn declared(files: &[PathBuf], infos: &[ValueInfo]) -> Result<Vec<(String, Array)>> {
    let read = |(file, info): (&PathBuf, &ValueInfo)| {
        let bytes = std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
        info.decode(bytes).with_context(|| file.display().to_string())
    };
    Ok(files.iter().zip(infos).map(read).collect::<Result<Vec<_>>>()?.concat())
}

fn check_case(case: &Path, args: &Args) -> Result<()> {
    let read_tolerance = || -> Result<Tolerance> {
        let text = read_if_there(&case.join("data.json"))?;
        Ok(text.map(|text| serde_json::from_str(&text)).transpose()?.unwrap_or_default())
    };
    let stated = read_tolerance().context("data.json")?;
    let own_flags = options_of(case).context("flags.txt")?;
    let tolerance =
        Tolerance { rtol: args.rtol.unwrap_or(stated.rtol), atol: args.atol.unwrap_or(stated.atol) };
    let flags = own_flags.as_ref().unwrap_or(&args.options);
    let model = flags.pruned(&Model::load(case.join("model.onnx")).map_err(Refusal)?)?;
    let options = flags.for_model(&model)?;
    let mut session = Session::new(model.clone(), options.clone())?;
    let data_sets = data_sets(case)?;
    ensure!(!data_sets.is_empty(), "there is no test_data_set_N folder");
    for data_set in data_sets {
        let mut check = || {
            let given = numbered(&data_set, "input")?;
            let expected = numbered(&data_set, "output")?;
            ensure!(
                given.len() == model.inputs().len(),
                "it has {} inputs, but the model takes {}",
                given.len(),
                model.inputs().len()
            );
            ensure!(
                expected.len() == model.outputs().len(),
                "it has {} outputs, but the model gives {}",
                expected.len(),
                model.outputs().len()
            );
            let given = declared(&given, model.inputs())?;
            let expected = declared(&expected, model.outputs())?;
            let inputs = as_inputs(&given);
            compare_all(session.run(&inputs).map_err(Refusal)?, expected, &tolerance)?;
            let files = numbered(&data_set, "gradient")?;
            let expected = files.iter().map(|file| files::read_arrays(file, |_| true));
            let expected = expected.collect::<Result<Vec<_>>>()?.concat();
            if expected.is_empty() {
                Ok(())
            } else {
                compare_all(gradients(&model, &options, &inputs, &expected)?, expected, &tolerance)
            }
        };
        check().with_context(|| data_set.file_name().unwrap_or_default().display().to_string())?;
    }
    Ok(())
}

/// The gradients of the first output that the `wanted` arrays are named after.
fn gradients(
    model: &Model,
    options: &SessionOptions,
    inputs: &[(&str, Array)],
    wanted: &[(String, Array)],
) -> Result<Vec<(String, Array)>> {
    let mut data_flow = DataFlow::default();
    for (position, (name, _)) in wanted.iter().enumerate() {
        let is_new = wanted[..position].iter().all(|(earlier, _)| earlier != name);
        ensure!(
            name.starts_with(GRADIENT_PREFIX) && is_new,
            "gradient_{position}.pb needs a name of its own that begins with {GRADIENT_PREFIX}"
        );
        data_flow = data_flow.anchor(name, AnchorKind::All);
    }
    let training = Training::new(&*model.outputs()[0].name, Optimizer::const_sgd(0.0)).train("*");
    let mut session = Session::new(model.clone(), options.clone().training(training).data_flow(data_flow))?;
    Ok(session.run(inputs).map_err(Refusal)?)
}

fn compare_all(
    actual: Vec<(String, Array)>,
    expected: Vec<(String, Array)>,
    tolerance: &Tolerance,
) -> Result<()> {
    ensure!(actual.len() == expected.len(), "there are {} tensors, not {}", actual.len(), expected.len());
    let mut pairs = actual.into_iter().zip(expected);
    pairs.try_for_each(|((name, actual), (_, expected))| {
        compare(&actual, &expected, tolerance).with_context(|| format!("`{name}`"))
    })
}

/// Types, shapes and whole numbers must match exactly. NaN matches NaN.
fn compare(actual: &Array, expected: &Array, tolerance: &Tolerance) -> Result<()> {
    let describe = |array: &Array| format!("{}{:?}", array.element_type(), array.shape());
    ensure!(describe(actual) == describe(expected), "it is {}, not {}", describe(actual), describe(expected));
    let is_float = expected.element_type().on_device().is_real();
    let is_close = |a: f64, e: f64| {
        a == e
            || (a.is_nan() && e.is_nan())
            || (is_float && e.is_finite() && (a - e).abs() <= tolerance.atol + tolerance.rtol * e.abs())
    };
    let (values, wanted) = (actual.to_f64(), expected.to_f64());
    let mut wrong = values.indexed_iter().zip(&wanted).filter(|&((_, &a), &e)| !is_close(a, e));
    if let Some(((position, value), wanted)) = wrong.next() {
        bail!(
            "{} of {} elements differ; at {:?} it is {value}, not {wanted}",
            1 + wrong.count(),
            values.len(),
            position.slice()
        );
    }
    ensure!(is_float || actual == expected, "large integers differ in their last digits");
    Ok(())
}
