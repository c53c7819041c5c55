//! The graph: variables, their mappings, compute sets, and the ways in and out for the host.

mod blocked;
mod descriptions;
mod grouping;
mod host;
mod label;
mod linear;
mod mapping;
mod remote;
mod variables;
mod vertices;
mod writes;

use std::any::{Any, TypeId, type_name};
use std::hash::Hash;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub(crate) use descriptions::{Description, Descriptions};
pub use grouping::Grouping;
pub use host::Stream;
pub(crate) use host::{Host, StreamInfo};
pub(crate) use label::Label;
pub use linear::LinearMapping;
pub use mapping::TileMapping;
pub use remote::RemoteBuffer;
use rustc_hash::FxHashMap;
pub(crate) use variables::{Mapping, Variable, Variables};

use crate::fingerprint::{Fingerprint, TileSpan, fingerprint};
use crate::vertices::{Group, Table};
use crate::{Codelet, Part, Result, Target, Tensor, Vertices, ensure};

/// Variables and vertices, placed on the tiles of a [`Target`].
///
/// A `Graph` is a handle: its clones, [scopes](Self::scoped) and [virtual graphs](Self::virtual_graph) all add
/// to the same graph. Tiles are numbered from the start of the handle's window.
#[derive(Clone)]
pub struct Graph {
    state: Arc<Mutex<State>>,
    target: Arc<Target>,
    replicas: usize,
    window: Range<u32>,
    scope: Label,
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Graph")
            .field("target", &self.target.name)
            .field("tiles", &self.window)
            .finish_non_exhaustive()
    }
}

/// Vertices that run at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ComputeSet {
    pub(crate) graph: u32,
    pub(crate) index: usize,
}

pub(crate) struct State {
    pub variables: Variables,
    pub compute_sets: Vec<(Label, Vec<Arc<Group>>)>,
    pub host: Host,
    pub descriptions: Descriptions,
    tables: FxHashMap<(Fingerprint, TileSpan), Arc<Table>>,
    mappings: FxHashMap<(Fingerprint, TileSpan), Arc<Mapping>>,
    plans: FxHashMap<Fingerprint, Box<dyn Any + Send>>,
}

impl Graph {
    /// An empty graph on all tiles of `target`.
    pub fn new(target: Target) -> Result<Self> {
        Self::replicated(target, 1)
    }

    /// An empty graph that is compiled once, and runs on each of `replicas` equal shares of the IPUs of `target`.
    ///
    /// Its tiles and its [`target`](Self::target) are those of one replica. Profiles are of the whole.
    #[doc(alias = "replication_factor")]
    pub fn replicated(target: Target, replicas: usize) -> Result<Self> {
        static GRAPHS: AtomicU32 = AtomicU32::new(0);
        target.validate()?;
        let ipus = target.ipus;
        ensure!(
            ipus.is_multiple_of(replicas),
            "replicas",
            "{ipus} IPUs cannot be shared evenly among {replicas}"
        );
        let target = target.with_ipus(ipus / replicas);
        let state = State {
            variables: Variables::new(GRAPHS.fetch_add(1, Ordering::Relaxed)),
            compute_sets: Vec::new(),
            host: Host::default(),
            descriptions: Descriptions::default(),
            tables: FxHashMap::default(),
            mappings: FxHashMap::default(),
            plans: FxHashMap::default(),
        };
        let window = 0..target.tiles() as u32;
        Ok(Self {
            state: Arc::new(Mutex::new(state)),
            target: Arc::new(target),
            replicas,
            window,
            scope: Label::default(),
        })
    }

    /// The machine that one replica has. For the number of tiles to use, ask [`tiles`](Self::tiles).
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The number of replicas that run this graph.
    #[doc(alias = "getReplicationFactor")]
    pub fn replicas(&self) -> usize {
        self.replicas
    }

    /// The number of tiles in this handle's window.
    pub fn tiles(&self) -> usize {
        self.window.len()
    }

    /// The IPU on which a tile of this window lies.
    pub fn ipu_of(&self, tile: usize) -> Result<usize> {
        Ok(self.target.ipu_of(self.physical_tile(tile)?))
    }

