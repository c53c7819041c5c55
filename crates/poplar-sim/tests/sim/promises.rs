//! The seven promises of "tile-accurate", in the order of docs/architecture.md.

use poplar_sim::{
    CompileOptions, DType, Data, Engine, EngineOptions, Error, ExecutorKind, Function, Graph, Part, Profile,
    Program, Stage, Target, Tensor, Vertices,
};
use test_device::{Device, error_of};

use crate::codelets::{Add, add, bump, integers, spin};

fn graph(ipus: usize, tiles: usize) -> Graph {
    Graph::new(Target::ipu2().with_ipus(ipus).with_tiles_per_ipu(tiles)).unwrap()
}

fn profile(graph: &Graph, steps: impl IntoIterator<Item = Program>) -> Profile {
    graph.compile(&[Program::sequence(steps)]).unwrap().profile().clone()
}

/// Writes all of `to` from a one-element constant.
fn fill(graph: &Graph, to: &Tensor) -> Program {
    let one = graph.add_constant([1], "one");
    graph.set_tile_mapping(&one, 1).unwrap();
    Program::copy(&one.broadcast_to(to.shape()).unwrap(), to)
}

#[test]
fn p1_an_unmapped_element_is_an_error_that_names_its_variable() {
    let graph = graph(1, 4);
    let x = graph.scoped("layer").add_variable(DType::F32, &[3, 4], "x").unwrap();
    graph.set_tile_mapping(&x.slice(1, 0..3).unwrap(), 2).unwrap();
    assert_eq!(error_of(graph.compile(&[Program::new()])), "element 3 of `layer/x` is not mapped to a tile");
    assert_eq!(
        error_of(graph.tile_parts(&x.index(1).unwrap())),
        "element 7 of `layer/x` is not mapped to a tile"
    );
}

#[test]
fn p2_an_operand_that_is_remote_or_scattered_costs_a_transfer_and_a_buffer() {
    let run = |tile, step| {
        let mut device = Device::new(4);
        let from = device
            .input_on(0, (0..200).collect::<Vec<i32>>())
            .subsample(0, step)
            .unwrap()
            .slice(0, 0..100)
            .unwrap();
        let to = integers(&device.graph, 0, 100, "to");
        device.program.push(add(&device.graph, tile, &from, &to, 1));
        let run = device.run(&[&to]);
        assert_eq!(run.outputs[0], (0..100).map(|index| index * step as i32 + 1).collect::<Vec<_>>().into());
        (run.profile.exchange_bytes, run.profile.memory.tiles[tile].temporaries, run.profile.cycles)
    };
    let (in_place, scattered, remote) = (run(0, 1), run(0, 2), run(3, 1));
    assert_eq!((in_place.0, in_place.1, in_place.2.total), (0, 400, 182));
    assert_eq!((scattered.0, scattered.1, scattered.2.exchange), (0, 800, 0));
    assert!(scattered.2.compute > in_place.2.compute);
    assert_eq!((remote.0, remote.1, remote.2.exchange, remote.2.sync), (800, 800, 2 * (174 + 100), 2 * 90));
}

#[test]
fn p2_a_broadcast_element_reaches_a_tile_once() {
    let mut device = Device::new(2);
    let row = device.input_on(0, [1, 2, 3, 4]);
    let from = row.broadcast(0, 5).unwrap().slice(0, 1..19).unwrap();
    let to = integers(&device.graph, 1, 18, "to");
    device.program.push(add(&device.graph, 1, &from, &to, 0));
    let run = device.run(&[&to]);
    assert_eq!(run.outputs[0], (1..19).map(|index| index % 4 + 1).collect::<Vec<i32>>().into());
    assert_eq!(run.profile.exchange_bytes, 16);
}

#[test]
fn p3_a_step_lasts_as_long_as_its_slowest_tile() {
    let graph = graph(1, 4);
    let set = graph.add_compute_set("uneven");
    let nothing = integers(&graph, 0, 0, "nothing");
    for (tile, cycles) in [(0, 500), (1, 400), (1, 300), (2, 10)] {
        graph.add_vertex(set, tile, Add { cycles }, [&nothing, &nothing], 0).unwrap();
    }
    assert_eq!(profile(&graph, [Program::execute(set)]).cycles.total, 82 + 700);
}

