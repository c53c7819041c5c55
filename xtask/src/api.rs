//! Checks that what a baseline commit offered is all still there.
//!
//! Comparing signatures finds what is gone or has another type. cargo-semver-checks also finds additions that break
//! programs, such as a trait method without a default, but takes many minutes to build.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::shell::{cargo, command, root, run, target_dir};

/// The crates whose API is stable.
const CRATES: [&str; 7] =
    ["poplar-sim", "popops", "poplin", "popnn", "popsparse", "popart-ir", "popsim-report"];
const SEMVER_CHECKS: &str = "cargo-semver-checks";

/// The commit of the last release.
pub(crate) fn released() -> &'static str {
    include_str!("../api-baseline.txt").trim()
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
    let sources = tempfile::tempdir()?;
    let archive = sources.path().join("sources.tar");
    run(command("git").args(["archive", commit, "--output"]).arg(&archive))?;
    run(command("tar").arg("-xf").arg(&archive).current_dir(&sources))?;
    let described = |flags: &str| {
        anyhow::Ok([describe(sources.path(), "baseline", flags)?, describe(root(), "current", flags)?])
    };

    let [old, new] = described("")?.map(|folder| signatures(&folder));
    let (old, new) = (old?, new?);
    let lost: Vec<_> = old.difference(&new).map(String::as_str).collect();
    ensure!(lost.is_empty(), "these items of {commit} are gone or have changed:\n{}", lost.join("\n"));
    println!("All {} public items of {commit} are unchanged.", old.len());

    if command(SEMVER_CHECKS).arg("--version").output().is_err() {
        println!("{SEMVER_CHECKS} is not installed, so additions are not checked.");
        return Ok(());
    }
    let [old, new] = described("--document-private-items --document-hidden-items")?;
    CRATES.map(file_of).iter().try_for_each(|file| {
        // Before 1.0 a new version number would excuse anything, so every change counts as a minor one.
        run(command(SEMVER_CHECKS)
            .args(["semver-checks", "--release-type", "minor", "--baseline-rustdoc"])
            .arg(old.join(file))
            .arg("--current-rustdoc")
            .arg(new.join(file)))
    })
}

fn file_of(name: &str) -> String {
    format!("{}.json", name.replace('-', "_"))
}

/// One line for each documented item and trait implementation. The names of arguments are no part of it.
fn signatures(folder: &Path) -> Result<BTreeSet<String>> {
    let mut lines = BTreeSet::new();
    for name in CRATES {
        let api = public_api::Builder::from_rustdoc_json(folder.join(file_of(name)))
            .omit_blanket_impls(true)
            .build()
            .context("the public-api crate must be of a version that reads this rustdoc's JSON")?;
        lines.extend(api.items().map(|item| without_modules(&item.to_string())));
    }
    Ok(lines)
}

/// Another crate's type is printed with the private module that defines it, which is free to change.
fn without_modules(line: &str) -> String {
    let (path, last) = line.rsplit_once("::").unwrap_or(("", line));
    let is_module = |part: &str| part.chars().all(|each| each.is_ascii_lowercase() || each == '_');
    path.split("::").filter(|part| !is_module(part)).chain([last]).collect::<Vec<_>>().join("::")
}

/// Has rustdoc describe the crates of `workspace` as JSON, in a folder that it returns.
fn describe(workspace: &Path, name: &str, flags: &str) -> Result<PathBuf> {
    let [build, folder] = ["build", name].map(|name| target_dir().join("api").join(name));
    // Cargo goes by dates, and would take the other commit's crates for these.
    for words in [&["clean"][..], &["doc", "--no-deps", "--lib"]] {
        run(cargo()
            .args(words)
            .args(["--quiet", "--target-dir"])
            .arg(&build)
            .args(CRATES.iter().flat_map(|name| ["--package", name]))
            .env("RUSTC_BOOTSTRAP", "1")
            .env("RUSTDOCFLAGS", format!("-Zunstable-options --output-format json {flags}"))
            .current_dir(workspace))?;
    }
    fs::create_dir_all(&folder)?;
    for file in CRATES.map(file_of) {
        fs::rename(build.join("doc").join(&file), folder.join(file))?;
    }
    Ok(folder)
}
