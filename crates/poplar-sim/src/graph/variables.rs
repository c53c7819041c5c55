//! Variables and constants. None has element storage of its own until an engine loads.

use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use super::Graph;
use crate::mapping::{Layout, Runs};
use crate::view::{Node, Piece, VarId, element_count};
use crate::{DType, Data, Error, Grid, Result, Tensor, ensure};

/// Views of more variables or layers than this are cloned into one plain variable.
const MAX_CLONED_STRUCTURE: usize = 12;

/// A variable's mapping, with the layout that follows from it worked out when first needed.
#[derive(Clone)]
pub(crate) struct Mapping {
    runs: Runs,
    layout: OnceLock<Arc<Layout>>,
}

impl Mapping {
    fn new(runs: Runs) -> Arc<Self> {
        Arc::new(Self { runs, layout: OnceLock::new() })
    }

    fn layout(&self) -> &Layout {
        self.layout.get_or_init(|| Arc::new(Layout::new(&self.runs)))
    }
}

#[derive(Clone)]
pub(crate) struct Variable {
    pub name: Arc<str>,
    pub dtype: DType,
    pub len: i64,
    pub constant: Option<Data>,
    /// True of constants, and of what holds the number of its replica.
    pub is_read_only: bool,
    /// The blocks in which it is stored, if that is not row by row.
    grid: Option<Arc<Grid>>,
    mapping: Arc<Mapping>,
}

impl Variable {
    pub(crate) fn layout(&self) -> &Layout {
        self.mapping.layout()
    }

    /// Whether it is a constant of which the host stores one element.
    pub(crate) fn is_fill(&self) -> bool {
        self.constant.as_ref().is_some_and(Data::is_splat)
    }

    /// A piece of it as that lies in the host's memory.
    pub(crate) fn stored_piece(&self, piece: Piece) -> Piece {
        if self.is_fill() { piece.collapsed() } else { piece }
    }

    pub(crate) fn bytes(&self, elements: i64) -> u64 {
        elements as u64 * self.dtype.size() as u64
    }

    pub(crate) fn map(&mut self, piece: &Piece, tile: Option<u32>) {
        let mapping = Arc::make_mut(&mut self.mapping);
        mapping.layout.take();
        mapping.runs.set(piece, tile);
    }
}

#[derive(Clone)]
pub(crate) struct Variables {
    graph: u32,
    pub list: Vec<Variable>,
}

impl std::ops::Index<VarId> for Variables {
    type Output = Variable;

    /// For ids that [`Variables::check`] has passed.
    fn index(&self, id: VarId) -> &Variable {
        &self.list[id.index as usize]
    }
}

impl Variables {
    pub(super) fn new(graph: u32) -> Self {
        Self { graph, list: Vec::new() }
    }

    pub(crate) fn graph(&self) -> u32 {
        self.graph
    }

    pub(crate) fn id(&self, index: usize) -> VarId {
        VarId { graph: self.graph, index: index as u32 }
    }

    pub(crate) fn check(&self, tensor: &Tensor) -> Result<()> {
        let ours = tensor.node().vars().all(|id| id.graph == self.graph);
        ensure!(ours, format!("tensor {tensor:?}"), "belongs to another graph");
        Ok(())
    }

    /// Checks that every element of `tensor` can be written, and only once.
    pub(crate) fn check_writable(&self, tensor: &Tensor, place: impl ToString) -> Result<()> {
        self.check(tensor)?;
        if let Some((id, _)) = tensor.all_pieces().find(|&(id, _)| self[id].is_read_only) {
            return Err(Error::invalid(place, format!("cannot write to the constant `{}`", self[id].name)));
        }
        ensure!(
            !tensor.contains_aliases(),
            place,
            "cannot write to {tensor:?}, which has some element twice"
        );
        Ok(())
    }

    /// The tile of each piece of `tensor`, with its variable. Indices count within the tile's share.
    pub(crate) fn locate(&self, tensor: &Tensor) -> impl Iterator<Item = (Option<u32>, VarId, Piece)> {
        tensor.all_pieces().flat_map(|(id, piece)| {
            let layout = self[id].layout();
            layout
                .locate(piece)
                .map(move |(share, piece)| (share.map(|share| layout.shares[share as usize].tile), id, piece))
        })
    }

    fn push(&mut self, variable: Variable) -> VarId {
        self.list.push(variable);
        self.id(self.list.len() - 1)
    }

    fn add(&mut self, variable: Variable, shape: &[usize]) -> Tensor {
        let (dtype, len) = (variable.dtype, variable.len);
        Tensor::new(dtype, shape, Node::var(self.push(variable), len))
    }

    /// New variables shaped and mapped like `like`.
    pub(crate) fn add_clone(&mut self, like: &Tensor, dtype: DType, name: Arc<str>) -> Tensor {
        if let Some(ids) = self.whole_variables(like)
            && ids.len().max(like.node().depth() as usize) <= MAX_CLONED_STRUCTURE
        {
            let mut clone_of = |id: VarId| {
                let name = name.clone();
                self.push(Variable { name, dtype, constant: None, is_read_only: false, ..self[id].clone() })
            };
            let clones: FxHashMap<_, _> = ids.into_iter().map(|id| (id, clone_of(id))).collect();
            return like.with_vars(dtype, |id| clones.get(&id).copied().unwrap_or(id));
        }
        let plain = like.in_memory_order(|like| {
            let len = like.len() as i64;
            let mut runs = Runs::uniform(len, None);
            self.locate(like).for_each(|(tile, _, piece)| runs.set(&piece.swapped(), tile));
            Ok(self.add(
                Variable {
                    name,
                    dtype,
                    len,
                    constant: None,
                    is_read_only: false,
                    grid: None,
                    mapping: Mapping::new(runs),
                },
                like.shape(),
            ))
        });
        plain.expect("the axes exist")
    }

