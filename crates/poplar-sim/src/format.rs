//! The table of number formats, and the conversions that follow from it.

use std::sync::OnceLock;

use crate::DType;

/// One row of the table.
#[derive(Clone, Copy)]
pub(crate) struct Format {
    pub bits: u32,
    pub kind: Kind,
    /// The type in which arithmetic on it is done.
    pub working: DType,
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Bool,
    Unsigned,
    Signed,
    /// A sign, an exponent with this bias, and so many bits of fraction.
    Float {
        bias: i32,
        fraction: u32,
        ends: Ends,
    },
    /// Two to the power of the code less 127. The last code is NaN.
    Power,
    /// The value of each code.
    Listed(&'static [f32; 16]),
}

/// What a float format has beyond its finite numbers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ends {
    /// The last exponent has the infinities and NaNs.
    Ieee,
    /// The last code of each sign is NaN.
    LastIsNan,
    /// NaN takes the place of -0.
    MinusZeroIsNan,
    /// Every code is a number.
    Nothing,
}

/// The quantiles of a normal distribution that QLoRA chose.
const NORMAL_FLOATS: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];
const BNB_FLOATS: [f32; 16] = [
    0.0,
    1.0 / 192.0,
    2.0 / 3.0,
    1.0,
    1.0 / 3.0,
    0.5,
    1.0 / 6.0,
    0.25,
    -0.0,
    -1.0 / 192.0,
    -2.0 / 3.0,
    -1.0,
    -1.0 / 3.0,
    -0.5,
    -1.0 / 6.0,
    -0.25,
];

const fn float(bias: i32, fraction: u32, ends: Ends) -> Kind {
    Kind::Float { bias, fraction, ends }
}

impl DType {
    #[inline(always)]
    pub(crate) const fn format(self) -> Format {
        let (bits, kind, working) = match self {
            Self::F64 => (64, float(1023, 52, Ends::Ieee), self),
            Self::F32 => (32, float(127, 23, Ends::Ieee), self),
            Self::F16 => (16, float(15, 10, Ends::Ieee), self),
            Self::BF16 => (16, float(127, 7, Ends::Ieee), Self::F32),
            Self::F8E4M3FN => (8, float(7, 3, Ends::LastIsNan), Self::F32),
            Self::F8E4M3FNUZ => (8, float(8, 3, Ends::MinusZeroIsNan), Self::F32),
            Self::F8E5M2 => (8, float(15, 2, Ends::Ieee), Self::F32),
            Self::F8E5M2FNUZ => (8, float(16, 2, Ends::MinusZeroIsNan), Self::F32),
            Self::F8E8M0 => (8, Kind::Power, Self::F32),
            Self::F4E2M1 => (4, float(1, 1, Ends::Nothing), Self::F32),
            Self::NF4 => (4, Kind::Listed(&NORMAL_FLOATS), Self::F32),
            Self::FP4 => (4, Kind::Listed(&BNB_FLOATS), Self::F32),
            Self::Bool => (8, Kind::Bool, self),
            Self::I64 => (64, Kind::Signed, self),
            Self::I32 => (32, Kind::Signed, self),
            Self::I16 => (16, Kind::Signed, self),
            Self::I8 => (8, Kind::Signed, self),
            Self::I4 => (4, Kind::Signed, Self::I8),
            Self::I2 => (2, Kind::Signed, Self::I8),
            Self::U64 => (64, Kind::Unsigned, self),
            Self::U32 => (32, Kind::Unsigned, self),
            Self::U16 => (16, Kind::Unsigned, self),
            Self::U8 => (8, Kind::Unsigned, self),
            Self::U4 => (4, Kind::Unsigned, Self::U8),
            Self::U2 => (2, Kind::Unsigned, Self::U8),
        };
        Format { bits, kind, working }
    }
}

/// How a number becomes one of a [narrow](DType::is_narrow) format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Narrowing {
    /// Whether a float beyond the range becomes the largest. Otherwise it becomes infinite, or NaN where the format has
    /// no infinity. Integers always wrap.
    pub saturates: bool,
    /// Which power of two [`DType::F8E8M0`] takes. Other floats round to the nearest, and to the even one on a tie.
    pub power: PowerRounding,
}

/// Which of the two nearest powers of two a number becomes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PowerRounding {
    /// The greater.
    Up,
    /// The lesser.
    Down,
    /// The nearer, and the greater on a tie.
    Nearest,
}

impl Narrowing {
    /// What ONNX does unless it is told otherwise: only floats of a byte or less saturate.
    pub const fn usual(dtype: DType) -> Self {
        Self { saturates: dtype.size() == 1, power: PowerRounding::Up }
    }
}

/// A narrow format, whose elements are codes of at most 16 bits.
#[derive(Clone, Copy)]
pub struct Codec(Format, DType);

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

fn exponent_of(magnitude: f64) -> i32 {
    (magnitude.to_bits() >> 52) as i32 - 1023
}

impl Codec {
    /// That of `dtype`, if it is [narrow](DType::is_narrow).
    #[inline]
    pub fn of(dtype: DType) -> Option<Self> {
        dtype.is_narrow().then_some(Self(dtype.format(), dtype))
    }

