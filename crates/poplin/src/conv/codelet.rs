//! The vertex that convolves one block, and what that costs.

use poplar_sim::{Codelet, Cost, DType, Fault, Field, Target, Vertex, VertexSizes};

use super::kernel::Block;
use super::{AXES, BATCH, ConvPass, GROUP, IN, OUT};
use crate::matmul::Multiply;
use crate::product::summing::Values;
use crate::{Reach, Window};

/// A larger kernel is expanded or split over tiles, and then a vertex has fewer taps.
const MAX_LISTED_TAPS: u64 = 9;

#[derive(Clone, Copy, Hash)]
pub(super) struct Convolve {
    pub pass: ConvPass,
    pub windows: [Window; 3],
    /// The arithmetic is that of a matrix product.
    pub unit: Multiply,
    /// What one vertex takes of the [summed axes](ConvPass::summed_axes). A call that is given more adds up their partials.
    pub cuts: [usize; 4],
}

/// The sizes of a vertex's block.
#[derive(Clone, Copy)]
pub(super) struct Sides {
    /// The batch, the groups, and the input and output channels of each.
    counts: [u32; 4],
    pub reaches: [Reach; 3],
}

impl Sides {
    pub(super) fn new(block: &[usize; AXES], reaches: [Reach; 3]) -> Self {
        Self { counts: [BATCH, GROUP, IN, OUT].map(|axis| block[axis] as u32), reaches }
    }

    pub(super) fn counts(&self) -> [usize; 4] {
        self.counts.map(|count| count as usize)
    }

    pub(super) fn field(&self, of: impl Fn(&Reach) -> u32) -> [usize; 3] {
        self.reaches.each_ref().map(|reach| of(reach) as usize)
    }
}

impl Convolve {
    /// The positions at which each tap is applied.
    fn field(&self, sides: &Sides) -> [usize; 3] {
        let inputs = sides.field(|reach| reach.inputs);
        let outputs = sides.field(|reach| reach.outputs);
        match self.pass {
            ConvPass::InputGradient => {
                // A tap meets each output once at most, however many inputs there are.
                std::array::from_fn(|dimension| {
                    inputs[dimension].div_ceil(self.windows[dimension].stride).min(outputs[dimension].max(1))
                })
            }
            ConvPass::Forward | ConvPass::WeightGradient => outputs,
        }
    }

    /// The cycles and the scratch bytes of the faster method: a matrix product for each tap, or vectors that run across
    /// the groups.
    pub(super) fn cost(&self, target: &Target, sides: &Sides) -> (u64, u64) {
        /// Reading the lists of taps and runs (the vendor's estimates, beyond those for a matrix product).
        const WORKLIST_CYCLES: u64 = 110;
        /// Two loads for each multiply-add, and the start and end of a sum (inferred).
        const SLOTS_PER_TERM: u64 = 2;
        const SLOTS_PER_SUM: u64 = 8;

        let [batch, groups, ins, outs] = sides.counts();
        let field = self.field(sides);
        let kernel = sides.field(|reach| reach.taps);
        let pixels = batch * field.iter().product::<usize>();
        let taps = kernel.iter().product::<usize>();
        let width = target.vector_width(self.unit.dtype);
        let (depth, _) = self.unit.weight_block(target);
        let is_pointwise = taps == 1 && self.windows.iter().all(|window| window.stride == 1);
        // Neighbouring taps of few channels lie side by side, so the AMP unit takes them together.
        let whole_passes = |channels: usize| match groups == 1 && self.windows[2].dilation == 1 {
            true => taps / kernel[2] * (kernel[2] * channels.next_multiple_of(width)).next_multiple_of(depth),
            false => taps * channels.next_multiple_of(depth),
        };
        // The AMP unit sums along memory, so a gradient has to transpose one operand first.
        let ([m, k, n], amp_k, run, transposed) = match self.pass {
            ConvPass::Forward => ([pixels, taps * ins, outs], whole_passes(ins), field[2], 0),
            ConvPass::InputGradient => {
                ([pixels, taps * outs, ins], whole_passes(outs), field[2], taps * ins * outs)
            }
            ConvPass::WeightGradient => (
                [taps * ins, pixels, outs],
                pixels,
                ins,
                batch * sides.field(|reach| reach.inputs).iter().product::<usize>() * ins,
            ),
        };
        let on_amp =
            self.unit.cycles_in_runs(target, [groups, m, amp_k, n], if is_pointwise { m } else { run });
        let transposing =
            target.worker_cycles((groups * transposed).div_ceil(width * width), width as u64 + 1);
        let across_groups =
            target.worker_cycles(m * (groups * n).div_ceil(width), SLOTS_PER_TERM * k as u64 + SLOTS_PER_SUM);
        let channels = if self.pass == ConvPass::InputGradient { outs } else { ins };
        let is_thin = groups == 1 && taps > 1 && channels < depth && !channels.is_multiple_of(width);
        let (expanding, expanded) = if is_thin {
            let runs = pixels * if self.windows[2].dilation == 1 { taps / kernel[2] } else { taps };
            (self.expanding_cycles(target, pixels * taps * channels, runs), pixels * whole_passes(channels))
        } else {
            (0, 0)
        };
        let scratch = ((groups * transposed).max(expanded) * self.unit.dtype.size()) as u64;
        let with_amp = (on_amp.saturating_add(transposing).saturating_add(expanding), scratch);
        let (cycles, scratch) = with_amp.min((across_groups.saturating_add(Multiply::VERTEX_CYCLES), 0));
        (cycles.saturating_add(if is_pointwise { 0 } else { WORKLIST_CYCLES }), scratch)
    }

    /// The AMP unit loads whole vectors. So where a pixel has a few channels that do not fill them, as an RGB image has,
    /// the window of each output is first copied to a row of its own. PopLibs calls that expanding.
    fn expanding_cycles(&self, target: &Target, elements: usize, runs: usize) -> u64 {
        let bytes = (elements * self.unit.dtype.size()) as u64;
        if self.unit.dtype != DType::F32 {
            target.copy_cycles(0, 0).saturating_add(target.ragged_copy_cycles(bytes, runs as u64))
        } else {
            target.copy_cycles(bytes, runs as u64)
        }
    }
}

impl Codelet for Convolve {
    type Params = Sides;

    fn fields(&self) -> Vec<Field> {
        self.unit.fields()
    }

    fn compute(&self, sides: Sides, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let mut decoded = [None, None];
        let operands = Values::read_both(vertex, self.unit.dtype, &mut decoded)?;
        let block = Block { codelet: self, sides: &sides };
        self.unit.sum(vertex, |summing, out| block.run(summing, operands, out))
    }

    fn estimate(&self, sides: Sides, sizes: &VertexSizes<'_>) -> Cost {
        let factors =
            sides.counts().into_iter().chain(self.field(&sides)).chain(sides.field(|reach| reach.taps));
        let (cycles, scratch) = self.cost(sizes.target(), &sides);
        Cost::cycles(cycles)
            .scratch_bytes(scratch)
            .flops(factors.fold(2, |flops, factor| flops.saturating_mul(factor as u64)))
    }

    fn name(&self) -> String {
        format!("Convolve<{:?}, {}, {}>", self.pass, self.unit.dtype, self.unit.partials)
    }

    fn code_bytes(&self) -> u64 {
        1536
    }

    /// Each tap has its own list for the workers.
    fn state_bytes(&self) -> u64 {
        let taps = self.windows.iter().map(|window| window.size as u64).fold(1, u64::saturating_mul);
        Multiply::STATE_BYTES * taps.min(MAX_LISTED_TAPS)
    }
}
