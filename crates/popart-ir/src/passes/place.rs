//! Gives each node its operands on its own IPU, and in its own layout where that is free.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::Result;
use crate::ir::{Ir, NodeId, Origin, Phase, Provenance};
use crate::lower::keenest_consumer;
use crate::ops::IpuCopy;

/// A value is copied to each IPU once. A constant is not copied while running: each IPU gets its own. So it
/// does of an input, in a pipeline.
pub(super) fn insert_copies(ir: &mut Ir, is_pipelined: bool) -> Result<()> {
    let used = ir.value_ids().filter(|&value| ir.is_used(value));
    let origins: FxHashMap<_, _> = used.map(|value| (value, (ir.home(value), ir.phase_of(value)))).collect();
    let mut copies = FxHashMap::default();
    for node in ir.schedule() {
        let ipu = ir[node].provenance.ipu;
        let mut inputs = ir[node].inputs().to_vec();
        for (position, input) in inputs.iter_mut().enumerate() {
            let source = *input;
            let (from, phase) = origins[input];
            if from == ipu || !ir[node].op.reads(position) {
                continue;
            }
            *input = match (copies.get(&(source, ipu)), &ir[source].origin) {
                (Some(&copy), _) => copy,
                (None, Origin::Constant(_)) => ir.duplicate_source(source),
                (None, Origin::Input) if is_pipelined => ir.duplicate_source(source),
                (None, _) => {
                    let phase = phase.stage().filter(|_| is_pipelined).map_or(phase, Phase::Send);
                    // The optimizer's scalars are state, which is not needed before the update.
                    let is_late = phase == Phase::Setup
                        && ir
                            .consumers(source)
                            .iter()
                            .all(|&user| ir[user].provenance.phase == Phase::Update);
                    let phase = if is_late { Phase::Update } else { phase };
                    let name = format!("copy {} to IPU {ipu}", ir[source].name);
                    let provenance = Provenance { name, ipu, phase, ..Provenance::default() };
                    ir.add_node(&provenance, Arc::new(IpuCopy { from }), &[source])?[0]
                }
            };
            copies.insert((source, ipu), *input);
        }
        ir.set_inputs(node, &inputs)?;
    }
    Ok(())
}

/// Gives the products with a constant table a copy of their own. They would rearrange all of it in every run otherwise,
/// since it is laid out for its lookups.
pub(super) fn separate_layouts(ir: &mut Ir) -> Result<()> {
    for table in ir.value_ids() {
        if !matches!(ir[table].origin, Origin::Constant(_)) {
            continue;
        }
        let looks_up =
            |user: NodeId| Some(ir[keenest_consumer(ir, table, &[user])?.node].op.looks_up_along().is_some());
        let users = ir.consumers(table).iter().copied();
        let products: Vec<_> = users.clone().filter(|&user| looks_up(user) == Some(false)).collect();
        if products.is_empty() || !users.into_iter().any(|user| looks_up(user) == Some(true)) {
            continue;
        }
        let copy = ir.duplicate_source(table);
        ir.has_spare_copies = true;
        for user in products {
            let inputs: Vec<_> =
                ir[user].inputs().iter().map(|&input| if input == table { copy } else { input }).collect();
            ir.set_inputs(user, &inputs)?;
        }
    }
    Ok(())
}
