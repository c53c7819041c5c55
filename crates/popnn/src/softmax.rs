//! Softmax, with each row's maximum subtracted first so that nothing overflows.

use poplar_sim::kit::{Floats, math, write_floats};
use poplar_sim::{Codelet, Cost, Cx, DType, Fault, Field, Part, Result, Tensor, Vertex, VertexSizes, ensure};
use popops::cycles::softmax_slots;
use popops::{ReduceOp, arg};

use crate::check_gradient;
use crate::rows::RowWork;

/// Softmax along `axis`. Sums are in f32. A row of nothing but -∞ gives NaN.
#[doc(alias = "softmaxStable")]
pub fn softmax(cx: &mut Cx<'_>, x: &Tensor, axis: usize) -> Result<Tensor> {
    ensure!(x.dtype().is_float(), "softmax", "needs floats, not {}", x.dtype());
    ensure!(axis < x.rank(), "softmax", "{x:?} has no axis {axis}");
    let dtype = x.dtype();
    let width = x.shape()[axis];
    let work = RowWork { dtype, width, passes: 3, slots_per_vector: softmax_slots(dtype), shared_rows: 0 };
    // Rows that are not the innermost axis would reach their tiles element by element.
    let is_innermost = x.shape()[axis + 1..].iter().all(|&size| size == 1);
    let Some(split) = work.whole_rows(cx, x.len() / width.max(1)).filter(|_| is_innermost) else {
        return spread(cx, x, axis);
    };

    let out = split.create(cx, dtype, width, "out")?;
    let vertices = split.vertices(Softmax(work), [x, &out], move |rows| {
        vec![Part::range(rows.start * width..rows.end * width); 2]
    })?;
    cx.execute("softmax", vertices)?;
    out.reshape(x.shape())
}

fn spread(cx: &mut Cx<'_>, x: &Tensor, axis: usize) -> Result<Tensor> {
    let max = per_row(cx, x, axis, ReduceOp::Max)?;
    let powers = popops::map(cx, &arg(0).score_sub(arg(1).cast(x.dtype())).exp(), &[x, &max])?;
    let total = per_row(cx, &powers, axis, ReduceOp::Sum)?;
    popops::map_in_place(cx, &(arg(0).cast(DType::F32) / arg(1)).cast(x.dtype()), &[&powers, &total])?;
    Ok(powers)
}

struct Softmax(RowWork);

impl Codelet for Softmax {
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        vec![Field::input("rows", self.0.dtype), Field::output("out", self.0.dtype)]
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let rows = Floats::read(vertex, 0, self.0.dtype)?;
        let width = self.0.width;
        let set = vertex.instructions();
        write_floats(vertex, 1, self.0.dtype, |out| {
            for (row, out) in rows.chunks_exact(width).zip(out.chunks_exact_mut(width)) {
                set.vectorize(
                    #[inline(always)]
                    || math::softmax(row, out),
                );
            }
        })
    }

    fn estimate(&self, (): (), sizes: &VertexSizes<'_>) -> Cost {
        Cost::cycles(self.0.cycles(sizes.target(), sizes.elements(0) / self.0.width))
            .flops(5 * sizes.elements(0) as u64)
    }

    fn name(&self) -> String {
        format!("Softmax<{}>", self.0.dtype)
    }

    fn code_bytes(&self) -> u64 {
        640
    }
}

/// The logarithm of [`softmax`], which stays finite where that underflows.
#[doc(alias = "logSoftmax")]
pub fn log_softmax(cx: &mut Cx<'_>, x: &Tensor, axis: usize) -> Result<Tensor> {
    ensure!(x.dtype().is_float(), "log_softmax", "needs floats, not {}", x.dtype());
    let max = per_row(cx, x, axis, ReduceOp::Max)?;
    let shifted = arg(0).cast(DType::F32) - arg(1);
    let powers = popops::map(cx, &shifted.clone().exp(), &[x, &max])?;
    let total = per_row(cx, &powers, axis, ReduceOp::Sum)?;
    let logarithm = popops::map(cx, &arg(0).log(), &[&total])?;
    popops::map(cx, &(shifted - arg(2)).cast(x.dtype()), &[x, &max, &logarithm])
}

/// The gradient of the input of [`softmax`], from its result `y` and the gradient of that.
#[doc(alias = "nonLinearityInputGradient")]
pub fn softmax_gradient(cx: &mut Cx<'_>, y: &Tensor, gradient: &Tensor, axis: usize) -> Result<Tensor> {
    check_gradient("softmax", y, gradient)?;
    let products = popops::map(cx, &(arg(0) * arg(1)), &[y, gradient])?;
    let total = per_row(cx, &products, axis, ReduceOp::Sum)?;
    let [y_wide, gradient_wide] = [0, 1].map(|position| arg(position).cast(DType::F32));
    popops::map(cx, &(y_wide * (gradient_wide - arg(2))).cast(y.dtype()), &[y, gradient, &total])
}

/// The gradient of the input of [`log_softmax`], from its result `y` and the gradient of that.
pub fn log_softmax_gradient(cx: &mut Cx<'_>, y: &Tensor, gradient: &Tensor, axis: usize) -> Result<Tensor> {
    check_gradient("log_softmax", y, gradient)?;
    let total = per_row(cx, gradient, axis, ReduceOp::Sum)?;
    let [y_wide, gradient_wide] = [0, 1].map(|position| arg(position).cast(DType::F32));
    popops::map(cx, &(gradient_wide - y_wide.exp() * arg(2)).cast(y.dtype()), &[y, gradient, &total])
}

/// A reduction along `axis`, in f32 and with that axis kept.
fn per_row(cx: &mut Cx<'_>, x: &Tensor, axis: usize, op: ReduceOp) -> Result<Tensor> {
    let reduced = popops::reduce_as(cx, x, &[axis], op, DType::F32)?;
    reduced.reshape(&[&x.shape()[..axis], &[1], &x.shape()[axis + 1..]].concat())
}
