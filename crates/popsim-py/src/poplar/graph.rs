//! Variables and vertices on tiles.

use poplar_sim::{Cost, Part};
use popsim_options::TargetOptions;
use pyo3::prelude::*;

use super::codelet::{PythonCodelet, field};
use super::tensor::wrapped;
use super::{Tensor, building};
use crate::arrays::{Given, data, dtype_named};
use crate::worker::{keywords, raise};

#[pyclass(frozen)]
pub(crate) struct Graph(pub poplar_sim::Graph);

#[pyclass(frozen)]
pub(crate) struct ComputeSet(pub poplar_sim::ComputeSet);

#[pyclass(frozen)]
pub(crate) struct Stream(pub poplar_sim::Stream);

/// Where each stretch of elements starts and ends.
type Ranges = Vec<(usize, usize)>;

#[pymethods]
impl Graph {
    #[new]
    fn new(options: &str) -> PyResult<Self> {
        let target = keywords(options)?.parse().and_then(|options: TargetOptions| options.target());
        poplar_sim::Graph::new(target.map_err(raise)?).map(Self).map_err(raise)
    }

    /// As JSON.
    fn target(&self) -> String {
        serde_json::json!(self.0.target()).to_string()
    }

    fn tiles(&self) -> usize {
        self.0.tiles()
    }

    fn worker_cycles(&self, items: usize, slots: u64) -> u64 {
        self.0.target().worker_cycles(items, slots)
    }

    fn scoped(&self, name: &str) -> Self {
        Self(self.0.scoped(name))
    }

    fn virtual_graph(&self, start: usize, end: usize) -> PyResult<Self> {
        self.0.virtual_graph(start..end).map(Self).map_err(raise)
    }

    fn add_variable(&self, dtype: &str, shape: Vec<usize>, name: &str) -> PyResult<Tensor> {
        wrapped(dtype_named(dtype).and_then(|dtype| self.0.add_variable(dtype, &shape, name)))
    }

    fn add_variable_like(&self, py: Python<'_>, like: &Tensor, dtype: &str, name: &str) -> PyResult<Tensor> {
        building(py, || self.0.add_variable_like(&like.0, dtype_named(dtype)?, name)).map(Tensor)
    }

    fn add_constant(&self, values: Given) -> PyResult<Tensor> {
        let (name, values) = data(values).map_err(raise)?;
        Ok(Tensor(self.0.add_constant(values, &name)))
    }

    fn set_initial_value(&self, tensor: &Tensor, values: Given) -> PyResult<()> {
        self.0.set_initial_value(&tensor.0, data(values).map_err(raise)?.1).map_err(raise)
    }

    fn set_tile_mapping(&self, tensor: &Tensor, tile: usize) -> PyResult<()> {
        self.0.set_tile_mapping(&tensor.0, tile).map_err(raise)
    }

    fn map_tensor_linearly(&self, py: Python<'_>, tensor: &Tensor) -> PyResult<()> {
        building(py, || self.0.map_tensor_linearly(&tensor.0))
    }

    /// Each tile that has some of the elements.
    fn tile_mapping(&self, py: Python<'_>, tensor: &Tensor) -> PyResult<Vec<(usize, Ranges)>> {
        let parts = building(py, || Ok(self.0.tile_mapping(&tensor.0)?.tiles))?;
        let ranges =
            |part: &Part| part.intervals().into_iter().map(|range| (range.start, range.end)).collect();
        Ok(parts.iter().map(|(tile, part)| (*tile, ranges(part))).collect())
    }

    fn create_host_read(&self, name: &str, tensor: &Tensor) -> PyResult<()> {
        self.0.create_host_read(name, &tensor.0).map_err(raise)
    }

    fn create_host_write(&self, name: &str, tensor: &Tensor) -> PyResult<()> {
        self.0.create_host_write(name, &tensor.0).map_err(raise)
    }

    fn add_stream(&self, name: &str, dtype: &str, shape: Vec<usize>, is_input: bool) -> PyResult<Stream> {
        let add =
            if is_input { poplar_sim::Graph::add_input_stream } else { poplar_sim::Graph::add_output_stream };
        dtype_named(dtype).and_then(|dtype| add(&self.0, name, dtype, &shape)).map(Stream).map_err(raise)
    }

    fn add_compute_set(&self, name: &str) -> ComputeSet {
        ComputeSet(self.0.add_compute_set(name))
    }

    /// A codelet is its name, the bytes of its code, and its `compute`. An operand is a field's name, whether that is read
    /// and written, and a tensor. The cost is cycles and floating-point operations.
    fn add_vertex(
        &self,
        set: &ComputeSet,
        tile: usize,
        codelet: (String, u64, Py<PyAny>),
        operands: Vec<(String, bool, bool, Tensor)>,
        cost: (u64, u64),
    ) -> PyResult<()> {
        let (name, code_bytes, compute) = codelet;
        let fields = operands
            .iter()
            .map(|(name, reads, writes, tensor)| field(name, *reads, *writes, tensor.0.dtype()));
        let codelet = PythonCodelet {
            name,
            code_bytes,
            compute,
            fields: fields.collect(),
            cost: Cost::cycles(cost.0).flops(cost.1),
        };
        self.0
            .add_vertex(set.0, tile, codelet, operands.iter().map(|(.., tensor)| &tensor.0), ())
            .map_err(raise)
    }
}
