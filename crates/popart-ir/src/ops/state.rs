//! Operations on variables that outlast one pass through the model: sums, the optimizer's state, and stashes.
//!
//! They are added after every rewrite, so nothing moves a read of a variable past a write to it.

use std::fmt;

use poplar_sim::Program;

use super::prelude::*;

/// A variable that is cleared. It is laid out like its input, if it has one.
#[derive(Debug)]
pub(crate) struct Zeros(pub Type);

impl Op for Zeros {
    fn kind(&self) -> &'static str {
        "Zeros"
    }

    fn infer(&self, _: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![self.0.clone()])
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let zeros = match inputs {
            [like] if !like.contains_aliases() && cx.tile_mapping(like)?.is_complete => {
                cx.add_variable_like(like, self.0.dtype, "out")?
            }
            _ => cx.add_linear_variable(self.0.dtype, &self.0.shape, "out")?,
        };
        popops::zero(cx, &zeros)?;
        Ok(vec![zeros])
    }

    fn reads(&self, _: usize) -> bool {
        false
    }
}

/// Overwrites its first input with an expression of all of them.
pub(crate) struct Assign {
    pub kind: &'static str,
    pub expr: Expr,
}

impl Assign {
    const ACCUMULATE: &str = "Accumulate";

    /// Adds its second input to the first, which holds `dtype`, as soon as that is there.
    pub(crate) fn accumulate(dtype: DType) -> Self {
        Self { kind: Self::ACCUMULATE, expr: arg(0) + arg(1).cast(dtype) }
    }
}

impl fmt::Debug for Assign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {{ $0 = {:?} }}", self.kind, self.expr)
    }
}

impl Op for Assign {
    fn kind(&self) -> &'static str {
        self.kind
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![inputs[0].clone()])
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        popops::map_in_place(cx, &self.expr, &inputs.iter().collect::<Vec<_>>())?;
        Ok(vec![inputs[0].clone()])
    }

    fn is_eager(&self) -> bool {
        self.kind == Self::ACCUMULATE
    }

    fn assigns(&self) -> bool {
        true
    }
}

/// A variable once all writes to it are done. Its inputs are those writes.
#[derive(Debug)]
pub(crate) struct Complete;

impl Op for Complete {
    fn kind(&self) -> &'static str {
        "Complete"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![inputs[0].clone()])
    }

    fn lower(&self, _: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![inputs[0].clone()])
    }

    fn is_view(&self, _: &[&Type]) -> bool {
        true
    }
}

/// Its first input, on the tiles of the second.
#[derive(Debug)]
pub(crate) struct LaidOutLike;

impl Op for LaidOutLike {
    fn kind(&self) -> &'static str {
        "LaidOutLike"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![inputs[0].clone()])
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let (value, like) = (&inputs[0], &inputs[1]);
        if cx.tile_mapping(value)? == cx.tile_mapping(like)? {
            return Ok(vec![value.clone()]);
        }
        let moved = cx.add_variable_like(like, value.dtype(), "out")?;
        cx.push(Program::copy(value, &moved));
        Ok(vec![moved])
    }

    fn reads(&self, position: usize) -> bool {
        position == 0
    }
}

/// Takes a count and a value, and keeps the last `depth` values. Gives their storage, and the layout of one.
#[derive(Debug)]
pub(crate) struct Stash {
    pub depth: usize,
}

impl Op for Stash {
    fn kind(&self) -> &'static str {
        "Stash"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let value = inputs[1];
        Ok(vec![Type::new(value.dtype, &[self.depth.saturating_mul(value.len())]), value.clone()])
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let stash = popops::Stash::new(cx, &inputs[1], self.depth, "out")?;
        stash.write(cx, &inputs[0], &inputs[1])?;
        Ok(stash.into_tensors().into())
    }

    fn is_eager(&self) -> bool {
        true
    }
}

/// Takes a count and the outputs of a [`Stash`], and gives the value that was stashed at that count.
#[derive(Debug)]
pub(crate) struct Restore;

impl Op for Restore {
    fn kind(&self) -> &'static str {
        "Restore"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![inputs[2].clone()])
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let stash = popops::Stash::from_tensors(cx, inputs[1].clone(), inputs[2].clone())?;
        Ok(vec![stash.read(cx, &inputs[0])?])
    }
}
