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
    /// The first that was not as assumed.
    wrong: Option<Size>,
}

impl Outcome {
    pub(super) fn add(&mut self, output: &Output, array: Array) -> Result<()> {
        let Some(size) = &output.size else {
            self.anchors.push((output.name.clone(), array));
            return Ok(());
        };
        let values = array.to_device(size.values.dtype())?;
        if !size.is_evidence && values != size.values {
            self.wrong.get_or_insert_with(|| size.clone());
        }
        self.sizes.push(Size { values, ..size.clone() });
        Ok(())
    }
}

/// What a profile says of the sizes that it is for, if any depend on data.
pub(super) fn note(ir: &Ir) -> Option<String> {
    let describe = |size: &Size| {
        let numbers = Vec::from_iter(Array::from(size.values.clone()).to_f64().iter().map(f64::to_string));
        format!("`{}` {}", size.node, numbers.join(" × "))
    };
    let sent = ir.outputs().iter().filter_map(|output| output.size.as_ref());
    let sizes = Vec::from_iter(sent.filter(|size| !size.is_evidence));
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
        let result = self.run_until_sizes_hold(batches);
        self.options.sizing.found = None;
        result
    }

    fn run_until_sizes_hold(&mut self, batches: &[Vec<(&str, Array)>]) -> Result<Vec<(String, Array)>> {
        self.keep_if_right(&batches[0])?;
        let mut is_for_this_data = self.compiled.is_none();
        let mut node = String::new();
        for _ in 0..MAX_COMPILATIONS {
            let (compiled, _) = self.loaded(&batches[0])?;
            if compiled.ir.outputs().iter().all(|output| output.size.is_none()) {
                return Ok(self.run_once(batches)?.anchors);
            }
            let before = self.state()?;
            let disagreement = match self.run_once(batches) {
                Ok(Outcome { anchors, wrong: None, .. }) => return Ok(anchors),
                Ok(Outcome { sizes, wrong: Some(wrong), .. }) => Some((sizes, wrong)),
                Err(error) if is_for_this_data || self.stop.load(Ordering::Relaxed) => return Err(error),
                // Sizes that were for other data may have caused it.
                Err(_) => None,
            };
            tracing::info!("the data gives other sizes, so the model is compiled again");
            (self.compiled, self.engine, self.has_run, self.parked) = (None, None, false, before);
            if let Some((sizes, wrong)) = disagreement.filter(|_| is_for_this_data) {
                self.follow_the_device(&batches[0], sizes, wrong.number);
                node = wrong.node;
            }
            is_for_this_data = true;
        }
        let problem = format!("has a size that is still changing after {MAX_COMPILATIONS} compilations");
        Err(Error::invalid(format!("node `{node}`"), problem))
    }

    /// Has the next program start from what a run has `sent`, of which that numbered `wrong` was the first surprise.
    fn follow_the_device(&mut self, batch: &[(&str, Array)], mut sent: Vec<Size>, wrong: usize) {
        if self.options.sizing.found.is_none() {
            // That program did not send what its sizes follow from.
            self.options.sizing.found = Some(Vec::new());
            return;
        }
        // What came after a wrong size is mostly right too, and saves compilations. Otherwise it is dropped.
        self.options.sizing.found = Some(sent.clone());
        if self.compiled(batch).is_err() {
            sent.retain(|size| size.number <= wrong);
            self.options.sizing.found = Some(sent);
        }
    }
}
