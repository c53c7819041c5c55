//! Addresses in host memory, and strided copies between them.

use std::cell::Cell;

use smallvec::SmallVec;

use super::team::share_out;
use crate::view::{Loop, Piece, for_each_point};

/// A copy of fewer bytes than this is not worth sharing among threads.
pub(super) const MIN_PARALLEL_BYTES: usize = 1 << 17;
/// The side of the squares in which a transposing copy goes.
const SQUARE: usize = 4;

thread_local! {
    static PRIVATE: Cell<Vec<Line>> = const { Cell::new(Vec::new()) };
}

/// One cache line. Variables and buffers begin on one.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(super) struct Line(#[expect(dead_code, reason = "reached through raw pointers")] [u8; 64]);

/// Takes `bytes` from the end of a buffer that is `used` so far, and returns their offset.
pub(super) fn reserve(used: &mut usize, bytes: usize) -> usize {
    std::mem::replace(used, used.saturating_add(bytes.next_multiple_of(size_of::<Line>())))
}

/// Lends `work` this many bytes that only the running thread has.
pub(super) fn with_private<T>(bytes: usize, work: impl FnOnce(Base) -> T) -> T {
    let mut lines = PRIVATE.take();
    lines.resize(lines.len().max(bytes.div_ceil(size_of::<Line>())), Line([0; 64]));
    let result = work(Base::of(&mut lines));
    PRIVATE.set(lines);
    result
}

/// The start of some host memory.
#[derive(Clone, Copy)]
pub(super) struct Base(*mut u8);

// SAFETY: it is only an address. Everything that reads or writes through it is unsafe itself.
unsafe impl Send for Base {}
// SAFETY: as for `Send`.
unsafe impl Sync for Base {}

impl Base {
    pub(super) fn of<T>(memory: &mut [T]) -> Self {
        Self(memory.as_mut_ptr().cast())
    }

    /// Nothing may be written through the result.
    pub(super) fn read_only(memory: &[u8]) -> Self {
        Self(memory.as_ptr().cast_mut())
    }

    #[inline]
    pub(super) fn at(self, offset: usize) -> Self {
        Self(self.0.wrapping_add(offset))
    }

    /// # Safety
    /// The bytes must exist, and nothing may write them while the slice is in use.
    #[inline]
    pub(super) unsafe fn slice<'a>(self, bytes: usize) -> &'a [u8] {
        // SAFETY: by this function's contract.
        unsafe { std::slice::from_raw_parts(self.0, bytes) }
    }

    /// # Safety
    /// The bytes must exist and be writable, and nothing else may touch them while the slice is in use.
    #[inline]
    pub(super) unsafe fn slice_mut<'a>(self, bytes: usize) -> &'a mut [u8] {
        // SAFETY: by this function's contract.
        unsafe { std::slice::from_raw_parts_mut(self.0, bytes) }
    }
}

/// Copies elements of `size` bytes from positions `index` of `indexed` to positions `at` of `other`, or `BACK`.
///
/// # Safety
/// Both sets of positions must exist, and nothing else may touch those that are written or write those that are read.
#[inline]
pub(super) unsafe fn copy<const BACK: bool>(piece: &Piece, size: usize, indexed: Base, other: Base) {
    let run_len = piece.split_runs().0 as usize;
    if run_len == 1 && piece.loops.len() > 1 && matches!(size, 2 | 4) {
        let (piece, from, to) =
            if BACK { (&piece.clone().swapped(), other, indexed) } else { (piece, indexed, other) };
        let transposed = if size == 2 { transposed::<u16> } else { transposed::<u32> };
        // SAFETY: by this function's contract.
        if unsafe { transposed(piece, from, to) } {
            return;
        }
    }
    let run = |at: usize, index: usize, bytes: usize| {
        let indexed = indexed.at(index * size).0;
        let other = other.at(at * size).0;
        let (from, to) = if BACK { (other, indexed) } else { (indexed, other) };
        // SAFETY: by this function's contract.
        unsafe { std::ptr::copy_nonoverlapping(from, to, bytes) };
    };
    // With the length known here, short runs become plain moves instead of calls.
    match run_len * size {
        2 => piece.for_each_run(|at, index, _| run(at, index, 2)),
        4 => piece.for_each_run(|at, index, _| run(at, index, 4)),
        8 => piece.for_each_run(|at, index, _| run(at, index, 8)),
        16 => piece.for_each_run(|at, index, _| run(at, index, 16)),
        32 => piece.for_each_run(|at, index, _| run(at, index, 32)),
        64 => piece.for_each_run(|at, index, _| run(at, index, 64)),
        bytes => piece.for_each_run(|at, index, _| run(at, index, bytes)),
    }
}

