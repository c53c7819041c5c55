//! Layer normalisation. The variance is taken around the mean, in a second pass, so a large mean does no harm.

use fearless_simd::{Level, dispatch};
use poplar_sim::{
    Codelet, Cost, Cx, DType, Fault, Field, Part, Result, Tensor, Vertex, VertexSizes, Vertices, ensure,
};
use popops::support::{Floats, sum, write_floats};
use popops::{ReduceOp, arg};

use crate::rows::RowWork;

/// The result of a normalisation. The statistics are f32, with size 1 in the normalised dimensions.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Normalized {
    /// The input, normalised, scaled and shifted.
    pub output: Tensor,
    /// The mean of each group of elements.
    pub mean: Tensor,
    /// `1 / sqrt(variance + epsilon)` of each group.
    pub inverse_deviation: Tensor,
}

/// Normalises over the dimensions from `first_axis` on. `scale` and `bias` must broadcast to those dimensions.
pub fn layer_norm(
    cx: &mut Cx<'_>,
    x: &Tensor,
    first_axis: usize,
    scale: Option<&Tensor>,
    bias: Option<&Tensor>,
    epsilon: f32,
) -> Result<Normalized> {
    let dtype = x.dtype();
    ensure!(dtype.is_float(), "layer_norm", "needs floats, not {dtype}");
    ensure!(first_axis < x.rank(), "layer_norm", "{x:?} has no axis {first_axis}");
    let (outer, inner) = x.shape().split_at(first_axis);
    let stretch = |operand: &Tensor| {
        ensure!(operand.dtype() == dtype, "layer_norm", "cannot apply {operand:?} to {x:?}");
        operand.broadcast_to(inner)
    };
    let (scale, bias) = (scale.map(stretch).transpose()?, bias.map(stretch).transpose()?);
    let per_row = [outer, &vec![1; inner.len()]].concat();

    let (width, shared_rows) = (inner.iter().product(), scale.iter().chain(&bias).count());
    // A sum, a sum of squared differences, and the normalisation with a load for each of scale and bias.
    let work =
        RowWork { dtype, width, passes: 3, slots_per_vector: 1 + 2 + 3 + shared_rows as u64, shared_rows };
    let Some(split) = work.whole_rows(cx, outer.iter().product()) else {
        return spread(cx, x, &per_row, first_axis, [scale, bias], epsilon);
    };
    let output = split.create(cx, dtype, width, "out")?;
    let mean = split.create(cx, DType::F32, 1, "mean")?;
    let inverse_deviation = split.create(cx, DType::F32, 1, "inverse_deviation")?;
    let codelet = LayerNorm { work, epsilon, has_scale: scale.is_some(), has_bias: bias.is_some() };
    let mut vertices = Vertices::new(
        codelet,
        [x, &output, &mean, &inverse_deviation].into_iter().chain(&scale).chain(&bias),
    );
    let whole_row = Part::range(0..width);
    for (tile, rows) in split.shares() {
        let (elements, rows) = (Part::range(rows.start * width..rows.end * width), Part::range(rows));
        vertices.add(
            tile,
            [&elements, &elements, &rows, &rows, &whole_row, &whole_row].into_iter().take(4 + shared_rows),
            (),
        );
    }
    cx.execute("layer_norm", vertices)?;
    Ok(Normalized {
        output: output.reshape(x.shape())?,
        mean: mean.reshape(&per_row)?,
        inverse_deviation: inverse_deviation.reshape(&per_row)?,
    })
}

fn spread(
    cx: &mut Cx<'_>,
    x: &Tensor,
    per_row: &[usize],
    first_axis: usize,
    [scale, bias]: [Option<Tensor>; 2],
    epsilon: f32,
) -> Result<Normalized> {
    let axes: Vec<_> = (first_axis..x.rank()).collect();
    let widened = |position| arg(position).cast(DType::F32);
    let mean = popops::reduce_as(cx, x, &axes, ReduceOp::Mean, DType::F32)?.reshape(per_row)?;
    let squares = popops::map(cx, &(widened(0) - arg(1)).pow(2), &[x, &mean])?;
    let variance = popops::reduce(cx, &squares, &axes, ReduceOp::Mean)?.reshape(per_row)?;
    let inverse_deviation = popops::map(cx, &(1.0 / (arg(0) + f64::from(epsilon)).sqrt()), &[&variance])?;

    let (mut expr, mut args) = ((widened(0) - arg(1)) * arg(2), vec![x, &mean, &inverse_deviation]);
    if let Some(scale) = &scale {
        expr = expr * widened(args.len());
        args.push(scale);
    }
    if let Some(bias) = &bias {
        expr = expr + widened(args.len());
        args.push(bias);
    }
    Ok(Normalized { output: popops::map(cx, &expr.cast(x.dtype()), &args)?, mean, inverse_deviation })
}

struct LayerNorm {
    work: RowWork,
    epsilon: f32,
    has_scale: bool,
    has_bias: bool,
}

impl LayerNorm {
    /// Returns the mean and the inverse deviation.
    #[inline(always)]
    fn row(&self, row: &[f32], scale: Option<&[f32]>, bias: Option<&[f32]>, out: &mut [f32]) -> (f32, f32) {
        let mean = sum(row, |x| x) / row.len() as f32;
        let variance = sum(row, |x| (x - mean) * (x - mean)) / row.len() as f32;
        let inverse_deviation = 1.0 / (variance + self.epsilon).sqrt();
        out.iter_mut().zip(row).for_each(|(out, x)| *out = (x - mean) * inverse_deviation);
        out.iter_mut().zip(scale.unwrap_or_default()).for_each(|(out, scale)| *out *= scale);
        out.iter_mut().zip(bias.unwrap_or_default()).for_each(|(out, bias)| *out += bias);
        (mean, inverse_deviation)
    }
}

impl Codelet for LayerNorm {
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        let dtype = self.work.dtype;
        let always = [
            Field::input("rows", dtype),
            Field::output("out", dtype),
            Field::output("mean", DType::F32),
            Field::output("inverse_deviation", DType::F32),
        ];
        let optional = [
            self.has_scale.then(|| Field::input("scale", dtype)),
            self.has_bias.then(|| Field::input("bias", dtype)),
        ];
        always.into_iter().chain(optional.into_iter().flatten()).collect()
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let RowWork { dtype, width, .. } = self.work;
        let rows = Floats::read(vertex, 0, dtype)?;
        let scale = self.has_scale.then(|| Floats::read(vertex, 4, dtype)).transpose()?;
        let bias = self
            .has_bias
            .then(|| Floats::read(vertex, 4 + usize::from(self.has_scale), dtype))
            .transpose()?;
        let (means, inverse_deviations) = (vertex.output::<f32>(2)?, vertex.output::<f32>(3)?);
        write_floats(vertex, 1, dtype, |out| {
            for (number, (row, out)) in rows.chunks_exact(width).zip(out.chunks_exact_mut(width)).enumerate()
            {
                (means[number], inverse_deviations[number]) =
                    dispatch!(Level::new(), _ => self.row(row, scale.as_deref(), bias.as_deref(), out));
            }
        })
    }

    fn estimate(&self, (): (), sizes: &VertexSizes<'_>) -> Cost {
        let flops_per_element = 6 + self.work.shared_rows;
        Cost::cycles(self.work.cycles(sizes.target(), sizes.elements(2)))
            .flops((flops_per_element * sizes.elements(0)) as u64)
    }

    fn name(&self) -> String {
        format!("LayerNorm<{}>", self.work.dtype)
    }

    fn code_bytes(&self) -> u64 {
        768
    }
}
