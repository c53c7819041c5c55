//! Whole models: their published speeds, and whether they fitted.

mod run;

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result};
use poplar_sim::Profile;
use rayon::prelude::*;
use run::Run;
pub(crate) use run::Shapes;

use crate::errors::Errors;

/// The median error, the bias and the worst error that the scored rows may have, in per cent.
const MAX_MEDIAN: f64 = 14.5;
const MAX_BIAS: f64 = 8.0;
const MAX_WORST: f64 = 30.0;
/// The published verdicts that popsim is known to miss. `docs/accuracy.md` says why. Any other miss fails the check.
const MISSED_VERDICTS: [&str; 1] = ["resnext50-b20-amp0.8"];
/// Likewise for the published times that it misses by more than the worst error allowed. They count in every figure.
const MISSED_TIMES: [&str; 1] = ["siglip-fp8"];

/// The tables, and what is worse than its bound. `quick` leaves out the rows that take long, and the bounds on all.
pub(crate) fn tables(folder: &Path, shapes: &Shapes, quick: bool) -> Result<(String, Vec<String>)> {
    let rebuild = |file: &str| -> Result<Vec<(Run, Profile)>> {
        let runs = run::read(&folder.join(file))?.into_par_iter().with_max_len(1);
        let with_profile = |run: Run| {
            let profile = run.profile(shapes);
            profile.with_context(|| run.text("name").to_owned()).map(|profile| (run, profile))
        };
        runs.filter(|run| !quick || run.is_quick()).map(with_profile).collect()
    };
    let mut failed = Vec::new();
    let speeds = speeds(&rebuild("models.csv")?, quick, &mut failed)?;
    Ok((speeds + &verdicts(&rebuild("fits.csv")?, &mut failed)?, failed))
}

fn speeds(runs: &[(Run, Profile)], quick: bool, failed: &mut Vec<String>) -> Result<String> {
    let mut rows = String::from(
        "| Run | popsim, ms | Published, ms | Error | Without the host | Fullest tile |\n|---|---|---|---|---|---|\n",
    );
    let (mut scored, mut unscored) = (Vec::new(), Vec::new());
    for (run, profile) in runs {
        let name = run.text("name");
        let [predicted, published] = run.seconds(profile)?;
        let [error, on_device] =
            [predicted, profile.device_seconds].map(|seconds| 100.0 * (seconds / published - 1.0));
        let is_scored = !run.text("target").is_empty();
        if is_scored { &mut scored } else { &mut unscored }.push(error);
        failed.extend(
            (is_scored && error.abs() > MAX_WORST && !MISSED_TIMES.contains(&name)).then(|| name.to_owned()),
        );
        writeln!(
            rows,
            "| {name}{} | {:.2} | {:.2} | {error:+.1}% | {on_device:+.1}% | {} |",
            if is_scored { "" } else { " (no chip named)" },
            1e3 * predicted,
            1e3 * published,
            fullness(profile),
        )?;
    }
    let Errors { median, bias, .. } = Errors::of(&scored);
    let holds = median <= MAX_MEDIAN && bias.abs() <= MAX_BIAS;
    failed.extend((!quick && !holds).then(|| "whole models".to_owned()));

    let mut text =
        String::from("| Time of whole models | Rows | Median | Worst | Bias |\n|---|---|---|---|---|\n");
    for (title, errors) in [("Scored", scored), ("Not scored, since they name no chip", unscored)] {
        let Errors { median, worst, bias, .. } = Errors::of(&errors);
        writeln!(text, "| {title} | {} | {median:.1}% | {worst:.1}% | {bias:+.1}% |", errors.len())?;
    }
    Ok(format!("{text}\n{rows}\n"))
}

fn verdicts(runs: &[(Run, Profile)], failed: &mut Vec<String>) -> Result<String> {
    let mut rows = String::from("| Run | Fitted on hardware | Fullest tile | Agrees |\n|---|---|---|---|\n");
    // Of the failures and of the fits, how many popsim agrees with, and how many there are.
    let mut counts = [[0, 0]; 2];
    for (run, profile) in runs {
        let name = run.text("name");
        let fitted = run.text("fits") == "yes";
        let agrees = profile.fits == fitted;
        counts[usize::from(fitted)][0] += usize::from(agrees);
        counts[usize::from(fitted)][1] += 1;
        failed.extend((!agrees && !MISSED_VERDICTS.contains(&name)).then(|| name.to_owned()));
        let fullness = fullness(profile);
        writeln!(
            rows,
            "| {name} | {} | {fullness} | {} |",
            run.text("fits"),
            if agrees { "yes" } else { "no" }
        )?;
    }
    let [[failures, all_failures], [fits, all_fits]] = counts;
    Ok(format!(
        "popsim agrees with {fits} of {all_fits} published fits, and with {failures} of {all_failures} failures.\n\n{rows}\n"
    ))
}

fn fullness(profile: &Profile) -> String {
    let share = 100.0 * profile.memory.max_tile_bytes as f64 / profile.memory.tile_bytes as f64;
    let verdict = match (profile.fits, profile.fit_is_close) {
        (true, false) => "",
        (true, true) => ", close",
        (false, true) => ", just over",
        (false, false) => ", over",
    };
    format!("{share:.0}%{verdict}")
}
