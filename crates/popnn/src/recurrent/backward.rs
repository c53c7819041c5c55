//! Backpropagation through time. Each step is computed again from the states before it, so only those are kept.

use poplar_sim::{Cx, DType, Program, Result, Tensor, ensure};
use poplin::{MatMulOptions, matmul_with};
use popops::{Expr, ReduceOp, Sequence, arg, counted_loop, map, map_in_place, reduce_as, zeros};

use super::cell::Action;
use super::{Factor, Recurrent, RecurrentInputs, Runner, columns, evaluate};

/// What the gradient of one product's matrix is made from, for every step.
struct Record {
    transposed: Factor,
    sources: Sequence,
    gradients: Sequence,
}

impl Recurrent {
    /// The gradients of the `inputs`, from the `states` that [`apply`](Self::apply) gave and the gradients of those.
    #[doc(alias = "lstmBwdWithWU", alias = "gruBwdWithWU")]
    pub fn gradients(
        &self,
        cx: &mut Cx<'_>,
        inputs: &RecurrentInputs,
        states: &[Tensor],
        gradients: &[Tensor],
        options: MatMulOptions,
    ) -> Result<RecurrentInputs> {
        let sizes @ [steps, batch, hidden] = self.sizes(inputs)?;
        let dtype = inputs.projected.dtype();
        let fits = |given: &[Tensor]| {
            given.len() == self.cell.states()
                && given.iter().all(|state| (state.dtype(), state.shape()) == (dtype, &sizes))
        };
        ensure!(
            fits(states) && fits(gradients),
            "recurrent layer",
            "needs {} states and as many gradients, of {dtype}{sizes:?}, not {states:?} and {gradients:?}",
            self.cell.states()
        );
        let carried = states
            .iter()
            .map(|_| zeros(cx, dtype, &[batch, hidden], "gradient"))
            .collect::<Result<Vec<_>>>()?;
        let wide = if dtype == DType::F64 { dtype } else { DType::F32 };
        let of_vectors = inputs
            .vectors
            .as_ref()
            .map(|vectors| zeros(cx, wide, &[vectors.shape()[0], batch, hidden], "gradient"))
            .transpose()?;
        let of_projected = Sequence::zeros(cx, dtype, inputs.projected.shape())?;

        let of_recurrence = if inputs.projected.is_empty() {
            zeros(cx, dtype, inputs.recurrence.shape(), "gradient")?
        } else {
            let runner = Runner::new(cx, self, inputs, options)?;
            let mut records = Vec::new();
            for (_, action) in &runner.step.actions {
                if let Action::Multiply { gates, .. } = action {
                    records.push(Record {
                        transposed: Factor::new(
                            cx,
                            batch,
                            &columns(&inputs.recurrence, gates, hidden)?.dim_shuffle(&[1, 0])?,
                            options,
                        )?,
                        sources: Sequence::zeros(cx, dtype, &sizes)?,
                        gradients: Sequence::zeros(cx, dtype, &[steps, batch, gates.len() * hidden])?,
                    });
                }
            }
            let before = inputs.initial.iter().zip(states).map(|(initial, after)| {
                Sequence::of(
                    cx,
                    &Tensor::concat(
                        &[initial.reshape(&[1, batch, hidden])?, after.slice(0, 0..steps - 1)?],
                        0,
                    )?,
                )
            });
            let before = before.collect::<Result<Vec<_>>>()?;
            let given =
                gradients.iter().map(|gradient| Sequence::of(cx, gradient)).collect::<Result<Vec<_>>>()?;

            counted_loop(cx, steps, |cx, count| {
                let time = &map(cx, &(Expr::from(steps as i64 - 1) - arg(0)), &[count])?;
                let states = before.iter().map(|states| states.read(cx, time)).collect::<Result<Vec<_>>>()?;
                let mut sums =
                    Sums { values: runner.run(cx, time, &states)?, totals: vec![None; runner.step.values] };
                for ((&state, carried), given) in runner.step.new_states.iter().zip(&carried).zip(&given) {
                    let given = given.read(cx, time)?;
                    sums.totals[state] = Some(map(cx, &(arg(0) + arg(1)), &[carried, &given])?);
                }
                sums.undo(cx, &runner, &records, time)?;
                let gates = runner.gates;
                let states = carried.len();
                let of_gates = sums.joined(cx, 0..gates, 1)?;
                of_projected.write(cx, time, &of_gates)?;
                if let Some(total) = &of_vectors {
                    let terms = sums
                        .joined(cx, gates + states..gates + states + total.shape()[0], 0)?
                        .reshape(total.shape())?;
                    map_in_place(cx, &(arg(0) + arg(1).cast(wide)), &[total, &terms])?;
                }
                let of_states = sums.joined(cx, gates..gates + states, 0)?;
                cx.push(Program::copy(&of_states, &Tensor::concat(&carried, 0)?));
                Ok(())
            })?;
            let products = records.iter().map(|record| {
                let [sources, gradients] = [&record.sources, &record.gradients]
                    .map(|all| all.all().reshape(&[steps * batch, all.all().shape()[2]]));
                matmul_with(cx, &sources?.dim_shuffle(&[1, 0])?, &gradients?, options)
            });
            Tensor::concat(&products.collect::<Result<Vec<_>>>()?, 1)?
        };
        let vectors =
            of_vectors.map(|total| reduce_as(cx, &total, &[1], ReduceOp::Sum, dtype)).transpose()?;
        Ok(RecurrentInputs {
            vectors,
            ..RecurrentInputs::new(of_projected.all().clone(), of_recurrence, carried)
        })
    }
}

