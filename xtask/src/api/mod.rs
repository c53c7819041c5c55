//! Checks that a program which follows a release's user docs and examples still compiles. The rest of the API is free.
//!
//! Comparing signatures finds what is gone or has another type. Compiling the release's programs also finds additions
//! that break them, such as a trait method without a default.

mod items;
mod manual;
mod programs;
mod shown;
mod upgrading;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use items::Item;
use manual::Manual;
use upgrading::Upgrading;

use crate::shell::{cargo, command, root, run, target_dir};

/// The crates that users write programs against.
const CRATES: [&str; 7] =
    ["poplar-sim", "popops", "poplin", "popnn", "popsparse", "popart-ir", "popsim-report"];

/// The commit of the last release.
pub(crate) fn released() -> &'static str {
    include_str!("../../api-baseline.txt").trim()
}

/// The full name of a commit, unless this copy of the project lacks it.
pub(crate) fn find_commit(name: &str) -> Option<String> {
    let found = command("git")
        .args(["rev-parse", "--quiet", "--verify", &format!("{name}^{{commit}}")])
        .output()
        .ok()?;
    found.status.success().then(|| String::from_utf8_lossy(&found.stdout).trim().to_owned())
}

pub(crate) fn check(commit: &str) -> Result<()> {
    let release = tempfile::tempdir()?;
    unpack(commit, release.path())?;
    let manual = Manual::read(release.path())?;
    let upgrading = Upgrading::parse(&changelog(root()), &changelog(release.path()));
    let old = items::of_release(release.path(), commit)?;
    let new = items::of_working_tree()?;

    let shown = shown::select(&old, &manual.words);
    ensure!(!shown.is_empty(), "the docs and examples of {commit} seem to show nothing");
    let kept: BTreeSet<_> = new.iter().map(|item| &item.signature).collect();
    let lost: Vec<&Item> = shown.iter().copied().filter(|item| !kept.contains(&item.signature)).collect();
    let unexplained: Vec<_> = lost
        .iter()
        .filter(|item| !upgrading.covers(item, &new))
        .map(|item| format!("`{}`: {}", item.name(), item.signature))
        .collect();
    ensure!(
        unexplained.is_empty(),
        "the docs and examples of {commit} show these items, which are gone or have changed:\n{}\n{}",
        unexplained.join("\n"),
        upgrading::ADVICE
    );

    let failures = programs::compile(&manual.programs)?;
    let unexplained: Vec<_> = failures
        .iter()
        .filter(|failure| !upgrading.explains(failure, &lost, old.iter().chain(&new)))
        .map(|failure| format!("{}:\n{}", failure.program.origin, failure.errors))
        .collect();
    ensure!(
        unexplained.is_empty(),
        "these programs of {commit} no longer compile:\n{}\n{}",
        unexplained.join("\n"),
        upgrading::ADVICE
    );

    println!(
        "{commit} shows {} of its {} public items, and has {} programs.",
        shown.len(),
        old.len(),
        manual.programs.len()
    );
    println!("Broken, each with an upgrade step: {} items and {} programs.", lost.len(), failures.len());
    Ok(())
}

fn unpack(commit: &str, folder: &Path) -> Result<()> {
    let archive = folder.join("sources.tar");
    run(command("git").args(["archive", commit, "--output"]).arg(&archive))?;
    run(command("tar").arg("-xf").arg(&archive).current_dir(folder))
}

/// The first release has none.
fn changelog(workspace: &Path) -> String {
    fs::read_to_string(workspace.join("CHANGELOG.md")).unwrap_or_default()
}

fn build_folder() -> PathBuf {
    target_dir().join("api/build")
}

/// A cargo command for all of `CRATES`, with the same settings each time so that the commands share their work.
fn cargo_on_crates(words: &[&str]) -> Command {
    let mut cargo = cargo();
    cargo.args(words).args(["--quiet", "--target-dir"]).arg(build_folder());
    cargo.args(CRATES.iter().flat_map(|name| ["--package", name]));
    // Rustdoc's JSON is unstable, and nothing here is built twice.
    cargo.env("RUSTC_BOOTSTRAP", "1").env("CARGO_INCREMENTAL", "0");
    cargo
}

/// A crate's name as Rust code spells it.
fn in_code(name: &str) -> String {
    name.replace('-', "_")
}
