//! How far a run in smaller formats is from one in f32, and where that comes from.

use poplar_sim::half::f16;
use poplar_sim::{DType, Rounding};
use rustc_hash::FxHashMap;
use tracing::subscriber::{NoSubscriber, with_default};

use crate::onnx::proto::NodeProto;
use crate::{AnchorKind, Array, DataFlow, Ir, Model, Pass, Result, Session, SessionOptions};

/// So many nodes are listed.
const NODES_LISTED: usize = 5;

/// How one tensor differs from that of the f32 run.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Deviation {
    /// The tensor.
    pub name: String,
    /// The length of the difference over that of the f32 tensor.
    pub relative: f64,
    /// The greatest difference of an element.
    pub largest: f64,
    /// The cosine of the angle between the two.
    pub cosine: f64,
}

/// A node whose result is further from f32's than any of its inputs.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct ErrorGrowth {
    /// The node's name.
    pub node: String,
    /// Its operator.
    pub kind: String,
    /// The greatest [relative](Deviation::relative) error of its inputs.
    pub before: f64,
    /// That of its results.
    pub after: f64,
}

/// What [`SessionOptions::compare_f32`] found.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// One for each of the model's outputs.
    pub outputs: Vec<Deviation>,
    /// The nodes where the error grows most, the worst first.
    pub nodes: Vec<ErrorGrowth>,
}

impl Deviation {
    /// Where sizes depend on data, the two runs may have no elements in common.
    fn of_another_size(name: &str) -> Self {
        Self { name: name.into(), relative: f64::INFINITY, largest: f64::INFINITY, cosine: f64::NAN }
    }

    /// With `may_be_mask`, two elements that are both at or below the least half count as equal.
    fn new(name: &str, actual: &Array, reference: &Array, may_be_mask: bool) -> Self {
        if actual.shape() != reference.shape() {
            return Self::of_another_size(name);
        }
        let [mut error, mut own, mut other, mut product, mut largest] = [0.0_f64; 5];
        for (&actual, &reference) in actual.to_f64().iter().zip(&reference.to_f64()) {
            // A mask that ends at the least half bars a key just as well.
            let is_mask = may_be_mask && [actual, reference].iter().all(|&value| value <= f16::MIN.to_f64());
            let is_alike =
                (actual.is_infinite() && actual == reference) || (actual.is_nan() && reference.is_nan());
            if is_mask || is_alike {
                continue;
            }
            let difference = if actual.is_finite() && reference.is_finite() {
                (actual - reference).abs()
            } else {
                f64::INFINITY
            };
            error += difference * difference;
            largest = largest.max(difference);
            own += actual * actual;
            other += reference * reference;
            product += actual * reference;
        }
        let (relative, cosine) = match error {
            0.0 => (0.0, 1.0),
            f64::INFINITY => (error, f64::NAN),
            _ => ((error / other).sqrt(), product / (own * other).sqrt()),
        };
        Self { name: name.into(), relative, largest, cosine }
    }
}

impl SessionOptions {
    /// Runs `model` with these options, and again without [`half`](Self::half), [`weights`](Self::weights) and
    /// [`fp8`](Self::fp8). The errors of the nodes come from a second pair of runs that return every tensor, and so fuse
    /// nothing.
    pub fn compare_f32(&self, model: &Model, inputs: &[(&str, Array)]) -> Result<Comparison> {
        let own =
            Self { training: None, ..self.clone() }.allow_out_of_memory(true).data_flow(DataFlow::default());
        // The runs are not the user's own, which has given its warnings.
        with_default(NoSubscriber::new(), || {
            let outputs = own.deviations(model, inputs)?;
            let anchor = |flow: DataFlow, name: &String| flow.anchor(name, AnchorKind::All);
            let everything = own.computed_floats(model, inputs)?.iter().fold(DataFlow::default(), anchor);
            let tensors = own.data_flow(everything).deviations(model, inputs)?;
            Ok(Comparison { outputs, nodes: growth(model, &tensors) })
        })
    }

    fn deviations(&self, model: &Model, inputs: &[(&str, Array)]) -> Result<Vec<Deviation>> {
        let plain = Self { half: false, weight_format: None, fp8: false, ..self.clone() }
            .engine(self.engine.rounding(Rounding::NearestEven))
            .matmul(self.matmul.partials(DType::F32));
        let actual = Session::new(model.clone(), self.clone())?.run(inputs)?;
        let reference = Session::new(model.clone(), plain)?.run(inputs)?;
        let is_inner = |name: &str| model.outputs().iter().all(|output| output.name != name);
        let [of_actual, of_reference] = [&actual, &reference]
            .map(|arrays| FxHashMap::from_iter(arrays.iter().map(|(name, array)| (name, array))));
        // A sequence may be longer in either run.
        let only_in_reference = reference.iter().filter(|(name, _)| !of_actual.contains_key(name));
        let deviation = |(name, _): &(String, Array)| match (of_actual.get(name), of_reference.get(name)) {
            (Some(actual), Some(reference)) => Deviation::new(name, actual, reference, is_inner(name)),
            _ => Deviation::of_another_size(name),
        };
        Ok(actual.iter().chain(only_in_reference).map(deviation).collect())
    }

    /// The names of the results of the model's nodes that hold numbers and depend on its inputs.
    fn computed_floats(&self, model: &Model, inputs: &[(&str, Array)]) -> Result<Vec<String>> {
        let ir = Ir::prepare_until(model, self, inputs, Pass::Import)?;
        let varying = ir.varying().into_iter().map(|value| &ir[value]);
        let is_number: FxHashMap<_, _> =
            varying.map(|value| (&value.name, value.ty.dtype.is_real())).collect();
        let names = model.0.nodes.iter().flat_map(|node| &node.output);
        Ok(names.filter(|name| is_number.get(name) == Some(&true)).cloned().collect())
    }
}

fn growth(model: &Model, tensors: &[Deviation]) -> Vec<ErrorGrowth> {
    let mut errors: FxHashMap<_, _> = tensors.iter().map(|tensor| (&tensor.name, tensor.relative)).collect();
    // By tensor, the greatest error of its users' results.
    let mut onward = FxHashMap::<_, f64>::default();
    let mut steps = Vec::new();
    for node in &model.0.nodes {
        let before = worst(&errors, &node.input).unwrap_or(0.0);
        let after = worst(&errors, &node.output).unwrap_or(before);
        // Integers, such as quantized codes, hand on the error of what they were made from.
        for name in node.output.iter().filter(|name| !name.is_empty()) {
            errors.entry(name).or_insert(after.max(before));
        }
        for name in &node.input {
            let known = onward.entry(name).or_default();
            *known = known.max(after);
        }
        steps.push((node, before, after));
    }
    // A mean that is near 0 has a large relative error, which goes no further.
    let lasting = |&(node, before, after): &(&NodeProto, f64, f64)| {
        worst(&onward, &node.output).map_or(after, |onward| onward.min(after)) - before
    };
    steps.retain(|step| lasting(step) > 0.0);
    steps.sort_by(|a, b| lasting(b).total_cmp(&lasting(a)));
    let describe = |(node, before, after): (&NodeProto, f64, f64)| ErrorGrowth {
        node: node.label().to_string(),
        kind: node.op_type.clone(),
        before,
        after,
    };
    steps.into_iter().take(NODES_LISTED).map(describe).collect()
}

fn worst(errors: &FxHashMap<&String, f64>, names: &[String]) -> Option<f64> {
    names.iter().filter_map(|name| errors.get(name).copied()).reduce(f64::max)
}
