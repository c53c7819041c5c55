//! The optimizer's step on the device. Each weight is updated where it lies, with its state beside it.

use std::collections::BTreeMap;

use poplar_sim::{Cx, DType, Data, Graph, Program, Result, Tensor};
use popops::{Expr, ReduceOp, arg, map, map_in_place};

use super::Optimizer;
use super::optimizer::Method;

pub(crate) const LEARNING_RATE: &str = "learningRate___";
/// `1 - beta^steps` for each of Adam's moments, by which it is too small at first.
pub(crate) const BIASES: [&str; 2] = ["Bias1___", "Bias2___"];
/// What comes before a weight's name in the names of its state.
pub(crate) const MOMENTS: [&str; 2] = ["Accl1___", "Accl2___"];
/// What comes before a weight's name in that of its f16 copy, where the optimizer keeps it in f32.
pub(crate) const HALF_COPY: &str = "Half___";
const REPLICA: &str = "___replica";
pub(crate) const RESERVED: [&str; 9] = [
    LEARNING_RATE,
    BIASES[0],
    BIASES[1],
    MOMENTS[0],
    MOMENTS[1],
    HALF_COPY,
    "Loss___",
    super::KEPT_ROWS,
    REPLICA,
];

pub(crate) struct Update<'a> {
    pub name: &'a str,
    pub weight: Tensor,
    pub gradient: Tensor,
    pub ipu: usize,
    /// The first values of a master copy in f32, if the weight has too few digits for small updates.
    pub master: Option<Data>,
}

/// A number that every weight's update uses.
#[derive(Clone)]
enum Factor {
    Constant(f64),
    OnDevice(Tensor),
}

/// Builds an expression and the list of its arguments together. Everything is read as f32.
#[derive(Default)]
struct Args(Vec<Tensor>);

impl Args {
    fn tensor(&mut self, tensor: &Tensor) -> Expr {
        self.0.push(tensor.clone());
        arg(self.0.len() - 1).cast(DType::F32)
    }

    fn factor(&mut self, factor: &Factor) -> Expr {
        match factor {
            Factor::Constant(value) => (*value).into(),
            Factor::OnDevice(tensor) => self.tensor(tensor),
        }
    }
}

fn compute(cx: &mut Cx<'_>, expr: impl FnOnce(&mut Args) -> Expr) -> Result<Tensor> {
    let mut args = Args::default();
    map(cx, &expr(&mut args), &args.0.iter().collect::<Vec<_>>())
}

/// Overwrites `tensor` with an expression of its old value.
fn assign(cx: &mut Cx<'_>, tensor: &Tensor, expr: impl FnOnce(Expr, &mut Args) -> Expr) -> Result<()> {
    let mut args = Args::default();
    let expr = expr(args.tensor(tensor), &mut args).cast(tensor.dtype());
    map_in_place(cx, &expr, &args.0.iter().collect::<Vec<_>>())
}

fn sum_of_squares(cx: &mut Cx<'_>, tensor: &Tensor, scale: f64) -> Result<Tensor> {
    let squares = compute(cx, |args| (args.tensor(tensor) * scale).pow(2))?;
    popops::reduce(cx, &squares.flatten(), &[0], ReduceOp::Sum)
}

/// The name by which the host reaches a replica's copy of some state.
pub(crate) fn host_name(name: &str, replica: usize) -> String {
    if replica == 0 { name.into() } else { format!("{name}{REPLICA}{replica}") }
}

/// Makes `tensor` last from step to step, and lets the host save and restore it.
pub(crate) fn keep(graph: &Graph, name: &str, replica: usize, tensor: &Tensor) -> Result<()> {
    graph.create_host_read(&host_name(name, replica), tensor)?;
    graph.create_host_write(&host_name(name, replica), tensor)
}

