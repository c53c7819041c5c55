//! Normalisation. The variance is taken around the mean, in a second pass, so a large mean does no harm.

mod codelet;
mod local_response;

pub use local_response::LocalResponseNorm;
use poplar_sim::{Cx, DType, Result, Tensor, ensure};
use popops::{Expr, ReduceOp, arg, map, reduce, reduce_as};

/// Which elements are normalised together, and the epsilon that is added to their variance: 1e-5 by default.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    kind: Kind,
    epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Layer(usize),
    Rms(usize),
    Batch,
    Instance,
    Group(usize),
}

/// What a normalisation found, in f32, for each set of elements.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Statistics {
    /// The mean, or 0 for an RMS norm.
    pub mean: Tensor,
    /// `1 / sqrt(variance + epsilon)`
    pub inverse_deviation: Tensor,
}

impl Statistics {
    /// Statistics that were kept from an earlier [`Norm::apply`].
    pub fn new(mean: Tensor, inverse_deviation: Tensor) -> Self {
        Self { mean, inverse_deviation }
    }
}

/// A shape for the input in which whole axes are normalised.
struct Frame {
    shape: Vec<usize>,
    axes: Vec<usize>,
    /// That of a scale or bias with a value for each channel, in this frame.
    per_channel: Option<Vec<usize>>,
}

fn wide(position: usize) -> Expr {
    arg(position).cast(DType::F32)
}

/// Arguments 0 to 2 are the input, the mean and the inverse deviation.
fn normalised() -> Expr {
    (wide(0) - arg(1)) * arg(2)
}

impl Norm {
    /// Over the dimensions from `first_axis` on, to which a scale and bias must broadcast.
    pub fn layer(first_axis: usize) -> Self {
        Self { kind: Kind::Layer(first_axis), epsilon: 1e-5 }
    }

    /// As [`layer`](Self::layer), but around 0 instead of the mean.
    pub fn rms(first_axis: usize) -> Self {
        Self { kind: Kind::Rms(first_axis), ..Self::layer(0) }
    }

    /// Each channel of `[batch, channels, …]`, by this batch's own statistics. In this norm and the next two, a scale
    /// and bias have a value for each channel.
    #[doc(alias = "batchNormalise")]
    pub fn batch() -> Self {
        Self { kind: Kind::Batch, ..Self::layer(0) }
    }

    /// Each channel of each member of the batch.
    #[doc(alias = "instanceNormalise")]
    pub fn instance() -> Self {
        Self { kind: Kind::Instance, ..Self::layer(0) }
    }

    /// Each of so many runs of channels, in each member of the batch.
    #[doc(alias = "groupNormalise")]
    pub fn group(groups: usize) -> Self {
        Self { kind: Kind::Group(groups), ..Self::layer(0) }
    }

    /// What is added to the variance.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// The shape of the statistics: the input's with 1 where it is normalised, or `[batch, groups, 1, 1]`.
    pub fn statistics_shape(&self, input: &[usize]) -> Result<Vec<usize>> {
        self.frame(input).map(|frame| frame.statistics_shape())
    }

    /// `x` normalised, scaled and shifted, and its statistics.
    pub fn apply(
        &self,
        cx: &mut Cx<'_>,
        x: &Tensor,
        scale: Option<&Tensor>,
        bias: Option<&Tensor>,
    ) -> Result<(Tensor, Statistics)> {
        ensure!(x.dtype().is_float(), "norm", "needs floats, not {}", x.dtype());
        let frame = self.frame(x.shape())?;
        let [scale, bias] =
            [scale, bias].map(|operand| operand.map(|operand| frame.affine(x, operand)).transpose());
        let scale = scale?;
        let bias = bias?;
        let framed = x.reshape(&frame.shape)?;
        let per_set = frame.statistics_shape();
        let is_centred = !matches!(self.kind, Kind::Rms(_));
        if let Kind::Layer(first_axis) | Kind::Rms(first_axis) = self.kind
            && let Some([output, mean, inverse]) =
                codelet::whole_rows(cx, x, first_axis, [&scale, &bias], self.epsilon, is_centred)?
        {
            return Ok((
                output.reshape(x.shape())?,
                Statistics { mean: mean.reshape(&per_set)?, inverse_deviation: inverse.reshape(&per_set)? },
            ));
        }
        let mean = if is_centred {
            reduce_as(cx, &framed, &frame.axes, ReduceOp::Mean, DType::F32)?.reshape(&per_set)?
        } else {
            map(cx, &Expr::from(0.0), &[])?.broadcast_to(&per_set)?
        };
        let variance = frame.mean_of(cx, &(wide(0) - arg(1)).pow(2), &[&framed, &mean])?;
        let inverse_deviation = map(cx, &(1.0 / (arg(0) + f64::from(self.epsilon)).sqrt()), &[&variance])?;
        let scaled = if scale.is_some() { normalised() * wide(3) } else { normalised() };
        let args: Vec<_> =
            [&framed, &mean, &inverse_deviation].into_iter().chain(&scale).chain(&bias).collect();
        let shifted = if bias.is_some() { scaled + wide(args.len() - 1) } else { scaled };
        Ok((
            map(cx, &shifted.cast(x.dtype()), &args)?.reshape(x.shape())?,
            Statistics { mean, inverse_deviation },
        ))
    }

