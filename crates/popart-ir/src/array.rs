//! Arrays as files and users have them.

use std::fmt;

use bytes::Bytes;
use poplar_sim::half::f16;
use poplar_sim::ndarray::{self, ArrayD, Dimension};
use poplar_sim::{DType, Data, Element, InstructionSet, ensure};

use crate::limits::checked_len;
use crate::{Error, Result};

/// The element type of an [`Array`], or of a model's input or output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ElementType {
    /// Any type but float64.
    Device(DType),
    /// float64.
    F64,
}

impl ElementType {
    /// The type that stands for this one on the device.
    pub fn on_device(self) -> DType {
        if let Self::Device(dtype) = self { dtype } else { DType::F64 }
    }

    pub(crate) fn size(self) -> usize {
        self.on_device().size()
    }
}

impl From<DType> for ElementType {
    fn from(dtype: DType) -> Self {
        if dtype == DType::F64 { Self::F64 } else { Self::Device(dtype) }
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.on_device().fmt(f)
    }
}

/// An input or output of a model. It converts from vectors, and `ndarray` arrays and views, of numbers or bools.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Array {
    /// Elements of any type but float64.
    Device(Data),
    /// float64 elements.
    F64(ArrayD<f64>),
}

impl Array {
    /// The element type.
    pub fn element_type(&self) -> ElementType {
        if let Self::Device(data) = self { data.dtype().into() } else { ElementType::F64 }
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Device(data) => data.shape(),
            Self::F64(array) => array.shape(),
        }
    }

    /// The elements as an `ndarray` array. `T` must be their type; for float64, use [`to_f64`](Self::to_f64).
    pub fn to_array<T: Element>(&self) -> Result<ArrayD<T>> {
        match self {
            Self::Device(data) => Ok(data.to_array()?),
            Self::F64(_) => Err(Error::invalid("array", format!("holds f64, not {}", T::DTYPE))),
        }
    }

    /// The elements, of whatever type, as the nearest float64.
    pub fn to_f64(&self) -> ArrayD<f64> {
        let data = match self {
            Self::Device(data) => &data.widened(),
            Self::F64(array) => return array.clone(),
        };
        let values = integers(data).map_or_else(
            || floats(data).into_iter().map(f64::from).collect(),
            |values| values.into_iter().map(|value| value as f64).collect(),
        );
        ArrayD::from_shape_vec(data.shape(), values).expect("there is a value for each element")
    }

    /// The bytes of the elements, in row-major order and the host's byte order.
    pub fn to_bytes(&self) -> Bytes {
        match self {
            Self::Device(data) => data.to_bytes(),
            Self::F64(array) => array.iter().flat_map(|value| value.to_ne_bytes()).collect(),
        }
    }

    /// The same values in another type, if nothing but precision is lost: floats stay floats, and whole numbers
    /// must be in range. A finite float that is too large for f16 becomes ±65504.
    pub fn convert(&self, to: ElementType) -> Result<Self> {
        let (from, dtype) = (self.element_type(), to.on_device());
        let data = match self {
            _ if from == to => return Ok(self.clone()),
            _ if to == ElementType::F64 => return Ok(Self::F64(self.to_f64())),
            _ if dtype.is_narrow() => return Ok(self.to_device(dtype.working())?.narrowed(dtype)?.into()),
            Self::F64(array) => Data::from(array.mapv(|value| within(dtype, value) as f32)),
            Self::Device(data) => data.widened(),
        };
        if let (Self::F64(wide), DType::F32) = (self, dtype) {
            let too_large = wide.iter().find(|&&value| value.is_finite() && (value as f32).is_infinite());
            too_large
                .into_iter()
                .for_each(|value| tracing::warn!("{value:e} is too large for f32, and becomes infinite"));
        }
        // A fill stays a fill.
        let stored = data.as_splat().unwrap_or_else(|| data.clone());
        let converted: Data = match integers(&stored) {
            Some(values) if !dtype.is_float() => from_integers(&values, dtype)?,
            values => {
                ensure!(dtype.is_float(), "array", "holds {from}, which cannot stand for {to}");
                let values = values.map_or_else(
                    || floats(&stored),
                    |values| values.into_iter().map(|value| value as f32).collect(),
                );
                if dtype == DType::F16 { halves(&values).into() } else { values.into() }
            }
        };
        Ok(Self::Device(if converted.len() == 1 {
            converted.splat(data.shape())
        } else {
            converted.reshape(data.shape())
        }?))
    }

    /// The positions `rows` of the first dimension, in that order.
    #[doc(hidden)]
    pub fn rows(&self, rows: &[usize]) -> Result<Self> {
        let shape = self.shape();
        let count = self.shape().first().copied();
        ensure!(
            count.is_some_and(|count| rows.iter().all(|&row| row < count)),
            format!("array of shape {shape:?}"),
            "has no such rows"
        );
        let data = match self {
            Self::Device(data) => data,
            Self::F64(array) => return Ok(array.select(ndarray::Axis(0), rows).into()),
        };
        let bytes = data.to_bytes();
        let width = shape[1..].iter().product::<usize>() * data.dtype().size();
        let picked = rows.iter().map(|row| &bytes[row * width..][..width]).collect::<Vec<_>>().concat();
        Ok(Data::from_bytes(data.dtype(), &[&[rows.len()], &shape[1..]].concat(), picked)?.into())
    }

    /// These rows and then those of `other`, which has the same type.
    pub(crate) fn followed_by(&self, other: &Self) -> Result<Self> {
        let mut shape = self.shape().to_vec();
        shape[0] += other.shape()[0];
        let bytes = [self.to_bytes(), other.to_bytes()].concat();
        from_bytes(self.element_type(), &shape, bytes.into())
    }

    pub(crate) fn len(&self) -> usize {
        self.shape().iter().product()
    }

    pub(crate) fn byte_len(&self) -> u64 {
        self.len() as u64 * self.element_type().size() as u64
    }

    pub(crate) fn is_float(&self) -> bool {
        self.element_type().on_device().is_real()
    }

    /// The first element that `is_wanted`. A fill may claim any size, so it is looked at once.
    pub(crate) fn find(&self, is_wanted: impl Fn(f64) -> bool) -> Option<f64> {
        let data = match self {
            Self::Device(data) => data.as_splat().unwrap_or_else(|| data.clone()),
            Self::F64(array) => return array.iter().copied().find(|&value| is_wanted(value)),
        };
        if data.dtype() != DType::F32 {
            return Self::from(data).to_f64().into_iter().find(|&value| is_wanted(value));
        }
        let bytes = data.to_bytes();
        bytes
            .as_chunks()
            .0
            .iter()
            .map(|&bytes| f32::from_ne_bytes(bytes).into())
            .find(|&value| is_wanted(value))
    }

    pub(crate) fn reshape(&self, shape: &[usize]) -> Result<Self> {
        match self {
            Self::Device(data) => Ok(data.reshape(shape)?.into()),
            Self::F64(array) => Ok(array
                .to_shape(shape)
                .map_err(|error| Error::invalid("reshape", error))?
                .into_owned()
                .into()),
        }
    }

    /// As [`convert`](Self::convert), in the form that the device takes.
    #[doc(hidden)]
    pub fn to_device(&self, dtype: DType) -> Result<Data> {
        match self.convert(dtype.into())? {
            Self::Device(data) => Ok(data),
            doubles => Ok(Data::from_bytes(dtype, doubles.shape(), doubles.to_bytes())?),
        }
    }
}

