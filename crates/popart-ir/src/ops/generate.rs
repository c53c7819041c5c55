//! Operators that count, or compare with a count: Range, EyeLike, Trilu and OneHot.

use super::prelude::*;

pub(super) const OPERATORS: &[Operator] = &[
    operator("Range", 11, Numbers, range).with_settings(&[0, 1, 2]).without_gradient(),
    operator("EyeLike", 9, Any, eye).without_gradient(),
    operator("Trilu", 14, Any, triangle),
    operator("OneHot", 9, Numbers, one_hot).with_settings(&[0, 1]),
];

fn range(node: &mut Import<'_>) -> Values {
    let inputs = [node.input(0)?, node.input(1)?, node.input(2)?];
    let dtype = node.dtype(inputs[0]);
    ensure!(
        inputs.iter().all(|&input| node.dtype(input) == dtype && node.ty(input).len() == 1),
        "inputs",
        "must each be one {dtype}"
    );
    node.element_type("stash_type")?;
    let (len, wide) = if dtype.is_real() {
        let mut number =
            |name, position| node.known_number(name, position).map(|number| number.unwrap_or_default());
        let start = number("start", 0)?;
        let limit = number("limit", 1)?;
        let delta = number("delta", 2)?;
        match dtype {
            DType::F64 => (((limit - start) / delta).ceil(), dtype),
            _ => ((f64::from((limit - start) as f32) / delta).ceil(), DType::F32),
        }
    } else {
        let mut number =
            |position: usize| node.known_ints(inputs[position]).map(|numbers| i128::from(numbers[0]));
        let (start, limit, delta) = (number(0)?, number(1)?, number(2)?);
        (
            (limit - start + delta - delta.signum()).checked_div(delta).map_or(f64::NAN, |len| len as f64),
            DType::I64,
        )
    };
    ensure!(len.is_finite(), "inputs", "must be finite, and the step cannot be 0");
    let args = [node.iota(len as usize, 0)?, node.reshaped(inputs[0], &[])?, node.reshaped(inputs[2], &[])?];
    Ok(vec![node.map((arg(1).cast(wide) + arg(0).cast(wide) * arg(2).cast(wide)).cast(dtype), &args)?])
}

/// `of(column - row, k)` for the last two dimensions of `shape`.
fn by_diagonal(
    node: &mut Import<'_>,
    shape: &[usize],
    k: ValueId,
    of: fn(Expr, Expr) -> Expr,
) -> crate::Result<ValueId> {
    let &[.., rows, columns] = shape else { return Err(Error::invalid("input", "needs two dimensions")) };
    ensure!(node.ty(k).len() == 1, "k", "must be one integer");
    let args = [node.iota(columns, 0)?, node.iota(rows, 1)?, node.reshaped(k, &[])?];
    node.map(of(arg(0) - arg(1), arg(2)), &args)
}

fn eye(node: &mut Import<'_>) -> Values {
    let like = node.input(0)?;
    let k = node.int("k")?.unwrap_or(0);
    ensure!(node.rank(like) == 2, "input", "must have two dimensions");
    let k = node.constant(Data::scalar(k));
    let dtype = node.element_type("dtype")?.unwrap_or(node.dtype(like));
    let is_one = by_diagonal(node, &node.shape(like), k, Expr::equal)?;
    Ok(vec![node.cast(is_one, dtype)?])
}

fn triangle(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let k = node.optional_input(1).unwrap_or_else(|| node.constant(Data::scalar(0_i64)));
    let keeps =
        if node.flag("upper", true)? { |diagonal, k: Expr| k.less_equal(diagonal) } else { Expr::less_equal };
    let is_kept = by_diagonal(node, &node.shape(x), k, keeps)?;
    Ok(vec![node.map(arg(0).select(arg(1), 0), &[is_kept, x])?])
}

fn one_hot(node: &mut Import<'_>) -> Values {
    let indices = node.input(0)?;
    let depth = required("depth", node.known_number("depth", 1)?)?;
    let values = node.input(2)?;
    ensure!(
        depth >= 0.0 && node.shape(values) == [2],
        "inputs",
        "need a depth that is not negative, and two values"
    );
    let axis = axis(node.int("axis")?.unwrap_or(-1), node.rank(indices) + 1)?;
    let indices = node.cast(indices, DType::I64)?;
    let args = [
        node.add(OneHot { depth: depth as usize, axis }, &[indices])?,
        node.picked(values, 0, 1)?,
        node.picked(values, 0, 0)?,
    ];
    Ok(vec![node.map(arg(0).select(arg(1), arg(2)), &args)?])
}

/// The i64 numbers from 0.
#[derive(Debug)]
pub(crate) struct Iota {
    pub len: usize,
}

impl Op for Iota {
    fn kind(&self) -> &'static str {
        "Iota"
    }

    fn infer(&self, _: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![Type::new(DType::I64, &[self.len])])
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, _: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![popops::iota(cx, DType::I64, self.len)?])
    }
}

/// Gives bools.
#[derive(Debug)]
pub(super) struct OneHot {
    pub depth: usize,
    pub axis: usize,
}

impl Op for OneHot {
    fn kind(&self) -> &'static str {
        "OneHot"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let (outer, inner) = inputs[0].shape.split_at(self.axis);
        Ok(vec![Type::new(DType::Bool, &[outer, &[self.depth], inner].concat())])
    }

    fn axes(&self, _: &[&Type], outputs: &[&Type]) -> Axes {
        Axes::moving((0..).zip((0..outputs[0].shape.len()).filter(|&axis| axis != self.axis)))
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![popops::one_hot(cx, &inputs[0], self.axis, self.depth)?])
    }
}
