//! Chooses the tensors that training changes.

use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use poplar_sim::ensure;
use rustc_hash::FxHashSet;
use wildmatch::WildMatch;

use super::update::{RESERVED, SCALARS};
use crate::error::unknown;
use crate::ir::{Mask, Masks};
use crate::model::parameters::{Doubt, Trainable};
use crate::{Array, Error, GRADIENT_PREFIX, Model, Result, Training, ops};

pub(crate) struct Weights {
    pub trainable: Arc<Trainable>,
    /// The initializers of `trainable` that may change: weights, and running statistics.
    pub names: IndexSet<String>,
    /// Those that the user has not settled.
    doubts: Vec<Doubt>,
}

impl Training {
    pub(crate) fn weights(&self, model: &Model) -> Result<Weights> {
        self.optimizer.validate()?;
        let trainable = model.trainable()?;
        let Trainable { running, parameters, .. } = &*trainable;
        check_names(running)?;
        let mut frozen = matches(&trainable, &self.frozen)?;
        if !self.only.is_empty() {
            let mut kept = matches(&trainable, &self.only)?;
            kept.extend(running_statistics(running));
            frozen.extend(matches(&trainable, &["*".into()])?.difference(&kept));
        }
        let chosen = matches(&trainable, &self.chosen)?;

        let mut candidates: FxHashSet<_> = parameters.names.iter().map(String::as_str).collect();
        candidates.extend(running_statistics(running));
        let mut doubts = Vec::new();
        for doubt in &parameters.doubts {
            let sources = doubt.parameters.as_deref().unwrap_or_default();
            let are_all_in = |set: &FxHashSet<&str>| {
                !sources.is_empty() && sources.iter().all(|name| set.contains(&**name))
            };
            let is_chosen = chosen.contains(&*doubt.name) || are_all_in(&chosen);
            let has_chosen_source = sources.iter().any(|name| chosen.contains(&**name));
            let is_frozen = !has_chosen_source && (frozen.contains(&*doubt.name) || are_all_in(&frozen));
            if doubt.parameters.is_some() && (is_chosen || !is_frozen) {
                candidates.insert(&doubt.name);
            }
            if !is_chosen && !is_frozen && !self.is_settled {
                doubts.push(doubt.clone());
            }
        }
        let named: FxHashSet<_> = self.chosen.iter().collect();
        let is_in_doubt = |name: &String| doubts.iter().any(|doubt| doubt.name == *name);
        let may_change = |name: &&String| {
            let is_wanted = chosen.contains(&***name) || !frozen.contains(&***name) || is_in_doubt(name);
            (candidates.contains(&***name) && is_wanted) || named.contains(name)
        };
        let floats = running.0.initializers.iter().filter(|(_, array)| array.is_float());
        let names = floats.map(|(name, _)| name).filter(may_change).cloned().collect();
        Ok(Weights { trainable: trainable.clone(), names, doubts })
    }
}

impl Weights {
    /// The first values of all initializers.
    pub(crate) fn initializers(&self) -> &IndexMap<String, Array> {
        &self.trainable.stored.0.initializers
    }

    /// The patterns that the weights start with. Those of pruned fills are there anyway, and with `is_sparse` a product's
    /// zeros give the others.
    pub(crate) fn first_masks(&self, is_sparse: bool) -> Result<Masks> {
        let running = &self.trainable.running;
        let mut masks = running.0.masks.clone();
        masks.retain(|name, _| self.names.contains(name));
        if !is_sparse {
            return Ok(masks);
        }
        let trained = running.product_weights().into_iter().filter(|weight| self.names.contains(weight.name));
        for weight in trained {
            let array = &running.0.initializers[weight.name];
            let Some(mask) = Mask::of_weights(&array.to_device(array.element_type().on_device())?) else {
                continue;
            };
            // One row of zeros in a tied embedding is its padding.
            let is_padding = weight.has_other_uses && array.len() - mask.elements() <= mask.shape()[1];
            masks.extend((!is_padding).then(|| (weight.name.to_owned(), Arc::new(mask))));
        }
        Ok(masks)
    }

