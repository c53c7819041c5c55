//! Plain IEEE conversions of slices between f16 and f32. The `half` crate's make a call for every eight elements.
#![allow(unsafe_code)]

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::InstructionSet;

/// Conversions of whole vectors. Each says how many elements it did, all of which are finite as halves.
#[cfg(target_arch = "x86_64")]
macro_rules! conversions {
    ($module:ident, $features:literal, $lanes:literal, $widen:ident, $narrow:ident) => {
        mod $module {
            use std::arch::x86_64::*;

            use bytemuck::cast;
            use half::f16;

            /// In each lane, the bits of the largest magnitude so far. One test at the end is cheaper than one a vector.
            #[derive(Default)]
            struct Peaks([i16; $lanes]);

            impl Peaks {
                #[inline(always)]
                fn add(&mut self, halves: [i16; $lanes]) {
                    for (peak, half) in self.0.iter_mut().zip(halves) {
                        *peak = (half & i16::MAX).max(*peak);
                    }
                }

                #[inline(always)]
                fn are_finite(&self) -> bool {
                    self.0.iter().fold(true, |so_far, &peak| so_far & (peak < f16::INFINITY.to_bits() as i16))
                }
            }

            #[target_feature(enable = $features)]
            pub(super) fn widen(from: &[f16], to: &mut [f32]) -> usize {
                let from = from.as_chunks::<$lanes>().0;
                let mut peaks = Peaks::default();
                for (from, to) in from.iter().zip(to.as_chunks_mut::<$lanes>().0) {
                    peaks.add(cast(*from));
                    *to = cast($widen(cast(*from)));
                }
                if peaks.are_finite() { from.len() * $lanes } else { 0 }
            }

            #[target_feature(enable = $features)]
            pub(super) fn narrow(from: &[f32], to: &mut [f16]) -> usize {
                let from = from.as_chunks::<$lanes>().0;
                let mut peaks = Peaks::default();
                for (from, to) in from.iter().zip(to.as_chunks_mut::<$lanes>().0) {
                    *to = cast($narrow::<_MM_FROUND_TO_NEAREST_INT>(cast(*from)));
                    peaks.add(cast(*to));
                }
                if peaks.are_finite() { from.len() * $lanes } else { 0 }
            }

            /// It works in place, so it tests a few vectors before it writes them.
            #[target_feature(enable = $features)]
            pub(super) fn round(values: &mut [f32]) -> usize {
                let mut done = 0;
                for group in values.as_chunks_mut::<$lanes>().0.as_chunks_mut::<4>().0 {
                    let mut halves = [[0; $lanes]; 4];
                    let mut peaks = Peaks::default();
                    for (halves, values) in halves.iter_mut().zip(&*group) {
                        *halves = cast($narrow::<_MM_FROUND_TO_NEAREST_INT>(cast(*values)));
                        peaks.add(*halves);
                    }
                    if !peaks.are_finite() {
                        break;
                    }
                    for (values, halves) in group.iter_mut().zip(halves) {
                        *values = cast($widen(cast(halves)));
                    }
                    done += 4 * $lanes;
                }
                done
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
conversions!(avx2, "avx2,f16c", 8, _mm256_cvtph_ps, _mm256_cvtps_ph);
#[cfg(target_arch = "x86_64")]
conversions!(avx512, "avx512f", 16, _mm512_cvtph_ps, _mm512_cvtps_ph);

/// Calls one of the conversions above, if the host has them.
macro_rules! in_vectors {
    ($set:expr, $name:ident($($argument:expr),*)) => {
        match $set {
            // SAFETY: the host has the instructions.
            #[cfg(target_arch = "x86_64")]
            set @ InstructionSet::Avx512 if set.is_available() => unsafe { avx512::$name($($argument),*) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            set @ InstructionSet::Avx2 if set.is_available() => unsafe { avx2::$name($($argument),*) },
            _ => 0,
        }
    };
}

impl InstructionSet {
    /// Converts exactly, and says whether every value is finite. Unlike in arithmetic, an infinity stays one.
    ///
    /// # Panics
    /// If the lengths differ.
    #[inline]
    pub fn widen(self, from: &[f16], to: &mut [f32]) -> bool {
        assert_eq!(from.len(), to.len());
        let done = in_vectors!(self, widen(from, to));
        done == from.len() || {
            from[done..].convert_to_f32_slice(&mut to[done..]);
            from[done..].iter().all(|value| value.is_finite())
        }
    }

    /// Rounds to the nearest as IEEE 754 does, and says whether every result is finite.
    ///
    /// # Panics
    /// If the lengths differ.
    #[inline]
    pub fn narrow(self, from: &[f32], to: &mut [f16]) -> bool {
        assert_eq!(from.len(), to.len());
        let done = in_vectors!(self, narrow(from, to));
        done == from.len() || {
            to[done..].convert_from_f32_slice(&from[done..]);
            to[done..].iter().all(|value| value.is_finite())
        }
    }

    /// Rounds some leading values to the nearest half, all of them to a finite one, and says how many.
    #[inline]
    pub(crate) fn round_leading(self, values: &mut [f32]) -> usize {
        let _ = &values;
        in_vectors!(self, round(values))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(set: InstructionSet, halves: &[f16]) {
        let mut floats = vec![0.0; halves.len()];
        assert_eq!(set.widen(halves, &mut floats), halves.iter().all(|half| half.is_finite()));
        assert!(floats.iter().zip(halves).all(|(float, half)| float.to_bits() == half.to_f32().to_bits()));

        floats.iter_mut().for_each(|float| *float *= 1.0005);
        let expected: Vec<_> = floats.iter().map(|&float| f16::from_f32(float)).collect();
        let mut back = vec![f16::ZERO; halves.len()];
        assert_eq!(set.narrow(&floats, &mut back), expected.iter().all(|half| half.is_finite()));
        assert_eq!(back.reinterpret_cast(), expected.reinterpret_cast());

        let done = set.round_leading(&mut floats);
        assert!(
            floats[..done]
                .iter()
                .zip(&expected)
                .all(|(float, half)| half.is_finite() && *float == half.to_f32())
        );
    }

    #[test]
    fn every_half_converts_as_it_does_alone_at_any_length() {
        let all: Vec<_> = (0..=u16::MAX).map(f16::from_bits).collect();
        for set in InstructionSet::available() {
            [5, 8, 21, 64].into_iter().flat_map(|len| all.chunks(len)).for_each(|halves| check(set, halves));
        }
    }
}
