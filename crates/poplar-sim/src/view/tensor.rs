//! Tensors, and the operations that make one view from another.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use smallvec::{SmallVec, smallvec};

use super::{Claim, Node, Piece, VarId, common_run, find_overlap};
use crate::fingerprint::Fingerprinter;
use crate::{DType, Error, Result, ensure};

/// Leaves room to count a tensor's bytes, and to add up thousands of such counts, in 63 bits.
pub(super) const MAX_ELEMENTS: usize = 1 << 48;

/// The number of elements in `shape`, or an error if that is more than a tensor can have.
pub fn element_count(shape: &[usize]) -> Result<usize> {
    let without_zeros = shape.iter().try_fold(1_usize, |product, &size| product.checked_mul(size.max(1)));
    let countable = without_zeros.is_some_and(|count| count <= MAX_ELEMENTS);
    ensure!(countable, format!("shape {shape:?}"), "has more than 2^48 elements");
    Ok(shape.iter().product())
}

pub(crate) fn row_major_strides(shape: &[usize]) -> SmallVec<[i64; 6]> {
    let mut strides: SmallVec<_> = smallvec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis] as i64;
    }
    strides
}

/// A view of the elements of one or more variables. Making a view moves no data and adds no program.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: SmallVec<[usize; 4]>,
    node: Arc<Node>,
    /// The same view if blocked variables lay row by row, as the fast executor keeps them. It is absent if there are none.
    unblocked: Option<Arc<Node>>,
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

impl Tensor {
    pub(crate) fn new(dtype: DType, shape: &[usize], node: Arc<Node>) -> Self {
        let node = if shape.contains(&0) { Node::empty() } else { node };
        Self { dtype, shape: shape.into(), node, unblocked: None }
    }

    /// This view, which is `unblocked` where blocked variables lie row by row.
    pub(crate) fn with_unblocked(self, unblocked: &Self) -> Self {
        Self { unblocked: Some(unblocked.node.clone()), ..self }
    }

    /// The view that has these elements where blocked variables lie row by row.
    pub(crate) fn unblocked(&self) -> Self {
        Self::new(self.dtype, &self.shape, self.unblocked_node().clone())
    }

    pub(crate) fn is_blocked(&self) -> bool {
        self.unblocked.is_some()
    }

    fn unblocked_node(&self) -> &Arc<Node> {
        self.unblocked.as_ref().unwrap_or(&self.node)
    }

    /// The same view of other variables.
    pub(crate) fn with_vars(&self, dtype: DType, replace: impl Fn(VarId) -> VarId) -> Self {
        let unblocked = self.unblocked.as_ref().map(|node| node.with_vars(&replace));
        Self { unblocked, ..Self::new(dtype, &self.shape, self.node.with_vars(&replace)) }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of dimensions.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    #[doc(alias = "numElements")]
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The same elements, in the same row-major order, in another shape.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        ensure!(element_count(shape)? == self.len(), "reshape", "{self:?} cannot become {shape:?}");
        Ok(Self { shape: shape.into(), ..self.clone() })
    }

    /// The elements in one dimension.
    pub fn flatten(&self) -> Self {
        Self { shape: smallvec![self.len()], ..self.clone() }
    }

    /// The positions `range` along `axis`.
    pub fn slice(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        let size = self.size_of("slice", axis)?;
        let inside = range.start <= range.end && range.end <= size;
        ensure!(inside, "slice", "{range:?} is out of range for axis {axis} of {self:?}");
        Ok(self.along(axis, range.start, range.len(), 1))
    }

    /// Position `index` of the first dimension, which is dropped.
    pub fn index(&self, index: usize) -> Result<Self> {
        ensure!(index < self.size_of("index", 0)?, "index", "{index} is out of range for {self:?}");
        self.along(0, index, 1, 1).reshape(&self.shape[1..])
    }

    /// `axis` back to front.
    pub fn reverse(&self, axis: usize) -> Result<Self> {
        let size = self.size_of("reverse", axis)?;
        Ok(self.along(axis, size.saturating_sub(1), size, -1))
    }

    /// Every `step`th position along `axis`, from the first.
    #[doc(alias = "subSample")]
    pub fn subsample(&self, axis: usize, step: usize) -> Result<Self> {
        let size = self.size_of("subsample", axis)?;
        ensure!(step > 0, "subsample", "the step must be at least 1");
        Ok(self.along(axis, 0, size.div_ceil(step), step.min(size) as i64))
    }

