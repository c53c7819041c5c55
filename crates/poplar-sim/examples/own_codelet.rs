//! A codelet of one's own: a matrix-vector product, and what it costs on more and more tiles.
#![allow(clippy::print_stdout)]

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use poplar_sim::kit::dot;
use poplar_sim::ndarray::{Array1, Array2};
use poplar_sim::{
    Axis, Block, Codelet, Cost, DType, Engine, Fault, Field, Graph, Part, Program, Result, Target, Vertex,
    VertexSizes, Vertices,
};

const ROWS: usize = 1000;
const COLUMNS: usize = 100;

/// How often the host has called the codelet, to show that it merges vertices.
static CALLS: AtomicUsize = AtomicUsize::new(0);

/// Multiplies some rows of a matrix by a vector.
struct RowsTimesVector;

impl Codelet for RowsTimesVector {
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        vec![
            Field::input("rows", DType::F32),
            Field::input("vector", DType::F32),
            Field::output("out", DType::F32),
        ]
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let rows = vertex.input::<f32>(0)?;
        let vector = vertex.input::<f32>(1)?;
        let out = vertex.output::<f32>(2)?;
        vertex.instructions().vectorize(
            #[inline(always)]
            || {
                for (out, row) in out.iter_mut().zip(rows.chunks(vector.len())) {
                    *out = dot(row, vector);
                }
            },
        );
        CALLS.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    fn estimate(&self, (): (), sizes: &VertexSizes<'_>) -> Cost {
        // The workers share the rows. Each takes one issue slot per two floats, and ten more per row.
        let slots = sizes.elements(1).div_ceil(2) as u64 + 10;
        Cost::cycles(sizes.target().worker_cycles(sizes.elements(2), slots))
            .flops(2 * sizes.elements(0) as u64)
    }
}

fn main() -> Result<()> {
    let matrix_values = Array2::from_shape_fn((ROWS, COLUMNS), |(row, column)| ((row + column) % 7) as f32);
    let vector_values = Array1::from_shape_fn(COLUMNS, |column| column as f32);

    println!("tiles  compute  exchange  sync  total  calls on the host");
    for tiles in [1, 10, 100, 1000] {
        let graph = Graph::new(Target::ipu2())?;
        let matrix = graph.add_constant(matrix_values.view(), "matrix");
        let vector = graph.add_constant(vector_values.view(), "vector");
        let out = graph.add_variable(DType::F32, &[ROWS], "out")?;
        graph.set_tile_mapping(&vector, 0)?;
        graph.create_host_read("out", &out)?;

        for tile in 0..tiles {
            let rows = tile * ROWS / tiles..(tile + 1) * ROWS / tiles;
            graph.set_tile_mapping(&matrix.slice(0, rows.clone())?, tile)?;
            graph.set_tile_mapping(&out.slice(0, rows)?, tile)?;
        }

        // Every vertex asks for the whole vector, so the compiler multicasts it.
        let operands = |block: &[Range<usize>]| {
            let rows = Part::block(&[ROWS, COLUMNS], &[block[0].clone(), 0..COLUMNS]);
            ([rows, Part::range(0..COLUMNS), Part::range(block[0].clone())], ())
        };
        // No row depends on another, so the host may run the vertices of many tiles as one call.
        let axes = [Axis::independent(ROWS, ROWS / tiles)];
        let vertices =
            Vertices::in_blocks(RowsTimesVector, [&matrix, &vector, &out], &axes, Block::number, operands)?;
        let set = graph.add_compute_set("multiply");
        graph.add_vertices(set, vertices)?;

        let mut engine = Engine::new(graph.compile(&[Program::execute(set)])?)?;
        engine.run(0)?;
        assert_eq!(engine.read("out")?, matrix_values.dot(&vector_values).into());
        let calls = CALLS.swap(0, Ordering::Relaxed);
        let cycles = engine.profile().cycles;
        println!(
            "{tiles:>5} {:>8} {:>9} {:>5} {:>6} {calls:>18}",
            cycles.compute, cycles.exchange, cycles.sync, cycles.total
        );
    }
    Ok(())
}
