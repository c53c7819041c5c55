//! Host memory for a kernel's working values, which stand for the tile's registers.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

const WORDS_PER_LINE: usize = 8;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u64>>> = const { RefCell::new(Vec::new()) };
}

/// Elements that start on a cache line and hold whatever was there before. Dropping it keeps the memory for reuse.
pub struct Scratch<T> {
    words: Vec<u64>,
    first_word: usize,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Scratch<T> {
    /// Room for `len` elements.
    #[inline]
    pub fn new(len: usize) -> Self {
        let mut words = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
        let needed = (len * size_of::<T>()).div_ceil(size_of::<u64>()) + WORDS_PER_LINE;
        if words.len() < needed {
            words = vec![0; needed];
        }
        let first_word = (words.as_ptr().addr() / size_of::<u64>()).wrapping_neg() % WORDS_PER_LINE;
        Self { words, first_word, len, element: PhantomData }
    }
}

impl<T: Pod> Deref for Scratch<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        &bytemuck::cast_slice(&self.words[self.first_word..])[..self.len]
    }
}

impl<T: Pod> DerefMut for Scratch<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut bytemuck::cast_slice_mut(&mut self.words[self.first_word..])[..self.len]
    }
}

impl<T> Drop for Scratch<T> {
    #[inline]
    fn drop(&mut self) {
        SPARE.with_borrow_mut(|spare| spare.push(std::mem::take(&mut self.words)));
    }
}
