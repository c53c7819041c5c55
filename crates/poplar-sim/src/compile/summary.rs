//! Adds the steps of a run up into a profile.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use indexmap::IndexMap;

use super::{Action, Compiled, Tally};
use crate::profile::FORMAT;
use crate::{Cycles, IpuProfile, OpProfile, Profile, StageProfile, StepProfile};

impl Compiled {
    pub(crate) fn profile(&self, tally: &Tally) -> Profile {
        let mut ipus = vec![Cycles::default(); self.target.ipus];
        let (mut steps, mut ops) = (Vec::new(), IndexMap::<&str, OpProfile>::new());
        let mut stages = BTreeMap::<_, u64>::new();
        let [mut exchange_bytes, mut link_bytes, mut host_bytes, mut flops] = [0; 4];
        for (number, (step, &runs)) in self.schedule.steps.iter().zip(&tally.runs).enumerate() {
            if runs == 0 || matches!(step.action, Action::WriteUndef(_)) {
                continue;
            }
            let mut by_ipu: BTreeMap<usize, Cycles> = BTreeMap::new();
            for (&ipu, cycles) in step.phases().into_iter().flat_map(|phase| &phase.cycles) {
                *by_ipu.entry(ipu).or_default() += cycles.times(runs);
            }
            for (&ipu, cycles) in &mut by_ipu {
                *cycles += Cycles::computing(tally.added.get(&(number, ipu)).copied().unwrap_or(0));
                ipus[ipu] += *cycles;
                if let Some(stage) = step.stage {
                    let busy = stages.entry((ipu, stage)).or_default();
                    *busy = busy.saturating_add(cycles.total);
                }
            }
            let traffic = &step.plan.traffic;
            let row = StepProfile {
                name: step.label.to_string(),
                runs,
                cycles: by_ipu
                    .into_values()
                    .max_by_key(|cycles| (cycles.total, cycles.host))
                    .unwrap_or_default(),
                exchange_bytes: traffic.exchange_bytes.saturating_mul(runs),
                flops: step.work.flops.saturating_mul(runs),
                vertices: step.work.vertices,
                tiles: step.work.tiles,
            };
            let name = step.label.outermost();
            let op =
                ops.entry(name).or_insert_with(|| OpProfile { name: name.into(), ..OpProfile::default() });
            op.cycles += row.cycles;
            op.tiles = op.tiles.max(row.tiles);
            for (sum, amount) in [
                (&mut op.exchange_bytes, row.exchange_bytes),
                (&mut op.flops, row.flops),
                (&mut exchange_bytes, row.exchange_bytes),
                (&mut flops, row.flops),
                (&mut link_bytes, traffic.link_bytes.saturating_mul(runs)),
                (&mut host_bytes, traffic.host_bytes.saturating_mul(runs)),
            ] {
                *sum = amount.saturating_add(*sum);
            }
            steps.push(row);
        }
        let busy: Vec<_> = ipus.iter().map(|cycles| cycles.total).collect();
        for (busy, clock) in ipus.iter_mut().zip(&tally.clocks) {
            *busy += Cycles::new(0, 0, clock.unwrap_or(0).saturating_sub(busy.total), 0, 0);
        }
        let last_to_finish =
            ipus.iter().copied().min_by_key(|cycles| Reverse(cycles.total)).unwrap_or_default();
        let host = ipus.iter().map(|cycles| cycles.host).max().unwrap_or(0);
        let memory = self.allocation.memory.clone();
        let waiting = |busy: u64| last_to_finish.total.saturating_sub(busy);
        let of_ipu = |(ipu, (cycles, busy)): (usize, (Cycles, u64))| {
            let tiles = ipu * self.target.tiles_per_ipu..(ipu + 1) * self.target.tiles_per_ipu;
            let fullest_tile = tiles.min_by_key(|&tile| Reverse(memory.tiles[tile].total)).unwrap_or(0);
            IpuProfile {
                cycles,
                busy,
                waiting: waiting(busy),
                fullest_tile,
                memory: memory.tiles[fullest_tile],
            }
        };
        let ipus = ipus.into_iter().zip(busy).enumerate().map(of_ipu).collect();
        let of_stage = |((ipu, stage), busy): ((usize, usize), u64)| StageProfile {
            name: self.schedule.stage_names[stage].clone(),
            ipu,
            busy,
            waiting: waiting(busy),
            max_tile_bytes: self.allocation.stage_bytes.get(&(ipu, stage)).copied().unwrap_or(0),
        };
        Profile {
            stages: stages.into_iter().map(of_stage).collect(),
            format: FORMAT,
            target: self.target.clone(),
            fits: memory.max_tile_bytes <= memory.tile_bytes,
            tiles_used: self.allocation.tiles_used,
            cycles: Cycles { host, ..last_to_finish },
            device_seconds: last_to_finish.total as f64 / (self.target.clock_mhz * 1e6),
            exchange_bytes,
            link_bytes,
            host_bytes,
            flops,
            memory,
            ipus,
            ops: ops.into_values().collect(),
            steps,
            notes: tally.notes.clone(),
        }
    }
}
