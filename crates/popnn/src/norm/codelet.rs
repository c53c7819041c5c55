//! Layer and RMS norm in one vertex, for rows that are short enough to be whole on a tile.

use poplar_sim::kit::{Floats, sum, write_floats};
use poplar_sim::{Codelet, Cost, Cx, DType, Fault, Field, Part, Result, Tensor, Vertex, VertexSizes};

use crate::rows::RowWork;

/// The result, the mean and the inverse deviation, row by row, unless the rows are better spread.
pub(super) fn whole_rows(
    cx: &mut Cx<'_>,
    x: &Tensor,
    first_axis: usize,
    [scale, bias]: [&Option<Tensor>; 2],
    epsilon: f32,
    is_centred: bool,
) -> Result<Option<[Tensor; 3]>> {
    let dtype = x.dtype();
    let (outer, inner) = x.shape().split_at(first_axis);
    let width = inner.iter().product();
    let shared_rows = scale.iter().chain(bias).count();
    // A sum, a sum of squared differences, and the normalisation with a load for each of scale and bias.
    let work = RowWork {
        dtype,
        width,
        passes: 2 + u64::from(is_centred),
        slots_per_vector: u64::from(is_centred) + 2 + 3 + shared_rows as u64,
        shared_rows,
    };
    let Some(split) = work.whole_rows(cx, outer.iter().product()) else {
        return Ok(None);
    };
    let output = split.create(cx, dtype, width, "out")?;
    let mean = split.create(cx, DType::F32, 1, "mean")?;
    let inverse_deviation = split.create(cx, DType::F32, 1, "inverse_deviation")?;
    let codelet =
        LayerNorm { work, epsilon, is_centred, has_scale: scale.is_some(), has_bias: bias.is_some() };
    let tensors = [x, &output, &mean, &inverse_deviation].into_iter().chain(scale).chain(bias);
    let vertices = split.vertices(codelet, tensors, move |rows| {
        let elements = rows.start * width..rows.end * width;
        let ranges = [elements.clone(), elements, rows.clone(), rows, 0..width, 0..width];
        ranges.into_iter().take(4 + shared_rows).map(Part::range).collect()
    })?;
    cx.execute("layer_norm", vertices)?;
    Ok(Some([output, mean, inverse_deviation]))
}

struct LayerNorm {
    work: RowWork,
    epsilon: f32,
    is_centred: bool,
    has_scale: bool,
    has_bias: bool,
}

impl LayerNorm {
    /// Returns the mean and the inverse deviation.
    #[inline(always)]
    fn row(&self, row: &[f32], scale: Option<&[f32]>, bias: Option<&[f32]>, out: &mut [f32]) -> (f32, f32) {
        let mean = if self.is_centred { sum(row, |x| x) / row.len() as f32 } else { 0.0 };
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
        let means = vertex.output::<f32>(2)?;
        let inverse_deviations = vertex.output::<f32>(3)?;
        let set = vertex.instructions();
        write_floats(vertex, 1, dtype, |out| {
            for (number, (row, out)) in rows.chunks_exact(width).zip(out.chunks_exact_mut(width)).enumerate()
            {
                (means[number], inverse_deviations[number]) = set.vectorize(
                    #[inline(always)]
                    || self.row(row, scale.as_deref(), bias.as_deref(), out),
                );
            }
        })
    }

    fn estimate(&self, (): (), sizes: &VertexSizes<'_>) -> Cost {
        let flops_per_element = 6 + self.work.shared_rows;
        Cost::cycles(self.work.cycles(sizes.target(), sizes.elements(2)))
            .flops((flops_per_element * sizes.elements(0)) as u64)
    }

    fn name(&self) -> String {
        format!("{}Norm<{}>", if self.is_centred { "Layer" } else { "Rms" }, self.work.dtype)
    }

    fn code_bytes(&self) -> u64 {
        768
    }
}
