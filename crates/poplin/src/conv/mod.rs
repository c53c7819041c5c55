//! Convolution in one to three dimensions, and its two gradients.
//!
//! The three are one sum over the same axes, and differ in which tensor is the result. Tensors are stored with their
//! channels innermost. A vertex receives its window with the halo once, and its padding as parameters.

mod build;
mod codelet;
mod kernel;
mod plan;

use std::ops::Range;

pub use plan::ConvPlan;
use poplar_sim::{Cx, DType, Result, Tensor, element_count, ensure};

use crate::{MatMulOptions, Window};

/// The axes of a convolution. Channels count within a group, and the field is the result's if that has one.
const BATCH: usize = 0;
const FIELD: [usize; 3] = [1, 2, 3];
const KERNEL: [usize; 3] = [4, 5, 6];
const GROUP: usize = 7;
const IN: usize = 8;
const OUT: usize = 9;
const AXES: usize = 10;

/// One of a convolution's tensors, or its gradient.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Input,
    Weights,
    Output,
}

impl Role {
    fn axes(self) -> &'static [usize; 6] {
        match self {
            Self::Input => &[BATCH, FIELD[0], FIELD[1], FIELD[2], GROUP, IN],
            Self::Weights => &[KERNEL[0], KERNEL[1], KERNEL[2], IN, GROUP, OUT],
            Self::Output => &[BATCH, FIELD[0], FIELD[1], FIELD[2], GROUP, OUT],
        }
    }
}

/// Which of a convolution's three products is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ConvPass {
    /// The input and the weights give the output.
    Forward,
    /// The output's gradient and the weights give the input's gradient. This is also the transposed convolution.
    InputGradient,
    /// The input and the output's gradient give the weights' gradient.
    #[doc(alias = "calculateWeightDeltas")]
    WeightGradient,
}

impl ConvPass {
    /// The axes that the result lacks, in the order in which a vertex goes through their terms.
    fn summed_axes(self) -> [usize; 4] {
        match self {
            Self::Forward => [KERNEL[0], KERNEL[1], KERNEL[2], IN],
            Self::InputGradient => [KERNEL[0], KERNEL[1], KERNEL[2], OUT],
            Self::WeightGradient => [BATCH, FIELD[0], FIELD[1], FIELD[2]],
        }
    }

    /// What each partial covers of `ranges` along the summed axes, which are cut after every so many, in their order.
    fn partials(self, ranges: [Range<usize>; 4], cuts: [usize; 4]) -> Vec<[Range<usize>; 4]> {
        // Channels are dealt to tiles before taps are.
        let order = if self == Self::WeightGradient { [0, 1, 2, 3] } else { [3, 0, 1, 2] };
        let mut partials = vec![ranges];
        for axis in order {
            let cut = |whole: [Range<usize>; 4]| {
                whole[axis].clone().step_by(cuts[axis]).map(move |start| {
                    let mut part = whole.clone();
                    part[axis] = start..whole[axis].end.min(start.saturating_add(cuts[axis]));
                    part
                })
            };
            if partials[0][axis].len() > cuts[axis] {
                partials = partials.into_iter().flat_map(cut).collect();
            }
        }
        partials
    }

    /// The two operands and the result. The first operand is the one that is seen through windows.
    fn roles(self) -> [Role; 3] {
        match self {
            Self::Forward => [Role::Input, Role::Weights, Role::Output],
            Self::InputGradient => [Role::Output, Role::Weights, Role::Input],
            Self::WeightGradient => [Role::Input, Role::Output, Role::Weights],
        }
    }
}

/// What is to be convolved. Images are `[batch, channels, field…]`, and the weights are
/// `[output channels, input channels / groups, kernel…]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ConvParams {
    dtype: DType,
    input: Vec<usize>,
    output_channels: usize,
    windows: Vec<Window>,
    groups: usize,
    created: [bool; 2],
}

impl ConvParams {
    /// A convolution of floats of the shape `input`, with a window for each dimension of the field, and with both
    /// operands to be created by the plan.
    pub fn new(dtype: DType, input: &[usize], output_channels: usize, windows: &[Window]) -> Self {
        Self {
            dtype,
            input: input.to_vec(),
            output_channels,
            windows: windows.to_vec(),
            groups: 1,
            created: [true; 2],
        }
    }

    /// Divides the channels into this many independent convolutions. With one for each channel, it is depthwise.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Says which of a pass's two operands the plan will create. It counts on having to fetch the others.
    pub fn created_operands(self, first: bool, second: bool) -> Self {
        Self { created: [first, second], ..self }
    }

    /// The shapes of a pass's two operands and of its result.
    pub fn shapes(&self, pass: ConvPass) -> Result<[Vec<usize>; 3]> {
        let Self { dtype, input, output_channels, windows, groups, .. } = self;
        ensure!(dtype.is_float() || dtype.is_ipu_fp8(), "convolution", "needs floats, not {dtype}");
        ensure!(
            (1..=3).contains(&windows.len()),
            "convolution",
            "has {} dimensions, but must have 1 to 3",
            windows.len()
        );
        ensure!(
            input.len() == windows.len() + 2,
            "convolution",
            "{} windows do not go with an input of {input:?}",
            windows.len()
        );
        let divides = *groups > 0 && input[1] % groups == 0 && output_channels % groups == 0;
        ensure!(
            divides,
            "convolution",
            "{} input and {output_channels} output channels cannot make {groups} groups",
            input[1]
        );
        let field = windows.iter().zip(&input[2..]).map(|(window, &size)| window.outputs(size));
        let output = [vec![input[0], *output_channels], field.collect::<Result<_>>()?].concat();
        let weights: Vec<_> = [*output_channels, input[1] / groups]
            .into_iter()
            .chain(windows.iter().map(|window| window.size))
            .collect();
        [input, &output, &weights].iter().try_for_each(|shape| element_count(shape).map(drop))?;
        Ok(pass.roles().map(|role| match role {
            Role::Input => input.clone(),
            Role::Weights => weights.clone(),
            Role::Output => output.clone(),
        }))
    }
}

/// One pass of a convolution, on its two operands as they lie. For weights, make a [`ConvPlan`] and let it create them.
pub fn convolution(
    cx: &mut Cx<'_>,
    params: &ConvParams,
    pass: ConvPass,
    first: &Tensor,
    second: &Tensor,
) -> Result<Tensor> {
    ConvPlan::new(cx, params.clone().created_operands(false, false), pass, MatMulOptions::default())?
        .build(cx, first, second)
}
