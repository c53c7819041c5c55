//! Initializers that a file also lists as inputs. Their stored values are only defaults.

use super::Model;
use crate::{Array, Dim, ValueInfo};

impl Model {
    /// The initializers that a run may be given other values for.
    pub fn overridable_initializers(&self) -> Vec<ValueInfo> {
        let listed = self.0.graph.input.iter().filter_map(|input| {
            let stored = self.0.initializers.get(&input.name)?;
            let dims = stored.shape().iter().copied().map(Dim::Fixed).collect();
            let declared = ValueInfo::from_proto(input).ok().and_then(|info| info.dims);
            Some(ValueInfo::tensor(input.name.clone(), Some(stored.element_type()), declared.or(Some(dims))))
        });
        listed.collect()
    }

    /// This model with an input in the place of each such initializer that is `given`.
    #[doc(hidden)]
    pub fn with_overrides(&self, given: &[(&str, Array)]) -> Self {
        if given.iter().all(|(name, _)| !self.0.initializers.contains_key(*name)) {
            return self.clone();
        }
        let is_given = |info: &ValueInfo| given.iter().any(|(name, _)| *name == info.name);
        let fed = Vec::from_iter(self.overridable_initializers().into_iter().filter(is_given));
        self.edited(|contents| {
            for input in fed {
                contents.initializers.shift_remove(&input.name);
                contents.masks.retain(|name, _| *name != input.name);
                contents.inputs.push(input);
            }
        })
    }
}
