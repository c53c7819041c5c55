//! A dynamic layer's operands and its three passes. Dense tensors are `[groups, features, batch]`.

use poplar_sim::{Cx, DType, Engine, Graph, Grid, Part, Program, Result, Tensor, Vertices, ensure};
use popops::{arg, cast, map_in_place, sum_partials, zero};

use super::codelet::{Pass, Serve};
use super::plan::Layout;
use super::{Buckets, DynamicPlan};
use crate::kernel::Sums;

const BATCH_AXIS: usize = 2;
const PARTS: [&str; 3] = ["values", "words", "hops"];

/// A dynamic layer's buckets on the device.
#[derive(Clone, Debug)]
pub struct DynamicWeights {
    name: String,
    values: Tensor,
    words: Tensor,
    hops: Tensor,
    layout: Layout,
}

impl DynamicWeights {
    /// The blocks' values, bucket by bucket. A weight gradient has the same shape and mapping.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// Replaces the pattern and its values. Buckets from a different plan are refused, and change nothing.
    pub fn write(&self, engine: &mut Engine, buckets: &Buckets) -> Result<()> {
        let fits = (buckets.values.dtype(), buckets.values.len(), buckets.words.len())
            == (self.values.dtype(), self.values.len(), self.words.len());
        ensure!(
            fits && buckets.layout == self.layout,
            format!("weights `{}`", self.name),
            "the buckets are from another plan"
        );
        let mut parts = PARTS.into_iter().zip(buckets.parts());
        parts.try_for_each(|(part, values)| engine.write(&format!("{}/{part}", self.name), values))
    }

    /// Repeats what `body` adds once for each hop that spilled blocks must make.
    fn for_each_hop(&self, cx: &mut Cx<'_>, body: impl FnOnce(&mut Cx<'_>) -> Result<()>) -> Result<()> {
        let left = copy_of(cx, &self.hops)?;
        let mut program = Program::new();
        let inner = &mut Cx::new(&cx.scoped("spills"), &mut program);
        body(inner)?;
        map_in_place(inner, &(arg(0) - 1), &[&left])?;
        cx.push(Program::repeat_while_expecting(0, Program::new(), &left, program));
        Ok(())
    }
}

fn copy_of(cx: &mut Cx<'_>, tensor: &Tensor) -> Result<Tensor> {
    let copy = cx.add_variable_like(tensor, tensor.dtype(), "travelling")?;
    cx.push(Program::copy(tensor, &copy));
    Ok(copy)
}

/// Gives each cell the buckets of the cell that is `distance` further round the ring.
fn rotate(cx: &mut Cx<'_>, buckets: &Tensor, distance: usize) -> Result<()> {
    let (cells, len) = (buckets.shape()[1], buckets.shape()[3]);
    let step = DynamicPlan::piece(cx.target(), buckets.dtype());
    for first in (0..len).step_by(step) {
        let piece = buckets.slice(3, first..len.min(first + step))?;
        let rotated = Tensor::concat(&[piece.slice(1, distance..cells)?, piece.slice(1, 0..distance)?], 1)?;
        cx.push(Program::copy(&rotated, &piece));
    }
    Ok(())
}

impl DynamicPlan {
    /// Variables for the buckets. Their values come from [`DynamicWeights::write`].
    #[doc(alias = "createFullyConnectedWeights")]
    pub fn create_weights(&self, graph: &Graph, name: &str) -> Result<DynamicWeights> {
        let create = |part: usize| {
            let handle = format!("{name}/{}", PARTS[part]);
            let tensor = self.create_part(graph, part, &handle)?;
            graph.create_host_write(&handle, &tensor).map(|()| tensor)
        };
        let parts = [create(0)?, create(1)?, create(2)?];
        Ok(DynamicWeights { name: name.into(), ..self.weights_of(parts) })
    }

    /// The type and shape of the three parts of the weights: the buckets' values, their index words, and their hops.
    pub fn part_types(&self) -> [(DType, Vec<usize>); 3] {
        let bucketed = |len| vec![self.params.groups, self.cells(), self.counts()[2], len];
        let values = bucketed(self.capacity * self.params.area());
        [(self.params.dtype, values), (DType::U16, bucketed(self.words)), (DType::U32, Vec::new())]
    }

    /// A variable for one of those parts, for a caller that writes [`Buckets::parts`] to them itself.
    pub fn create_part(&self, graph: &Graph, part: usize, name: &str) -> Result<Tensor> {
        let (dtype, shape) = &self.part_types()[part];
        let Some(&len) = shape.last() else { return graph.add_linear_variable(*dtype, shape, name) };
        graph.add_blocked_variable(
            *dtype,
            &Grid::new(shape, &[1, 1, 1, len])?,
            name,
            |block| [block.number()],
        )
    }

