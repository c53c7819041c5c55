//! Which of a model's initializers are its parameters.
//!
//! ONNX does not say. PyTorch's exporters store buffers and literals beside parameters, merge those that are equal,
//! and fold what is computed from them, so their files are first put back as the model was.

mod plain;
mod recipe;
mod torch_export;
mod torch_script;
mod untie;

use std::sync::Arc;

use indexmap::IndexSet;
use prost::Message;

use self::recipe::Recipe;
use crate::onnx::proto::{KeyValue, NodeProto, metadata};
use crate::ops::UNBIASED_VARIANCE;
use crate::{Array, Model, Result};

/// The key under which a model that has been untied lists its parameters, one a line.
const PARAMETERS_KEY: &str = "popsim.parameters";

/// A model in which each parameter is an initializer of its own.
pub(crate) struct Trainable {
    /// As it is saved.
    pub stored: Model,
    /// As it runs while training, with what the exporter left out of the backward pass.
    pub running: Model,
    pub parameters: Parameters,
}

#[derive(Default)]
pub(crate) struct Parameters {
    pub names: IndexSet<String>,
    /// Another name, in PyTorch or in the file, and the parameter that it means.
    pub aliases: Vec<(String, String)>,
    pub doubts: Vec<Doubt>,
    /// Of the parameters that the file holds as they are, or transposed.
    sources: Vec<Source>,
}

struct Source {
    parameter: String,
    initializer: String,
    recipe: Recipe,
}

/// Something that the file does not tell, and without which training might differ from PyTorch's.
#[derive(Clone)]
pub(crate) struct Doubt {
    /// An initializer, or else something that the file has lost.
    pub name: String,
    /// If it is an initializer, the parameters that are known to have gone into it.
    pub parameters: Option<Vec<String>>,
    /// What follows the name in a sentence.
    pub problem: &'static str,
}

impl Doubt {
    fn about_lost(name: &str, problem: &'static str) -> Self {
        Self { name: name.into(), parameters: None, problem }
    }
}

impl Parameters {
    /// Gives each parameter its share of `values`, which are like one of the file's own initializers.
    pub(crate) fn distribute(&self, initializer: &str, values: &Array) -> Vec<(&str, Array)> {
        let sources = self.sources.iter().filter(|source| source.initializer == initializer);
        sources.filter_map(|source| Some((&*source.parameter, source.recipe.invert(values)?))).collect()
    }
}

impl Model {
    pub(crate) fn trainable(&self) -> Result<Arc<Trainable>> {
        if let Some(known) = self.0.trainable.get() {
            return Ok(known.clone());
        }
        let found = Arc::new(Trainable::of(self)?);
        Ok(self.0.trainable.get_or_init(|| found).clone())
    }
}

impl Trainable {
    fn of(given: &Model) -> Result<Self> {
        // The copy keeps the result from owning the model that owns it.
        let model = given.edited(|_| {});
        let export = torch_export::Export::of(&model);
        let (stored, mut parameters) = if let Some(names) = listed_parameters(&model) {
            (model, Parameters { names, ..Parameters::default() })
        } else if let Some(export) = &export {
            untie::untie(&model, export.findings(&model))?
        } else if model.0.header.producer_name == "pytorch" {
            let (apart, findings) = torch_script::findings(&model)?;
            untie::untie(&apart, findings)?
        } else {
            let filled = model.with_fills_as_weights()?;
            let names = plain::parameters(&filled);
            (filled, Parameters { names, ..Parameters::default() })
        };
        let running = match export {
            Some(export) => export.for_training(&stored, &mut parameters.doubts),
            None => stored.clone(),
        };
        Ok(Self { stored, running: with_unbiased_variances(running), parameters })
    }

    /// The model with these weights. If it no longer matches its exporter's record, it gets one of its own.
    pub(crate) fn saved(&self, given: &Model, weights: Vec<(String, Array)>, trained: &[String]) -> Model {
        let model = self.stored.with_initializers(weights);
        let is_edited = model.0.graph.node != given.0.graph.node;
        if !is_edited || given.0.header.producer_name != "pytorch" {
            return model;
        }
        let names: IndexSet<_> = self.parameters.names.iter().chain(trained).map(String::as_str).collect();
        let entry = KeyValue { key: PARAMETERS_KEY.into(), value: Vec::from_iter(names).join("\n") };
        model.edited(|contents| contents.graph.metadata_props.push(entry.encode_to_vec().into()))
    }
}

/// PyTorch's batch norms keep the unbiased variance, which ONNX cannot say.
fn with_unbiased_variances(model: Model) -> Model {
    let is_norm = |node: &NodeProto| node.op_type == "BatchNormalization";
    if model.0.header.producer_name != "pytorch" || !model.0.nodes.iter().any(is_norm) {
        return model;
    }
    model.edited(|contents| {
        for node in contents.nodes.iter_mut().filter(|node| is_norm(node)) {
            *node = node.clone().with_int(UNBIASED_VARIANCE, 1);
        }
    })
}

fn listed_parameters(model: &Model) -> Option<IndexSet<String>> {
    let listed = metadata(&model.0.graph.metadata_props, PARAMETERS_KEY)?;
    let is_there = |name: &&str| model.0.initializers.get(*name).is_some_and(Array::is_float);
    Some(listed.lines().filter(is_there).map(String::from).collect())
}
