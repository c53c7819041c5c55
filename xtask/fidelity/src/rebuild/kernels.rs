//! Kernels on single tiles, and reductions.

use anyhow::{Result, ensure};
use poplar_sim::{DType, Graph, Tensor};
use poplin::{MatMulOptions, MatMulParams, MatMulPlan};
use popops::{ReduceOp, arg};

use super::{Pair, modelled_pairs, profile};
use crate::families::Family;
use crate::rows::Row;

/// `each` floats on each of the first `tiles`.
fn spread(graph: &Graph, tiles: usize, each: usize) -> Result<Tensor> {
    let tensor = graph.add_variable(DType::F32, &[tiles, each], "input")?;
    (0..tiles).try_for_each(|tile| graph.set_tile_mapping(&tensor.slice(0, tile..tile + 1)?, tile))?;
    Ok(tensor.flatten())
}

pub(super) fn amp(row: &Row) -> Result<Pair> {
    let profile = profile(row.target()?.with_tiles_per_ipu(1), |graph, cx| {
        let params =
            MatMulParams::new(row.dtype(&["data_type"]), row.count("m")?, row.count("k")?, row.count("n")?);
        let plan =
            MatMulPlan::new(graph, params, MatMulOptions::default().partials(row.dtype(&["partials_type"])))?;
        plan.build(cx, &plan.create_lhs(graph, "lhs")?, &plan.create_rhs(graph, "rhs")?)?;
        Ok(())
    })?;
    Ok(Pair::new(Family::Amp, profile.cycles.total, row.cycles(0.0)?))
}

pub(super) fn addition(row: &Row) -> Result<Pair> {
    let (tiles, each) = (row.count("tiles")?, row.count("elements")?);
    let profile = profile(row.target()?.with_tiles_per_ipu(tiles), |graph, cx| {
        popops::map(cx, &(arg(0) + arg(1)), &[&spread(graph, tiles, each)?, &spread(graph, tiles, each)?])?;
        Ok(())
    })?;
    Ok(Pair::new(Family::Elementwise, profile.cycles.total, row.cycles(0.0)?))
}

pub(super) fn reduction(row: &Row) -> Result<Pair> {
    let tiles = row.count("tiles")?;
    let each = row.count("elements_per_tile")?;
    let profile = profile(row.target()?, |graph, cx| {
        let mut cx = cx.on_tiles(0..tiles)?;
        popops::reduce(&mut cx, &spread(graph, tiles, each)?, &[0], ReduceOp::Sum)?;
        Ok(())
    })?;
    let elements = if row.metric.ends_with("per_tile") { each } else { each * tiles };
    Ok(Pair::new(Family::Reduction, profile.cycles.total, row.cycles(4.0 * elements as f64)?))
}

pub(super) fn modelled_reduction(rows: &[Row]) -> Result<Vec<Pair>> {
    let row = &rows[0];
    ensure!(row.text("operation") != "SQUARE_ADD", "a sum of squares is not one reduction here");
    let op = if row.text("operation") == "MAX" { ReduceOp::Max } else { ReduceOp::Sum };
    let profile = profile(row.target()?.with_tiles_per_ipu(row.count("tiles")?), |graph, cx| {
        popops::reduce(
            cx,
            &graph.add_linear_variable(row.dtype(&["type"]), &row.sizes("shape"), "input")?,
            &row.sizes("dims"),
            op,
        )?;
        Ok(())
    })?;
    Ok(modelled_pairs(rows, &profile, Family::ModelReduction))
}
