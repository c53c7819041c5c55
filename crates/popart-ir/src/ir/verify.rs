//! The rules that every pass must keep. Breaking one is a bug in that pass.

use poplar_sim::ensure;
use rustc_hash::FxHashSet;

use super::{Ir, Origin, Type};
use crate::Result;

impl Ir {
    /// Checks that every value is defined before it is used, and has the type that its operation infers.
    pub(crate) fn verify(&self, pass: &str) -> Result<()> {
        self.check().map_err(|error| error.within(format!("internal error after pass `{pass}`")))
    }

    fn check(&self) -> Result<()> {
        let nodes = self.node_ids();
        let used = nodes
            .iter()
            .flat_map(|&node| self[node].inputs())
            .chain(self.outputs.iter().map(|output| &output.value));
        for &value in used {
            let is_defined = match &self[value].origin {
                Origin::Input | Origin::State | Origin::Total => true,
                Origin::Constant(values) | Origin::Weight(values) => {
                    self[value].is_written_on_load()
                        || Type::new(values.dtype(), values.shape()) == self[value].ty
                }
                Origin::Node(node) => self.contains(*node) && self[*node].outputs.contains(&value),
            };
            ensure!(
                is_defined,
                format!("`{}`", self[value].name),
                "is used, but is not what its origin gives"
            );
        }
        let listed: usize = self.values.iter().map(|value| value.consumers.len()).sum();
        ensure!(
            listed == nodes.iter().map(|&node| self[node].inputs.len()).sum::<usize>(),
            "the lists of uses",
            "are out of date"
        );

        let mut done = FxHashSet::default();
        for id in self.schedule() {
            let node = &self[id];
            let is_ready = node
                .inputs
                .iter()
                .filter_map(|&input| self.producer(input))
                .all(|producer| done.contains(&producer));
            ensure!(is_ready, node.place(), "is part of a cycle");
            let inferred = self.infer(&*node.op, &node.inputs).map_err(|error| error.within(node.place()))?;
            ensure!(
                inferred.iter().eq(node.outputs.iter().map(|&output| &self[output].ty)),
                node.place(),
                "has outputs of the wrong type"
            );
            done.insert(id);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use poplar_sim::{Cx, DType, Tensor};

    use super::*;
    use crate::ir::{Op, Output, Provenance, Sink, Site};

    #[derive(Debug)]
    struct Reshape;

    impl Op for Reshape {
        fn kind(&self) -> &'static str {
            "Reshape"
        }

        fn infer(&self, _: &[&Type]) -> poplar_sim::Result<Vec<Type>> {
            Ok(vec![Type::new(DType::F32, &[2, 2])])
        }

        fn lower(&self, _: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> poplar_sim::Result<Vec<Tensor>> {
            Ok(vec![inputs[0].reshape(&[2, 2])?])
        }
    }

    #[test]
    fn wrong_types_and_cycles_are_caught() {
        let mut ir = Ir::default();
        let x = ir.add_value("x", Type::new(DType::F32, &[4]), Origin::Input);
        let named = |name: &str| Provenance { name: name.into(), ..Provenance::default() };
        let reshape = || Arc::new(Reshape);
        let first = ir.add_node(&named("first"), reshape(), &[x]).unwrap()[0];
        let second = ir.add_node(&named("second"), reshape(), &[first]).unwrap()[0];
        ir.add_output(Output::new("y", second, Sink::Keep));
        ir.verify("none").unwrap();

        let mut mistyped = ir.clone();
        mistyped[second].ty.shape = vec![4];
        assert_eq!(
            mistyped.verify("a").unwrap_err().to_string(),
            "internal error after pass `a`: node `second` (Reshape): has outputs of the wrong type"
        );
        ir.replace_node(ir.producer(first).unwrap(), reshape(), &[second]).unwrap();
        assert!(ir.verify("b").unwrap_err().to_string().contains("cycle"));
    }
}
