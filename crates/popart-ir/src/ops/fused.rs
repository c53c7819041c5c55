//! An element-wise expression that no single operator stands for. Patterns and gradients make these.

use std::fmt;

use poplar_sim::{Cx, Result, Tensor};
use popops::{Expr, arg};

use super::Op;
use super::elementwise::infer;
use crate::ir::{Node, Type};
use crate::lower::Site;

#[derive(Clone)]
pub(crate) struct Fused {
    pub expr: Expr,
    /// The operator that it still is, if only constants have been taken in.
    pub kind: &'static str,
    /// The result's rank, which a constant that is now inside may have raised.
    pub rank: usize,
    /// An input that nothing needs afterwards, and that the result may overwrite.
    pub in_place: Option<usize>,
}

impl Fused {
    pub(crate) fn new(expr: Expr) -> Self {
        Self { expr, kind: "Fused", rank: 0, in_place: None }
    }

    /// Any element-wise node in this form.
    pub(crate) fn of(node: &Node) -> Option<Self> {
        let plain = || Some(Self { kind: node.op.kind(), ..Self::new(node.op.expr(node.inputs().len())?) });
        node.downcast::<Self>().cloned().or_else(plain)
    }

    fn with_rank(&self, shape: &[usize]) -> Vec<usize> {
        [&vec![1; self.rank.saturating_sub(shape.len())], shape].concat()
    }

    /// Overwriting an input ties the work to that input's tiles, which is only right if it is spread as widely as any.
    fn overwritten(&self, cx: &Cx<'_>, inputs: &[Tensor]) -> Result<Option<usize>> {
        let Some(position) =
            self.in_place.filter(|&position| cx.check_writable(&inputs[position], "").is_ok())
        else {
            return Ok(None);
        };
        let tiles = |tensor: &Tensor| cx.tile_mapping(tensor).map(|mapping| mapping.tiles.len());
        let rivals = inputs
            .iter()
            .enumerate()
            .filter(|&(other, input)| other != position && input.len() == inputs[position].len());
        let Some(most) = rivals.map(|(_, input)| tiles(input)).collect::<Result<Vec<_>>>()?.into_iter().max()
        else {
            return Ok(Some(position));
        };
        Ok((tiles(&inputs[position])? * 9 >= most * 8).then_some(position))
    }
}

impl fmt::Debug for Fused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let in_place = self.in_place.map(|position| format!(", in_place: ${position}")).unwrap_or_default();
        write!(f, "{} {{ {:?}{in_place} }}", self.kind, self.expr)
    }
}

impl Op for Fused {
    fn kind(&self) -> &'static str {
        self.kind
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        infer(&self.expr, inputs).map(|ty| vec![Type::new(ty.dtype, &self.with_rank(&ty.shape))])
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut args: Vec<_> = inputs.iter().collect();
        let result = if let Some(position) = self.overwritten(cx, inputs)? {
            let mut swapped: Vec<_> = (0..args.len()).map(arg).collect();
            swapped.swap(0, position);
            args.swap(0, position);
            popops::map_in_place(cx, &self.expr.substitute(&swapped), &args)?;
            args[0].clone()
        } else {
            popops::map(cx, &self.expr, &args)?
        };
        Ok(vec![result.reshape(&self.with_rank(result.shape()))?])
    }

    fn expr(&self, _: usize) -> Option<Expr> {
        Some(self.expr.clone())
    }
}
