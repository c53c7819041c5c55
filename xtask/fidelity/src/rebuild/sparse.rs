//! Sparse products, with patterns that are chosen uniformly at random.

use anyhow::{Result, ensure};
use poplar_sim::{DType, Profile, Program};
use poplin::MatMulOptions;
use popsparse::{DynamicParams, DynamicPlan, Pattern, Product, StaticParams, StaticPlan};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::{Pair, dense, profile};
use crate::families::Family;
use crate::rows::Row;

/// The batch sizes among which each method takes its best.
const SWEEP: [usize; 4] = [512, 1024, 2048, 4096];

fn product(row: &Row, batch: usize) -> Result<Profile> {
    let shape = [row.count("m")?, row.count("k")?];
    let block = row.count("block_size")?;
    let dtype = row.dtype(&["data_type"]);
    let across = shape[1] / block;
    let all = shape[0] / block * (shape[1] / block);
    let blocks = (all as f64 * row.get("density").unwrap_or(1.0)) as usize;
    profile(row.target()?, |graph, cx| {
        let (input, output) = if row.workload.ends_with("dynamic") {
            let params = DynamicParams::new(dtype, shape[0], shape[1], batch, 1.0).max_blocks(blocks);
            let partials = row.dtype(&["partials_option"]);
            let plan = DynamicPlan::new(graph, params.block([block; 2]).partials(partials))?;
            let input = plan.create_input(graph, "input")?;
            let output = plan.forward(cx, &plan.create_weights(graph, "weights")?, &input)?;
            (input, output)
        } else {
            let chosen = rand::seq::index::sample(&mut ChaCha8Rng::seed_from_u64(0), all, blocks);
            let pattern =
                Pattern::new(shape, [block; 2], chosen.into_iter().map(|at| [at / across, at % across]))?;
            let params = StaticParams::new(dtype, &pattern, Product::SparseDense, batch);
            // PopSparse's static products have no option for their partials, and sum in their operands' type.
            let plan = StaticPlan::new(graph, params.partials(dtype))?;
            let input = plan.create_dense(graph, "input")?;
            let output = plan.build(cx, &plan.create_sparse(graph, "weights")?, &input)?;
            (input, output)
        };
        if row.text("timing").ends_with("output_fed_back") {
            cx.push(Program::copy(&output, &input));
        }
        Ok(())
    })
}

/// The fewest cycles for each column, among the batches that fit.
fn best_of_sweep(profile: impl Fn(usize) -> Result<Profile>) -> Result<f64> {
    SWEEP.into_iter().try_fold(f64::INFINITY, |best, batch| {
        profile(batch).map(|profile| {
            if profile.fits { best.min(profile.cycles.total as f64 / batch as f64) } else { best }
        })
    })
}

pub(super) fn matmul(row: &Row) -> Result<Pair> {
    let (m, k) = (row.count("m")?, row.count("k")?);
    if row.metric == "speedup_over_dense" {
        let options = MatMulOptions::default().partials(DType::F16);
        let dense = best_of_sweep(|batch| {
            dense::product(row.target()?, row.dtype(&["data_type"]), [m, k, batch], options)
        })?;
        let predicted = best_of_sweep(|batch| product(row, batch))? / dense;
        return Ok(Pair { family: Family::Sparse, predicted, published: 1.0 / row.value });
    }
    ensure!(row.count("block_size")? < 16, "it mostly times something outside the sparse kernel");
    let batch = row.count("n")?;
    let density = row.get("density").unwrap_or(1.0);
    Ok(Pair::new(
        Family::Sparse,
        product(row, batch)?.cycles.total,
        row.cycles(2.0 * (m * k * batch) as f64 * density)?,
    ))
}
