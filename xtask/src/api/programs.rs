//! Type-checks a release's programs against the crates as they are now.

use std::fs;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::manual::Program;
use super::{CRATES, build_folder, cargo_on_crates, in_code};
use crate::shell::command;

pub(super) struct Failure<'a> {
    pub program: &'a Program,
    /// As the compiler prints them.
    pub errors: String,
}

/// Calls rustc itself, since a package for the programs would have cargo check every crate again.
pub(super) fn compile(programs: &[Program]) -> Result<Vec<Failure<'_>>> {
    let externs = check_crates()?;
    let scratch = tempfile::tempdir()?;
    let file = scratch.path().join("program.rs");
    let mut failures = Vec::new();
    for program in programs {
        fs::write(&file, &program.source)?;
        let output = command(std::env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()))
            .args(["--edition=2024", "--emit=metadata", "--cap-lints=allow", "--out-dir"])
            .args([scratch.path(), &file])
            .arg(format!("-Ldependency={}", build_folder().join("debug/deps").display()))
            .args(&externs)
            .output()
            .context("cannot start rustc")?;
        if !output.status.success() {
            failures.push(Failure { program, errors: String::from_utf8_lossy(&output.stderr).into() });
        }
    }
    Ok(failures)
}

/// Gives the flags with which rustc finds the crates.
fn check_crates() -> Result<Vec<String>> {
    let output = cargo_on_crates(&["check", "--lib", "--message-format=json-render-diagnostics"])
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "the crates do not compile");
    let messages: Vec<Value> =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter().collect::<Result<_, _>>()?;
    let flag = |name: String| {
        let artifact = messages.iter().find(|message| message["target"]["name"] == name);
        let file = artifact.and_then(|artifact| artifact["filenames"][0].as_str());
        Ok(format!("--extern={name}={}", file.with_context(|| format!("cargo did not check {name}"))?))
    };
    CRATES.map(in_code).into_iter().map(flag).collect()
}