    /// The gradient of `x`, from that of the result.
    #[doc(alias = "normStatisticsGradients")]
    pub fn input_gradient(
        &self,
        cx: &mut Cx<'_>,
        x: &Tensor,
        scale: Option<&Tensor>,
        statistics: &Statistics,
        gradient: &Tensor,
    ) -> Result<Tensor> {
        let frame = self.backward_frame(x, statistics, gradient)?;
        let framed = x.reshape(&frame.shape)?;
        let gradient = gradient.reshape(&frame.shape)?;
        let scaled = match scale {
            Some(scale) => map(cx, &(wide(0) * wide(1)), &[&gradient, &frame.affine(x, scale)?])?,
            None => gradient,
        };
        let mut args = vec![&framed, &statistics.mean, &statistics.inverse_deviation, &scaled];
        let slope = frame.mean_of(cx, &(normalised() * wide(3)), &args)?;
        let is_centred = !matches!(self.kind, Kind::Rms(_));
        let shift = is_centred
            .then(|| reduce_as(cx, &scaled, &frame.axes, ReduceOp::Mean, DType::F32)?.reshape(slope.shape()))
            .transpose()?;
        args.extend([&slope].into_iter().chain(&shift));
        let centred = if is_centred { wide(3) - arg(5) } else { wide(3) };
        map(cx, &((centred - normalised() * arg(4)) * arg(2)).cast(x.dtype()), &args)?.reshape(x.shape())
    }

    /// The gradient of a scale of this `shape`. That of a bias is a plain sum.
    #[doc(alias = "normParamGradients")]
    pub fn scale_gradient(
        &self,
        cx: &mut Cx<'_>,
        x: &Tensor,
        shape: &[usize],
        statistics: &Statistics,
        gradient: &Tensor,
    ) -> Result<Tensor> {
        let frame = self.backward_frame(x, statistics, gradient)?;
        let args = [
            &x.reshape(&frame.shape)?,
            &statistics.mean,
            &statistics.inverse_deviation,
            &gradient.reshape(&frame.shape)?,
        ];
        let fits = match frame.per_channel {
            Some(_) => shape == &x.shape()[1..2],
            None => popops::broadcast_shape([shape, x.shape()]).is_ok_and(|joint| joint == x.shape()),
        };
        ensure!(fits, "norm", "{x:?} cannot have a scale of the shape {shape:?}");
        let products = map(cx, &(normalised() * wide(3)), &args)?;
        let mut kept = frame.per_channel.as_deref().unwrap_or(shape).iter().rev();
        let axes: Vec<_> =
            (0..frame.shape.len()).rev().filter(|_| kept.next().is_none_or(|&size| size == 1)).collect();
        reduce_as(cx, &products, &axes, ReduceOp::Sum, x.dtype())?.reshape(shape)
    }

    fn backward_frame(&self, x: &Tensor, statistics: &Statistics, gradient: &Tensor) -> Result<Frame> {
        crate::check_gradient("norm", x, gradient)?;
        let frame = self.frame(x.shape())?;
        let shape = frame.statistics_shape();
        let given = [&statistics.mean, &statistics.inverse_deviation];
        ensure!(
            given.iter().all(|given| given.shape() == shape),
            "norm",
            "needs statistics of the shape {shape:?}, not {given:?}"
        );
        Ok(frame)
    }

    fn frame(&self, shape: &[usize]) -> Result<Frame> {
        let rank = shape.len();
        let epsilon = self.epsilon;
        ensure!(epsilon.is_finite() && epsilon >= 0.0, "norm", "cannot have the epsilon {epsilon}");
        if let Kind::Layer(first_axis) | Kind::Rms(first_axis) = self.kind {
            ensure!(first_axis < rank, "norm", "{shape:?} has no axis {first_axis}");
            return Ok(Frame {
                shape: shape.to_vec(),
                axes: (first_axis..rank).collect(),
                per_channel: None,
            });
        }
        ensure!(rank >= 2, "norm", "{shape:?} has no channels");
        let Kind::Group(groups) = self.kind else {
            let axes = (self.kind == Kind::Batch).then_some(0).into_iter().chain(2..rank).collect();
            return Ok(Frame {
                shape: shape.to_vec(),
                axes,
                per_channel: Some([&shape[1..2], &vec![1; rank - 2]].concat()),
            });
        };
        ensure!(
            groups > 0 && shape[1].is_multiple_of(groups),
            "norm",
            "{} channels cannot make {groups} groups",
            shape[1]
        );
        let each = shape[1] / groups;
        let field = shape[2..].iter().product();
        Ok(Frame {
            shape: vec![shape[0], groups, each, field],
            axes: vec![2, 3],
            per_channel: Some(vec![groups, each, 1]),
        })
    }
}

impl Frame {
    fn statistics_shape(&self) -> Vec<usize> {
        self.shape
            .iter()
            .enumerate()
            .map(|(axis, &size)| if self.axes.contains(&axis) { 1 } else { size })
            .collect()
    }

    fn affine(&self, x: &Tensor, operand: &Tensor) -> Result<Tensor> {
        let fits = operand.dtype() == x.dtype()
            && (self.per_channel.is_none() || operand.shape() == &x.shape()[1..2]);
        ensure!(fits, "norm", "cannot apply {operand:?} to {x:?}");
        self.per_channel
            .as_ref()
            .map_or_else(|| operand.broadcast_to(&self.shape[self.axes[0]..]), |shape| operand.reshape(shape))
    }

    fn mean_of(&self, cx: &mut Cx<'_>, expr: &Expr, args: &[&Tensor]) -> Result<Tensor> {
        let terms = map(cx, expr, args)?;
        reduce(cx, &terms, &self.axes, ReduceOp::Mean)?.reshape(&self.statistics_shape())
    }
}
