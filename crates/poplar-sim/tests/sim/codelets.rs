//! Small codelets for the other tests.

use poplar_sim::{Codelet, Cost, DType, Fault, Field, Graph, Program, Tensor, Vertex, VertexSizes};

/// `to = from + amount`, in a given number of cycles.
pub(crate) struct Add {
    pub cycles: u64,
}

impl Codelet for Add {
    type Params = i32;

    fn fields(&self) -> Vec<Field> {
        vec![Field::input("from", DType::I32), Field::output("to", DType::I32)]
    }

    fn compute(&self, amount: i32, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let from = vertex.input::<i32>(0)?;
        vertex.output::<i32>(1)?.iter_mut().zip(from).for_each(|(to, from)| *to = from + amount);
        Ok(())
    }

    fn estimate(&self, _: i32, sizes: &VertexSizes<'_>) -> Cost {
        Cost::cycles(self.cycles).flops(sizes.elements(0) as u64)
    }
}

/// `value += amount`. It faults below zero, and takes as many more cycles as the first value that it leaves.
pub(crate) struct Bump;

impl Codelet for Bump {
    type Params = i32;

    fn fields(&self) -> Vec<Field> {
        vec![Field::in_out("value", DType::I32)]
    }

    fn compute(&self, amount: i32, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let values = vertex.output::<i32>(0)?;
        values.iter_mut().for_each(|value| *value += amount);
        vertex.add_cycles(values[0].try_into().map_err(|_| Fault::new("went below zero"))?);
        Ok(())
    }

    fn estimate(&self, _: i32, _: &VertexSizes<'_>) -> Cost {
        Cost::cycles(10)
    }
}

pub(crate) fn add(graph: &Graph, tile: usize, from: &Tensor, to: &Tensor, amount: i32) -> Program {
    let set = graph.add_compute_set("add");
    graph.add_vertex(set, tile, Add { cycles: 100 }, [from, to], amount).unwrap();
    Program::execute(set)
}

pub(crate) fn bump(graph: &Graph, tile: usize, value: &Tensor, amount: i32) -> Program {
    let set = graph.add_compute_set("bump");
    graph.add_vertex(set, tile, Bump, [value], amount).unwrap();
    Program::execute(set)
}

/// Keeps a tile busy for `cycles`, launch included, without touching any data.
pub(crate) fn spin(graph: &Graph, tile: usize, cycles: u64) -> Program {
    let set = graph.add_compute_set("spin");
    let nothing = integers(graph, tile, 0, "nothing");
    let codelet = Add { cycles: cycles - graph.target().launch_cycles };
    graph.add_vertex(set, tile, codelet, [&nothing, &nothing], 0).unwrap();
    Program::execute(set)
}

pub(crate) fn integers(graph: &Graph, tile: usize, len: usize, name: &str) -> Tensor {
    let tensor = graph.add_variable(DType::I32, &[len], name).unwrap();
    graph.set_tile_mapping(&tensor, tile).unwrap();
    tensor
}
