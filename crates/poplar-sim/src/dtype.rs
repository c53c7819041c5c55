//! Element types.

use std::fmt;

use half::f16;

use crate::format::Kind;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// A single-precision float.
    F32,
    /// A half-precision float.
    F16,
    /// One byte that holds 0 or 1. A codelet sees it as `u8`.
    Bool,
    /// A signed integer of 8 bits.
    I8,
    /// A signed integer of 16 bits.
    I16,
    /// A signed integer of 32 bits.
    I32,
    /// A signed integer of 64 bits.
    I64,
    /// An unsigned integer of 8 bits.
    U8,
    /// An unsigned integer of 16 bits.
    U16,
    /// An unsigned integer of 32 bits.
    U32,
    /// An unsigned integer of 64 bits.
    U64,
    /// A double-precision float, which a tile computes in software. A codelet sees its bits as `u64`.
    F64,
    /// bfloat16: the range of f32, with 8 significant bits.
    BF16,
    /// A float of 8 bits up to 448.
    F8E4M3FN,
    /// A float of 8 bits up to 240, with no -0. It is the IPU's format 1.4.3.
    F8E4M3FNUZ,
    /// A float of 8 bits up to 57,344, with infinities.
    F8E5M2,
    /// A float of 8 bits up to 57,344, with no -0. It is the IPU's format 1.5.2.
    F8E5M2FNUZ,
    /// A power of two in 8 bits.
    F8E8M0,
    /// A float of 4 bits up to 6.
    F4E2M1,
    /// The 16 numbers from -1 to 1 that bitsandbytes calls NF4.
    NF4,
    /// The 16 numbers from -1 to 1 that bitsandbytes calls FP4.
    FP4,
    /// A signed integer of 4 bits.
    I4,
    /// An unsigned integer of 4 bits.
    U4,
    /// A signed integer of 2 bits.
    I2,
    /// An unsigned integer of 2 bits.
    U2,
}

impl DType {
    /// Bytes per element. A tile addresses nothing smaller, so shorter codes that share a byte are held as `U8`.
    #[inline]
    pub const fn size(self) -> usize {
        self.bits().div_ceil(8)
    }

    /// The bits that an element needs.
    #[inline]
    pub const fn bits(self) -> usize {
        self.format().bits as usize
    }

    /// Whether this is `F32` or `F16`, which the floating-point unit computes in.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16)
    }

    /// Whether this is a floating-point format of any size.
    #[inline]
    pub const fn is_real(self) -> bool {
        !matches!(self.format().kind, Kind::Bool | Kind::Signed | Kind::Unsigned)
    }

    /// Whether this is a signed or unsigned integer of at least a byte. `Bool` is not.
    #[inline]
    pub const fn is_integer(self) -> bool {
        matches!(self.format().kind, Kind::Signed | Kind::Unsigned) && !self.is_narrow()
    }

    /// Whether this is a format that can be moved and cast, but has no arithmetic. A codelet sees its codes as `u8` or
    /// `u16`, which a [`Codec`](crate::Codec) reads.
    #[inline]
    pub const fn is_narrow(self) -> bool {
        self.working() as u8 != self as u8
    }

    /// Whether this is one of the two formats that an IPU with fp8 units has.
    pub const fn is_ipu_fp8(self) -> bool {
        matches!(self, Self::F8E4M3FNUZ | Self::F8E5M2FNUZ)
    }

    /// The type in which arithmetic on these elements is done. It holds them all exactly.
    #[inline]
    pub const fn working(self) -> Self {
        self.format().working
    }

    /// Refuses a narrow format on behalf of the operation `place`.
    pub fn check_arithmetic(self, place: &str) -> crate::Result<()> {
        crate::ensure!(!self.is_narrow(), place, "cannot compute in {self}; cast it to {}", self.working());
        Ok(())
    }

    /// The unsigned type of the same size if this is one with no [`Element`], and otherwise this.
    #[inline]
    pub const fn carrier(self) -> Self {
        match self {
            Self::F64 => Self::U64,
            Self::BF16 => Self::U16,
            _ if self.is_narrow() => Self::U8,
            _ => self,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that corresponds to a [`DType`]. `f64` is none, so that a plain literal such as `1.0` is an f32.
pub trait Element: sealed::Sealed + bytemuck::NoUninit + PartialEq + fmt::Debug + Send + Sync {
    /// The corresponding element type.
    const DTYPE: DType;

    /// The element that `bytes` hold, in the host's order.
    ///
    /// # Panics
    /// If they are not as many as an element has.
    fn from_bytes(bytes: &[u8]) -> Self;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;

            #[inline]
            fn from_bytes(bytes: &[u8]) -> Self {
                bytemuck::pod_read_unaligned(bytes)
            }
        }
    )*};
}

elements!(f32 => F32, f16 => F16, i8 => I8, i16 => I16, i32 => I32, i64 => I64);
elements!(u8 => U8, u16 => U16, u32 => U32, u64 => U64);

impl sealed::Sealed for bool {}
impl Element for bool {
    const DTYPE: DType = DType::Bool;

    #[inline]
    fn from_bytes(bytes: &[u8]) -> Self {
        bytes[0] != 0
    }
}

/// Evaluates `$body` with `$T` naming the Rust type of the [carrier](DType::carrier) of `$dtype`.
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_element!(@ $dtype, $T, $body, F32 f32, F16 $crate::half::f16, Bool bool, I8 i8, I16 i16,
            I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64)
    };
    (@ $dtype:expr, $T:ident, $body:expr, $($name:ident $rust:ty),*) => {
        match $crate::DType::carrier($dtype) {
            $($crate::DType::$name => {
                type $T = $rust;
                $body
            })*
            #[allow(unreachable_patterns)]
            _ => unreachable!("every element type is listed"),
        }
    };
}
