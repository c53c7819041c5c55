//! Keeps the table in docs/operators.md equal to what the registry says.

use anyhow::{Context, Result, ensure};

use crate::shell::{built, root};

/// Rewrites the table, or only checks that it is up to date.
pub(crate) fn run(writes: bool) -> Result<()> {
    let path = root().join("docs/operators.md");
    let output = built("popsim")?.arg("operators").output()?;
    ensure!(output.status.success(), "popsim operators failed: {}", String::from_utf8_lossy(&output.stderr));
    let page = std::fs::read_to_string(&path)?;
    let prose = page.split_once("| Operator | Opsets |").context("the page has lost its table")?.0;
    let wanted = format!("{prose}{}", String::from_utf8(output.stdout)?);
    if writes {
        return Ok(std::fs::write(path, wanted)?);
    }
    ensure!(page == wanted, "docs/operators.md is out of date; run `cargo xtask operators`");
    Ok(())
}
