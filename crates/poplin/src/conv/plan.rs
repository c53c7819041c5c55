//! Searches the splits of a convolution, over tiles and over time, for the fewest cycles within a share of memory.

use std::fmt;

use poplar_sim::kit::block_sizes;
use poplar_sim::{Graph, Result, ensure};

use super::codelet::{Convolve, Sides};
use super::{AXES, BATCH, ConvParams, ConvPass, FIELD, GROUP, IN, KERNEL, OUT, Role};
use crate::images::three;
use crate::matmul::Multiply;
use crate::product::{Problem, Search, Split};
use crate::{MatMulOptions, Reach, Window};

/// How one pass of a convolution is split. It can create operands in the layout that it needs, and build the pass.
#[derive(Clone, Debug)]
pub struct ConvPlan {
    pub(super) shapes: [Vec<usize>; 3],
    pub(super) geometry: Geometry,
    pub(super) problem: Problem<AXES>,
    pub(super) split: Split<AXES>,
}

#[derive(Clone, Copy, Debug, Hash)]
pub(super) struct Geometry {
    pub pass: ConvPass,
    pub windows: [Window; 3],
    /// A window of one tap skips inputs, which then need not travel: it sees every so many, with a stride of 1.
    pub skips: [usize; 3],
}

impl ConvPlan {
    /// Plans for the tiles of `graph`. If no split is within the memory proportion, this is the smallest.
    pub fn new(graph: &Graph, params: ConvParams, pass: ConvPass, options: MatMulOptions) -> Result<Self> {
        let shapes = params.shapes(pass)?;
        let [input, weights, output] = params.shapes(ConvPass::Forward)?;
        let (partials, budget) = options.resolve(graph, params.dtype, "convolution")?;
        let with_field = |shape: &[usize]| {
            let ([depth, height, width], kernel) = (three(&shape[2..], 1), three(&weights[2..], 1));
            [
                input[0],
                depth,
                height,
                width,
                kernel[0],
                kernel[1],
                kernel[2],
                params.groups,
                weights[1],
                weights[0] / params.groups,
            ]
        };
        let sizes = with_field(if pass == ConvPass::InputGradient { &input } else { &output });
        let multiply_adds: f64 = sizes.iter().map(|&size| size.max(1) as f64).product();
        ensure!(
            multiply_adds <= MAX_MULTIPLY_ADDS,
            "convolution",
            "has {multiply_adds:.0e} multiply-adds, and the limit is 2^56"
        );
        let problem = Problem {
            dtype: params.dtype,
            result: crate::result_type(params.dtype),
            partials,
            sizes,
            axes: pass.roles().map(|role| &role.axes()[..]),
            extents: [with_field(&shapes[0]), sizes, sizes],
            created: params.created,
            tile_order: [
                GROUP, OUT, IN, KERNEL[0], KERNEL[1], KERNEL[2], BATCH, FIELD[0], FIELD[1], FIELD[2],
            ],
            tiles: graph.tiles(),
            first_tile: poplar_sim::kit::first_tile(&sizes, graph.tiles()),
            budget,
        };
        let mut geometry = Geometry { pass, windows: three(&params.windows, Window::new(1)), skips: [1; 3] };
        for (window, skip) in geometry.windows.iter_mut().zip(&mut geometry.skips) {
            if window.size == 1 && window.padding[0] == 0 && pass != ConvPass::InputGradient {
                *skip = std::mem::replace(&mut window.stride, 1);
            }
        }
        let split = graph.cached_plan(&(problem, geometry), || {
            let grains = geometry.grains(graph, &problem);
            Search::run(&problem, graph.target(), &[BATCH, GROUP, IN, OUT], &grains, |search| {
                geometry.offer_all(search, &grains)
            })
        });
        let plan = Self { shapes, geometry, problem, split };
        tracing::debug!("{plan}");
        Ok(plan)
    }

    /// The cycles that the pass should take.
    pub fn cycles(&self) -> u64 {
        self.split.cycles
    }

    /// What its fullest tile should need beyond an even share of the operands and the result.
    pub fn temporary_bytes(&self) -> u64 {
        self.split.temporary_bytes
    }

    /// Whether even this plan needs more than the memory proportion allows.
    pub fn is_over_budget(&self) -> bool {
        self.split.temporary_bytes > self.problem.budget
    }
}

impl fmt::Display for ConvPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMES: [&str; AXES] = ["batch", "d", "h", "w", "kd", "kh", "kw", "groups", "in", "out"];
        write!(f, "{:?} ", self.geometry.pass)?;
        self.problem.describe(&self.split, NAMES, f)
    }
}

