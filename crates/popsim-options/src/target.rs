//! The machine.

use std::path::{Path, PathBuf};

use popart_ir::Result;
use poplar_sim::Target;

use crate::invalid;

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Device")]
pub struct TargetOptions {
    /// A built-in target, or a file that `popsim targets NAME` wrote
    #[arg(long, value_name = "NAME|FILE.toml", default_value = "ipu2", value_parser = named)]
    target: Choice,
    /// IPUs in all; a model without annotations is sharded over them [default: as many as the target has, or as the model's annotations, --replicas and --tensor-parallel need]
    #[arg(long, value_name = "N")]
    pub(crate) ipus: Option<usize>,
    /// Tiles on each IPU [default: all that the target has]
    #[arg(long, value_name = "N")]
    tiles: Option<usize>,
    /// Tiles of each IPU that only pass data on, so that transfers overlap with compute [default: the target's]
    #[arg(long, value_name = "N")]
    io_tiles: Option<usize>,
}

#[derive(Clone, Debug)]
pub(crate) enum Choice {
    Named(String),
    /// Python has made it.
    Given(Box<Target>),
}

fn named(name: &str) -> Result<Choice, std::convert::Infallible> {
    Ok(Choice::Named(name.into()))
}

/// Python hands over a whole target, as JSON.
pub(crate) fn given_or_named(text: &str) -> serde_json::Result<Choice> {
    if text.starts_with('{') {
        serde_json::from_str(text).map(Choice::Given)
    } else {
        Ok(Choice::Named(text.into()))
    }
}

impl TargetOptions {
    /// Where the target would be, if it is a file.
    pub fn file(&self) -> Option<PathBuf> {
        if let Choice::Named(name) = &self.target { Some(name.into()) } else { None }
    }

    pub fn target(&self) -> Result<Target> {
        let mut target = match &self.target {
            Choice::Named(name) => load_target(name)?,
            Choice::Given(target) => target.validate().map(|()| Target::clone(target))?,
        };
        target.tiles_per_ipu = self.tiles.unwrap_or(target.tiles_per_ipu);
        target.ipus = self.ipus.unwrap_or(target.ipus);
        target.validate().map_err(|error| invalid("--ipus and --tiles", error))?;
        target.io_tiles = self.io_tiles.unwrap_or(target.io_tiles);
        target.validate().map_err(|error| invalid("--io-tiles", error))?;
        Ok(target)
    }
}

/// A built-in target, or the one in a file.
pub fn load_target(name: &str) -> Result<Target> {
    let path = Path::new(name);
    if Target::BUILT_IN.contains(&name) || (path.extension().is_none() && !path.exists()) {
        return Ok(Target::built_in(name)?);
    }
    let text = std::fs::read_to_string(path)
        .map_err(|error| invalid(format!("cannot read the target file {name}"), error))?;
    Target::from_toml(&text).map_err(|error| invalid(name, error))
}
