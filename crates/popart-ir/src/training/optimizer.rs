//! The optimizers' settings.

use poplar_sim::{Graph, ensure};

use super::Schedule;
use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Method {
    ConstSgd,
    Sgd,
    Adam,
    AdamW,
    Lamb,
}

/// How gradients change weights. It runs on the device, and keeps its state there in f32, or f64 for weights of f64.
///
/// The defaults are PopART's: no momentum or weight decay, betas of 0.9 and 0.999, and an epsilon of 1e-6.
#[derive(Clone, Debug, PartialEq)]
pub struct Optimizer {
    pub(crate) method: Method,
    pub(crate) learning_rate: f32,
    pub(crate) weight_decay: f32,
    pub(crate) momentum: f32,
    pub(crate) dampening: f32,
    pub(crate) nesterov: bool,
    pub(crate) betas: [f32; 2],
    pub(crate) epsilon: f32,
    pub(crate) max_weight_norm: f32,
    /// None if it is automatic.
    pub(crate) loss_scaling: Option<f32>,
    pub(crate) schedule: Schedule,
    pub(crate) spares_biases_and_norms: bool,
    pub(crate) clip_norm: Option<f32>,
}

impl Optimizer {
    /// Gradient descent whose learning rate is compiled in, and so needs no exchange.
    #[doc(alias = "ConstSGD")]
    pub fn const_sgd(learning_rate: f32) -> Self {
        Self { method: Method::ConstSgd, ..Self::sgd(learning_rate) }
    }

    /// Gradient descent. Weight decay is added to the gradient.
    pub fn sgd(learning_rate: f32) -> Self {
        Self {
            method: Method::Sgd,
            learning_rate,
            weight_decay: 0.0,
            momentum: 0.0,
            dampening: 0.0,
            nesterov: false,
            betas: [0.9, 0.999],
            epsilon: 1e-6,
            max_weight_norm: 10.0,
            loss_scaling: Some(1.0),
            schedule: Schedule::constant(),
            spares_biases_and_norms: false,
            clip_norm: None,
        }
    }

    /// Adam. Weight decay is added to the gradient.
    pub fn adam(learning_rate: f32) -> Self {
        Self { method: Method::Adam, ..Self::sgd(learning_rate) }
    }

    /// Adam with weight decay added to the step instead.
    pub fn adamw(learning_rate: f32) -> Self {
        Self { method: Method::AdamW, ..Self::sgd(learning_rate) }
    }

    /// AdamW with each weight's step scaled by the weight's norm over the step's.
    pub fn lamb(learning_rate: f32) -> Self {
        Self { method: Method::Lamb, ..Self::sgd(learning_rate) }
    }

    /// How much of each weight is added to its gradient or step.
    pub fn weight_decay(self, weight_decay: f32) -> Self {
        Self { weight_decay, ..self }
    }

    /// For SGD: the velocity becomes `momentum × velocity + (1 - dampening) × gradient`.
    pub fn momentum(self, momentum: f32) -> Self {
        Self { momentum, ..self }
    }

    /// For SGD: see [`momentum`](Self::momentum).
    pub fn dampening(self, dampening: f32) -> Self {
        Self { dampening, ..self }
    }

    /// For SGD: steps along `gradient + momentum × velocity`.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// For Adam and its kin: the decay of the first and of the second moment.
    pub fn betas(self, first: f32, second: f32) -> Self {
        Self { betas: [first, second], ..self }
    }

    /// For Adam and its kin: what is added to the root of the second moment.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// For LAMB: the most that a weight's norm counts for. The default is 10.
    pub fn max_weight_norm(self, max_weight_norm: f32) -> Self {
        Self { max_weight_norm, ..self }
    }

    /// Makes every gradient this many times larger until it is used, so that half precision does not lose it.
    /// Anchored gradients are that much larger too.
    pub fn loss_scaling(self, loss_scaling: f32) -> Self {
        Self { loss_scaling: Some(loss_scaling), ..self }
    }

    /// As [`loss_scaling`](Self::loss_scaling), by the largest power of two with which no gradient overflows. A step in which
    /// one does is taken again with half the scale. Anchored gradients have their true size.
    pub fn automatic_loss_scaling(self) -> Self {
        Self { loss_scaling: None, ..self }
    }

