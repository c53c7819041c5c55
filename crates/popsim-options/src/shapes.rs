//! Options that bind what a model leaves open.

use std::collections::BTreeMap;

use popart_ir::{Result, SessionOptions};
use poplar_sim::ensure;

/// A name and its value.
pub(crate) type Bound<T> = (String, T);

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Shapes")]
pub struct ShapeOptions {
    /// The first dimension of every input: the examples for each weight update, or the copies of one prompt
    #[arg(long, visible_alias = "batch", value_name = "N", value_parser = crate::at_least_one())]
    pub batch_size: Option<usize>,
    /// Bind a named dimension
    #[arg(long = "dim", value_name = "NAME=N", value_parser = dim)]
    dims: Vec<Bound<usize>>,
    /// Bind the whole shape of an input
    #[arg(long = "shape", value_name = "INPUT=1x3x224x224", value_parser = shape)]
    shapes: Vec<Bound<Vec<usize>>>,
}

fn split(text: &str) -> Result<(&str, &str), String> {
    text.rsplit_once('=').ok_or_else(|| "needs NAME=VALUE".into())
}

fn dim(text: &str) -> Result<Bound<usize>, String> {
    let (name, size) = split(text)?;
    Ok((name.into(), size.parse().map_err(|_| format!("`{size}` is not a size"))?))
}

fn shape(text: &str) -> Result<Bound<Vec<usize>>, String> {
    let (name, shape) = split(text)?;
    let sizes =
        shape.split(['x', 'X', '×', ',']).filter(|_| !shape.is_empty()).map(|size| size.trim().parse());
    let sizes = sizes.collect::<Result<_, _>>().map_err(|_| format!("`{shape}` is not like 1x3x224x224"))?;
    Ok((name.into(), sizes))
}

impl ShapeOptions {
    pub(crate) fn bind(&self, mut options: SessionOptions) -> Result<SessionOptions> {
        for (name, size) in each_once("--dim", &self.dims)? {
            options = options.dim(name, *size);
        }
        for (name, shape) in each_once("--shape", &self.shapes)? {
            options = options.shape(name, shape);
        }
        Ok(self.batch_size.into_iter().fold(options, SessionOptions::batch_size))
    }
}

fn each_once<'a, T: PartialEq>(flag: &str, given: &'a [Bound<T>]) -> Result<BTreeMap<&'a str, &'a T>> {
    let mut values = BTreeMap::new();
    for (name, value) in given {
        let earlier = values.insert(&**name, value);
        ensure!(earlier.is_none_or(|earlier| earlier == value), flag, "gives `{name}` two different values");
    }
    Ok(values)
}