    /// The variables of a tensor that has each of their elements exactly once.
    pub(crate) fn whole_variables(&self, tensor: &Tensor) -> Option<Vec<VarId>> {
        let ids: Vec<_> = tensor.node().vars().collect();
        let len: i64 = ids.iter().map(|&id| self[id].len).sum();
        (len == tensor.len() as i64 && !tensor.contains_aliases()).then_some(ids)
    }
}

impl Graph {
    /// A variable with no mapping yet.
    #[doc(alias = "addVariable")]
    pub fn add_variable(&self, dtype: DType, shape: &[usize], name: &str) -> Result<Tensor> {
        let variable = self.unmapped(dtype, element_count(shape)?, name);
        Ok(self.state().variables.add(variable, shape))
    }

    /// A constant with no mapping yet. It shares its bytes with `values`.
    ///
    /// For a fill, pass a [`Data::splat`]: it takes its full size on tiles, but one element on the host.
    #[doc(alias = "addConstant")]
    pub fn add_constant(&self, values: impl Into<Data>, name: &str) -> Tensor {
        let values = values.into();
        let variable = self.unmapped(values.dtype(), values.len(), name);
        self.state()
            .variables
            .add(Variable { constant: Some(values.clone()), is_read_only: true, ..variable }, values.shape())
    }

    /// A read-only u32 scalar on the first tile, which in each replica holds that replica's number.
    #[doc(alias = "addReplicationIndexConstant")]
    pub fn add_replica_index(&self, name: &str) -> Result<Tensor> {
        let variable = Variable { is_read_only: true, ..self.unmapped(DType::U32, 1, name) };
        let index = self.state().variables.add(variable, &[]);
        self.set_tile_mapping(&index, 0)?;
        self.state().host.replica_indices.push(index.clone());
        Ok(index)
    }

    /// Each variable that `tensor` is a view of, whole and in one dimension.
    pub fn variables_of(&self, tensor: &Tensor) -> Result<Vec<Tensor>> {
        let variables = &self.state().variables;
        variables.check(tensor)?;
        let whole = |id: VarId| {
            let Variable { dtype, len, .. } = variables[id];
            let whole = Tensor::new(dtype, &[len as usize], Node::var(id, len));
            match &variables[id].grid {
                Some(grid) => Ok(whole.clone().with_unblocked(&grid.block_by_block(&whole)?)),
                None => Ok(whole),
            }
        };
        tensor.node().vars().map(whole).collect()
    }

    /// A variable of type `dtype` with the shape and mapping of `like`.
    #[doc(alias = "clone")]
    pub fn add_variable_like(&self, like: &Tensor, dtype: DType, name: &str) -> Result<Tensor> {
        let variables = &mut self.state().variables;
        variables.check(like)?;
        Ok(variables.add_clone(like, dtype, self.name_in_scope(name)))
    }

    /// Renames the variables that make up `tensor`, for errors and profiles. If it is only a part of them, they
    /// keep their names.
    pub fn set_name(&self, tensor: &Tensor, name: &str) -> Result<()> {
        let variables = &mut self.state().variables;
        variables.check(tensor)?;
        for id in variables.whole_variables(tensor).unwrap_or_default() {
            variables.list[id.index as usize].name = self.name_in_scope(name);
        }
        Ok(())
    }

    /// The values of a view of constants, or `None` if it has an element of a variable.
    #[doc(alias = "getConstantValue")]
    pub fn constant_values(&self, tensor: &Tensor) -> Result<Option<Data>> {
        let variables = &self.state().variables;
        variables.check(tensor)?;
        let pieces = tensor.all_pieces().map(|(id, piece)| Some((variables[id].constant.as_ref()?, piece)));
        let Some(pieces) = pieces.collect::<Option<Vec<_>>>() else { return Ok(None) };
        let size = tensor.dtype().size();
        let mut bytes = crate::host_memory::zeroed(tensor.len() * size)?;
        for (values, piece) in pieces {
            let piece = values.stored_piece(piece);
            piece.copy(size, values.stored(), &mut bytes);
        }
        Data::from_bytes(tensor.dtype(), tensor.shape(), bytes).map(Some)
    }

    /// Checks that no element of `tensor` is constant or appears twice. `place` begins the error's message.
    #[doc(alias = "isParallelWriteable")]
    pub fn check_writable(&self, tensor: &Tensor, place: &str) -> Result<()> {
        self.state().variables.check_writable(tensor, place)
    }

    pub(crate) fn add_mapped_variable(
        &self,
        dtype: DType,
        len: usize,
        runs: Runs,
        grid: Option<&Grid>,
        name: &str,
    ) -> Tensor {
        let grid = grid.cloned().map(Arc::new);
        let mapping = Mapping::new(runs);
        let mut state = self.state();
        let mapping = state
            .mappings
            .entry((mapping.layout().fingerprint, mapping.layout().tiles()))
            .or_insert(mapping)
            .clone();
        state.variables.add(Variable { grid, mapping, ..self.unmapped(dtype, len, name) }, &[len])
    }

    fn unmapped(&self, dtype: DType, len: usize, name: &str) -> Variable {
        let mapping = Mapping::new(Runs::uniform(len as i64, None));
        Variable {
            name: self.name_in_scope(name),
            dtype,
            len: len as i64,
            constant: None,
            is_read_only: false,
            grid: None,
            mapping,
        }
    }

    fn name_in_scope(&self, name: &str) -> Arc<str> {
        self.scope.child(name).to_string().into()
    }
}