/// Copies from `index` to `at` in small squares, if one loop runs along each side's memory. Says whether it did.
///
/// # Safety
/// As for [`copy`].
unsafe fn transposed<T: Copy>(piece: &Piece, from: Base, to: Base) -> bool {
    let find = |stride: fn(&Loop) -> i64| piece.loops.iter().position(|each| stride(each) == 1);
    let (Some(reading), Some(writing)) = (find(|each| each.index), find(|each| each.at)) else {
        return false;
    };
    if reading == writing {
        return false;
    }
    let is_outer = |position: &usize| ![reading, writing].contains(position);
    let outer: SmallVec<[Loop; 4]> =
        (0..piece.loops.len()).filter(is_outer).map(|at| piece.loops[at]).collect();
    let [reading, writing] = [reading, writing].map(|position| piece.loops[position]);
    let [rows, columns] = [writing.count, reading.count].map(|count| count as usize);
    for_each_point(&outer, piece.at, piece.index, &mut |at, index| {
        let source = |row: usize, column: usize| {
            from.0.cast::<T>().wrapping_offset((index + row as i64 * writing.index + column as i64) as isize)
        };
        let target = |row: usize, column: usize| {
            to.0.cast::<T>().wrapping_offset((at + column as i64 * reading.at + row as i64) as isize)
        };
        // A band of rows is as high as a cache line is long, so that lines are written whole.
        for band in (0..rows).step_by(4 * SQUARE) {
            for column in (0..columns).step_by(SQUARE) {
                for row in (band..rows.min(band + 4 * SQUARE)).step_by(SQUARE) {
                    // SAFETY: every row and column is within the piece's loops.
                    unsafe {
                        copy_square(
                            [rows - row, columns - column],
                            |r, c| source(row + r, column + c),
                            |r, c| target(row + r, column + c),
                        )
                    };
                }
            }
        }
    });
    true
}

/// Transposes one square, or as much of it as the rows and columns that are `left` allow.
///
/// # Safety
/// Those elements must exist on both sides, each row consecutive in `source` and each column in `target`.
#[inline(always)]
unsafe fn copy_square<T: Copy>(
    left: [usize; 2],
    source: impl Fn(usize, usize) -> *mut T,
    target: impl Fn(usize, usize) -> *mut T,
) {
    let [rows, columns] = left.map(|left| left.min(SQUARE));
    // SAFETY: by this function's contract.
    unsafe {
        if (rows, columns) == (SQUARE, SQUARE) {
            let square: [[T; SQUARE]; SQUARE] =
                std::array::from_fn(|row| source(row, 0).cast::<[T; SQUARE]>().read_unaligned());
            for column in 0..SQUARE {
                target(0, column).cast::<[T; SQUARE]>().write_unaligned(square.map(|row| row[column]));
            }
            return;
        }
        for column in 0..columns {
            (0..rows)
                .for_each(|row| target(row, column).write_unaligned(source(row, column).read_unaligned()));
        }
    }
}

/// Copies from positions `index` of the first base to positions `at` of the second, on all threads if that pays.
///
/// # Safety
/// The pieces must lie within their bases, and what they write must overlap nothing that any of them touches.
pub(super) unsafe fn copy_all(size: usize, copies: impl Iterator<Item = (Base, Base, Piece)>) {
    let mut parts = Vec::new();
    for (from, to, piece) in copies {
        let count = piece.len() as usize * size / MIN_PARALLEL_BYTES;
        if count < 2 {
            // SAFETY: by this function's contract.
            unsafe { copy::<false>(&piece, size, from, to) };
        } else {
            let count = count.min(4 * rayon::current_num_threads());
            parts.extend(piece.ordered_by_at().split(count as i64).map(|part| (from, to, part)));
        }
    }
    share_out(parts.len(), |number| {
        let (from, to, piece) = &parts[number];
        // SAFETY: by this function's contract, and the parts of a piece are disjoint.
        unsafe { copy::<false>(piece, size, *from, *to) };
    });
}
