//! RNN, GRU and LSTM. The inputs of all steps are multiplied at once, and a device loop does the rest.

use popnn::{Cell, NonLinearity, Recurrent, RecurrentInputs};

use super::matmul::MatMul;
use super::prelude::*;
use super::{Elementwise, activation};

pub(super) const OPERATORS: &[Operator] = &[
    operator("RNN", 1, Floats, |node| import(node, &["Tanh"], |_, functions| Ok(Cell::Rnn(functions[0])))),
    operator("GRU", 3, Floats, |node| {
        import(node, &["Sigmoid", "Tanh"], |node, f| {
            Ok(Cell::Gru {
                activations: [f[0], f[1]],
                linear_before_reset: node.flag("linear_before_reset", false)?,
            })
        })
    }),
    operator("LSTM", 1, Floats, |node| {
        import(node, &["Sigmoid", "Tanh", "Tanh"], |node, f| {
            Ok(Cell::Lstm {
                activations: [f[0], f[1], f[2]],
                input_forget: node.flag("input_forget", false)?,
            })
        })
    }),
];

type CellReader = fn(&mut Import<'_>, &[NonLinearity]) -> crate::Result<Cell>;

fn import(node: &mut Import<'_>, defaults: &[&str], read_cell: CellReader) -> Values {
    let choices: [(_, &[bool]); 3] =
        [("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])];
    let directions = node.choice("direction", &choices)?;
    let is_batch_first = node.opset() >= 14 && node.flag("layout", false)?;
    let (given, recurrence) = (node.input(0)?, node.input(2)?);
    ensure!(node.rank(given) == 3 && node.rank(recurrence) == 3, "X and R", "must have three dimensions");
    let x = node.moved(given, usize::from(is_batch_first), 0)?;
    let hidden = node.count("hidden_size")?.unwrap_or(node.shape(recurrence)[2]);
    if node.opset() < 7 {
        // It said whether the first output would be used.
        node.int("output_sequence")?;
    }
    let layer =
        Layer { x, hidden, directions: directions.len(), is_batch_first, is_live: live_steps(node, x)? };

    let mut by_direction = Vec::new();
    for (number, functions) in
        activations(node, defaults, directions.len())?.chunks(defaults.len()).enumerate()
    {
        let cell = read_cell(node, functions)?;
        by_direction.push(layer.direction(node, cell, number, directions[number])?);
    }
    let output = |position: usize| {
        let parts = by_direction.iter().map(|outputs| outputs[position]).collect::<Vec<_>>();
        let axis = usize::from(position == 0);
        let stacked = node.stacked(&parts, axis)?;
        if is_batch_first { node.moved(stacked, axis + 1, 0) } else { Ok(stacked) }
    };
    (0..by_direction[0].len()).map(output).collect()
}

/// Those of every direction. Each takes the next alpha and beta if it needs one.
fn activations(
    node: &mut Import<'_>,
    defaults: &[&str],
    directions: usize,
) -> crate::Result<Vec<NonLinearity>> {
    let count = defaults.len() * directions;
    let mut names = node
        .strings("activations")?
        .unwrap_or_else(|| defaults.repeat(directions).into_iter().map(String::from).collect());
    // RNN's own default lists two, whatever the direction.
    if defaults.len() == 1 && names.len() == 2 {
        names.truncate(count);
    }
    ensure!(
        names.len() == count,
        "attribute `activations`",
        "must name {count} functions, not {}",
        names.len()
    );
    let [mut alphas, mut betas] = [node.floats("activation_alpha")?, node.floats("activation_beta")?]
        .map(|given| given.unwrap_or_default().into_iter());
    let mut next = |setting: &str| Ok(if setting == "alpha" { alphas.next() } else { betas.next() });
    names.iter().map(|name| Ok(activation::named(name, &mut next)?.1)).collect()
}

/// For each step and sequence, whether the sequence is that long.
fn live_steps(node: &mut Import<'_>, x: ValueId) -> crate::Result<Option<ValueId>> {
    let (Some(lengths), shape) = (node.optional_input(4), node.shape(x)) else { return Ok(None) };
    ensure!(
        node.shape(lengths) == shape[1..2],
        "sequence_lens",
        "must have a length for each of {} sequences",
        shape[1]
    );
    let steps = node.iota(shape[0], 1)?;
    node.map(arg(0).less(arg(1).position_in(shape[0] as i64 + 1)), &[steps, lengths]).map(Some)
}

/// What the directions share.
struct Layer {
    /// `[steps, batch, inputs]`
    x: ValueId,
    hidden: usize,
    directions: usize,
    is_batch_first: bool,
    is_live: Option<ValueId>,
}

impl Layer {
    /// One direction's share of the input at `position`, which must have this shape.
    fn operand(
        &self,
        node: &mut Import<'_>,
        position: usize,
        number: usize,
        shape: &[usize],
    ) -> crate::Result<Option<ValueId>> {
        let Some(all) = node.optional_input(position) else { return Ok(None) };
        let axis = usize::from(self.is_batch_first && matches!(position, 5 | 6));
        let mut wanted = Type::new(node.dtype(self.x), shape);
        wanted.shape.insert(axis, self.directions);
        ensure!(
            node.ty(all) == wanted,
            format!("input {position}"),
            "must be {wanted}, not {}",
            node.ty(all)
        );
        node.picked(all, axis, number).map(Some)
    }

    /// The hidden state at each step, and then each final state.
    fn direction(&self, node: &mut Import<'_>, cell: Cell, number: usize, is_reversed: bool) -> Values {
        let Type { dtype, shape } = node.ty(self.x);
        let hidden = self.hidden;
        let steps = shape[0];
        let batch = shape[1];
        let width = cell.gates().saturating_mul(hidden);
        let mut matrix = |position, columns| {
            let rows = required("W and R", self.operand(node, position, number, &[width, columns])?)?;
            node.transposed(rows, &[1, 0])
        };
        let weights = matrix(1, shape[2])?;
        let recurrence = matrix(2, hidden)?;
        let mut projected = node.add(MatMul::PLAIN, &[self.x, weights])?;
        let mut vectors = None;
        if let Some(biases) = self.operand(node, 3, number, &[2 * width])? {
            let of_input = node.sliced(biases, 0, 0..width)?;
            let mut of_state = node.sliced(biases, 0, width..2 * width)?;
            if let Cell::Gru { linear_before_reset: true, .. } = cell {
                vectors = Some(node.sliced(of_state, 0, 2 * hidden..width)?);
                let outside_reset = [node.sliced(of_state, 0, 0..2 * hidden)?, node.zeros(dtype, &[hidden])?];
                of_state = node.joined(&outside_reset, 0)?;
            }
            let bias = node.add(Elementwise::Add, &[of_input, of_state])?;
            projected = node.add(Elementwise::Add, &[projected, bias])?;
        }
        let mut initial = Vec::new();
        for position in 5..5 + cell.states() {
            initial.push(
                self.operand(node, position, number, &[batch, hidden])?
                    .map_or_else(|| node.zeros(dtype, &[batch, hidden]), Ok)?,
            );
        }
        if let Cell::Lstm { .. } = cell {
            vectors = self.operand(node, 7, number, &[3 * hidden])?;
        }
        let vectors = vectors
            .map(|flat| node.reshaped(flat, &[node.ty(flat).len() / hidden.max(1), hidden]))
            .transpose()?;

        let in_order = |node: &mut Import<'_>, sequence| {
            if is_reversed { node.reversed(sequence, 0) } else { Ok(sequence) }
        };
        let mut inputs =
            [vec![in_order(node, projected)?, recurrence], initial.clone(), vectors.into_iter().collect()]
                .concat();
        inputs.extend(self.is_live.map(|is_live| in_order(node, is_live)).transpose()?);
        let layer = Recurrent::new(cell).clip(node.float("clip")?);
        let states = node.add_with_outputs(
            Recurrence { layer, states: cell.states(), has_vectors: vectors.is_some(), is_gradient: false },
            &inputs,
        )?;

        let mut outputs = vec![in_order(node, states[0])?];
        for (state, initial) in states.into_iter().zip(initial) {
            outputs.push(if steps == 0 { initial } else { node.picked(state, 0, steps - 1)? });
        }
        // Beyond a sequence's end there are zeros, and so they are the final states of an empty one.
        if let Some(is_live) = self.is_live.filter(|_| steps > 0) {
            let by_step = node.reshaped(is_live, &[steps, batch, 1])?;
            let has_steps = node.picked(by_step, 0, 0)?;
            for (position, output) in outputs.iter_mut().enumerate() {
                *output = node.map(
                    arg(0).select(arg(1), 0),
                    &[if position == 0 { by_step } else { has_steps }, *output],
                )?;
            }
        }
        Ok(outputs)
    }
}

/// Takes the fields of [`RecurrentInputs`] in their order, and gives each state after every step. Its gradient takes
/// those results and their gradients first, and gives a gradient for each float.
#[derive(Clone, Copy, Debug)]
struct Recurrence {
    layer: Recurrent,
    states: usize,
    has_vectors: bool,
    is_gradient: bool,
}

impl Op for Recurrence {
    fn kind(&self) -> &'static str {
        if self.is_gradient { "RecurrenceGrad" } else { "Recurrence" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        if self.is_gradient {
            return Ok(inputs[2 * self.states..]
                .iter()
                .filter(|input| input.dtype.is_real())
                .map(|&input| input.clone())
                .collect());
        }
        Ok(vec![Type::new(inputs[0].dtype, &[&inputs[0].shape[..1], &inputs[2].shape].concat()); self.states])
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        let given =
            (0..self.states).map(|state| g.gradient_or_zeros(state)).collect::<crate::Result<Vec<_>>>()?;
        let inputs = [(0..self.states).map(|state| g.output(state)).collect(), given, g.inputs()].concat();
        let gradients = g.add_with_outputs(Self { is_gradient: true, ..*self }, &inputs)?;
        g.each_input(|_, position, _| Ok(gradients[position]))
    }

    fn multiply_adds(&self, inputs: &[&Type], result: &Type) -> f64 {
        result.len() as f64 * inputs[1].shape[1] as f64
    }

    fn axes(&self, _: &[&Type], _: &[&Type]) -> Axes {
        let initial = "b, ".repeat(self.states);
        let vectors = if self.has_vectors { "_, " } else { "" };
        Axes::parse(&format!("_b, _, {initial}{vectors}_b -> _b, _b"))
    }

    fn lower(&self, cx: &mut Cx<'_>, site: &Site<'_>, tensors: &[Tensor]) -> Result<Vec<Tensor>> {
        let (results, given) = tensors.split_at(if self.is_gradient { 2 * self.states } else { 0 });
        let mut inputs =
            RecurrentInputs::new(given[0].clone(), given[1].clone(), given[2..][..self.states].to_vec());
        let mut rest = given[2 + self.states..].iter();
        inputs.vectors = self.has_vectors.then(|| rest.next().cloned()).flatten();
        inputs.mask = rest.next().cloned();
        if !self.is_gradient {
            return self.layer.apply(cx, &inputs, site.matmul);
        }
        let of = self.layer.gradients(
            cx,
            &inputs,
            &results[..self.states],
            &results[self.states..],
            site.matmul,
        )?;
        Ok([of.projected, of.recurrence].into_iter().chain(of.initial).chain(of.vectors).collect())
    }
}
