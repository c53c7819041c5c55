//! Convolutions, pools, norms and losses of float64, spelt out in simpler operations.
//!
//! Their vertices are written for the chip's own floats. Software arithmetic is so slow that nothing is lost by this.

use poplar_sim::element_count;
use poplin::Window;
use popnn::{Nll, PoolKind, Reduction};

use super::prelude::*;
use super::{Gather, MatMul, Reduce};

/// Marks a tap that meets no input, but lies within the stated padding.
const PADDING: i64 = -1;
/// Marks a tap that lies beyond even that.
const BEYOND: i64 = -2;

/// `[taps, outputs]`: the position in the flattened input field that each tap meets at each output.
struct Taps {
    positions: Vec<i64>,
    shape: [usize; 2],
}

impl Taps {
    /// `meets` is given a window, a tap, an output and the number of inputs along one dimension.
    fn new(
        windows: &[Window],
        [inputs, outputs]: [&[usize]; 2],
        meets: fn(&Window, [i64; 3]) -> i64,
    ) -> crate::Result<Self> {
        /// The table has an entry for each product.
        const MAX_LEN: usize = 1 << 28;
        let mut all = Self { positions: vec![0], shape: [1, 1] };
        for ((window, &inputs), &outputs) in windows.iter().zip(inputs).zip(outputs) {
            let size = window.settings().0[0];
            let len = element_count(&[all.positions.len(), size, outputs])?;
            ensure!(len <= MAX_LEN, "float64", "is not supported for a field and a kernel this large");
            let shape = [all.shape[0] * size, all.shape[1] * outputs];
            let position = |entry: usize| {
                let tap = entry / shape[1];
                let output = entry % shape[1];
                let outer = all.positions[tap / size * all.shape[1] + output / outputs];
                let inner = meets(window, [tap % size, output % outputs, inputs].map(|number| number as i64));
                if outer.min(inner) < 0 { outer.min(inner) } else { outer * inputs as i64 + inner }
            };
            all = Self { positions: (0..len).map(position).collect(), shape };
        }
        Ok(all)
    }

    /// `[batch, channels, taps, outputs]`, with `filler` where a tap meets no input.
    fn of(&self, emit: &mut impl Emit, x: ValueId, filler: f32) -> crate::Result<ValueId> {
        let shape = emit.shape(x);
        let field: usize = shape[2..].iter().product();
        let flat = emit.reshaped(x, &[shape[0], shape[1], field])?;
        let filler = emit.float_constant(filler, DType::F64)?;
        let filler = emit.expanded(filler, &[shape[0], shape[1], 1])?;
        let padded = emit.joined(&[flat, filler], 2)?;
        let indices = self.table(emit, field as i64)?;
        emit.add(Gather::rows(2), &[padded, indices])
    }

    fn table(&self, emit: &mut impl Emit, absent: i64) -> crate::Result<ValueId> {
        let positions = self.positions.iter().map(|&position| if position < 0 { absent } else { position });
        Ok(emit.constant(Data::from(Vec::from_iter(positions)).reshape(&self.shape)?))
    }
}

fn forwards(window: &Window, [tap, output, inputs]: [i64; 3]) -> i64 {
    let ([_, stride, dilation], [low, high]) = window.settings();
    match output * stride as i64 + tap * dilation as i64 - low {
        input if (0..inputs).contains(&input) => input,
        input if input < inputs + high => PADDING,
        _ => BEYOND,
    }
}

/// As a transposed convolution sees it: its outputs are the window's inputs.
fn backwards(window: &Window, [tap, output, inputs]: [i64; 3]) -> i64 {
    let ([_, stride, dilation], [low, _]) = window.settings();
    let offset = output + low - tap * dilation as i64;
    let stride = stride as i64;
    if offset % stride == 0 && (0..inputs).contains(&(offset / stride)) { offset / stride } else { PADDING }
}

/// A convolution, plain or transposed, whose result has `shape`.
pub(super) fn convolve(
    emit: &mut impl Emit,
    [x, weights]: [ValueId; 2],
    windows: &[Window],
    groups: usize,
    is_transposed: bool,
    shape: &[usize],
) -> crate::Result<ValueId> {
    let (input, kernel) = (emit.shape(x), emit.shape(weights));
    let taps =
        Taps::new(windows, [&input[2..], &shape[2..]], if is_transposed { backwards } else { forwards })?;
    let depth = input[1] / groups * taps.shape[0];
    let seen = taps.of(emit, x, 0.0)?;
    let columns = emit.reshaped(seen, &[input[0], groups, depth, taps.shape[1]])?;
    let by_group = emit.reshaped(weights, &[groups, kernel[0] / groups, kernel[1], taps.shape[0]])?;
    let by_result = if is_transposed { emit.moved(by_group, 2, 1)? } else { by_group };
    let rows = emit.reshaped(by_result, &[groups, shape[1] / groups, depth])?;
    let product = emit.add(MatMul::PLAIN, &[rows, columns])?;
    emit.reshaped(product, shape)
}

