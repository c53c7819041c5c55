//! Flags about files, which several commands share. Those about the model and the device are in `popsim-options`.

mod inputs;
mod output;

use anyhow::{Context, Result};
pub(crate) use inputs::InputFlags;
pub(crate) use output::OutputFlags;
use popsim_options::DeviceOptions;

/// Sets the number of threads, for the compiler as for the engine.
pub(crate) fn start_threads(device: &DeviceOptions) -> Result<()> {
    let threads = device.engine.threads.unwrap_or(0);
    rayon::ThreadPoolBuilder::new().num_threads(threads).build_global().context("cannot start threads")
}
