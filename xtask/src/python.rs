//! Python environments of the project's own, kept in the target folder.

use std::process::Command;

use anyhow::Result;

use crate::shell::{command, run, target_dir};

/// Creates the environment `name` if it lacks `packages`, and returns a way to start its interpreter.
pub(crate) fn environment(name: &str, packages: &[&str]) -> Result<impl Fn() -> Command + use<>> {
    let folder = target_dir().join("python").join(name);
    let (interpreter, receipt) = (folder.join("bin/python"), folder.join("installed.txt"));
    let wanted = packages.join("\n");
    if !interpreter.exists() || std::fs::read_to_string(&receipt).ok().as_ref() != Some(&wanted) {
        run(command("python3").args(["-m", "venv", "--clear"]).arg(&folder))?;
        run(command(&interpreter)
            .args(["-m", "pip", "install", "--quiet", "--disable-pip-version-check"])
            .args(packages))?;
        std::fs::write(receipt, wanted)?;
    }
    Ok(move || command(&interpreter))
}