#[test]
fn p3_ipus_overlap_and_meet_only_at_transfers() {
    let graph = graph(3, 2);
    let a = integers(&graph, 0, 1, "a");
    let b = integers(&graph, 2, 1, "b");
    let apart = profile(&graph, [spin(&graph, 0, 5000), spin(&graph, 2, 1000), spin(&graph, 4, 3000)]);
    assert_eq!((apart.cycles.total, apart.cycles.sync), (5000, 0));

    let steps = [
        spin(&graph, 0, 5000),
        spin(&graph, 2, 1000),
        spin(&graph, 4, 3000),
        Program::copy(&a, &b),
        spin(&graph, 2, 700),
    ];
    let met = profile(&graph, steps);
    assert_eq!((met.cycles.compute, met.cycles.sync, met.link_bytes), (5000 + 700, 90, 4));
    assert_eq!((met.ipus[1].cycles.sync, met.ipus[1].cycles.waiting), (90, 4000));
    assert_eq!(met.cycles.total, 5000 + 90 + met.cycles.link + 700);
    assert!(met.cycles.link > 800);
    assert_eq!(met.ipus[2].cycles.total, 3000);
}

#[test]
fn p3_near_tiles_answer_sooner_and_pairs_of_neighbours_take_a_multicast_twice_as_fast() {
    let graph = graph(1, 1472);
    let exchange = |receivers: &[usize], len: usize| {
        let to: Vec<_> = receivers
            .iter()
            .map(|&tile| integers(&graph, tile, len, "to").reshape(&[1, len]).unwrap())
            .collect();
        let to = Tensor::concat(&to, 0).unwrap();
        profile(
            &graph,
            [Program::copy(&integers(&graph, 0, len, "from").broadcast_to(to.shape()).unwrap(), &to)],
        )
        .cycles
        .exchange
    };
    assert_eq!([exchange(&[1], 1), exchange(&[1471], 1)], [62 + 1, 174 + 1]);
    assert_eq!(exchange(&[0, 1, 1470, 1471], 1000), 174 + 500);
    assert_eq!([exchange(&[1469, 1470, 1471], 1000), exchange(&[1470, 1471], 999)], [174 + 1000, 174 + 999]);
}

#[test]
fn p3_a_message_pays_for_each_hop_and_for_its_slowest_link() {
    let graph = graph(8, 64);
    let nanoseconds = |to_ipu: usize, len: usize| {
        let [from, to] = [0, to_ipu].map(|ipu| {
            graph
                .virtual_graph(ipu * 64..(ipu + 1) * 64)
                .unwrap()
                .add_linear_variable(DType::I32, &[len], "data")
                .unwrap()
        });
        profile(&graph, [Program::copy(&from, &to)]).cycles.link as f64 / graph.target().clock_mhz * 1e3
    };
    let target = graph.target();
    assert!((nanoseconds(7, 1) - nanoseconds(1, 1) - 3.0 * target.link_hop_ns).abs() < 2.0);
    for (ipu, rate) in [(1, target.card_gigabytes_per_second), (2, target.link_gigabytes_per_second)] {
        assert!((4e6 / (nanoseconds(ipu, 1_000_000) - target.link_latency_ns) / rate - 1.0).abs() < 0.01);
    }
}

#[test]
fn p3_a_pipeline_fills_flows_and_drains() {
    let mut device = Device::on(Target::ipu2().with_ipus(2).with_tiles_per_ipu(1));
    let a = device.input_on(0, [1]);
    let b = device.input_on(1, [2]);
    let graph = &device.graph;
    let send = Program::copy(&a, &b);
    let stages = [spin(graph, 0, 50_000), spin(graph, 1, 50_000)];
    let transfer = profile(graph, [send.clone()]).cycles.total;
    let [first, second] = stages;
    device.program = Program::pipeline([
        Stage::new(1..11, second).named("second"),
        Stage::new(0..10, first).named("first"),
        Stage::new(0..10, send),
    ]);
    let predicted = profile(graph, [device.program.clone()]);
    assert_eq!(predicted.cycles.total, 11 * 50_000 + 10 * transfer);
    assert_eq!(
        predicted.stages.iter().map(|stage| (&*stage.name, stage.busy)).collect::<Vec<_>>(),
        [("first", 500_000), ("second", 500_000)]
    );
    assert_eq!(device.run(&[]).profile, predicted);
}

#[test]
fn p3_a_predicted_loop_over_ipus_equals_the_one_that_runs() {
    let mut device = Device::on(Target::ipu2().with_ipus(3).with_tiles_per_ipu(1));
    let a = device.input_on(0, [1]);
    let b = device.input_on(1, [2]);
    let c = device.input_on(2, [3]);
    let graph = &device.graph;
    let body = [
        spin(graph, 0, 900),
        Program::copy(&a, &b),
        spin(graph, 2, 5000),
        spin(graph, 0, 7000),
        Program::copy(&b, &c),
    ];
    device.program =
        Program::sequence([spin(graph, 2, 40_000), Program::repeat(13, Program::sequence(body))]);
    let predicted = profile(graph, [device.program.clone()]);
    assert_eq!(device.run(&[]).profile, predicted);
}

