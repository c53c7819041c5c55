//! What a folded tensor was made of. The file names the operations that went into it, but not their order or settings.

use poplar_sim::ndarray::Axis;

use super::Reading;
use super::arguments::{Argument, argument};
use super::record::{Call, Member, stem};
use crate::Array;
use crate::model::parameters::recipe::{Recipe, is_function, takes_number, transposed};
use crate::model::parameters::untie::{Findings, Meaning};

pub(super) const FOLDED: &str = "was computed from a parameter when the model was exported";
pub(super) const MERGED: &str = "stands for several equal tensors, which the file does not tell apart";
const PADDED: &str =
    "holds rows of an embedding, and the file does not tell if its row of zeros is the padding_idx";
const TURNED: &str =
    "may be used transposed, which the file does not show since that leaves its values as they are";

/// Operations that give their argument back, so that the exporter drops them.
const COPIES: [&str; 6] = ["clone", "alias", "_to_copy", "contiguous", "lift_fresh_copy", "dropout"];
const RESHAPES: [&str; 6] = ["view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "flatten"];
const TRANSPOSES: [&str; 3] = ["permute", "t", "transpose"];

/// Whether the value of this name only moves elements, so that the exporter may drop it or join it with the next.
pub(super) fn only_moves(name: &str) -> bool {
    let others = ["expand", "slice", "detach", "getitem"];
    [&COPIES[..], &RESHAPES, &TRANSPOSES, &others].iter().any(|names| names.contains(&stem(name)))
}

/// Whether the value of this name is made from numbers in the model's code.
pub(super) fn is_made_from_nothing(name: &str) -> bool {
    const MAKERS: [&str; 7] = ["scalar_tensor", "zeros", "ones", "full", "arange", "eye", "val"];
    let stem = stem(name).trim_start_matches("new_");
    MAKERS.contains(&stem.trim_end_matches("_default").trim_end_matches("_like"))
}

/// The file does not tell which rows a folded lookup took, or in what order. So they do not get the table's name.
pub(super) fn name_looked_up_rows(findings: &mut Findings) {
    for meaning in findings.meanings.values() {
        if let Meaning::Parameter(table, Recipe { is_looked_up: true, .. }) = meaning
            && !findings.renamed.contains_key(table)
        {
            let rows = format!("{table}/rows");
            findings.aliases.push((table.clone(), rows.clone()));
            findings.renamed.insert(table.clone(), rows);
        }
    }
}

fn has_row_of_zeros(values: &Array) -> bool {
    let Some(last) = values.shape().len().checked_sub(1) else { return false };
    values.to_f64().lanes(Axis(last)).into_iter().any(|row| row.iter().all(|&value| value == 0.0))
}

impl Reading<'_> {
    /// The parameters whose values went into an initializer.
    pub(super) fn ingredients(&self, stored: &str) -> Vec<String> {
        let names = self.folded_from(stored).iter().map(String::as_str).chain([stored]);
        names.filter(|name| self.is_parameter(name)).map(String::from).collect()
    }

    pub(super) fn folded_from(&self, stored: &str) -> &[String] {
        self.export.folded_from.get(stored).map_or(&[], Vec::as_slice)
    }

    /// The meaning of an initializer that is named after the call whose result it holds.
    pub(super) fn of_folded(&self, stored: &str) -> Meaning {
        match &self.ingredients(stored)[..] {
            [] => Meaning::Constant,
            [parameter] if let Some(recipe) = self.recipe(stored, parameter) => {
                if recipe.is_looked_up && self.model.0.initializers.get(stored).is_some_and(has_row_of_zeros)
                {
                    return Meaning::Unclear(vec![parameter.clone()], PADDED);
                }
                Meaning::Parameter(parameter.clone(), recipe)
            }
            parameters => Meaning::Unclear(parameters.to_vec(), FOLDED),
        }
    }

    fn recipe(&self, stored: &str, parameter: &str) -> Option<Recipe> {
        let others = || self.folded_from(stored).iter().map(String::as_str).filter(|name| *name != parameter);
        if others().any(|name| self.members.contains_key(name)) {
            return None;
        }
        // A value that is still computed can only have given its shape.
        let is_operation = |name: &&str| !is_made_from_nothing(name) && !self.is_computed(name);
        let counts_up = others().any(|name| stem(name) == "arange");
        let mut recipe = Recipe::default();
        for name in others().filter(is_operation).chain([stored]) {
            match stem(name) {
                copy if COPIES.contains(&copy) => {}
                reshape if RESHAPES.contains(&reshape) => recipe.is_reshaped = true,
                turn if TRANSPOSES.contains(&turn) && !recipe.is_transposed => recipe.is_transposed = true,
                "expand" => recipe.is_expanded = true,
                "slice" | "select" => recipe.part = Some(stored.into()),
                "embedding" if counts_up => {
                    recipe.part = Some(stored.into());
                    recipe.is_looked_up = true;
                }
                function if is_function(function) || takes_number(function) => {
                    recipe.functions.push(function.into())
                }
                _ => return None,
            }
        }
        let rearranges = recipe.is_reshaped || recipe.is_expanded || recipe.part.is_some();
        let is_in_order = match &recipe.functions[..] {
            [] | [_] => true,
            [_, last] => last == stem(stored),
            _ => false,
        };
        // Without a number among the ingredients, both operands came from the parameter.
        let numbers = recipe.functions.iter().filter(|function| takes_number(function)).count();
        // A `val` may also be the setting of a rearrangement.
        let is_number =
            |name: &str| stem(name) == "scalar_tensor_default" || (stem(name) == "val" && !rearranges);
        let has_number = others().any(is_number);
        let has_table = others()
            .any(|name| is_made_from_nothing(name) && stem(name) != "val" && !name.starts_with("scalar"));
        let is_understood = is_in_order && (numbers == 0 || (numbers == 1 && has_number && !has_table));
        (is_understood && !(recipe.is_transposed && rearranges)).then_some(recipe)
    }

    /// The meaning of `stored` where `call` took the value `lost`, which was dropped, or merged into `stored`.
    pub(super) fn of_lost(&self, lost: &str, stored: &str, call: &Call) -> Meaning {
        let own: Vec<_> = self.members_of(&call.module).collect();
        let own_parameters =
            || own.iter().filter(|member| member.is_parameter).map(|member| member.name.clone());
        let ingredients = self.ingredients(stored);
        if is_made_from_nothing(lost) {
            return Meaning::Constant;
        }
        // As in `clamp(x, -limit, limit)`. The values must bear it out.
        if let ([parameter], true) = (&self.parameters_taken_by(call)[..], is_function(stem(lost))) {
            let recipe = Recipe { functions: vec![stem(lost).into()], ..Recipe::default() };
            return Meaning::Parameter((*parameter).into(), recipe);
        }
        if ingredients.is_empty() {
            let is_repeat = stem(lost) == stem(stored) || only_moves(lost);
            let has_parameters = own_parameters().next().is_some();
            return if is_repeat || !has_parameters {
                Meaning::Constant
            } else {
                Meaning::Unclear(Vec::new(), MERGED)
            };
        }
        if self.is_parameter(stored) && only_moves(lost) && self.may_be_turned(lost, stored) {
            return Meaning::Unclear(ingredients, TURNED);
        }
        let may_be_buffer = own.iter().any(|member| !member.is_parameter && !self.is_unlike(member, stored));
        let twin = (!may_be_buffer).then(|| self.twin(lost, stored, call)).flatten();
        twin.unwrap_or_else(|| {
            Meaning::Unclear(ingredients.into_iter().chain(own_parameters()).collect(), MERGED)
        })
    }

    /// Whether a transpose is, or may be hidden behind, the value `lost` that equals the parameter `stored`.
    fn may_be_turned(&self, lost: &str, stored: &str) -> bool {
        let values = &self.model.0.initializers[stored];
        let is_square = matches!(values.shape(), [rows, columns] if rows == columns);
        let is_symmetric = || is_square && transposed(values).as_ref() == Some(values);
        values.len() > 1 && (TRANSPOSES.contains(&stem(lost)) || is_symmetric())
    }

    /// Whether the file shows a buffer's values, and `stored` is no arrangement of them.
    fn is_unlike(&self, buffer: &Member, stored: &str) -> bool {
        let is_buffer = |name: &str| matches!(self.export.signature.get(name), Some(Some(member)) if member.name == buffer.name);
        let shown = self.calls().find_map(|(node, call)| {
            let takes_it = |&at: &usize| matches!(argument(call, node, at), Some(Argument::Value(name, _)) if is_buffer(name));
            self.model.0.initializers.get(&node.input[(0..node.input.len()).find(takes_it)?])
        });
        let stored = &self.model.0.initializers[stored];
        let first = stored.find(|_| true);
        shown.is_some_and(|values| {
            values.len() != stored.len() && values.find(|value| Some(value) == first).is_none()
        })
    }

    /// Where one layer's result was kept, another layer has done the same to its own parameter of the same name.
    fn twin(&self, lost: &str, stored: &str, call: &Call) -> Option<Meaning> {
        let (kept, mut recipe, home) = if self.is_parameter(stored) && only_moves(lost) {
            (stored.to_owned(), Recipe::default(), super::module_of(stored))
        } else if let (true, Meaning::Parameter(kept, recipe)) =
            (stem(lost) == stem(stored), self.of_folded(stored))
        {
            (kept, recipe, &*self.first_taker.get(stored)?.module)
        } else {
            return None;
        };
        recipe.part = recipe.part.map(|_| lost.into());
        let within = |module: &str| if module.is_empty() { String::new() } else { format!("{module}.") };
        let own = format!("{}{}", within(&call.module), kept.strip_prefix(&within(home))?);
        let is_below = kept.starts_with(&within(&call.module));
        let name = if self.is_parameter(&own) { own } else { is_below.then_some(kept)? };
        Some(Meaning::Parameter(name, recipe))
    }
}
