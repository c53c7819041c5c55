//! Reshape, and the operators that are special cases of it: Flatten, Squeeze and Unsqueeze.

use poplar_sim::element_count;

use super::infer_view;
use super::prelude::*;

pub(super) const OPERATORS: &[Operator] = &[
    operator("Reshape", 1, Any, |node| import(node, reshape)),
    operator("Flatten", 1, Any, |node| import(node, flatten)),
    operator("Squeeze", 1, Any, |node| import(node, squeeze)),
    operator("Unsqueeze", 1, Any, |node| import(node, unsqueeze)),
];

type ShapeRule = fn(&mut Import<'_>, Vec<usize>) -> crate::Result<Vec<usize>>;

fn import(node: &mut Import<'_>, rule: ShapeRule) -> Values {
    let x = node.input(0)?;
    let shape = rule(node, node.shape(x))?;
    Ok(vec![node.add(Reshape { shape }, &[x])?])
}

fn reshape(node: &mut Import<'_>, old: Vec<usize>) -> crate::Result<Vec<usize>> {
    let asked = required("shape", node.ints_or_input("shape", 1, 5)?)?;
    let zero_is_a_size = node.flag("allowzero", false)?;
    let impossible = || Error::invalid("shape", format!("{old:?} cannot become {asked:?}"));
    let size = |(axis, &size): (usize, &i64)| match size {
        -1 => Some(1),
        0 if !zero_is_a_size => old.get(axis).copied(),
        _ => usize::try_from(size).ok(),
    };
    let mut shape: Vec<usize> =
        asked.iter().enumerate().map(size).collect::<Option<_>>().ok_or_else(impossible)?;
    let mut open = (0..asked.len()).filter(|&axis| asked[axis] == -1);
    if let Some(axis) = open.next() {
        shape[axis] = element_count(&old)?.checked_div(element_count(&shape)?).ok_or_else(impossible)?;
    }
    if open.next().is_some() || element_count(&shape)? != element_count(&old)? {
        Err(impossible())
    } else {
        Ok(shape)
    }
}

fn flatten(node: &mut Import<'_>, old: Vec<usize>) -> crate::Result<Vec<usize>> {
    let given = node.int("axis")?.unwrap_or(1);
    let (outer, inner) =
        old.split_at(if given == old.len() as i64 { old.len() } else { axis(given, old.len())? });
    Ok(vec![outer.iter().product(), inner.iter().product()])
}

fn squeeze(node: &mut Import<'_>, old: Vec<usize>) -> crate::Result<Vec<usize>> {
    let Some(given) = node.ints_or_input("axes", 1, 13)?.filter(|given| !given.is_empty()) else {
        return Ok(old.into_iter().filter(|&size| size != 1).collect());
    };
    let axes = axes(&given, old.len())?;
    ensure!(
        axes.iter().all(|&axis| old[axis] == 1),
        format!("axes {given:?}"),
        "do not all have size 1 in {old:?}"
    );
    Ok((0..old.len()).filter(|axis| !axes.contains(axis)).map(|axis| old[axis]).collect())
}

fn unsqueeze(node: &mut Import<'_>, mut shape: Vec<usize>) -> crate::Result<Vec<usize>> {
    let given = required("axes", node.ints_or_input("axes", 1, 13)?)?;
    let mut axes = axes(&given, shape.len() + given.len())?;
    axes.sort_unstable();
    axes.into_iter().for_each(|axis| shape.insert(axis, 1));
    Ok(shape)
}

#[derive(Debug)]
pub(crate) struct Reshape {
    pub shape: Vec<usize>,
}

impl Op for Reshape {
    fn kind(&self) -> &'static str {
        "Reshape"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        infer_view(inputs, |inputs| inputs[0].reshape(&self.shape))
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|g, _, gradient| g.reshaped(gradient, &g.ty(g.input(0)).shape))
    }

    fn divide(&self, request: &Request<'_>) -> Option<Division> {
        let Request { split, parts, .. } = *request;
        let from = &request.inputs[0].shape;
        let to = &self.shape;
        Some(match request.operand {
            Operand::Input(_) => Division::of_view(split, split.reshaped(from, to, parts)?),
            Operand::Output(_) => Division::of_view(split.reshaped(to, from, parts)?, split),
        })
    }

    fn resized(&self, _: &[Type], outputs: &[Type]) -> Option<Arc<dyn Op>> {
        Some(Arc::new(Self { shape: outputs[0].shape.clone() }))
    }

    fn lower(&self, _: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![inputs[0].reshape(&self.shape)?])
    }

    fn is_view(&self, _: &[&Type]) -> bool {
        true
    }

    fn can_unwind(&self) -> bool {
        true
    }

    fn unwind(&self, input: &Type, output: &Tensor) -> Result<Tensor> {
        output.reshape(&input.shape)
    }

    fn is_identity(&self, inputs: &[&Type]) -> bool {
        inputs[0].shape == self.shape
    }
}
