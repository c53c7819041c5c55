//! Dropout, and the operators that draw random numbers.

use popops::Distribution;
use xxhash_rust::xxh3::xxh3_64;

use super::prelude::*;
use super::{Cumulative, Fused, Softmax};

pub(super) const OPERATORS: &[Operator] = &[
    operator("Dropout", 6, Floats, dropout).with_settings(&[1]),
    operator("RandomUniform", 1, Any, |node| draw(node, uniform, false)).without_gradient(),
    operator("RandomUniformLike", 1, Any, |node| draw(node, uniform, true)).without_gradient(),
    operator("RandomNormal", 1, Any, |node| draw(node, normal, false)).without_gradient(),
    operator("RandomNormalLike", 1, Any, |node| draw(node, normal, true)).without_gradient(),
    operator("Bernoulli", 15, Floats, bernoulli).without_gradient(),
    operator("Multinomial", 7, Floats, multinomial).without_gradient(),
];

fn uniform(node: &mut Import<'_>) -> crate::Result<Distribution> {
    Ok(Distribution::Uniform {
        low: node.float("low")?.unwrap_or(0.0),
        high: node.float("high")?.unwrap_or(1.0),
    })
}

fn normal(node: &mut Import<'_>) -> crate::Result<Distribution> {
    Ok(Distribution::Normal {
        mean: node.float("mean")?.unwrap_or(0.0),
        deviation: node.float("scale")?.unwrap_or(1.0),
    })
}

fn draw(
    node: &mut Import<'_>,
    read: fn(&mut Import<'_>) -> crate::Result<Distribution>,
    takes_input: bool,
) -> Values {
    let like = if takes_input {
        node.input(0)?
    } else {
        let shape = sizes("shape", &required("shape", node.ints("shape")?)?)?;
        node.zeros(DType::F32, &shape)?
    };
    let distribution = read(node)?;
    let dtype = node.element_type("dtype")?.unwrap_or(node.dtype(like));
    let seed = node.float("seed")?.map(|seed| seed.to_bits().into());
    let drawn_as = if dtype.is_real() && !dtype.is_float() { DType::F32 } else { dtype };
    let drawn = random(node, distribution, drawn_as, seed, like)?;
    Ok(vec![node.cast(drawn, dtype)?])
}

/// Numbers from 0 up to 1 in the shape of `like`, in f32.
fn unit(node: &mut Import<'_>, like: ValueId) -> crate::Result<ValueId> {
    let seed = node.float("seed")?.map(|seed| seed.to_bits().into());
    random(node, Distribution::Uniform { low: 0.0, high: 1.0 }, DType::F32, seed, like)
}

fn bernoulli(node: &mut Import<'_>) -> Values {
    let chances = node.input(0)?;
    let dtype = node.element_type("dtype")?.unwrap_or(node.dtype(chances));
    let is_one = node.precisely(|node| {
        let drawn = unit(node, chances)?;
        node.map(arg(0).less(arg(1).cast(DType::F32)), &[drawn, chances])
    })?;
    Ok(vec![node.cast(is_one, dtype)?])
}

/// A sample's class is the number of running sums of the chances that its draw has passed.
fn multinomial(node: &mut Import<'_>) -> Values {
    let logits = node.input(0)?;
    let samples = node.count("sample_size")?.unwrap_or(1);
    let &[batch, classes @ (1..)] = &node.shape(logits)[..] else {
        return Err(Error::invalid("input", "must have a row of classes for each example"));
    };
    let dtype = node.element_type("dtype")?.unwrap_or(DType::I32);
    let passed = node.precisely(|node| {
        let logits = node.cast(logits, DType::F32)?;
        let logits = node.reshaped(logits, &[batch, 1, classes])?;
        let chances = node.add(Softmax { axis: 2, log: false }, &[logits])?;
        let sums = node.add(Cumulative::sum(2), &[chances])?;
        let like = node.zeros(DType::F32, &[batch, samples, 1])?;
        let args = [
            node.sliced(sums, 2, 0..classes - 1)?,
            unit(node, like)?,
            node.sliced(sums, 2, classes - 1..classes)?,
        ];
        node.map(arg(0).less_equal(arg(1) * arg(2)).cast(DType::I32), &args)
    })?;
    let class = node.reduced(passed, ReduceOp::Sum, &[2])?;
    let class = node.reshaped(class, &[batch, samples])?;
    Ok(vec![node.cast(class, dtype)?])
}

/// A node without a seed of its own differs from the others by its name and those of its outputs.
fn random(
    node: &mut Import<'_>,
    distribution: Distribution,
    dtype: DType,
    seed: Option<u64>,
    like: ValueId,
) -> crate::Result<ValueId> {
    let stream =
        seed.unwrap_or_else(|| xxh3_64(format!("{}{:?}", node.name(), node.proto().output).as_bytes()));
    node.add(Random { distribution, dtype, stream }, &[node.random_seed(), like])
}

/// From opset 7 to 11 nothing in a model says that it is training, so there it follows the session.
fn dropout(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let seed = node.int("seed")?.map(|seed| seed as u64);
    let ratio = match node.opset() {
        ..12 => {
            let ratio = node.float("ratio")?.unwrap_or(0.5);
            let is_active = if node.opset() < 7 { !node.flag("is_test", false)? } else { node.is_training() };
            if is_active { ratio.into() } else { 0.0 }
        }
        _ if node.known_number("training_mode", 2)?.unwrap_or(0.0) == 0.0 => 0.0,
        _ => node.known_number("ratio", 1)?.unwrap_or(0.5),
    };
    ensure!((0.0..1.0).contains(&ratio), "ratio", "is {ratio}, but must be at least 0 and below 1");
    let (y, is_kept) = if ratio == 0.0 || node.is_evaluating() {
        (x, node.constant(Data::scalar(true).splat(&node.shape(x))?))
    } else {
        let is_kept = random(node, Distribution::Bernoulli((1.0 - ratio) as f32), DType::Bool, seed, x)?;
        (
            node.add(
                Fused::named("Dropout", arg(1).select(arg(0) * (1.0 / (1.0 - ratio)), 0)),
                &[x, is_kept],
            )?,
            is_kept,
        )
    };
    Ok(vec![
        y,
        if node.opset() < 10 && node.has_output(1) { node.cast(is_kept, node.dtype(x))? } else { is_kept },
    ])
}

/// Takes the seed, and a tensor whose shape and layout the result has.
#[derive(Debug)]
pub(crate) struct Random {
    pub distribution: Distribution,
    pub dtype: DType,
    pub stream: u64,
}

impl Op for Random {
    fn kind(&self) -> &'static str {
        "Random"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![Type::new(self.dtype, &inputs[1].shape)])
    }

    fn passes_gradient(&self) -> bool {
        false
    }

    fn axes(&self, _: &[&Type], outputs: &[&Type]) -> Axes {
        (0..outputs[0].shape.len())
            .fold(Axes::default(), |axes, axis| axes.link([None, Some(axis)], [Some(axis)]))
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![popops::random(cx, &inputs[0], self.stream, self.distribution, self.dtype, &inputs[1])?])
    }

    fn halved(&self) -> Option<Arc<dyn Op>> {
        (self.dtype == DType::F32).then(|| Arc::new(Self { dtype: DType::F16, ..*self }) as _)
    }
}
