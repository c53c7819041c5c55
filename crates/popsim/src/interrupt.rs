//! Lets training end in good order when it is told to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// The status with which a shell reports Ctrl-C.
pub(crate) const STATUS: u8 = 130;

/// Whether Ctrl-C or `kill` has come.
pub(crate) struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// From now on, the first signal is only noted. A second ends the process at once.
    pub(crate) fn catch() -> Result<Self> {
        let has_come = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, has_come.clone())?;
            flag::register(signal, has_come.clone())?;
        }
        Ok(Self(has_come))
    }

    pub(crate) fn has_come(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// The end of training that was interrupted after this step.
#[derive(Debug, thiserror::Error)]
#[error("interrupted after step {0}; --resume goes on from the checkpoint")]
pub(crate) struct Interrupted(pub u64);
