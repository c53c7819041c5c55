//! What to train, and how.

mod loss;
mod optimizer;
pub(crate) mod update;

pub use loss::Loss;
pub use optimizer::Optimizer;
use poplar_sim::ensure;
use rustc_hash::FxHashSet;

use crate::error::unknown;
use crate::{Array, GRADIENT_PREFIX, Model, Result, ops};

/// A loss, an optimizer, and the initializers to leave alone.
#[derive(Clone, Debug)]
pub struct Training {
    pub(crate) loss: Loss,
    pub(crate) optimizer: Optimizer,
    frozen: Vec<String>,
}

impl Training {
    /// Trains every float initializer that is not an operator's parameter, such as an exponent.
    pub fn new(loss: impl Into<Loss>, optimizer: Optimizer) -> Self {
        Self { loss: loss.into(), optimizer, frozen: Vec::new() }
    }

    /// Leaves an initializer as it is.
    pub fn freeze(mut self, initializer: &str) -> Self {
        self.frozen.push(initializer.into());
        self
    }

    /// The names of the initializers that training changes: weights, and running statistics.
    pub(crate) fn weights<'a>(&self, model: &'a Model) -> Result<Vec<&'a str>> {
        self.optimizer.validate()?;
        let (contents, initializers) = (&model.0, &model.0.initializers);
        if let Some(name) = self.frozen.iter().find(|name| !initializers.contains_key(*name)) {
            return Err(unknown("initializer", name, initializers.keys().map(String::as_str)));
        }
        for name in
            model.inputs().iter().chain(model.outputs()).map(|info| &info.name).chain(initializers.keys())
        {
            let reserved =
                [GRADIENT_PREFIX].iter().chain(&update::RESERVED).find(|reserved| name.contains(**reserved));
            ensure!(
                reserved.is_none(),
                format!("`{name}`"),
                "has `{}` in its name, which training reserves",
                reserved.unwrap_or(&"")
            );
        }
        let mut fixed: FxHashSet<&str> = self.frozen.iter().map(String::as_str).collect();
        for node in contents.nodes.iter().rev() {
            let is_conduit =
                ops::is_conduit(node) && node.output.iter().any(|output| fixed.contains(&**output));
            let parameters = ops::find(node).map_or(&[][..], |operator| operator.parameters);
            let is_parameter =
                |position: &usize| (is_conduit && *position == 0) || parameters.contains(position);
            fixed.extend((0..node.input.len()).filter(is_parameter).map(|position| &*node.input[position]));
        }
        fixed.extend(
            initializers
                .iter()
                .filter(|(name, array)| is_exported_literal(model, name, array))
                .map(|(name, _)| &**name),
        );
        for statistic in
            running_statistics(model).filter(|statistic| !self.frozen.iter().any(|name| name == statistic))
        {
            fixed.remove(statistic);
        }
        let floats = initializers.iter().filter(|(_, array)| array.element_type().on_device().is_float());
        Ok(floats.map(|(name, _)| &**name).filter(|name| !fixed.contains(name)).collect())
    }
}

/// The tensors that nodes replace while training, rather than the optimizer.
pub(crate) fn running_statistics(model: &Model) -> impl Iterator<Item = &str> {
    model.0.nodes.iter().flat_map(|node| {
        let positions =
            ops::find(node).map_or(&[][..], |operator| (operator.updates)(node, node.opset(model.0.opset)));
        positions.iter().filter_map(|&position| Some(&**node.input.get(position)?))
    })
}

/// PyTorch stores the numbers in a model's code as initializers, under names of its own making. A parameter keeps the
/// name of its attribute.
fn is_exported_literal(model: &Model, name: &str, values: &Array) -> bool {
    let is_made_up =
        name.strip_prefix("val_").is_some_and(|rest| rest.starts_with(|first: char| first.is_ascii_digit()))
            || (name.contains("_default") && !name.contains('.'));
    model.0.header.producer_name == "pytorch" && values.shape().is_empty() && is_made_up
}
