//! One compiled program on several replicas.

use poplar_sim::{
    DType, Engine, EngineOptions, Error, ExecutorKind, Graph, Profile, Program, ReplicaGroups, Target, Tensor,
};
use test_device::{Device, error_of};

use crate::codelets::{add, bump, integers, spin};

const TILES: usize = 4;

fn target(ipus: usize) -> Target {
    Target::ipu2().with_ipus(ipus).with_tiles_per_ipu(TILES)
}

/// One integer, which differs from replica to replica.
fn fed(device: &mut Device, tile: usize, values: &[i32]) -> Tensor {
    let tensor = integers(&device.graph, tile, 1, "fed");
    device.feed(&tensor, |replica| [values[replica]].into());
    tensor
}

fn in_each_replica(device: Device, output: &Tensor) -> (Vec<i32>, Profile) {
    let run = device.run(&[output]);
    (run.by_replica.iter().map(|outputs| outputs[0].to_vec::<i32>().unwrap()[0]).collect(), run.profile)
}

#[test]
fn the_graph_is_that_of_one_replica() {
    let device = Device::replicated(target(6), 3);
    let graph = &device.graph;
    assert_eq!((graph.replicas(), graph.target().ipus, graph.tiles()), (3, 2, 2 * TILES));
    let index = graph.virtual_graph(TILES..2 * TILES).unwrap().add_replica_index("index").unwrap();
    assert_eq!(graph.tile_parts(&index).unwrap()[0].0, TILES);
    assert_eq!(graph.constant_values(&index).unwrap(), None);
    assert!(error_of(graph.create_host_write("index", &index)).contains("cannot write"));
    for (replica, outputs) in (0..).zip(device.run(&[&index]).by_replica) {
        assert_eq!(outputs[0].to_vec::<u32>().unwrap(), [replica]);
    }
    for replicas in [0, 4, 7] {
        assert!(error_of(Graph::replicated(target(6), replicas)).contains("cannot be shared evenly"));
    }
}

#[test]
fn the_host_reaches_each_replica() {
    let graph = Graph::replicated(target(3), 3).unwrap();
    let value = integers(&graph, 1, 1, "value");
    graph.set_initial_value(&value, [7]).unwrap();
    graph.create_host_read("value", &value).unwrap();
    graph.create_host_write("value", &value).unwrap();
    let stream = graph.add_input_stream("in", DType::I32, &[1]).unwrap();
    let executable = graph.compile(&[Program::copy_from_host(stream, &value)]).unwrap();
    for executor in [ExecutorKind::Fast, ExecutorKind::Strict] {
        let mut engine =
            Engine::with_options(executable.clone(), EngineOptions::default().executor(executor)).unwrap();
        let values = |engine: &Engine| {
            [0, 1, 2]
                .map(|replica| engine.read_replica(replica, "value").unwrap().to_vec::<i32>().unwrap()[0])
        };
        assert_eq!(values(&engine), [7, 7, 7]);
        engine.write("value", [8]).unwrap();
        engine.write_replica(1, "value", [9]).unwrap();
        assert_eq!(values(&engine), [8, 9, 8]);
        engine.feed("in", [1]).unwrap();
        assert!(error_of(engine.run(0)).contains("no more items for replica 1"));
        assert!(error_of(engine.read_replica(3, "value")).contains("replica 3: does not exist"));
    }
}

#[test]
fn a_copy_goes_round_each_ring() {
    for (size, stride, expected) in [
        (6, 1, [5, 0, 1, 2, 3, 4]),
        (3, 1, [2, 0, 1, 5, 3, 4]),
        (3, 2, [4, 5, 0, 1, 2, 3]),
        (1, 1, [0, 1, 2, 3, 4, 5]),
    ] {
        for is_in_place in [false, true] {
            let mut device = Device::replicated(target(12), 6);
            let from = fed(&mut device, TILES + 1, &[0, 1, 2, 3, 4, 5]);
            let to = if is_in_place { from.clone() } else { integers(&device.graph, 2, 1, "to") };
            device.program.push(Program::copy_to_next_replica(&from, &to, ReplicaGroups::new(size, stride)));
            let (values, profile) = in_each_replica(device, &to);
            assert_eq!(values, expected);
            assert!(size == 1 || profile.link_bytes == 6 * 4);
        }
    }
    for (size, stride) in [(0, 1), (2, 0), (4, 1), (2, 2), (usize::MAX, 2)] {
        let graph = Graph::replicated(target(6), 6).unwrap();
        let value = integers(&graph, 0, 1, "value");
        let copy = Program::copy_to_next_replica(&value, &value, ReplicaGroups::new(size, stride));
        assert!(error_of(graph.compile(&[copy])).contains("cannot form groups"));
    }
}