    /// The value of every code. Each is exact in f32.
    pub fn values(self) -> &'static [f32] {
        static TABLES: [OnceLock<Vec<f32>>; 32] = [const { OnceLock::new() }; 32];
        // A byte may have stray bits above a shorter code.
        let codes = 0..1_u32 << (8 * self.1.size());
        TABLES[self.1 as usize]
            .get_or_init(|| codes.map(|code| self.decode(code & self.mask()) as f32).collect())
    }

    /// The least and the greatest finite value.
    pub fn range(self) -> (f32, f32) {
        let finite = || self.values().iter().copied().filter(|value| value.is_finite());
        (finite().fold(f32::MAX, f32::min), finite().fold(f32::MIN, f32::max))
    }

    /// The bits that a code has.
    pub fn mask(self) -> u32 {
        (1 << self.0.bits) - 1
    }

    fn sign_bit(self) -> u32 {
        1 << (self.0.bits - 1)
    }

    /// The code of the greatest finite float.
    fn last_finite(self, fraction: u32, ends: Ends) -> u32 {
        let last = self.sign_bit() - 1;
        match ends {
            Ends::Ieee => last - (1 << fraction),
            Ends::LastIsNan => last - 1,
            Ends::MinusZeroIsNan | Ends::Nothing => last,
        }
    }

    fn decode(self, code: u32) -> f64 {
        let is_negative = code & self.sign_bit() != 0;
        let (bias, fraction, ends) = match self.0.kind {
            Kind::Signed if is_negative => return f64::from(code) - f64::from(self.mask() + 1),
            Kind::Signed | Kind::Unsigned | Kind::Bool => return code.into(),
            Kind::Power if code == self.mask() => return f64::NAN,
            Kind::Power => return power_of_two(code as i32 - 127),
            Kind::Listed(values) => return values[code as usize].into(),
            Kind::Float { bias, fraction, ends } => (bias, fraction, ends),
        };
        let unsigned = code & !self.sign_bit();
        let last = self.last_finite(fraction, ends);
        let magnitude = if ends == Ends::Ieee && unsigned == last + 1 {
            f64::INFINITY
        } else if unsigned > last || (ends == Ends::MinusZeroIsNan && code == self.sign_bit()) {
            f64::NAN
        } else {
            let exponent = (unsigned >> fraction).max(1);
            let significand = unsigned - ((exponent - 1) << fraction);
            f64::from(significand) * power_of_two(exponent as i32 - bias - fraction as i32)
        };
        if is_negative { -magnitude } else { magnitude }
    }

    /// The code for `value`. A float is cut towards zero to make an integer.
    #[inline]
    pub fn encode(self, value: f64, narrowing: Narrowing) -> u32 {
        match self.0.kind {
            Kind::Signed | Kind::Unsigned | Kind::Bool => value as i64 as u32 & self.mask(),
            Kind::Power => self.encode_power(value.abs(), narrowing),
            Kind::Float { bias, fraction, ends } => {
                self.encode_float(value, bias, fraction, ends, narrowing.saturates)
            }
            Kind::Listed(values) => {
                let distance =
                    |code: &u32| (f64::from(values[*code as usize]) - value.clamp(-1.0, 1.0)).abs();
                (0..16).min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or(0)
            }
        }
    }

    #[inline]
    fn encode_float(self, value: f64, bias: i32, fraction: u32, ends: Ends, saturates: bool) -> u32 {
        let sign = if value.is_sign_negative() { self.sign_bit() } else { 0 };
        let nan = match ends {
            Ends::Ieee | Ends::LastIsNan => sign | (self.sign_bit() - 1),
            Ends::MinusZeroIsNan | Ends::Nothing => self.sign_bit(),
        };
        if value.is_nan() {
            return nan;
        }
        // Beyond this every narrow format has overflowed.
        let magnitude = value.abs().min(power_of_two(200));
        let exponent = exponent_of(magnitude).max(1 - bias);
        let significand = (magnitude * power_of_two(fraction as i32 - exponent)).round_ties_even() as u32;
        // A significand that is rounded up to the next power of two carries into the exponent.
        let unsigned = (((exponent + bias - 1) as u32) << fraction) + significand;
        let last = self.last_finite(fraction, ends);
        match ends {
            Ends::MinusZeroIsNan if unsigned == 0 => 0,
            _ if unsigned <= last => sign | unsigned,
            _ if saturates || ends == Ends::Nothing => sign | last,
            Ends::Ieee => sign | (last + 1),
            _ => nan,
        }
    }

    fn encode_power(self, magnitude: f64, narrowing: Narrowing) -> u32 {
        let below = exponent_of(magnitude);
        let goes_up = match narrowing.power {
            PowerRounding::Up => magnitude > power_of_two(below),
            PowerRounding::Down => false,
            PowerRounding::Nearest => magnitude >= 1.5 * power_of_two(below),
        };
        let code = below + i32::from(goes_up) + 127;
        let within = code.clamp(0, 254);
        if magnitude.is_nan() || (code != within && !narrowing.saturates) {
            self.mask()
        } else {
            within as u32
        }
    }
}
