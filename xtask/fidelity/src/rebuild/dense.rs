//! Matrix products and convolutions on a whole chip, with operands in the layouts that their plans ask for.

use anyhow::Result;
use poplar_sim::{Cx, DType, Graph, Profile, Target, Tensor};
use poplin::{ConvParams, ConvPass, ConvPlan, MatMulOptions, MatMulParams, MatMulPlan, Window};
use popops::{arg, map_in_place};

use super::{Pair, modelled_pairs, profile};
use crate::families::Family;
use crate::rows::Row;

/// The sweep of square products goes up in steps of this.
const SQUARE_STEP: usize = 128;

fn options(row: &Row) -> MatMulOptions {
    let options = MatMulOptions::default().partials(row.dtype(&["partials_type", "partials_option"]));
    row.get("available_memory_proportion").into_iter().fold(options, MatMulOptions::memory_proportion)
}

/// The two operands and the result.
fn multiply(
    graph: &Graph,
    cx: &mut Cx<'_>,
    params: MatMulParams,
    options: MatMulOptions,
) -> Result<[Tensor; 3]> {
    let plan = MatMulPlan::new(graph, params, options)?;
    let lhs = plan.create_lhs(graph, "lhs")?;
    let rhs = plan.create_rhs(graph, "rhs")?;
    let product = plan.build(cx, &lhs, &rhs)?;
    Ok([lhs, rhs, product])
}

pub(super) fn product(
    target: Target,
    dtype: DType,
    [m, k, n]: [usize; 3],
    options: MatMulOptions,
) -> Result<Profile> {
    profile(target, |graph, cx| multiply(graph, cx, MatMulParams::new(dtype, m, k, n), options).map(drop))
}

pub(super) fn matmul(row: &Row) -> Result<Pair> {
    let pair = |sizes: [usize; 3]| -> Result<_> {
        let profile = product(row.target()?, row.dtype(&["data_type"]), sizes, options(row))?;
        let flops = 2.0 * sizes.iter().product::<usize>() as f64;
        Ok((Pair::new(Family::MatMul, profile.cycles.total, row.cycles(flops)?), profile.fits))
    };
    if row.text("shape") != "square_best_of_sweep" {
        return Ok(pair([row.count("m")?, row.count("k")?, row.count("n")?])?.0);
    }
    // No larger square fitted on the hardware, so none was in the sweep.
    let mut best = pair([SQUARE_STEP; 3])?.0;
    for side in (1024..=if row.text("data_type") == "half" { 2688 } else { 2944 }).step_by(SQUARE_STEP) {
        let (next, fits) = pair([side; 3])?;
        best = if fits && next.error() < best.error() { next } else { best };
    }
    Ok(best)
}

/// The last square product that fits, in a sweep that ends at the first that does not. As in a benchmark, the operands
/// and the result stay on the chip.
pub(crate) fn largest_square(row: &Row) -> Result<usize> {
    let target = row.target()?;
    let dtype = row.dtype(&["data_type"]);
    let fits = |side: usize| {
        let profile = profile(target.clone(), |graph, cx| {
            let params = MatMulParams::new(dtype, side, side, side);
            let [.., product] = multiply(graph, cx, params, MatMulOptions::default())?;
            Ok(graph.create_host_read("product", &product)?)
        });
        profile.map(|profile| profile.fits)
    };
    let mut side = 0;
    while fits(side + SQUARE_STEP)? {
        side += SQUARE_STEP;
    }
    Ok(side)
}

fn conv_params(row: &Row) -> Result<ConvParams> {
    let along = |key: &str, axis: usize| row.sizes(key).get(axis).or(row.sizes(key).first()).copied();
    let groups = row.count("conv_groups")?;
    let field = row.sizes("field");
    let window = |axis: usize| {
        let size = along("kernel_size", axis).unwrap_or(1);
        let both =
            along("padding", axis).unwrap_or(if row.text("padding") == "unstated" { size / 2 } else { 0 });
        let low = along("padding_lower", axis).unwrap_or(both);
        Window::new(size).stride(along("stride", axis).unwrap_or(1)).padding(low as i64, both as i64)
    };
    let input = [&[row.count("batch_size")?, row.count("input_channels")? * groups], &field[..]].concat();
    let windows: Vec<_> = (0..field.len()).map(window).collect();
    Ok(ConvParams::new(row.dtype(&["data_type"]), &input, row.count("output_channels")? * groups, &windows)
        .groups(groups))
}

