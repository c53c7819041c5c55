//! Inputs whose values must be known while importing, because shapes depend on them.

use poplar_sim::{Data, ensure};

use super::Import;
use crate::array::integers;
use crate::ir::ValueId;
use crate::lower::{MAX_BOUND_ELEMENTS, can_evaluate, evaluate, follows_from_data};
use crate::{Array, Result};

impl Import<'_> {
    /// A list that is the attribute `name` before opset `since`, and the input at `position` from then on.
    pub(crate) fn ints_or_input(
        &mut self,
        name: &str,
        position: usize,
        since: i64,
    ) -> Result<Option<Vec<i64>>> {
        if self.opset() < since {
            return self.ints(name);
        }
        self.optional_input(position)
            .map(|value| self.known_ints(value).map_err(|error| error.within(name)))
            .transpose()
    }

    /// The input at `position`, if there is one, as numbers of any type.
    pub(crate) fn known_input(&mut self, name: &str, position: usize) -> Result<Option<Vec<f64>>> {
        let values = self
            .optional_input(position)
            .map(|value| self.known(value))
            .transpose()
            .map_err(|error| error.within(name))?;
        Ok(values.map(|values| Array::from(values).to_f64().into_iter().collect()))
    }

    /// As [`known_input`](Self::known_input), for one number.
    pub(crate) fn known_number(&mut self, name: &str, position: usize) -> Result<Option<f64>> {
        let values = self.known_input(name, position)?;
        ensure!(values.as_ref().is_none_or(|values| values.len() == 1), name, "must be one number");
        Ok(values.map(|values| values[0]))
    }

    pub(crate) fn known_ints(&mut self, value: ValueId) -> Result<Vec<i64>> {
        let ty = &self.ir[value].ty;
        ensure!(!ty.dtype.is_real(), ty, "is not a short list of integers");
        let values = integers(&self.known(value)?).unwrap_or_default();
        Ok(values.into_iter().map(|value| value.min(i64::MAX.into()) as i64).collect())
    }

    /// One integer or bool, if it depends on nothing but constants.
    pub(crate) fn fixed_int(&mut self, value: ValueId) -> Result<Option<i64>> {
        let is_fixed = self.ir[value].ty.len() == 1 && can_evaluate(self.ir, value);
        is_fixed.then(|| self.known_ints(value).map(|values| values[0])).transpose()
    }

    fn known(&mut self, value: ValueId) -> Result<Data> {
        let ty = &self.ir[value].ty;
        ensure!(ty.len() <= MAX_BOUND_ELEMENTS, ty, "is not a short list");
        if self.can_measure() && follows_from_data(self.ir, value) {
            return self.measured(value);
        }
        Ok(evaluate(self.ir, &[value], self.scope.settings.given)?.remove(0))
    }
}