    /// A handle that sees only `tiles` of this one's, numbered from 0.
    #[doc(alias = "createVirtualGraph")]
    pub fn virtual_graph(&self, tiles: Range<usize>) -> Result<Self> {
        let inside = !tiles.is_empty() && tiles.end <= self.tiles();
        ensure!(inside, "virtual_graph", "{tiles:?} is not a range of the graph's {} tiles", self.tiles());
        let window = self.window.start + tiles.start as u32..self.window.start + tiles.end as u32;
        Ok(Self { window, ..self.clone() })
    }

    /// A handle that puts `name/` before the names of what it adds. A profile has a row for each outermost scope.
    pub fn scoped(&self, name: &str) -> Self {
        Self { scope: self.scope.child(name), ..self.clone() }
    }

    /// A compute set with no vertices yet.
    #[doc(alias = "addComputeSet")]
    pub fn add_compute_set(&self, name: &str) -> ComputeSet {
        let mut state = self.state();
        state.compute_sets.push((self.scope.child(name), Vec::new()));
        ComputeSet { graph: state.variables.graph(), index: state.compute_sets.len() - 1 }
    }

    /// Adds a table of vertices to a compute set.
    pub fn add_vertices<C: Codelet>(&self, set: ComputeSet, vertices: Vertices<C>) -> Result<()> {
        let mut group = vertices.into_group(self)?;
        let mut state = self.state();
        ensure!(set.graph == state.variables.graph(), group.name, "the compute set belongs to another graph");
        group.table =
            state.tables.entry((group.table.fingerprint, group.table.span)).or_insert(group.table).clone();
        state.compute_sets[set.index].1.push(Arc::new(group));
        Ok(())
    }

    /// Adds one vertex that sees the whole of each tensor. For many, [`Vertices`] is much cheaper.
    #[doc(alias = "addVertex", alias = "connect")]
    pub fn add_vertex<'a, C: Codelet>(
        &self,
        set: ComputeSet,
        tile: usize,
        codelet: C,
        tensors: impl IntoIterator<Item = &'a Tensor>,
        params: C::Params,
    ) -> Result<()> {
        let tensors: Vec<_> = tensors.into_iter().collect();
        let parts: Vec<_> = tensors.iter().map(|tensor| Part::range(0..tensor.len())).collect();
        let mut vertices = Vertices::new(codelet, tensors);
        vertices.add(tile, &parts, params);
        self.add_vertices(set, vertices)
    }

    /// What `plan` returns, computed once for each `key` and number of tiles.
    #[doc(alias = "PlanningCache")]
    pub fn cached_plan<K: Hash, P: Clone + Send + 'static>(&self, key: &K, plan: impl FnOnce() -> P) -> P {
        let Ok(plan) = self.cached(key, || Ok::<_, std::convert::Infallible>(plan()));
        plan
    }

    /// As [`cached_plan`](Self::cached_plan), for a plan that can fail. An error is not kept.
    pub fn try_cached_plan<K: Hash, P: Clone + Send + 'static>(
        &self,
        key: &K,
        plan: impl FnOnce() -> Result<P>,
    ) -> Result<P> {
        self.cached(key, plan)
    }

    fn cached<K: Hash, P: Clone + Send + 'static, E>(
        &self,
        key: &K,
        plan: impl FnOnce() -> Result<P, E>,
    ) -> Result<P, E> {
        let key = fingerprint(&(TypeId::of::<P>(), type_name::<K>(), key, self.tiles()));
        if let Some(plan) = self.state().plans.get(&key).and_then(|plan| plan.downcast_ref::<P>()) {
            return Ok(plan.clone());
        }
        let plan = plan()?;
        self.state().plans.insert(key, Box::new(plan.clone()));
        Ok(plan)
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn scope(&self) -> &Label {
        &self.scope
    }

    pub(crate) fn physical_tile(&self, tile: usize) -> Result<u32> {
        ensure!(
            tile < self.tiles(),
            format!("tile {tile}"),
            "does not exist: the graph has {} tiles",
            self.tiles()
        );
        Ok(self.window.start + tile as u32)
    }
}