pub(crate) fn from_bytes(element_type: ElementType, shape: &[usize], bytes: Bytes) -> Result<Array> {
    let needed = checked_len(shape)? * element_type.size();
    let held = bytes.len();
    ensure!(needed == held, format!("{element_type}{shape:?}"), "needs {needed} bytes but has {held}");
    Ok(match element_type {
        ElementType::Device(dtype) => Data::from_bytes(dtype, shape, bytes)?.into(),
        ElementType::F64 => ArrayD::from_shape_vec(shape, bytemuck::pod_collect_to_vec::<_, f64>(&bytes))
            .expect("the size was checked")
            .into(),
    })
}

/// `value`, unless it is finite and too large for a `dtype` of f16.
fn within(dtype: DType, value: f64) -> f64 {
    if dtype == DType::F16 && value.is_finite() {
        value.clamp(f16::MIN.into(), f16::MAX.into())
    } else {
        value
    }
}

/// The elements of an array of floats.
fn floats(data: &Data) -> Vec<f32> {
    let widened = |halves: Vec<f16>| {
        let mut floats = vec![0.0; halves.len()];
        InstructionSet::default().widen(&halves, &mut floats);
        floats
    };
    data.to_vec().or_else(|_| data.to_vec().map(widened)).unwrap_or_default()
}

