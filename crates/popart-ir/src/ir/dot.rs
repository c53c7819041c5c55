//! The IR as a Graphviz graph.

use std::collections::BTreeSet;

use super::{Ir, ValueId};

/// A quoted label in which every character stands for itself.
fn label(lines: &[&str]) -> String {
    let escape = |line: &&str| {
        line.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;").replace(char::is_control, " ")
    };
    format!("\"{}\"", lines.iter().map(escape).collect::<Vec<_>>().join("\\n"))
}

impl Ir {
    /// The graph in Graphviz's DOT language. Operations are boxes, and sources and anchors are ellipses.
    pub fn to_dot(&self) -> String {
        let (mut lines, mut sources) = (Vec::new(), BTreeSet::new());
        let mut edge = |value: ValueId, to: &str| {
            let from =
                self.producer(value).map_or_else(|| format!("v{}", value.0), |node| format!("n{}", node.0));
            sources.extend(self.producer(value).is_none().then_some(value));
            format!("{from} -> {to} [label={}];", label(&[&self[value].ty.to_string()]))
        };
        let is_sharded = self.is_sharded();
        for id in self.schedule() {
            let node = &self[id];
            let name = format!("n{}", id.0);
            let kind = if is_sharded {
                format!("{} on IPU {}", node.op.kind(), node.provenance.ipu)
            } else {
                node.op.kind().into()
            };
            lines.push(format!("{name} [shape=box, label={}];", label(&[&kind, &node.provenance.name])));
            lines.extend(node.inputs.iter().map(|&input| edge(input, &name)));
        }
        for (number, output) in self.outputs.iter().enumerate() {
            lines.push(format!("o{number} [label={}];", label(&[output.sink.verb(), &output.name])));
            lines.push(edge(output.value, &format!("o{number}")));
        }
        lines.extend(
            sources.into_iter().map(|value| format!("v{} [label={}];", value.0, label(&[&self[value].name]))),
        );
        format!("digraph ir {{\n  {}\n}}\n", lines.join("\n  "))
    }
}