impl Geometry {
    pub(super) fn codelet(&self, problem: &Problem<AXES>, accumulates: bool) -> Convolve {
        Convolve {
            pass: self.pass,
            windows: self.windows,
            unit: Multiply::new(problem.dtype, problem.partials, accumulates),
            cuts: [usize::MAX; 4],
        }
    }

    /// Channels are cut where the AMP unit's weights are, and thin groups stay together so that pixels travel whole.
    fn grains(&self, graph: &Graph, problem: &Problem<AXES>) -> [usize; AXES] {
        let (inputs, outputs) = self.codelet(problem, false).unit.weight_block(graph.target());
        let mut grains = [1; AXES];
        [grains[IN], grains[OUT]] =
            if self.pass == ConvPass::InputGradient { [outputs, inputs] } else { [inputs, outputs] };
        grains[GROUP] = inputs.div_ceil(problem.sizes[IN].min(problem.sizes[OUT]).max(1));
        grains
    }

    fn offer_all(&self, search: &mut Search<'_, AXES>, grains: &[usize; AXES]) {
        let tiles = search.problem.tiles;
        for kernel in Window::kernel_blocks(&self.windows, tiles) {
            let mut block = search.pass;
            let mut left = tiles;
            for (axis, size) in KERNEL.into_iter().zip(kernel) {
                (block[axis], left) = (size, left / search.pass[axis].div_ceil(size));
            }
            self.offer_cuts(
                search,
                grains,
                block,
                &[GROUP, OUT, IN, BATCH, FIELD[0], FIELD[1], FIELD[2]],
                left,
            );
        }
    }

    /// Tries every way to cut `axes` over `tiles`.
    fn offer_cuts(
        &self,
        search: &mut Search<'_, AXES>,
        grains: &[usize; AXES],
        mut block: [usize; AXES],
        axes: &[usize],
        tiles: usize,
    ) {
        let Some((&axis, rest)) = axes.split_first() else { return self.offer(search, block) };
        // No tile multiplies faster than its AMP unit.
        let strides = if self.pass == ConvPass::InputGradient {
            let Problem { sizes, extents, .. } = search.problem;
            let inputs_per_output = |(window, axis): (&Window, usize)| {
                (sizes[axis] as f64 / extents[0][axis].max(1) as f64).max(window.stride as f64)
            };
            self.windows.iter().zip(FIELD).map(inputs_per_output).product()
        } else {
            1.0
        };
        let peak =
            (search.target.amp_units as usize * search.target.vector_width(search.problem.dtype)) as f64;
        if block.iter().map(|&size| size as f64).product::<f64>() / (strides * peak * tiles as f64)
            > search.cycles_to_beat() as f64
        {
            return;
        }
        let whole = search.pass[axis];
        let cuts = block_sizes(whole, grains[axis], tiles).collect::<Vec<_>>();
        // More tiles are mostly better, and an early good plan rules out many others.
        for size in cuts
            .into_iter()
            .rev()
            .take(if rest.is_empty() { LAST_AXIS_CUTS } else { usize::MAX })
            .chain(rest.is_empty().then_some(whole))
        {
            block[axis] = size;
            self.offer_cuts(search, grains, block, rest, tiles / whole.div_ceil(size));
        }
    }

    fn offer(&self, search: &mut Search<'_, AXES>, block: [usize; AXES]) {
        let extents = &search.problem.extents[0];
        let roles = self.pass.roles();
        let mut window = block;
        let reaches = std::array::from_fn(|dimension| {
            let own = &self.windows[dimension];
            let axis = FIELD[dimension];
            let taps = block[KERNEL[dimension]];
            let span = if roles[0] == Role::Input {
                own.input_span(block[axis], taps)
            } else {
                own.output_span(block[axis], taps)
            };
            window[axis] = span.min(extents[axis].div_ceil(self.skips[dimension]));
            let [inputs, outputs] = if roles[0] == Role::Input {
                [window[axis], block[axis]]
            } else {
                [block[axis], window[axis]]
            };
            Reach { inputs: inputs as u32, outputs: outputs as u32, taps: taps as u32, offset: 0 }
        });
        let needed = [(roles[0], &window), (roles[1], &block)]
            .map(|(role, sizes)| role.axes().iter().map(|&axis| sizes[axis]).product());
        let (cycles, scratch) = self
            .codelet(search.problem, search.accumulates())
            .cost(search.target, &Sides::new(&block, reaches));
        search.offer(block, needed, cycles, scratch);
    }
}

/// Beyond this, cycles might not be countable.
const MAX_MULTIPLY_ADDS: f64 = (1_u64 << 56) as f64;

/// The last axis to be cut has only the tiles that are left, and leaving many of those idle pays only in small problems.
const LAST_AXIS_CUTS: usize = 6;
