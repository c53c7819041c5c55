//! Adds the steps of a run up into a profile.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;

use super::timeline::timeline;
use super::{Action, Compiled, Tally};
use crate::graph::Description;
use crate::profile::{FORMAT, mean_waiting};
use crate::{Cycles, IpuProfile, Memory, OpProfile, Profile, StageProfile, StepProfile};

fn balance([busy, available]: [f64; 2]) -> Option<f64> {
    (available > 0.0).then(|| busy / available)
}

impl Compiled {
    /// What each lane of the whole target spends on all runs of a step.
    fn cycles_by_ipu(&self, tally: &Tally, step: usize) -> BTreeMap<usize, Cycles> {
        let replica_ipus = self.target.ipus;
        let mut by_ipu = BTreeMap::<usize, Cycles>::new();
        let mut add = |ipu: usize, cycles: Cycles| {
            *by_ipu.entry(ipu).or_default() +=
                cycles.times(tally.runs(step, ipu / replica_ipus % self.replicas));
        };
        for phase in self.schedule.steps[step].phases() {
            for meeting in &phase.meetings {
                meeting.lanes.iter().for_each(|&lane| add(lane, meeting.cycles));
            }
            for first in (0..self.all_ipus()).step_by(replica_ipus) {
                phase.cycles.iter().for_each(|(ipu, &cycles)| add(first + ipu, cycles));
            }
        }
        for (&(_, ipu), &added) in tally.added.range((step, 0)..(step + 1, 0)) {
            *by_ipu.entry(ipu).or_default() += Cycles::computing(added);
        }
        by_ipu
    }

