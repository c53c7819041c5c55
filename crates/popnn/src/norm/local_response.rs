//! Local response normalisation, which is a pooling along the channels.

use poplar_sim::{Cx, DType, Result, Tensor, ensure};
use poplin::Window;
use popops::{Expr, arg, map};

use super::wide;
use crate::{Pool, PoolKind, check_gradient};

/// Divides each element of `[batch, channels, …]` by `(bias + alpha × s / size)^beta`, where `s` is the sum of squares
/// over `size` channels around it. Of an even size, more come after it than before.
#[derive(Clone, Copy, Debug, PartialEq)]
#[doc(alias = "LRN")]
pub struct LocalResponseNorm {
    size: usize,
    alpha: f32,
    beta: f32,
    bias: f32,
}

impl LocalResponseNorm {
    /// Over `size` channels.
    pub fn new(size: usize) -> Self {
        Self { size, alpha: 1e-4, beta: 0.75, bias: 1.0 }
    }

    /// The scale of the mean square. The default is 1e-4.
    pub fn alpha(self, alpha: f32) -> Self {
        Self { alpha, ..self }
    }

    /// The exponent. The default is 0.75.
    pub fn beta(self, beta: f32) -> Self {
        Self { beta, ..self }
    }

    /// What is added before the power is taken. The default is 1.
    pub fn bias(self, bias: f32) -> Self {
        Self { bias, ..self }
    }

    /// Normalises `x`.
    pub fn apply(&self, cx: &mut Cx<'_>, x: &Tensor) -> Result<Tensor> {
        let sums = self.sums_of_squares(cx, x)?;
        map(cx, &(wide(0) * self.power(arg(1), 0.0)).cast(x.dtype()), &[x, &sums])
    }

    /// The gradient of `x`, from that of the result.
    pub fn input_gradient(&self, cx: &mut Cx<'_>, x: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        check_gradient("LRN", x, gradient)?;
        let sums = self.sums_of_squares(cx, x)?;
        let terms = map(cx, &(wide(0) * wide(2) * self.power(arg(1), 1.0)), &[x, &sums, gradient])?;
        let shared = self.window_sums(cx, &terms, self.size / 2)?;
        let slope = 2.0 * f64::from(self.alpha) * f64::from(self.beta) / self.size as f64;
        let total = wide(2) * self.power(arg(1), 0.0) - wide(0) * arg(3) * slope;
        map(cx, &total.cast(x.dtype()), &[x, &sums, gradient, &shared])
    }

    /// The divisor's base to the power `-beta - less`. A logarithm and an exponential cost far less than a power.
    fn power(&self, sums: Expr, less: f64) -> Expr {
        let base = sums * (f64::from(self.alpha) / self.size as f64) + f64::from(self.bias);
        (base.log() * (-f64::from(self.beta) - less)).exp()
    }

    fn sums_of_squares(&self, cx: &mut Cx<'_>, x: &Tensor) -> Result<Tensor> {
        ensure!(
            x.dtype().is_float() && x.rank() >= 2 && self.size > 0,
            "LRN",
            "cannot take {} channels of {x:?}",
            self.size
        );
        let squares = map(cx, &arg(0).cast(DType::F32).pow(2), &[x])?;
        self.window_sums(cx, &squares, (self.size - 1) / 2)
    }

    fn window_sums(&self, cx: &mut Cx<'_>, x: &Tensor, before: usize) -> Result<Tensor> {
        let shape = x.shape();
        let window = Window::new(self.size).padding(before as i64, (self.size - 1 - before) as i64);
        let along_channels =
            x.reshape(&[shape[0], shape[1], shape[2..].iter().product()])?.dim_shuffle(&[0, 2, 1])?;
        Pool::new(PoolKind::Sum, &[window])
            .apply(cx, &along_channels)?
            .dim_shuffle(&[0, 2, 1])?
            .reshape(shape)
    }
}
