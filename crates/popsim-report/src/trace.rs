//! The timeline in the Chrome trace format.

use poplar_sim::{Event, Profile};
use serde_json::{Value, json};

const TRACKS: [&str; 3] = ["nodes", "steps", "phases"];

/// The timeline as JSON that Perfetto and `chrome://tracing` open. Each IPU is a process, with a track for nodes, one
/// for steps, and one for compute, exchange, sync, link, remote and waiting.
pub fn trace(profile: &Profile) -> String {
    // Viewers keep whole nanoseconds, and drop slices that overlap. So both ends are rounded, rather than the length.
    let nanoseconds = |cycle: u64| (cycle as f64 * 1e3 / profile.target.clock_mhz).round();
    let slice = |ipu: usize, track: usize, name: &str, category: &str, [start, end]: [u64; 2]| {
        let [ts, dur] = [nanoseconds(start), nanoseconds(end) - nanoseconds(start)].map(|time| time / 1e3);
        json!({
            "ph": "X", "pid": ipu, "tid": track + 1, "name": name, "cat": category, "ts": ts, "dur": dur,
            "args": { "cycles": end.saturating_sub(start) },
        })
    };
    let working = |event: &Event| {
        [event.start.saturating_add(event.waiting), event.start.saturating_add(event.cycles())]
    };

    let mut events: Vec<Value> = Vec::new();
    for ipu in 0..profile.ipus.len() {
        events.push(json!({ "ph": "M", "pid": ipu, "name": "process_name", "args": { "name": format!("IPU {ipu}") } }));
        events.extend(TRACKS.iter().zip(1..).map(|(name, track)| {
            json!({ "ph": "M", "pid": ipu, "tid": track, "name": "thread_name", "args": { "name": name } })
        }));
    }
    let op_of = |event: &Event| profile.steps.get(event.step).map(|step| step.op);
    for run in profile.timeline.chunk_by(|a, b| (a.ipu, op_of(a), 0) == (b.ipu, op_of(b), b.waiting)) {
        // A profile's fields can be edited.
        let (ipu, Some(op)) = (run[0].ipu, op_of(&run[0]).and_then(|op| profile.ops.get(op))) else {
            continue;
        };
        let mut node =
            slice(ipu, 0, &op.name, "node", [working(&run[0])[0], working(&run[run.len() - 1])[1]]);
        (node["args"]["kind"], node["args"]["plans"]) = (json!(op.kind), json!(op.plans));
        events.push(node);
        for event in run {
            let row = &profile.steps[event.step];
            let mut step = slice(ipu, 1, &row.name, "step", working(event));
            (step["args"]["balance"], step["args"]["merged"]) = (json!(row.balance), json!(event.merged));
            events.push(step);
            let &Event { waiting, sync, exchange, link, remote, compute, .. } = event;
            let mut start = event.start;
            let phases = [
                ("waiting", waiting),
                ("sync", sync),
                ("exchange", exchange),
                ("link", link),
                ("remote", remote),
                ("compute", compute),
            ];
            for (name, cycles) in phases.into_iter().filter(|&(_, cycles)| cycles > 0) {
                let end = start.saturating_add(cycles);
                events.push(slice(ipu, 2, name, name, [start, end]));
                start = end;
            }
        }
    }
    let about =
        json!({ "title": profile.title, "clock_mhz": profile.target.clock_mhz, "notes": profile.notes });
    json!({ "traceEvents": events, "displayTimeUnit": "ns", "otherData": about }).to_string()
}
