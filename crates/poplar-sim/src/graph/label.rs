//! Hierarchical names.

use std::fmt;
use std::sync::Arc;

/// A path of scopes. The outermost is kept apart, since a scope's own name may hold slashes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Label {
    path: Arc<str>,
    outermost_len: usize,
}

impl Label {
    pub(crate) fn child(&self, name: &str) -> Self {
        if self.path.is_empty() {
            return Self { path: name.into(), outermost_len: name.len() };
        }
        Self { path: format!("{}/{name}", self.path).into(), outermost_len: self.outermost_len }
    }

    pub(crate) fn outermost(&self) -> &str {
        &self.path[..self.outermost_len]
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.path)
    }
}
