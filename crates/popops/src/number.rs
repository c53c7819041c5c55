//! Lets a codelet whose speed matters less be written once for every element type.

use std::cmp::Ordering;
use std::hint::select_unpredictable;

use poplar_sim::half::f16;
use poplar_sim::half::slice::HalfFloatSliceExt;
use poplar_sim::kit::integers::{exact, limits, store_integers, widened};
use poplar_sim::{DType, HalfUnit};

use crate::ReduceOp;

/// `f32`, which stands for f16 too, `f64`, or `i128`, which stands for bools and integers.
pub trait Number: Copy + PartialOrd {
    /// The elements in `bytes`. Unlike in arithmetic, a half infinity stays one.
    fn load(dtype: DType, bytes: &[u8]) -> Vec<Self>;

    /// The reverse of [`load`](Self::load). A finite value is rounded by `half`, and an integer wraps.
    fn store(dtype: DType, values: &[Self], bytes: &mut [u8], half: &mut HalfUnit);

    /// What `op` makes of no elements of `dtype`.
    fn identity(op: ReduceOp, dtype: DType) -> Self;

    /// One step of a reduction. That of a mean is a sum.
    fn combine(self, op: ReduceOp, other: Self) -> Self;

    /// A total order, in which NaN is the greatest and the two zeros are equal.
    fn order(self, other: Self) -> Ordering;
}

/// Evaluates `$body` with `$N` naming the [`Number`] that stands for `$dtype`.
macro_rules! with_number {
    ($dtype:expr, $N:ident => $body:expr) => {
        match $dtype {
            poplar_sim::DType::F32 | poplar_sim::DType::F16 => {
                type $N = f32;
                $body
            }
            poplar_sim::DType::F64 => {
                type $N = f64;
                $body
            }
            _ => {
                type $N = i128;
                $body
            }
        }
    };
}
pub(crate) use with_number;

macro_rules! float_arithmetic {
    () => {
        #[inline]
        fn identity(op: ReduceOp, _: DType) -> Self {
            match op {
                ReduceOp::Sum | ReduceOp::Mean => 0.0,
                ReduceOp::Product => 1.0,
                ReduceOp::Max => Self::NEG_INFINITY,
                ReduceOp::Min => Self::INFINITY,
            }
        }

        #[inline(always)]
        fn combine(self, op: ReduceOp, other: Self) -> Self {
            match op {
                ReduceOp::Sum | ReduceOp::Mean => self + other,
                ReduceOp::Product => self * other,
                ReduceOp::Max => select_unpredictable((self > other) | self.is_nan(), self, other),
                ReduceOp::Min => select_unpredictable((self < other) | self.is_nan(), self, other),
            }
        }

        #[inline]
        fn order(self, other: Self) -> Ordering {
            self.partial_cmp(&other).unwrap_or_else(|| self.is_nan().cmp(&other.is_nan()))
        }
    };
}

impl Number for f32 {
    fn load(dtype: DType, bytes: &[u8]) -> Vec<Self> {
        match dtype {
            _ if bytes.is_empty() => Vec::new(),
            DType::F16 => bytemuck::cast_slice::<_, f16>(bytes).to_f32_vec(),
            _ => bytemuck::cast_slice(bytes).to_vec(),
        }
    }

    fn store(dtype: DType, values: &[Self], bytes: &mut [u8], half: &mut HalfUnit) {
        if dtype == DType::F32 || bytes.is_empty() {
            return bytes.copy_from_slice(bytemuck::cast_slice(values));
        }
        let halves = bytemuck::cast_slice_mut(bytes);
        let finite: Vec<_> =
            values.iter().map(|&value| if value.is_infinite() { 0.0 } else { value }).collect();
        half.narrow(&finite, halves);
        for (half, &value) in halves.iter_mut().zip(values).filter(|(_, value)| value.is_infinite()) {
            *half = f16::from_f32(value);
        }
    }

    float_arithmetic!();
}

impl Number for f64 {
    fn load(_: DType, bytes: &[u8]) -> Vec<Self> {
        bytemuck::pod_collect_to_vec(bytes)
    }

    fn store(_: DType, values: &[Self], bytes: &mut [u8], _: &mut HalfUnit) {
        bytes.copy_from_slice(bytemuck::cast_slice(values));
    }

    float_arithmetic!();
}

impl Number for i128 {
    fn load(dtype: DType, bytes: &[u8]) -> Vec<Self> {
        widened(dtype, bytes).iter().map(|&value| exact(dtype, value)).collect()
    }

    fn store(dtype: DType, values: &[Self], bytes: &mut [u8], _: &mut HalfUnit) {
        let low_bits = |&value: &Self| if dtype == DType::Bool { (value != 0).into() } else { value as i64 };
        store_integers(dtype, &values.iter().map(low_bits).collect::<Vec<_>>(), bytes);
    }

    fn identity(op: ReduceOp, dtype: DType) -> Self {
        match op {
            ReduceOp::Sum | ReduceOp::Mean => 0,
            ReduceOp::Product => 1,
            ReduceOp::Max => limits(dtype).0,
            ReduceOp::Min => limits(dtype).1,
        }
    }

    #[inline]
    fn combine(self, op: ReduceOp, other: Self) -> Self {
        match op {
            ReduceOp::Sum | ReduceOp::Mean => self.wrapping_add(other),
            ReduceOp::Product => self.wrapping_mul(other),
            ReduceOp::Max => self.max(other),
            ReduceOp::Min => self.min(other),
        }
    }

    #[inline]
    fn order(self, other: Self) -> Ordering {
        self.cmp(&other)
    }
}
