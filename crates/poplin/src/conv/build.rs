//! Turns a convolution's tensors into the order in which they are stored, and adds its vertices.

use poplar_sim::{Cx, Graph, Part, Result, Tensor, Vertices, ensure};
use popops::support::transpose;

use super::codelet::Sides;
use super::{AXES, ConvPlan, FIELD, GROUP, KERNEL, Role};
use crate::product::{Build, CODE_FRACTION, Problem, RESULT, Share, Split};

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
        let (role, mut given) = (self.geometry.pass.roles()[position], given.clone());
        // An operand that is stored channel by channel would travel element by element, so it may be transposed first.
        let channels = usize::from(role != Role::Weights);
        let (block, shape) = (role.axes().map(|axis| self.split.block[axis]), given.shape().to_vec());
        let is_worth_it = block[4] * block[5] > 1
            && 4 * block.iter().product::<usize>() as u64 > cx.target().tile_bytes / CODE_FRACTION;
        if is_worth_it && !given.is_empty() && given.innermost_axis() > channels {
            let sides =
                [shape[..channels].iter().product(), shape[channels], shape[channels + 1..].iter().product()];
            given = transpose(cx, &given.reshape(&sides)?)?.dim_shuffle(&[0, 2, 1])?.reshape(&shape)?;
        }
        let last = crate::support::channels_last(&given)?;
        let ordered = if role == Role::Weights { last.dim_shuffle(&[1, 2, 3, 4, 0])? } else { last };
        ordered.reshape(&self.problem.shape(position, &self.problem.sizes))
    }

    fn as_given(&self, position: usize, stored: &Tensor) -> Result<Tensor> {
        let shape = stored.shape();
        let mut last = stored.reshape(&[&shape[..4], &[self.problem.sizes[GROUP] * shape[5]]].concat())?;
        if self.geometry.pass.roles()[position] == Role::Weights {
            last = last.dim_shuffle(&[4, 0, 1, 2, 3])?;
        }
        crate::support::channels_second(&last, self.shapes[position].len() - 2)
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
        shares: &[Share<AXES>],
        accumulates: bool,
    ) -> Result<()> {
        let (geometry, roles) = (&self.geometry, self.geometry.pass.roles());
        let first = (1..)
            .zip(geometry.skips)
            .try_fold(first.clone(), |tensor, (axis, skip)| tensor.subsample(axis, skip))?;
        let mut vertices =
            Vertices::new(geometry.codelet(&self.problem, accumulates), [&first, second, partials]);
        for Share { tile, ranges, partial } in shares {
            let mut seen = ranges.clone();
            let reaches = std::array::from_fn(|dimension| {
                let (window, axis, len) =
                    (&geometry.windows[dimension], FIELD[dimension], first.shape()[1 + dimension]);
                let (own, taps) = (&ranges[axis], &ranges[KERNEL[dimension]]);
                if roles[0] == Role::Input {
                    seen[axis] = window.inputs_of(own, taps, len);
                    window.reach(&seen[axis], own, taps)
                } else {
                    seen[axis] = window.outputs_of(own, taps, len);
                    window.reach(own, &seen[axis], taps)
                }
            });
            let [window, other, result] = [(0, &seen), (1, ranges), (RESULT, ranges)]
                .map(|(position, ranges)| roles[position].axes().map(|axis| ranges[axis].clone()));
            let results = Part::block(&partials.shape()[1..], &result)
                .shifted(partial * partials.len() / partials.shape()[0]);
            let parts =
                [&Part::block(first.shape(), &window), &Part::block(second.shape(), &other), &results];
            vertices.add(*tile, parts, Sides::new(&ranges.each_ref().map(|range| range.len()), reaches));
        }
        cx.execute("convolve", vertices)
    }
}
