//! Conv and ConvTranspose. Each, and each of their gradients, is one pass of the same convolution.

use poplar_sim::Graph;
use poplin::{ConvParams, ConvPass, ConvPlan, Window};

use super::prelude::*;
use super::window::{LIMIT, Padding, Slide, list};
use super::{Elementwise, doubles};

pub(super) const OPERATORS: &[Operator] = &[
    operator("Conv", 1, Floats, |node| import(node, ConvPass::Forward)),
    operator("ConvTranspose", 1, Floats, |node| import(node, ConvPass::InputGradient)),
    operator("CausalConvWithState", 27, Floats, causal),
];

fn import(node: &mut Import<'_>, pass: ConvPass) -> Values {
    let x = node.input(0)?;
    let weights = node.input(1)?;
    let bias = node.optional_input(2);
    let y = convolve(node, pass, x, weights)?;
    Ok(vec![bias.map_or(Ok(y), |bias| add_bias(node, y, bias))?])
}

/// Each channel by itself, over its past and the input. The end of those is the next past.
fn causal(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let weights = node.input(1)?;
    let bias = node.optional_input(2);
    let past = node.optional_input(3);
    let is_gated = node.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    let dilation = node.int("dilation")?.unwrap_or(1);
    ensure!((1..LIMIT).contains(&dilation), "attribute `dilation`", "cannot be {dilation}");
    let (shape, kernel) = (node.shape(x), node.shape(weights));
    let agree = shape.len() == 3 && matches!(kernel[..], [channels, 1, (1..)] if channels == shape[1]);
    ensure!(agree, "weights", "of {kernel:?} do not go with an input of {shape:?}");
    let history = (kernel[2] - 1).saturating_mul(dilation as usize);
    let wanted = [shape[0], shape[1], history];
    ensure!(
        past.is_none_or(|past| node.shape(past) == wanted),
        "past_state",
        "must have the shape {wanted:?}"
    );
    let all = match past {
        Some(past) => node.joined(&[past, x], 2)?,
        None => node.padded(x, 2, [history, 0])?,
    };
    let present = node.sliced(all, 2, shape[2]..shape[2] + history)?;
    if node.ty(x).len() == 0 {
        return Ok(vec![x, present]);
    }
    let windows = vec![Window::new(kernel[2]).dilation(dilation as usize)];
    let conv = Conv {
        pass: ConvPass::Forward,
        input: node.shape(all),
        output_channels: shape[1],
        windows,
        groups: shape[1],
    };
    let y = node.add(conv, &[all, weights])?;
    let y = bias.map_or(Ok(y), |bias| add_bias(node, y, bias))?;
    Ok(vec![if is_gated { node.map(arg(0) * arg(0).sigmoid(), &[y])? } else { y }, present])
}

/// The convolution that the node's attributes describe.
pub(super) fn convolve(
    node: &mut Import<'_>,
    pass: ConvPass,
    x: ValueId,
    weights: ValueId,
) -> crate::Result<ValueId> {
    let shape = node.shape(x);
    let kernel = node.shape(weights);
    let groups = node.count("group")?.unwrap_or(1);
    ensure!(
        shape.len() > 2 && shape.len() == kernel.len(),
        "weights",
        "of {kernel:?} do not go with an input of {shape:?}"
    );
    check_stated_kernel(node, &kernel)?;
    let slides = Slide::read(node, &kernel[2..])?;
    let (input, windows) = if pass == ConvPass::Forward {
        (shape.clone(), slides.iter().zip(&shape[2..]).map(|(slide, &size)| slide.over(size)).collect())
    } else {
        let (field, windows) = transposed_field(node, &slides, &shape[2..])?;
        ([vec![shape[0], kernel[1].saturating_mul(groups)], field].concat(), windows)
    };
    let conv = Conv { pass, input, output_channels: kernel[0], windows, groups };
    if [x, weights].iter().all(|&operand| node.dtype(operand) == DType::F64) {
        let result =
            conv.infer(&[&Type::new(DType::F32, &shape), &Type::new(DType::F32, &kernel)])?.remove(0);
        return doubles::convolve(
            node,
            [x, weights],
            &conv.windows,
            groups,
            !conv.is_forward(),
            &result.shape,
        );
    }
    node.add(conv, &[x, weights])
}

