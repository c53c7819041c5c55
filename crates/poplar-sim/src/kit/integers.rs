//! Lets a codelet be written once, in i64, for bools and all integer types. A u64 keeps its bits,
//! and so do an f64 and the code of a narrow format.
#![expect(clippy::unnecessary_cast, reason = "the same casts serve every type, i64 among them")]

use super::Scratch;
use crate::{Codec, DType, Fault};

/// Evaluates `$body` with `$T` naming the integer type that stores `$dtype`.
macro_rules! with_integer {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_integer!(@ $dtype, $T, $body, I8 i8, I16 i16, I32 i32, U16 u16, U32 u32, U8 u8, Bool u8)
    };
    (@ $dtype:expr, $T:ident, $body:expr, $($name:ident $rust:ty),*) => {
        match $dtype.carrier() {
            $(DType::$name => {
                type $T = $rust;
                $body
            })*
            _ => {
                type $T = i64;
                $body
            }
        }
    };
}

/// Widens the elements in `bytes`.
#[inline(always)]
pub fn load_integers(dtype: DType, bytes: &[u8], values: &mut [i64]) {
    with_integer!(dtype, T => {
        for (value, bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
            *value = T::from_ne_bytes(*bytes) as i64;
        }
    });
}

/// Stores the low bits of each value.
#[inline(always)]
pub fn store_integers(dtype: DType, values: &[i64], bytes: &mut [u8]) {
    with_integer!(dtype, T => {
        for (value, bytes) in values.iter().zip(bytes.as_chunks_mut().0) {
            *bytes = (*value as T).to_ne_bytes();
        }
    });
}

/// Wraps a value into the range of `dtype`.
#[inline]
pub fn wrap(dtype: DType, value: i64) -> i64 {
    with_integer!(dtype, T => value as T as i64)
}

/// The number that a widened element stands for.
#[inline]
pub fn exact(dtype: DType, value: i64) -> i128 {
    if dtype == DType::U64 { (value as u64).into() } else { value.into() }
}

/// The least and the greatest value of a type.
pub fn limits(dtype: DType) -> (i128, i128) {
    if let Some((least, greatest)) = Codec::of(dtype).map(Codec::range) {
        return (least as i128, greatest as i128);
    }
    match dtype {
        DType::Bool => (0, 1),
        DType::U64 => (0, u64::MAX.into()),
        _ => with_integer!(dtype, T => (T::MIN.into(), T::MAX.into())),
    }
}

/// An index as a position along an axis of `size`. A negative one counts from the end.
#[inline]
pub fn wrap_index(index: i128, size: i128) -> Result<i128, Fault> {
    if !(-size..size).contains(&index) {
        return Err(Fault::new(format!("index {index} is out of range for an axis of size {size}")));
    }
    Ok(if index < 0 { index + size } else { index })
}

/// A whole field, widened.
pub fn widened(dtype: DType, bytes: &[u8]) -> Scratch<i64> {
    let mut values = Scratch::new(bytes.len() / dtype.size());
    load_integers(dtype, bytes, &mut values);
    values
}
