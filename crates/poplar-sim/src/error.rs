//! The error type of the simulator and of the op libraries built on it.

use std::sync::Arc;

use crate::Profile;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error from a user's own code, to be downcast.
pub type Cause = Arc<dyn std::error::Error + Send + Sync>;

/// Why a graph could not be built, compiled or run.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A call was given arguments that it cannot use.
    #[error("{place}: {problem}")]
    #[non_exhaustive]
    Invalid {
        /// The call, operator or file at fault.
        place: String,
        /// What is wrong.
        problem: String,
    },
    /// An element has no home tile.
    #[error("element {element} of `{variable}` is not mapped to a tile")]
    #[non_exhaustive]
    Unmapped {
        /// The variable's name.
        variable: String,
        /// An unmapped element, counted in the variable's own order.
        element: u64,
    },
    /// A compute set writes an element that another of its operands also uses.
    #[error("{step}: {written} overlaps {other} in `{variable}`")]
    #[non_exhaustive]
    Overlap {
        /// The compute set.
        step: String,
        /// The operand that is written.
        written: String,
        /// The operand that it overlaps.
        other: String,
        /// The variable that they share.
        variable: String,
    },
    /// A tile needs more memory than it has. The profile is whole, and says what is on the tile.
    #[error("{}", .0.memory.shortfall(&.0.target))]
    OutOfMemory(Box<Profile>),
    /// The program went wrong while it ran.
    #[error("{step}: tile {tile}: {problem}")]
    #[non_exhaustive]
    Fault {
        /// The step that was running.
        step: String,
        /// The tile that stopped.
        tile: usize,
        /// What happened.
        problem: String,
        /// What the codelet [gave as its cause](crate::Fault::caused_by).
        cause: Option<Cause>,
    },
    /// An operation of one's own has failed with an error of its own.
    #[error("{0}")]
    Own(Cause),
    /// The run was [stopped](crate::Engine::stop_when).
    #[error("the run was stopped")]
    Stopped,
    /// The host cannot give an engine the memory that it needs.
    #[error("the host cannot allocate the {0} bytes that this needs")]
    HostMemory(u64),
}

/// Shows the message, since `unwrap` and `main` would otherwise print a whole profile.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

impl Error {
    /// An [`Error::Invalid`].
    pub fn invalid(place: impl ToString, problem: impl ToString) -> Self {
        Self::Invalid { place: place.to_string(), problem: problem.to_string() }
    }

    pub(crate) fn fault(step: impl ToString, tile: u32, problem: impl ToString) -> Self {
        Self::Fault { step: step.to_string(), tile: tile as usize, problem: problem.to_string(), cause: None }
    }
}

/// Returns [`Error::Invalid`] from the enclosing function unless the condition holds.
///
/// ```
/// fn check(axis: usize, rank: usize) -> poplar_sim::Result<()> {
///     poplar_sim::ensure!(axis < rank, "my_op", "axis {axis} is out of range for rank {rank}");
///     Ok(())
/// }
/// assert!(check(2, 2).is_err());
/// ```
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $place:expr, $($problem:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::Error::invalid($place, format!($($problem)+)).into()),
        }
    };
}
