//! How a vertex stops a run.

use std::sync::Arc;

use crate::{Cause, Error};

/// Why a vertex cannot go on, such as an index out of range. The engine adds the step and the tile.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.0)]
pub struct Fault(Box<(String, Option<Cause>)>);

impl Fault {
    /// A fault with this explanation.
    #[cold]
    pub fn new(problem: impl ToString) -> Self {
        Self(Box::new((problem.to_string(), None)))
    }

    /// Also hands an error of one's own to the engine's caller, as the `cause` of [`Error::Fault`].
    pub fn caused_by(mut self, cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.0.1 = Some(Arc::new(cause));
        self
    }

    pub(crate) fn at(self, step: impl ToString, tile: u32) -> Error {
        let (problem, cause) = *self.0;
        Error::Fault { step: step.to_string(), tile: tile as usize, problem, cause }
    }
}

impl PartialEq for Fault {
    fn eq(&self, other: &Self) -> bool {
        self.0.0 == other.0.0
    }
}

impl Eq for Fault {}
