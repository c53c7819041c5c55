//! The negative log-likelihood loss and its gradients, alone or fused into one vertex.

use poplar_sim::kit::integers::load_integers;
use poplar_sim::kit::{Floats, Scratch, first_tile, write_floats};
use poplar_sim::{
    Codelet, Cost, Cx, DType, Fault, Field, Grid, Part, Result, Tensor, Vertex, VertexSizes, Vertices, ensure,
};
use popops::{ReduceOp, arg};

/// A row is only split among tiles into blocks of at least this many classes.
const MIN_CLASSES_PER_TILE: usize = 128;

/// How the losses of the rows are combined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum over the number of rows that are not ignored, or over 1 if all are.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// Not at all: the result has the shape of the labels.
    None,
}

/// The loss `-log p[label]` of probabilities `[..., classes]` and integer labels `[...]`.
///
/// A probability counts as at least 1e-7, or 6.1e-5 in half precision. A label that is out of range is a fault.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Nll {
    reduction: Reduction,
    ignore_index: Option<i64>,
    log_probabilities: bool,
}

/// What a gradient is taken with respect to.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Wrt {
    Probabilities,
    Logits,
}

impl Nll {
    /// The loss with this reduction.
    pub fn new(reduction: Reduction) -> Self {
        Self { reduction, ..Self::default() }
    }

    /// Rows with this label give no loss and no gradient.
    pub fn ignore_index(self, ignore_index: Option<i64>) -> Self {
        Self { ignore_index, ..self }
    }

    /// The input holds logarithms of probabilities.
    pub fn log_probabilities(self, log_probabilities: bool) -> Self {
        Self { log_probabilities, ..self }
    }

    /// How the losses of the rows are combined.
    pub fn reduction(&self) -> Reduction {
        self.reduction
    }

    /// The label of the rows that are ignored.
    pub fn ignored(&self) -> Option<i64> {
        self.ignore_index
    }

    /// Whether the input holds logarithms.
    pub fn takes_logarithms(&self) -> bool {
        self.log_probabilities
    }

