//! Plain IEEE conversions of slices between f16 and f32. The `half` crate's make a call for every eight elements.

use half::f16;
use half::slice::HalfFloatSliceExt;

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::cast;
    use half::f16;

    /// The greatest magnitude so far in each lane, as the bits of a half.
    type Largest = [u16; 8];

    pub(super) fn are_finite(largest: Largest) -> bool {
        largest.iter().all(|&bits| bits < f16::INFINITY.to_bits())
    }

    fearless_simd::kernel!(
        pub(super) fn widen(avx2: Avx2, from: &[[f16; 8]], to: &mut [[f32; 8]]) -> Largest {
            let mut largest = _mm_setzero_si128();
            for (from, to) in from.iter().zip(to) {
                largest = _mm_max_epu16(largest, _mm_and_si128(cast(*from), _mm_set1_epi16(i16::MAX)));
                *to = cast(_mm256_cvtph_ps(cast(*from)));
            }
            cast(largest)
        }
    );

    fearless_simd::kernel!(
        pub(super) fn narrow(avx2: Avx2, from: &[[f32; 8]], to: &mut [[f16; 8]]) -> Largest {
            let mut largest = _mm_setzero_si128();
            for (from, to) in from.iter().zip(to) {
                let halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(*from));
                largest = _mm_max_epu16(largest, _mm_and_si128(halves, _mm_set1_epi16(i16::MAX)));
                *to = cast(halves);
            }
            cast(largest)
        }
    );
}

/// Converts exactly, and says whether every value is finite.
///
/// # Panics
/// If the lengths differ.
#[inline]
pub fn widen_halves(from: &[f16], to: &mut [f32]) -> bool {
    assert_eq!(from.len(), to.len());
    #[cfg(target_arch = "x86_64")]
    if let (Some(avx2), Some(last)) = (fearless_simd::Level::new().as_avx2(), from.len().checked_sub(8)) {
        // The last vector overlaps the one before it, rather than leave a tail.
        let mut convert = |start: usize| {
            x86::are_finite(x86::widen(avx2, from[start..].as_chunks().0, to[start..].as_chunks_mut().0))
        };
        return convert(0) & (last.is_multiple_of(8) || convert(last));
    }
    from.convert_to_f32_slice(to);
    from.iter().all(|value| value.is_finite())
}

/// Rounds to the nearest, and says whether every result is finite.
///
/// # Panics
/// If the lengths differ.
#[inline]
pub fn narrow_to_halves(from: &[f32], to: &mut [f16]) -> bool {
    assert_eq!(from.len(), to.len());
    #[cfg(target_arch = "x86_64")]
    if let (Some(avx2), Some(last)) = (fearless_simd::Level::new().as_avx2(), from.len().checked_sub(8)) {
        let mut convert = |start: usize| {
            x86::are_finite(x86::narrow(avx2, from[start..].as_chunks().0, to[start..].as_chunks_mut().0))
        };
        return convert(0) & (last.is_multiple_of(8) || convert(last));
    }
    to.convert_from_f32_slice(from);
    to.iter().all(|value| value.is_finite())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_half_converts_as_it_does_alone_at_any_length() {
        let all: Vec<_> = (0..=u16::MAX).map(f16::from_bits).collect();
        for halves in [5, 8, 13, 64].into_iter().flat_map(|len| all.chunks(len)) {
            let (mut floats, mut back) = (vec![0.0; halves.len()], vec![f16::ZERO; halves.len()]);
            assert_eq!(widen_halves(halves, &mut floats), halves.iter().all(|half| half.is_finite()));
            assert!(
                floats.iter().zip(halves).all(|(float, half)| float.to_bits() == half.to_f32().to_bits())
            );
            floats.iter_mut().for_each(|float| *float *= 1.0005);
            assert_eq!(
                narrow_to_halves(&floats, &mut back),
                floats.iter().all(|&float| f16::from_f32(float).is_finite())
            );
            assert!(
                floats
                    .iter()
                    .zip(&back)
                    .all(|(&float, half)| f16::from_f32(float).to_bits() == half.to_bits())
            );
        }
    }
}
