//! A dynamic layer's operands and its three passes. Dense tensors are `[groups, features, batch]`.

use poplar_sim::{Cx, DType, Engine, Graph, Grid, Part, Program, Result, Tensor, Vertices, ensure};
use popops::{arg, map_in_place, sum_partials};

use super::codelet::{Pass, Serve};
use super::plan::Layout;
use super::{Buckets, DynamicPlan};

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
        engine.write(&format!("{}/values", self.name), buckets.values.clone())?;
        engine.write(&format!("{}/words", self.name), buckets.words.clone())?;
        engine.write(&format!("{}/hops", self.name), [buckets.hops() as u32])
    }

    /// Repeats what `body` adds once for each hop that spilled blocks must make.
    fn for_each_hop(&self, cx: &mut Cx<'_>, body: impl FnOnce(&mut Cx<'_>) -> Result<()>) -> Result<()> {
        let (left, mut program) = (copy_of(cx, &self.hops)?, Program::new());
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
    let cells = buckets.shape()[1];
    cx.push(Program::copy(
        &Tensor::concat(&[buckets.slice(1, distance..cells)?, buckets.slice(1, 0..distance)?], 1)?,
        buckets,
    ));
    Ok(())
}

impl DynamicPlan {
    /// Variables for the buckets. Their values come from [`DynamicWeights::write`].
    #[doc(alias = "createFullyConnectedWeights")]
    pub fn create_weights(&self, graph: &Graph, name: &str) -> Result<DynamicWeights> {
        let bucketed = |dtype, len: usize, part: &str| {
            let grid =
                Grid::new(&[self.params.groups, self.cells(), self.counts()[2], len], &[1, 1, 1, len])?;
            graph.add_blocked_variable(dtype, &grid, &format!("{name}/{part}"), |block| [block.number()])
        };
        let (values, words) = (
            bucketed(self.params.dtype, self.capacity * self.params.area(), "values")?,
            bucketed(DType::U16, self.words, "words")?,
        );
        let hops = graph.add_linear_variable(DType::U32, &[], &format!("{name}/hops"))?;
        [("values", &values), ("words", &words), ("hops", &hops)]
            .into_iter()
            .try_for_each(|(part, tensor)| graph.create_host_write(&format!("{name}/{part}"), tensor))?;
        Ok(DynamicWeights { name: name.into(), values, words, hops, layout: self.layout() })
    }

    /// A variable for the input.
    #[doc(alias = "createFullyConnectedInput")]
    pub fn create_input(&self, graph: &Graph, name: &str) -> Result<Tensor> {
        self.create_dense(graph, 1, name)
    }

