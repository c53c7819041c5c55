//! Operations that give their input back: Identity, PopART's Detach, and the copy between IPUs.

use poplar_sim::Program;

use super::prelude::*;

pub(super) const OPERATORS: &[Operator] = &[
    operator("Identity", 1, Any, |node| match node.item(0) {
        Item::Sequence(values) => node.give(vec![Item::Sequence(values)]),
        Item::Nothing if node.proto().input.iter().any(|name| !name.is_empty()) => {
            node.give(vec![Item::Nothing])
        }
        _ => import(node, Identity),
    })
    .with_containers(0..1),
    graphcore("Detach", Any, |node| import(node, Detach)),
];

fn import(node: &mut Import<'_>, op: impl Op) -> Values {
    let x = node.input(0)?;
    Ok(vec![node.add(op, &[x])?])
}

/// An identity, which either passes gradients or does not.
#[derive(PartialEq)]
pub(crate) enum Passthrough {
    Identity,
    Detach,
}

pub(crate) use Passthrough::{Detach, Identity};

impl std::fmt::Debug for Passthrough {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.kind())
    }
}

impl Op for Passthrough {
    fn kind(&self) -> &'static str {
        if *self == Identity { "Identity" } else { "Detach" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![inputs[0].clone()])
    }

    fn passes_gradient(&self) -> bool {
        *self == Identity
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|_, _, gradient| Ok(gradient))
    }

    fn axes(&self, inputs: &[&Type], outputs: &[&Type]) -> Axes {
        Axes::broadcast(inputs, outputs[0], 0)
    }

    fn lower(&self, _: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(inputs.to_vec())
    }

    fn is_view(&self, _: &[&Type]) -> bool {
        true
    }

    fn can_unwind(&self) -> bool {
        true
    }

    fn unwind(&self, _: &Type, output: &Tensor) -> Result<Tensor> {
        Ok(output.clone())
    }
}

/// Brings a value from another IPU to its node's, where each element goes to the tile of the same number.
#[derive(Debug)]
pub(crate) struct IpuCopy {
    pub from: usize,
}

impl Op for IpuCopy {
    fn kind(&self) -> &'static str {
        "IpuCopy"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![inputs[0].clone()])
    }

    fn is_transfer(&self) -> bool {
        true
    }

    fn lower(&self, cx: &mut Cx<'_>, site: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let source = &inputs[0];
        let copy = cx.add_variable(inputs[0].dtype(), inputs[0].shape(), "out")?;
        if source.contains_aliases() {
            cx.map_tensor_linearly(&copy)?;
        } else {
            cx.set_tile_parts(&copy, &site.ipus[self.from].tile_parts(source)?)?;
        }
        cx.push(Program::copy(source, &copy));
        Ok(vec![copy])
    }
}