    /// Notes the method, the rate, and whatever else is not at its default.
    pub(crate) fn note_in(&self, graph: &Graph) {
        let default = Self::sgd(0.0);
        graph.note_setting(
            "optimizer",
            format!("{:?}", self.method).to_lowercase().trim_start_matches("const"),
        );
        graph.note_setting("lr", self.learning_rate);
        let numbers = [
            ("momentum", self.momentum, default.momentum),
            ("weight-decay", self.weight_decay, default.weight_decay),
            ("eps", self.epsilon, default.epsilon),
        ];
        for (flag, number, _) in numbers.into_iter().filter(|(_, number, default)| number != default) {
            graph.note_setting(flag, number);
        }
        if self.betas != default.betas {
            graph.note_setting("betas", format!("{},{}", self.betas[0], self.betas[1]));
        }
        let switches =
            [("nesterov", self.nesterov), ("spare-biases-and-norms", self.spares_biases_and_norms)];
        graph.note_switches(&switches);
        self.schedule.note_in(graph);
        self.clip_norm.iter().for_each(|norm| graph.note_setting("clip-norm", norm));
        match self.loss_scaling {
            None => graph.note_setting("loss-scaling", "auto"),
            Some(1.0) => {}
            Some(scale) => graph.note_setting("loss-scaling", scale),
        }
    }

    /// Multiplies the learning rate by a factor for each step.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Keeps [weight decay](Self::weight_decay) away from biases and from the scales of norms.
    pub fn spare_biases_and_norms(self, spares_biases_and_norms: bool) -> Self {
        Self { spares_biases_and_norms, ..self }
    }

    /// Shrinks all gradients alike if their joint norm is above this.
    pub fn clip_norm(self, clip_norm: f32) -> Self {
        Self { clip_norm: Some(clip_norm), ..self }
    }

    pub(crate) fn is_sgd(&self) -> bool {
        matches!(self.method, Method::ConstSgd | Method::Sgd)
    }

    /// How many tensors of state each weight has.
    pub(crate) fn moments(&self) -> usize {
        if self.is_sgd() { usize::from(self.momentum != 0.0) } else { 2 }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        for (name, value) in [("learning rate", self.learning_rate), ("weight decay", self.weight_decay)] {
            ensure!(
                value.is_finite() && value >= 0.0,
                name,
                "must be finite and not negative, but is {value}"
            );
        }
        for (name, value) in [
            ("momentum", self.momentum),
            ("dampening", self.dampening),
            ("beta", self.betas[0]),
            ("beta", self.betas[1]),
        ] {
            ensure!((0.0..1.0).contains(&value), name, "must be at least 0 and below 1, but is {value}");
        }
        let positive = [
            ("epsilon", self.epsilon),
            ("maximum weight norm", self.max_weight_norm),
            ("loss scaling", self.loss_scaling.unwrap_or(1.0)),
        ];
        for (name, value) in positive.into_iter().chain(self.clip_norm.map(|norm| ("clipping norm", norm))) {
            ensure!(value.is_normal() && value > 0.0, name, "must be finite and above 0, but is {value}");
        }
        ensure!(
            self.is_sgd() || self.momentum == 0.0,
            "momentum",
            "is only for SGD; Adam and its kin have betas"
        );
        let plain = Self::sgd(0.0);
        ensure!(
            !self.is_sgd() || (self.betas, self.epsilon) == (plain.betas, plain.epsilon),
            "betas and epsilon",
            "are only for Adam and its kin"
        );
        ensure!(
            self.method == Method::Lamb || self.max_weight_norm == plain.max_weight_norm,
            "maximum weight norm",
            "is only for LAMB"
        );
        ensure!(
            self.momentum > 0.0 || (!self.nesterov && self.dampening == 0.0),
            "momentum",
            "is needed for Nesterov's method and for dampening"
        );
        self.schedule.validate()
    }

    pub(crate) fn is_constant(&self) -> bool {
        self.method == Method::ConstSgd
    }

    /// Equal for optimizers that can continue from each other's state.
    pub(crate) fn describe_state(&self) -> String {
        ["SGD without momentum", "SGD with momentum", "Adam, AdamW or LAMB"][self.moments()].into()
    }
}
