//! MatMul, with NumPy's broadcasting of the leading dimensions, Gemm and FusedMatMul.

use poplar_sim::Graph;
use poplin::{MatMulParams, MatMulPlan};
use popops::broadcast_shape;

use super::prelude::*;
use super::{Elementwise, Transpose, broadcasts_to, inverse};

pub(super) const OPERATORS: &[Operator] = &[
    operator("MatMul", 1, Numbers, import),
    operator("Gemm", 1, Numbers, gemm),
    microsoft("FusedMatMul", Floats, fused),
];

fn import(node: &mut Import<'_>) -> Values {
    let (a, b) = (node.input(0)?, node.input(1)?);
    Ok(vec![multiply(node, MatMul::PLAIN, a, b)?])
}

/// A vector is taken as a row on the left and a column on the right, and that dimension is dropped from the result.
pub(super) fn multiply(node: &mut Import<'_>, op: MatMul, a: ValueId, b: ValueId) -> crate::Result<ValueId> {
    let (left, right) = (node.shape(a), node.shape(b));
    let a = if let [k] = left[..] { node.reshaped(a, &[1, k])? } else { a };
    let b = if let [k] = right[..] { node.reshaped(b, &[k, 1])? } else { b };
    let product = node.add(op, &[a, b])?;
    let mut shape = node.shape(product);
    if left.len() == 1 {
        shape.remove(shape.len() - 2);
    }
    if right.len() == 1 {
        shape.pop();
    }
    node.reshaped(product, &shape)
}

fn fused(node: &mut Import<'_>) -> Values {
    let mut operands = [node.input(0)?, node.input(1)?];
    for (operand, side) in operands.iter_mut().zip(["A", "B"]) {
        let rank = node.rank(*operand);
        if node.flag(&format!("transBatch{side}"), false)? {
            ensure!(rank > 2, format!("`transBatch{side}`"), "needs three dimensions, not {rank}");
            *operand = node.moved(*operand, 0, rank - 2)?;
        }
        if node.flag(&format!("trans{side}"), false)? && rank > 1 {
            *operand = node.moved(*operand, rank - 1, rank - 2)?;
        }
    }
    let scale = node.float("alpha")?.unwrap_or(1.0);
    Ok(vec![multiply(node, MatMul::scaled(scale), operands[0], operands[1])?])
}

fn gemm(node: &mut Import<'_>) -> Values {
    let mut operands = [node.input(0)?, node.input(1)?];
    for (operand, flag) in operands.iter_mut().zip(["transA", "transB"]) {
        let rank = node.rank(*operand);
        let takes_any_rank = flag == "transA" && node.opset() >= 29;
        ensure!(
            rank == 2 || (takes_any_rank && rank > 0),
            "A and B",
            "must be matrices, not {}",
            node.ty(*operand)
        );
        if node.flag(flag, false)? && rank > 1 {
            *operand = node.moved(*operand, rank - 1, rank - 2)?;
        }
    }
    let [alpha, beta] = [node.float("alpha")?, node.float("beta")?].map(|factor| factor.unwrap_or(1.0));
    let product = multiply(node, MatMul::scaled(alpha), operands[0], operands[1])?;
    let broadcasts = node.opset() >= 7 || node.flag("broadcast", false)?;
    let Some(bias) = node.optional_input(2) else { return Ok(vec![product]) };
    let (own, full) = (node.shape(bias), node.shape(product));
    ensure!(
        if broadcasts { broadcasts_to(&own, &full) } else { own == full },
        "C",
        "{own:?} does not match {full:?}"
    );
    // As in BLAS, a beta of 0 leaves the bias unread.
    if beta == 0.0 {
        return Ok(vec![product]);
    }
    let bias = if beta == 1.0 { bias } else { node.map(scaled(beta, node.dtype(bias)), &[bias])? };
    Ok(vec![node.add(Elementwise::Add, &[product, bias])?])
}

