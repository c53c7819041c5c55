//! The keyword options, which are the command's flags by other spellings.

use std::collections::BTreeMap;

use popart_ir::{Model, Optimizer, PatternLevel, Patterns, Pruning, Result, SessionOptions, Training};
use poplar_sim::{
    DType, EngineOptions, ExecutorKind, HalfOverflow, InstructionSet, Rounding, Target, ensure,
};
use poplin::MatMulOptions;
use popsim_jobs::{invalid, options};
use pyo3::PyResult;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::worker::raise;

/// Python has checked the names. Each value is checked when it is asked for, so that an error can name its option.
pub(crate) struct Options(Map<String, Value>);

impl Options {
    pub(crate) fn new(json: &str) -> PyResult<Self> {
        serde_json::from_str(json).map(Self).map_err(|error| raise(invalid("options", error)))
    }

    pub(crate) fn get<T: for<'de> Deserialize<'de>>(&self, name: &str) -> Result<Option<T>> {
        let given = self.0.get(name).filter(|value| !value.is_null());
        given
            .map(|value| T::deserialize(value).map_err(|error| invalid(format!("`{name}`"), error)))
            .transpose()
    }

    pub(crate) fn or<T: for<'de> Deserialize<'de>>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.get(name)?.unwrap_or(default))
    }

    /// The first choice is the default.
    fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let given = self.or(name, choices[0].0.to_owned())?;
        choices.iter().find(|(known, _)| *known == given).map(|(_, choice)| *choice).ok_or_else(|| {
            let known: Vec<_> = choices.iter().map(|(known, _)| *known).collect();
            invalid(format!("`{name}`"), format!("is `{given}`, but must be one of {}", known.join(", ")))
        })
    }

    pub(crate) fn threads(&self) -> PyResult<usize> {
        self.or("threads", 0).map_err(raise)
    }

    pub(crate) fn target(&self) -> Result<Target> {
        let mut target = self.or("target", Target::default())?;
        (target.ipus, target.tiles_per_ipu) =
            (self.or("ipus", target.ipus)?, self.or("tiles", target.tiles_per_ipu)?);
        target.io_tiles = self.or("io_tiles", target.io_tiles)?;
        target.validate()?;
        Ok(target)
    }

    pub(crate) fn partials(&self) -> Result<DType> {
        self.choice("partials", &[("f32", DType::F32), ("f16", DType::F16)])
    }

    pub(crate) fn memory_proportion(&self) -> Result<f64> {
        let share = self.or("memory_proportion", options::MEMORY_PROPORTION)?;
        ensure!(
            share > 0.0 && share <= 1.0,
            "`memory_proportion`",
            "must be above 0 and at most 1, not {share}"
        );
        Ok(share)
    }

    pub(crate) fn pruning(&self) -> Result<Option<Pruning>> {
        let (density, block) = (self.get("prune")?, self.get("block")?);
        ensure!(density.is_some() || block.is_none(), "`block`", "needs `prune`");
        let seed = self.or("seed", 0)?;
        Ok(density.map(|density| Pruning::new(density).block(block.unwrap_or(1)).seed(seed)))
    }

    pub(crate) fn pruned(&self, model: &Model) -> Result<Model> {
        self.pruning()?.map_or_else(|| Ok(model.clone()), |pruning| model.pruned(pruning))
    }

    pub(crate) fn for_model(&self, model: &Model) -> Result<SessionOptions> {
        let (mut target, replicas) = (self.target()?, self.or("replicas", 1_usize)?);
        let shards = self.or("tensor_parallel", 1)?;
        target.ipus =
            self.or("ipus", options::default_ipus(target.ipus, model, replicas.saturating_mul(shards)))?;
        let mut options = SessionOptions::default()
            .target(target)
            .engine(self.engine()?)
            .matmul(
                MatMulOptions::default()
                    .partials(self.partials()?)
                    .memory_proportion(self.memory_proportion()?),
            )
            .patterns(self.patterns()?)
            .half(self.or("half", false)?)
            .fp8(self.or("fp8", false)?)
            .sparse_weights(self.or("sparse_weights", false)? || self.pruning()?.is_some())
            .dynamic(self.or("dynamic", false)?)
            .allow_out_of_memory(self.or("allow_out_of_memory", false)?)
            .replicas(replicas)
            .tensor_parallel(shards)
            .accumulate(self.or("accumulate", 1)?)
            .pipeline(self.or("pipeline", false)?)
            .recompute(self.or("recompute", false)?)
            .stream_weights(self.or("stream_weights", false)?)
            .stream_optimizer_state(self.or("stream_optimizer_state", false)?)
            .shard_optimizer_state(self.or("shard_optimizer_state", false)?);
        if let Some(format) = self.get::<String>("weights")? {
            options = options.weights(format.parse()?);
        }
        options = self.get("batch_size")?.into_iter().fold(options, SessionOptions::batch_size);
        for (name, size) in self.or("dims", BTreeMap::<String, usize>::new())? {
            options = options.dim(&name, size);
        }
        for (name, shape) in self.or("shapes", BTreeMap::<String, Vec<usize>>::new())? {
            options = options.shape(&name, &shape);
        }
        Ok(options)
    }

    fn engine(&self) -> Result<EngineOptions> {
        let overflows = [
            ("saturate", HalfOverflow::Saturate),
            ("nan", HalfOverflow::Nan),
            ("inf", HalfOverflow::Infinity),
        ];
        let mut engine = EngineOptions::default();
        if self.get::<String>("half_overflow")?.is_some() {
            engine = engine.half_overflow(self.choice("half_overflow", &overflows)?);
        }
        Ok(engine
            .executor(
                self.choice("executor", &[("fast", ExecutorKind::Fast), ("strict", ExecutorKind::Strict)])?,
            )
            .rounding(if self.or("stochastic_rounding", false)? {
                Rounding::Stochastic
            } else {
                Rounding::NearestEven
            })
            .instruction_set(self.or("instruction_set", InstructionSet::default().to_string())?.parse()?)
            .trap(self.or("trap", false)?)
            .seed(self.or("seed", 0)?))
    }

    fn patterns(&self) -> Result<Patterns> {
        use PatternLevel::{All, Default, Minimal, None};
        let level = self.choice(
            "patterns",
            &[("default", Default), ("none", None), ("minimal", Minimal), ("all", All)],
        )?;
        let mut patterns = Patterns::new(level);
        for (option, is_enabled) in [("enable_patterns", true), ("disable_patterns", false)] {
            for name in self.or(option, Vec::<String>::new())? {
                patterns = patterns.with(&name, is_enabled)?;
            }
        }
        Ok(patterns)
    }

    /// What to train, if there is a loss.
    pub(crate) fn training(&self) -> Result<Option<Training>> {
        const NEED_A_LOSS: [&str; 10] = [
            "labels",
            "optimizer",
            "lr",
            "momentum",
            "nesterov",
            "weight_decay",
            "loss_scaling",
            "clip_norm",
            "freeze",
            "train",
        ];
        let (loss, labels) = (self.get::<String>("loss")?, self.get::<String>("labels")?);
        let Some(loss) = loss else {
            let given =
                NEED_A_LOSS.iter().find(|name| self.0.get(**name).is_some_and(|value| !value.is_null()));
            return given.map_or(Ok(None), |name| Err(invalid(format!("`{name}`"), "needs a `loss`")));
        };
        let loss = options::loss(&loss, labels.as_deref())?;
        let optimizer = options::optimizer(self.get::<String>("optimizer")?.as_deref(), self.get("lr")?)?
            .momentum(self.or("momentum", 0.0)?)
            .nesterov(self.or("nesterov", false)?)
            .weight_decay(self.or("weight_decay", 0.0)?)
            .loss_scaling(self.or("loss_scaling", 1.0)?);
        let training =
            Training::new(loss, self.get("clip_norm")?.into_iter().fold(optimizer, Optimizer::clip_norm));
        let names = |option| self.or(option, Vec::<String>::new());
        let training = names("freeze")?.iter().fold(training, |training, name| training.freeze(name));
        Ok(Some(names("train")?.iter().fold(training, |training, name| training.train(name))))
    }
}