/// `kernel_shape` may repeat what the shape of the weights says.
pub(super) fn check_stated_kernel(node: &mut Import<'_>, kernel: &[usize]) -> crate::Result<()> {
    let stated = node.ints("kernel_shape")?.map(|given| sizes("kernel_shape", &given)).transpose()?;
    ensure!(
        stated.is_none_or(|stated| stated == kernel[2..]),
        "attribute `kernel_shape`",
        "is not that of the weights, {kernel:?}"
    );
    Ok(())
}

pub(super) fn add_bias(node: &mut Import<'_>, y: ValueId, bias: ValueId) -> crate::Result<ValueId> {
    let channels = node.shape(y)[1];
    ensure!(
        node.shape(bias) == [channels],
        "bias",
        "must have the shape [{channels}], not {:?}",
        node.shape(bias)
    );
    let bias = node.reshaped(bias, &[vec![channels], vec![1; node.rank(y) - 2]].concat())?;
    node.add(Elementwise::Add, &[y, bias])
}

/// The field that a transposed convolution gives, and the windows that take that back to `field`.
fn transposed_field(
    node: &mut Import<'_>,
    slides: &[Slide],
    field: &[usize],
) -> crate::Result<(Vec<usize>, Vec<Window>)> {
    let extra = list(node, "output_padding", field.len(), 0)?;
    let asked = node.ints("output_shape")?;
    let has_its_rank =
        asked.as_ref().is_none_or(|asked| [field.len(), field.len() + 2].contains(&asked.len()));
    ensure!(has_its_rank, "attribute `output_shape`", "must have {} sizes", field.len());
    let along = |(axis, slide): (usize, &Slide)| {
        let span = slide.span(field[axis]);
        let full = span.saturating_add(extra[axis]);
        let same = (field[axis] as i64).saturating_mul(slide.stride);
        let asked = asked.as_ref().map(|asked| asked[asked.len() - field.len() + axis]);
        let size = asked.unwrap_or(if slide.padding == Padding::Given {
            full.saturating_sub(slide.pads[0] + slide.pads[1])
        } else {
            same
        });
        ensure!(
            (0..LIMIT).contains(&size) && span < LIMIT * LIMIT,
            "the output",
            "would have the size {size} along axis {}",
            axis + 2
        );
        let low = match slide.padding {
            Padding::Given if asked.is_none() => slide.pads[0],
            padding => Slide::low_share(full - size, padding != Padding::Same { extra_first: false }),
        };
        Ok((size as usize, slide.with_padding([low, span - low - size])))
    };
    slides.iter().enumerate().map(along).collect()
}

#[derive(Clone, Debug)]
pub(crate) struct Conv {
    pass: ConvPass,
    /// These two are the forward pass's.
    input: Vec<usize>,
    output_channels: usize,
    windows: Vec<Window>,
    groups: usize,
}

impl Conv {
    fn params(&self, dtype: DType) -> ConvParams {
        ConvParams::new(dtype, &self.input, self.output_channels, &self.windows).groups(self.groups)
    }

    fn plan(&self, graph: &Graph, site: &Site<'_>) -> Result<ConvPlan> {
        ConvPlan::new(
            graph,
            self.params(site.inputs[0].dtype).created_operands(site.created[0], site.created[1]),
            self.pass,
            site.matmul,
        )
    }

    /// Whether the first axis of its weights is that of the result's channels.
    pub(crate) fn is_forward(&self) -> bool {
        self.pass == ConvPass::Forward
    }

