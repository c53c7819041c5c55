//! `popsim targets`

use anyhow::Result;
use poplar_sim::Target;

use popsim_report::text::{grouped, size, table};

use crate::console;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A built-in target or a target file, to print in full
    name: Option<String>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    if let Some(name) = &args.name {
        return console::print(popsim_options::load_target(name)?.to_toml()?.trim_end());
    }
    let row = |name: &&str| {
        let target = Target::built_in(name)?;
        let tiles = target.tiles() as u64;
        Ok([
            target.name,
            grouped(tiles),
            size(target.tile_bytes),
            size(tiles * target.tile_bytes),
            format!("{} MHz", target.clock_mhz),
        ])
    };
    let rows = Target::BUILT_IN.iter().map(row).collect::<Result<Vec<_>>>()?;
    console::print(table(["target", "tiles", "per tile", "in all", "clock"], 1, rows))
}
