//! The vertex that pools one block, or sends its gradient back.

use std::ops::Range;

use poplar_sim::kit::{Floats, Scratch, write_floats};
use poplar_sim::{Codelet, Cost, DType, Fault, Field, Target, Vertex, VertexSizes};
use poplin::{Reach, Window};
use popops::{Number, ReduceOp};

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub(super) enum Fold {
    Max,
    /// The maximum, and where it is.
    Locate,
    Sum,
    Mean {
        with_padding: bool,
    },
}

#[derive(Clone, Copy, Hash)]
pub(super) struct Pooling {
    pub fold: Fold,
    pub windows: [Window; 3],
    /// That of the whole input.
    pub field: [usize; 3],
    pub from: DType,
    pub to: DType,
    pub is_backward: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Sides {
    pub batch: u32,
    pub channels: u32,
    pub reaches: [Reach; 3],
    /// Where the vertex's inputs, and its outputs, begin in their whole fields.
    pub firsts: [[u32; 3]; 2],
}

/// An input pixel under the window of an output pixel.
struct Meeting {
    /// The channels of each, within the vertex's blocks.
    input: Range<usize>,
    output: Range<usize>,
    /// The input's position in the whole field.
    position: i32,
    /// What the input is divided by.
    divisor: f32,
}

/// Those of `taps`, which begin at `first` and are `dilation` apart, that are within `bounds`.
fn taps_within(first: i64, dilation: usize, taps: usize, bounds: Range<i64>) -> Range<usize> {
    let before = |bound: i64| ((bound - first).max(0) as usize).div_ceil(dilation).min(taps);
    before(bounds.start)..before(bounds.end)
}

impl Pooling {
    /// For each output along a dimension, the inputs under its window and its share of a mean's divisor.
    fn along(&self, dimension: usize, sides: &Sides) -> Vec<(impl Iterator<Item = usize> + Clone, f32)> {
        let ([size, stride, dilation], [low, high]) = self.windows[dimension].settings();
        let reach = sides.reaches[dimension];
        let of_output = |output: usize| {
            let first = (output * stride) as i64 + i64::from(reach.offset);
            let taps = taps_within(first, dilation, reach.taps as usize, 0..reach.inputs.into());
            let start = ((sides.firsts[1][dimension] as usize + output) * stride) as i64 - low;
            let len = self.field[dimension] as i64;
            let count = match self.fold {
                Fold::Mean { with_padding } => {
                    taps_within(start, dilation, size, if with_padding { -low..len + high } else { 0..len })
                        .len()
                }
                _ => 1,
            };
            (taps.map(move |tap| (first + (tap * dilation) as i64) as usize), count as f32)
        };
        (0..reach.outputs as usize).map(of_output).collect()
    }

    /// Outputs come in row-major order, and so do the inputs of each.
    #[inline(always)]
    fn for_each_meeting(&self, sides: &Sides, mut visit: impl FnMut(Meeting)) {
        let [depths, heights, widths] = [0, 1, 2].map(|dimension| self.along(dimension, sides));
        let channels = sides.channels as usize;
        let inputs = sides.reaches.map(|reach| reach.inputs as usize);
        let first = sides.firsts[0].map(|first| first as usize);
        let rows = (0..sides.batch as usize).flat_map(|image| depths.iter().map(move |depth| (image, depth)));
        let mut output = 0;
        for (image, depth, height) in
            rows.flat_map(|(image, depth)| heights.iter().map(move |height| (image, depth, height)))
        {
            for width in &widths {
                for (d, h) in depth.0.clone().flat_map(|d| height.0.clone().map(move |h| (d, h))) {
                    let row = ((image * inputs[0] + d) * inputs[1] + h) * inputs[2];
                    let position = ((first[0] + d) * self.field[1] + first[1] + h) * self.field[2] + first[2];
                    for w in width.0.clone() {
                        let input = (row + w) * channels..(row + w + 1) * channels;
                        visit(Meeting {
                            input,
                            output: output..output + channels,
                            position: (position + w) as i32,
                            divisor: depth.1 * height.1 * width.1,
                        });
                    }
                }
                output += channels;
            }
        }
    }

