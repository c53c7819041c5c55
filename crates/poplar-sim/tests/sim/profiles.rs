//! A profile's timeline and list of tensors, against figures that are known by construction.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use poplar_sim::{DType, Engine, Error, Event, Graph, Profile, Program, Target};
use test_device::error_of;

use crate::codelets::{add, bump, integers, spin};

fn graph(ipus: usize) -> Graph {
    Graph::new(Target::ipu2().with_ipus(ipus).with_tiles_per_ipu(4)).unwrap()
}

/// Each IPU's events follow each other without gaps, and add up to its cycles of each kind.
#[track_caller]
fn assert_timeline_adds_up(profile: &Profile) {
    for (number, ipu) in profile.ipus.iter().enumerate() {
        let events: Vec<_> = profile.timeline.iter().filter(|event| event.ipu == number).collect();
        let end = events.iter().fold(0, |end, event| {
            assert_eq!(event.start, end);
            end + event.cycles()
        });
        let sum = |part: fn(&Event) -> u64| events.iter().map(|event| part(event)).sum::<u64>();
        assert_eq!(
            [end, sum(|e| e.compute), sum(|e| e.exchange), sum(|e| e.link), sum(|e| e.sync)],
            [ipu.end, ipu.cycles.compute, ipu.cycles.exchange, ipu.cycles.link, ipu.cycles.sync]
        );
        assert_eq!(sum(|e| e.waiting) + profile.cycles.total - end, ipu.cycles.waiting);
        assert_eq!(ipu.cycles.total + ipu.cycles.waiting, profile.cycles.total);
    }
}

/// IPU 0 works for 1000 cycles and IPU 1 for 300, and then 0 sends to 1.
fn handing_over(graph: &Graph, rounds: u64) -> Program {
    let [from, to] = [0, 4].map(|tile| integers(graph, tile, 8, "values"));
    graph.set_initial_value(&from, [0; 8]).unwrap();
    let body = [spin(graph, 0, 1000), spin(graph, 5, 300), Program::copy(&from, &to)];
    Program::repeat(rounds, Program::sequence(body))
}

#[test]
fn the_timeline_shows_who_waits_and_is_the_same_in_a_real_run() {
    let graph = graph(2);
    let executable = graph.compile(&[handing_over(&graph, 3)]).unwrap();
    let profile = executable.profile().clone();
    assert_timeline_adds_up(&profile);
    let waits: Vec<_> =
        profile.timeline.iter().filter(|e| e.waiting > 0).map(|e| (e.ipu, e.waiting)).collect();
    assert_eq!(waits, [(1, 700); 3]);
    assert_eq!(
        profile.steps.iter().map(|step| step.balance).collect::<Vec<_>>(),
        [Some(0.25), Some(0.25), None]
    );
    let mut engine = Engine::new(executable).unwrap();
    engine.run(0).unwrap();
    assert!(engine.profile() == profile);
}

/// Each of four IPUs works for a while, and then hands over to the next.
fn taking_turns(graph: &Graph, cycles: [u64; 4]) -> Program {
    let batons = [0, 4, 8, 12].map(|tile| integers(graph, tile, 1, "baton"));
    graph.set_initial_value(&batons[0], [0]).unwrap();
    let turn =
        |ipu: usize| [spin(graph, 4 * ipu, cycles[ipu]), Program::copy(&batons[ipu], &batons[(ipu + 1) % 4])];
    Program::sequence((0..4).flat_map(turn))
}

#[test]
fn the_total_is_broken_down_along_the_critical_path_however_long_the_loop() {
    for rounds in [1, 3, 1000, 1 << 40] {
        let graph = graph(4);
        let round = taking_turns(&graph, [1000, 2000, 3000, 4000]);
        // It is over before that IPU's turn comes, so it is not on the path.
        let in_the_shadow = spin(&graph, 8, 500);
        let executable =
            graph.compile(&[Program::repeat(rounds, Program::sequence([in_the_shadow, round]))]).unwrap();
        let Profile { cycles, ipus, .. } = executable.profile();
        assert_eq!((cycles.compute, cycles.sync), (10_000 * rounds, 4 * 90 * rounds));
        assert_eq!(cycles.total, cycles.compute + cycles.exchange + cycles.sync + cycles.link);
        assert_eq!(cycles.waiting, ipus.iter().map(|ipu| cycles.total - ipu.busy).sum::<u64>() / 4);
        assert!(
            ipus.iter().all(|ipu| ipu.cycles.sync == 2 * 90 * rounds && ipu.cycles.waiting > 6000 * rounds)
        );
    }
}

