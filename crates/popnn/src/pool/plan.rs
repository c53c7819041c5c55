//! Splits a pooling over tiles, and adds its vertices.

use std::iter::repeat_n;
use std::ops::Range;

use poplar_sim::kit::{block_sizes, first_tile};
use poplar_sim::{Axis, Block, Cx, DType, Graph, Grid, Part, Result, Tensor, Vertices};
use poplin::Window;
use poplin::images::{channels_last, channels_second, three};
use popops::cycles::sum_partials_cycles;

use super::codelet::{Fold, Pooling, Sides};

/// How vertices see images: as `[batch, depth, height, width, channels]`.
pub(super) struct Layout {
    /// That of the result, as it is given back.
    shape: Vec<usize>,
    /// Images that are stored channel by channel are taken as that many more images of one channel.
    is_planar: bool,
}

impl Layout {
    pub(super) fn new(result: &[usize], is_planar: bool) -> Self {
        Self { shape: result.to_vec(), is_planar }
    }

    fn outer(&self) -> [usize; 2] {
        if self.is_planar { [self.shape[0] * self.shape[1], 1] } else { [self.shape[0], self.shape[1]] }
    }

    fn arrange(&self, images: &Tensor) -> Result<Tensor> {
        channels_last(&images.reshape(&[&self.outer(), &images.shape()[2..]].concat())?)
    }

    pub(super) fn restore(&self, result: &Tensor) -> Result<Tensor> {
        channels_second(result, 3)?.reshape(&self.shape)
    }
}

impl Pooling {
    /// Gives the results with a first dimension that counts the parts into which the window was cut.
    pub(super) fn add(
        mut self,
        cx: &mut Cx<'_>,
        layout: &Layout,
        operands: &[Tensor],
    ) -> Result<Vec<Tensor>> {
        let operands = operands.iter().map(|operand| layout.arrange(operand)).collect::<Result<Vec<_>>>()?;
        let [batch, channels] = layout.outer();
        let [depth, height, width] = three(&layout.shape[2..], 1);
        let sizes = [batch, depth, height, width, channels];
        let seen = operands[0].shape().to_vec();
        let (kernel_block, block) = cx.cached_plan(&(self, sizes, seen.clone()), || {
            self.search(cx, sizes.map(|size| size.max(1)), &seen)
        });
        let kernel: Vec<_> = Grid::new(&self.kernel(), &kernel_block)?.blocks().collect();
        if kernel.len() > 1 && matches!(self.fold, Fold::Sum | Fold::Mean { .. }) {
            self.to = DType::F32;
        }
        let grid = Grid::new(&[&[kernel.len()], &sizes[..]].concat(), &[&[1], &block[..]].concat())?;
        let first = first_tile(&sizes, cx.tiles());
        let tiles = cx.tiles();
        let home = |block: &Block| [(first + block.number()) % tiles];
        let types = [self.to]
            .into_iter()
            .chain((self.fold == Fold::Locate && !self.is_backward).then_some(DType::I32));
        let results = types
            .map(|dtype| cx.add_blocked_variable(dtype, &grid, "out", home))
            .collect::<Result<Vec<_>>>()?;

        let kernel_axes =
            self.kernel().into_iter().zip(kernel_block).map(|(size, block)| Axis::fixed(size, block));
        let mut axes: Vec<_> = kernel_axes.collect();
        axes.extend(sizes.into_iter().zip(block).map(|(size, block)| Axis::independent(size, block)));
        axes[3 + 4] = axes[3 + 4].grain(64);
        let counts = [operands.len(), results.len()];
        let describe = move |block: &[Range<usize>]| {
            let (taps, own) = block.split_at(3);
            let (window, sides) = self.window(own, taps, &seen);
            let partial =
                kernel.iter().position(|block| block.ranges() == taps).expect("the kernel's cuts are kept");
            let read = Part::block(&seen, &window);
            let written = Part::block(&sizes, own).shifted(partial * sizes.iter().product::<usize>());
            (repeat_n(read, counts[0]).chain(repeat_n(written, counts[1])), sides)
        };
        let vertices = Vertices::in_blocks(
            self,
            operands.iter().chain(&results),
            &axes,
            |block| home(block)[0],
            describe,
        )?;
        cx.execute("pool", vertices).map(|()| results)
    }

    /// What a block of results needs of operands that have the shape `seen`.
    fn window(
        &self,
        own: &[Range<usize>],
        taps: &[Range<usize>],
        seen: &[usize],
    ) -> (Vec<Range<usize>>, Sides) {
        let mut window = own.to_vec();
        let mut firsts = [[0; 3]; 2];
        let reaches = std::array::from_fn(|dimension| {
            let slider = &self.windows[dimension];
            let axis = dimension + 1;
            let taps = &taps[dimension];
            let needed = if self.is_backward { Window::outputs_of } else { Window::inputs_of };
            window[axis] = needed(slider, &own[axis], taps, seen[axis]);
            let [inputs, outputs] =
                if self.is_backward { [&own[axis], &window[axis]] } else { [&window[axis], &own[axis]] };
            (firsts[0][dimension], firsts[1][dimension]) = (inputs.start as u32, outputs.start as u32);
            slider.reach(inputs, outputs, taps)
        });
        (window, Sides { batch: own[0].len() as u32, channels: own[4].len() as u32, reaches, firsts })
    }

    fn kernel(&self) -> [usize; 3] {
        self.windows.map(|window| window.settings().0[0])
    }

    /// The blocks of the kernel and of the result that take the fewest cycles.
    fn search(&self, graph: &Graph, sizes: [usize; 5], seen: &[usize]) -> ([usize; 3], [usize; 5]) {
        let target = graph.target();
        let mut best = (u64::MAX, self.kernel(), sizes);
        let grains = [1, 1, 1, 1, 4 * target.vector_width(self.from)];
        for kernel in Window::kernel_blocks(&self.windows, if self.is_backward { 1 } else { graph.tiles() }) {
            let parts: usize =
                self.kernel().iter().zip(kernel).map(|(size, block)| size.div_ceil(block)).product();
            let mut pending = vec![(0, sizes, graph.tiles() / parts)];
            while let Some((axis, mut block, tiles)) = pending.pop() {
                if axis < sizes.len() {
                    for size in block_sizes(sizes[axis], grains[axis], tiles) {
                        block[axis] = size;
                        pending.push((axis + 1, block, tiles / sizes[axis].div_ceil(size)));
                    }
                    continue;
                }
                let span = if self.is_backward { Window::output_span } else { Window::input_span };
                let window = [0, 1, 2].map(|dimension| {
                    span(&self.windows[dimension], block[dimension + 1], kernel[dimension])
                        .min(seen[dimension + 1])
                });
                let results = block.iter().product::<usize>();
                let received = block[0] * block[4] * window.iter().product::<usize>();
                let computing = self.cycles(
                    target,
                    [block[0], block[4]],
                    [[block[1], block[2], block[3]], window, kernel],
                );
                let mut cycles = target.step_cycles((received * self.from.size()) as u64, computing);
                if parts > 1 {
                    cycles += 2 * target.step_cycles(
                        4 * results.max(parts) as u64,
                        sum_partials_cycles(target, [DType::F32; 2], parts, results.div_ceil(parts)),
                    );
                }
                best = best.min((cycles, kernel, block));
            }
        }
        (best.1, best.2)
    }
}
