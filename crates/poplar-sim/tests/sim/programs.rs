//! Control flow, host transfers, and what a codelet can do.

use std::sync::mpsc;

use poplar_sim::{
    Codelet, Cost, DType, Data, Engine, EngineOptions, ExecutorKind, Fault, Field, Function, Graph, Part,
    Profile, Program, Target, Vertex, VertexSizes, Vertices,
};
use proptest::prelude::*;
use test_device::{Device, error_of};

use crate::codelets::{Add, add, bump, integers, spin};

fn engines(graph: &Graph, programs: &[Program]) -> [Engine; 2] {
    let executable = graph.compile(programs).unwrap();
    [ExecutorKind::Fast, ExecutorKind::Strict].map(|executor| {
        Engine::with_options(executable.clone(), EngineOptions::default().executor(executor)).unwrap()
    })
}

#[test]
fn a_while_loop_is_predicted_as_one_iteration_and_profiled_as_it_ran() {
    let mut device = Device::new(4);
    let left = device.input_on(0, [5]);
    let total = device.input_on(1, [0]);
    device.program =
        Program::repeat_while(bump(&device.graph, 0, &left, -1), &left, bump(&device.graph, 1, &total, 10));
    let predicted = device.graph.compile(&[device.program.clone()]).unwrap().profile().clone();
    let runs = |profile: &Profile| profile.steps.iter().take(3).map(|step| step.runs).collect::<Vec<_>>();
    assert_eq!(runs(&predicted), [2, 1, 2]);
    assert!(predicted.notes[0].contains("one iteration"));

    let run = device.run(&[&total]);
    assert_eq!(
        (&run.outputs[0], runs(&run.profile), run.profile.notes.len()),
        (&[40].into(), vec![5, 4, 5], 0)
    );
    assert_eq!(
        run.profile.steps[1].cycles.compute,
        4 * (82 + 10) + 10 + 20 + 30 + 40,
        "cycles that depend on data count"
    );
}

#[test]
fn a_branch_is_predicted_as_its_costliest_arm() {
    for (selector, cycles) in [(-3_i64, 1000), (7, 9000), (1, 500)] {
        let mut device = Device::new(2);
        let value = device.input([selector]);
        let graph = device.graph.clone();
        device.program = Program::switch(
            &value,
            [(-3, spin(&graph, 0, 1000)), (7, spin(&graph, 1, 9000))],
            spin(&graph, 0, 500),
        );
        let predicted = graph.compile(&[device.program.clone()]).unwrap().profile().clone();
        assert!(predicted.cycles.compute == 9000 && predicted.notes[0].contains("costliest branch"));
        assert_eq!(device.run(&[]).profile.cycles.compute, cycles);
    }
}

#[test]
fn a_long_repeat_is_profiled_without_being_run() {
    let graph = Graph::new(Target::ipu2()).unwrap();
    let executable =
        graph.compile(&[Program::new(), Program::repeat(1 << 40, spin(&graph, 0, 100))]).unwrap();
    assert_eq!(
        (executable.profile().cycles.total, executable.profile_of(1).unwrap().cycles.total),
        (0, 100 << 40)
    );
}

