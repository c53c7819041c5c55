//! The optimizer's step, as nodes. Each weight is updated where it lies, with its state beside it.

mod factors;

use poplar_sim::{DType, Data, ReplicaGroups};
use popops::{Expr, ReduceOp, arg};

use super::Optimizer;
use super::optimizer::Method;
use crate::Result;
use crate::ir::{Ir, Origin, Phase, Provenance, Type, ValueId};
use crate::ops::{AllGather, AllReduce, Assign, Emit, LaidOutLike, Reduce, ReplicaSlice};

pub(crate) const LEARNING_RATE: &str = "learningRate___";
/// `1 - beta^steps` for each of Adam's moments, by which it is too small at first.
pub(crate) const BIASES: [&str; 2] = ["Bias1___", "Bias2___"];
/// What comes before a weight's name in the names of its state.
pub(crate) const MOMENTS: [&str; 2] = ["Accl1___", "Accl2___"];
/// What comes before the name of an f16 weight in that of the optimizer's copy in f32.
pub(crate) const MASTER: &str = "Master___";
/// What comes before a pruned weight's name in that of its pattern.
pub(crate) const PATTERN: &str = "Pattern___";
/// The steps so far, for a schedule.
pub(crate) const STEPS: &str = "Steps___";
/// With automatic loss scaling: the scale, and 1 if the last step has changed nothing because a gradient was not finite.
pub(crate) const LOSS_SCALE: &str = "LossScale___";
pub(crate) const SKIPPED: &str = "Skipped___";
/// The greatest power of two in f16, from which an automatic scale starts.
pub(crate) const MAX_LOSS_SCALE: f32 = 32768.0;
/// The state that belongs to no weight.
pub(crate) const SCALARS: [&str; 6] = [LEARNING_RATE, BIASES[0], BIASES[1], STEPS, LOSS_SCALE, SKIPPED];
/// What else no name in a model may contain.
pub(crate) const RESERVED: [&str; 6] = [PATTERN, MOMENTS[0], MOMENTS[1], MASTER, "Loss___", super::KEPT_ROWS];

pub(crate) struct Update {
    pub weight: ValueId,
    pub gradient: ValueId,
    pub ipu: usize,
    /// The first values of a master copy in f32, if the weight has too few digits for small updates.
    pub master: Option<Data>,
    /// Whether the gradient is only this replica's slice. So is the state then.
    pub is_sliced: bool,
    /// Whether weight decay applies.
    pub decays: bool,
}

/// Where the state lies.
#[derive(Clone, Copy)]
pub(crate) struct Placing {
    /// The copies over which some weights are split, and those over which some updates are sliced.
    pub shards: ReplicaGroups,
    pub replicas: ReplicaGroups,
    /// Whether it is in Streaming Memory.
    pub is_remote: bool,
}

/// A number that every weight's update uses.
#[derive(Clone, Copy)]
enum Factor {
    Constant(f64),
    OnDevice(ValueId),
}

const ONE: Factor = Factor::Constant(1.0);

struct Factors {
    /// What gradients are multiplied by.
    gradient: Factor,
    learning_rate: Factor,
    /// For Adam, the correction of each moment's bias.
    corrections: Vec<Factor>,
}

/// Builds an expression and the list of its arguments together. Everything is read as one type.
struct Args(Vec<ValueId>, DType);

impl Args {
    fn value(&mut self, value: ValueId) -> Expr {
        if !self.0.contains(&value) {
            self.0.push(value);
        }
        arg(self.0.iter().take_while(|&&other| other != value).count()).cast(self.1)
    }

    fn factor(&mut self, factor: Factor) -> Expr {
        match factor {
            Factor::Constant(number) => number.into(),
            Factor::OnDevice(value) => self.value(value),
        }
    }
}

/// Adds one step, and gives each weight with its new value.
pub(crate) fn add(
    ir: &mut Ir,
    optimizer: &Optimizer,
    updates: &[Update],
    placing: Placing,
) -> Result<Vec<(ValueId, ValueId)>> {
    let Some(first) = updates.first() else { return Ok(Vec::new()) };
    let provenance = Provenance {
        name: "optimizer".into(),
        ipu: first.ipu,
        phase: Phase::Update,
        ..Provenance::default()
    };
    let has_doubles = updates.iter().any(|update| ir[update.weight].ty.dtype == DType::F64);
    let working = if has_doubles { DType::F64 } else { DType::F32 };
    let mut step = Step { ir, optimizer, placing, provenance, working, skipped: None };
    let factors = step.factors(updates)?;
    updates.iter().map(|update| Ok((update.weight, step.update(update, &factors)?))).collect()
}