/// A step's values, and as much of their gradients as is known so far.
struct Sums {
    values: Vec<Tensor>,
    totals: Vec<Option<Tensor>>,
}

impl Sums {
    /// Takes the step's actions from the last to the first.
    fn undo(&mut self, cx: &mut Cx<'_>, runner: &Runner, records: &[Record], time: &Tensor) -> Result<()> {
        let mut records = records.iter().rev();
        let next = self.values.len();
        for (first, action) in runner.step.actions.iter().rev() {
            match action {
                Action::Map(expr) => {
                    let Some(gradient) = self.totals[*first].clone() else { continue };
                    for value in expr.arguments() {
                        if let Some(term) = expr.gradient(value, arg(next), Some(arg(*first))) {
                            self.add(cx, value, term, &gradient)?;
                        }
                    }
                }
                Action::Multiply { source, gates, adds_input } => {
                    let record = records.next().expect("each product has a record");
                    let gradient = self.joined(cx, *first..first + gates.len(), 1)?;
                    record.sources.write(cx, time, &self.values[*source])?;
                    record.gradients.write(cx, time, &gradient)?;
                    let of_source = record.transposed.apply(cx, &gradient)?;
                    self.add(cx, *source, arg(next), &of_source)?;
                    for (gate, value) in gates.clone().zip(*first..).filter(|_| *adds_input) {
                        self.totals[gate] = self.totals[value].clone();
                    }
                }
            }
        }
        Ok(())
    }

    /// Adds to the gradient of `value` a `term`, whose arguments are the values and then `gradient`.
    fn add(&mut self, cx: &mut Cx<'_>, value: usize, term: Expr, gradient: &Tensor) -> Result<()> {
        let args: Vec<_> = self.values.iter().chain([gradient]).chain(&self.totals[value]).cloned().collect();
        let sum = if self.totals[value].is_some() { term + arg(args.len() - 1) } else { term };
        self.totals[value] = Some(evaluate(cx, &sum, &args)?);
        Ok(())
    }

    /// The gradients of some values side by side. One that nothing has added to is zero.
    fn joined(&self, cx: &mut Cx<'_>, values: std::ops::Range<usize>, axis: usize) -> Result<Tensor> {
        let model = &self.values[0];
        let totals = values.map(|value| {
            self.totals[value].clone().map_or_else(|| zeros(cx, model.dtype(), model.shape(), "gradient"), Ok)
        });
        Tensor::concat(&totals.collect::<Result<Vec<_>>>()?, axis)
    }
}