    /// The weights that would make each channel of the result larger by its factor.
    pub(crate) fn scale_channels(
        &self,
        emit: &mut impl Emit,
        weights: ValueId,
        factors: ValueId,
    ) -> crate::Result<ValueId> {
        let shape = emit.shape(weights);
        let groups = self.groups;
        let rows = shape[0] / groups;
        let taps = shape[2..].iter().product();
        let by_channel =
            if self.pass == ConvPass::Forward { [groups, rows, 1, 1] } else { [groups, 1, shape[1], 1] };
        let operands =
            [emit.reshaped(weights, &[groups, rows, shape[1], taps])?, emit.reshaped(factors, &by_channel)?];
        let scaled = emit.add(Elementwise::Mul, &operands)?;
        emit.reshaped(scaled, &shape)
    }
}

impl Op for Conv {
    fn kind(&self) -> &'static str {
        match self.pass {
            ConvPass::Forward => "Conv",
            ConvPass::InputGradient => "ConvTranspose",
            ConvPass::WeightGradient => "ConvWeightsGrad",
        }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let dtype = inputs[0].dtype;
        let [first, second, result] =
            self.params(dtype).shapes(self.pass)?.map(|shape| Type { dtype, shape });
        ensure!(
            [&first, &second] == inputs,
            "operands",
            "are {} and {}, but {} groups need {first} and {second}",
            inputs[0],
            inputs[1],
            self.groups
        );
        Ok(vec![Type { dtype: poplin::result_type(dtype), ..result }])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|g, position, gradient| {
            let (pass, operands) = match (self.pass, position) {
                (ConvPass::Forward, 0) => (ConvPass::InputGradient, [gradient, g.input(1)]),
                (ConvPass::Forward, _) => (ConvPass::WeightGradient, [g.input(0), gradient]),
                (ConvPass::InputGradient, 0) => (ConvPass::Forward, [gradient, g.input(1)]),
                (ConvPass::InputGradient, _) => (ConvPass::WeightGradient, [gradient, g.input(0)]),
                (ConvPass::WeightGradient, _) => return Err(super::no_gradient()),
            };
            g.add(Self { pass, ..self.clone() }, &operands)
        })
    }

    fn multiply_adds(&self, inputs: &[&Type], result: &Type) -> f64 {
        let outputs = if self.pass == ConvPass::Forward { result } else { inputs[0] };
        outputs.len() as f64 * inputs[1].shape[1..].iter().product::<usize>() as f64
    }

    fn divide(&self, request: &Request<'_>) -> Option<Division> {
        let letters = match (self.pass, self.groups) {
            (ConvPass::WeightGradient, _) => return None,
            (ConvPass::Forward, 1) => "ni, oi -> no",
            (ConvPass::InputGradient, 1) => "no, oi -> ni",
            // Each part must have whole groups.
            _ if self.groups.is_multiple_of(request.split.runs * request.parts) => "nc, c -> nc",
            _ => "n -> n",
        };
        Axes::parse(letters).divide(request)
    }

    fn resized(&self, inputs: &[Type], outputs: &[Type]) -> Option<Arc<dyn Op>> {
        let input = if self.pass == ConvPass::Forward { &inputs[0] } else { &outputs[0] }.shape.clone();
        let weights = &inputs[1].shape;
        let groups = input[1].checked_div(weights[1]).unwrap_or(self.groups);
        Some(Arc::new(Self { input, output_channels: weights[0], groups, ..self.clone() }))
    }

    fn lower(&self, cx: &mut Cx<'_>, site: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![self.plan(cx, site)?.build(cx, &inputs[0], &inputs[1])?])
    }

    fn layout_priority(&self, _: usize) -> u8 {
        1
    }

    fn create_input(&self, graph: &Graph, site: &Site<'_>, position: usize, name: &str) -> Result<Tensor> {
        let plan = self.plan(graph, site)?;
        if position == 0 { plan.create_first(graph, name) } else { plan.create_second(graph, name) }
    }
}