    /// The shape of the loss for labels of this shape.
    pub fn shape<'a>(&self, labels: &'a [usize]) -> &'a [usize] {
        if self.reduction == Reduction::None { labels } else { &[] }
    }

    /// The loss.
    pub fn loss(&self, cx: &mut Cx<'_>, probabilities: &Tensor, labels: &Tensor) -> Result<Tensor> {
        Ok(self.build(cx, probabilities, labels, true, None)?.remove(0))
    }

    /// The gradient of the probabilities, given that of the loss.
    pub fn input_gradient(
        &self,
        cx: &mut Cx<'_>,
        probabilities: &Tensor,
        labels: &Tensor,
        loss_gradient: &Tensor,
    ) -> Result<Tensor> {
        Ok(self.build(cx, probabilities, labels, false, Some((Wrt::Probabilities, loss_gradient)))?.remove(0))
    }

    /// The gradient of the logits whose softmax along the last axis gave the probabilities.
    #[doc(alias = "SoftmaxGradDirect")]
    pub fn logits_gradient(
        &self,
        cx: &mut Cx<'_>,
        probabilities: &Tensor,
        labels: &Tensor,
        loss_gradient: &Tensor,
    ) -> Result<Tensor> {
        Ok(self.build(cx, probabilities, labels, false, Some((Wrt::Logits, loss_gradient)))?.remove(0))
    }

    /// [`loss`](Self::loss) and [`logits_gradient`](Self::logits_gradient), from one pass over the probabilities.
    #[doc(alias = "NlllWithSoftmaxGradDirect")]
    pub fn loss_and_logits_gradient(
        &self,
        cx: &mut Cx<'_>,
        probabilities: &Tensor,
        labels: &Tensor,
        loss_gradient: &Tensor,
    ) -> Result<(Tensor, Tensor)> {
        let mut results = self.build(cx, probabilities, labels, true, Some((Wrt::Logits, loss_gradient)))?;
        Ok((results.remove(0), results.remove(0)))
    }

    /// Returns the loss if it is wanted, and then the gradient if that is.
    fn build(
        &self,
        cx: &mut Cx<'_>,
        x: &Tensor,
        labels: &Tensor,
        wants_loss: bool,
        gradient: Option<(Wrt, &Tensor)>,
    ) -> Result<Vec<Tensor>> {
        let (dtype, rows) = (x.dtype(), labels.len());
        let classes = x
            .shape()
            .split_last()
            .filter(|(_, outer)| *outer == labels.shape())
            .map_or(0, |(&classes, _)| classes);
        ensure!(
            dtype.is_float() && labels.dtype().is_integer() && classes > 0,
            "nll",
            "cannot take {x:?} with labels {labels:?}"
        );
        let wrt = gradient.map(|(wrt, _)| wrt);
        ensure!(
            !(self.log_probabilities && wrt == Some(Wrt::Logits)),
            "nll",
            "the gradient of logits needs probabilities, not their logarithms"
        );

        // A mean's divisor is known now, unless labels may be ignored.
        let kept = self.ignore_index.filter(|_| self.reduction == Reduction::Mean).map(|ignored| {
            let is_kept = popops::map(
                cx,
                &(1.0 - arg(0).cast(DType::I64).equal(ignored).cast(DType::F32)),
                &[&labels.flatten()],
            )?;
            popops::reduce(cx, &is_kept, &[0], ReduceOp::Sum)
        });
        let kept = kept.transpose()?;
        let factor =
            if self.reduction == Reduction::Mean && kept.is_none() { 1.0 / rows.max(1) as f32 } else { 1.0 };
        let over_kept = arg(0).cast(DType::F32) / arg(1).max(1);
        let scale = gradient.map(|(_, given)| {
            ensure!(
                given.dtype() == dtype && given.shape() == self.shape(labels.shape()),
                "nll",
                "{given:?} is not the gradient of this loss"
            );
            kept.as_ref()
                .map_or_else(|| Ok(given.clone()), |kept| popops::map(cx, &over_kept, &[given, kept]))?
                .broadcast_to(labels.shape())
        });
        let scale = scale.transpose()?;

        let tiles = cx.tiles();
        let row_block = rows.div_ceil(cx.tiles()).max(1);
        let class_block = classes.div_ceil(tiles / rows.div_ceil(row_block).max(1)).max(MIN_CLASSES_PER_TILE);
        let grid = Grid::new(&[rows, classes], &[row_block, class_block])?;
        let loss_grid = Grid::new(&[rows, grid.counts()[1]], &[row_block, 1])?;
        let home =
            |block: &poplar_sim::Block| [(first_tile(&[rows, classes], tiles) + block.number()) % tiles];
        let losses = wants_loss
            .then(|| cx.add_blocked_variable(DType::F32, &loss_grid, "losses", home))
            .transpose()?;
        let out = wrt.map(|_| cx.add_blocked_variable(dtype, &grid, "gradient", home)).transpose()?;

        let gradient = wrt.zip(scale.as_ref().map(Tensor::dtype));
        let codelet =
            Loss { nll: *self, dtype, label_type: labels.dtype(), classes, factor, wants_loss, gradient };
        let mut vertices =
            Vertices::new(codelet, [x, labels].into_iter().chain(&scale).chain(&out).chain(&losses));
        for (block, loss_block) in grid.blocks().zip(loss_grid.blocks()) {
            let elements = grid.part(&block);
            let rows = Part::range(block.ranges()[0].clone());
            let losses = loss_grid.part(&loss_block);
            let parts =
                [&elements, &rows].into_iter().chain(wrt.into_iter().flat_map(|_| [&rows, &elements]));
            vertices.add(
                home(&block)[0],
                parts.chain(wants_loss.then_some(&losses)),
                block.ranges()[1].start,
            );
        }
        cx.execute("nll", vertices)?;

        let loss = losses.map(|losses| match (&kept, self.reduction) {
            (Some(kept), _) => {
                let total = popops::reduce(cx, &losses, &[0, 1], ReduceOp::Sum)?;
                popops::map(cx, &over_kept.cast(dtype), &[&total, kept])
            }
            (_, Reduction::None) => {
                popops::reduce_as(cx, &losses, &[1], ReduceOp::Sum, dtype)?.reshape(labels.shape())
            }
            _ => popops::reduce_as(cx, &losses, &[0, 1], ReduceOp::Sum, dtype),
        });
        loss.into_iter().chain(out.map(|out| out.reshape(x.shape()))).collect()
    }
}

