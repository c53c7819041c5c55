//! RotaryEmbedding, as ONNX and as onnxruntime have it.

use super::Gather;
use super::attention::{as_given, by_head, split_heads};
use super::prelude::*;

pub(super) const OPERATORS: &[Operator] = &[
    operator("RotaryEmbedding", 23, Floats, standard).with_settings(&[1, 2]),
    microsoft("RotaryEmbedding", Floats, contributed).with_settings(&[2, 3]),
];

#[derive(Clone, Copy)]
pub(super) struct Rotation {
    /// The cosines and the sines.
    pub caches: [ValueId; 2],
    /// The row of the caches for each step. Without them, the caches have a row for each step of each sequence.
    pub positions: Option<ValueId>,
    /// How much of a head is rotated, if not all.
    pub size: Option<usize>,
    pub is_interleaved: bool,
}

impl Rotation {
    fn read(node: &mut Import<'_>, caches_at: usize, positions: Option<ValueId>) -> crate::Result<Self> {
        Ok(Self {
            caches: [node.input(caches_at)?, node.input(caches_at + 1)?],
            positions,
            size: node.count("rotary_embedding_dim")?.filter(|&size| size > 0),
            is_interleaved: node.flag("interleaved", false)?,
        })
    }
}

/// The size that a cache of cosines has angles for.
pub(super) fn size_of_cache(node: &Import<'_>, cache: ValueId) -> usize {
    2 * node.shape(cache).last().unwrap_or(&0)
}

fn standard(node: &mut Import<'_>) -> Values {
    let x = by_head(node, 0, "num_heads")?.0;
    let positions = node.optional_input(3);
    let rotation = Rotation::read(node, 1, positions)?;
    let y = rotate(node, x, rotation)?;
    Ok(vec![as_given(node, y)?])
}

fn contributed(node: &mut Import<'_>) -> Values {
    let (x, mut positions, cosines) = (node.input(0)?, node.input(1)?, node.input(2)?);
    ensure!(node.float("scale")?.unwrap_or(1.0) == 1.0, "attribute `scale`", "must be 1");
    ensure!(!node.flag("is_packed_batching", false)?, "attribute `is_packed_batching`", "must be 0");
    let implied = match node.shape(x)[..] {
        [_, _, width] => width.checked_div(size_of_cache(node, cosines)),
        _ => None,
    };
    let heads = node.count("num_heads")?.filter(|&heads| heads > 0).or(implied);
    let (x, [_, _, steps, _]) = split_heads(node, x, heads)?;
    // One position is that of the first step.
    if node.ty(positions).len() == 1 {
        let args = [node.reshaped(positions, &[1, 1])?, node.iota(steps, 0)?];
        positions = node.map(arg(0).cast(DType::I64) + arg(1), &args)?;
    }
    let rotation = Rotation::read(node, 2, Some(positions))?;
    let y = rotate(node, x, rotation)?;
    Ok(vec![as_given(node, y)?])
}

/// `x` is by head.
pub(super) fn rotate(node: &mut Import<'_>, x: ValueId, rotation: Rotation) -> crate::Result<ValueId> {
    let [batch, heads, steps, size] = [0, 1, 2, 3].map(|axis| node.shape(x)[axis]);
    let rotated = rotation.size.unwrap_or(size);
    ensure!(
        rotated <= size && rotated.is_multiple_of(2),
        "the rotated size",
        "is {rotated}, but must be even and at most {size}"
    );
    let mut angles = Vec::new();
    for mut cache in rotation.caches {
        if let Some(ids) = rotation.positions {
            ensure!(
                node.rank(cache) == 2,
                "cos_cache and sin_cache",
                "must have two dimensions when there are position ids"
            );
            cache = node.add(Gather::rows(0), &[cache, ids])?;
        }
        let shape = node.shape(cache);
        let fits =
            shape.len() == 3 && super::broadcasts_to(&shape[..2], &[batch, steps]) && shape[2] >= rotated / 2;
        ensure!(fits, "cos_cache and sin_cache", "give {shape:?}, not [{batch}, {steps}, {}]", rotated / 2);
        let used = node.sliced(cache, 2, 0..rotated / 2)?;
        angles.push(node.reshaped(used, &[shape[0], 1, shape[1], rotated / 2])?);
    }
    // The two members of a pair are neighbours, or half the rotated size apart.
    let (pair_axis, apart) =
        if rotation.is_interleaved { (4, [rotated / 2, 2]) } else { (3, [2, rotated / 2]) };
    let front = node.sliced(x, 3, 0..rotated)?;
    let pairs = node.reshaped(front, &[batch, heads, steps, apart[0], apart[1]])?;
    let args = [node.picked(pairs, pair_axis, 0)?, node.picked(pairs, pair_axis, 1)?, angles[0], angles[1]];
    let turned = [
        node.map(arg(2) * arg(0) - arg(3) * arg(1), &args)?,
        node.map(arg(3) * arg(0) + arg(2) * arg(1), &args)?,
    ];
    let turned = node.stacked(&turned, pair_axis)?;
    let parts = [node.reshaped(turned, &[batch, heads, steps, rotated])?, node.sliced(x, 3, rotated..size)?];
    node.joined(&parts[..1 + usize::from(rotated < size)], 3)
}
