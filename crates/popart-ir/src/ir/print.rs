//! The printed form. Values are numbered in order of appearance, and their names follow as comments.

use std::fmt;

use indexmap::IndexSet;

use super::{Ir, Origin, Phase, Spread, ValueId};

impl Ir {
    /// Numbers `value`, first printing where it comes from if no node makes it.
    fn introduce(
        &self,
        value: ValueId,
        numbers: &mut IndexSet<ValueId>,
        f: &mut fmt::Formatter<'_>,
    ) -> Result<usize, fmt::Error> {
        let (number, is_new) = numbers.insert_full(value);
        let source = match &self[value].origin {
            Origin::Input if is_new => "input".into(),
            Origin::Constant(values) if is_new && values.len() == 1 => {
                format!("constant {}", values.as_splat().ok_or(fmt::Error)?)
            }
            Origin::Constant(_) if is_new => "constant".into(),
            Origin::State if is_new => "state".into(),
            Origin::Total if is_new => "total".into(),
            Origin::Weight(_) if is_new => "weight".into(),
            _ => return Ok(number),
        };
        let shard = self[value].shard.map(|split| format!(", {split}")).unwrap_or_default();
        let part = self[value].part.map(|split| format!(", {split} over parts")).unwrap_or_default();
        let sliced = if self[value].sliced_from.is_some() { ", sliced over replicas" } else { "" };
        let remote = if self[value].is_remote { ", remote" } else { "" };
        writeln!(
            f,
            "%{number} = {source} : {}{part}{shard}{sliced}{remote}  # {}",
            self[value].ty,
            self[value].name.escape_debug()
        )?;
        Ok(number)
    }
}

impl fmt::Display for Ir {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut numbers = IndexSet::new();
        let is_sharded = self.is_sharded();
        for node in self.schedule().into_iter().map(|node| &self[node]) {
            let mut list = |values: &[ValueId]| {
                let numbered =
                    values.iter().map(|&value| Ok(format!("%{}", self.introduce(value, &mut numbers, f)?)));
                numbered.collect::<Result<Vec<_>, fmt::Error>>().map(|numbered| numbered.join(", "))
            };
            let (inputs, outputs) = (list(&node.inputs)?, list(&node.outputs)?);
            let ipu = if is_sharded { format!(" on IPU {}", node.provenance.ipu) } else { String::new() };
            let when = match node.provenance.phase {
                Phase::Stage(_) if self.last_forward_stage == 0 => String::new(),
                Phase::Stage(stage) => format!(" in stage {stage}"),
                Phase::Send(stage) => format!(" after stage {stage}"),
                other => format!(" in {other:?}").to_lowercase(),
            };
            let types: Vec<_> = node.outputs.iter().map(|&output| self[output].ty.to_string()).collect();
            writeln!(
                f,
                "{outputs} = {:?} {inputs} : {}{ipu}{when}  # {}",
                node.op,
                types.join(", "),
                node.provenance.name.escape_debug()
            )?;
        }
        for output in &self.outputs {
            let number = self.introduce(output.value, &mut numbers, f)?;
            let of = if output.wants_gradient { " gradient of" } else { "" };
            let parts = match output.over_parts {
                Spread::Whole => String::new(),
                spread => format!(", {spread} over parts"),
            };
            let shards = output.over_shards.map(|split| format!(", {split}")).unwrap_or_default();
            writeln!(
                f,
                "{}{of} %{number}{parts}{shards}  # {}",
                output.sink.verb(),
                output.name.escape_debug()
            )?;
        }
        Ok(())
    }
}
