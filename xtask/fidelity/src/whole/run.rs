//! One published run of a whole model, rebuilt at its settings.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use popart_ir::{Generation, Generator, Loss, Model, Optimizer, Prompts, Session, SessionOptions, Training};
use poplar_sim::{DType, EngineOptions, Profile, Rounding, Target};
use poplin::MatMulOptions;

/// The chip on which a row that names none is shown. Their runtime, PopRT, was made for the C600.
const UNNAMED_CHIP: &str = "ipu21";

/// What writes the models.
pub(crate) struct Shapes {
    /// An interpreter that has the `onnx` package.
    pub python: PathBuf,
    pub script: PathBuf,
}

/// A row of `models.csv` or `fits.csv`: its columns, and the keys of its `other_settings`.
pub(super) struct Run(BTreeMap<String, String>);

/// No field of these files holds a comma.
pub(super) fn read(path: &Path) -> Result<Vec<Run>> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut lines = text.lines();
    let heads = lines.next().with_context(|| format!("{} is empty", path.display()))?;
    let run = |line: &str| {
        let columns: BTreeMap<_, _> = heads.split(',').zip(line.split(',')).collect();
        let others = columns.get("other_settings").into_iter().flat_map(|all| all.split(';'));
        let all = others.filter_map(|pair| pair.split_once('=')).chain(columns.clone());
        Run(all.map(|(key, value)| (key.into(), value.into())).collect())
    };
    Ok(lines.map(run).collect())
}

impl Run {
    pub(super) fn text(&self, key: &str) -> &str {
        self.0.get(key).map_or("", String::as_str)
    }

    fn get<T: FromStr>(&self, key: &str) -> Option<T> {
        self.text(key).parse().ok()
    }

    fn count(&self, key: &str) -> usize {
        self.get(key).unwrap_or(1)
    }

    fn batch(&self) -> usize {
        self.count("micro_batch") * self.count("accumulate") * self.count("replicas")
    }

    /// Whether it compiles in seconds.
    pub(super) fn is_quick(&self) -> bool {
        self.text("task") != "training"
    }

    pub(super) fn profile(&self, shapes: &Shapes) -> Result<Profile> {
        let model = self.model(shapes)?;
        let options = self.options()?;
        if self.text("task") != "decode" {
            return Ok(Session::new(model, options)?.compile(&[])?.clone());
        }
        let prompts = Prompts::new(vec![[0]; self.batch()]);
        let generation = Generation::new(self.count("max_length") - 1);
        Ok(Generator::new(model, options)?.compile(&prompts, &generation)?.decode)
    }

    /// What popsim says of the time that was published, and that time, in seconds.
    pub(super) fn seconds(&self, profile: &Profile) -> Result<[f64; 2]> {
        let value: f64 = self.get("value").context("there is no value")?;
        Ok(match self.text("unit") {
            "per_s" => [profile.device_seconds + profile.host_seconds, self.batch() as f64 / value],
            "ms" => [profile.device_seconds + profile.host_seconds, value / 1e3],
            "cycles" => [profile.device_seconds, value / (profile.target.clock_mhz * 1e6)],
            other => bail!("{other} is not a measure of time"),
        })
    }

    fn model(&self, shapes: &Shapes) -> Result<Model> {
        let folder = tempfile::tempdir()?;
        let file = folder.path().join("model.onnx");
        let mut command = Command::new(&shapes.python);
        command
            .args(["-c", include_str!("../../shape.py")])
            .arg(&shapes.script)
            .arg(self.text("shape"))
            .arg(&file);
        for (flag, key) in [("--split", "split"), ("--proportions", "available_memory_proportion")] {
            command.args(self.text(key).contains('+').then(|| format!("{flag}={}", self.text(key))));
        }
        command.args((self.text("input") == "uint8").then_some("--uint8"));
        let status = command.status().with_context(|| format!("cannot start {}", shapes.python.display()))?;
        ensure!(status.success(), "the shape `{}` could not be written", self.text("shape"));
        Ok(Model::load(file)?)
    }

    fn options(&self) -> Result<SessionOptions> {
        let chip = Some(self.text("target")).filter(|name| !name.is_empty()).unwrap_or(UNNAMED_CHIP);
        let target = Target::built_in(chip)?
            .with_ipus(self.count("ipus"))
            .with_io_tiles(self.get("io_tiles").unwrap_or(0));
        let is_half = self.text("precision") != "float";
        let matmul = MatMulOptions::default().partials(if is_half { DType::F16 } else { DType::F32 });
        let matmul = self
            .get("available_memory_proportion")
            .into_iter()
            .fold(matmul, MatMulOptions::memory_proportion);
        let options =
            SessionOptions::default().target(target).half(is_half).matmul(matmul).allow_out_of_memory(true);
        let options = options.fp8(self.text("precision") == "fp8");
        let options = self.get("weights").into_iter().fold(options, SessionOptions::weights);
        Ok(match self.text("task") {
            "training" => self.training(options)?,
            _ => options.batch_size(self.batch()),
        })
    }

    fn training(&self, options: SessionOptions) -> Result<SessionOptions> {
        let optimizer = match self.text("optimizer") {
            "lamb" => Optimizer::lamb(0.001),
            // LARS is momentum with a rate for each weight.
            "momentum" | "lars" => Optimizer::sgd(0.1).momentum(0.9),
            other => bail!("the optimizer `{other}` is not known"),
        };
        Ok(options
            .training(Training::new(Loss::cross_entropy("labels"), optimizer))
            // The vendor's examples round at random, and keep no master weights.
            .engine(EngineOptions::default().rounding(Rounding::Stochastic))
            .batch_size(self.batch())
            .replicas(self.count("replicas"))
            .accumulate(self.count("accumulate"))
            .pipeline(!self.text("split").is_empty())
            .recompute(!self.text("recompute").is_empty())
            .shard_optimizer_state(self.text("sharded_state") == "true")
            .stream_optimizer_state(self.text("optimizer_state") == "off_chip"))
    }
}
