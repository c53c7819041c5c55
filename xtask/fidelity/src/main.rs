//! Compares popsim's figures with published measurements. Run it as `cargo xtask fidelity`.
#![forbid(unsafe_code)]
#![allow(clippy::print_stdout)]

mod errors;
mod families;
mod plot;
mod rebuild;
mod rows;
mod whole;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use errors::Errors;
use families::Family;
use rayon::prelude::*;
use rebuild::Pair;
use rows::Row;
use whole::Shapes;

const PAGE: &str = "docs/accuracy.md";
const MARKS: [&str; 2] = ["<!-- cargo xtask fidelity --write -->\n", "<!-- end -->\n"];

#[derive(Parser)]
#[command(bin_name = "cargo xtask fidelity")]
struct Args {
    /// The folder with the published figures. The models' shapes are written by ../models/shapes.py beside it
    folder: PathBuf,
    /// An interpreter that has the onnx package
    #[arg(long, default_value = "python3")]
    python: PathBuf,
    /// Leave out the whole models that are trained, which take longest
    #[arg(long, conflicts_with = "write")]
    quick: bool,
    /// Write the tables and the plot of docs/accuracy.md
    #[arg(long, conflicts_with = "only")]
    write: bool,
    /// Rebuild only kernels whose id holds this, leaving out the held-out third, as when fitting a constant
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
}

struct Outcome<'a> {
    row: &'a Row,
    pair: Pair,
    is_held_out: bool,
}

/// In per cent.
fn errors<'a>(outcomes: impl Iterator<Item = &'a Outcome<'a>>) -> Errors {
    Errors::of(&outcomes.map(|outcome| 100.0 * outcome.pair.error()).collect::<Vec<_>>())
}

/// The tables, and the families that are worse than their bounds.
fn tables(outcomes: &[Outcome<'_>]) -> Result<(String, Vec<String>)> {
    let (mut by_family, mut text, mut failed) =
        (BTreeMap::<Family, Vec<_>>::new(), String::new(), Vec::new());
    outcomes.iter().for_each(|outcome| by_family.entry(outcome.pair.family).or_default().push(outcome));
    for (title, is_hardware) in [("Against hardware", true), ("Against IPUModel", false)] {
        writeln!(
            text,
            "| {title} | Rows | Median | 90th percentile | Bias | Held-out median | Bound | Fitted to |\n|---|---|---|---|---|---|---|---|"
        )?;
        for (family, all) in by_family.iter().filter(|(family, _)| family.is_hardware() == is_hardware) {
            let Errors { median, ninetieth, bias, .. } = errors(all.iter().copied());
            let (name, bound) = family.name_and_bound();
            let held_out = errors(all.iter().copied().filter(|outcome| outcome.is_held_out)).median;
            failed.extend(bound.filter(|&bound| median.is_nan() || median > bound).map(|_| name.into()));
            let bound = bound.map_or("none".into(), |bound| format!("{bound}%"));
            writeln!(
                text,
                "| {name} | {} | {median:.1}% | {ninetieth:.1}% | {bias:+.1}% | {held_out:.1}% | {bound} | {} |",
                all.len(),
                family.fitted_to()
            )?;
        }
        text.push('\n');
    }
    let ratios = || {
        outcomes
            .iter()
            .filter(|outcome| outcome.row.metric == "speedup_over_dense")
            .map(|outcome| outcome.pair)
    };
    let right = ratios().filter(|pair| (pair.predicted < 1.0) == (pair.published < 1.0)).count();
    writeln!(
        text,
        "Sparse products are on the right side of break-even with dense ones in {right} of {} cases.\n",
        ratios().count()
    )?;
    failed.extend((right < ratios().count()).then(|| "break-even".into()));
    Ok((text, failed))
}

fn main() -> Result<()> {
    let args = Args::parse();
    let files =
        ["measurements.csv", "ipu-model-benchmarks.csv"].map(|name| rows::read(&args.folder.join(name)));
    let rows: Vec<_> = files.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
    let is_same = |a: &Row, b: &Row| {
        a.kind == "ipu_model" && (&a.chip, &a.workload, &a.params) == (&b.chip, &b.workload, &b.params)
    };
    let mut counts = BTreeMap::<_, usize>::new();
    let workloads = rows.chunk_by(is_same).map(|rows| {
        let count = counts.entry((&rows[0].kind, &rows[0].workload)).or_default();
        *count += 1;
        (rows, count.is_multiple_of(3))
    });
    let is_wanted = |&(rows, is_held_out): &(&[Row], bool)| {
        args.only.as_ref().is_none_or(|only| rows[0].id.contains(only) && !is_held_out)
    };
    let workloads: Vec<_> = workloads.filter(is_wanted).collect();
    let rebuilt: Vec<_> =
        workloads.par_iter().with_max_len(1).map(|(rows, _)| rebuild::rebuild(rows)).collect();

    let (mut outcomes, mut reasons) = (Vec::new(), BTreeMap::<_, usize>::new());
    for (&(rows, is_held_out), result) in workloads.iter().zip(rebuilt) {
        match result {
            Ok(pairs) => {
                outcomes.extend(rows.iter().zip(pairs).map(|(row, pair)| Outcome { row, pair, is_held_out }))
            }
            // Only the reasons that are given here excuse a row.
            Err(error) if error.is::<poplar_sim::Error>() => return Err(error.context(rows[0].id.clone())),
            Err(reason) => *reasons.entry(reason.to_string()).or_default() += rows.len(),
        }
    }
    for Outcome { row, pair, .. } in &outcomes {
        println!(
            "{:64} {:14.2} {:14.2} {:+7.1}%",
            row.id,
            pair.predicted,
            pair.published,
            100.0 * pair.error()
        );
    }
    let shapes = Shapes { python: args.python, script: args.folder.join("../models/shapes.py") };
    let whole = args.only.is_none().then(|| whole::tables(&args.folder, &shapes, args.quick)).transpose()?;
    let (mut text, mut failed) = whole.unwrap_or_default();
    text += "| Largest square product that fits | popsim | Published | Error |\n|---|---|---|---|\n";
    for (rows, _) in workloads.iter().filter(|(rows, _)| rows[0].metric == "largest_size_that_fits") {
        let row = &rows[0];
        let side = rebuild::largest_square(&rows[0])?;
        let error = 100.0 * (side as f64 / row.value - 1.0);
        writeln!(
            text,
            "| {} on `{}` | {side} | {} | {error:+.1}% |",
            row.dtype(&["data_type"]),
            row.chip,
            row.value
        )?;
    }
    let (of_kernels, failed_kernels) = tables(&outcomes)?;
    text += &format!("\n{of_kernels}");
    failed.extend(failed_kernels);
    text += "| Rows | Not rebuilt, because |\n|---|---|\n";
    reasons.iter().try_for_each(|(reason, count)| writeln!(text, "| {count} | {reason} |"))?;
    println!("\n{text}");
    if args.write {
        let page = std::fs::read_to_string(PAGE).context(PAGE)?;
        let (start, end) =
            page.find(MARKS[0]).zip(page.find(MARKS[1])).context("the page has lost its marks")?;
        std::fs::write(PAGE, [&page[..start], MARKS[0], &text, &page[end..]].concat())?;
        let pairs: Vec<_> = outcomes.iter().map(|outcome| outcome.pair).collect();
        std::fs::write("docs/accuracy.svg", plot::plot(&pairs)?)?;
    }
    ensure!(failed.is_empty() || args.only.is_some(), "worse than their bounds: {}", failed.join("; "));
    Ok(())
}
