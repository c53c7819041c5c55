//! Runs a program that was compiled for sizes that depend on data, and compiles again if the device finds others.

use std::sync::atomic::Ordering;

use super::Session;
use crate::ir::{Output, Size};
use crate::{Array, Error, Ir, Result};

/// After the first, each compilation puts right what the device rounds otherwise than the compiler.
const MAX_COMPILATIONS: usize = 16;
/// How many sizes a profile names.
const MAX_LISTED: usize = 32;

/// What one run has sent to the host.
#[derive(Default)]
pub(super) struct Outcome {
    pub anchors: Vec<(String, Array)>,
    /// The sizes, each as the device has found it.
    sizes: Vec<Size>,
    /// The node of the first that was not as assumed.
    wrong: Option<String>,
}

impl Outcome {
    pub(super) fn add(&mut self, output: &Output, array: Array) -> Result<()> {
        let Some(size) = &output.size else {
            self.anchors.push((output.name.clone(), array));
            return Ok(());
        };
        let found = array.to_device(size.assumed.dtype())?;
        if found != size.assumed {
            self.wrong.get_or_insert_with(|| size.node.clone());
        }
        self.sizes.push(Size { assumed: found, ..size.clone() });
        Ok(())
    }
}

/// What a profile says of the sizes that it is for, if any depend on data.
pub(super) fn note(ir: &Ir) -> Option<String> {
    let describe = |size: &Size| {
        let numbers = Vec::from_iter(Array::from(size.assumed.clone()).to_f64().iter().map(f64::to_string));
        format!("`{}` {}", size.node, numbers.join(" × "))
    };
    let sizes = Vec::from_iter(ir.outputs().iter().filter_map(|output| output.size.as_ref()));
    let mut listed = Vec::from_iter(sizes.iter().copied().take(MAX_LISTED).map(describe));
    listed.extend((sizes.len() > MAX_LISTED).then(|| format!("and {} more", sizes.len() - MAX_LISTED)));
    (!sizes.is_empty()).then(|| format!("This is for the sizes that the data gave: {}.", listed.join(", ")))
}

impl Session {
    /// The anchors of a run in which every size was as assumed. A run with another leaves no trace.
    pub(super) fn run_with_right_sizes(
        &mut self,
        batches: &[Vec<(&str, Array)>],
    ) -> Result<Vec<(String, Array)>> {
        self.options.sizing.found.clear();
        self.keep_if_right(&batches[0])?;
        let (mut is_for_this_data, mut node) = (self.compiled.is_none(), String::new());
        for _ in 0..MAX_COMPILATIONS {
            let (compiled, _) = self.loaded(&batches[0])?;
            if compiled.ir.outputs().iter().all(|output| output.size.is_none()) {
                return Ok(self.run_once(batches)?.anchors);
            }
            let before = self.state()?;
            match self.run_once(batches) {
                Ok(Outcome { anchors, wrong: None, .. }) => return Ok(anchors),
                Ok(Outcome { sizes, wrong: Some(wrong), .. }) => {
                    tracing::info!("the data gives `{wrong}` another size, so the model is compiled again");
                    node = wrong;
                    // For other data, every size is measured afresh.
                    self.options.sizing.found = if is_for_this_data { sizes } else { Vec::new() };
                }
                Err(error) if is_for_this_data || self.stop.load(Ordering::Relaxed) => return Err(error),
                // Sizes that were for other data may have caused it.
                Err(_) => {}
            }
            (self.compiled, self.engine, self.has_run, self.parked) = (None, None, false, before);
            is_for_this_data = true;
        }
        let problem = format!("has a size that is still changing after {MAX_COMPILATIONS} compilations");
        Err(Error::invalid(format!("node `{node}`"), problem))
    }
}