    /// The biases and the scales of norms: what has at most one dimension, is named so, or is used so.
    pub(crate) fn biases_and_norms(&self) -> FxHashSet<&str> {
        let initializers = self.initializers();
        let is_plain = |name: &&String| initializers[*name].shape().len() <= 1 || name.ends_with("bias");
        let mut found: FxHashSet<_> = self.names.iter().filter(is_plain).map(String::as_str).collect();
        let is_per_channel = |name: &&String| {
            initializers.get(*name).is_some_and(|array| array.shape().contains(&array.len()))
        };
        for node in &self.trainable.running.0.nodes {
            if node.op_type.ends_with("Normalization") {
                found.extend(node.input.iter().skip(1).map(String::as_str));
            } else if ["Add", "Mul"].contains(&&*node.op_type) {
                found.extend(node.input.iter().filter(is_per_channel).map(String::as_str));
            }
        }
        found
    }

    pub(crate) fn has_doubts(&self) -> bool {
        !self.doubts.is_empty()
    }

    /// Refuses to train what PyTorch might not. An initializer matters only if it `is_updated`.
    pub(crate) fn require_certain(&self, is_updated: impl Fn(&str) -> bool) -> Result<()> {
        const SHOWN: usize = 6;
        let matters = |doubt: &&Doubt| doubt.parameters.is_none() || is_updated(&doubt.name);
        let describe = |doubt: &Doubt| format!("\n  `{}` {}", doubt.name, doubt.problem);
        let lines: IndexSet<_> = self.doubts.iter().filter(matters).map(describe).collect();
        if lines.is_empty() {
            return Ok(());
        }
        let mut list: String = lines.iter().take(SHOWN).map(String::as_str).collect();
        if lines.len() > SHOWN {
            list += &format!("\n  and {} more", lines.len() - SHOWN);
        }
        let problem = format!(
            "does not show what PyTorch would train:{list}\n\
             Export it with torch.onnx.export(..., dynamo=True, optimize=False), which keeps every parameter apart. \
             Or settle each name, with --freeze NAME to leave it alone or --train NAME to train what is stored; \
             `*` stands for any text"
        );
        Err(Error::invalid("the model's file", problem))
    }
}

/// The tensors that nodes replace while training, rather than the optimizer.
fn running_statistics(model: &Model) -> impl Iterator<Item = &str> {
    model.0.nodes.iter().flat_map(|node| {
        let positions =
            ops::find(node).map_or(&[][..], |operator| (operator.updates)(node, node.opset(model.0.opset)));
        positions.iter().filter_map(|&position| Some(&**node.input.get(position)?))
    })
}

/// The names that `patterns` mean. Each must mean some.
fn matches<'a>(trainable: &'a Trainable, patterns: &[String]) -> Result<FxHashSet<&'a str>> {
    let parameters = &trainable.parameters;
    let in_doubt =
        parameters.doubts.iter().flat_map(|doubt| doubt.parameters.iter().flatten().chain([&doubt.name]));
    let own = trainable.stored.0.initializers.keys().chain(in_doubt).map(|name| (name, name));
    let known: Vec<_> = own.chain(parameters.aliases.iter().map(|(alias, name)| (alias, name))).collect();
    let mut found = FxHashSet::default();
    for pattern in patterns {
        let wildcard = WildMatch::new(pattern);
        let mut matching = known.iter().filter(|(alias, _)| wildcard.matches(alias)).peekable();
        if matching.peek().is_none() && pattern != "*" {
            return Err(unknown("initializer", pattern, known.iter().map(|(alias, _)| &***alias)));
        }
        found.extend(matching.map(|(_, name)| &***name));
    }
    Ok(found)
}

fn check_names(model: &Model) -> Result<()> {
    let declared = model.inputs().iter().chain(model.outputs()).map(|info| &info.name);
    for name in declared.chain(model.0.initializers.keys()) {
        let reserved = [GRADIENT_PREFIX]
            .iter()
            .chain(&RESERVED)
            .chain(&SCALARS)
            .find(|reserved| name.contains(**reserved));
        ensure!(
            reserved.is_none(),
            format!("`{name}`"),
            "has `{}` in its name, which training reserves",
            reserved.unwrap_or(&"")
        );
    }
    Ok(())
}
