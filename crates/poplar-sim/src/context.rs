//! What every operation of an op library is handed.

use std::ops::{Deref, Range};

use crate::{Codelet, Graph, Program, Result, Vertices};

/// A graph, seen through a name scope and a window of tiles, and the program that operations append to.
///
/// It dereferences to its [`Graph`].
#[derive(Debug)]
pub struct Cx<'a> {
    graph: Graph,
    program: &'a mut Program,
}

impl<'a> Cx<'a> {
    /// A context that adds to `graph` and appends to `program`.
    pub fn new(graph: &Graph, program: &'a mut Program) -> Self {
        Self { graph: graph.clone(), program }
    }

    /// The same context within a [name scope](Graph::scoped).
    pub fn scope(&mut self, name: &str) -> Cx<'_> {
        Cx { graph: self.graph.scoped(name), program: self.program }
    }

    /// The same context on a [virtual graph](Graph::virtual_graph).
    pub fn on_tiles(&mut self, tiles: Range<usize>) -> Result<Cx<'_>> {
        Ok(Cx { graph: self.graph.virtual_graph(tiles)?, program: self.program })
    }

    /// Appends `program`. Its steps are profiled under this scope, unless they have one already.
    pub fn push(&mut self, mut program: Program) {
        for (label, _) in &mut program.statements {
            label.get_or_insert_with(|| self.graph.scope().clone());
        }
        self.program.push(program);
    }

    /// Appends a compute set that has just these vertices.
    pub fn execute<C: Codelet>(&mut self, name: &str, vertices: Vertices<C>) -> Result<()> {
        let set = self.graph.add_compute_set(name);
        self.graph.add_vertices(set, vertices)?;
        self.push(Program::execute(set));
        Ok(())
    }
}

impl Deref for Cx<'_> {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}