struct Step<'a> {
    ir: &'a mut Ir,
    optimizer: &'a Optimizer,
    placing: Placing,
    provenance: Provenance,
    /// The type of the arithmetic and of the moments.
    working: DType,
    /// Where this is 1, all state stays as it is.
    skipped: Option<ValueId>,
}

impl Emit for Step<'_> {
    fn ir(&self) -> &Ir {
        self.ir
    }

    fn sink(&mut self) -> (&mut Ir, &Provenance) {
        (self.ir, &self.provenance)
    }
}

impl Step<'_> {
    fn compute(&mut self, expr: impl FnOnce(&mut Args) -> Expr) -> Result<ValueId> {
        let mut args = Args(Vec::new(), self.working);
        self.map(expr(&mut args), &args.0)
    }

    /// Overwrites `variable` with an expression of its old value.
    fn assign(&mut self, variable: ValueId, expr: impl FnOnce(Expr, &mut Args) -> Expr) -> Result<ValueId> {
        let mut args = Args(Vec::new(), self.working);
        let old = args.value(variable);
        let mut new = expr(old.clone(), &mut args);
        if let Some(skipped) = self.skipped {
            new = args.value(skipped).equal(0).select(new, old);
        }
        self.add(Assign { kind: "WeightUpdate", expr: new.cast(self.dtype(variable)) }, &args.0)
    }

    fn sum(&mut self, value: ValueId) -> Result<ValueId> {
        let flat = self.reshaped(value, &[self.ty(value).len()])?;
        self.add(Reduce { op: ReduceOp::Sum, axes: vec![0], keep_dims: false }, &[flat])
    }

    fn sum_of_squares(&mut self, value: ValueId, scale: Factor) -> Result<ValueId> {
        let squares = self.compute(|args| (args.value(value) * args.factor(scale)).pow(2))?;
        self.sum(squares)
    }

    /// Whether this copy of the program has only a shard of the weight, and whether it updates only a slice of that.
    fn division(&self, update: &Update) -> [bool; 2] {
        [self.ir[update.weight].shard.is_some(), update.is_sliced]
    }

    /// Completes sums over a weight that has this [`division`](Self::division).
    fn over_copies(&mut self, division: [bool; 2], sums: &[ValueId]) -> Result<Vec<ValueId>> {
        let groups = [self.placing.shards, self.placing.replicas].into_iter().zip(division);
        let mut divided = groups.filter(|&(_, is_divided)| is_divided);
        divided.try_fold(sums.to_vec(), |sums, (groups, _)| self.add_with_outputs(AllReduce(groups), &sums))
    }

    fn scalar_state(&mut self, name: &str, first: Data) -> ValueId {
        self.ir.add_value(name, Type::new(first.dtype(), &[]), Origin::Weight(first))
    }

    /// State that lies beside a weight, or beside the slice of its gradient. Without `first` values it begins at zero.
    fn state_of(&mut self, update: &Update, prefix: &str, first: Option<Data>) -> Result<ValueId> {
        let own = self.ir[update.weight].clone();
        let Origin::Weight(all_shards) = &own.origin else { unreachable!("only a weight is updated") };
        let first = first.map_or_else(|| Data::zeros(self.working, all_shards.shape()), Ok)?;
        let like = if update.is_sliced { update.gradient } else { update.weight };
        let ty = Type::new(first.dtype(), &self.shape(like));
        let state = self.ir.add_value(&format!("{prefix}{}", own.name), ty, Origin::Weight(first));
        self.ir[state].shard = own.shard;
        self.ir[state].packing = own.packing;
        self.ir[state].laid_out_like = Some(like);
        self.ir[state].sliced_from = update.is_sliced.then_some(own.ty.shape);
        self.ir[state].is_remote = self.placing.is_remote;
        Ok(state)
    }

    fn update(&mut self, update: &Update, factors: &Factors) -> Result<ValueId> {
        self.provenance.name = format!("update {}", self.ir[update.weight].name);
        self.provenance.ipu = update.ipu;
        let Update { weight, is_sliced, .. } = *update;
        let stepped = match &update.master {
            Some(first) => self.state_of(update, MASTER, Some(first.clone()))?,
            None if is_sliced => self.add(ReplicaSlice::OwnSlice(self.placing.replicas), &[weight])?,
            None => return self.step(update, weight, factors),
        };
        let mut updated = self.step(update, stepped, factors)?;
        if is_sliced {
            updated = self.gathered(updated, &self.ty(weight))?;
        }
        self.assign(weight, |_, args| args.value(updated))
    }

    /// A value of the type `whole`, from the slice that each replica has.
    fn gathered(&mut self, slice: ValueId, whole: &Type) -> Result<ValueId> {
        let slice = self.cast(slice, whole.dtype)?;
        let slices = self.add(AllGather(self.placing.replicas), &[slice])?;
        let padded = self.reshaped(slices, &[self.ty(slices).len()])?;
        let flat = self.sliced(padded, 0, 0..whole.len())?;
        self.reshaped(flat, &whole.shape)
    }

    fn step(&mut self, update: &Update, weight: ValueId, factors: &Factors) -> Result<ValueId> {
        let optimizer = self.optimizer;
        let decay = if update.decays { optimizer.weight_decay.into() } else { 0.0 };
        let [momentum, dampening, epsilon] =
            [optimizer.momentum, optimizer.dampening, optimizer.epsilon].map(f64::from);
        let moments = MOMENTS[..optimizer.moments()].iter().map(|prefix| self.state_of(update, prefix, None));
        let mut moments = moments.collect::<Result<Vec<_>>>()?;

        // A gradient that is read more than once is first brought to the weight's tiles.
        let is_read_again = moments.len() + usize::from(optimizer.nesterov) > 1;
        let raw =
            if is_read_again { self.add(LaidOutLike, &[update.gradient, weight])? } else { update.gradient };
        let decays_step = matches!(optimizer.method, Method::AdamW | Method::Lamb);
        let decayed = |expr: Expr, args: &mut Args, applies: bool| {
            if applies && decay != 0.0 { expr + args.value(weight) * decay } else { expr }
        };
        let gradient = |args: &mut Args| {
            let scaled = match factors.gradient {
                Factor::Constant(1.0) => args.value(raw),
                factor => args.value(raw) * args.factor(factor),
            };
            decayed(scaled, args, !decays_step)
        };
        if let [velocity] = &mut moments[..] {
            *velocity =
                self.assign(*velocity, |old, args| old * momentum + gradient(args) * (1.0 - dampening))?;
        }
        if let [first, second] = &mut moments[..] {
            let betas = optimizer.betas.map(f64::from);
            *first = self.assign(*first, |old, args| old * betas[0] + gradient(args) * (1.0 - betas[0]))?;
            *second =
                self.assign(*second, |old, args| old * betas[1] + gradient(args).pow(2) * (1.0 - betas[1]))?;
        }
        let direction = |args: &mut Args| match moments[..] {
            [] => gradient(args),
            [velocity] if optimizer.nesterov => gradient(args) + args.value(velocity) * momentum,
            [velocity] => args.value(velocity),
            _ => {
                let [first, second] = [0, 1]
                    .map(|moment| args.value(moments[moment]) * args.factor(factors.corrections[moment]));
                decayed(first / (second.sqrt() + epsilon), args, decays_step)
            }
        };
        if optimizer.method != Method::Lamb {
            return self
                .assign(weight, |old, args| old - direction(args) * args.factor(factors.learning_rate));
        }

        let step = self.compute(direction)?;
        let own = [self.sum_of_squares(weight, ONE)?, self.sum_of_squares(step, ONE)?];
        let squares = self.over_copies(self.division(update), &own)?;
        let rate = self.compute(|args| {
            let [weight_norm, step_norm] = [0, 1].map(|of| args.value(squares[of]).sqrt());
            let ratio = weight_norm.clone().min(f64::from(optimizer.max_weight_norm)) / step_norm.clone();
            weight_norm.min(step_norm).equal(0).select(1, ratio) * args.factor(factors.learning_rate)
        })?;
        self.assign(weight, |old, args| old - args.value(step) * args.value(rate))
    }
}