#[test]
fn p4_variables_share_memory_when_their_lifetimes_do_not_meet() {
    let graph = graph(1, 2);
    let chain: Vec<_> = (0..6).map(|_| integers(&graph, 0, 999, "link")).collect();
    let steps = chain.windows(2).map(|pair| add(&graph, 0, &pair[0], &pair[1], 1));
    let tile = profile(&graph, [fill(&graph, &chain[0])].into_iter().chain(steps)).memory.tiles[0];
    assert_eq!((tile.always_live, tile.temporaries), (0, 2 * 4000));
    assert!(tile.code > 700 && tile.vertex_state > 0 && tile.exchange_code > 0 && tile.stack == 3168);
    assert_eq!(
        tile.total,
        tile.temporaries + tile.code + tile.vertex_state + tile.exchange_code + tile.stack
    );
}

#[test]
fn p4_only_a_complete_write_or_write_undef_starts_a_lifetime() {
    let always_live = |undefine: bool, readable: bool| {
        let graph = graph(1, 2);
        let x = integers(&graph, 0, 100, "x");
        let halves = [0..50, 50..100].map(|range| fill(&graph, &x.slice(0, range).unwrap()));
        if readable {
            graph.create_host_read("x", &x).unwrap();
        }
        profile(&graph, undefine.then(|| Program::write_undef(&x)).into_iter().chain(halves)).memory.tiles[0]
            .always_live
    };
    assert_eq!([always_live(false, false), always_live(true, false), always_live(true, true)], [400, 0, 400]);
}

#[test]
fn p4_liveness_is_per_tile_and_per_call_site() {
    let graph = graph(1, 3);
    let x = integers(&graph, 0, 200, "x");
    let on_0 = x.slice(0, 0..100).unwrap();
    let on_2 = x.slice(0, 100..200).unwrap();
    graph.set_tile_mapping(&on_2, 2).unwrap();
    let function = Function::new(Program::sequence([fill(&graph, &on_0), bump(&graph, 0, &on_0, 1)]));
    let between = fill(&graph, &integers(&graph, 0, 100, "between"));
    let steps = [Program::call(&function), between, Program::call(&function), bump(&graph, 2, &on_2, 1)];
    let tiles = profile(&graph, steps).memory.tiles;
    assert_eq!([tiles[0].always_live, tiles[0].temporaries, tiles[2].always_live], [0, 400, 400]);
}

#[test]
fn p4_a_program_that_does_not_fit_is_refused_unless_allowed_and_profiled_either_way() {
    let graph = graph(1, 4);
    let big = integers(&graph, 3, 160_000, "big");
    graph.create_host_read("big", &big).unwrap();
    let programs = [fill(&graph, &big)];
    let error = graph.compile(&programs).unwrap_err();
    let message = error.to_string();
    let Error::OutOfMemory(refused) = error else { panic!("{message}") };
    let over = refused.memory.max_tile_bytes - 638_976;
    assert!(message.contains("tile 3 needs") && message.contains(&format!("{over} B over")), "{message}");
    assert!(message.contains("640000 B  big (always live)"), "{message}");

    let executable =
        graph.compile_with(&programs, CompileOptions::default().allow_out_of_memory(true)).unwrap();
    assert!(!refused.fits && *executable.profile() == *refused);
    let mut engine =
        Engine::with_options(executable, EngineOptions::default().executor(ExecutorKind::Strict)).unwrap();
    engine.run(0).unwrap();
    assert_eq!(engine.read("big").unwrap(), vec![1; 160_000].into());
}

#[test]
fn p5_a_written_operand_overlaps_no_other() {
    let compile = |pairs: &[(std::ops::Range<usize>, std::ops::Range<usize>)]| {
        let graph = graph(1, 4);
        let x = integers(&graph, 0, 12, "x");
        let set = graph.add_compute_set("set");
        let mut vertices = Vertices::new(Add { cycles: 1 }, [&x, &x]);
        for (tile, (from, to)) in pairs.iter().cloned().enumerate() {
            vertices.add(tile, [&Part::range(from), &Part::range(to)], 0);
        }
        graph.add_vertices(set, vertices).unwrap();
        graph.compile(&[Program::execute(set)])
    };
    assert!(compile(&[(0..4, 4..8), (0..4, 8..12)]).is_ok());
    assert_eq!(
        error_of(compile(&[(0..4, 4..8), (7..9, 10..12)])),
        "set: field `to` of vertex 0 (Add on tile 0) overlaps field `from` of vertex 1 (Add on tile 1) in `x`"
    );
    assert!(error_of(compile(&[(0..4, 4..8), (0..4, 4..8)])).contains("overlaps field `to` of vertex"));
    assert!(error_of(compile(&[(0..4, 0..4)])).contains("vertex 0 (Add on tile 0) in `x`"));
}

