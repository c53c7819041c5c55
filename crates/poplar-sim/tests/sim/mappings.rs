//! The helpers that choose and describe mappings.

use poplar_sim::{DType, Graph, Grid, LinearMapping, Target};
use test_device::{Device, error_of};

use crate::codelets::add;

fn graph(tiles: usize) -> Graph {
    Graph::new(Target::ipu2().with_tiles_per_ipu(tiles)).unwrap()
}

#[test]
fn linear_shares_are_even_and_respect_the_minimum() {
    let shares = |len, options| graph(1472).linear_shares(DType::F32, len, options).unwrap();
    let default = LinearMapping::default();
    assert_eq!(shares(0, default), []);
    assert_eq!(shares(40, default), [(0, 0..40)]);
    assert_eq!(shares(63, default), [(0, 0..32), (1, 32..63)]);
    assert_eq!(shares(1000, default).len(), 30);
    assert_eq!(shares(3, default.min_per_tile(0).grain(1)), [(0, 0..1), (1, 1..2), (2, 2..3)]);
    assert_eq!(shares(63, default.offset(1471)), [(1471, 0..32), (0, 32..63)]);
    assert_eq!(shares(63, default.offset(1471).descending(true)), [(0, 0..32), (1471, 32..63)]);
    assert!(error_of(graph(1).linear_shares(DType::F32, 1, default.grain(0))).contains("grain"));
}

#[test]
fn groupings_follow_memory_and_tiles() {
    let graph = graph(4);
    let plain = graph.add_variable(DType::F32, &[4, 8], "plain").unwrap();
    graph.set_tile_mapping(&plain, 0).unwrap();
    assert_eq!(graph.detect_dim_groupings(&plain).unwrap(), [(1, 8), (0, 4)]);
    assert_eq!(graph.detect_dim_groupings(&plain.dim_shuffle(&[1, 0]).unwrap()).unwrap(), [(0, 8), (1, 4)]);
    assert_eq!(graph.detect_dim_groupings(&plain.subsample(1, 2).unwrap()).unwrap(), []);
    assert!(
        error_of(graph.detect_dim_groupings(&plain.index(0).unwrap().index(0).unwrap())).contains("scalar")
    );

    let spread = graph.add_variable(DType::F32, &[32, 16], "spread").unwrap();
    graph.map_tensor_linearly_with(&spread, LinearMapping::default().min_per_tile(8).grain(8)).unwrap();
    assert_eq!(graph.detect_dim_groupings(&spread).unwrap(), [(1, 16), (0, 8)]);
}

#[test]
fn each_block_of_a_blocked_variable_is_one_run_on_its_tiles() {
    let graph = graph(64);
    let grid = Grid::new(&[5, 7, 11], &[2, 7, 4]).unwrap();
    let tensor = graph
        .add_blocked_variable(DType::F32, &grid, "b", |block| [2 * block.number(), 2 * block.number() + 1])
        .unwrap();
    assert_eq!((grid.counts(), tensor.contains_aliases()), (&[3, 1, 3][..], false));
    for block in grid.blocks() {
        let view =
            (0..3).fold(tensor.clone(), |view, axis| view.slice(axis, block.ranges()[axis].clone()).unwrap());
        assert!(view.is_contiguous());
        let tiles: Vec<_> = graph.tile_parts(&view).unwrap().into_iter().map(|(tile, _)| tile).collect();
        assert_eq!(tiles, [2 * block.number(), 2 * block.number() + 1]);
    }
}

#[test]
fn a_virtual_graph_numbers_tiles_from_its_own_start() {
    let mut device = Device::new(8);
    let outside = device.input_on(0, [1, 2]);
    let window = device.graph.virtual_graph(2..8).unwrap().virtual_graph(3..5).unwrap();
    let inside = window.add_linear_variable(DType::I32, &[2], "inside").unwrap();
    assert_eq!((window.tiles(), window.tile_parts(&inside).unwrap()[0].0), (2, 0));
    assert_eq!(device.graph.tile_parts(&inside).unwrap()[0].0, 5);
    assert!(error_of(window.tile_parts(&outside)).contains("outside the virtual graph"));
    assert_eq!(
        error_of(window.set_tile_mapping(&inside, 2)),
        "tile 2: does not exist: the graph has 2 tiles"
    );

    device.program.push(add(&window, 0, &outside, &inside, 1));
    let run = device.run(&[&inside]);
    assert_eq!((&run.outputs[0], run.profile.exchange_bytes), (&[2, 3].into(), 8));
    assert!(run.profile.memory.tiles[5].vertex_state > 0);
}