#[test]
fn streams_and_named_tensors_carry_values_across_runs_and_programs() {
    let graph = Graph::new(Target::ipu2().with_tiles_per_ipu(4)).unwrap();
    let item = integers(&graph, 0, 2, "item");
    let state = integers(&graph, 3, 2, "state");
    let input = graph.add_input_stream("in", DType::I32, &[2]).unwrap();
    let output = graph.add_output_stream("out", DType::I32, &[2]).unwrap();
    graph.create_host_write("state", &state.reverse(0).unwrap()).unwrap();
    graph.create_host_read("state", &state).unwrap();
    let body = [
        Program::copy_to_host(&state, output),
        Program::copy_from_host(input, &item),
        add(&graph, 1, &item, &state, 100),
    ];
    for mut engine in
        engines(&graph, &[Program::repeat(2, Program::sequence(body)), Program::print_tensor("now", &state)])
    {
        engine.write("state", [1, 2]).unwrap();
        assert_eq!(error_of(engine.run(0)), "stream in: has no more items; feed it first");
        assert_eq!(error_of(engine.feed("in", [1.0_f32, 2.0])), "stream `in`: needs i32[2], not f32[2]");
        assert_eq!(error_of(engine.feed("out", [1, 2])), "input stream `out`: does not exist");
        engine.feed("in", [3, 4]).unwrap();
        engine.feed("in", [5, 6]).unwrap();
        engine.run(0).unwrap();
        assert_eq!(engine.drain("out").unwrap(), [[2, 1].into(), [103, 104].into()]);
        assert_eq!(engine.read("state").unwrap(), [105, 106].into());
        let cycles = engine.profile().cycles;
        assert!(cycles.host > 4 * 11_000 && cycles.total < 2000, "host transfers stand apart: {cycles:?}");

        let (sender, printed) = mpsc::channel();
        engine.on_print(move |title, values| sender.send(format!("{title} {values}")).unwrap());
        engine.run(1).unwrap();
        assert_eq!(printed.try_recv().unwrap(), "now [105, 106]");
        assert!(error_of(engine.run(2)).contains("2 were compiled"));
    }
}

#[test]
fn strict_lets_copies_carry_poison_but_not_vertices_or_the_host() {
    let graph = Graph::new(Target::ipu2().with_tiles_per_ipu(2)).unwrap();
    let [never, copied, result] = ["never", "copied", "result"].map(|name| integers(&graph, 1, 4, name));
    graph.create_host_read("copied", &copied).unwrap();
    graph.create_host_write("never", &never).unwrap();
    let programs =
        [Program::copy(&never, &copied), add(&graph, 0, &copied, &result, 1), Program::write_undef(&copied)];
    let [_, mut strict] = engines(&graph, &programs);
    strict.run(0).unwrap();
    assert_eq!(
        error_of(strict.read("copied")),
        "host read `copied`: tile 1: `copied` is read where it holds no value"
    );
    assert_eq!(error_of(strict.run(1)), "add: tile 0: field `from` of Add reads memory that holds no value");
    strict.write("never", [1, 2, 3, 4]).unwrap();
    [0, 1, 2].into_iter().for_each(|program| strict.run(program).unwrap());
    assert!(strict.read("copied").is_err());
}

#[test]
fn a_fill_takes_its_full_size_on_tiles_and_can_be_a_weight() {
    let mut device = Device::new(4);
    let sevens = Data::scalar(7_i32).splat(&[1000]).unwrap();
    let constant = device.graph.add_constant(sevens.clone(), "fill");
    let weight = device.input_on(2, sevens);
    device.graph.set_tile_mapping(&constant, 1).unwrap();
    let sum = integers(&device.graph, 0, 1000, "sum");
    device.program =
        Program::sequence([add(&device.graph, 1, &constant, &sum, 1), bump(&device.graph, 2, &weight, 2)]);
    let run = device.run(&[&sum, &weight]);
    assert_eq!(run.outputs, [vec![8; 1000].into(), vec![9; 1000].into()]);
    assert_eq!([1, 2].map(|tile| run.profile.memory.tiles[tile].always_live), [4000, 4000]);
}

/// Writes the sum of each slice of a list. With `true` it asks for the wrong type.
struct SumEach;

impl Codelet for SumEach {
    type Params = bool;

    fn fields(&self) -> Vec<Field> {
        vec![Field::input("rows", DType::I32).list(), Field::output("sums", DType::I32).list()]
    }

    fn compute(&self, misbehave: bool, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        if misbehave {
            vertex.input::<f32>(0)?;
        }
        for row in 0..vertex.slices(0) {
            vertex.output_at::<i32>(1, row)?[0] = vertex.input_at::<i32>(0, row)?.iter().sum();
        }
        Ok(())
    }

    fn estimate(&self, _: bool, sizes: &VertexSizes<'_>) -> Cost {
        Cost::cycles((100 * sizes.slices(0) + sizes.elements(0)) as u64)
    }
}

