//! What a command says about a compiled model, whether or not it fits.

use std::time::Instant;

use anyhow::{Context, Result};
use popart_ir::Session;
use poplar_sim::{Evaluated, Profile};
use popsim_options::DeviceOptions;
use serde_json::json;

use crate::flags::OutputFlags;
use crate::summary::Wall;
use crate::{console, files, summary};

/// Does `work`, and adds the time that it took to `seconds`.
pub(crate) fn timed<T>(seconds: &mut f64, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    *seconds += start.elapsed().as_secs_f64();
    result
}

pub(crate) struct Report<'a> {
    flags: &'a OutputFlags,
    title: String,
    pub wall: Wall,
    /// One for each step of training, if this is a training run.
    pub losses: Option<Vec<f64>>,
    pub evaluations: Vec<Evaluated>,
    /// More keys for the JSON summary.
    pub extra: serde_json::Map<String, serde_json::Value>,
    /// More lines for the summary that people read.
    pub lines: Vec<String>,
}

impl<'a> Report<'a> {
    pub(crate) fn new(flags: &'a OutputFlags, device: &DeviceOptions, title: String) -> Result<Self> {
        files::check_writable(flags.files())?;
        Ok(Self {
            flags,
            title,
            losses: None,
            evaluations: Vec::new(),
            wall: Wall { instruction_set: device.engine.instruction_set.to_string(), ..Wall::default() },
            extra: serde_json::Map::new(),
            lines: Vec::new(),
        })
    }

    pub(crate) fn is_json(&self) -> bool {
        self.flags.json
    }

    /// Times a compilation. If the model does not fit, its profile is still written before the error is returned.
    pub(crate) fn compile<T>(&mut self, compile: impl FnOnce() -> popart_ir::Result<T>) -> Result<T> {
        let result = timed(&mut self.wall.compile_s, compile);
        if let Err(popart_ir::Error::Device(poplar_sim::Error::OutOfMemory(profile))) = &result {
            self.show(Profile::clone(profile))?;
        }
        Ok(result?)
    }

    pub(crate) fn finish(&mut self, session: &Session) -> Result<()> {
        let profile = session.profile().context("nothing was compiled")?;
        if let Some(bytes) = session.bytes_moved() {
            self.extra.insert("bytes_moved".into(), (bytes / self.wall.run_s.len().max(1) as u64).into());
        }
        self.finish_with(profile)
    }

    pub(crate) fn finish_with(&self, profile: Profile) -> Result<()> {
        warn_if_too_large(&profile);
        self.show(profile)
    }

    fn show(&self, mut profile: Profile) -> Result<()> {
        profile.title.clone_from(&self.title);
        profile.record_training(self.losses.as_deref().unwrap_or_default(), &self.evaluations);
        write_files(self.flags, &profile, None)?;
        if !self.flags.json {
            return console::print(summary::text(&profile, &self.wall, &self.lines));
        }
        let mut object = main_figures(&profile);
        object["wall"] = json!(self.wall);
        self.extra.iter().for_each(|(key, value)| object[key] = value.clone());
        if self.losses.is_some() {
            object["losses"] = json!(profile.losses);
            object["evaluations"] = json!(self.evaluations);
        }
        console::print(format_args!("{object:#}"))
    }
}

pub(crate) fn warn_if_too_large(profile: &Profile) {
    if !profile.fits {
        console::note(format_args!("warning: {}", poplar_sim::Error::OutOfMemory(Box::new(profile.clone()))));
    }
}

/// Writes whichever of the profile, the page and the trace the flags ask for.
pub(crate) fn write_files(flags: &OutputFlags, profile: &Profile, against: Option<&Profile>) -> Result<()> {
    if let Some(path) = &flags.profile {
        files::write_text(path, &profile.to_json()?)?;
    }
    if let Some(path) = &flags.report {
        files::write_text(path, &popsim_report::html(profile, against))?;
    }
    flags.trace.iter().try_for_each(|path| files::write_text(path, &popsim_report::trace(profile)))
}

/// The keys of `--json` that come from the profile.
pub(crate) fn main_figures(profile: &Profile) -> serde_json::Value {
    let memory = &profile.memory;
    json!({
        "fits": profile.fits,
        "fit_is_close": profile.fit_is_close,
        "tiles_used": profile.tiles_used,
        "cycles": profile.cycles,
        "device_seconds": profile.device_seconds,
        "host_seconds": profile.host_seconds,
        "exchange_bytes": profile.exchange_bytes,
        "flops": profile.flops,
        "memory": {
            "tile_bytes": memory.tile_bytes,
            "max_tile_bytes": memory.max_tile_bytes,
            "max_tile_span": memory.max_tile_span,
            "total_bytes": memory.total_bytes,
            "remote_bytes": memory.remote_bytes,
            "fullest_tile": memory.fullest_tile,
        },
        "link_bytes": profile.link_bytes,
        "ipus": profile.ipus,
        "stages": profile.stages,
        "sparsity": profile.sparsity,
    })
}
