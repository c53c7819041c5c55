//! Arrays in Streaming Memory.

use super::Graph;
use crate::{Data, Result, ensure};

/// An array in one IPU's Streaming Memory, which programs copy from and to. Each replica has its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteBuffer {
    pub(crate) graph: u32,
    pub(crate) index: usize,
}

#[derive(Clone)]
pub(crate) struct RemoteInfo {
    pub first_values: Data,
    pub ipu: usize,
}

impl RemoteInfo {
    pub(crate) fn bytes(&self) -> u64 {
        self.first_values.len() as u64 * self.first_values.dtype().size() as u64
    }
}

impl Graph {
    /// A remote buffer that begins with these `values`, and belongs to the IPU of this handle's first tile.
    /// [`Engine::read_remote`](crate::Engine::read_remote) and [`write_remote`](crate::Engine::write_remote) reach it by name.
    #[doc(alias = "addRemoteBuffer")]
    pub fn add_remote_buffer(&self, name: &str, values: impl Into<Data>) -> Result<RemoteBuffer> {
        let target = self.target();
        ensure!(
            target.remote_capacity_bytes > 0,
            format!("target `{}`", target.name),
            "has no Streaming Memory"
        );
        let info = RemoteInfo { first_values: values.into(), ipu: self.ipu_of(0)? };
        let mut state = self.state();
        ensure!(!state.host.remote.contains_key(name), format!("remote buffer `{name}`"), "exists already");
        let index = state.host.remote.insert_full(name.into(), info).0;
        Ok(RemoteBuffer { graph: state.variables.graph(), index })
    }
}
