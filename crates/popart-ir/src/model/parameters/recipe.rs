//! How a stored tensor follows from a parameter, where an exporter has folded that away.

use poplar_sim::ndarray::{ArrayD, Axis, Slice};

use crate::Array;
use crate::array::from_bytes;

/// What was done to the parameter. The default is nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Recipe {
    /// The parameter is a matrix, and was transposed.
    pub is_transposed: bool,
    /// The parameter is a vector, and was given more dimensions.
    pub is_vector: bool,
    pub is_reshaped: bool,
    pub is_expanded: bool,
    /// Only some of its elements were taken, by the operation of this name.
    pub part: Option<String>,
    /// That part is rows of a table, in any order.
    pub is_looked_up: bool,
    /// PyTorch's names of element-wise operations, in order.
    pub functions: Vec<String>,
}

/// One node that does a part of a recipe.
pub(super) enum Step {
    Transpose,
    Function(&'static str),
    WithNumber(&'static str, Array),
    Reshape(Vec<usize>),
    Expand(Vec<usize>),
}

type Map = fn(f64) -> f64;

/// PyTorch's name, ONNX's, the function, and its inverse.
const FUNCTIONS: [(&str, &str, Map, Map); 8] = [
    ("neg", "Neg", |x| -x, |y| -y),
    ("reciprocal", "Reciprocal", f64::recip, f64::recip),
    ("exp", "Exp", f64::exp, f64::ln),
    ("log", "Log", f64::ln, f64::exp),
    ("sqrt", "Sqrt", f64::sqrt, |y| y * y),
    ("tanh", "Tanh", f64::tanh, f64::atanh),
    ("sigmoid", "Sigmoid", |x| 1.0 / (1.0 + (-x).exp()), |y| (y / (1.0 - y)).ln()),
    ("softplus", "Softplus", |x| x.exp().ln_1p(), |y| y.exp_m1().ln()),
];

type Binary = fn(f64, f64) -> f64;

/// Operations with a number that the file has lost: the two names, the operation, and the number from `x` and `y`.
const WITH_NUMBER: [(&str, &str, Binary, Binary); 3] = [
    ("mul", "Mul", |x, number| x * number, |x, y| y / x),
    ("div", "Div", |x, number| x / number, |x, y| x / y),
    ("add", "Add", |x, number| x + number, |x, y| y - x),
];

pub(super) fn is_function(name: &str) -> bool {
    FUNCTIONS.iter().any(|function| function.0 == name)
}

pub(super) fn takes_number(name: &str) -> bool {
    WITH_NUMBER.iter().any(|operation| operation.0 == name)
}

impl Recipe {
    pub(super) fn transposed() -> Self {
        Self { is_transposed: true, ..Self::default() }
    }

    /// Whether it keeps each element as it is.
    pub(super) fn only_rearranges(&self) -> bool {
        self.functions.is_empty() && !self.is_expanded
    }

    /// The least of these tells most about the parameter.
    pub(super) fn loss(&self) -> impl Ord + use<> {
        (self.part.is_some(), self.is_expanded, self.is_reshaped, self.functions.len(), self.is_transposed)
    }

    /// The parameter from which `stored` was made, if that can be told.
    pub(super) fn invert(&self, stored: &Array) -> Option<Array> {
        let mut parameter = stored.clone();
        if !self.only_rearranges() {
            let mut values = if self.is_expanded { unexpanded(&stored.to_f64())? } else { stored.to_f64() };
            for name in self.functions.iter().rev() {
                values.mapv_inplace(FUNCTIONS.iter().find(|function| function.0 == name)?.3);
            }
            values.iter().all(|value| value.is_finite()).then_some(())?;
            parameter = Array::from(values).convert(stored.element_type()).ok()?;
        }
        if self.is_vector {
            parameter = parameter.reshape(&[parameter.len()]).ok()?;
        }
        if self.is_transposed { transposed(&parameter) } else { Some(parameter) }
    }

    /// The nodes that make `stored` of `parameter`, if it can be made so.
    pub(super) fn steps(&self, parameter: &Array, stored: &Array) -> Option<Vec<Step>> {
        (parameter.element_type() == stored.element_type()).then_some(())?;
        let mut steps = Vec::from_iter(self.is_transposed.then_some(Step::Transpose));
        let given = if self.is_transposed { transposed(parameter)? } else { parameter.clone() };
        let mut shape = stored.shape().to_vec();
        if self.only_rearranges() {
            (given.to_bytes() == stored.to_bytes()).then_some(())?;
        } else {
            let wanted = self.before_expanding(given.shape(), stored.to_f64())?;
            shape = wanted.shape().to_vec();
            steps.extend(self.function_steps(&given, &wanted)?);
        }
        if given.shape() != shape {
            steps.push(Step::Reshape(shape.clone()));
        }
        if shape != stored.shape() {
            steps.push(Step::Expand(stored.shape().to_vec()));
        }
        Some(steps)
    }

    /// `stored` with each element once, which must be as many as `shape` has.
    fn before_expanding(&self, shape: &[usize], stored: ArrayD<f64>) -> Option<ArrayD<f64>> {
        let len: usize = shape.iter().product();
        if stored.len() == len {
            return Some(stored);
        }
        let once = if self.is_reshaped {
            unexpanded(&stored)?
        } else {
            let added = stored.ndim().checked_sub(shape.len())?;
            let is_repeated = |axis: usize| axis < added || shape[axis - added] == 1;
            stored.slice_each_axis(|axis| Slice::new(0, is_repeated(axis.axis.0).then_some(1), 1)).to_owned()
        };
        (self.is_expanded && once.len() == len && once.broadcast(stored.shape())? == stored).then_some(once)
    }

    fn function_steps(&self, given: &Array, wanted: &ArrayD<f64>) -> Option<Vec<Step>> {
        let mut values: Vec<_> = given.to_f64().into_iter().collect();
        let mut steps = Vec::new();
        for (position, name) in self.functions.iter().enumerate() {
            if let Some(&(_, operator, function, _)) = FUNCTIONS.iter().find(|function| function.0 == name) {
                values.iter_mut().for_each(|value| *value = function(*value));
                steps.push(Step::Function(operator));
                continue;
            }
            let &(_, operator, apply, solve) = WITH_NUMBER.iter().find(|operation| operation.0 == name)?;
            let mut result = *wanted.first()?;
            for later in self.functions[position + 1..].iter().rev() {
                result = FUNCTIONS.iter().find(|function| function.0 == later)?.3(result);
            }
            let number = solve(*values.first()?, result);
            values.iter_mut().for_each(|value| *value = apply(*value, number));
            let number = Array::from(ArrayD::from_elem(Vec::new(), number));
            steps.push(Step::WithNumber(operator, number.convert(given.element_type()).ok()?));
        }
        let rounding = if given.element_type().size() == 2 { 4e-3 } else { 1e-5 };
        let agrees = |(value, wanted): (&f64, &f64)| (value - wanted).abs() <= rounding * wanted.abs();
        values.iter().zip(wanted).all(agrees).then_some(steps)
    }
}

/// `values` without the axis along which they were repeated. There is no telling which that was if they are equal
/// along several, or all equal.
fn unexpanded(values: &ArrayD<f64>) -> Option<ArrayD<f64>> {
    let long: Vec<_> = (0..values.ndim()).map(Axis).filter(|&axis| values.len_of(axis) > 1).collect();
    let is_repeated =
        |&&axis: &&Axis| values.axis_iter(axis).all(|slice| slice == values.index_axis(axis, 0));
    match long.iter().filter(is_repeated).collect::<Vec<_>>()[..] {
        [] => Some(values.clone()),
        [&axis] if long.len() > 1 => Some(values.slice_axis(axis, Slice::from(..1)).to_owned()),
        _ => None,
    }
}

/// Nothing, unless it is a matrix of floats.
pub(super) fn transposed(matrix: &Array) -> Option<Array> {
    fn turned<const SIZE: usize>(bytes: &[u8], rows: usize, columns: usize) -> Vec<u8> {
        let from = bytes.as_chunks::<SIZE>().0;
        let mut to = vec![[0; SIZE]; from.len()];
        transpose::transpose(from, &mut to, columns, rows);
        to.into_flattened()
    }
    let &[rows, columns] = matrix.shape() else { return None };
    let turn = match matrix.element_type().size() {
        2 => turned::<2>,
        4 => turned::<4>,
        8 => turned::<8>,
        _ => return None,
    };
    from_bytes(matrix.element_type(), &[columns, rows], turn(&matrix.to_bytes(), rows, columns).into()).ok()
}