#[test]
fn a_field_can_be_a_list_and_misusing_one_is_a_fault() {
    let run = |misbehave| {
        let mut device = Device::new(2);
        let rows = device.input_on(1, [1, 2, 3, 4, 5]);
        let sums = integers(&device.graph, 1, 3, "sums");
        let mut vertices = Vertices::new(SumEach, [&rows, &sums]);
        vertices.add_lists(
            1,
            [&[0..2, 1..5, 2..2].map(Part::range)[..], &[2..3, 0..1, 1..2].map(Part::range)],
            misbehave,
        );
        device.cx().execute("sum", vertices).unwrap();
        device.try_run(&[&sums]).map(|run| (run.outputs, run.profile.cycles.total))
    };
    assert_eq!(run(false).unwrap(), (vec![[14, 0, 3].into()], 82 + 306));
    assert_eq!(error_of(run(true)), "sum: tile 1: field `rows` holds i32, not f32");
}

#[test]
fn vertices_and_programs_that_make_no_sense_are_errors() {
    let graph = Graph::new(Target::ipu2()).unwrap();
    let x = integers(&graph, 0, 4, "x");
    let set = graph.add_compute_set("set");
    let floats = graph.add_linear_variable(DType::F32, &[4], "floats").unwrap();
    assert!(error_of(graph.add_vertex(set, 0, Add { cycles: 1 }, [&x], 0)).contains("each of 2 fields"));
    assert!(
        error_of(graph.add_vertex(set, 0, Add { cycles: 1 }, [&x, &floats], 0)).contains("`to` holds i32")
    );
    let pair = Part::range(0..2);
    for part in [
        Part::range(3..5),
        Part::range(0..usize::MAX),
        pair.shifted(usize::MAX),
        pair.repeated(5, 1 << 62),
        pair.repeated(1 << 63, 0),
    ] {
        let mut vertices = Vertices::new(Add { cycles: 1 }, [&x, &x]);
        vertices.add(0, [&pair, &part], 0);
        assert!(error_of(graph.add_vertices(set, vertices)).contains("past the end"));
    }
    assert_eq!(error_of(graph.compile(&[Program::copy(&x, &floats)])), "copy: cannot copy i32[4] to f32[4]");
    assert!(
        error_of(graph.compile(&[Program::if_else(&x, Program::new(), Program::new())]))
            .contains("one integer or bool")
    );
}

/// A program over a few variables of two elements, each on its own tile.
#[derive(Clone, Debug)]
enum Sketch {
    /// `to = from + 1`, on both elements or just one.
    Add {
        from: usize,
        to: usize,
        elements: std::ops::Range<usize>,
    },
    Repeat(u64, Vec<Sketch>),
    If(bool, Vec<Sketch>, Vec<Sketch>),
    While(i32, Vec<Sketch>, Vec<Sketch>),
    CallTwice(Vec<Sketch>, Vec<Sketch>),
}

const VARIABLES: usize = 6;

fn sketches() -> impl Strategy<Value = Vec<Sketch>> {
    let elements = prop::sample::select(vec![0..2, 0..2, 0..1, 1..2]);
    let leaf = (0..VARIABLES, 1..VARIABLES, elements).prop_map(|(from, gap, elements)| Sketch::Add {
        from,
        to: (from + gap) % VARIABLES,
        elements,
    });
    let tree = leaf.prop_recursive(3, 16, 3, |inner| {
        let list = || prop::collection::vec(inner.clone(), 0..4);
        prop_oneof![
            (0_u64..3, list()).prop_map(|(count, body)| Sketch::Repeat(count, body)),
            (any::<bool>(), list(), list()).prop_map(|(taken, a, b)| Sketch::If(taken, a, b)),
            (0..3, list(), list()).prop_map(|(count, a, b)| Sketch::While(count, a, b)),
            (list(), list()).prop_map(|(a, b)| Sketch::CallTwice(a, b)),
        ]
    });
    prop::collection::vec(tree, 1..6)
}

