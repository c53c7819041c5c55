//! Runs folders of ONNX cases through `popsim check`.

use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Result, ensure};

use crate::shell::cargo;

pub(crate) fn run(folders: &[PathBuf]) -> Result<()> {
    let folders = folders.iter().map(std::path::absolute).collect::<Result<Vec<_>, _>>()?;
    for executor in ["fast", "strict"] {
        let mut check = cargo();
        check
            .args(["run", "--quiet", "--package", "popsim", "--", "check", "--executor", executor])
            .args(&folders);
        let output = check.stderr(Stdio::inherit()).output()?;
        let text = String::from_utf8_lossy(&output.stdout);
        let passed = text.lines().filter(|line| line.starts_with("ok ")).count();
        let failures = text.lines().filter(|line| line.starts_with("FAIL "));
        let (refused, failed): (Vec<_>, Vec<_>) =
            failures.partition(|line| line.contains("uses unsupported operators"));
        failed.iter().for_each(|line| println!("{line}"));
        println!("{executor}: {passed} passed, {} failed, {} skipped", failed.len(), refused.len());
        ensure!(matches!(output.status.code(), Some(0 | 1)), "popsim check stopped early: {}", output.status);
        ensure!(passed > 0 && failed.is_empty(), "not every case with supported operators passes");
    }
    Ok(())
}