#[test]
fn p5_constants_and_aliased_views_cannot_be_written() {
    let graph = graph(1, 2);
    let x = integers(&graph, 0, 2, "x");
    let constant = graph.add_constant([1, 2], "c");
    graph.set_tile_mapping(&constant, 0).unwrap();
    let twice = integers(&graph, 0, 1, "y").broadcast(0, 2).unwrap();
    let error = |program| error_of(graph.compile(&[program]));
    assert!(error(add(&graph, 0, &x, &constant, 0)).contains("writes to the constant `c`"));
    assert!(error(add(&graph, 0, &x, &twice, 0)).contains("overlaps itself in `y`"));
    assert!(error(Program::copy(&x, &constant)).contains("the constant `c`"));
    assert!(error(Program::copy(&x, &twice)).contains("some element twice"));
}

#[test]
fn p5_a_copy_reads_everything_before_it_writes() {
    let mut device = Device::new(3);
    let x = device.scattered_input((0..40).collect::<Vec<i32>>());
    device.program.push(Program::copy(&x.slice(0, 0..39).unwrap(), &x.slice(0, 1..40).unwrap()));
    device.program.push(Program::copy(&x.reverse(0).unwrap(), &x));
    assert_eq!(device.eval(&x), (0..39).rev().chain([0]).collect::<Vec<i32>>().into());
}

#[test]
fn p6_a_profile_is_the_sum_of_its_vertices_and_transfers() {
    let mut device = Device::new(9);
    let from = device.input_on(0, vec![5; 1000]);
    let to = device.graph.add_variable(DType::I32, &[8, 1000], "to").unwrap();
    let mut vertices = Vertices::new(Add { cycles: 321 }, [&from, &to]);
    for row in 0..8 {
        device.graph.set_tile_mapping(&to.index(row).unwrap(), row + 1).unwrap();
        vertices.add(row + 1, [&Part::range(0..1000), &Part::range(0..1000).shifted(row * 1000)], row as i32);
    }
    device.cx().scope("layer").execute("multicast", vertices).unwrap();
    // The test device has checked that the strict executor moved exactly the profile's bytes.
    let profile = device.run(&[&to]).profile;
    assert_eq!(
        (profile.exchange_bytes, profile.flops, profile.host_bytes, profile.tiles_used),
        (32_000, 8000, 32_000, 9)
    );
    let cycles = profile.cycles;
    assert_eq!(
        (cycles.sync, cycles.exchange, cycles.compute),
        (90, 174 + 1000, 82 + 321),
        "one send serves all eight"
    );
    assert_eq!(cycles.total, profile.target.step_cycles(4000, 321));
    assert_eq!(profile.steps.iter().map(|step| step.cycles.total).sum::<u64>(), cycles.total);
    assert_eq!(
        (&*profile.ops[0].name, &*profile.steps[0].name, profile.ops[0].cycles.total),
        ("layer", "layer/multicast", cycles.total)
    );
}

#[test]
fn p7_threads_change_neither_bits_nor_profiles_nor_which_fault_is_reported() {
    let run = |threads, seed, start: i32| {
        let mut device = Device::new(300);
        device.options =
            EngineOptions::default().threads(threads).seed(seed).rounding(poplar_sim::Rounding::Stochastic);
        let values = device.input(test_device::random(0, &[30_000]) / 3.0);
        let rounded = crate::half::narrow(&mut device, &values);
        let counters = device.input(vec![start; 30_000]);
        let mut vertices = Vertices::new(crate::codelets::Bump, [&counters]);
        device
            .graph
            .tile_parts(&counters)
            .unwrap()
            .iter()
            .for_each(|(tile, part)| vertices.add(*tile, [part], -(*tile as i32)));
        device.cx().execute("bump", vertices).unwrap();
        device.try_run(&[&rounded]).map(|run| (run.outputs, run.profile)).map_err(|error| error.to_string())
    };
    let bits = |result: Result<(Vec<Data>, Profile), String>| result.unwrap().0;
    assert!(run(1, 7, 1000).unwrap() == run(3, 7, 1000).unwrap());
    assert_ne!(bits(run(1, 7, 1000)), bits(run(1, 8, 1000)));
    assert_eq!(run(3, 7, 100).unwrap_err(), "bump: tile 101: went below zero");
}
