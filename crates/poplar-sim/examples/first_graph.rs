//! A first graph: variables on tiles, a loop of copies, and streams to and from the host.
#![allow(clippy::print_stdout)]

use poplar_sim::{DType, Engine, Graph, Program, Result, Target, Tensor};

fn main() -> Result<()> {
    let graph = Graph::new(Target::ipu2())?;

    // A ring of four values, one on each of four tiles.
    let ring = graph.add_variable(DType::F32, &[4], "ring")?;
    for tile in 0..4 {
        graph.set_tile_mapping(&ring.index(tile)?, tile)?;
    }
    // A view moves nothing. Copying from it does, and the compiler plans the exchange.
    let turned = Tensor::concat(&[ring.slice(0, 3..4)?, ring.slice(0, 0..3)?], 0)?;

    let input = graph.add_input_stream("start", DType::F32, &[4])?;
    let output = graph.add_output_stream("turns", DType::F32, &[4])?;
    let turn = Program::sequence([Program::copy(&turned, &ring), Program::copy_to_host(&ring, output)]);
    let program = Program::sequence([Program::copy_from_host(input, &ring), Program::repeat(3, turn)]);

    let mut engine = Engine::new(graph.compile(&[program])?)?;
    engine.feed("start", [1.0_f32, 2.0, 3.0, 4.0])?;
    engine.run(0)?;
    for values in engine.drain("turns")? {
        println!("{values}");
    }

    let profile = engine.profile();
    println!("{} bytes exchanged in {} cycles", profile.exchange_bytes, profile.cycles.total);
    println!(
        "the fullest tile needs {} of {} bytes",
        profile.memory.max_tile_bytes, profile.memory.tile_bytes
    );
    Ok(())
}
