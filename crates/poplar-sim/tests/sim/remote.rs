//! Streaming Memory, and the I/O tiles that hide its transfers.

use poplar_sim::ndarray::array;
use poplar_sim::{DType, Data, Engine, EngineOptions, ExecutorKind, Graph, Profile, Program, Target};
use test_device::{Device, error_of};

use crate::codelets::{bump, integers, spin};

#[test]
fn a_buffer_keeps_each_replicas_values_from_run_to_run() {
    for executor in [ExecutorKind::Fast, ExecutorKind::Strict] {
        let graph = Graph::replicated(Target::ipu2().with_ipus(2).with_tiles_per_ipu(2), 2).unwrap();
        let buffer = graph.add_remote_buffer("counts", array![[1, 2], [3, 4]]).unwrap();
        let counts = integers(&graph, 1, 4, "counts");
        let backwards = counts.reverse(0).unwrap();
        let steps = [
            Program::copy_from_remote(buffer, &counts),
            bump(&graph, 0, &counts, 10),
            Program::copy_to_remote(&backwards, buffer),
        ];
        let executable = graph.compile(&[Program::sequence(steps)]).unwrap();
        let mut engine =
            Engine::with_options(executable, EngineOptions::default().executor(executor)).unwrap();
        engine.write_remote(1, "counts", [5, 6, 7, 8]).unwrap();
        (0..3).for_each(|_| engine.run(0).unwrap());
        assert_eq!(engine.read_remote(0, "counts").unwrap(), array![[34, 33], [32, 31]].into());
        assert_eq!(engine.read_remote(1, "counts").unwrap(), array![[38, 37], [36, 35]].into());
        assert_eq!(engine.profile().memory.remote_bytes, 2 * 16);
        assert!(error_of(engine.write_remote(0, "counts", [1])).contains("remote buffer `counts`"));
        assert!(error_of(engine.read_remote(0, "other")).contains("does not exist"));
    }
}

#[test]
fn rows_are_fetched_by_their_indices() {
    let fetch = |table: Data, rows: [i64; 3]| {
        let mut device = Device::new(2);
        let buffer = device.graph.add_remote_buffer("table", table).unwrap();
        let rows = device.input(rows);
        let fetched = integers(&device.graph, 1, 6, "fetched");
        device.program.push(Program::copy_rows_from_remote(buffer, &rows, &fetched));
        device.try_run(&[&fetched]).map(|run| run.outputs[0].to_vec::<i32>().unwrap())
    };
    let table = Data::from(array![[0, 1], [10, 11], [20, 21]]);
    assert_eq!(fetch(table.clone(), [2, -3, 2]).unwrap(), [20, 21, 0, 1, 20, 21]);
    assert_eq!(fetch(Data::scalar(7).splat(&[1 << 30, 2]).unwrap(), [0, 5, -1]).unwrap(), [7; 6]);
    assert_eq!(error_of(fetch(table, [0, 3, 0])), "remote load: tile 0: index 3 is out of range for size 3");
}

#[test]
fn a_large_transfer_takes_as_long_as_on_the_hardware() {
    // 268 MB of keys and values were read in 40,432 us.
    let graph = Graph::new(Target::built_in("bow").unwrap()).unwrap();
    let shape = [2, 16_384, 32, 128];
    let buffer = graph.add_remote_buffer("cache", Data::zeros(DType::F16, &shape).unwrap()).unwrap();
    let cache = graph.add_linear_variable(DType::F16, &shape, "cache").unwrap();
    let profile = graph.compile(&[Program::copy_from_remote(buffer, &cache)]).unwrap().profile().clone();
    assert!((profile.device_seconds / 0.040_432 - 1.0).abs() < 0.03, "{}", profile.device_seconds);
    assert_eq!((profile.cycles.remote, profile.cycles.host), (profile.cycles.total, 0));
    assert_eq!(profile.timeline[0].remote, profile.cycles.total);
}

#[test]
fn what_streaming_memory_cannot_do_is_refused() {
    let c600 = Graph::new(Target::built_in("ipu21").unwrap()).unwrap();
    assert_eq!(error_of(c600.add_remote_buffer("weights", [1])), "target `ipu21`: has no Streaming Memory");

    let mut target = Target::ipu2().with_ipus(2).with_tiles_per_ipu(1);
    target.remote_capacity_bytes = 20;
    let graph = Graph::new(target).unwrap();
    let buffer = graph.add_remote_buffer("first", [1, 2, 3, 4]).unwrap();
    let load =
        |tile, len| graph.compile(&[Program::copy_from_remote(buffer, &integers(&graph, tile, len, "to"))]);
    assert!(error_of(load(0, 3)).contains("moves 4 elements of i32"));
    assert!(error_of(load(1, 4)).contains("belongs to IPU 0"));
    assert!(error_of(graph.add_remote_buffer("first", [1])).contains("exists already"));

    graph.virtual_graph(1..2).unwrap().add_remote_buffer("on the other IPU", [1, 2]).unwrap();
    assert_eq!(load(0, 4).unwrap().profile().memory.remote_bytes, 24);
    graph.add_remote_buffer("too much", [1, 2]).unwrap();
    assert_eq!(error_of(load(0, 4)), "does not fit: an IPU needs 24 B of Streaming Memory but has 20 B");
}

/// A loop in each of two replicas that loads a weight to the last tile, moves it to the first, and computes there.
fn layers(io_tiles: usize, count: u64, compute: u64) -> Profile {
    let target = Target::ipu2().with_ipus(2).with_tiles_per_ipu(2).with_io_tiles(io_tiles);
    let graph = Graph::replicated(target, 2).unwrap();
    let buffer = graph.add_remote_buffer("weight", vec![1; 100]).unwrap();
    let [weight, passing] = [0, 1].map(|tile| integers(&graph, tile, 100, "weight"));
    let layer = [
        Program::copy_from_remote(buffer, &passing),
        Program::copy(&passing, &weight),
        spin(&graph, 0, compute),
    ];
    let executable = graph.compile(&[Program::repeat(count, Program::sequence(layer))]).unwrap();
    let mut engine = Engine::new(executable.clone()).unwrap();
    engine.run(0).unwrap();
    assert!(engine.profile() == *executable.profile());
    engine.profile()
}

#[test]
fn io_tiles_load_the_next_weight_while_the_others_compute() {
    let one = layers(0, 1, 1000).cycles;
    let load = one.remote;
    let moving = one.sync + one.exchange;
    for compute in [1000, 50_000] {
        assert_eq!(layers(0, 100, compute).cycles.total, 100 * (load + moving + compute));
        let hidden = layers(1, 100, compute);
        assert_eq!(hidden.cycles.total, load + 100 * moving + 99 * load.max(compute) + compute);
        assert_eq!(hidden.cycles.remote, if load > compute { 100 * load } else { load });
        let ipu = hidden.ipus[1];
        assert_eq!((ipu.busy, ipu.busy + ipu.waiting), (100 * (moving + compute), hidden.cycles.total));
        let last = hidden.timeline.last().unwrap();
        assert_eq!(last.start + last.cycles(), hidden.cycles.total);
    }
}