    /// The dimensions reordered: dimension `i` of the result is dimension `order[i]` of this.
    #[doc(alias = "dimShuffle", alias = "transpose")]
    pub fn dim_shuffle(&self, order: &[usize]) -> Result<Self> {
        let permutes = order.len() == self.rank() && (0..self.rank()).all(|axis| order.contains(&axis));
        ensure!(permutes, "dim_shuffle", "{order:?} is not a permutation of the axes of {self:?}");
        let strides = row_major_strides(&self.shape);
        let shape: Vec<_> = order.iter().map(|&axis| self.shape[axis]).collect();
        Ok(self.strided(0, &shape, order.iter().map(|&axis| strides[axis])))
    }

    /// The dimension `from` moved to position `to`, with the others in their order.
    #[doc(alias = "dimRoll")]
    pub fn move_axis(&self, from: usize, to: usize) -> Result<Self> {
        self.size_of("move_axis", from.max(to))?;
        let mut order: Vec<_> = (0..self.rank()).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.dim_shuffle(&order)
    }

    /// The axis along which the first elements are neighbours in memory. If there is none, it is the last that is
    /// longer than 1, or else 0.
    pub fn innermost_axis(&self) -> usize {
        let mut long =
            (0..self.rank()).rev().filter(|&axis| self.shape[axis] > 1 && !self.is_empty()).peekable();
        let last = long.peek().copied().unwrap_or(0);
        let strides = row_major_strides(&self.shape);
        long.find(|&axis| self.strided(0, &[2], [strides[axis]]).is_contiguous()).unwrap_or(last)
    }

    /// What `create` makes of this tensor with its [innermost axis](Self::innermost_axis) last, in this shape again.
    /// A new variable that is made so is stored in the same order.
    pub fn in_memory_order(&self, create: impl FnOnce(&Self) -> Result<Self>) -> Result<Self> {
        let innermost = self.innermost_axis();
        if self.shape.iter().skip(innermost + 1).all(|&size| size == 1) {
            return create(self);
        }
        create(&self.move_axis(innermost, self.rank() - 1)?)?.move_axis(self.rank() - 1, innermost)
    }

    /// The whole of `axis` repeated `count` times.
    pub fn broadcast(&self, axis: usize, count: usize) -> Result<Self> {
        let size = self.size_of("broadcast", axis)?;
        let mut shape = self.shape.clone();
        shape.insert(axis, 1);
        let unrepeated = self.reshape(&shape)?;
        shape[axis] = count;
        let repeated = unrepeated.broadcast_to(&shape)?;
        shape.remove(axis);
        shape[axis] = size * count;
        repeated.reshape(&shape)
    }

