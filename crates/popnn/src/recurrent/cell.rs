//! What each kind of cell does in one step, as a list that can be run forwards and differentiated backwards.

use std::ops::Range;

use popops::{Expr, arg};

use crate::NonLinearity;

/// The equations of a step, as ONNX has them. `x` stands for a gate's share of the projected input, and `hR` for its
/// share of the hidden state's product with the recurrence.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Cell {
    /// `h = f(x + hR)`
    Rnn(NonLinearity),
    /// The gates are update, reset and candidate.
    Gru {
        /// That of the first two gates, and that of the candidate.
        activations: [NonLinearity; 2],
        /// Whether the reset gate scales `hR` and its bias, rather than `h`. That bias is the cell's one vector.
        linear_before_reset: bool,
    },
    /// The gates are input, output, forget and candidate. Vectors, if any, are the peepholes of the first three.
    Lstm {
        /// That of the first three gates, that of the candidate, and that of the cell state.
        activations: [NonLinearity; 3],
        /// Whether the forget gate is 1 less the input gate.
        input_forget: bool,
    },
}

impl Cell {
    /// How many gates it has, each as wide as the hidden state.
    pub fn gates(&self) -> usize {
        self.counts()[0]
    }

    /// How many states it carries: the hidden state, and for an LSTM then the cell state.
    pub fn states(&self) -> usize {
        self.counts()[1]
    }

    /// Gates, states, and the vectors that it may be given.
    pub(super) fn counts(&self) -> [usize; 3] {
        match self {
            Self::Rnn(_) => [1, 1, 0],
            Self::Gru { linear_before_reset, .. } => [3, 1, usize::from(*linear_before_reset)],
            Self::Lstm { .. } => [4, 2, 3],
        }
    }
}

pub(super) enum Action {
    /// One more value, as an expression of the earlier ones.
    Map(Expr),
    /// One more value for each of `gates`: the product of `source` and that gate's columns of the recurrence.
    Multiply { source: usize, gates: Range<usize>, adds_input: bool },
}

/// Values are numbered. Those given come first: each gate's input, the states, any vectors and any mask.
pub(super) struct Step {
    /// Each with the number of its first value.
    pub actions: Vec<(usize, Action)>,
    pub values: usize,
    pub new_states: Vec<usize>,
}

impl Step {
    pub(super) fn new(cell: Cell, clip: Option<f32>, has_vectors: bool, has_mask: bool) -> Self {
        let [gates, states, vectors] = cell.counts();
        let hidden = gates;
        let mask = gates + states + if has_vectors { vectors } else { 0 };
        let mut step =
            Self { actions: Vec::new(), values: mask + usize::from(has_mask), new_states: Vec::new() };
        let vector = |number: usize| has_vectors.then(|| arg(gates + states + number));
        let gate = |function: NonLinearity, x: Expr| {
            function.of(clip.map(f64::from).map_or(x.clone(), |clip| x.max(-clip).min(clip)))
        };
        let new_states = match cell {
            Cell::Rnn(function) => vec![gate(function, step.multiply(hidden, 0..1, true).remove(0))],
            Cell::Gru { activations: [f, g], linear_before_reset } => {
                let sums = step.multiply(hidden, 0..2, true);
                let update = gate(f, sums[0].clone());
                let reset = gate(f, sums[1].clone());
                let candidate = if linear_before_reset {
                    arg(2) + reset * plus(step.multiply(hidden, 2..3, false).remove(0), vector(0))
                } else {
                    let source = step.map(reset * arg(hidden));
                    step.multiply(source, 2..3, true).remove(0)
                };
                vec![(1.0 - update.clone()) * gate(g, candidate) + update * arg(hidden)]
            }
            Cell::Lstm { activations: [f, g, h], input_forget } => {
                let sums = step.multiply(hidden, 0..4, true);
                let peeping = |number: usize, cell: usize| {
                    gate(f, plus(sums[number].clone(), vector(number).map(|peephole| peephole * arg(cell))))
                };
                let input = peeping(0, hidden + 1);
                let forget = if input_forget { 1.0 - input.clone() } else { peeping(2, hidden + 1) };
                let cell = step.map(forget * arg(hidden + 1) + input * gate(g, sums[3].clone()));
                vec![peeping(1, cell) * h.of(arg(cell)), arg(cell)]
            }
        };
        for (old, new) in (hidden..).zip(new_states) {
            let state = step.map(if has_mask { arg(mask).select(new, arg(old)) } else { new });
            step.new_states.push(state);
        }
        step
    }

    fn map(&mut self, expr: Expr) -> usize {
        if let ([value], 0) = (&expr.arguments()[..], expr.operations()) {
            return *value;
        }
        self.actions.push((self.values, Action::Map(expr)));
        self.values += 1;
        self.values - 1
    }

    fn multiply(&mut self, source: usize, gates: Range<usize>, adds_input: bool) -> Vec<Expr> {
        let first = self.values;
        self.values += gates.len();
        self.actions.push((first, Action::Multiply { source, gates, adds_input }));
        (first..self.values).map(arg).collect()
    }
}

fn plus(expr: Expr, other: Option<Expr>) -> Expr {
    other.into_iter().fold(expr, |sum, term| sum + term)
}
