//! Causal attention in which each block of tokens sees only itself, the block before it and the first block.
#![allow(clippy::print_stdout)]

use popsparse::poplar_sim::ndarray::{Array2, Axis};
use popsparse::poplar_sim::{Cx, Engine, Graph, Program, Result, Target};
use popsparse::{Pattern, Product, SoftmaxOptions, SubBlockMask};

const TOKENS: usize = 512;
const WIDTH: usize = 64;
const BLOCK: usize = 16;

fn sees([query, key]: [usize; 2]) -> bool {
    key == 0 || (key <= query && query - key <= 1)
}

fn main() -> Result<()> {
    let blocks = TOKENS / BLOCK;
    let positions =
        (0..blocks * blocks).map(|block| [block / blocks, block % blocks]).filter(|&position| sees(position));
    let pattern = Pattern::new([TOKENS; 2], [BLOCK; 2], positions)?;
    let [q, k, v] = [3, 5, 7].map(|seed| {
        Array2::from_shape_fn((TOKENS, WIDTH), |(token, at)| ((token * seed + at * at) as f32).sin() / 3.0)
    });

    let graph = Graph::new(Target::ipu2())?;
    let mut program = Program::new();
    let [queries, keys, values] = [(&q, "queries"), (&k, "keys"), (&v, "values")]
        .map(|(array, name)| graph.add_constant(array.view(), name));
    [&queries, &keys, &values].into_iter().try_for_each(|tensor| graph.map_tensor_linearly(tensor))?;
    let cx = &mut Cx::new(&graph, &mut program);
    let scores = popsparse::sampled_matmul(&mut cx.scope("scores"), &pattern, &queries, &keys, true)?;
    let causal = SoftmaxOptions::default().mask(SubBlockMask::ZeroUpperTriangle);
    popsparse::softmax_in_place(&mut cx.scope("softmax"), &pattern, &scores, causal)?;
    graph.create_host_read(
        "out",
        &popsparse::matmul(&mut cx.scope("mix"), &pattern, Product::SparseDense, &scores, &values)?,
    )?;
    let mut engine = Engine::new(graph.compile(&[program])?)?;
    engine.run(0)?;

    // The same on the host, with dense matrices.
    let mut weights = q.dot(&k.t());
    for ((query, key), weight) in weights.indexed_iter_mut() {
        *weight = if key <= query && sees([query / BLOCK, key / BLOCK]) { weight.exp() } else { 0.0 };
    }
    let expected = (&weights / &weights.sum_axis(Axis(1)).insert_axis(Axis(1))).dot(&v);
    let error = (engine.read("out")?.to_array::<f32>()? - expected)
        .fold(0.0_f32, |most, error| most.max(error.abs()));
    assert!(error < 1e-5);

    println!(
        "{} of {} blocks are stored, and the largest error is {error:.1e}",
        pattern.positions().len(),
        blocks * blocks
    );
    engine
        .profile()
        .ops
        .iter()
        .for_each(|op| println!("{:>8}: {} cycles on {} tiles", op.name, op.cycles.total, op.tiles));
    Ok(())
}