/// Works on a block of rows and classes. A row whose label is in another block has a loss of 0 in this one.
struct Loss {
    nll: Nll,
    dtype: DType,
    label_type: DType,
    classes: usize,
    factor: f32,
    wants_loss: bool,
    /// With the type of the loss's gradient.
    gradient: Option<(Wrt, DType)>,
}

impl Codelet for Loss {
    /// The block's first class.
    type Params = usize;

    fn fields(&self) -> Vec<Field> {
        let gradient = self
            .gradient
            .iter()
            .flat_map(|&(_, scale)| [Field::input("scale", scale), Field::output("gradient", self.dtype)]);
        let inputs = [Field::input("probabilities", self.dtype), Field::input("labels", self.label_type)];
        inputs
            .into_iter()
            .chain(gradient)
            .chain(self.wants_loss.then(|| Field::output("losses", DType::F32)))
            .collect()
    }

    fn compute(&self, first_class: usize, vertex: &mut Vertex<'_>) -> Result<(), Fault> {
        let x = Floats::read(vertex, 0, self.dtype)?;
        let label_bytes = vertex.input::<u8>(1)?;
        let mut labels = Scratch::new(label_bytes.len() / self.label_type.size());
        load_integers(self.label_type, label_bytes, &mut labels);
        let is_kept = |label: i64| Some(label) != self.nll.ignore_index;
        if let Some(label) =
            labels.iter().find(|&&label| is_kept(label) && !(0..self.classes as i64).contains(&label))
        {
            return Err(Fault::new(format!("label {label} is out of range for {} classes", self.classes)));
        }
        let width = x.len() / labels.len();
        let column_of = |label: i64| {
            (label as usize).checked_sub(first_class).filter(|&column| is_kept(label) && column < width)
        };
        let least = if self.dtype == DType::F16 { 6.104e-5 } else { 1e-7 };
        // Written so that a NaN stays one.
        let floored = |p: f32| if p < least { least } else { p };

        if self.wants_loss {
            let losses = vertex.output::<f32>(if self.gradient.is_some() { 4 } else { 2 })?;
            for ((loss, row), &label) in losses.iter_mut().zip(x.chunks(width)).zip(labels.iter()) {
                let log = |p| if self.nll.log_probabilities { p } else { libm::logf(floored(p)) };
                *loss = column_of(label).map_or(0.0, |column| -log(row[column]) * self.factor);
            }
        }
        let Some((wrt, scale_type)) = self.gradient else { return Ok(()) };
        let scales = Floats::read(vertex, 2, scale_type)?;
        write_floats(vertex, 3, self.dtype, |out| {
            for (((out, row), &label), scale) in
                out.chunks_mut(width).zip(x.chunks(width)).zip(labels.iter()).zip(scales.iter())
            {
                let scale = scale * self.factor;
                let is_dense = wrt == Wrt::Logits && is_kept(label);
                out.iter_mut().zip(row).for_each(|(out, p)| *out = if is_dense { p * scale } else { 0.0 });
                if let Some(column) = column_of(label) {
                    out[column] = match wrt {
                        Wrt::Logits => (row[column] - 1.0) * scale,
                        Wrt::Probabilities if self.nll.log_probabilities => -scale,
                        Wrt::Probabilities => -scale / floored(row[column]),
                    };
                }
            }
        })
    }

    /// A row costs what a lookup does, and a logarithm or a division. A gradient is a fill or a scaling.
    fn estimate(&self, _: usize, sizes: &VertexSizes<'_>) -> Cost {
        let target = sizes.target();
        let elements = sizes.elements(0);
        let rows = sizes.elements(1);
        let slots_per_vector = self.gradient.map_or(0, |(wrt, _)| if wrt == Wrt::Logits { 2 } else { 1 });
        let slots_per_row = 19 + 12 * u64::from(self.wants_loss) + 10 * u64::from(self.gradient.is_some());
        let dense =
            target.worker_cycles(elements.div_ceil(target.vector_width(self.dtype)), slots_per_vector);
        Cost::cycles(180 + target.worker_cycles(rows, slots_per_row) + dense)
            .flops((rows + elements * usize::from(slots_per_vector > 1)) as u64)
    }

    fn name(&self) -> String {
        format!("Nll<{}, {}, {:?}>", self.dtype, self.wants_loss, self.gradient.map(|(wrt, _)| wrt))
    }

    fn code_bytes(&self) -> u64 {
        512
    }
}
