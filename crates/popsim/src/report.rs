//! What a command says about a compiled model, whether or not it fits.

use std::io::Write;
use std::time::Instant;

use anyhow::{Context, Result};
use popart_ir::{Ir, Session};
use poplar_sim::Profile;
use serde::Serialize;
use serde_json::json;

use crate::flags::OutputFlags;
use crate::{console, files, summary};

/// Seconds on the host.
#[derive(Default, Serialize)]
pub(crate) struct Wall {
    pub load_s: f64,
    pub compile_s: f64,
    pub run_s: Vec<f64>,
}

/// Does `work`, and adds the time that it took to `seconds`.
pub(crate) fn timed<T>(seconds: &mut f64, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    *seconds += start.elapsed().as_secs_f64();
    result
}

pub(crate) struct Report<'a> {
    flags: &'a OutputFlags,
    pub wall: Wall,
    /// More keys for the JSON summary.
    pub extra: serde_json::Map<String, serde_json::Value>,
    /// More lines for the summary that people read.
    pub lines: Vec<String>,
}

impl<'a> Report<'a> {
    pub(crate) fn new(flags: &'a OutputFlags) -> Result<Self> {
        files::check_writable(&flags.profile)?;
        Ok(Self { flags, wall: Wall::default(), extra: serde_json::Map::new(), lines: Vec::new() })
    }

    pub(crate) fn is_json(&self) -> bool {
        self.flags.json
    }

    /// Times a compilation. If the model does not fit, its profile is still written before the error is returned.
    pub(crate) fn compile<T>(&mut self, compile: impl FnOnce() -> popart_ir::Result<T>) -> Result<T> {
        let result = timed(&mut self.wall.compile_s, compile);
        if let Err(popart_ir::Error::Device(poplar_sim::Error::OutOfMemory(profile))) = &result {
            self.show(profile, None)?;
        }
        Ok(result?)
    }

    pub(crate) fn finish(&mut self, session: &Session) -> Result<()> {
        let profile = &session.profile().context("nothing was compiled")?;
        if let Some(bytes) = session.bytes_moved() {
            self.extra.insert("bytes_moved".into(), (bytes / self.wall.run_s.len().max(1) as u64).into());
        }
        self.finish_with(profile, session.ir())
    }

    pub(crate) fn finish_with(&self, profile: &Profile, ir: Option<&Ir>) -> Result<()> {
        if !profile.fits {
            console::note(format_args!(
                "warning: {}",
                poplar_sim::Error::OutOfMemory(Box::new(profile.clone()))
            ));
        }
        self.show(profile, ir)
    }

    fn show(&self, profile: &Profile, ir: Option<&Ir>) -> Result<()> {
        if let Some(path) = &self.flags.profile {
            let json = profile.to_json()?;
            popart_ir::write_whole(path, |file| file.write_all(json.as_bytes()))?;
        }
        if !self.flags.json {
            return console::print(summary::text(profile, ir, &self.wall, &self.lines));
        }
        let memory = &profile.memory;
        let mut object = json!({
            "fits": profile.fits,
            "tiles_used": profile.tiles_used,
            "cycles": profile.cycles,
            "device_seconds": profile.device_seconds,
            "exchange_bytes": profile.exchange_bytes,
            "flops": profile.flops,
            "memory": {
                "tile_bytes": memory.tile_bytes,
                "max_tile_bytes": memory.max_tile_bytes,
                "total_bytes": memory.total_bytes,
                "fullest_tile": memory.fullest_tile,
            },
            "link_bytes": profile.link_bytes,
            "ipus": profile.ipus,
            "stages": profile.stages,
            "wall": self.wall,
        });
        self.extra.iter().for_each(|(key, value)| object[key] = value.clone());
        console::print(format_args!("{object:#}"))
    }
}
