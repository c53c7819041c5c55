//! What operators need to know of a decoder's past, if that is kept on the device.

use rustc_hash::FxHashMap;

use super::Import;
use crate::ir::ValueId;
use crate::ops::{Cast, Concat};

/// The model is shown a past that fills the cache but for the new tokens, and is padded at its start.
pub(crate) struct Past {
    /// The result of a [`PastLength`](crate::ops::PastLength).
    pub length: ValueId,
    /// Its value while importing.
    pub room: usize,
    /// The inputs that grow with the past, and along which axis.
    pub growing: FxHashMap<ValueId, usize>,
    /// `[batch, capacity]`: whether each key belongs to a token.
    pub is_token: ValueId,
    /// `[batch, new]`: how many tokens of its own sequence come before each new one.
    pub positions: ValueId,
}

impl<'a> Import<'a> {
    pub(crate) fn past(&self) -> Option<&'a Past> {
        self.scope.settings.past
    }

    /// The axis of `value` that grows with the past, if it is such an input, or one with new entries joined to it.
    pub(crate) fn growing_axis(&self, mut value: ValueId) -> Option<usize> {
        let past = self.past()?;
        while let Some(node) = self.ir.producer(value).filter(|_| !past.growing.contains_key(&value)) {
            let node = &self.ir[node];
            (node.downcast::<Concat>().is_some() || node.downcast::<Cast>().is_some()).then_some(())?;
            value = node.inputs()[0];
        }
        past.growing.get(&value).copied()
    }
}
