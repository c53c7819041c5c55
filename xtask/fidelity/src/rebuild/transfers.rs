//! Transfers between tiles, between IPUs, and from the host. Where a row does not say which tiles took part, they are
//! the first ones.

use anyhow::{Context, Result, bail, ensure};
use poplar_sim::{DType, Graph, Program, Tensor};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::{Pair, profile};
use crate::families::Family;
use crate::rows::Row;

/// What stands for a message whose size is given only as large.
const LARGE_BYTES: usize = 100 << 10;

/// One message on each of `tiles`.
fn messages(graph: &Graph, tiles: &[usize], bytes: usize) -> Result<Tensor> {
    let on_tile = |&tile: &usize| {
        let message = graph.add_variable(DType::U32, &[1, bytes / 4], "message")?;
        graph.set_tile_mapping(&message, tile).map(|()| message)
    };
    Ok(Tensor::concat(&tiles.iter().map(on_tile).collect::<Result<Vec<_>, _>>()?, 0)?)
}

pub(super) fn between_tiles(row: &Row) -> Result<Pair> {
    ensure!(row.text("sync") != "excluded", "it leaves out the sync, which a program cannot");
    let other_ipu = match row.text("topology") {
        "same_card" => 1,
        "next_card_direct" => 2,
        "next_card_two_hops" => 3,
        _ => 0,
    };
    let target = row.target()?.with_ipus(row.count("ipus")?.max(other_ipu + 1));
    let per_ipu = target.tiles_per_ipu;
    let remote = other_ipu * target.tiles_per_ipu;
    let bytes = row.get("bytes").unwrap_or(if row.text("bytes") == "minimal" { 4 } else { LARGE_BYTES });
    let count = ["transfers", "destinations", "sources", "tiles", "remote_tiles"]
        .iter()
        .find_map(|key| row.get(key))
        .unwrap_or(1);
    let first = |count: usize| (remote..remote + count).collect::<Vec<_>>();
    // The one tile at the centre of a pattern lies next to the others, or among them if they are all.
    let centre = if remote == 0 { count % per_ipu } else { 0 };
    let (sources, destinations, is_multicast) = match row.text("pattern") {
        "random_pairs" | "one_pair" | "one_random_pair" => {
            let mut order: Vec<_> = (0..per_ipu).collect();
            order.shuffle(&mut ChaCha8Rng::seed_from_u64(count as u64));
            let pairs = (0..count)
                .map(|pair| (order[pair % per_ipu], remote + order[(pair + 1) % per_ipu], pair >= per_ipu));
            let (from, to) =
                pairs.map(|(from, to, is_back)| if is_back { (to, from) } else { (from, to) }).unzip();
            (from, to, false)
        }
        "broadcast" => (vec![centre], first(count), true),
        "broadcast_to_every_tile" => (vec![0], first(target.tiles()), true),
        "gather" => (first(count), vec![centre; count], false),
        "scatter" => (vec![centre; count], first(count), false),
        "all_to_all" => (first(count), first(count), false),
        other => bail!("the pattern `{other}` is not known"),
    };
    let profile = profile(target, |graph, cx| {
        let (from, to) = if row.text("pattern") == "all_to_all" {
            let rows = || {
                messages(graph, &sources, bytes * count)?
                    .reshape(&[count, count, bytes / 4])
                    .context("all to all")
            };
            (rows()?.dim_shuffle(&[1, 0, 2])?, rows()?)
        } else {
            (messages(graph, &sources, bytes)?, messages(graph, &destinations, bytes)?)
        };
        cx.push(Program::copy(&if is_multicast { from.broadcast_to(to.shape())? } else { from }, &to));
        Ok(())
    })?;
    let family = if row.workload == "exchange" { Family::Exchange } else { Family::Link };
    Ok(Pair::new(family, profile.cycles.total, row.cycles((bytes * destinations.len()) as f64)?))
}

pub(super) fn from_host(row: &Row) -> Result<Pair> {
    let tiles = row.count("tiles")?;
    let bytes = row.count("bytes_per_tile")?;
    let profile = profile(row.target()?, |graph, cx| {
        let to = messages(graph, &(0..tiles).collect::<Vec<_>>(), bytes)?;
        cx.push(Program::copy_from_host(graph.add_input_stream("input", to.dtype(), to.shape())?, &to));
        Ok(())
    })?;
    Ok(Pair::new(Family::Host, profile.cycles.host, row.cycles((tiles * bytes) as f64)?))
}
