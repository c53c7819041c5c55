//! Ctrl-C, `kill` and a closing terminal. They never cut a file short, and they let training end in good order.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

/// The status with which a shell reports Ctrl-C.
pub(crate) const STATUS: u8 = 130;

static IS_LISTENING: AtomicBool = AtomicBool::new(false);
static ONLY_NOTES_THE_FIRST: AtomicBool = AtomicBool::new(false);
static HAS_COME: AtomicBool = AtomicBool::new(false);
/// Held while a file is written.
static WRITING: Mutex<()> = Mutex::new(());

/// No signal ends the process until the result is dropped.
pub(crate) fn hold_off() -> Result<MutexGuard<'static, ()>> {
    let writing = WRITING.lock().unwrap_or_else(PoisonError::into_inner);
    listen()?;
    Ok(writing)
}

/// From now on, the first signal is only noted. A second ends the process.
pub(crate) fn note_the_first() -> Result<()> {
    ONLY_NOTES_THE_FIRST.store(true, Ordering::SeqCst);
    listen()
}

pub(crate) fn has_come() -> bool {
    HAS_COME.load(Ordering::SeqCst)
}

fn listen() -> Result<()> {
    if IS_LISTENING.swap(true, Ordering::SeqCst) {
        return Ok(());
    }
    let hangup = (!ignores_hangup()).then_some(SIGHUP);
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGXFSZ].into_iter().chain(hangup))?;
    std::thread::Builder::new().spawn(move || {
        // With SIGXFSZ caught, a file that is over the user's limit is an error like any other.
        for signal in signals.forever().filter(|&signal| signal != SIGXFSZ) {
            let is_first = !HAS_COME.swap(true, Ordering::SeqCst);
            // A terminal that closes sends its signal twice: once itself, and once through the shell.
            if ONLY_NOTES_THE_FIRST.load(Ordering::SeqCst) && (is_first || signal == SIGHUP) {
                continue;
            }
            let _writing = WRITING.lock();
            let _ = emulate_default_handler(signal);
        }
    })?;
    Ok(())
}

/// Whether the command runs under `nohup`. Linux tells, and elsewhere it shows in the output that `nohup` redirects.
fn ignores_hangup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.map_or(!std::io::stderr().is_terminal(), |mask| mask >> (SIGHUP - 1) & 1 == 1)
}

/// The end of training that was interrupted after this step.
#[derive(Debug, thiserror::Error)]
#[error("interrupted after step {0}; --resume goes on from the checkpoint")]
pub(crate) struct Interrupted(pub u64);
