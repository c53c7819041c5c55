//! The parameters of a file with no record of them: as in PopART its float initializers, less the plain constants.

use indexmap::IndexSet;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::onnx::proto::NodeProto;
use crate::{Array, Model, ops};

/// The exponents and bounds that code spells out, as in a variance or ReLU6.
const USUAL_NUMBERS: [f64; 5] = [0.0, 0.5, 1.0, 2.0, 6.0];
/// No larger number guards a division or a root.
const MAX_EPSILON: f64 = 1e-3;
/// The least that masks subtract.
const MIN_MASK: f64 = 1e4;

pub(super) fn parameters(model: &Model) -> IndexSet<String> {
    let uses = Uses::of(model);
    let is_parameter = |(name, array): &(&String, &Array)| {
        array.is_float() && !uses.is_setting(name) && !is_mask(array) && !uses.is_literal(name, array)
    };
    model.0.initializers.iter().filter(is_parameter).map(|(name, _)| name.clone()).collect()
}

pub(super) fn is_mask(array: &Array) -> bool {
    array.find(|value| value <= -MIN_MASK).is_some()
        && array.find(|value| value > -MIN_MASK && value < 0.0).is_none()
}

/// Who reads each tensor of a model, and at which position.
pub(super) struct Uses<'a> {
    readers: FxHashMap<&'a str, Vec<(&'a NodeProto, usize)>>,
    producers: FxHashMap<&'a str, &'a NodeProto>,
    converts_literals: bool,
}

impl<'a> Uses<'a> {
    pub(super) fn of(model: &'a Model) -> Self {
        let mut readers = FxHashMap::<_, Vec<_>>::default();
        let mut producers = FxHashMap::default();
        for node in &model.0.nodes {
            for (position, input) in node.input.iter().enumerate() {
                readers.entry(&**input).or_default().push((node, position));
            }
            producers.extend(node.output.iter().map(|output| (&**output, node)));
        }
        let producer = String::from_utf8_lossy(&model.0.header.producer_name);
        Self { readers, producers, converts_literals: producer.ends_with("2onnx") }
    }

    pub(super) fn readers(&self, name: &str) -> &[(&'a NodeProto, usize)] {
        self.readers.get(name).map_or(&[], Vec::as_slice)
    }

    /// As [`readers`](Self::readers), looking through casts and views.
    fn final_readers(&self, name: &'a str) -> Vec<(&'a NodeProto, usize)> {
        let mut found = Vec::new();
        let mut pending = vec![name];
        let mut seen = FxHashSet::default();
        while let Some(name) = pending.pop() {
            for &(node, position) in self.readers(name) {
                if ops::is_conduit(node) && position == 0 {
                    pending
                        .extend(node.output.iter().map(String::as_str).filter(|output| seen.insert(*output)));
                } else {
                    found.push((node, position));
                }
            }
        }
        found
    }

    /// Whether an operator takes it as a setting or a statistic.
    pub(super) fn is_setting(&self, name: &'a str) -> bool {
        let is_setting = |(node, position): &(&NodeProto, usize)| {
            ops::find(node).is_some_and(|operator| operator.settings.contains(position))
        };
        self.final_readers(name).iter().any(is_setting)
    }

    /// Whether it is one number that is used as the model's code would use it: an exponent, a bound or an epsilon.
    fn is_literal(&self, name: &'a str, array: &Array) -> bool {
        let Some(size) = array.find(|_| true).map(f64::abs) else { return false };
        if array.find(|value| value.abs() != size).is_some() {
            return false;
        }
        let is_tiny = size > 0.0 && size <= MAX_EPSILON * 1.01;
        let is_usual = self.converts_literals || USUAL_NUMBERS.contains(&size) || is_tiny || size >= MIN_MASK;
        let is_literal_use = |&(node, position): &(&NodeProto, usize)| match (&*node.op_type, position) {
            ("Pow", 1) => is_usual || (size.fract() == 0.0 && self.may_be_negative(&node.input[0])),
            ("Clip", 1 | 2) => is_usual,
            ("Add" | "Max", _) => {
                is_tiny && array.len() == 1 && node.output.iter().any(|sum| self.is_guarded(sum))
            }
            _ => false,
        };
        self.final_readers(name).iter().any(is_literal_use)
    }

    /// A negative base has only whole powers, so its exponent cannot be learned.
    fn may_be_negative(&self, name: &str) -> bool {
        const NEVER: [&str; 9] =
            ["Abs", "Clip", "Exp", "Max", "Relu", "Sigmoid", "Softmax", "Softplus", "Sqrt"];
        self.producers.get(name).is_some_and(|producer| !NEVER.contains(&&*producer.op_type))
    }

    /// Whether it goes into a function that has a pole at 0.
    fn is_guarded(&self, name: &str) -> bool {
        let has_pole = |&(node, position): &(&NodeProto, usize)| {
            matches!((&*node.op_type, position), ("Sqrt" | "Log" | "Reciprocal" | "Pow", 0) | ("Div", 1))
        };
        self.readers(name).iter().any(has_pole)
    }
}
