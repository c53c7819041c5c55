//! Recurrent layers, as loops on the device.

mod backward;
mod cell;

use std::ops::Range;

pub use cell::Cell;
use cell::{Action, Step};
use poplar_sim::{Cx, DType, Program, Result, Tensor, ensure};
use poplin::{MatMulOptions, MatMulParams, MatMulPlan};
use popops::{Expr, Sequence, arg, counted_loop, map, transpose};

/// One direction of a recurrent layer. For the other, give it reversed views.
#[derive(Clone, Copy, Debug, PartialEq)]
#[doc(alias = "lstmFwd", alias = "gruFwd")]
pub struct Recurrent {
    cell: Cell,
    clip: Option<f32>,
}

/// What a recurrent layer works on, or the gradients of that.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RecurrentInputs {
    /// `[steps, batch, gates × hidden]`: the inputs times their weights, plus the biases. That is one matrix product
    /// for all steps, so it is made beforehand.
    pub projected: Tensor,
    /// `[hidden, gates × hidden]`
    pub recurrence: Tensor,
    /// Each state before the first step, `[batch, hidden]`.
    pub initial: Vec<Tensor>,
    /// `[vectors, hidden]`, as the [`Cell`] describes them.
    pub vectors: Option<Tensor>,
    /// `[steps, batch]` bools. Where one is false, that step leaves the states as they were.
    pub mask: Option<Tensor>,
}

impl RecurrentInputs {
    /// Inputs with no vectors and no mask.
    pub fn new(projected: Tensor, recurrence: Tensor, initial: Vec<Tensor>) -> Self {
        Self { projected, recurrence, initial, vectors: None, mask: None }
    }
}

impl Recurrent {
    /// A layer of this cell.
    pub fn new(cell: Cell) -> Self {
        Self { cell, clip: None }
    }

    /// Keeps what goes into each gate's activation within plus and minus this.
    pub fn clip(self, clip: Option<f32>) -> Self {
        Self { clip, ..self }
    }

    /// Each state after every step, `[steps, batch, hidden]`.
    pub fn apply(
        &self,
        cx: &mut Cx<'_>,
        inputs: &RecurrentInputs,
        options: MatMulOptions,
    ) -> Result<Vec<Tensor>> {
        let [steps, batch, hidden] = self.sizes(inputs)?;
        let dtype = inputs.projected.dtype();
        let history = inputs
            .initial
            .iter()
            .map(|_| Sequence::zeros(cx, dtype, &[steps, batch, hidden]))
            .collect::<Result<Vec<_>>>()?;
        if !inputs.projected.is_empty() {
            let runner = Runner::new(cx, self, inputs, options)?;
            let states = inputs
                .initial
                .iter()
                .map(|_| cx.add_linear_variable(dtype, &[batch, hidden], "state"))
                .collect::<Result<Vec<_>>>()?;
            cx.push(Program::copy(&Tensor::concat(&inputs.initial, 0)?, &Tensor::concat(&states, 0)?));
            counted_loop(cx, steps, |cx, time| {
                let values = runner.run(cx, time, &states)?;
                let new: Vec<_> = runner.step.new_states.iter().map(|&state| values[state].clone()).collect();
                cx.push(Program::copy(&Tensor::concat(&new, 0)?, &Tensor::concat(&states, 0)?));
                history.iter().zip(&new).try_for_each(|(history, state)| history.write(cx, time, state))
            })?;
        }
        Ok(history.iter().map(|history| history.all().clone()).collect())
    }

    /// The steps, the batch and the width of a state, if all the inputs agree on them.
    fn sizes(&self, inputs: &RecurrentInputs) -> Result<[usize; 3]> {
        let RecurrentInputs { projected, recurrence, initial, vectors, mask } = inputs;
        let [gates, states, vector_count] = self.cell.counts();
        let dtype = projected.dtype();
        ensure!(
            projected.rank() == 3 && dtype.is_real(),
            "recurrent layer",
            "needs floats of rank 3, not {projected:?}"
        );
        ensure!(
            initial.len() == states,
            "recurrent layer",
            "needs {states} initial states, not {}",
            initial.len()
        );
        ensure!(self.clip.is_none_or(|clip| clip > 0.0), "recurrent layer", "the clip must be above 0");
        let steps = projected.shape()[0];
        let batch = projected.shape()[1];
        let hidden = projected.shape()[2] / gates;
        let mut wanted = vec![
            (projected, dtype, vec![steps, batch, gates * hidden]),
            (recurrence, dtype, vec![hidden, gates * hidden]),
        ];
        wanted.extend(initial.iter().map(|state| (state, dtype, vec![batch, hidden])));
        wanted.extend(vectors.iter().map(|vectors| (vectors, dtype, vec![vector_count, hidden])));
        wanted.extend(mask.iter().map(|mask| (mask, DType::Bool, vec![steps, batch])));
        for (tensor, dtype, shape) in wanted {
            ensure!(
                (tensor.dtype(), tensor.shape()) == (dtype, &shape),
                "recurrent layer",
                "needs {dtype}{shape:?}, not {tensor:?}"
            );
        }
        Ok([steps, batch, hidden])
    }
}

