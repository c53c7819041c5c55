//! Turns a convolution's tensors into the order in which they are stored, and adds its vertices.

use std::ops::Range;

use poplar_sim::{Axis, Cx, Graph, Part, Result, Tensor, ensure};
use popops::transpose;

use super::codelet::{Convolve, Sides};
use super::plan::Geometry;
use super::{AXES, ConvPass, ConvPlan, FIELD, GROUP, IN, KERNEL, OUT, Role};
use crate::product::kernel::{PANEL, ROWS};
use crate::product::{Build, CODE_FRACTION, Problem, RESULT, Split, suit_columns};

impl ConvPlan {
    /// A variable for the pass's first operand.
    #[doc(alias = "createInput")]
    pub fn create_first(&self, graph: &Graph, name: &str) -> Result<Tensor> {
        self.as_given(0, &self.create(graph, 0, name)?)
    }

    /// A variable for the pass's second operand: the weights, unless it is for their gradient.
    #[doc(alias = "createWeights")]
    pub fn create_second(&self, graph: &Graph, name: &str) -> Result<Tensor> {
        self.as_given(1, &self.create(graph, 1, name)?)
    }

    /// Adds the pass. Operands in another layout work too, and pay for the exchange.
    pub fn build(&self, cx: &mut Cx<'_>, first: &Tensor, second: &Tensor) -> Result<Tensor> {
        for (operand, shape) in [first, second].into_iter().zip(&self.shapes) {
            let dtype = self.problem.dtype;
            ensure!(
                (operand.dtype(), operand.shape()) == (dtype, shape),
                "convolution",
                "needs {dtype}{shape:?}, not {operand:?}"
            );
        }
        cx.note_plan(self);
        let operands = [self.as_stored(cx, 0, first)?, self.as_stored(cx, 1, second)?];
        self.as_given(RESULT, &self.product(cx, &operands)?)
    }

    fn as_stored(&self, cx: &mut Cx<'_>, position: usize, given: &Tensor) -> Result<Tensor> {
        let role = self.geometry.pass.roles()[position];
        let mut given = given.clone();
        // An operand that is stored channel by channel would travel element by element, so it may be transposed first.
        let channels = usize::from(role != Role::Weights);
        let block = role.axes().map(|axis| self.split.block[axis]);
        let shape = given.shape().to_vec();
        let is_worth_it = block[4] * block[5] > 1
            && 4 * block.iter().product::<usize>() as u64 > cx.target().tile_bytes / CODE_FRACTION;
        if is_worth_it && !given.is_empty() && given.innermost_axis() > channels {
            let sides =
                [shape[..channels].iter().product(), shape[channels], shape[channels + 1..].iter().product()];
            given = transpose(cx, &given.reshape(&sides)?)?.dim_shuffle(&[0, 2, 1])?.reshape(&shape)?;
        }
        let last = crate::images::channels_last(&given)?;
        let ordered = if role == Role::Weights { last.dim_shuffle(&[1, 2, 3, 4, 0])? } else { last };
        ordered.reshape(&self.problem.shape(position, &self.problem.sizes))
    }

    fn as_given(&self, position: usize, stored: &Tensor) -> Result<Tensor> {
        let shape = stored.shape();
        let mut last = stored.reshape(&[&shape[..4], &[self.problem.sizes[GROUP] * shape[5]]].concat())?;
        if self.geometry.pass.roles()[position] == Role::Weights {
            last = last.dim_shuffle(&[4, 0, 1, 2, 3])?;
        }
        crate::images::channels_second(&last, self.shapes[position].len() - 2)
    }
}

impl Build<AXES> for ConvPlan {
    fn planned(&self) -> (&Problem<AXES>, &Split<AXES>) {
        (&self.problem, &self.split)
    }

    fn multiply(
        &self,
        cx: &mut Cx<'_>,
        [first, second]: &[Tensor; 2],
        partials: &Tensor,
        pass: &[usize; AXES],
        accumulates: bool,
    ) -> Result<()> {
        let geometry = self.geometry;
        let first = (1..)
            .zip(geometry.skips)
            .try_fold(first.clone(), |tensor, (axis, skip)| tensor.subsample(axis, skip))?;
        let summed = geometry.pass.summed_axes();
        let cuts = summed.map(|axis| self.split.block[axis]);
        let codelet = Convolve { cuts, ..geometry.codelet(&self.problem, accumulates) };
        let terms = summed.iter().map(|&axis| pass[axis]).product();
        let suit = |number: usize, axis: Axis| match number {
            // The host gains little by cutting a row of pixels, and would have to copy it.
            _ if number == FIELD[2] && pass[FIELD[1]] > 1 => axis.grain(pass[number]),
            _ if number == FIELD[2] => axis.grain(ROWS),
            GROUP => axis.grain(PANEL.div_ceil(pass[OUT])),
            IN if geometry.pass == ConvPass::WeightGradient => axis.grain(8 * ROWS),
            IN | OUT => suit_columns(axis, self.problem.dtype, [terms, pass[number]]),
            _ => axis,
        };
        let shapes = [&first, second].map(|operand| operand.shape().to_vec());
        let describe = move |ranges: &[Range<usize>]| {
            let (window, sides) = geometry.window(&shapes[0], ranges);
            ([window, geometry.second_part(&shapes[1], ranges, cuts)], sides)
        };
        let vertices = self.vertices(cx, codelet, [&first, second, partials], pass, suit, describe)?;
        cx.execute("convolve", vertices)
    }
}

impl Geometry {
    /// What a block sees of the first operand, which has this shape.
    fn window(&self, shape: &[usize], ranges: &[Range<usize>]) -> (Part, Sides) {
        let role = self.pass.roles()[0];
        let mut seen = role.axes().map(|axis| ranges[axis].clone());
        let reaches = std::array::from_fn(|dimension| {
            let window = &self.windows[dimension];
            let len = shape[1 + dimension];
            let own = &ranges[FIELD[dimension]];
            let taps = &ranges[KERNEL[dimension]];
            let seen = &mut seen[1 + dimension];
            if role == Role::Input {
                *seen = window.inputs_of(own, taps, len);
                window.reach(seen, own, taps)
            } else {
                *seen = window.outputs_of(own, taps, len);
                window.reach(own, seen, taps)
            }
        });
        (Part::block(shape, &seen), Sides::new(&std::array::from_fn(|axis| ranges[axis].len()), reaches))
    }

    /// A block's part of the second operand. Where the kernel reads it as it lies, one partial's rows follow another's.
    fn second_part(&self, shape: &[usize], ranges: &[Range<usize>], cuts: [usize; 4]) -> Part {
        let [a, b, c, d, groups, columns] = self.pass.roles()[1].axes().map(|axis| ranges[axis].clone());
        let part = |[a, b, c, d]: [Range<usize>; 4]| {
            Part::block(shape, &[a, b, c, d, groups.clone(), columns.clone()])
        };
        let rows = [a, b, c, d];
        let is_one_partial = rows.iter().zip(cuts).all(|(range, cut)| range.len() <= cut);
        let is_in_order = is_one_partial || rows[..3].iter().all(|range| range.len() == 1);
        if is_in_order || self.pass == ConvPass::InputGradient {
            return part(rows);
        }
        self.pass.partials(rows, cuts).into_iter().map(part).collect()
    }
}