/// Appends one step to `program`, and returns the names of the optimizer's state. `ipus` has a graph for each IPU.
pub(crate) fn lower(
    optimizer: &Optimizer,
    updates: &[Update<'_>],
    ipus: &[Graph],
    replica: usize,
    program: &mut Program,
) -> Result<Vec<String>> {
    let Some(first) = updates.first() else { return Ok(Vec::new()) };
    let mut builder = Builder { optimizer, replica, state: Vec::new() };
    let shared = builder.factors(updates, ipus, first.ipu, program)?;
    // Each IPU gets its own copy, so that IPUs meet once and not for every weight.
    let mut by_ipu = BTreeMap::from([(first.ipu, shared.clone())]);
    for update in updates {
        let cx = &mut Cx::new(&ipus[update.ipu].scoped(&format!("update {}", update.name)), program);
        cx.note_kind("WeightUpdate");
        if let std::collections::btree_map::Entry::Vacant(entry) = by_ipu.entry(update.ipu) {
            let copy = |factor: &Factor| match factor {
                Factor::OnDevice(tensor) => popops::cast(cx, tensor, DType::F32).map(Factor::OnDevice),
                constant => Ok(constant.clone()),
            };
            entry.insert(shared.iter().map(copy).collect::<Result<_>>()?);
        }
        builder.update(cx, update, &by_ipu[&update.ipu])?;
    }
    Ok(builder.state)
}

struct Builder<'a> {
    optimizer: &'a Optimizer,
    replica: usize,
    state: Vec<String>,
}