fn convolve(graph: &Graph, cx: &mut Cx<'_>, row: &Row) -> Result<[Tensor; 3]> {
    let plan = ConvPlan::new(graph, conv_params(row)?, ConvPass::Forward, options(row))?;
    let input = plan.create_first(graph, "input")?;
    let weights = plan.create_second(graph, "weights")?;
    let output = plan.build(cx, &input, &weights)?;
    Ok([input, weights, output])
}

pub(super) fn convolution(row: &Row) -> Result<Pair> {
    let profile = profile(row.target()?, |graph, cx| convolve(graph, cx, row).map(drop))?;
    Ok(Pair::new(Family::Convolution, profile.cycles.total, row.cycles(profile.flops as f64)?))
}

fn scaled_add(cx: &mut Cx<'_>, to: &Tensor, term: &Tensor) -> Result<()> {
    Ok(map_in_place(cx, &(arg(0) + arg(1) * 0.5), &[to, term])?)
}

fn train_convolution(graph: &Graph, cx: &mut Cx<'_>, row: &Row) -> Result<()> {
    let [input, weights, _] = convolve(graph, cx, row)?;
    let plan = |pass, creates_first| {
        Ok::<_, anyhow::Error>(ConvPlan::new(
            graph,
            conv_params(row)?.created_operands(creates_first, false),
            pass,
            options(row),
        )?)
    };
    let backward = plan(ConvPass::InputGradient, true)?;
    let deltas = backward.create_first(graph, "deltas")?;
    backward.build(cx, &deltas, &weights)?;
    let gradient = plan(ConvPass::WeightGradient, false)?.build(cx, &input, &deltas)?;
    scaled_add(cx, &weights, &gradient)
}

fn train_fully_connected(graph: &Graph, cx: &mut Cx<'_>, row: &Row) -> Result<()> {
    let batch = row.count("batch_size")?;
    let inputs = row.count("input_size")?;
    let outputs = row.count("output_size")?;
    let groups = row.count("num_groups")?;
    let params = |m, k, n| MatMulParams::new(row.dtype(&["data_type"]), m, k, n).groups(groups);
    let [input, weights, _] = multiply(graph, cx, params(batch, inputs, outputs), options(row))?;
    let backward =
        MatMulPlan::new(graph, params(batch, outputs, inputs).created_operands(true, false), options(row))?;
    let deltas = backward.create_lhs(graph, "deltas")?;
    backward.build(cx, &deltas, &weights.dim_shuffle(&[0, 2, 1])?)?;
    let update =
        MatMulPlan::new(graph, params(inputs, batch, outputs).created_operands(false, false), options(row))?;
    let gradient = update.build(cx, &input.dim_shuffle(&[0, 2, 1])?, &deltas)?;
    scaled_add(cx, &weights, &gradient)
}

pub(super) fn modelled(rows: &[Row]) -> Result<Vec<Pair>> {
    let row = &rows[0];
    let profile = profile(row.target()?, |graph, cx| match &*row.workload {
        "conv" => train_convolution(graph, cx, row),
        "fully_connected" => train_fully_connected(graph, cx, row),
        _ => {
            let params = MatMulParams::new(
                row.dtype(&["data_type"]),
                row.count("m")?,
                row.count("k")?,
                row.count("n")?,
            );
            let [.., product] = multiply(graph, cx, params, options(row))?;
            scaled_add(cx, &graph.add_variable_like(&product, product.dtype(), "sum")?, &product)
        }
    })?;
    let family = if row.workload == "conv" { Family::ModelConvolution } else { Family::ModelMatMul };
    Ok(modelled_pairs(rows, &profile, family))
}
