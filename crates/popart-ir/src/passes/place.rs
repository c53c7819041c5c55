//! Inserts a copy wherever a node reads a value that lives on another IPU.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::Result;
use crate::ir::{Ir, Origin, Phase, Provenance, ValueId};
use crate::ops::IpuCopy;

/// A value is copied to each IPU once. A constant is not copied while running: each IPU gets its own. So it
/// does of an input, in a pipeline.
pub(super) fn insert_copies(ir: &mut Ir, is_pipelined: bool) -> Result<()> {
    let schedule = ir.schedule();
    let homes: FxHashMap<ValueId, usize> =
        ir.value_ids().filter(|&value| ir.is_used(value)).map(|value| (value, ir.home(value))).collect();
    let mut copies = FxHashMap::default();
    for node in schedule {
        let (ipu, mut inputs) = (ir[node].provenance.ipu, ir[node].inputs().to_vec());
        for input in inputs.iter_mut().filter(|input| homes[input] != ipu) {
            let (source, name) = (*input, ir[*input].name.clone());
            *input = match (copies.get(&(source, ipu)), ir.constant(source)) {
                (Some(&copy), _) => copy,
                (None, Some(values)) => ir.add_constant(&name, values.clone()),
                (None, None) if is_pipelined && matches!(ir[source].origin, Origin::Input) => {
                    ir.add_value(&name, ir[source].ty.clone(), Origin::Input)
                }
                (None, None) => {
                    let of_source = if matches!(ir[source].origin, Origin::Input) {
                        Phase::default()
                    } else {
                        Phase::Setup
                    };
                    let phase =
                        ir.producer(source).map_or(of_source, |producer| ir[producer].provenance.phase);
                    let provenance = Provenance {
                        name: format!("copy {name} to IPU {ipu}"),
                        ipu,
                        phase,
                        ..Provenance::default()
                    };
                    ir.add_node(&provenance, Arc::new(IpuCopy { from: homes[&source] }), &[source])?[0]
                }
            };
            copies.insert((source, ipu), *input);
        }
        if inputs != ir[node].inputs() {
            ir.replace_node(node, ir[node].op.clone(), &inputs)?;
        }
    }
    Ok(())
}
