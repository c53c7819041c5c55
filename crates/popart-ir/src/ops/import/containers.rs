//! Sequences and optionals. They exist while importing, and only their tensors reach the device.

use poplar_sim::ensure;

use super::{Import, Names, Scope};
use crate::ir::ValueId;
use crate::onnx::element_name;
use crate::{Error, Result};

/// What a name in a graph stands for. An optional that has something is that thing.
#[derive(Clone)]
pub(crate) enum Item {
    Tensor(ValueId),
    Sequence(Vec<ValueId>),
    Nothing,
}

impl Item {
    pub(crate) fn tensor(&self) -> Option<ValueId> {
        if let Self::Tensor(value) = self { Some(*value) } else { None }
    }
}

impl Names {
    pub(super) fn insert_item(&mut self, name: &str, item: Item) {
        match item {
            Item::Tensor(value) => self.insert(name, value),
            container => drop(self.containers.insert(name.into(), container)),
        }
    }

    /// The tensors that the host gets for `name`. Those of a sequence are given their names.
    pub(crate) fn elements(&mut self, name: &str) -> Result<Vec<String>> {
        let values = match self.containers.get(name) {
            Some(Item::Sequence(values)) => values.clone(),
            Some(_) => Vec::new(),
            None => return Ok(vec![name.into()]),
        };
        let named = |(position, value)| {
            let element = element_name(name, position);
            let is_free = self.tensors.get(&element).is_none_or(|&other| other == value);
            ensure!(
                is_free,
                format!("tensor `{element}`"),
                "has the name of an element of the sequence `{name}`"
            );
            self.insert(&element, value);
            Ok(element)
        };
        values.into_iter().enumerate().map(named).collect()
    }
}

impl Scope<'_> {
    pub(super) fn find_item(&self, name: &str) -> Option<Item> {
        let own = self.names.tensors.get(name).copied().map(Item::Tensor);
        own.or_else(|| self.names.containers.get(name).cloned()).or_else(|| self.outer?.find_item(name))
    }
}

impl Import<'_> {
    /// The input at `position`, whatever it is.
    pub(crate) fn item(&mut self, position: usize) -> Item {
        let tensor = self.optional_input(position).map(Item::Tensor);
        tensor.or_else(|| self.scope.find_item(self.proto().input.get(position)?)).unwrap_or(Item::Nothing)
    }

    /// The inputs from `first` on, which must all be named.
    pub(crate) fn items_from(&mut self, first: usize) -> Result<Vec<Item>> {
        let names = &self.proto().input;
        let item = |(position, name): (usize, &String)| {
            ensure!(!name.is_empty(), format!("input {position}"), "is missing");
            Ok(self.item(position))
        };
        names.iter().enumerate().skip(first).map(item).collect()
    }

    pub(crate) fn sequence_input(&mut self, position: usize) -> Result<Vec<ValueId>> {
        match self.item(position) {
            Item::Sequence(values) => Ok(values),
            _ => Err(Error::invalid(format!("input {position}"), "must be a sequence")),
        }
    }

    /// What an importer returns whose outputs need not be tensors.
    pub(crate) fn give(&mut self, items: Vec<Item>) -> Result<Vec<ValueId>> {
        self.items = Some(items);
        Ok(Vec::new())
    }

    /// Refuses a sequence or an empty optional that was not asked for as one, since it would pass for absent.
    pub(super) fn check_tensors(&self, is_allowed: impl Fn(usize) -> bool) -> Result<()> {
        for (position, name) in self.proto().input.iter().enumerate() {
            let is_container = self.inputs[position].is_none() && self.scope.find_item(name).is_some();
            ensure!(
                !is_container || is_allowed(position),
                format!("input `{name}`"),
                "must be a tensor, not a sequence or an empty optional"
            );
        }
        Ok(())
    }
}
