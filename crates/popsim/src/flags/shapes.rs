//! Flags that bind what a model leaves open.

use anyhow::{Context, Result, bail};
use clap::Args;
use popart_ir::SessionOptions;

#[derive(Args)]
#[command(next_help_heading = "Shapes")]
pub(crate) struct ShapeFlags {
    /// Bind a named dimension
    #[arg(long, value_name = "NAME=N")]
    dim: Vec<String>,
    /// Bind the whole shape of an input
    #[arg(long, value_name = "INPUT=1x3x224x224")]
    shape: Vec<String>,
}

impl ShapeFlags {
    pub(crate) fn bind(&self, mut options: SessionOptions) -> Result<SessionOptions> {
        for (name, size) in assignments("--dim", &self.dim)? {
            options = options
                .dim(name, size.parse().with_context(|| format!("--dim {name}: `{size}` is not a size"))?);
        }
        for (name, text) in assignments("--shape", &self.shape)? {
            let sizes =
                text.split(['x', 'X', '×', ',']).filter(|_| !text.is_empty()).map(|size| size.trim().parse());
            let shape: Vec<_> = sizes
                .collect::<Result<_, _>>()
                .with_context(|| format!("--shape {name}: `{text}` is not like 1x3x224x224"))?;
            options = options.shape(name, &shape);
        }
        Ok(options)
    }
}

/// Splits each `NAME=VALUE`. A name may not come twice.
fn assignments<'a>(flag: &str, given: &'a [String]) -> Result<Vec<(&'a str, &'a str)>> {
    let mut pairs: Vec<(&str, &str)> = Vec::new();
    for text in given {
        let (name, value) =
            text.rsplit_once('=').with_context(|| format!("{flag} needs NAME=VALUE, not `{text}`"))?;
        if pairs.iter().any(|&(earlier, other)| earlier == name && other != value) {
            bail!("{flag} gives `{name}` two different values");
        }
        pairs.push((name, value));
    }
    Ok(pairs)
}