/// Three IPUs in a replica put the cards' boundaries elsewhere in each.
#[test]
fn replicas_cost_what_they_would_if_each_were_built() {
    const REPLICAS: usize = 4;
    let build = |graphs: &[Graph]| {
        let mut body = Program::new();
        let (mut sent, mut received) = (Vec::new(), Vec::new());
        for graph in graphs {
            let first = integers(graph, 1, 3000, "first");
            graph.set_initial_value(&first, vec![1; 3000]).unwrap();
            sent.push(integers(graph, TILES, 3000, "sent"));
            received.push(integers(graph, TILES, 3000, "received"));
            body.push(spin(graph, 2 * TILES, 500));
            body.push(add(graph, TILES, &first, &sent[sent.len() - 1], 1));
        }
        if let [_] = graphs {
            body.push(Program::copy_to_next_replica(&sent[0], &received[0], ReplicaGroups::new(REPLICAS, 1)));
        } else {
            received.rotate_left(1);
            body.push(Program::copy(
                &Tensor::concat(&sent, 0).unwrap(),
                &Tensor::concat(&received, 0).unwrap(),
            ));
        }
        graphs[0].compile(&[Program::repeat(100, body)]).unwrap()
    };
    let whole = Graph::new(target(3 * REPLICAS)).unwrap();
    let share = |replica: usize| whole.virtual_graph(3 * TILES * replica..3 * TILES * (replica + 1)).unwrap();
    let built = build(&Vec::from_iter((0..REPLICAS).map(share)));
    let replicated = build(&[Graph::replicated(target(3 * REPLICAS), REPLICAS).unwrap()]);

    let (expected, actual) = (built.profile(), replicated.profile());
    let figures = |profile: &Profile| {
        let tensor_bytes: u64 = profile.memory.tensors.iter().map(|tensor| tensor.bytes).sum();
        [profile.exchange_bytes, profile.link_bytes, profile.flops, profile.tiles_used as u64, tensor_bytes]
    };
    assert_eq!(figures(actual), figures(expected));
    assert_eq!(actual.target, expected.target);
    assert_eq!(actual.cycles, expected.cycles);
    assert_eq!(actual.ipus, expected.ipus);
    assert_eq!(actual.memory.tiles, expected.memory.tiles);
    assert_eq!(actual.timeline.len(), expected.timeline.len());
    assert_eq!(Profile::from_json(&actual.to_json().unwrap()).unwrap(), *actual);
    let mut engine = Engine::new(replicated.clone()).unwrap();
    engine.run(0).unwrap();
    assert_eq!(engine.profile(), *actual);
}

#[test]
fn replicas_go_their_own_ways_and_meet_again() {
    let mut device = Device::replicated(target(3), 3);
    let left = fed(&mut device, 0, &[3, 0, 1]);
    let total = fed(&mut device, 1, &[0, 0, 0]);
    let graph = &device.graph;
    let body = Program::sequence([bump(graph, 0, &left, -1), bump(graph, 1, &total, 10)]);
    device.program.push(Program::repeat_while(Program::new(), &left, body));
    device.program.push(Program::switch(
        &total,
        [(10, bump(graph, 1, &total, 1))],
        bump(graph, 1, &total, 2),
    ));
    device.program.push(Program::copy_to_next_replica(&total, &total, ReplicaGroups::new(3, 1)));
    let (values, profile) = in_each_replica(device, &total);
    assert_eq!(values, [11, 32, 2]);
    let busy: Vec<_> = profile.ipus.iter().map(|ipu| ipu.busy).collect();
    assert!(busy[0] == profile.cycles.total && busy[0] > busy[2] && busy[2] > busy[1], "{busy:?}");
    for ipu in 0..3 {
        let events = profile.timeline.iter().filter(|event| event.ipu == ipu);
        assert_eq!(events.map(|event| event.cycles()).sum::<u64>(), profile.cycles.total);
    }
}

#[test]
fn a_ring_needs_all_its_members() {
    let run = |conditions: [i32; 4]| {
        let mut device = Device::replicated(target(4), 4);
        let value = fed(&mut device, 0, &conditions);
        let swap = Program::copy_to_next_replica(&value, &value, ReplicaGroups::new(2, 1));
        device.program.push(Program::if_else(&value, swap, Program::new()));
        device.try_run(&[&value])
    };
    assert_eq!(run([0, 0, 1, 2]).unwrap().by_replica[2], [[2].into()]);
    assert!(
        error_of(run([0, 0, 1, 0])).contains("tile 8: replica 2 sends to replica 3, which a loop or branch")
    );
}

#[test]
fn a_fault_names_the_real_tile() {
    let mut device = Device::replicated(target(6), 3);
    let value = fed(&mut device, 5, &[1, 1, 0]);
    device.program.push(bump(&device.graph, 5, &value, -1));
    assert!(matches!(device.try_run(&[]), Err(Error::Fault { tile: 21, .. })));
}