fn interpret(sketches: &[Sketch], values: &mut [[i32; 2]]) {
    for sketch in sketches {
        match sketch {
            Sketch::Add { from, to, elements } => {
                elements.clone().for_each(|at| values[*to][at] = values[*from][at] + 1)
            }
            Sketch::Repeat(count, body) => (0..*count).for_each(|_| interpret(body, values)),
            Sketch::If(taken, then, otherwise) => interpret(if *taken { then } else { otherwise }, values),
            Sketch::While(count, prepare, body) => {
                interpret(prepare, values);
                (0..*count).flat_map(|_| [body, prepare]).for_each(|part| interpret(part, values));
            }
            Sketch::CallTwice(body, between) => {
                [body, between, body].into_iter().for_each(|part| interpret(part, values))
            }
        }
    }
}

fn build(sketches: &[Sketch], device: &mut Device, variables: &[poplar_sim::Tensor]) -> Program {
    let graph = device.graph.clone();
    let one = |sketch: &Sketch| match sketch {
        Sketch::Add { from, to, elements } => {
            let [from, to] = [from, to].map(|&number| variables[number].slice(0, elements.clone()).unwrap());
            add(&graph, 0, &from, &to, 1)
        }
        Sketch::Repeat(count, body) => Program::repeat(*count, build(body, device, variables)),
        Sketch::If(taken, a, b) => Program::if_else(
            &device.input([*taken]),
            build(a, device, variables),
            build(b, device, variables),
        ),
        Sketch::While(count, prepare, body) => {
            let start = device.input([*count]);
            let left = integers(&graph, 1, 1, "left");
            let body = Program::sequence([build(body, device, variables), bump(&graph, 1, &left, -1)]);
            Program::sequence([
                Program::copy(&start, &left),
                Program::repeat_while(build(prepare, device, variables), &left, body),
            ])
        }
        Sketch::CallTwice(body, between) => {
            let function = Function::new(build(body, device, variables));
            Program::sequence([
                Program::call(&function),
                build(between, device, variables),
                Program::call(&function),
            ])
        }
    };
    Program::sequence(sketches.iter().map(one))
}

proptest! {
    #![proptest_config(test_device::seeded(600))]

    /// A lifetime that ended too soon would show as poison or as a wrong value.
    #[test]
    fn nested_control_flow_matches_a_host_interpreter(sketches in sketches()) {
        let mut device = Device::new(2);
        let mut values: Vec<[i32; 2]> = (0..VARIABLES as i32).map(|number| [1000 * number, -1000 * number]).collect();
        let variables: Vec<_> = values.iter().map(|&start| {
            let start = device.input(start);
            let variable = integers(&device.graph, 0, 2, "v");
            device.graph.set_tile_mapping(&variable.index(1).unwrap(), 1).unwrap();
            device.program.push(Program::copy(&start, &variable));
            variable
        }).collect();
        let program = build(&sketches, &mut device, &variables);
        device.program.push(program);
        interpret(&sketches, &mut values);
        prop_assert_eq!(device.run(&[&variables[0], &variables[1]]).outputs, [values[0].into(), values[1].into()]);
    }
}

#[test]
fn a_branch_with_nothing_in_it_still_reads_its_condition() {
    let mut device = Device::new(2);
    let given = device.input([true]);
    let condition = device.graph.add_linear_variable(DType::Bool, &[1], "c").unwrap();
    device.program.push(Program::copy(&given, &condition));
    device.program.push(Program::if_else(&condition, Program::new(), Program::new()));
    assert_eq!(device.eval(&given), [true].into());
}

#[test]
fn a_huge_fill_is_compared_but_not_written_out() {
    use poplar_sim::Data;
    let huge = |value: f32| Data::scalar(value).splat(&[1 << 47]).unwrap();
    assert!(huge(1.0) == huge(1.0) && huge(1.0) != huge(2.0));
    assert!(matches!(huge(1.0).to_vec::<f32>(), Err(poplar_sim::Error::HostMemory(_))));
    let pair = Data::scalar(1).splat(&[2]).unwrap();
    assert!(pair == [1, 1].into() && Data::from([1, 2]) != pair);
}
