//! Arrays on the host.

use std::fmt;

use bytes::Bytes;
use ndarray::{Array, ArrayD, ArrayView, Dimension};

use crate::host_memory::reserved;
use crate::view::{Piece, element_count};
use crate::{Codec, DType, Element, Error, Narrowing, Result, ensure, with_element};

/// An immutable row-major array on the host, of any element type. Cloning shares the bytes.
///
/// It converts from `ndarray` arrays, vectors, slices and arrays.
#[derive(Clone)]
pub struct Data {
    dtype: DType,
    shape: Vec<usize>,
    /// Every element, or just one if all are equal.
    stored: Bytes,
}

struct Elements<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Elements<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Data {
    /// An array of rank 0.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self { shape: Vec::new(), ..Self::from(vec![value]) }
    }

    /// An array that shares `bytes`, which hold its elements in the host's byte order and need no alignment. A code
    /// of under 8 bits has a byte of its own.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: impl Into<Bytes>) -> Result<Self> {
        let mut stored: Bytes = bytes.into();
        let needed = element_count(shape)? * dtype.size();
        let held = stored.len();
        ensure!(held == needed, format!("{dtype}{shape:?}"), "needs {needed} bytes but has {held}");
        if dtype == DType::Bool && stored.iter().any(|&byte| byte > 1) {
            stored = stored.iter().map(|&byte| byte.min(1)).collect();
        }
        let mask = u8::MAX >> (8 - dtype.bits().min(8));
        if mask < u8::MAX && stored.iter().any(|&byte| byte > mask) {
            stored = stored.iter().map(|&byte| byte & mask).collect();
        }
        Ok(Self { dtype, shape: shape.to_vec(), stored })
    }

    /// An array of zeros, which stores only one.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::from_bytes(dtype, &[], vec![0; dtype.size()])?.splat(shape)
    }

    /// This array's only element repeated to fill `shape`. The element is stored once.
    pub fn splat(&self, shape: &[usize]) -> Result<Self> {
        ensure!(self.len() == 1, "splat", "needs one element, not {}", self.len());
        let stored = if element_count(shape)? == 0 { Bytes::new() } else { self.stored.clone() };
        Ok(Self { dtype: self.dtype, shape: shape.to_vec(), stored })
    }

    /// The same elements in another shape.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        ensure!(element_count(shape)? == self.len(), "reshape", "{:?} cannot become {shape:?}", self.shape);
        Ok(Self { shape: shape.to_vec(), ..self.clone() })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The one stored element of a [`splat`](Self::splat) or of a one-element array.
    pub fn as_splat(&self) -> Option<Self> {
        self.is_splat().then(|| Self { shape: Vec::new(), ..self.clone() })
    }

    /// The bytes of every element. Those of a [`splat`](Self::splat) are written out.
    pub fn to_bytes(&self) -> Bytes {
        if self.is_splat() { self.stored.repeat(self.len()).into() } else { self.stored.clone() }
    }

    /// The elements in row-major order. `T` must be their type.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        ensure!(T::DTYPE == self.dtype, "array", "holds {}, not {}", self.dtype, T::DTYPE);
        let mut elements = reserved(self.len())?;
        elements.extend(self.stored.chunks_exact(size_of::<T>()).map(T::from_bytes));
        if self.is_splat() {
            elements.resize(self.len(), elements[0]);
        }
        Ok(elements)
    }

    /// The elements as an `ndarray` array. `T` must be their type.
    pub fn to_array<T: Element>(&self) -> Result<ArrayD<T>> {
        ArrayD::from_shape_vec(self.shape(), self.to_vec()?).map_err(|error| Error::invalid("array", error))
    }

    /// The same numbers in their [working](DType::working) type.
    pub fn widened(&self) -> Self {
        let Some(codec) = Codec::of(self.dtype) else { return self.clone() };
        let table = codec.values();
        let code = |bytes: &[u8]| bytes.iter().rfold(0, |code, &byte| code << 8 | usize::from(byte));
        let values = self.stored.chunks_exact(self.dtype.size()).map(|bytes| table[code(bytes)]);
        let stored = if self.dtype.is_real() {
            Self::from(values.collect::<Vec<_>>()).stored
        } else {
            values.map(|value| value as i8 as u8).collect()
        };
        Self { dtype: self.dtype.working(), shape: self.shape.clone(), stored }
    }

    /// The reverse of [`widened`](Self::widened). Floats are rounded, and integers must be in range.
    pub fn narrowed(&self, dtype: DType) -> Result<Self> {
        ensure!(dtype.working() == self.dtype, "array", "holds {}, not {}", self.dtype, dtype.working());
        let Some(codec) = Codec::of(dtype) else { return Ok(self.clone()) };
        let (least, greatest) = codec.range();
        let mut stored = Vec::with_capacity(self.stored.len() / self.dtype.size() * dtype.size());
        for bytes in self.stored.chunks_exact(self.dtype.size()) {
            let value = match self.dtype {
                DType::F32 => f32::from_bytes(bytes),
                DType::I8 => i8::from_bytes(bytes).into(),
                _ => bytes[0].into(),
            };
            let is_held = dtype.is_real() || (least..=greatest).contains(&value);
            ensure!(is_held, "array", "holds {value}, which is not a value of {dtype}");
            let code = codec.encode(value.into(), Narrowing::usual(dtype));
            stored.extend_from_slice(&code.to_le_bytes()[..dtype.size()]);
        }
        Ok(Self { dtype, shape: self.shape.clone(), stored: stored.into() })
    }

    /// The elements, if they are f64.
    pub fn to_doubles(&self) -> Option<ArrayD<f64>> {
        let bytes = (self.dtype == DType::F64).then(|| self.to_bytes())?;
        ArrayD::from_shape_vec(self.shape(), bytemuck::pod_collect_to_vec(&bytes)).ok()
    }

    /// Checks that these are values for a tensor: of its shape, or all its elements in a flat list.
    pub(crate) fn check_fills(&self, dtype: DType, shape: &[usize], place: impl ToString) -> Result<()> {
        let fits =
            self.shape == shape || (self.shape.len() <= 1 && self.len() == shape.iter().product::<usize>());
        ensure!(
            fits && self.dtype == dtype,
            place,
            "needs {dtype}{shape:?}, not {}{:?}",
            self.dtype,
            self.shape
        );
        Ok(())
    }

    pub(crate) fn is_splat(&self) -> bool {
        self.stored.len() == self.dtype.size()
    }

    /// Where a piece of the elements lies among those that are [`stored`](Self::stored).
    pub(crate) fn stored_piece(&self, piece: Piece) -> Piece {
        if self.is_splat() { piece.collapsed() } else { piece }
    }

    pub(crate) fn stored(&self) -> &[u8] {
        &self.stored
    }
}