/// The argument times `factor`, which need not be a value of f16.
fn scaled(factor: f32, dtype: DType) -> Expr {
    let wide = if dtype == DType::F16 { arg(0).cast(DType::F32) } else { arg(0) };
    (wide * f64::from(factor)).cast_like(arg(0))
}

/// Both operands have at least two dimensions.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct MatMul {
    /// It is applied before the product is rounded to f16, since that alone might overflow.
    pub scale: f32,
    /// Whether a product of f16 is given in f32.
    is_unrounded: bool,
}

impl MatMul {
    pub(super) fn scaled(scale: f32) -> Self {
        Self { scale, ..Self::PLAIN }
    }

    pub(crate) const PLAIN: Self = Self { scale: 1.0, is_unrounded: false };
    pub(crate) const UNROUNDED: Self = Self { scale: 1.0, is_unrounded: true };

    fn plan(self, graph: &Graph, site: &Site<'_>) -> Result<MatMulPlan> {
        let Some([owner, other]) = site.sharing.as_deref() else { return self.plan_alone(graph, site) };
        let [of_owner, of_other] =
            self.plan_alone(graph, owner)?.sharing_rhs(graph, self.plan_alone(graph, other)?);
        Ok(if site.created[1] { of_owner } else { of_other })
    }

    fn plan_alone(self, graph: &Graph, site: &Site<'_>) -> Result<MatMulPlan> {
        let [[groups, m, k], [.., n], _] = Grouped::all(&site.inputs).each_ref().map(Grouped::sizes);
        let params = MatMulParams::new(site.inputs[0].dtype, m, k, n)
            .groups(groups)
            .created_operands(site.created[0], site.created[1]);
        let params = if self == Self::PLAIN { params } else { params.unrounded() };
        MatMulPlan::new(graph, params, site.matmul)
    }
}

impl std::fmt::Debug for MatMul {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if *self == Self::PLAIN {
            f.write_str("MatMul")
        } else if self.is_unrounded {
            f.write_str("MatMul { unrounded }")
        } else {
            write!(f, "MatMul {{ scale: {} }}", self.scale)
        }
    }
}

/// How a tensor's dimensions are gathered into the three of a grouped product.
struct Grouped {
    /// The shape, padded with leading ones to the rank of the result.
    shape: Vec<usize>,
    axes: [Vec<usize>; 3],
}

impl Grouped {
    /// The two operands and the result. A leading dimension that only one operand has joins its rows or columns,
    /// so that the other operand is not repeated.
    fn all(inputs: &[&Type]) -> [Self; 3] {
        let rank = inputs[0].shape.len().max(inputs[1].shape.len());
        let [lhs, rhs] =
            [0, 1].map(|side| [&vec![1; rank - inputs[side].shape.len()], &inputs[side].shape[..]].concat());
        let (row, column) = (rank - 2, rank - 1);
        let leading = |keep: &dyn Fn(usize, usize) -> bool| {
            (0..row).filter(|&axis| keep(lhs[axis], rhs[axis])).collect::<Vec<_>>()
        };
        let groups = leading(&|a, b| a == b);
        let rows = leading(&|a, b| a != b && b == 1);
        let columns = leading(&|a, b| a != b && b != 1);
        let out = (0..rank)
            .map(|axis| if axis == column || columns.contains(&axis) { rhs[axis] } else { lhs[axis] })
            .collect();
        let axes = [groups, [rows, vec![row]].concat(), [columns, vec![column]].concat()];
        [lhs, rhs, out].map(|shape| Self { shape, axes: axes.clone() })
    }

    fn sizes(&self) -> [usize; 3] {
        self.axes.each_ref().map(|axes| axes.iter().map(|&axis| self.shape[axis]).product())
    }

    fn gather(&self, tensor: &Tensor) -> Result<Tensor> {
        tensor.reshape(&self.shape)?.dim_shuffle(&self.axes.concat())?.reshape(&self.sizes())
    }

