//! The tree behind a tensor, which takes a flat index to a variable and an offset.

use std::hash::Hash;
use std::sync::Arc;

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;
use smallvec::{SmallVec, smallvec};

use super::Piece;
use super::piece::div_rem;
use crate::fingerprint::Fingerprinter;

/// Concatenations nested deeper than this are merged, so that appending in a loop stays cheap to slice.
const MAX_NESTING: u32 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct VarId {
    /// Tells graphs apart, so that a tensor of another graph is an error.
    pub graph: u32,
    pub index: u32,
}

pub(crate) struct Node {
    kind: Kind,
    children: SmallVec<[Arc<Node>; 1]>,
    len: i64,
    depth: u32,
}

#[derive(Clone, Hash)]
enum Kind {
    Var(VarId),
    /// Splits the index into digits by the counts of `axes`, and weighs each by its stride.
    Strided {
        offset: i64,
        axes: SmallVec<[(i64, i64); 3]>,
    },
    /// Rows made of one column from each child. The last entry of `starts` is the width of a row.
    Concat {
        starts: Vec<i64>,
    },
}

impl Node {
    fn new(kind: Kind, children: SmallVec<[Arc<Node>; 1]>, len: i64) -> Arc<Self> {
        let depth = children.iter().map(|child| child.depth + 1).max().unwrap_or(0);
        Arc::new(Self { kind, children, len, depth })
    }

    pub(crate) fn var(id: VarId, len: i64) -> Arc<Self> {
        Self::new(Kind::Var(id), smallvec![], len)
    }

    pub(crate) fn empty() -> Arc<Self> {
        Self::new(Kind::Concat { starts: vec![0] }, smallvec![], 0)
    }

    /// Whether this layer repeats elements.
    pub(crate) fn repeats(&self) -> bool {
        matches!(&self.kind, Kind::Strided { axes, .. } if axes.iter().any(|&(_, stride)| stride == 0))
    }

    pub(crate) fn depth(&self) -> u32 {
        self.depth
    }

    /// The elements of `of` that a [dense](Piece::dense) piece picks, merged into `of` where that is easy.
    pub(crate) fn strided(mut of: &Arc<Self>, picked: Piece) -> Arc<Self> {
        let mut picked = picked.normalized();
        loop {
            let mut lower = picked.clone();
            let mut whole = true;
            match of.descend(&mut lower, &mut |_| whole = false) {
                Ok(child) if whole => (of, picked) = (child, lower.normalized()),
                _ => break,
            }
        }
        let picked = picked.ordered_by_at();
        let len = picked.len();
        if picked == Piece::run(0, 0, of.len) {
            return of.clone();
        }
        let axes = picked.loops.iter().map(|each| (each.count, each.index)).collect();
        Self::new(Kind::Strided { offset: picked.index, axes }, smallvec![of.clone()], len)
    }

    /// Joins non-empty nodes side by side, each seen as having `rows` rows.
    pub(crate) fn concat(mut parts: Vec<Arc<Self>>, rows: i64) -> Arc<Self> {
        if parts.len() == 1 {
            return parts.swap_remove(0);
        }
        if parts.iter().any(|part| part.depth >= MAX_NESTING) {
            let mut pending = std::mem::take(&mut parts);
            pending.reverse();
            while let Some(part) = pending.pop() {
                match &part.kind {
                    Kind::Concat { starts } if starts[starts.len() - 1] * rows == part.len => {
                        pending.extend(part.children.iter().rev().cloned());
                    }
                    _ => parts.push(part),
                }
            }
        }
        let mut starts = vec![0];
        for part in &parts {
            starts.push(starts[starts.len() - 1] + part.len / rows);
        }
        let len = starts[parts.len()] * rows;
        Self::new(Kind::Concat { starts }, parts.into(), len)
    }

