//! The options as a profile records them.

use poplar_sim::{Graph, Rounding};

use crate::{Model, SessionOptions};

impl SessionOptions {
    /// Notes each option that changes the program and is not at its default. `shapes` are those of the model's inputs.
    pub(crate) fn note_in(&self, graph: &Graph, model: &Model, shapes: &[Vec<usize>]) {
        if let Some(plan) = &self.generation {
            graph.note_setting("batch-size", plan.batch);
            graph.note_setting("prompt-length", plan.prompt_len);
            graph.note_setting("context", plan.capacity);
        } else {
            for (input, shape) in model.inputs().iter().zip(shapes) {
                let sizes = Vec::from_iter(shape.iter().map(usize::to_string));
                graph.note_setting("shape", format!("{}={}", input.name, sizes.join("x")));
            }
        }
        self.training.iter().for_each(|training| training.note_in(graph));
        model.0.pruning.iter().for_each(|pruning| pruning.note_in(graph));

        let counts = [
            ("replicas", self.replicas),
            ("tensor-parallel", self.tensor_parallel),
            ("accumulate", self.accumulation),
        ];
        for (name, count) in counts.into_iter().filter(|&(_, count)| count > 1) {
            graph.note_setting(name, count);
        }
        let switches = [
            ("pipeline", self.pipeline),
            ("recompute", self.recompute),
            ("stream-weights", self.streams_weights),
            ("stream-optimizer-state", self.streams_state),
            ("shard-optimizer-state", self.shards_state),
            ("half", self.half),
            ("fp8", self.fp8),
            ("stochastic-rounding", self.engine.current_rounding() == Rounding::Stochastic),
            ("sparse-weights", self.sparse.is_on),
            ("dynamic", self.sparse.is_dynamic),
        ];
        graph.note_switches(&switches);
        self.weight_format.iter().for_each(|format| graph.note_setting("weights", format));
        self.matmul.note_in(graph);
    }
}
