//! What the record says about training, and ONNX cannot: where gradients stop, and which norms use the batch.

use poplar_sim::Data;

use super::arguments::{Argument, argument};
use super::record::{Call, stem};
use super::{Export, Reading};
use crate::model::parameters::Doubt;
use crate::onnx::proto::NodeProto;
use crate::onnx::tensor;
use crate::ops::GRAPHCORE;
use crate::{Array, Model};

const UNPLACED: &str = "stops a gradient, but the file does not tell where";

impl Export {
    /// `model` as it runs while training. It is not for saving, since it has operators of PopART's.
    pub(in crate::model::parameters) fn for_training(&self, model: &Model, doubts: &mut Vec<Doubt>) -> Model {
        let reading = Reading::new(self, model, &model.0.nodes);
        doubts.extend(reading.doubt_hidden_stops());
        let mut nodes = Vec::new();
        for (node, call) in model.0.nodes.iter().zip(&reading.calls) {
            let mut node = node.clone();
            let Some(call) = call else {
                nodes.push(node);
                continue;
            };
            for lost in call.references().filter(|name| stem(name) == "detach" && reading.is_lost(name)) {
                let Some(positions) = reading.positions_of(lost, &node, call) else {
                    doubts.push(Doubt::about_lost(lost, UNPLACED));
                    continue;
                };
                for position in positions {
                    let detached = format!("{}/{lost}_{position}", node.label());
                    nodes.push(detach(&node.input[position], &detached));
                    node.input[position] = detached;
                }
            }
            let is_learned = node.output.iter().any(|output| reading.learned.contains(&**output));
            match (&*node.op_type, &node.input[..], &node.output[..]) {
                ("Identity", [input], [output]) if call.operator == "detach" => {
                    nodes.push(detach(input, output))
                }
                ("BatchNormalization", ..) if call.argument(5) == Some("True") => {
                    nodes.push(node.with_int("training_mode", 1));
                }
                ("Gather", [_, _], [_]) if let Some(padding) = padding_index(call) => {
                    nodes.extend(without_gradient_for(padding, node));
                }
                ("Max" | "Min", [_, _], [_]) if is_learned && call.operator.starts_with("clamp") => {
                    nodes.extend(bound_that_loses_ties(&node));
                }
                ("Clip", [_, _, _], [_])
                    if is_learned && ["maximum", "minimum"].contains(&&*call.operator) =>
                {
                    nodes.extend(bound_that_shares_ties(node, call));
                }
                _ => nodes.push(node),
            }
        }
        model.edited(|contents| contents.nodes = nodes)
    }
}

impl Reading<'_> {
    /// The inputs at which a node takes the value `lost`, if that can be told.
    fn positions_of(&self, lost: &str, node: &NodeProto, call: &Call) -> Option<Vec<usize>> {
        let has_other_lost = call.references().any(|name| name != lost && self.is_lost(name));
        let mut positions = Vec::new();
        for (position, input) in
            node.input.iter().enumerate().filter(|(_, input)| self.learned.contains(&***input))
        {
            let source = self.result_name(input);
            let is_it = match argument(call, node, position) {
                _ if source == Some(&call.name) => false,
                Some(Argument::Value(name, _)) => name == lost,
                Some(Argument::Literal) => false,
                None if call.references().any(|name| Some(name) == source) => false,
                None if self.parameters_taken_by(call).contains(&&**input) => false,
                None if has_other_lost => return None,
                None => true,
            };
            positions.extend(is_it.then_some(position));
        }
        Some(positions)
    }
}

fn detach(input: &str, output: &str) -> NodeProto {
    NodeProto { domain: GRAPHCORE.into(), ..NodeProto::new("Detach", &[input], output) }
}

/// At a tie, `clamp` gives all of the gradient to its input, whereas Max and Min give half to the bound.
fn bound_that_loses_ties(node: &NodeProto) -> [NodeProto; 2] {
    let input = &*node.input[0];
    let bound = &*node.input[1];
    let result = &*node.output[0];
    let is_beyond = format!("{result}/is_beyond");
    let comparison = if node.op_type == "Max" { "Less" } else { "Greater" };
    [
        NodeProto::new(comparison, &[input, bound], &is_beyond),
        NodeProto::new("Where", &[&is_beyond, bound, input], result),
    ]
}

/// Takes a `maximum` or `minimum` back out of the Clip that the exporter has joined it into.
fn bound_that_shares_ties(mut clip: NodeProto, call: &Call) -> Vec<NodeProto> {
    let (operator, position) = if call.operator == "maximum" { ("Max", 1) } else { ("Min", 2) };
    let bound = std::mem::take(&mut clip.input[position]);
    if bound.is_empty() {
        return vec![clip];
    }
    let clipped = format!("{}/clipped", clip.output[0]);
    let result = std::mem::replace(&mut clip.output[0], clipped.clone());
    vec![clip, NodeProto::new(operator, &[&clipped, &bound], &result)]
}

fn padding_index(call: &Call) -> Option<i64> {
    call.argument(2).filter(|_| call.operator == "embedding")?.parse().ok().filter(|&index| index >= 0)
}

/// A lookup that passes no gradient to the row `padding`.
fn without_gradient_for(padding: i64, mut lookup: NodeProto) -> Vec<NodeProto> {
    let result = lookup.output[0].clone();
    let name = |part: &str| format!("{result}/{part}");
    let constant =
        |part: &str, values: Data| NodeProto::constant(&name(part), tensor::encode("", &Array::from(values)));
    lookup.output[0] = name("rows");
    let ids = lookup.input[1].clone();
    vec![
        lookup,
        constant("padding", Data::scalar(padding)),
        constant("last", Data::from(vec![-1_i64])),
        NodeProto::new("CastLike", &[&ids, &name("padding")], &name("ids")),
        NodeProto::new("Equal", &[&name("ids"), &name("padding")], &name("is_padding")),
        NodeProto::new("Unsqueeze", &[&name("is_padding"), &name("last")], &name("is_fixed")),
        detach(&name("rows"), &name("fixed")),
        NodeProto::new("Where", &[&name("is_fixed"), &name("fixed"), &name("rows")], &result),
    ]
}