impl Builder<'_> {
    fn add_state(&mut self, graph: &Graph, name: String, tensor: Tensor, value: Data) -> Result<Tensor> {
        graph.set_initial_value(
            &tensor,
            if value.len() == 1 { value.splat(tensor.shape())? } else { value },
        )?;
        keep(graph, &name, self.replica, &tensor)?;
        self.state.push(name);
        Ok(tensor)
    }

    /// What to multiply gradients by, the learning rate, and for Adam the correction of each moment's bias.
    fn factors(
        &mut self,
        updates: &[Update<'_>],
        ipus: &[Graph],
        home: usize,
        program: &mut Program,
    ) -> Result<Vec<Factor>> {
        let (optimizer, graph) = (self.optimizer, ipus[home].scoped("optimizer"));
        let unscale = 1.0 / f64::from(optimizer.loss_scaling);
        let mut factors = vec![Factor::Constant(unscale), Factor::Constant(optimizer.learning_rate.into())];
        if let Some(limit) = optimizer.clip_norm.map(f64::from) {
            let of_update = |update: &Update<'_>| {
                sum_of_squares(
                    &mut Cx::new(&ipus[update.ipu].scoped("optimizer"), program),
                    &update.gradient,
                    unscale,
                )
                .map(|sum| sum.flatten())
            };
            let sums = Tensor::concat(&updates.iter().map(of_update).collect::<Result<Vec<_>>>()?, 0)?;
            let cx = &mut Cx::new(&graph, program);
            let total = popops::reduce(cx, &sums, &[0], ReduceOp::Sum)?;
            factors[0] = Factor::OnDevice(compute(cx, |args| {
                limit / args.tensor(&total).sqrt().max(limit) * unscale
            })?);
        }
        let mut scalar = |name: &str, value: Data| {
            self.add_state(&graph, name.into(), graph.add_linear_variable(value.dtype(), &[], name)?, value)
        };
        if optimizer.method != Method::ConstSgd {
            factors[1] = Factor::OnDevice(scalar(LEARNING_RATE, Data::scalar(optimizer.learning_rate))?);
        }
        for (name, beta) in
            BIASES.into_iter().zip(optimizer.betas.map(f64::from)).filter(|_| !optimizer.is_sgd())
        {
            // The moment of a gradient that is always 1. A power would cost thousands of cycles.
            let (cx, bias) = (&mut Cx::new(&graph, program), scalar(name, Data::scalar(0.0_f32))?);
            assign(cx, &bias, |old, _| old * beta + (1.0 - beta))?;
            factors.push(Factor::OnDevice(compute(cx, |args| 1.0 / args.tensor(&bias))?));
        }
        Ok(factors)
    }

    fn update(&mut self, cx: &mut Cx<'_>, update: &Update<'_>, factors: &[Factor]) -> Result<()> {
        let Some(values) = update.master.clone() else {
            return self.step(cx, update, &update.weight, factors);
        };
        let master = cx.add_variable_like(&update.weight, DType::F32, "Master___")?;
        let master = self.add_state(cx, update.name.into(), master, values)?;
        self.step(cx, update, &master, factors)?;
        map_in_place(cx, &arg(1).cast(DType::F16), &[&update.weight, &master])
    }

    fn step(
        &mut self,
        cx: &mut Cx<'_>,
        update: &Update<'_>,
        weight: &Tensor,
        factors: &[Factor],
    ) -> Result<()> {
        let optimizer = self.optimizer;
        let [decay, momentum, dampening, epsilon] =
            [optimizer.weight_decay, optimizer.momentum, optimizer.dampening, optimizer.epsilon]
                .map(f64::from);
        let moment = |prefix: &&str| {
            let name = format!("{prefix}{}", update.name);
            self.add_state(cx, name, cx.add_variable_like(weight, DType::F32, prefix)?, Data::scalar(0.0_f32))
        };
        let moments = MOMENTS[..optimizer.moments()].iter().map(moment).collect::<Result<Vec<_>>>()?;

        // A gradient that is read more than once is first brought to the weight's tiles.
        let mut local = update.gradient.clone();
        if moments.len() + usize::from(optimizer.nesterov) > 1
            && cx.tile_mapping(&local)? != cx.tile_mapping(weight)?
        {
            local = cx.add_variable_like(weight, local.dtype(), "gradient")?;
            cx.push(Program::copy(&update.gradient, &local));
        }
        let decays_step = matches!(optimizer.method, Method::AdamW | Method::Lamb);
        let decayed = |expr: Expr, weight: &mut dyn FnMut() -> Expr, applies: bool| {
            if applies && decay != 0.0 { expr + weight() * decay } else { expr }
        };
        // The weight is passed in where it is the destination, so that it is not read as another operand too.
        let gradient = |args: &mut Args, old: Option<Expr>| {
            let raw = args.tensor(&local);
            let scaled =
                if let Factor::Constant(1.0) = factors[0] { raw } else { raw * args.factor(&factors[0]) };
            decayed(scaled, &mut || old.clone().unwrap_or_else(|| args.tensor(weight)), !decays_step)
        };
        let adam_step = |args: &mut Args, old: Expr| {
            let [first, second] =
                [0, 1].map(|moment| args.tensor(&moments[moment]) * args.factor(&factors[2 + moment]));
            decayed(first / (second.sqrt() + epsilon), &mut || old.clone(), decays_step)
        };

        if let [velocity] = &moments[..] {
            assign(cx, velocity, |old, args| old * momentum + gradient(args, None) * (1.0 - dampening))?;
        }
        if let [first, second] = &moments[..] {
            let betas = optimizer.betas.map(f64::from);
            assign(cx, first, |old, args| old * betas[0] + gradient(args, None) * (1.0 - betas[0]))?;
            assign(cx, second, |old, args| old * betas[1] + gradient(args, None).pow(2) * (1.0 - betas[1]))?;
        }
        if optimizer.method == Method::Lamb {
            let step = compute(cx, |args| {
                let old = args.tensor(weight);
                adam_step(args, old)
            })?;
            let (weight_squares, step_squares) =
                (sum_of_squares(cx, weight, 1.0)?, sum_of_squares(cx, &step, 1.0)?);
            let rate = compute(cx, |args| {
                let (weight_norm, step_norm) =
                    (args.tensor(&weight_squares).sqrt(), args.tensor(&step_squares).sqrt());
                let ratio = weight_norm.clone().min(f64::from(optimizer.max_weight_norm)) / step_norm.clone();
                weight_norm.min(step_norm).equal(0).select(1, ratio) * args.factor(&factors[1])
            })?;
            return assign(cx, weight, |old, args| old - args.tensor(&step) * args.tensor(&rate));
        }
        assign(cx, weight, |old, args| {
            let step = match &moments[..] {
                [] => gradient(args, Some(old.clone())),
                [velocity] if optimizer.nesterov => {
                    gradient(args, Some(old.clone())) + args.tensor(velocity) * momentum
                }
                [velocity] => args.tensor(velocity),
                _ => adam_step(args, old.clone()),
            };
            old - step * args.factor(&factors[1])
        })
    }
}
