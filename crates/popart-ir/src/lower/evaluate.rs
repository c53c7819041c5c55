//! Computes constants while compiling, by running their nodes on a device of one tile. No operator is written twice.

use poplar_sim::{
    CompileOptions, Data, Engine, EngineOptions, Graph, HalfOverflow, Program, Target, Tensor, ensure,
};
use poplin::MatMulOptions;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Lowering;
use crate::ir::{Ir, NodeId, Origin, RANDOM_SEED, ValueId};
use crate::{Array, Error, Result};

/// An input that decides a shape is a short list. Anything longer is data.
pub(crate) const MAX_BOUND_ELEMENTS: usize = 1024;

/// The [`work`] that a node may take while compiling, beyond what the size of its constants accounts for.
const MAX_WORK: f64 = (1 << 26) as f64;

/// About how many elements a node reads and writes. A loop that ends by a condition might never end.
fn work(ir: &Ir, id: NodeId) -> f64 {
    let node = &ir[id];
    let types = ir.input_types(id);
    if node.op.is_view(&types) {
        return 0.0;
    }
    let elements = node.inputs().iter().chain(node.outputs()).map(|&value| ir[value].ty.len() as f64);
    // A step costs the host as much as some thousand elements do.
    let of_body = |body: &Ir| body.schedule().into_iter().map(|node| 1e3 + work(body, node)).sum::<f64>();
    let of_bodies = |runs: usize| runs as f64 * (1e3 + node.op.bodies().iter().map(of_body).sum::<f64>());
    let inside =
        if node.op.bodies().is_empty() { 0.0 } else { node.op.runs().map_or(f64::INFINITY, of_bodies) };
    elements.sum::<f64>() + node.op.multiply_adds(&types, &ir[node.outputs()[0]].ty) / 16.0 + inside
}

/// Those of the scheduled `nodes` whose work a model merely claims: a fill or a broadcast can have any size.
pub(crate) fn costly(ir: &Ir, nodes: &[NodeId]) -> FxHashSet<NodeId> {
    // For each result, how many elements of the model's constants it comes from, up to its own size.
    let mut backed = FxHashMap::default();
    let is_costly = |&node: &NodeId| {
        let stored = |input: &ValueId| {
            let dense = ir.constant(*input).filter(|values| values.as_splat().is_none());
            dense.map(Data::len).or(backed.get(input).copied()).unwrap_or(0)
        };
        let all: usize = ir[node].inputs().iter().map(stored).sum();
        backed.extend(ir[node].outputs().iter().map(|&output| (output, all.min(ir[output].ty.len()))));
        // The product of two stored matrices takes their size to the power of 1.5.
        let products = ir[node].op.multiply_adds(&ir.input_types(node), &ir[ir[node].outputs()[0]].ty);
        work(ir, node) > MAX_WORK + 4.0 * all as f64 + products.min((all as f64).powf(1.5)) / 16.0
    };
    nodes.iter().copied().filter(is_costly).collect()
}

/// Whether `value` depends on nothing but constants, and is quick to compute.
pub(crate) fn can_evaluate(ir: &Ir, value: ValueId) -> bool {
    ir.is_fixed(value) && costly(ir, &ir.schedule_for([value])).is_empty()
}

/// Computes `values`, which become constants. Any input that they depend on is taken from `given`, and is bound.
pub(crate) fn evaluate(ir: &mut Ir, values: &[ValueId], given: &[(&str, Array)]) -> Result<Vec<Data>> {
    if let Some(known) = values.iter().map(|&value| ir.constant(value).cloned()).collect() {
        return Ok(known);
    }
    if let Some(node) = costly(ir, &ir.schedule_for(values.iter().copied())).into_iter().min() {
        return Err(Error::invalid(
            ir[node].place(),
            "may take too long to run while compiling, so it cannot decide a shape",
        ));
    }
    evaluate_at_any_cost(ir, values, given)
}

