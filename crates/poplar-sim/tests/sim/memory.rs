//! A tile's regions and elements, the code that steps share, and the verdict.

use poplar_sim::{
    Codelet, CompileOptions, Cost, DType, Fault, Field, Graph, Profile, Program, Target, Tensor, Vertex,
    VertexSizes,
};
use test_device::{Device, error_of};

use crate::codelets::{add, integers};

const KIB: u64 = 1024;

fn graph(tiles: usize) -> Graph {
    Graph::new(Target::ipu2().with_tiles_per_ipu(tiles)).unwrap()
}

fn profile(graph: &Graph, program: Program) -> Profile {
    graph
        .compile_with(&[program], CompileOptions::default().allow_out_of_memory(true))
        .unwrap()
        .profile()
        .clone()
}

/// Fills its result with the sum of its input, under the rules of the AMP unit, and with so much scratch memory.
struct Amp(u64);

impl Codelet for Amp {
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        vec![Field::input("input", DType::I32).apart(), Field::output("partials", DType::I32).interleaved()]
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        vertex.output::<i32>(1)?.fill(vertex.input::<i32>(0)?.iter().sum());
        Ok(())
    }

    fn estimate(&self, (): (), _: &VertexSizes<'_>) -> Cost {
        Cost::cycles(1).scratch_bytes(self.0)
    }
}

/// The total, used bytes and span of a tile that also keeps `weights`, each less its code. All sizes are in KiB.
fn amp_tile([weights, input, partials, scratch]: [u64; 4]) -> ([u64; 3], bool) {
    let ones = |kib: u64| vec![1_i32; (kib * KIB / 4) as usize];
    let mut device = Device::new(2);
    device.input_on(1, ones(weights));
    let from = device.input_on(0, ones(input));
    let to = integers(&device.graph, 1, ones(partials).len(), "partials");
    let set = device.graph.add_compute_set("amp");
    device.graph.add_vertex(set, 1, Amp(scratch * KIB), [&from, &to], ()).unwrap();
    device.program.push(Program::execute(set));
    let run = device.run(&[&to]);
    assert_eq!(run.outputs[0], vec![from.len() as i32; to.len()].into());

    let memory = &run.profile.memory;
    let tile = memory.tiles[1];
    let code = tile.total - tile.always_live - tile.temporaries;
    let span = memory.tile_spans[1];
    // A span that ends in the interleaved region's first operand does not depend on the code.
    let span = if span.is_multiple_of(KIB) { span } else { span - code };
    let total = if tile.total.is_multiple_of(KIB) { tile.total } else { tile.total - code };
    ([total, memory.tile_used[1] - code, span].map(|bytes| bytes / KIB), run.profile.fits)
}

#[test]
fn interleaved_operands_set_the_span_of_a_tile_that_has_room_and_leave_gaps_in_one_that_is_full() {
    assert_eq!(amp_tile([1, 2, 5, 0]), ([8, 8, 208 + 5], true));
    // The input begins at the next pair of elements.
    assert_eq!(amp_tile([300, 2, 33, 0]), ([300 + 64 + 2, 335, 366], true));
    // Scratch memory may share a pair with the partials.
    assert_eq!(amp_tile([300, 2, 33, 40]), ([375, 375, 375], true));
    assert_eq!(amp_tile([560, 2, 33, 0]), ([626, 595, 626], false));
    // There is room on the tile, but not in its interleaved region.
    assert_eq!(amp_tile([1, 2, 420, 0]), ([628, 423, 628], false));
}

#[test]
fn code_must_fit_the_plain_region() {
    let mut target = Target::ipu2().with_tiles_per_ipu(1);
    target.control_code_bytes = 209 * KIB;
    let error = error_of(Graph::new(target).unwrap().compile(&[Program::new()]));
    assert_eq!(
        error,
        "does not fit: tile 0 has 214016 B of code, but code can run only from its first 212992 B"
    );
}

#[test]
fn a_fit_is_close_on_both_sides_of_the_limit() {
    let verdicts = [0.5, 0.9, 1.1, 1.5].map(|share| {
        let graph = graph(1);
        let variable = integers(&graph, 0, (share * 638_976.0 / 4.0) as usize, "variable");
        graph.create_host_read("variable", &variable).unwrap();
        let profile = profile(&graph, Program::new());
        (profile.fits, profile.fit_is_close)
    });
    assert_eq!(verdicts, [(true, false), (true, true), (false, true), (false, false)]);
}

/// So many layers, each of which gathers `len` integers from each of 100 tiles.
fn layers(count: usize, len: usize, are_live_together: bool) -> Profile {
    let graph = graph(101);
    let layer = |_| {
        let parts: Vec<_> = (0..100).map(|tile| integers(&graph, tile, len, "input")).collect();
        let input = Tensor::concat(&parts, 0).unwrap();
        let whole = graph.add_variable_like(&input, DType::I32, "whole").unwrap();
        let begin = if are_live_together { Program::new() } else { Program::write_undef(&whole) };
        Program::sequence([begin, add(&graph, 100, &whole, &integers(&graph, 100, 100 * len, "sum"), 1)])
    };
    profile(&graph, Program::sequence((0..count).map(layer)))
}

#[test]
fn steps_share_their_code_freely_only_if_their_variables_can_share_addresses() {
    let code = |profile: &Profile| profile.memory.tiles[100].exchange_code;
    let one = layers(1, 64, false);
    assert!(code(&one) >= 100 * 4);

    let temporaries = layers(10, 64, false);
    assert_eq!((code(&temporaries), temporaries.cycles.total), (code(&one), 10 * one.cycles.total));

    // Small weights are copied to one place for each call, at 8 bytes a cycle.
    let small = layers(10, 64, true);
    assert_eq!((code(&small), small.cycles.total), (code(&one), 10 * (one.cycles.total + 64 * 4 / 8)));
    assert_eq!(small.memory.tiles[0].temporaries, 64 * 4);

    // For large ones, code of their own takes less room.
    let (large, one) = (layers(10, 1200, true), layers(1, 1200, true));
    assert_eq!((code(&large), large.cycles.total), (10 * code(&one), 10 * one.cycles.total));
}
