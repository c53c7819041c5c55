//! Half precision as the hardware does it. Codelets compute in f32 and round through a [`HalfUnit`].

use std::hint::select_unpredictable;

use half::f16;

use crate::InstructionSet;
use crate::scratch::Scratch;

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
        let is_finite = match self.rounding {
            Rounding::NearestEven => self.instructions.narrow(from, to),
            Rounding::Stochastic => self.instructions.narrow(&self.rounded_at_random(from), to),
        };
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

    fn rounded_at_random(&mut self, values: &[f32]) -> Scratch<f32> {
        let mut rounded = Scratch::new(values.len());
        let mut state = self.random_state;
        self.random_state = self.instructions.vectorize(
            #[inline(always)]
            || {
                for (rounded, &value) in rounded.iter_mut().zip(values) {
                    state = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
                    *rounded = round_at_random(value, scramble(state));
                }
                state
            },
        );
        rounded
    }
}

/// One of the two halves around `value`, the nearer being likelier. A value beyond their range stays as it is.
#[inline(always)]
fn round_at_random(value: f32, random: u64) -> f32 {
    const RANGE: std::ops::Range<f32> = 1.0 / (1 << 25) as f32..65536.0;
    let power_of_two = |exponent: i64| f64::from_bits(((exponent + 1023) as u64) << 52);
    let magnitude = value.abs();
    let spacing = (i64::from(magnitude.to_bits() >> 23) - 127).max(-14) - 10;
    let noise = f64::from((random >> 40) as i32) * power_of_two(-24);
    let rounded = (f64::from(magnitude) * power_of_two(-spacing) + noise).floor() * power_of_two(spacing);
    select_unpredictable(RANGE.contains(&magnitude), (rounded as f32).copysign(value), value)
}
