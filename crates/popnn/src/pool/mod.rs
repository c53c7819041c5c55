//! Pooling in one to three dimensions. A vertex receives its window with the halo once, and its padding as parameters.

mod codelet;
mod plan;

use codelet::{Fold, Pooling};
use plan::Layout;
use poplar_sim::{Cx, DType, Result, Tensor, ensure};
use poplin::Window;
use poplin::images::three;
use popops::{ReduceOp, arg, cast, map, reduce, reduce_as};

/// What a window's elements become. Padding is not among them.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[doc(alias = "PoolingType")]
pub enum PoolKind {
    /// The greatest, or NaN if there is one. It also takes integers of 8 and 16 bits.
    Max,
    /// Their sum.
    Sum,
    /// Their mean.
    Average,
    /// Their sum, over their number and that of the padding in the window.
    AverageWithPadding,
    /// Their p-norm.
    Lp(f32),
}

/// Pooling of images `[batch, channels, field…]`.
#[derive(Clone, Debug, PartialEq)]
#[doc(alias = "PoolParams")]
pub struct Pool {
    kind: PoolKind,
    windows: Vec<Window>,
    ceil_mode: bool,
}

impl Pool {
    /// With a window for each dimension of the field.
    pub fn new(kind: PoolKind, windows: &[Window]) -> Self {
        Self { kind, windows: windows.to_vec(), ceil_mode: false }
    }

    /// Keeps a last window that hangs over the end of the padding, unless it begins after the input.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// The shape of the result for an input of this type and shape.
    pub fn shape(&self, dtype: DType, input: &[usize]) -> Result<Vec<usize>> {
        let is_small_integer = dtype.is_integer() && dtype.size() <= 2;
        ensure!(
            dtype.is_float() || (is_small_integer && self.kind == PoolKind::Max),
            "pool",
            "cannot take the {:?} of {dtype}",
            self.kind
        );
        ensure!(
            !matches!(self.kind, PoolKind::Lp(p) if p <= 0.0 || !p.is_finite()),
            "pool",
            "{:?} is not a norm",
            self.kind
        );
        ensure!(
            (1..=3).contains(&self.windows.len()),
            "pool",
            "has {} dimensions, but must have 1 to 3",
            self.windows.len()
        );
        ensure!(
            input.len() == self.windows.len() + 2,
            "pool",
            "{} windows do not go with an input of {input:?}",
            self.windows.len()
        );
        ensure!(
            poplar_sim::element_count(&input[2..])? < i32::MAX as usize,
            "pool",
            "a field of {input:?} is too large"
        );
        let outputs = |(window, &size): (&Window, &usize)| {
            let ([_, stride, _], [low, high]) = window.settings();
            let floor = window.outputs(size);
            if !self.ceil_mode {
                return floor;
            }
            let ceil = window.padding(low, high.saturating_add_unsigned(stride as u64) - 1).outputs(size)?;
            Ok(ceil - usize::from(ceil > 0 && ((ceil - 1) * stride) as i64 >= size as i64 + low))
        };
        input[..2].iter().copied().map(Ok).chain(self.windows.iter().zip(&input[2..]).map(outputs)).collect()
    }

    /// Pools `x`.
    #[doc(alias = "pool")]
    pub fn apply(&self, cx: &mut Cx<'_>, x: &Tensor) -> Result<Tensor> {
        self.shape(x.dtype(), x.shape())?;
        let PoolKind::Lp(p) = self.kind else { return Ok(self.forward(cx, x, self.fold())?.remove(0)) };
        let powers = map(cx, &arg(0).cast(DType::F32).abs().pow(f64::from(p)), &[x])?;
        let sums = self.forward(cx, &powers, Fold::Sum)?.remove(0);
        map(
            cx,
            &if p == 2.0 { arg(0).sqrt() } else { arg(0).pow(1.0 / f64::from(p)) }.cast(x.dtype()),
            &[&sums],
        )
    }

    /// Each window's greatest element, and its first row-major position within the field, as i32.
    pub fn max_with_positions(&self, cx: &mut Cx<'_>, x: &Tensor) -> Result<(Tensor, Tensor)> {
        ensure!(self.kind == PoolKind::Max, "pool", "{:?} has no positions", self.kind);
        let mut results = self.forward(cx, x, Fold::Locate)?;
        Ok((results.remove(0), results.remove(0)))
    }