    /// A variable that is laid out like the output, as suits that one's gradient.
    pub fn create_output(&self, graph: &Graph, name: &str) -> Result<Tensor> {
        self.create_dense(graph, 0, name)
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
        let (gradient, batch) =
            (cx.add_variable_like(&weights.values, self.params.dtype, "gradient")?, self.params.sizes[2]);
        // Each tile takes one bucket and the whole batch, so no partials arise.
        let serve = |cx: &mut Cx<'_>, words: &Tensor, accumulates| {
            let mut vertices = Vertices::new(
                self.codelet(cx, Pass::WeightGradient, accumulates),
                [words, output_gradient, input, &gradient],
            );
            for tile in 0..self.tiles() {
                let (group, position) = self.position(tile);
                let [of_output, of_input] = [(output_gradient, 0), (input, 1)].map(|(dense, axis)| {
                    Part::block(
                        dense.shape(),
                        &[group..group + 1, self.range(axis, position[axis]), 0..batch],
                    )
                });
                vertices.add(
                    tile,
                    [&buckets(words, tile, 1), &of_output, &of_input, &buckets(&gradient, tile, 1)],
                    (self.cell_of(tile), batch),
                );
            }
            cx.execute("serve", vertices)
        };
        serve(cx, &weights.words, false)?;
        let words = copy_of(cx, &weights.words)?;
        weights.for_each_hop(cx, |cx| {
            [&words, &gradient]
                .into_iter()
                .try_for_each(|tensor| rotate(cx, tensor, 1))
                .and_then(|()| serve(cx, &words, true))
        })?;
        weights.for_each_hop(cx, |cx| rotate(cx, &gradient, self.cells() - 1))?;
        Ok(gradient)
    }

    fn product(
        &self,
        cx: &mut Cx<'_>,
        pass: Pass,
        weights: &DynamicWeights,
        dense: &Tensor,
    ) -> Result<Tensor> {
        // The axis of the weights that the result keeps, and the one that is summed over.
        let (kept, summed) = if pass == Pass::Forward { (0, 1) } else { (1, 0) };
        self.check(weights, summed, dense)?;
        let (sizes, shares) = (self.params.sizes, self.counts()[2]);
        let grid = Grid::new(
            &[self.counts()[summed], self.params.groups, sizes[kept], sizes[2]],
            &[1, 1, self.split[kept], self.split[2]],
        )?;
        let tile_of = |at: &[usize]| {
            self.tile(at[1], if kept == 0 { [at[2], at[0], at[3]] } else { [at[0], at[2], at[3]] })
        };
        let partials =
            cx.add_blocked_variable(DType::F32, &grid, "partials", |block| [tile_of(block.position())])?;
        // Each tile takes its share of the batch through all the buckets of its cell.
        let serve = |cx: &mut Cx<'_>, words: &Tensor, values: &Tensor, accumulates| {
            let mut vertices =
                Vertices::new(self.codelet(cx, pass, accumulates), [words, values, dense, &partials]);
            for block in grid.blocks() {
                let (tile, ranges) = (tile_of(block.position()), block.ranges());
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
        let (words, values) = (copy_of(cx, &weights.words)?, copy_of(cx, &weights.values)?);
        weights.for_each_hop(cx, |cx| {
            [&words, &values]
                .into_iter()
                .try_for_each(|tensor| rotate(cx, tensor, 1))
                .and_then(|()| serve(cx, &words, &values, true))
        })?;
        let out = self.create_dense(cx, kept, "out")?;
        sum_partials(cx, &partials, &out).map(|()| out)
    }

    /// The outputs (axis 0) or inputs (axis 1) by the batch. Each block is dealt over the tiles that use it.
    fn create_dense(&self, graph: &Graph, axis: usize, name: &str) -> Result<Tensor> {
        let grid = Grid::new(
            &[self.params.groups, self.params.sizes[axis], self.params.sizes[2]],
            &[1, self.split[axis], self.split[2]],
        )?;
        graph.add_blocked_variable(self.params.dtype, &grid, name, |block| {
            let [group, own, share] = [0, 1, 2].map(|at| block.position()[at]);
            (0..self.counts()[1 - axis]).map(move |other| {
                self.tile(group, if axis == 0 { [own, other, share] } else { [other, own, share] })
            })
        })
    }

    fn check(&self, weights: &DynamicWeights, axis: usize, dense: &Tensor) -> Result<()> {
        let (dtype, shape) =
            (self.params.dtype, [self.params.groups, self.params.sizes[axis], self.params.sizes[2]]);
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
    fn codelet(&self, graph: &Graph, pass: Pass, accumulates: bool) -> Serve {
        let (dtype, block, expected) =
            (self.params.dtype, self.params.block, if accumulates { 0 } else { self.usual_fill });
        Serve {
            pass,
            dtype,
            block,
            capacity: self.capacity,
            words: self.words,
            expected,
            accumulates,
            target: graph.target().clone(),
        }
    }
}

/// `count` buckets from the `first`, of their words or of their values.
fn buckets(tensor: &Tensor, first: usize, count: usize) -> Part {
    Part::range(first * tensor.shape()[3]..(first + count) * tensor.shape()[3])
}
