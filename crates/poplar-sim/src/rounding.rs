//! Half precision as the hardware does it. Codelets compute in f32 and round through a [`HalfUnit`].

use half::f16;

use crate::InstructionSet;

/// The only NaN that the hardware produces.
const QUIET_NAN: f16 = f16::from_bits(0x7ECE);

/// What a half-precision result becomes when it is too large.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HalfOverflow {
    /// ±65504, as on the hardware by default.
    #[default]
    Saturate,
    /// NaN, as on the hardware with NaN-on-overflow.
    #[doc(alias = "nanOverflowMode")]
    Nan,
    /// Infinity, as IEEE 754 and other runtimes have it. The hardware has no such mode.
    Infinity,
    /// ±65504, but an infinite operand or result stays infinite, as it would in f32. The hardware has no such mode.
    SaturateFinite,
}

impl HalfOverflow {
    fn has_infinities(self) -> bool {
        matches!(self, Self::Infinity | Self::SaturateFinite)
    }
}

/// How results are rounded to half precision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rounding {
    /// To the nearest value, and to the even one on a tie.
    #[default]
    NearestEven,
    /// Up or down at random, so that the result is right on average.
    Stochastic,
}

/// One vertex's converter between f32 and f16, set to the engine's modes.
#[derive(Debug)]
pub struct HalfUnit {
    overflow: HalfOverflow,
    rounding: Rounding,
    random_state: u64,
    overflowed: bool,
    pub(crate) instructions: InstructionSet,
}

/// The SplitMix64 finaliser.
#[inline]
pub fn scramble(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ (bits >> 31)
}

impl HalfUnit {
    pub(crate) fn new(
        overflow: HalfOverflow,
        rounding: Rounding,
        seed: u64,
        instructions: InstructionSet,
    ) -> Self {
        Self { overflow, rounding, random_state: seed, overflowed: false, instructions }
    }

    pub(crate) fn overflowed(&self) -> bool {
        self.overflowed
    }

    /// Widens operands of arithmetic, for which the hardware takes an infinity as NaN.
    ///
    /// # Panics
    /// If the lengths differ.
    pub fn widen(&self, from: &[f16], to: &mut [f32]) {
        if !self.instructions.widen(from, to) {
            self.reject_infinities(to);
        }
    }

    /// Turns infinities into NaN, as half arithmetic and casts to half do, unless the mode has infinities.
    pub fn reject_infinities(&self, values: &mut [f32]) {
        if !self.overflow.has_infinities() {
            for value in values {
                *value = if value.is_infinite() { f32::NAN } else { *value };
            }
        }
    }

    /// Rounds results of arithmetic. An infinity counts as an overflow, unless the mode has infinities.
    ///
    /// # Panics
    /// If the lengths differ.
    pub fn narrow(&mut self, from: &[f32], to: &mut [f16]) {
        let mut is_finite = self.instructions.narrow(from, to);
        if self.rounding == Rounding::Stochastic {
            for (&value, rounded) in from.iter().zip(&mut *to) {
                *rounded = self.round_at_random(value);
            }
            is_finite = to.iter().all(|value| value.is_finite());
        }
        if is_finite {
            return;
        }
        for (value, rounded) in from.iter().zip(to).filter(|(_, rounded)| !rounded.is_finite()) {
            self.overflowed |=
                if self.overflow.has_infinities() { value.is_finite() } else { !value.is_nan() };
            *rounded = match self.overflow {
                _ if value.is_nan() => QUIET_NAN,
                HalfOverflow::SaturateFinite if value.is_infinite() => *rounded,
                HalfOverflow::Saturate | HalfOverflow::SaturateFinite => f16::MAX.copysign(*rounded),
                HalfOverflow::Nan => QUIET_NAN,
                HalfOverflow::Infinity => *rounded,
            };
        }
    }

    /// Rounds as [`narrow`](Self::narrow) does, but leaves the results in f32. Says whether all are finite.
    #[inline]
    pub fn round(&mut self, values: &mut [f32]) -> bool {
        let is_plain = self.rounding == Rounding::NearestEven;
        let done = if is_plain { self.instructions.round_leading(values) } else { 0 };
        done == values.len() || self.round_through_halves(&mut values[done..])
    }

    fn round_through_halves(&mut self, values: &mut [f32]) -> bool {
        let mut halves = [f16::ZERO; 256];
        let mut are_finite = true;
        for chunk in values.chunks_mut(halves.len()) {
            let halves = &mut halves[..chunk.len()];
            self.narrow(chunk, halves);
            are_finite &= self.instructions.widen(halves, chunk);
        }
        are_finite
    }

    fn round_at_random(&mut self, value: f32) -> f16 {
        self.random_state = self.random_state.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let magnitude = value.abs();
        if !(2.0_f32.powi(-25)..65536.0).contains(&magnitude) {
            return f16::from_f32(value);
        }
        let exponent = ((magnitude.to_bits() >> 23) as i32 - 127).max(-14);
        let spacing = 2.0_f64.powi(exponent - 10);
        let noise = (scramble(self.random_state) >> 40) as f64 / f64::from(1 << 24);
        let rounded = (f64::from(magnitude) / spacing + noise).floor() * spacing;
        f16::from_f32((rounded as f32).copysign(value))
    }
}
