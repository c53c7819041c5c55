//! A node's attributes, as an operator of one's own is given them.

use std::collections::BTreeMap;

use crate::onnx::proto::attribute_kind as kind;
use crate::ops::prelude::*;

/// The value of one attribute.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum AttributeValue {
    /// An integer.
    Int(i64),
    /// A float.
    Float(f32),
    /// A string.
    Text(String),
    /// A list of integers.
    Ints(Vec<i64>),
    /// A list of floats.
    Floats(Vec<f32>),
    /// A list of strings.
    Texts(Vec<String>),
    /// A tensor.
    Tensor(Data),
}

/// A node's attributes. Asking for one as what it is not is an error, and one that is absent is `None`.
#[derive(Clone, Debug)]
pub struct Attributes(BTreeMap<String, AttributeValue>);

macro_rules! getters {
    ($($name:ident: $variant:ident($rust:ty) = $what:literal;)*) => {$(
        #[doc = concat!("An attribute that is ", $what, ".")]
        pub fn $name(&self, name: &str) -> Result<Option<$rust>> {
            match self.0.get(name) {
                None => Ok(None),
                Some(AttributeValue::$variant(value)) => Ok(Some(value.to_owned())),
                Some(_) => Err(poplar_sim::Error::invalid(format!("attribute `{name}`"), concat!("must be ", $what))),
            }
        }
    )*};
}

impl Attributes {
    getters! {
        int: Int(i64) = "an integer";
        float: Float(f32) = "a float";
        text: Text(String) = "a string";
        ints: Ints(Vec<i64>) = "a list of integers";
        floats: Floats(Vec<f32>) = "a list of floats";
        texts: Texts(Vec<String>) = "a list of strings";
        tensor: Tensor(Data) = "a tensor";
    }

    /// All of them, by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &AttributeValue)> {
        self.0.iter().map(|(name, value)| (&**name, value))
    }

    /// Any other kind stays unread, and so is refused.
    pub(super) fn read(node: &mut Import<'_>) -> crate::Result<Self> {
        let mut values = BTreeMap::new();
        for attribute in node.proto().attribute.iter().filter(|attribute| !attribute.name.starts_with("__")) {
            let name = &attribute.name;
            let value = match attribute.kind {
                kind::INT => node.int(name)?.map(AttributeValue::Int),
                kind::FLOAT => node.float(name)?.map(AttributeValue::Float),
                kind::STRING => node.string(name)?.map(AttributeValue::Text),
                kind::INTS => node.ints(name)?.map(AttributeValue::Ints),
                kind::FLOATS => node.floats(name)?.map(AttributeValue::Floats),
                kind::STRINGS => node.strings(name)?.map(AttributeValue::Texts),
                kind::TENSOR => node.tensor(name, false)?.map(AttributeValue::Tensor),
                _ => None,
            };
            values.extend(value.map(|value| (name.clone(), value)));
        }
        Ok(Self(values))
    }
}
