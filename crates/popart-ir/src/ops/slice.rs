//! Slice.

use poplar_sim::Program;

use super::infer_view;
use super::prelude::*;

pub(super) const OPERATORS: &[Operator] = &[operator("Slice", 1, Any, import)];

fn import(node: &mut Import<'_>) -> Values {
    let x = node.input(0)?;
    let starts = required("starts", node.ints_or_input("starts", 1, 10)?)?;
    let ends = required("ends", node.ints_or_input("ends", 2, 10)?)?;
    let shape = node.shape(x);
    let axes = axes(
        &node.ints_or_input("axes", 3, 10)?.unwrap_or_else(|| (0..starts.len() as i64).collect()),
        shape.len(),
    )?;
    let steps = node.ints_or_input("steps", 4, 10)?.unwrap_or_else(|| vec![1; starts.len()]);
    ensure!(
        [ends.len(), axes.len(), steps.len()] == [starts.len(); 3],
        "starts, ends, axes and steps",
        "must be equally long"
    );
    ensure!(!steps.contains(&0), "steps", "cannot be 0");

    let cut = |(position, &axis): (usize, &usize)| {
        let size = shape[axis] as i64;
        let step = steps[position];
        let [start, end] =
            [starts[position], ends[position]].map(|bound| if bound < 0 { bound + size } else { bound });
        // Going backwards, both bounds name the position before the one at which a forward range would be cut.
        let (low, high) =
            if step > 0 { (start, end) } else { (end.saturating_add(1), start.max(0).saturating_add(1)) };
        let low = low.clamp(0, size) as usize;
        let high = high.clamp(0, size) as usize;
        Cut { axis, range: low..high.max(low), step }
    };
    let cuts = axes.iter().enumerate().map(cut).collect();
    let given = node.optional_input(1).filter(|_| node.past().is_some());
    match given.filter(|&starts| node.ir.is_provisional(starts) && node.ir.is_fixed(x)) {
        Some(starts) => Ok(vec![moving_slice(node, x, starts, cuts)?]),
        None => Ok(vec![node.add(Slice { cuts }, &[x])?]),
    }
}

/// A slice of a table whose `starts` follow the length of the past, as that of a decoder's position embeddings does.
fn moving_slice(
    node: &mut Import<'_>,
    table: ValueId,
    starts: ValueId,
    cuts: Vec<Cut>,
) -> crate::Result<ValueId> {
    cuts.into_iter().enumerate().try_fold(table, |table, (position, Cut { axis, range, step })| {
        ensure!(step == 1, "steps", "must be 1 where the start follows the length of the past");
        let size = node.shape(table)[axis] as i64;
        let args = [node.picked(starts, 0, position)?, node.iota(range.len(), 0)?];
        // A chunk's padding comes before the first token, so there a start below 0 does not count from the end.
        let from_end = node.known_ints(args[0])?[0] < 0;
        let rows = arg(0).cast(DType::I64) + arg(1) + if from_end { size } else { 0 };
        let rows = node.map(rows.max(0).min(size - 1), &args)?;
        node.add(super::Gather::rows(axis), &[table, rows])
    })
}

/// Every `step`th position of `range`, from its end if the step is negative.
#[derive(Clone, Debug)]
pub(crate) struct Cut {
    pub axis: usize,
    pub range: std::ops::Range<usize>,
    pub step: i64,
}

#[derive(Clone, Debug)]
pub(crate) struct Slice {
    pub cuts: Vec<Cut>,
}

impl Slice {
    fn view(&self, tensor: &Tensor) -> Result<Tensor> {
        self.cuts.iter().try_fold(tensor.clone(), |tensor, cut| {
            let range = tensor.slice(cut.axis, cut.range.clone())?;
            if cut.step < 0 { range.reverse(cut.axis)? } else { range }
                .subsample(cut.axis, cut.step.unsigned_abs() as usize)
        })
    }
}

impl Op for Slice {
    fn kind(&self) -> &'static str {
        "Slice"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        infer_view(inputs, |inputs| self.view(&inputs[0]))
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        g.each_input(|g, _, gradient| {
            g.add(SliceGrad { slice: self.clone(), shape: g.ty(g.input(0)).shape }, &[gradient])
        })
    }

    /// Along the split axis, it may take whole runs, or the same positions of every part.
    fn divide(&self, request: &Request<'_>) -> Option<Division> {
        let split = request.split;
        let Some(Cut { range, step, .. }) = self.cuts.iter().find(|cut| cut.axis == split.axis) else {
            return Some(Division::of_view(split, split));
        };
        let [size, taken] = [request.inputs[0], request.outputs[0]].map(|ty| ty.shape[split.axis]);
        let step = usize::try_from(*step).ok()?;
        if step == 1 {
            request.split_of(range.start)?;
            return Some(Division::of_view(request.split_of(size)?, request.split_of(taken)?));
        }
        let is_even = range.start < step && taken.checked_mul(step) == Some(size);
        is_even.then(|| Division::of_view(split, split))
    }

    fn resized(&self, inputs: &[Type], outputs: &[Type]) -> Option<Arc<dyn Op>> {
        let resize = |cut: &Cut| {
            let Cut { axis, range, step } = cut.clone();
            let taken = outputs[0].shape[axis];
            let range = match range.len().div_ceil(step.unsigned_abs() as usize).checked_div(taken) {
                None | Some(1) => range,
                Some(parts) if step == 1 => range.start / parts..range.end / parts,
                Some(_) => range.start..inputs[0].shape[axis],
            };
            Cut { axis, range, step }
        };
        Some(Arc::new(Self { cuts: self.cuts.iter().map(resize).collect() }))
    }

    fn lower(&self, _: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![self.view(&inputs[0])?])
    }

    fn is_view(&self, _: &[&Type]) -> bool {
        true
    }

    fn is_identity(&self, inputs: &[&Type]) -> bool {
        self.cuts.iter().all(|cut| cut.step == 1 && cut.range == (0..inputs[0].shape[cut.axis]))
    }
}

/// Zeros of `shape`, with its input where `slice` would take from.
#[derive(Debug)]
struct SliceGrad {
    slice: Slice,
    shape: Vec<usize>,
}

impl Op for SliceGrad {
    fn kind(&self) -> &'static str {
        "SliceGrad"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![Type::new(inputs[0].dtype, &self.shape)])
    }

    fn lower(&self, cx: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let out = cx.add_linear_variable(inputs[0].dtype(), &self.shape, "out")?;
        popops::zero(cx, &out)?;
        cx.push(Program::copy(&inputs[0], &self.slice.view(&out)?));
        Ok(vec![out])
    }
}
