//! Python environments of the project's own, kept in the target folder.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::shell::{command, run, target_dir};

/// Creates the environment `name` if it lacks `packages`, and returns a way to start its interpreter.
pub(crate) fn environment(name: &str, packages: &[&str]) -> Result<impl Fn() -> Command + use<>> {
    install(name, packages, |folder| run(command("python3").args(["-m", "venv", "--clear"]).arg(folder)))
}

/// As [`environment`], with PyTorch. conda-forge's build is for the CPU alone, while PyPI's brings CUDA along.
pub(crate) fn with_pytorch(name: &str, packages: &[&str]) -> Result<Box<dyn Fn() -> Command>> {
    if command("micromamba").arg("--version").output().is_err() {
        return Ok(Box::new(environment(name, &[packages, &["torch"]].concat())?));
    }
    let create = |folder: &Path| {
        let _ = std::fs::remove_dir_all(folder);
        let wanted = ["python=3.11", "pytorch-cpu", "pip"];
        run(command("micromamba")
            .args(["create", "-y", "-q", "-c", "conda-forge", "-p"])
            .arg(folder)
            .args(wanted))
    };
    Ok(Box::new(install(name, packages, create)?))
}

fn install<F: FnOnce(&Path) -> Result<()>>(
    name: &str,
    packages: &[&str],
    create: F,
) -> Result<impl Fn() -> Command + use<F>> {
    let folder = target_dir().join("python").join(name);
    let interpreter = folder.join("bin/python");
    let receipt = folder.join("installed.txt");
    let wanted = packages.join("\n");
    if !interpreter.exists() || std::fs::read_to_string(&receipt).ok().as_ref() != Some(&wanted) {
        create(&folder)?;
        run(command(&interpreter)
            .args(["-m", "pip", "install", "--quiet", "--disable-pip-version-check"])
            .args(packages))?;
        std::fs::write(receipt, wanted)?;
    }
    Ok(move || command(&interpreter))
}
