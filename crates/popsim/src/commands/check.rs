//! `popsim check`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use popart_ir::ndarray::Dimension;
use popart_ir::{
    AnchorKind, Array, DataFlow, GRADIENT_PREFIX, Model, Optimizer, Session, SessionOptions, Training,
};
use poplar_sim::HalfOverflow;
use serde::Deserialize;

use crate::flags::{Device, DeviceFlags, PatternFlags};
use crate::{Failed, console, files};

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
    device: DeviceFlags,
    #[command(flatten)]
    patterns: PatternFlags,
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
    let device = args.device.open(HalfOverflow::Infinity)?.with_patterns(&args.patterns)?;
    let (mut cases, mut seen) = (Vec::new(), std::collections::HashSet::new());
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
        match check_case(case, args, &device) {
            Ok(()) => console::print(format_args!("ok    {}", case.display()))?,
            Err(error) => {
                failed += 1;
                console::print(format_args!("FAIL  {}: {error:#}", case.display()))?;
            }
        }
    }
    console::print(format_args!("{} passed, {failed} failed", cases.len() - failed))?;
    if failed > 0 { Err(Failed.into()) } else { Ok(()) }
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

/// `kind_0.pb`, `kind_1.pb` and so on. A gap in the numbers is an error.
fn numbered(data_set: &Path, kind: &str) -> Result<Vec<(String, Array)>> {
    let is_of_kind = |name: &str| name.starts_with(&format!("{kind}_")) && name.ends_with(".pb");
    let count = data_set
        .read_dir()?
        .flatten()
        .filter(|entry| is_of_kind(&entry.file_name().to_string_lossy()))
        .count();
    let arrays =
        (0..count).map(|number| files::read_arrays(&data_set.join(format!("{kind}_{number}.pb")), |_| true));
    Ok(arrays.collect::<Result<Vec<_>>>()?.concat())
}

fn check_case(case: &Path, args: &Args, device: &Device) -> Result<()> {
    let stated: Tolerance = match std::fs::read_to_string(case.join("data.json")) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Tolerance::default(),
        text => serde_json::from_str(text.context("data.json")?.trim_start_matches('\u{feff}'))
            .context("data.json")?,
    };
    let tolerance =
        Tolerance { rtol: args.rtol.unwrap_or(stated.rtol), atol: args.atol.unwrap_or(stated.atol) };
    let model = Model::load(case.join("model.onnx"))?;
    let options = device.options_for(&model, 1);
    let (mut session, data_sets) = (Session::new(model.clone(), options.clone())?, data_sets(case)?);
    ensure!(!data_sets.is_empty(), "there is no test_data_set_N folder");
    for data_set in data_sets {
        let mut check = || {
            let (given, expected) = (numbered(&data_set, "input")?, numbered(&data_set, "output")?);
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
            let inputs: Vec<_> =
                model.inputs().iter().zip(given).map(|(input, (_, array))| (&*input.name, array)).collect();
            compare_all(session.run(&inputs)?, expected, &tolerance)?;
            let expected = numbered(&data_set, "gradient")?;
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
    let training = Training::new(&*model.outputs()[0].name, Optimizer::const_sgd(0.0));
    Ok(Session::new(model.clone(), options.clone().training(training).data_flow(data_flow))?.run(inputs)?)
}

fn compare_all(
    actual: Vec<(String, Array)>,
    expected: Vec<(String, Array)>,
    tolerance: &Tolerance,
) -> Result<()> {
    let mut pairs = actual.into_iter().zip(expected);
    pairs.try_for_each(|((name, actual), (_, expected))| {
        compare(&actual, &expected, tolerance).with_context(|| format!("`{name}`"))
    })
}

/// Types, shapes and whole numbers must match exactly. NaN matches NaN.
fn compare(actual: &Array, expected: &Array, tolerance: &Tolerance) -> Result<()> {
    let describe = |array: &Array| format!("{}{:?}", array.element_type(), array.shape());
    ensure!(describe(actual) == describe(expected), "it is {}, not {}", describe(actual), describe(expected));
    let is_float = expected.element_type().on_device().is_float();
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