    /// Moves the first of a normalized piece down to a child and spills the rest, or names this leaf's variable.
    fn descend(&self, piece: &mut Piece, spill: &mut impl FnMut(Piece)) -> Result<&Arc<Self>, VarId> {
        match &self.kind {
            Kind::Var(id) => Err(*id),
            Kind::Concat { starts } => Ok(&self.children[piece.enter_column(starts, spill)]),
            Kind::Strided { offset, axes } => {
                let mut period = 1;
                for &(count, _) in axes.iter().skip(1).rev() {
                    period *= count;
                    piece.confine(period, period, spill);
                }
                let weigh = |index: i64| {
                    axes.iter().rev().fold((index, 0), |(rest, sum), &(count, stride)| {
                        let (rest, digit) = div_rem(rest, count);
                        (rest, sum + digit * stride)
                    })
                };
                piece.translate(|index| weigh(index).1, *offset);
                Ok(&self.children[0])
            }
        }
    }

    /// Translates `piece` to normalized pieces of variables.
    pub(crate) fn pieces(&self, piece: Option<Piece>) -> impl Iterator<Item = (VarId, Piece)> {
        let mut pending: SmallVec<[(&Self, Piece); 4]> =
            piece.map(|piece| (self, piece)).into_iter().collect();
        std::iter::from_fn(move || {
            let (mut node, mut piece) = pending.pop()?;
            loop {
                piece.normalize();
                match node.descend(&mut piece, &mut |rest| pending.push((node, rest))) {
                    Ok(child) => node = child,
                    Err(var) => return Some((var, piece)),
                }
            }
        })
    }

    /// Each distinct node, after its children, by address.
    fn bottom_up(&self) -> IndexMap<*const Self, &Self, FxBuildHasher> {
        let mut done = IndexMap::default();
        let mut pending = vec![(self, 0)];
        while let Some((node, next)) = pending.pop() {
            let Some(child) = node.children.get(next) else {
                done.insert(std::ptr::from_ref(node), node);
                continue;
            };
            pending.push((node, next + 1));
            if !done.contains_key(&Arc::as_ptr(child)) {
                pending.push((child, 0));
            }
        }
        done
    }

    /// Every variable in the tree, whether or not the view reaches it.
    pub(crate) fn vars(&self) -> impl Iterator<Item = VarId> {
        self.bottom_up().into_values().filter_map(|node| match node.kind {
            Kind::Var(id) => Some(id),
            _ => None,
        })
    }

    /// The same tree over other variables.
    pub(crate) fn with_vars(&self, mut replace: impl FnMut(VarId) -> VarId) -> Arc<Self> {
        let nodes = self.bottom_up();
        let mut copies: Vec<Arc<Self>> = Vec::with_capacity(nodes.len());
        for node in nodes.values() {
            let kind = if let Kind::Var(id) = node.kind { Kind::Var(replace(id)) } else { node.kind.clone() };
            let children = node.children.iter().filter_map(|child| nodes.get_index_of(&Arc::as_ptr(child)));
            copies.push(Self::new(kind, children.map(|child| copies[child].clone()).collect(), node.len));
        }
        copies.swap_remove(nodes.len() - 1)
    }

    /// Hashes the tree's shape, with each variable as the number that `number` gives it.
    pub(crate) fn hash_shape(&self, hasher: &mut Fingerprinter, mut number: impl FnMut(VarId) -> usize) {
        let nodes = self.bottom_up();
        nodes.len().hash(hasher);
        for node in nodes.values() {
            (node.len, node.children.len()).hash(hasher);
            match &node.kind {
                Kind::Var(id) => number(*id).hash(hasher),
                kind => kind.hash(hasher),
            }
            node.children.iter().for_each(|child| nodes.get_index_of(&Arc::as_ptr(child)).hash(hasher));
        }
    }
}

/// Iterative, as a chain of views can be deeper than the stack.
impl Drop for Node {
    fn drop(&mut self) {
        let mut pending = std::mem::take(&mut self.children);
        while let Some(child) = pending.pop() {
            if let Some(mut child) = Arc::into_inner(child) {
                pending.append(&mut child.children);
            }
        }
    }
}