#[test]
fn nested_loops_have_the_critical_path_of_a_real_run() {
    let graph = graph(4);
    let inner = Program::repeat(7, taking_turns(&graph, [100, 5000, 100, 100]));
    let body =
        Program::sequence([spin(&graph, 12, 9000), inner, handing_over(&graph, 2), spin(&graph, 8, 4000)]);
    let executable = graph.compile(&[Program::repeat(11, body)]).unwrap();
    assert_timeline_adds_up(executable.profile());
    let mut engine = Engine::new(executable.clone()).unwrap();
    engine.run(0).unwrap();
    assert!(engine.profile() == *executable.profile());
}

#[test]
fn the_timeline_has_cycles_that_depend_on_data() {
    let graph = graph(1);
    let value = integers(&graph, 1, 1, "value");
    graph.set_initial_value(&value, [0]).unwrap();
    let mut engine =
        Engine::new(graph.compile(&[Program::repeat(3, bump(&graph, 1, &value, 100))]).unwrap()).unwrap();
    engine.run(0).unwrap();
    let fixed = 10 + graph.target().launch_cycles;
    assert_eq!(Vec::from_iter(engine.profile().timeline.iter().map(|e| e.compute - fixed)), [100, 200, 300]);
}

#[test]
fn a_long_timeline_is_merged_and_an_endless_one_says_that_it_is_cut_short() {
    let graph = graph(2);
    let executable = graph.compile(&[handing_over(&graph, 100_000), handing_over(&graph, 1 << 40)]).unwrap();
    let long = executable.profile();
    let endless = executable.profile_of(1).unwrap();
    assert_timeline_adds_up(long);
    assert_eq!(long.timeline.iter().map(|event| event.merged).sum::<u64>(), 400_000);
    assert!(long.timeline.len() < 41_000 && long.notes.is_empty());
    assert!(endless.timeline.len() < 41_000 && endless.notes[0].contains("only its beginning"));
}

#[test]
fn tensors_are_listed_with_their_tiles_and_lifetimes() {
    let graph = graph(1);
    let weights = graph.add_variable(DType::I32, &[10], "weights").unwrap();
    let temporary = integers(&graph, 3, 10, "temporary");
    for (tile, range) in [(1, 0..4), (2, 4..8), (3, 8..10)] {
        graph.set_tile_mapping(&weights.slice(0, range).unwrap(), tile).unwrap();
    }
    let result = integers(&graph, 3, 10, "result");
    let steps = [
        spin(&graph, 0, 100),
        add(&graph, 3, &weights, &temporary, 1),
        add(&graph, 3, &temporary, &result, 1),
    ];
    let memory = graph.compile(&[Program::sequence(steps)]).unwrap().profile().memory.clone();
    let listed = memory
        .tensors
        .iter()
        .map(|t| (&*t.name, t.bytes, t.first_tile, &*memory.spreads[t.spread], t.live.as_deref()));
    let whole: &[[u64; 3]] = &[[0, 1, 40]];
    assert_eq!(
        Vec::from_iter(listed),
        [
            ("weights", 40, 1, &[[0, 2, 16], [2, 1, 8]][..], None),
            ("temporary", 40, 3, whole, Some(&[[1, 2]][..])),
            ("result", 40, 3, whole, Some(&[[2, 2]])),
            ("operand buffers of add", 40, 3, whole, Some(&[[1, 1]])),
        ]
    );
    assert_eq!(memory.moments, [Some(0), Some(1), Some(2)]);
}

#[test]
fn a_saved_profile_that_refers_to_nothing_is_refused() {
    let graph = graph(2);
    let profile = graph.compile(&[handing_over(&graph, 1)]).unwrap().profile().clone();
    let damages: [fn(&mut Profile); 7] = [
        |profile| profile.memory.fullest_tile = 8,
        |profile| _ = profile.memory.tiles.pop(),
        |profile| profile.memory.tensors[0].first_tile = usize::MAX,
        |profile| profile.memory.spreads.clear(),
        |profile| profile.memory.moments.clear(),
        |profile| profile.ops.clear(),
        |profile| profile.timeline[0].ipu = 2,
    ];
    assert!(Profile::from_json(&profile.to_json().unwrap()).unwrap() == profile);
    for damage in damages {
        let mut damaged = profile.clone();
        damage(&mut damaged);
        assert!(error_of(Profile::from_json(&damaged.to_json().unwrap())).starts_with("profile: `"));
    }
}

#[test]
fn another_thread_can_stop_a_loop() {
    let graph = graph(2);
    let programs = [handing_over(&graph, 1 << 60), handing_over(&graph, 2)];
    let mut engine = Engine::new(graph.compile(&programs).unwrap()).unwrap();
    let stop = Arc::new(AtomicBool::new(false));
    engine.stop_when(stop.clone());
    let running = std::thread::spawn(move || (engine.run(0), engine));
    stop.store(true, Ordering::Relaxed);
    let (result, mut engine) = running.join().unwrap();
    assert!(matches!(result, Err(Error::Stopped)));
    stop.store(false, Ordering::Relaxed);
    engine.run(1).unwrap();
}