    /// Repeats dimensions of size 1, and adds leading ones, to reach `shape`, by NumPy's rules.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Self> {
        let stretches =
            self.shape.iter().rev().zip(shape.iter().rev()).all(|(from, to)| from == to || *from == 1);
        ensure!(stretches && shape.len() >= self.rank(), "broadcast", "{self:?} cannot stretch to {shape:?}");
        element_count(shape)?;
        let own = self.shape.iter().zip(row_major_strides(&self.shape));
        let own = own.map(|(&size, stride)| if size == 1 { 0 } else { stride });
        Ok(self.strided(0, shape, std::iter::repeat_n(0, shape.len() - self.rank()).chain(own)))
    }

    /// Undoes broadcasts: each axis that is known only to repeat its first position is cut down to that.
    pub fn unbroadcast(&self) -> Self {
        let shape_of = |tensor: &Self| {
            let mut hasher = Fingerprinter::new();
            tensor.node.hash_shape(&mut hasher, |id| id.index as usize);
            hasher.digest128()
        };
        (0..self.rank()).filter(|&axis| self.shape[axis] > 1 && self.node.repeats()).fold(
            self.clone(),
            |tensor, axis| {
                let first = tensor.along(axis, 0, 1, 1);
                let only_repeats = first
                    .broadcast_to(&tensor.shape)
                    .is_ok_and(|again| shape_of(&again) == shape_of(&tensor));
                if only_repeats { first } else { tensor }
            },
        )
    }

    /// Joins tensors along `axis`. They must agree in type and in every other dimension.
    pub fn concat(tensors: &[Self], axis: usize) -> Result<Self> {
        let first = tensors.first().ok_or_else(|| Error::invalid("concat", "needs at least one tensor"))?;
        first.size_of("concat", axis)?;
        let mut shape = first.shape.clone();
        shape[axis] = 0;
        for tensor in tensors {
            let agrees = (tensor.dtype, tensor.rank()) == (first.dtype, first.rank())
                && (0..first.rank()).all(|other| other == axis || tensor.shape[other] == first.shape[other]);
            ensure!(agrees, "concat", "{first:?} and {tensor:?} cannot be joined along axis {axis}");
            shape[axis] = shape[axis].saturating_add(tensor.shape[axis]);
        }
        if element_count(&shape)? == 0 {
            return Ok(Self::new(first.dtype, &shape, Node::empty()));
        }
        let rows: usize = shape[..axis].iter().product();
        let join = |node: fn(&Self) -> &Arc<Node>| {
            let parts = tensors.iter().filter(|tensor| !tensor.is_empty());
            Node::concat(parts.map(node).cloned().collect(), rows as i64)
        };
        let unblocked = tensors.iter().any(Self::is_blocked).then(|| join(Self::unblocked_node));
        Ok(Self { unblocked, ..Self::new(first.dtype, &shape, join(Self::node)) })
    }

    /// Whether the elements are consecutive in one variable.
    #[doc(alias = "isContiguous")]
    pub fn is_contiguous(&self) -> bool {
        self.is_empty() || common_run(self.all_pieces()).is_some()
    }

    /// Whether some element appears twice.
    #[doc(alias = "containsAliases")]
    pub fn contains_aliases(&self) -> bool {
        find_overlap(&mut self.claims(true).collect::<Vec<_>>()).is_some()
    }

    /// Whether `other` has an element of this tensor, or this tensor has one twice: that is, whether writing
    /// this tensor can disturb reading `other`.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        find_overlap(&mut self.claims(true).chain(other.claims(false)).collect::<Vec<_>>()).is_some()
    }

    /// Whether the two are views of some variable in common, whichever of its elements they select.
    pub fn shares_variable_with(&self, other: &Self) -> bool {
        let own: FxHashSet<_> = self.node.vars().collect();
        other.node.vars().any(|id| own.contains(&id))
    }

    fn claims(&self, writes: bool) -> impl Iterator<Item = Claim<VarId>> {
        self.all_pieces().map(move |(space, piece)| Claim { space, piece, owner: 0, writes })
    }

    pub(crate) fn node(&self) -> &Arc<Node> {
        &self.node
    }

    /// Translates the indices of `piece` from this tensor's to those of its variables.
    pub(crate) fn pieces(&self, piece: Piece) -> impl Iterator<Item = (VarId, Piece)> {
        self.node.pieces(Some(piece))
    }

    /// The whole tensor, with `at` as its row-major index.
    pub(crate) fn all_pieces(&self) -> impl Iterator<Item = (VarId, Piece)> {
        self.node.pieces((!self.is_empty()).then(|| Piece::run(0, 0, self.len() as i64)))
    }

    fn size_of(&self, call: &str, axis: usize) -> Result<usize> {
        self.shape
            .get(axis)
            .copied()
            .ok_or_else(|| Error::invalid(call, format!("{self:?} has no axis {axis}")))
    }

    fn along(&self, axis: usize, first: usize, count: usize, step: i64) -> Self {
        let mut shape = self.shape.clone();
        let mut strides = row_major_strides(&self.shape);
        let offset = first as i64 * strides[axis];
        shape[axis] = count;
        strides[axis] *= step;
        self.strided(offset, &shape, strides)
    }

    pub(crate) fn strided(
        &self,
        offset: i64,
        shape: &[usize],
        strides: impl IntoIterator<Item = i64>,
    ) -> Self {
        if shape.contains(&0) {
            return Self::new(self.dtype, shape, Node::empty());
        }
        let picked = Piece::dense(offset, shape.iter().map(|&size| size as i64).zip(strides));
        let unblocked = self.unblocked.as_ref().map(|node| Node::strided(node, picked.clone()));
        Self { unblocked, ..Self::new(self.dtype, shape, Node::strided(&self.node, picked)) }
    }
}