/// A matrix that every step multiplies by, copied once to where the product needs it.
struct Factor {
    plan: MatMulPlan,
    matrix: Tensor,
}

impl Factor {
    fn new(cx: &mut Cx<'_>, batch: usize, given: &Tensor, options: MatMulOptions) -> Result<Self> {
        let (rows, columns) = (given.shape()[0], given.shape()[1]);
        let params = MatMulParams::new(given.dtype(), batch, rows, columns).created_operands(false, true);
        let plan = MatMulPlan::new(cx, params, options)?;
        let mut source = given.reshape(&[1, rows, columns])?;
        if columns > 1 && given.innermost_axis() == 0 {
            source = transpose(cx, &source.dim_shuffle(&[0, 2, 1])?)?;
        }
        let matrix = plan.create_rhs(cx, "recurrence")?;
        cx.push(Program::copy(&source, &matrix));
        Ok(Self { plan, matrix })
    }

    fn apply(&self, cx: &mut Cx<'_>, rows: &Tensor) -> Result<Tensor> {
        self.plan.build(cx, &rows.reshape(&[&[1], rows.shape()].concat())?, &self.matrix)?.index(0)
    }
}

/// The columns of a matrix that belong to some gates.
fn columns(matrix: &Tensor, gates: &Range<usize>, hidden: usize) -> Result<Tensor> {
    matrix.slice(1, gates.start * hidden..gates.end * hidden)
}

/// Evaluates an expression of some of many values.
fn evaluate(cx: &mut Cx<'_>, expr: &Expr, values: &[Tensor]) -> Result<Tensor> {
    let (expr, used) = expr.without_unused_arguments();
    map(cx, &expr, &used.iter().map(|&value| &values[value]).collect::<Vec<_>>())
}

/// Adds one step to a loop's body.
struct Runner {
    step: Step,
    gates: usize,
    hidden: usize,
    projected: Sequence,
    mask: Option<Sequence>,
    vectors: Vec<Tensor>,
    /// For each action that multiplies.
    factors: Vec<Factor>,
}

impl Runner {
    fn new(
        cx: &mut Cx<'_>,
        layer: &Recurrent,
        inputs: &RecurrentInputs,
        options: MatMulOptions,
    ) -> Result<Self> {
        let [_, batch, hidden] = layer.sizes(inputs)?;
        let step = Step::new(layer.cell, layer.clip, inputs.vectors.is_some(), inputs.mask.is_some());
        let mut factors = Vec::new();
        for (_, action) in &step.actions {
            if let Action::Multiply { gates, .. } = action {
                factors.push(Factor::new(cx, batch, &columns(&inputs.recurrence, gates, hidden)?, options)?);
            }
        }
        let vectors = inputs
            .vectors
            .iter()
            .flat_map(|vectors| (0..vectors.shape()[0]).map(|number| vectors.index(number)));
        Ok(Self {
            step,
            gates: layer.cell.gates(),
            hidden,
            projected: Sequence::of(cx, &inputs.projected)?,
            mask: inputs.mask.as_ref().map(|mask| Sequence::of(cx, mask)).transpose()?,
            vectors: vectors.collect::<Result<_>>()?,
            factors,
        })
    }

    /// Every value of the step at `time`.
    fn run(&self, cx: &mut Cx<'_>, time: &Tensor, states: &[Tensor]) -> Result<Vec<Tensor>> {
        let by_gate = |matrix: &Tensor, gates: usize| {
            (0..gates).map(|gate| columns(matrix, &(gate..gate + 1), self.hidden)).collect::<Result<Vec<_>>>()
        };
        let projected = self.projected.read(cx, time)?;
        let mut factors = self.factors.iter();
        let mut values = [&by_gate(&projected, self.gates)?, states, &self.vectors].concat();
        if let Some(mask) = &self.mask {
            values.push(mask.read(cx, time)?.reshape(&[projected.shape()[0], 1])?);
        }
        for (_, action) in &self.step.actions {
            match action {
                Action::Map(expr) => values.push(evaluate(cx, expr, &values)?),
                Action::Multiply { source, gates, adds_input } => {
                    let mut product =
                        factors.next().expect("each product has a factor").apply(cx, &values[*source])?;
                    if *adds_input {
                        product = map(
                            cx,
                            &(arg(0) + arg(1)),
                            &[&product, &columns(&projected, gates, self.hidden)?],
                        )?;
                    }
                    values.extend(by_gate(&product, gates.len())?);
                }
            }
        }
        Ok(values)
    }
}