/// The result, which has `shape`, and for a maximum its first position in the field.
pub(super) fn pool(
    emit: &mut impl Emit,
    x: ValueId,
    kind: PoolKind,
    windows: &[Window],
    shape: &[usize],
) -> Values {
    let taps = Taps::new(windows, [&emit.shape(x)[2..], &shape[2..]], forwards)?;
    let seen = taps.of(emit, x, if kind == PoolKind::Max { f32::NEG_INFINITY } else { 0.0 })?;
    let results = match kind {
        PoolKind::Max => {
            let best = emit.reduced(seen, ReduceOp::Max, &[2])?;
            let positions = taps.table(emit, i64::MAX)?;
            let wins = arg(0).equal(arg(1)) | arg(0).is_nan();
            let winners = emit.map(wins.select(arg(2), i64::MAX), &[seen, best, positions])?;
            vec![best, emit.reduced(winners, ReduceOp::Min, &[2])?]
        }
        PoolKind::Lp(p) => {
            let powers = emit.map(arg(0).abs().pow(f64::from(p)), &[seen])?;
            let sums = emit.reduced(powers, ReduceOp::Sum, &[2])?;
            vec![emit.map(arg(0).pow(1.0 / f64::from(p)), &[sums])?]
        }
        _ => {
            let least = if kind == PoolKind::Average { 0 } else { PADDING };
            let outputs = taps.shape[1];
            let count = |output: usize| {
                let own = taps.positions.iter().skip(output).step_by(outputs);
                own.filter(|&&position| position >= least).count().max(1) as i64
            };
            let counts = emit.constant(Vec::from_iter((0..outputs).map(count)));
            let sums = emit.reduced(seen, ReduceOp::Sum, &[2])?;
            vec![emit.map(arg(0) / arg(1).cast(DType::F64), &[sums, counts])?]
        }
    };
    results.into_iter().map(|result| emit.reshaped(result, shape)).collect()
}

/// For each element, the sum of squares over `size` neighbouring channels.
pub(super) fn local_squares(emit: &mut impl Emit, x: ValueId, size: usize) -> crate::Result<ValueId> {
    let shape = emit.shape(x);
    ensure!(
        shape.len() >= 2 && size > 0,
        "input",
        "needs a batch and a channel dimension, and a size above 0"
    );
    let squares = emit.map(arg(0).pow(2), &[x])?;
    let flat = emit.reshaped(squares, &[shape[0], shape[1], shape[2..].iter().product()])?;
    let by_position = emit.moved(flat, 1, 2)?;
    let window = Window::new(size).padding((size as i64 - 1) / 2, size as i64 / 2);
    let seen = Taps::new(&[window], [&shape[1..2]; 2], forwards)?.of(emit, by_position, 0.0)?;
    let sums = emit.add(Reduce { op: ReduceOp::Sum, axes: vec![2], keep_dims: false }, &[seen])?;
    let by_channel = emit.moved(sums, 2, 1)?;
    emit.reshaped(by_channel, &shape)
}

/// `x` normalised over `axes`, with its mean and its inverse deviation. The mean is 0 unless it `is_centred`.
pub(super) fn normalize(
    emit: &mut impl Emit,
    x: ValueId,
    axes: &[usize],
    is_centred: bool,
    epsilon: f32,
) -> Values {
    let mut mean = emit.reduced(x, ReduceOp::Mean, axes)?;
    if !is_centred {
        mean = emit.zeros(DType::F64, &emit.shape(mean))?;
    }
    let centred = emit.map(arg(0) - arg(1), &[x, mean])?;
    let squares = emit.map(arg(0).pow(2), &[centred])?;
    let variance = emit.reduced(squares, ReduceOp::Mean, axes)?;
    let factor = emit.map(1.0 / (arg(0) + f64::from(epsilon)).sqrt(), &[variance])?;
    Ok(vec![emit.map(arg(0) * arg(1), &[centred, factor])?, mean, factor])
}

pub(super) fn nll(emit: &mut impl Emit, nll: Nll, x: ValueId, labels: ValueId) -> crate::Result<ValueId> {
    /// The least that a probability counts as, in f32 too.
    const FLOOR: f64 = 1e-7;
    let (shape, rows) = (emit.shape(x), emit.shape(labels));
    let is_kept = |label: Expr| {
        nll.ignored().map_or(label.clone().equal(label.clone()), |ignored| !label.equal(ignored))
    };
    let label = arg(0).cast(DType::I64);
    let classes = shape[rows.len()];
    let is_valid = label.clone().less(classes as i64) & !label.clone().less(0);
    let checked = label.clone().require(is_valid | !is_kept(label), "a label is out of range");
    let labels = emit.map(checked, &[labels])?;
    let args = [emit.reshaped(labels, &[&rows[..], &[1]].concat())?, emit.iota(classes, 0)?, x];
    let logarithm = if nll.takes_logarithms() { arg(2) } else { arg(2).max(FLOOR).log() };
    let terms = emit.map((arg(0).equal(arg(1)) & is_kept(arg(0))).select(-logarithm, 0), &args)?;
    let sum =
        |axes: std::ops::Range<usize>| Reduce { op: ReduceOp::Sum, axes: axes.collect(), keep_dims: false };
    if nll.reduction() == Reduction::None {
        return emit.add(sum(rows.len()..shape.len()), &[terms]);
    }
    let total = emit.add(sum(0..shape.len()), &[terms])?;
    if nll.reduction() == Reduction::Sum {
        return Ok(total);
    }
    let kept = emit.map(is_kept(arg(0)).cast(DType::F64), &[labels])?;
    let count = emit.add(sum(0..rows.len()), &[kept])?;
    emit.map(arg(0) / arg(1).max(1), &[total, count])
}
