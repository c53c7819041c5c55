//! Which inputs, outputs and taps of a window meet in one block.

use std::ops::Range;

use super::Window;

/// What one vertex has along one dimension. Counting within its own blocks, its output `y` and tap `k` meet its input
/// `y × stride + k × dilation + offset`, or padding if it has no such input.
#[derive(Clone, Copy, Debug)]
pub struct Reach {
    /// How many inputs it has.
    pub inputs: u32,
    /// How many outputs.
    pub outputs: u32,
    /// How many taps.
    pub taps: u32,
    /// The input that its first output and first tap meet.
    pub offset: i32,
}

/// For codelets that slide a window.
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
        let mut block = windows.map(|window| window.size);
        let mut left = max_blocks;
        let mut blocks = vec![block];
        for (axis, window) in windows.iter().enumerate() {
            for size in poplar_sim::kit::block_sizes(window.size, 1, left).skip(1) {
                block[axis] = size;
                blocks.push(block);
            }
            left /= window.size;
        }
        blocks
    }
}