    /// The gradient of the floats `x`, from the result `y` and the gradient of that.
    #[doc(alias = "poolInputGradient")]
    pub fn input_gradient(
        &self,
        cx: &mut Cx<'_>,
        x: &Tensor,
        y: &Tensor,
        gradient: &Tensor,
    ) -> Result<Tensor> {
        let shape = self.shape(x.dtype(), x.shape())?;
        let fit = x.dtype().is_float()
            && [y, gradient].iter().all(|given| (given.dtype(), given.shape()) == (x.dtype(), &shape));
        ensure!(fit, "pool", "{y:?} and {gradient:?} do not go with {x:?}");
        let wide = |position| arg(position).cast(DType::F32);
        match self.kind {
            PoolKind::Max => {
                let positions = self.max_with_positions(cx, x)?.1;
                self.backward(cx, x, &[gradient.clone(), positions], Fold::Locate)
            }
            PoolKind::Lp(p) => {
                let exponent = f64::from(p) - 1.0;
                let shares =
                    map(cx, &arg(1).equal(0).select(0, wide(0) / wide(1).pow(exponent)), &[gradient, y])?;
                let summed = self.backward(cx, x, &[shares], Fold::Sum)?;
                let slope = arg(1).equal(0).select(0, wide(1).sign() * wide(1).abs().pow(exponent));
                map(cx, &(arg(0) * slope).cast(x.dtype()), &[&summed, x])
            }
            _ => self.backward(cx, x, std::slice::from_ref(gradient), self.fold()),
        }
    }

    fn fold(&self) -> Fold {
        match self.kind {
            PoolKind::Max => Fold::Max,
            PoolKind::Sum | PoolKind::Lp(_) => Fold::Sum,
            PoolKind::Average => Fold::Mean { with_padding: false },
            PoolKind::AverageWithPadding => Fold::Mean { with_padding: true },
        }
    }

    fn codelet(&self, x: &Tensor, fold: Fold, dtype: DType, is_backward: bool) -> Pooling {
        let windows = three(&self.windows, Window::new(1));
        let field = three(&x.shape()[2..], 1);
        Pooling { fold, windows, field, from: dtype, to: dtype, is_backward }
    }

    /// The values, and for `Fold::Locate` their positions.
    fn forward(&self, cx: &mut Cx<'_>, x: &Tensor, fold: Fold) -> Result<Vec<Tensor>> {
        let shape = self.shape(x.dtype(), x.shape())?;
        let dtype = x.dtype();
        let floats = if dtype.is_float() { x.clone() } else { cast(cx, x, DType::F32)? };
        let layout = Layout::new(&shape, x.innermost_axis() > 1);
        let partials = self.codelet(x, fold, floats.dtype(), false).add(cx, &layout, &[floats])?;
        let mut results = if partials[0].shape()[0] == 1 {
            partials.iter().map(|partials| partials.index(0)).collect::<Result<_>>()?
        } else if let Fold::Sum | Fold::Mean { .. } = fold {
            vec![reduce_as(cx, &partials[0], &[0], ReduceOp::Sum, dtype)?]
        } else {
            let max = reduce(cx, &partials[0], &[0], ReduceOp::Max)?;
            let first = partials.get(1).map(|positions| {
                let is_max = arg(0).equal(arg(1)) | arg(0).is_nan();
                let candidates =
                    map(cx, &is_max.select(arg(2), i64::from(i32::MAX)), &[&partials[0], &max, positions])?;
                reduce(cx, &candidates, &[0], ReduceOp::Min)
            });
            [Ok(max)].into_iter().chain(first).collect::<Result<Vec<_>>>()?
        };
        if !dtype.is_float() {
            results[0] = cast(cx, &results[0], dtype)?;
        }
        results.iter().map(|result| layout.restore(result)).collect()
    }

    fn backward(&self, cx: &mut Cx<'_>, x: &Tensor, operands: &[Tensor], fold: Fold) -> Result<Tensor> {
        let layout = Layout::new(x.shape(), x.innermost_axis() > 1);
        layout.restore(
            &self.codelet(x, fold, operands[0].dtype(), true).add(cx, &layout, operands)?[0].index(0)?,
        )
    }
}
