//! The operations that let a decoder keep its keys and values on the device.

use poplar_sim::Graph;
use popops::{GatherPlan, ScatterOp};

use super::prelude::*;

/// Takes a cache, a list of positions along `axis`, and the slices to put there. Gives the cache, changed where it lies.
#[derive(Debug)]
pub(crate) struct WriteCache {
    pub axis: usize,
}

impl WriteCache {
    fn plan(&self, graph: &Graph, site: &Site<'_>) -> Result<GatherPlan> {
        let cache = site.inputs[0];
        GatherPlan::for_updates(graph, cache.dtype, &cache.shape, self.axis, site.inputs[1].len())
    }
}

impl Op for WriteCache {
    fn kind(&self) -> &'static str {
        "WriteCache"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let mut wanted = inputs[0].clone();
        wanted.shape[self.axis] = inputs[1].len();
        ensure!(*inputs[2] == wanted, "the new entries", "are {}, but the cache takes {wanted}", inputs[2]);
        Ok(vec![inputs[0].clone()])
    }

    fn axes(&self, inputs: &[&Type], _: &[&Type]) -> Axes {
        let others = (0..inputs[0].shape.len()).filter(|&axis| axis != self.axis);
        others.fold(Axes::default(), |axes, axis| axes.link([Some(axis), None, Some(axis)], [Some(axis)]))
    }

    fn lower(&self, cx: &mut Cx<'_>, site: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.plan(cx, site)?.update(cx, &inputs[0], &inputs[1], &inputs[2], ScatterOp::Replace)?;
        Ok(vec![inputs[0].clone()])
    }

    fn assigns(&self) -> bool {
        true
    }

    fn is_eager(&self) -> bool {
        true
    }

    /// Above all others, since a cache in another layout would travel there and back.
    fn layout_priority(&self, position: usize) -> u8 {
        if position == 0 { 3 } else { 0 }
    }

    fn create_input(&self, graph: &Graph, site: &Site<'_>, _: usize, name: &str) -> Result<Tensor> {
        self.plan(graph, site)?.create_table(graph, name)
    }
}

/// The number of tokens before the new ones. While importing, it is its input: the most that the cache has room for.
#[derive(Debug)]
pub(crate) struct PastLength;

impl Op for PastLength {
    fn kind(&self) -> &'static str {
        "PastLength"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![inputs[0].clone()])
    }

    fn lower(&self, _: &mut Cx<'_>, _: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(inputs.to_vec())
    }

    fn is_provisional(&self) -> bool {
        true
    }
}