/// As [`evaluate`], for a caller that has a limit of its own.
pub(crate) fn evaluate_at_any_cost(
    ir: &mut Ir,
    values: &[ValueId],
    given: &[(&str, Array)],
) -> Result<Vec<Data>> {
    let graph = one_tile()?;
    let mut program = Program::new();
    let nodes = ir.schedule_for(values.iter().copied());
    let mut lowering = Lowering::new(ir, std::slice::from_ref(&graph), MatMulOptions::default());

    let mut bound = ir.bound_inputs.clone();
    for &input in nodes
        .iter()
        .flat_map(|&node| ir[node].inputs())
        .chain(values)
        .filter(|&&value| matches!(ir[value].origin, Origin::Input))
    {
        let name = &ir[input].name;
        let is_data = ir[input].ty.len() > MAX_BOUND_ELEMENTS || name == RANDOM_SEED;
        ensure!(!is_data, format!("input `{name}`"), "is data, so it cannot decide a shape");
        let data = given_values(ir, input, given)?;
        lowering.bind(input, constant(&graph, &data, name)?);
        bound.extend(bound.iter().all(|(known, _)| known != name).then(|| (name.clone(), data)));
    }
    lowering.lower(&nodes, &mut program)?;
    if let Some(name) = lowering.sources().find(|&source| ir.is_weight(source)).map(|weight| &ir[weight].name)
    {
        return Err(Error::invalid(format!("weight `{name}`"), "decides a shape, so it must be frozen"));
    }
    let is_pruned = lowering.sources().any(|source| ir[source].packing.is_some());
    ensure!(!is_pruned, "a pruned fill", "cannot decide a shape");
    let is_state = lowering.sources().any(|source| ir.is_state(source));
    ensure!(!is_state, "the mask or the positions", "decide a shape, but change with every token");
    let tensors = values.iter().map(|&value| lowering.tensor(value)).collect::<Result<Vec<_>>>()?;

    let views =
        tensors.iter().map(|tensor| graph.constant_values(tensor)).collect::<Result<Option<Vec<_>>, _>>()?;
    let results = views.map_or_else(|| run(&graph, program, &tensors), Ok)?;
    ir.bound_inputs = bound;
    let has_stand_ins = nodes.iter().any(|&node| ir[node].op.is_provisional());
    for (&value, result) in values.iter().zip(&results) {
        if ir.producer(value).is_some() && !(has_stand_ins && ir.is_provisional(value)) {
            ir[value].origin = Origin::Constant(result.clone());
        }
    }
    Ok(results)
}

pub(super) fn one_tile() -> Result<Graph> {
    let mut target = Target::ipu2().with_tiles_per_ipu(1);
    target.tile_bytes = 1 << 48;
    Ok(Graph::new(target)?)
}

pub(super) fn given_values(ir: &Ir, input: ValueId, given: &[(&str, Array)]) -> Result<Data> {
    let name = &ir[input].name;
    let missing = || Error::NeedsValues { place: format!("input `{name}`") };
    let (_, array) = given.iter().find(|(given, _)| given == name).ok_or_else(missing)?;
    array.to_device(ir[input].ty.dtype)
}

pub(super) fn constant(graph: &Graph, values: &Data, name: &str) -> Result<Tensor> {
    let tensor = graph.add_constant(values.clone(), name);
    graph.set_tile_mapping(&tensor, 0)?;
    Ok(tensor)
}

/// What `tensors` hold after `program`.
pub(super) fn run(graph: &Graph, program: Program, tensors: &[Tensor]) -> Result<Vec<Data>> {
    (0..)
        .zip(tensors)
        .try_for_each(|(number, tensor)| graph.create_host_read(&format!("{number}"), tensor))?;
    let executable = graph.compile_with(&[program], CompileOptions::default().allow_out_of_memory(true))?;
    let mut engine =
        Engine::with_options(executable, EngineOptions::default().half_overflow(HalfOverflow::Infinity))?;
    engine.run(0)?;
    (0..tensors.len()).map(|number| Ok(engine.read(&number.to_string())?)).collect()
}
