//! Checks with cargo-semver-checks that what a baseline commit offered is all still there.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::shell::{cargo, command, root, run, target_dir};

/// The crates whose API is stable.
const CRATES: [&str; 7] =
    ["poplar-sim", "popops", "poplin", "popnn", "popsparse", "popart-ir", "popsim-report"];
const TOOL: &str = "cargo-semver-checks";
const TOOL_VERSION: &str = "0.51.0";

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
    let (tool, folder) = (tool()?, target_dir().join("api"));
    let (old, new) = (folder.join("baseline"), folder.join("current"));
    let sources = tempfile::tempdir()?;
    let archive = sources.path().join("sources.tar");
    run(command("git").args(["archive", commit, "--output"]).arg(&archive))?;
    run(command("tar").arg("-xf").arg(&archive).current_dir(&sources))?;
    describe(sources.path(), &old)?;
    describe(root(), &new)?;
    let is_broken = |name: &&str| {
        // Before 1.0 a new version number would excuse anything, so every change counts as a minor one.
        let mut check = command(&tool);
        check
            .args(["semver-checks", "--release-type", "minor", "--baseline-rustdoc"])
            .arg(old.join(file_of(name)));
        run(check.arg("--current-rustdoc").arg(new.join(file_of(name)))).is_err()
    };
    let broken: Vec<_> = CRATES.into_iter().filter(is_broken).collect();
    ensure!(broken.is_empty(), "programs written for {commit} would break with {}", broken.join(", "));
    Ok(())
}

fn file_of(name: &str) -> String {
    format!("{}.json", name.replace('-', "_"))
}

/// Has rustdoc describe the crates of `workspace`. Left to itself, the tool would build their dependencies for each.
fn describe(workspace: &Path, into: &Path) -> Result<()> {
    let build = target_dir().join("api/build");
    // Cargo goes by dates, and would take the other commit's crates for these.
    for words in [&["clean"][..], &["doc", "--no-deps", "--lib"]] {
        run(cargo()
            .args(words)
            .args(["--quiet", "--target-dir"])
            .arg(&build)
            .args(CRATES.iter().flat_map(|name| ["--package", name]))
            .env("RUSTC_BOOTSTRAP", "1")
            .env(
                "RUSTDOCFLAGS",
                "-Zunstable-options --output-format json --document-private-items --document-hidden-items",
            )
            .current_dir(workspace))?;
    }
    fs::create_dir_all(into)?;
    CRATES
        .map(file_of)
        .iter()
        .try_for_each(|file| Ok(fs::rename(build.join("doc").join(file), into.join(file))?))
}

/// The tool on the path, or else a copy in the target folder. Without optimisation, that is built much sooner.
fn tool() -> Result<PathBuf> {
    let tools = target_dir().join("tools");
    let own = tools.join("bin").join(TOOL);
    let is_right = |tool: &PathBuf| {
        command(tool)
            .arg("--version")
            .output()
            .is_ok_and(|said| said.stdout.trim_ascii().ends_with(TOOL_VERSION.as_bytes()))
    };
    if let Some(found) = [TOOL.into(), own.clone()].into_iter().find(is_right) {
        return Ok(found);
    }
    run(cargo()
        .args(["install", "--quiet", "--locked", "--debug", TOOL, "--version", TOOL_VERSION, "--root"])
        .arg(tools)
        .env("CARGO_PROFILE_DEV_DEBUG", "false")
        .env("CARGO_PROFILE_DEV_OPT_LEVEL", "0"))?;
    Ok(own)
}