    pub(crate) fn profile(&self, tally: &Tally) -> Profile {
        let mut ipus = vec![Cycles::default(); self.all_ipus()];
        let mut hidden_host = vec![0_u64; self.all_ipus()];
        let (mut steps, mut ops) = (Vec::new(), IndexMap::<&str, OpProfile>::new());
        let mut stages = BTreeMap::<_, u64>::new();
        let [mut exchange_bytes, mut link_bytes, mut host_bytes, mut flops, mut half_flops, mut fp8_flops] =
            [0; 6];
        // Each step's position among those listed, and for each op its tiles' busy and available cycles.
        let mut rows = vec![None; self.schedule.steps.len()];
        let mut op_usage = Vec::<[f64; 2]>::new();
        for (number, step) in self.schedule.steps.iter().enumerate() {
            let by_replica = || (0..self.replicas).map(|replica| tally.runs(number, replica));
            let runs = by_replica().fold(0, u64::saturating_add);
            if runs == 0 || matches!(step.action, Action::WriteUndef(_)) {
                continue;
            }
            let by_ipu = self.cycles_by_ipu(tally, number);
            let is_hidden = self.target.io_tiles > 0 && step.plan.is_all_on_io_tiles(&self.target);
            for (&ipu, cycles) in by_ipu.range(..self.all_ipus()) {
                ipus[ipu] += *cycles;
                hidden_host[ipu] = hidden_host[ipu].saturating_add(if is_hidden { cycles.host } else { 0 });
                if let Some(stage) = step.stage {
                    let busy = stages.entry((ipu, stage)).or_default();
                    *busy = busy.saturating_add(cycles.total);
                }
            }
            let traffic = &step.plan.traffic;
            let name = step.label.outermost();
            let entry = ops.entry(name);
            let slowest: f64 = step.work.phase.cycles.values().map(|cycles| cycles.compute as f64).sum();
            let usage = [step.work.summed_cycles as f64, slowest * self.target.tiles_per_ipu as f64];
            let row = StepProfile {
                name: step.label.to_string(),
                op: entry.index(),
                first_round: self.schedule.first_rounds.get(&number).copied(),
                balance: balance(usage),
                runs: by_replica().max().unwrap_or(0),
                cycles: by_ipu
                    .into_values()
                    .max_by_key(|cycles| (cycles.total, cycles.host))
                    .unwrap_or_default(),
                exchange_bytes: traffic.exchange_bytes.saturating_mul(runs),
                flops: step.work.flops.saturating_mul(runs),
                vertices: step.work.vertices * self.replicas,
                tiles: step.work.tiles * self.replicas,
            };
            let op = entry.or_insert_with(|| {
                op_usage.push([0.0; 2]);
                let Description { kind, plans, .. } =
                    self.descriptions.get(name).cloned().unwrap_or_default();
                OpProfile {
                    name: name.into(),
                    kind,
                    plans: plans.into_iter().collect(),
                    ..OpProfile::default()
                }
            });
            op_usage[row.op] = [0, 1].map(|part| op_usage[row.op][part] + usage[part] * runs as f64);
            op.balance = balance(op_usage[row.op]);
            op.cycles += row.cycles;
            op.tiles = op.tiles.max(row.tiles);
            for (sum, amount) in [
                (&mut op.exchange_bytes, row.exchange_bytes),
                (&mut op.flops, row.flops),
                (&mut exchange_bytes, row.exchange_bytes),
                (&mut flops, row.flops),
                (&mut half_flops, step.work.half_flops.saturating_mul(runs)),
                (&mut fp8_flops, step.work.fp8_flops.saturating_mul(runs)),
                (&mut link_bytes, traffic.link_bytes.saturating_mul(runs)),
                (&mut host_bytes, traffic.host_bytes.saturating_mul(runs)),
            ] {
                *sum = amount.saturating_add(*sum);
            }
            rows[number] = Some(steps.len());
            steps.push(row);
        }
        let critical_path = tally.clocks.critical_path();
        let host = ipus.iter().map(|cycles| cycles.host).max().unwrap_or(0);
        let exposed = |(cycles, hidden): (&Cycles, u64)| cycles.host - hidden.min(critical_path.total);
        let exposed_host = ipus.iter().zip(hidden_host).map(exposed).max().unwrap_or(0);
        let seconds = |cycles: u64| cycles as f64 / (self.target.clock_mhz * 1e6);
        let moments = self.schedule.timeline.iter().map(|step| rows[(*step)?]).collect();
        let memory = Memory { moments, ..self.allocation.memory.clone() }.replicated(self.replicas);
        let target = self.target.clone().with_ipus(self.all_ipus());
        let cut_short = "the run is so long that the timeline has only its beginning".to_owned();
        let main_type = Profile::type_of_most(flops, half_flops, fp8_flops);
        let waiting = |busy: u64| critical_path.total.saturating_sub(busy);
        let of_ipu = |(ipu, cycles): (usize, Cycles)| {
            let tiles = ipu * self.target.tiles_per_ipu..(ipu + 1) * self.target.tiles_per_ipu;
            let fullest_tile = tiles.min_by_key(|&tile| Reverse(memory.tiles[tile].total)).unwrap_or(0);
            IpuProfile {
                cycles: Cycles { waiting: waiting(cycles.total), ..cycles },
                end: tally.clocks.of(ipu).total,
                busy: cycles.total,
                waiting: waiting(cycles.total),
                fullest_tile,
                memory: memory.tiles[fullest_tile],
            }
        };
        let ipus: Vec<_> = ipus.into_iter().enumerate().map(of_ipu).collect();
        let of_stage = |((ipu, stage), busy): ((usize, usize), u64)| StageProfile {
            name: self.schedule.stage_names[stage].clone(),
            ipu,
            busy,
            waiting: waiting(busy),
            max_tile_bytes: self
                .allocation
                .stage_bytes
                .get(&(ipu % self.target.ipus, stage))
                .copied()
                .unwrap_or(0),
        };
        let stated = self.descriptions.values().flat_map(|description| &description.assumptions);
        let assumptions = BTreeSet::from_iter(stated).into_iter().chain(&tally.notes);
        Profile {
            stages: stages.into_iter().map(of_stage).collect(),
            format: FORMAT,
            title: String::new(),
            settings: self.descriptions.get("").map(|whole| whole.settings.clone()).unwrap_or_default(),
            fits: memory.fits(&target),
            fit_is_close: memory.is_close(),
            tiles_used: self.allocation.tiles_used * self.replicas,
            cycles: Cycles { waiting: mean_waiting(&ipus), host, ..critical_path },
            device_seconds: seconds(critical_path.total),
            host_seconds: seconds(exposed_host),
            exchange_bytes,
            link_bytes,
            host_bytes,
            flops,
            half_flops,
            fp8_flops,
            peak_flops_per_second: target.peak_flops_per_second(main_type),
            target,
            memory,
            ipus,
            ops: ops.into_values().collect(),
            steps,
            timeline: timeline(self, tally, &rows, critical_path.total),
            losses: Vec::new(),
            evaluations: Vec::new(),
            sparsity: self.sparsity.get().cloned(),
            notes: assumptions.cloned().chain(tally.order.is_cut_short.then_some(cut_short)).collect(),
        }
    }
}
