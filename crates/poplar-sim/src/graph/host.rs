//! The ways in which data moves between the host and a graph.

use indexmap::IndexMap;

use super::Graph;
use super::remote::RemoteInfo;
use crate::view::element_count;
use crate::{DType, Data, Result, Tensor, ensure};

/// A queue of arrays between the host and the device, which programs copy from or to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "DataStream")]
pub struct Stream {
    pub(crate) graph: u32,
    pub(crate) index: usize,
}

#[derive(Clone)]
pub(crate) struct StreamInfo {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub is_input: bool,
}

#[derive(Clone, Default)]
pub(crate) struct Host {
    pub streams: IndexMap<String, StreamInfo>,
    pub remote: IndexMap<String, RemoteInfo>,
    pub reads: IndexMap<String, Tensor>,
    pub writes: IndexMap<String, Tensor>,
    pub initial_values: Vec<(Tensor, Data)>,
    pub replica_indices: Vec<Tensor>,
}

impl Host {
    /// Every tensor that the host may touch between programs.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.reads
            .values()
            .chain(self.writes.values())
            .chain(self.initial_values.iter().map(|(tensor, _)| tensor))
            .chain(&self.replica_indices)
    }
}

impl Graph {
    /// A stream that [`Engine::feed`](crate::Engine::feed) fills with items of this type and shape.
    #[doc(alias = "addHostToDeviceFIFO")]
    pub fn add_input_stream(&self, name: &str, dtype: DType, shape: &[usize]) -> Result<Stream> {
        self.add_stream(name, StreamInfo { dtype, shape: shape.to_vec(), is_input: true })
    }

    /// A stream whose items [`Engine::drain`](crate::Engine::drain) collects.
    #[doc(alias = "addDeviceToHostFIFO")]
    pub fn add_output_stream(&self, name: &str, dtype: DType, shape: &[usize]) -> Result<Stream> {
        self.add_stream(name, StreamInfo { dtype, shape: shape.to_vec(), is_input: false })
    }

    fn add_stream(&self, name: &str, info: StreamInfo) -> Result<Stream> {
        element_count(&info.shape)?;
        let mut state = self.state();
        ensure!(!state.host.streams.contains_key(name), format!("stream `{name}`"), "exists already");
        Ok(Stream {
            graph: state.variables.graph(),
            index: state.host.streams.insert_full(name.into(), info).0,
        })
    }

    /// Lets [`Engine::read`](crate::Engine::read) read `tensor` by name. Its variables become always live.
    #[doc(alias = "createHostRead")]
    pub fn create_host_read(&self, name: &str, tensor: &Tensor) -> Result<()> {
        let mut state = self.state();
        state.variables.check(tensor)?;
        ensure!(!state.host.reads.contains_key(name), format!("host read `{name}`"), "exists already");
        state.host.reads.insert(name.into(), tensor.clone());
        Ok(())
    }

    /// Lets [`Engine::write`](crate::Engine::write) write `tensor` by name. Its variables become always live.
    #[doc(alias = "createHostWrite")]
    pub fn create_host_write(&self, name: &str, tensor: &Tensor) -> Result<()> {
        let mut state = self.state();
        let place = format!("host write `{name}`");
        state.variables.check_writable(tensor, &place)?;
        ensure!(!state.host.writes.contains_key(name), place, "exists already");
        state.host.writes.insert(name.into(), tensor.clone());
        Ok(())
    }

    /// Gives `tensor` values when an engine loads, in its shape or as a flat list. Its variables become always live, and
    /// can still be written.
    #[doc(alias = "setInitialValue")]
    pub fn set_initial_value(&self, tensor: &Tensor, values: impl Into<Data>) -> Result<()> {
        let (mut state, values) = (self.state(), values.into());
        state.variables.check_writable(tensor, "set_initial_value")?;
        values.check_fills(tensor.dtype(), tensor.shape(), "set_initial_value")?;
        state.host.initial_values.push((tensor.clone(), values));
        Ok(())
    }
}
