//! Keeps a pipeline's values until the stages that use them get to their micro-batch.

use poplar_sim::DType;
use popops::arg;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Result;
use crate::ir::{Ir, Phase, Provenance, Type, ValueId};
use crate::ops::{Assign, Emit, Fused, Restore, Stash, Zeros};

pub(super) fn insert(ir: &mut Ir, micro_batches: usize) -> Result<()> {
    let used = ir.value_ids().filter(|&value| ir.is_used(value));
    let phases: FxHashMap<_, _> = used.map(|value| (value, ir.phase_of(value))).collect();
    let mut counts = Counts::default();
    let mut restored = FxHashMap::default();
    for node in ir.schedule() {
        let Provenance { ipu, phase: phase @ Phase::Stage(stage), .. } = ir[node].provenance else {
            continue;
        };
        let mut inputs = ir[node].inputs().to_vec();
        for input in &mut inputs {
            let value = *input;
            let made = phases[input];
            // What has just been received serves the next stage as it is.
            let is_stale = |&earlier: &usize| stage > earlier + usize::from(made == Phase::Send(earlier));
            let Some(earlier) = made.stage().filter(is_stale) else { continue };
            if let Some(&known) = restored.get(&(value, stage)) {
                *input = known;
                continue;
            }
            // Later stages run first in a round, so a place is free again by the time that it is written.
            let depth = (stage - earlier).min(micro_batches);
            let written = counts.of(ir, made, ipu)?;
            let read = counts.of(ir, phase, ipu)?;
            let stash = bookkeeping(ir, made, ipu).add_with_outputs(Stash { depth }, &[written, value])?;
            *input = bookkeeping(ir, phase, ipu).add(Restore, &[read, stash[0], stash[1]])?;
            ir[stash[0]].name = format!("Stashed___{}", ir[value].name);
            ir[*input].name = format!("Restored___{}", ir[value].name);
            restored.insert((value, stage), *input);
        }
        ir.set_inputs(node, &inputs)?;
    }
    copy_what_is_passed_on(ir)
}

fn bookkeeping(ir: &mut Ir, phase: Phase, ipu: usize) -> (&mut Ir, Provenance) {
    (ir, Provenance { name: "pipeline".into(), ipu, phase, ..Provenance::default() })
}

/// How often each phase has run, on each IPU that needs to know.
#[derive(Default)]
struct Counts(FxHashMap<(Phase, usize), ValueId>);

impl Counts {
    fn of(&mut self, ir: &mut Ir, phase: Phase, ipu: usize) -> Result<ValueId> {
        if let Some(&count) = self.0.get(&(phase, ipu)) {
            return Ok(count);
        }
        let zero = bookkeeping(ir, Phase::Setup, ipu).add(Zeros(Type::new(DType::U32, &[])), &[])?;
        let count = bookkeeping(ir, phase, ipu).add(Assign { kind: "Count", expr: arg(0) + 1 }, &[zero])?;
        self.0.insert((phase, ipu), count);
        Ok(count)
    }
}

/// What a stage receives and only passes on could be overwritten before it has left.
fn copy_what_is_passed_on(ir: &mut Ir) -> Result<()> {
    let mut received = FxHashSet::default();
    for node in ir.schedule() {
        let inputs = ir[node].inputs().to_vec();
        let has_received = inputs.iter().any(|input| received.contains(input));
        if let (Phase::Send(stage), true) = (ir[node].provenance.phase, ir[node].op.is_transfer()) {
            received.insert(ir[node].outputs()[0]);
            if has_received {
                let ipu = ir.home(inputs[0]);
                let same = Fused::new(arg(0).cast(ir[inputs[0]].ty.dtype));
                let copy = bookkeeping(ir, Phase::Stage(stage), ipu).add(same, &inputs)?;
                ir.set_inputs(node, &[copy])?;
            }
        } else if has_received && ir[node].op.is_view(&ir.input_types(node)) {
            received.extend(ir[node].outputs());
        }
    }
    Ok(())
}
