//! The buffers through which data passes an IPU's I/O tiles.

use std::cell::Cell;

use poplar_sim::{Cx, Data, Graph, Program, Result, Tensor};

/// The share of the I/O tiles' memory that buffers may take. The rest is for their exchange code.
const MEMORY_PROPORTION: f64 = 0.8;

const NAME: &str = "I/O tiles";

/// The other end of a transfer.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Outside {
    Host,
    Remote,
}

pub(crate) struct IoTiles {
    graph: Graph,
    /// The bytes that are left for the host's streams, and those for one transfer with Streaming Memory.
    for_streams: Cell<u64>,
    for_remote: u64,
}

impl IoTiles {
    pub(crate) fn new(graph: Graph, uses_remote: bool) -> Self {
        let all = (MEMORY_PROPORTION * graph.target().tile_bytes as f64 * graph.tiles() as f64) as u64;
        let for_remote = if uses_remote { all - all / 4 } else { 0 };
        Self { graph: graph.scoped(NAME), for_streams: Cell::new(all - for_remote), for_remote }
    }

    /// Adds the `transfer` that fills a tensor, through the I/O tiles if there are any with room for it.
    pub(crate) fn bring_in(
        io: Option<&Self>,
        cx: &mut Cx<'_>,
        from: Outside,
        tensor: &Tensor,
        transfer: impl FnOnce(&Tensor) -> Program,
    ) -> Result<()> {
        let buffer = io.map_or(Ok(None), |io| io.buffer(from, tensor))?;
        cx.push(transfer(buffer.as_ref().unwrap_or(tensor)));
        buffer.inspect(|buffer| cx.scope(NAME).push(Program::copy(buffer, tensor)));
        Ok(())
    }

    /// As [`bring_in`](Self::bring_in), the other way.
    pub(crate) fn send_out(
        io: Option<&Self>,
        cx: &mut Cx<'_>,
        to: Outside,
        tensor: &Tensor,
        transfer: impl FnOnce(&Tensor) -> Program,
    ) -> Result<()> {
        let buffer = io.map_or(Ok(None), |io| io.buffer(to, tensor))?;
        buffer.as_ref().inspect(|buffer| cx.scope(NAME).push(Program::copy(tensor, buffer)));
        cx.push(transfer(buffer.as_ref().unwrap_or(tensor)));
        Ok(())
    }

    fn buffer(&self, outside: Outside, tensor: &Tensor) -> Result<Option<Tensor>> {
        let bytes = (tensor.len() * tensor.dtype().size()) as u64;
        if bytes > if outside == Outside::Host { self.for_streams.get() } else { self.for_remote } {
            return Ok(None);
        }
        // It is stored in the same order as the tensor, so that each compute tile has one message.
        let buffer = self.graph.add_variable_like(tensor, tensor.dtype(), "buffer")?;
        self.graph
            .variables_of(&buffer)?
            .iter()
            .try_for_each(|variable| self.graph.map_tensor_linearly(variable))?;
        if outside == Outside::Host {
            // The host fills or empties it at any time of the run, so it is always live.
            self.graph.set_initial_value(&buffer, Data::zeros(buffer.dtype(), buffer.shape())?)?;
            self.for_streams.set(self.for_streams.get() - bytes);
        }
        Ok(Some(buffer))
    }
}
