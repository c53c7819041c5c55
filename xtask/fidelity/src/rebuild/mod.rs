//! Rebuilds each published workload through the public API, and compiles it.

mod dense;
mod kernels;
mod sparse;
mod transfers;

use anyhow::{Result, bail};
pub(crate) use dense::largest_square;
use poplar_sim::{CompileOptions, Cx, Graph, Profile, Program, Target};

use crate::families::Family;
use crate::rows::Row;

/// What popsim predicts and what was published, both as a cost: cycles, bytes, or time relative to a dense product.
#[derive(Clone, Copy)]
pub(crate) struct Pair {
    pub family: Family,
    pub predicted: f64,
    pub published: f64,
}

impl Pair {
    fn new(family: Family, predicted: u64, published: f64) -> Self {
        Self { family, predicted: predicted as f64, published }
    }

    pub(crate) fn error(&self) -> f64 {
        self.predicted / self.published - 1.0
    }
}

fn profile(target: Target, build: impl FnOnce(&Graph, &mut Cx<'_>) -> Result<()>) -> Result<Profile> {
    let graph = Graph::new(target)?;
    let mut program = Program::new();
    build(&graph, &mut Cx::new(&graph, &mut program))?;
    Ok(graph.compile_with(&[program], CompileOptions::default().allow_out_of_memory(true))?.profile().clone())
}

/// `rows` are metrics of one workload. An error is the reason why it cannot be rebuilt.
pub(crate) fn rebuild(rows: &[Row]) -> Result<Vec<Pair>> {
    let row = &rows[0];
    if row.text("stack") == "not_poplar" {
        bail!("it was not made with Poplar, and shows only the hardware's limits");
    }
    if row.text("program") == "tutorial_6" {
        bail!("it is a mean over the tiles of a program with its own vertices");
    }
    let pair = match (&*row.kind, &*row.workload) {
        ("ipu_model", "matmul" | "fully_connected" | "conv") => return dense::modelled(rows),
        ("ipu_model", "reduce") => return kernels::modelled_reduction(rows),
        ("ipu_model", _) => bail!("the tool's layer has settings that the row does not state"),
        ("vendor_stated", _) => bail!("it is a vendor's figure that the targets are made from"),
        (_, "tile_matmul") => kernels::amp(row),
        (_, "elementwise") => kernels::addition(row),
        (_, "reduce") => kernels::reduction(row),
        (_, "exchange" | "inter_ipu_exchange") => transfers::between_tiles(row),
        (_, "host_exchange") => transfers::from_host(row),
        (_, "matmul") => dense::matmul(row),
        (_, "conv") => dense::convolution(row),
        (_, "sparse_matmul_static" | "sparse_matmul_dynamic") => sparse::matmul(row),
        (_, "model" | "memory") => bail!("it is reported on its own"),
        _ => bail!("it times instructions, a random generator or a counter, which have no workload here"),
    };
    Ok(vec![pair?])
}

/// The metrics that IPUModel's rows have, from one profile.
fn modelled_pairs(rows: &[Row], profile: &Profile, cycles: Family) -> Vec<Pair> {
    let pair = |row: &Row| match &*row.metric {
        "cycles" => Pair::new(cycles, profile.cycles.total, row.value),
        "total_memory" => {
            // IPUModel's total has no gaps, and its fullest tile has them all.
            Pair::new(Family::ModelMemory, profile.memory.tile_used.iter().sum(), row.value)
        }
        _ => Pair::new(Family::ModelFullestTile, profile.memory.max_tile_span, row.value),
    };
    rows.iter().map(pair).collect()
}