/// Arrays are equal if they have the same type, shape and bits.
impl PartialEq for Data {
    fn eq(&self, other: &Self) -> bool {
        let (one, all) = if self.is_splat() { (self, other) } else { (other, self) };
        let repeats_it = || all.stored.chunks_exact(self.dtype.size()).all(|element| element == one.stored);
        (self.dtype, &self.shape) == (other.dtype, &other.shape)
            && (self.stored == other.stored || (one.is_splat() && repeats_it()))
    }
}

impl fmt::Debug for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 16;
        write!(f, "{}{:?} ", self.dtype, self.shape)?;
        let Self { dtype, stored, .. } = self.widened();
        let elements = stored.chunks_exact(dtype.size()).cycle().take(self.len().min(SHOWN));
        let mut list = f.debug_list();
        match dtype {
            DType::F64 => list.entries(elements.map(bytemuck::pod_read_unaligned::<f64>)),
            _ => with_element!(dtype, T => list.entries(elements.map(<T as Element>::from_bytes))),
        };
        if self.len() > SHOWN { list.finish_non_exhaustive() } else { list.finish() }
    }
}

/// Shows the elements as `ndarray` does.
impl fmt::Display for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(doubles) = self.to_doubles() {
            return fmt::Display::fmt(&doubles, f);
        }
        let wide = self.widened();
        with_element!(wide.dtype, T => fmt::Display::fmt(&wide.to_array::<T>().map_err(|_| fmt::Error)?, f))
    }
}

impl<T: Element> From<Vec<T>> for Data {
    fn from(elements: Vec<T>) -> Self {
        Self { dtype: T::DTYPE, shape: vec![elements.len()], stored: Bytes::from_owner(Elements(elements)) }
    }
}

impl<T: Element> From<&[T]> for Data {
    fn from(elements: &[T]) -> Self {
        elements.to_vec().into()
    }
}

impl<T: Element, const N: usize> From<[T; N]> for Data {
    fn from(elements: [T; N]) -> Self {
        elements.to_vec().into()
    }
}

impl<T: Element, D: Dimension> From<ArrayView<'_, T, D>> for Data {
    fn from(array: ArrayView<'_, T, D>) -> Self {
        let elements = array.as_slice().map_or_else(|| array.iter().copied().collect(), <[T]>::to_vec);
        Self { shape: array.shape().to_vec(), ..Self::from(elements) }
    }
}

impl<T: Element, D: Dimension> From<Array<T, D>> for Data {
    fn from(array: Array<T, D>) -> Self {
        if !array.is_standard_layout() {
            return array.view().into();
        }
        let shape = array.shape().to_vec();
        let len = array.len();
        let (elements, offset) = array.into_raw_vec_and_offset();
        let start = offset.unwrap_or(0) * size_of::<T>();
        let stored = Bytes::from_owner(Elements(elements)).slice(start..start + len * size_of::<T>());
        Self { dtype: T::DTYPE, shape, stored }
    }
}
