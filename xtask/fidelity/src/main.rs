//! Compares popsim's figures with published measurements. Run it as `cargo xtask fidelity`.
#![forbid(unsafe_code)]
#![allow(clippy::print_stdout)]

mod families;
mod plot;
mod rebuild;
mod rows;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use families::Family;
use rayon::prelude::*;
use rebuild::Pair;
use rows::Row;

const PAGE: &str = "docs/accuracy.md";
const MARKS: [&str; 2] = ["<!-- cargo xtask fidelity --write -->\n", "<!-- end -->\n"];

#[derive(Parser)]
#[command(bin_name = "cargo xtask fidelity")]
struct Args {
    /// The folder with measurements.csv and ipu-model-benchmarks.csv
    folder: PathBuf,
    /// Write the tables and the plot of docs/accuracy.md
    #[arg(long, conflicts_with = "only")]
    write: bool,
    /// Rebuild only rows whose id holds this, leaving out the held-out third, as when fitting a constant
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
}

struct Outcome<'a> {
    row: &'a Row,
    pair: Pair,
    is_held_out: bool,
}

/// The median and the 90th percentile of the errors' sizes, and the median error, in per cent.
fn errors<'a>(outcomes: impl Iterator<Item = &'a Outcome<'a>>) -> [f64; 3] {
    let signed: Vec<_> = outcomes.map(|outcome| 100.0 * outcome.pair.error()).collect();
    let quantile = |mut values: Vec<f64>, share: f64| {
        values.sort_by(f64::total_cmp);
        let at = share * values.len().saturating_sub(1) as f64;
        values
            .get(at.ceil() as usize)
            .map_or(f64::NAN, |above| above + (values[at as usize] - above) * (at.ceil() - at))
    };
    let sizes: Vec<_> = signed.iter().map(|error| error.abs()).collect();
    [quantile(sizes.clone(), 0.5), quantile(sizes, 0.9), quantile(signed, 0.5)]
}

/// The tables, and the families that are worse than their bounds.
fn tables(outcomes: &[Outcome<'_>]) -> Result<(String, Vec<&'static str>)> {
    let (mut by_family, mut text, mut failed) =
        (BTreeMap::<Family, Vec<_>>::new(), String::new(), Vec::new());
    outcomes.iter().for_each(|outcome| by_family.entry(outcome.pair.family).or_default().push(outcome));
    for (title, is_hardware) in [("Against hardware", true), ("Against IPUModel", false)] {
        writeln!(
            text,
            "| {title} | Rows | Median | 90th percentile | Bias | Held-out median | Bound |\n|---|---|---|---|---|---|---|"
        )?;
        for (family, all) in by_family.iter().filter(|(family, _)| family.is_hardware() == is_hardware) {
            let ([median, high, bias], (name, bound)) =
                (errors(all.iter().copied()), family.name_and_bound());
            let [held_out, ..] = errors(all.iter().copied().filter(|outcome| outcome.is_held_out));
            failed.extend(bound.filter(|&bound| median.is_nan() || median > bound).map(|_| name));
            let bound = bound.map_or("none".into(), |bound| format!("{bound}%"));
            writeln!(
                text,
                "| {name} | {} | {median:.1}% | {high:.1}% | {bias:+.1}% | {held_out:.1}% | {bound} |",
                all.len()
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
    failed.extend((right < ratios().count()).then_some("break-even"));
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
    let (mut text, failed) = tables(&outcomes)?;
    text += "| With no bound | popsim | Published |\n|---|---|---|\n";
    for (rows, _) in &workloads {
        text.extend(rebuild::models::describe(&rows[0])?.map(|line| line + "\n"));
    }
    text += "\n| Rows | Not rebuilt, because |\n|---|---|\n";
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