    /// The weights that have these parts.
    pub fn weights_of(&self, [values, words, hops]: [Tensor; 3]) -> DynamicWeights {
        DynamicWeights { name: String::new(), values, words, hops, layout: self.layout() }
    }

    /// A variable for the input.
    #[doc(alias = "createFullyConnectedInput")]
    pub fn create_input(&self, graph: &Graph, name: &str) -> Result<Tensor> {
        self.slices.create(graph, BATCH_AXIS, &self.dense_layout(1, name))
    }

    /// A variable that is laid out like the output, as suits that one's gradient.
    pub fn create_output(&self, graph: &Graph, name: &str) -> Result<Tensor> {
        self.slices.create(graph, BATCH_AXIS, &self.dense_layout(0, name))
    }

    /// The weights times `input`.
    #[doc(alias = "fullyConnectedFwd")]
    pub fn forward(&self, cx: &mut Cx<'_>, weights: &DynamicWeights, input: &Tensor) -> Result<Tensor> {
        self.product(cx, Pass::Forward, weights, input)
    }

    /// The gradient of the input: the transposed weights times the output's gradient.
    #[doc(alias = "fullyConnectedGradA")]
    pub fn input_gradient(
        &self,
        cx: &mut Cx<'_>,
        weights: &DynamicWeights,
        output_gradient: &Tensor,
    ) -> Result<Tensor> {
        self.product(cx, Pass::InputGradient, weights, output_gradient)
    }

    /// The gradient of [`DynamicWeights::values`], which is 0 where a bucket is empty.
    #[doc(alias = "fullyConnectedSparseGradW")]
    pub fn weight_gradient(
        &self,
        cx: &mut Cx<'_>,
        weights: &DynamicWeights,
        output_gradient: &Tensor,
        input: &Tensor,
    ) -> Result<Tensor> {
        self.check(weights, 0, output_gradient).and(self.check(weights, 1, input))?;
        let gradient = cx.add_variable_like(&weights.values, self.gradient_sums(), "gradient")?;
        if self.slices.count() > 1 {
            zero(cx, &gradient)?;
        }
        let layouts = [0, 1].map(|axis| self.dense_layout(axis, "slice"));
        let operands =
            [(output_gradient, BATCH_AXIS, &layouts[0] as _), (input, BATCH_AXIS, &layouts[1] as _)];
        self.slices
            .for_each(cx, operands, |cx, slices, _| self.add_to_gradient(cx, weights, slices, &gradient))?;
        if gradient.dtype() == self.params.dtype {
            Ok(gradient)
        } else {
            cast(cx, &gradient, self.params.dtype)
        }
    }