    fn maximum(&self, sides: &Sides, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let widened = (self.from != DType::F32)
            .then(|| vertex.input(0).map(|x| f32::load(self.from, x)))
            .transpose()?;
        let x = widened.as_deref().map_or_else(|| vertex.input::<f32>(0), Ok)?;
        let out = vertex.output::<u8>(1)?;
        let mut greatest = Scratch::new(out.len() / self.to.size());
        greatest.fill(f32::NEG_INFINITY);
        let greatest = &mut *greatest;
        if self.fold == Fold::Max {
            vertex.instructions().vectorize(
                #[inline(always)]
                || {
                    self.for_each_meeting(
                        sides,
                        #[inline(always)]
                        |met| {
                            for (max, &x) in greatest[met.output].iter_mut().zip(&x[met.input]) {
                                *max = max.combine(ReduceOp::Max, x);
                            }
                        },
                    );
                },
            );
        } else {
            let positions = vertex.output::<i32>(2)?;
            positions.fill(i32::MAX);
            self.for_each_meeting(sides, |met| {
                for ((max, position), &x) in
                    greatest[met.output.clone()].iter_mut().zip(&mut positions[met.output]).zip(&x[met.input])
                {
                    let wins = (x > *max) | (x.is_nan() & !max.is_nan()) | (*position == i32::MAX);
                    (*max, *position) = if wins { (x, met.position) } else { (*max, *position) };
                }
            });
        }
        f32::store(self.to, greatest, out, vertex.half());
        Ok(())
    }

    /// The cycles of a vertex that makes `[batch, channels]` results at each place of a `field`, from a `window`. It
    /// takes two slots for a vector under a tap, twice that with positions, and a few more for each pixel (inferred).
    pub(super) fn cycles(
        &self,
        target: &Target,
        [batch, channels]: [usize; 2],
        [field, window, kernel]: [[usize; 3]; 3],
    ) -> u64 {
        let stride =
            |dimension: usize| if self.is_backward { self.windows[dimension].settings().0[1] } else { 1 };
        let taps: u64 = (0..3)
            .map(|dimension| kernel[dimension].div_ceil(stride(dimension)).min(window[dimension]) as u64)
            .product();
        let vectors =
            batch * field.iter().product::<usize>() * channels.div_ceil(target.vector_width(self.from));
        185 + target.worker_cycles(vectors, taps * if self.fold == Fold::Locate { 4 } else { 2 } + 6)
    }
}

impl Codelet for Pooling {
    type Params = Sides;

    fn fields(&self) -> Vec<Field> {
        let mut fields = vec![Field::input("in", self.from), Field::output("out", self.to)];
        match (self.fold, self.is_backward) {
            (Fold::Locate, true) => fields.insert(1, Field::input("positions", DType::I32)),
            (Fold::Locate, false) => fields.push(Field::output("positions", DType::I32)),
            _ => {}
        }
        fields
    }

    fn compute(&self, sides: Sides, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let compares = matches!(self.fold, Fold::Max | Fold::Locate);
        if compares && !self.is_backward {
            return self.maximum(&sides, vertex);
        }
        let terms = Floats::read(vertex, 0, self.from)?;
        let positions = compares.then(|| vertex.input::<i32>(1)).transpose()?;
        write_floats(vertex, 1 + usize::from(compares), self.to, |sums| {
            sums.fill(0.0);
            self.for_each_meeting(&sides, |Meeting { input, output, position, divisor }| {
                let [from, to] = if self.is_backward { [output, input] } else { [input, output] };
                let pairs = sums[to].iter_mut().zip(&terms[from.clone()]);
                match positions {
                    Some(positions) => pairs
                        .zip(&positions[from])
                        .for_each(|((sum, &term), &at)| *sum += if at == position { term } else { 0.0 }),
                    None => pairs.for_each(|(sum, term)| *sum += term / divisor),
                }
            });
        })
    }

    fn estimate(&self, sides: Sides, sizes: &VertexSizes<'_>) -> Cost {
        let [field, window] = [self.is_backward, !self.is_backward].map(|is_input| {
            sides.reaches.map(|reach| if is_input { reach.inputs } else { reach.outputs } as usize)
        });
        let outer = [sides.batch as usize, sides.channels as usize];
        let kernel = sides.reaches.map(|reach| reach.taps as usize);
        let terms = if self.is_backward {
            sizes.elements(0).max(sizes.elements(1))
        } else {
            sizes.elements(1) * kernel.iter().product::<usize>()
        };
        Cost::cycles(self.cycles(sizes.target(), outer, [field, window, kernel])).flops(terms as u64)
    }

    fn name(&self) -> String {
        format!("Pool{}<{:?}, {}>", if self.is_backward { "Gradient" } else { "" }, self.fold, self.from)
    }

    fn code_bytes(&self) -> u64 {
        640
    }
}
