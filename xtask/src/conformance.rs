//! Runs folders of ONNX cases through `popsim check`.

use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Result, ensure};

use crate::shell::built;

pub(crate) fn run(folders: &[PathBuf]) -> Result<()> {
    let folders = folders.iter().map(std::path::absolute).collect::<Result<Vec<_>, _>>()?;
    for executor in ["fast", "strict"] {
        let mut check = built("popsim")?;
        check.args(["check", "--executor", executor]).args(&folders);
        let output = check.stderr(Stdio::inherit()).output()?;
        let text = String::from_utf8_lossy(&output.stdout);
        text.lines().filter(|line| line.starts_with("FAIL ")).for_each(|line| println!("{line}"));
        println!("{executor}: {}", text.lines().last().unwrap_or_default());
        ensure!(output.status.success(), "not every case passes: {}", output.status);
    }
    Ok(())
}
