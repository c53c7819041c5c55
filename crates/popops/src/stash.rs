//! A queue of a few values of a tensor, on that tensor's own tiles. A pipeline keeps its activations in these.

use poplar_sim::{
    Codelet, Cost, Cx, DType, Data, Fault, Field, Graph, Part, Result, Tensor, Vertex, VertexSizes, Vertices,
};

use crate::loops::choose_slice_cycles;

/// Room for `depth` values. The `n`th that is written takes the place of the one `depth` before it.
pub struct Stash {
    /// Is only there for its shape and mapping.
    model: Tensor,
    /// Each tile's values lie together, so that one pointer reaches them all.
    storage: Tensor,
    /// Each tile, its share of a value, and its share of the storage.
    shares: Vec<(usize, Part, Part)>,
}

impl Stash {
    /// A stash for values like `tensor`. Its memory is always live.
    pub fn new(graph: &Graph, tensor: &Tensor, depth: usize, name: &str) -> Result<Self> {
        let model = graph.add_variable_like(tensor, tensor.dtype(), name)?;
        let storage = graph.add_variable(tensor.dtype(), &[depth * tensor.len()], name)?;
        let stash = Self::from_tensors(graph, storage, model)?;
        let rooms: Vec<_> = stash.shares.iter().map(|(tile, _, room)| (*tile, room.clone())).collect();
        graph.set_tile_parts(&stash.storage, &rooms)?;
        graph.set_initial_value(&stash.storage, Data::zeros(tensor.dtype(), stash.storage.shape())?)?;
        Ok(stash)
    }

    /// The storage, and a tensor that is laid out like one value.
    pub fn into_tensors(self) -> [Tensor; 2] {
        [self.storage, self.model]
    }

    /// Undoes [`into_tensors`](Self::into_tensors).
    pub fn from_tensors(graph: &Graph, storage: Tensor, model: Tensor) -> Result<Self> {
        let depth = storage.len().checked_div(model.len()).unwrap_or(0);
        let mut end = 0;
        let with_room = |(tile, part): (usize, Part)| {
            end += depth * part.len();
            (tile, part.clone(), Part::range(end - depth * part.len()..end))
        };
        let shares = graph.tile_parts(&model)?.into_iter().map(with_room).collect();
        Ok(Self { model, storage, shares })
    }

    /// Stores the value whose number is the u32 in `count`.
    pub fn write(&self, cx: &mut Cx<'_>, count: &Tensor, value: &Tensor) -> Result<()> {
        self.add_vertices(cx, true, count, value)
    }

    /// A copy of the value whose number is the u32 in `count`.
    pub fn read(&self, cx: &mut Cx<'_>, count: &Tensor) -> Result<Tensor> {
        let value = cx.add_variable_like(&self.model, self.model.dtype(), "restored")?;
        self.add_vertices(cx, false, count, &value).map(|()| value)
    }

    fn add_vertices(&self, cx: &mut Cx<'_>, writes: bool, count: &Tensor, value: &Tensor) -> Result<()> {
        let mut vertices =
            Vertices::new(Slot { dtype: value.dtype(), writes }, [count, &self.storage, value]);
        self.shares
            .iter()
            .for_each(|(tile, part, room)| vertices.add(*tile, [&Part::range(0..1), room, part], ()));
        cx.execute(if writes { "stash" } else { "restore" }, vertices)
    }
}

struct Slot {
    dtype: DType,
    writes: bool,
}

impl Codelet for Slot {
    type Params = ();

    fn fields(&self) -> Vec<Field> {
        let [storage, value] =
            if self.writes { [Field::in_out, Field::input] } else { [Field::input, Field::output] };
        vec![Field::input("count", DType::U32), storage("storage", self.dtype), value("value", self.dtype)]
    }

    fn compute(&self, (): (), vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let count = vertex.input::<u32>(0)?[0] as usize;
        if self.writes {
            let storage = vertex.output::<u8>(1)?;
            let value = vertex.input::<u8>(2)?;
            let start = count * value.len() % storage.len();
            storage[start..][..value.len()].copy_from_slice(value);
        } else {
            let storage = vertex.input::<u8>(1)?;
            let value = vertex.output::<u8>(2)?;
            value.copy_from_slice(&storage[count * value.len() % storage.len()..][..value.len()]);
        }
        Ok(())
    }

    fn estimate(&self, (): (), sizes: &VertexSizes<'_>) -> Cost {
        Cost::cycles(choose_slice_cycles(sizes.target(), self.dtype, sizes.elements(2)))
    }
}
