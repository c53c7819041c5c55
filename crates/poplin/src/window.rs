//! How a window slides along one dimension. Convolution and pooling share it.

use std::ops::Range;

use poplar_sim::{Result, Tensor, ensure};

/// No size may reach this, so that a vertex can count in 32 bits.
const LIMIT: usize = 1 << 30;

/// A window along one dimension. At output `y`, its tap `k` is on input `y × stride + k × dilation - low padding`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    pub(crate) size: usize,
    pub(crate) stride: usize,
    pub(crate) dilation: usize,
    pub(crate) padding: [i64; 2],
}

impl Window {
    /// `size` neighbouring taps, which move on by one and see no padding.
    pub fn new(size: usize) -> Self {
        Self { size, stride: 1, dilation: 1, padding: [0, 0] }
    }

    /// How far it moves from one output to the next.
    pub fn stride(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    /// How far its taps are apart.
    pub fn dilation(self, dilation: usize) -> Self {
        Self { dilation, ..self }
    }

    /// How many positions come before and after the input. Negative amounts cut it.
    pub fn padding(self, low: i64, high: i64) -> Self {
        Self { padding: [low, high], ..self }
    }

    /// The number of places that it has on `inputs` positions. It is an error if it is longer than they and the padding.
    pub fn outputs(&self, inputs: usize) -> Result<usize> {
        let settings = [self.size, self.stride, self.dilation, self.size.saturating_mul(self.dilation)];
        let in_range = settings.iter().all(|setting| (1..LIMIT).contains(setting))
            && self.padding.iter().all(|amount| amount.unsigned_abs() < LIMIT as u64 / 2);
        ensure!(
            in_range && inputs < LIMIT,
            "window",
            "{self:?} on {inputs} positions has a setting that is 0 or too large"
        );
        let spare = inputs as i64 + self.padding[0] + self.padding[1] - self.span(self.size) as i64;
        ensure!(
            spare >= 0 || inputs == 0,
            "window",
            "spans {} positions, but there are {inputs} and padding of {:?}",
            self.span(self.size),
            self.padding
        );
        Ok(if spare < 0 { 0 } else { spare as usize / self.stride + 1 })
    }

    fn span(&self, taps: usize) -> usize {
        (taps - 1) * self.dilation + 1
    }
}

/// What one vertex has along one dimension. Counting within its own blocks, its output `y` and tap `k` meet its input
/// `y × stride + k × dilation + offset`, or padding if it has no such input.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Reach {
    pub inputs: u32,
    pub outputs: u32,
    pub taps: u32,
    pub offset: i32,
}

/// For the other op crates.
#[doc(hidden)]
impl Window {
    /// The size, stride and dilation, and the padding.
    pub fn settings(&self) -> ([usize; 3], [i64; 2]) {
        ([self.size, self.stride, self.dilation], self.padding)
    }

    /// How many inputs lie between the first and the last that these many outputs and taps meet.
    pub fn input_span(&self, outputs: usize, taps: usize) -> usize {
        (outputs - 1) * self.stride + self.span(taps)
    }

    /// The most outputs that these many inputs and taps meet.
    pub fn output_span(&self, inputs: usize, taps: usize) -> usize {
        (inputs - 1 + self.span(taps)).div_ceil(self.stride)
    }

    /// Those of `len` inputs that some outputs and taps need.
    pub fn inputs_of(&self, outputs: &Range<usize>, taps: &Range<usize>, len: usize) -> Range<usize> {
        let first = (outputs.start * self.stride + taps.start * self.dilation) as i64 - self.padding[0];
        let clamp = |position: i64| position.clamp(0, len as i64) as usize;
        clamp(first)..clamp(first + self.input_span(outputs.len(), taps.len()) as i64)
    }

    /// Those of `len` outputs that some inputs and taps contribute to.
    pub fn outputs_of(&self, inputs: &Range<usize>, taps: &Range<usize>, len: usize) -> Range<usize> {
        let first_from = |input: usize, tap: usize| {
            let distance = input as i64 + self.padding[0] - (tap * self.dilation) as i64;
            (distance.max(0) as usize).div_ceil(self.stride).min(len)
        };
        first_from(inputs.start, taps.end - 1)..first_from(inputs.end, taps.start)
    }

    /// How these ranges meet.
    pub fn reach(&self, inputs: &Range<usize>, outputs: &Range<usize>, taps: &Range<usize>) -> Reach {
        let offset = (outputs.start * self.stride + taps.start * self.dilation) as i64
            - self.padding[0]
            - inputs.start as i64;
        Reach {
            inputs: inputs.len() as u32,
            outputs: outputs.len() as u32,
            taps: taps.len() as u32,
            offset: offset as i32,
        }
    }

    /// The sizes of block worth trying for a kernel. An axis is only cut once those before it are cut to single taps.
    pub fn kernel_blocks(windows: &[Self; 3], max_blocks: usize) -> Vec<[usize; 3]> {
        let (mut block, mut left) = (windows.map(|window| window.size), max_blocks);
        let mut blocks = vec![block];
        for (axis, window) in windows.iter().enumerate() {
            for size in popops::support::block_sizes(window.size, 1, left).skip(1) {
                block[axis] = size;
                blocks.push(block);
            }
            left /= window.size;
        }
        blocks
    }

    /// Up to three windows or sizes, with `unit` before them to make three.
    pub fn three<T: Copy>(given: &[T], unit: T) -> [T; 3] {
        std::array::from_fn(|axis| (axis + given.len()).checked_sub(3).map_or(unit, |axis| given[axis]))
    }

    /// `[batch, channels, field…]` as `[batch, depth, height, width, channels]`, which is how images are best stored.
    pub fn channels_last(images: &Tensor) -> Result<Tensor> {
        let (outer, field) = images.shape().split_at(2);
        images.reshape(&[outer, &Self::three(field, 1)].concat())?.dim_shuffle(&[0, 2, 3, 4, 1])
    }

    /// The reverse of [`channels_last`](Self::channels_last), for a field of so many `dimensions`.
    pub fn channels_second(images: &Tensor, dimensions: usize) -> Result<Tensor> {
        let shuffled = images.dim_shuffle(&[0, 4, 1, 2, 3])?;
        shuffled.reshape(&[&shuffled.shape()[..2], &shuffled.shape()[5 - dimensions..]].concat())
    }
}