    /// Each tile takes one bucket and a whole slice of the batch, so no partials have to be exchanged.
    fn add_to_gradient(
        &self,
        cx: &mut Cx<'_>,
        weights: &DynamicWeights,
        dense: &[Tensor],
        gradient: &Tensor,
    ) -> Result<()> {
        let batch = dense[0].shape()[BATCH_AXIS];
        let serve = |cx: &mut Cx<'_>, words: &Tensor, has_spilled: bool| {
            let mut codelet = self.codelet(cx, Pass::WeightGradient, gradient.dtype(), has_spilled);
            codelet.sums.accumulates |= self.slices.count() > 1;
            let mut vertices = Vertices::new(codelet, [words, &dense[0], &dense[1], gradient]);
            for tile in 0..self.tiles() {
                let (group, position) = self.position(tile);
                let [of_output, of_input] = [0, 1].map(|axis| {
                    Part::block(
                        dense[axis].shape(),
                        &[group..group + 1, self.range(axis, position[axis]), 0..batch],
                    )
                });
                vertices.add(
                    tile,
                    [&buckets(words, tile, 1), &of_output, &of_input, &buckets(gradient, tile, 1)],
                    (self.cell_of(tile), batch),
                );
            }
            cx.execute("serve", vertices)
        };
        serve(cx, &weights.words, false)?;
        let words = copy_of(cx, &weights.words)?;
        weights.for_each_hop(cx, |cx| {
            rotate(cx, &words, 1)?;
            rotate(cx, gradient, 1)?;
            serve(cx, &words, true)
        })?;
        weights.for_each_hop(cx, |cx| rotate(cx, gradient, self.cells() - 1))
    }

    fn product(
        &self,
        cx: &mut Cx<'_>,
        pass: Pass,
        weights: &DynamicWeights,
        dense: &Tensor,
    ) -> Result<Tensor> {
        let kept = usize::from(pass == Pass::InputGradient);
        self.check(weights, 1 - kept, dense)?;
        cx.note_plan(format_args!("dynamic: {self}"));
        let operand = (dense, BATCH_AXIS, &self.dense_layout(1 - kept, "slice") as _);
        let result = self.dense_layout(kept, "out");
        self.slices.map(cx, operand, &result, |cx, slice| self.product_of_slice(cx, pass, weights, slice))
    }

    fn product_of_slice(
        &self,
        cx: &mut Cx<'_>,
        pass: Pass,
        weights: &DynamicWeights,
        dense: &Tensor,
    ) -> Result<Tensor> {
        // The axis of the weights that the result keeps, and the one that is summed over.
        let (kept, summed) = if pass == Pass::Forward { (0, 1) } else { (1, 0) };
        let (batch, shares) = (dense.shape()[BATCH_AXIS], self.counts()[2]);
        let grid = Grid::new(
            &[self.counts()[summed], self.params.groups, self.params.sizes[kept], batch],
            &[1, 1, self.split[kept], self.split[2]],
        )?;
        let tile_of = |at: &[usize]| {
            self.tile(at[1], if kept == 0 { [at[2], at[0], at[3]] } else { [at[0], at[2], at[3]] })
        };
        let partials = cx.add_blocked_variable(self.unit.partials, &grid, "partials", |block| {
            [tile_of(block.position())]
        })?;
        // Each tile takes its share of the batch through all the buckets of its cell.
        let serve = |cx: &mut Cx<'_>, words: &Tensor, values: &Tensor, has_spilled| {
            let mut vertices = Vertices::new(
                self.codelet(cx, pass, partials.dtype(), has_spilled),
                [words, values, dense, &partials],
            );
            for block in grid.blocks() {
                let tile = tile_of(block.position());
                let ranges = block.ranges();
                let operand = Part::block(
                    dense.shape(),
                    &[ranges[1].clone(), self.range(summed, block.position()[0]), ranges[3].clone()],
                );
                let [words, values] =
                    [words, values].map(|tensor| buckets(tensor, tile - tile % shares, shares));
                vertices.add(
                    tile,
                    [&words, &values, &operand, &grid.part(&block)],
                    (self.cell_of(tile), ranges[3].len()),
                );
            }
            cx.execute("serve", vertices)
        };
        serve(cx, &weights.words, &weights.values, false)?;
        let words = copy_of(cx, &weights.words)?;
        let values = copy_of(cx, &weights.values)?;
        weights.for_each_hop(cx, |cx| {
            rotate(cx, &words, 1)?;
            rotate(cx, &values, 1)?;
            serve(cx, &words, &values, true)
        })?;
        let out = self.dense_layout(kept, "out")(cx, batch)?;
        sum_partials(cx, &partials, &out).map(|()| out)
    }

    /// Makes the outputs (axis 0) or inputs (axis 1) by a slice of the batch. Each block is dealt over the tiles that use it.
    fn dense_layout(&self, axis: usize, name: &str) -> impl Fn(&Graph, usize) -> Result<Tensor> {
        move |graph, batch| {
            let shape = [self.params.groups, self.params.sizes[axis], batch];
            let grid = Grid::new(&shape, &[1, self.split[axis], self.split[2]])?;
            graph.add_blocked_variable(self.params.dtype, &grid, name, |block| {
                let [group, own, share] = [0, 1, 2].map(|at| block.position()[at]);
                (0..self.counts()[1 - axis]).map(move |other| {
                    self.tile(group, if axis == 0 { [own, other, share] } else { [other, own, share] })
                })
            })
        }
    }

    fn check(&self, weights: &DynamicWeights, axis: usize, dense: &Tensor) -> Result<()> {
        let dtype = self.params.dtype;
        let shape = [self.params.groups, self.params.sizes[axis], self.params.sizes[2]];
        ensure!(
            (dense.dtype(), dense.shape()) == (dtype, &shape),
            "sparse layer",
            "needs {dtype}{shape:?}, not {dense:?}"
        );
        let is_ours = weights.layout == self.layout()
            && weights.words.shape() == [shape[0], self.cells(), self.counts()[2], self.words]
            && weights.values.len() == self.room() * self.params.area();
        ensure!(is_ours, "sparse layer", "the weights `{}` are from another plan", weights.name);
        Ok(())
    }

    fn cell_of(&self, tile: usize) -> u16 {
        (tile / self.counts()[2] % self.cells()) as u16
    }

    /// Spilled blocks are not counted on, so all their cycles are added while running.
    fn codelet(&self, graph: &Graph, pass: Pass, result: DType, has_spilled: bool) -> Serve {
        Serve {
            pass,
            unit: self.unit,
            capacity: self.capacity,
            words: self.words,
            expected: if has_spilled { 0 } else { self.usual_fill },
            sums: Sums { dtype: result, partials: self.unit.partials, accumulates: has_spilled },
            target: graph.target().clone(),
        }
    }
}

/// `count` buckets from the `first`, of their words or of their values.
fn buckets(tensor: &Tensor, first: usize, count: usize) -> Part {
    Part::range(first * tensor.shape()[3]..(first + count) * tensor.shape()[3])
}
