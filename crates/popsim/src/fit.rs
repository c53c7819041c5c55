//! `--fit`: shows a search for settings that fit, and what it found.

use anyhow::Result;
use popart_ir::{Array, Attempt, Fit, Model, SessionOptions, Setting, SettingCost};
use popsim_options::as_flag;
use serde_json::json;

use crate::console;
use crate::report::{Report, timed};
use popsim_report::text::{grouped, size, table};

#[derive(clap::Args)]
#[command(next_help_heading = "Making it fit")]
pub(crate) struct FitFlag {
    /// Search for the cheapest settings that fit, print them, and go on with them
    #[arg(long)]
    fit: bool,
}

impl FitFlag {
    /// The options to go on with. If nothing fits, they are the closest, so compiling says what fills the tiles.
    pub(crate) fn apply(
        &self,
        model: &Model,
        options: SessionOptions,
        inputs: &[(&str, Array)],
        report: &mut Report<'_>,
    ) -> Result<SessionOptions> {
        let found = self.search(report, |progress| options.fit(model, inputs, progress))?;
        Ok(found.unwrap_or(options))
    }

    /// Runs `search` if the flag is given, and shows what it finds.
    pub(crate) fn search(
        &self,
        report: &mut Report<'_>,
        search: impl FnOnce(&dyn Fn(&Attempt)) -> popart_ir::Result<Fit>,
    ) -> Result<Option<SessionOptions>> {
        if !self.fit {
            return Ok(None);
        }
        let mut seconds = 0.0;
        let fit = timed(&mut seconds, || search(&|attempt| console::note(progress(attempt))))?;
        let flags = flags(&fit.best.changes);
        let command = command_line(
            std::env::args_os().skip(1).map(|word| word.to_string_lossy().into()),
            &fit.best.changes,
        );
        let text = if fit.best.fits { found(&fit, &command) } else { not_found(&fit) };
        if fit.best.fits && !report.is_json() {
            report.lines.push(text);
        } else {
            console::note(text);
        }
        let costs = fit.costs.iter().map(|SettingCost { setting: change, without, .. }| {
            let without = without.as_ref().map(|attempt| json!({ "fits": attempt.fits, "cycles": attempt.cycles, "max_tile_bytes": attempt.max_tile_bytes }));
            json!({ "flags": self::flags(&[*change]), "without": without })
        });
        let streamed = fit.streamed.as_ref().map(|attempt| json!({ "flags": self::flags(&attempt.changes), "cycles": attempt.cycles, "max_tile_bytes": attempt.max_tile_bytes }));
        let object = json!({ "found": fit.best.fits, "flags": flags, "command": command, "costs": costs.collect::<Vec<_>>(), "streamed": streamed, "limits": fit.limits, "search_s": seconds });
        report.extra.insert("fit".into(), object);
        Ok(Some(fit.options))
    }
}

fn flags(changes: &[Setting]) -> Vec<String> {
    changes
        .iter()
        .map(|&change| as_flag(change))
        .flat_map(|(name, value)| [name].into_iter().chain(value))
        .collect()
}

fn describe(changes: &[Setting]) -> String {
    if changes.is_empty() { "the settings given".into() } else { flags(changes).join(" ") }
}

/// The user's own command, without `--fit`, and with the changes in place of the flags that they replace.
fn command_line(mut given: impl Iterator<Item = String>, changes: &[Setting]) -> String {
    let mut words = vec!["popsim".to_owned()];
    while let Some(word) = given.next() {
        let name = word.split('=').next();
        if changes.iter().any(|&change| Some(&*as_flag(change).0) == name) {
            if !word.contains('=') {
                given.next();
            }
        } else if word != "--fit" {
            words.push(word);
        }
    }
    let end_of_flags = words.iter().position(|word| word == "--").unwrap_or(words.len());
    words.splice(end_of_flags..end_of_flags, flags(changes));
    let quoted = words.iter().map(|word| {
        let is_plain =
            !word.is_empty() && word.chars().all(|each| each.is_alphanumeric() || "-_./=:,+".contains(each));
        if is_plain { word.clone() } else { format!("'{}'", word.replace('\'', r"'\''")) }
    });
    quoted.collect::<Vec<_>>().join(" ")
}

fn progress(attempt: &Attempt) -> String {
    let verdict = if attempt.fits { "fits" } else { "does not fit" };
    format!(
        "tried {}: {verdict}, with {} on the fullest tile and {} cycles",
        describe(&attempt.changes),
        size(attempt.max_tile_bytes),
        grouped(attempt.cycles)
    )
}

fn found(Fit { best, costs, streamed, .. }: &Fit, command: &str) -> String {
    if best.changes.is_empty() {
        return format!("It fits with the settings given:\n  {command}");
    }
    let rows = costs.iter().map(|SettingCost { setting: change, without, .. }| {
        let cells = without.as_ref().map_or([String::new(), String::new()], |other| {
            [
                size(other.max_tile_bytes),
                format!("{:+.1}%", 100.0 * (best.cycles as f64 / other.cycles.max(1) as f64 - 1.0)),
            ]
        });
        let [memory, cycles] = cells;
        [format!("  {}", describe(&[*change])), memory, cycles]
    });
    let costs = table(["What each setting costs", "fullest tile without it", "cycles that it adds"], 1, rows);
    let instead = streamed.as_ref().map_or_else(String::new, |streamed| {
        format!(
            "\nInstead of more IPUs, Streaming Memory would do: with {} it takes {} cycles, {:.1} times as many.\n",
            describe(&streamed.changes),
            grouped(streamed.cycles),
            streamed.cycles as f64 / best.cycles.max(1) as f64
        )
    });
    format!("The cheapest settings found that fit:\n  {command}\n\n{costs}\n{instead}")
}

fn not_found(Fit { best, limits, .. }: &Fit) -> String {
    let limits: String = limits.iter().map(|limit| format!("\n  {limit}")).collect();
    format!(
        "No settings fit. The closest are {}, shown below. The search ended because:{limits}",
        describe(&best.changes)
    )
}