    fn restore(&self, tensor: &Tensor) -> Result<Tensor> {
        let order = self.axes.concat();
        tensor
            .reshape(&order.iter().map(|&axis| self.shape[axis]).collect::<Vec<_>>())?
            .dim_shuffle(&inverse(&order))
    }
}

impl Op for MatMul {
    fn kind(&self) -> &'static str {
        "MatMul"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let (a, b) = (inputs[0], inputs[1]);
        let mismatch = || poplar_sim::Error::invalid("operands", format!("cannot multiply {a} by {b}"));
        let ([left @ .., m, k], [right @ .., rows, n]) = (&a.shape[..], &b.shape[..]) else {
            return Err(mismatch());
        };
        ensure!(
            k == rows && a.dtype == b.dtype && a.dtype != DType::Bool,
            "operands",
            "cannot multiply {a} by {b}"
        );
        let dtype = if self.is_unrounded { DType::F32 } else { poplin::result_type(a.dtype) };
        Ok(vec![Type::new(dtype, &[&broadcast_shape([left, right])?, &[*m, *n][..]].concat())])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|g, position, gradient| {
            let [own, other] = [position, 1 - position].map(|side| g.ty(g.input(side)).shape);
            let mut operands = [gradient, g.input(1 - position)];
            // A matrix that a whole batch shares gets one product over all the batch's rows, not one for each member.
            if position == 1 && own.len() == 2 && other.len() > 2 {
                let rows = other[..other.len() - 1].iter().product();
                operands =
                    [g.reshaped(operands[0], &[rows, own[1]])?, g.reshaped(operands[1], &[rows, own[0]])?];
            }
            let rank = g.ty(operands[1]).shape.len();
            let transposed = g.add(Transpose::to_last(rank - 2, rank), &operands[1..])?;
            g.add(*self, &if position == 0 { [operands[0], transposed] } else { [transposed, operands[0]] })
        })
    }

    fn multiply_adds(&self, inputs: &[&Type], result: &Type) -> f64 {
        result.len() as f64 * inputs[0].shape[inputs[0].shape.len() - 1] as f64
    }

    fn axes(&self, inputs: &[&Type], outputs: &[&Type]) -> Axes {
        let [left, right, out] = [inputs[0], inputs[1], outputs[0]].map(|ty| ty.shape.len() - 2);
        let axes = Axes::broadcast(inputs, outputs[0], 2)
            .link([Some(left), None], [Some(out)])
            .link([None, Some(right + 1)], [Some(out + 1)]);
        // Scaled integers are rounded, so their terms do not add up.
        let adds_up = self.linearity(inputs) != Linearity::None;
        if adds_up { axes.link([Some(left + 1), Some(right)], [None]) } else { axes }
    }

    fn linearity(&self, inputs: &[&Type]) -> Linearity {
        if *self == Self::PLAIN || inputs[0].dtype.is_real() {
            Linearity::InEach(&[0, 1])
        } else {
            Linearity::None
        }
    }

    fn lower(&self, cx: &mut Cx<'_>, site: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let [lhs, rhs, out] = Grouped::all(&site.inputs);
        let mut product =
            self.plan(cx, site)?.build(cx, &lhs.gather(&inputs[0])?, &rhs.gather(&inputs[1])?)?;
        if self.scale != 1.0 {
            let scaled = arg(0) * f64::from(self.scale);
            product = popops::map(cx, &scaled.cast(inputs[0].dtype()), &[&product])?;
        }
        Ok(vec![out.restore(&product)?])
    }

    fn layout_priority(&self, _: usize) -> u8 {
        1
    }

    fn create_input(&self, graph: &Graph, site: &Site<'_>, position: usize, name: &str) -> Result<Tensor> {
        let plan = self.plan(graph, site)?;
        let created =
            if position == 0 { plan.create_lhs(graph, name)? } else { plan.create_rhs(graph, name)? };
        Grouped::all(&site.inputs)[position].restore(&created)?.reshape(&site.inputs[position].shape)
    }
}