fn halves(floats: &[f32]) -> Vec<f16> {
    let mut halves = vec![f16::ZERO; floats.len()];
    if !InstructionSet::default().narrow(floats, &mut halves) {
        for (half, &float) in halves.iter_mut().zip(floats).filter(|(half, _)| half.is_infinite()) {
            *half = f16::from_f32(within(DType::F16, float.into()) as f32);
        }
    }
    halves
}

/// The elements, unless they are floats or of a narrow format.
pub(crate) fn integers(data: &Data) -> Option<Vec<i128>> {
    fn widened<T: Element + Into<i128>>(data: &Data) -> Option<Vec<i128>> {
        (data.dtype() == T::DTYPE)
            .then(|| data.to_vec::<T>().unwrap_or_default().into_iter().map(T::into).collect())
    }
    [
        widened::<bool>,
        widened::<i8>,
        widened::<i16>,
        widened::<i32>,
        widened::<i64>,
        widened::<u8>,
        widened::<u16>,
        widened::<u32>,
        widened::<u64>,
    ]
    .into_iter()
    .find_map(|widened| widened(data))
}

pub(crate) fn from_integers(values: &[i128], dtype: DType) -> Result<Data> {
    fn narrowed<T: Element>(values: &[i128], narrow: impl Fn(i128) -> Option<T>) -> Result<Data> {
        let narrow = |&value: &i128| {
            narrow(value).ok_or_else(|| {
                Error::invalid("array", format!("holds {value}, which is not a value of {}", T::DTYPE))
            })
        };
        values.iter().map(narrow).collect::<Result<Vec<T>>>().map(Data::from)
    }
    match dtype {
        DType::Bool => narrowed(values, |value| matches!(value, 0 | 1).then_some(value == 1)),
        DType::I8 => narrowed(values, |value| i8::try_from(value).ok()),
        DType::I16 => narrowed(values, |value| i16::try_from(value).ok()),
        DType::I32 => narrowed(values, |value| i32::try_from(value).ok()),
        DType::U8 => narrowed(values, |value| u8::try_from(value).ok()),
        DType::U16 => narrowed(values, |value| u16::try_from(value).ok()),
        DType::U32 => narrowed(values, |value| u32::try_from(value).ok()),
        DType::U64 => narrowed(values, |value| u64::try_from(value).ok()),
        _ => narrowed(values, |value| i64::try_from(value).ok()),
    }
}

impl From<Data> for Array {
    fn from(data: Data) -> Self {
        data.to_doubles().map_or(Self::Device(data), Self::F64)
    }
}

impl<D: Dimension> From<ndarray::Array<f64, D>> for Array {
    fn from(array: ndarray::Array<f64, D>) -> Self {
        Self::F64(array.into_dyn())
    }
}

macro_rules! from_ndarray {
    ($($element:ty),*) => {$(
        impl<D: Dimension> From<ndarray::Array<$element, D>> for Array {
            fn from(array: ndarray::Array<$element, D>) -> Self {
                Self::Device(array.into())
            }
        }
    )*};
}

from_ndarray!(f32, f16, bool, i8, i16, i32, i64, u8, u16, u32, u64);

impl<T> From<Vec<T>> for Array
where
    ndarray::Array1<T>: Into<Self>,
{
    fn from(elements: Vec<T>) -> Self {
        ndarray::Array1::from(elements).into()
    }
}

impl<T: Clone, D: Dimension> From<ndarray::ArrayView<'_, T, D>> for Array
where
    ndarray::Array<T, D>: Into<Self>,
{
    fn from(view: ndarray::ArrayView<'_, T, D>) -> Self {
        view.to_owned().into()
    }
}

/// Arrays as a session returns them, in the form in which one takes them.
pub fn as_inputs(arrays: &[(String, Array)]) -> Vec<(&str, Array)> {
    arrays.iter().map(|(name, array)| (&**name, array.clone())).collect()
}
