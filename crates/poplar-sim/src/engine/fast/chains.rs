//! Finds steps that can run together, block by block, so that what one makes is still in the cache for the next.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::DType;
use crate::compile::{Action, Compiled, Flow, Lifetime, Step};
use crate::field::Access;
use crate::vertices::{Elements, Form, Group, Independence};
use crate::view::{Inverse, Piece, VarId};

/// More passes than this are not put off, since each adds calls for every block.
const MAX_PASSES: u64 = 256;

/// What makes a chain's first result.
#[derive(Clone)]
pub(super) enum Head {
    Alone(usize),
    /// One step makes a stack of partials, and the next adds them up.
    Summed {
        maker: usize,
        sum: usize,
        partials: VarId,
    },
    /// One step clears a stack of partials, some add to it in turn, and the last adds it up. The passes only save their
    /// inputs, and all is computed when the sum is due.
    Accumulated {
        clear: usize,
        passes: Vec<usize>,
        sum: usize,
        partials: VarId,
    },
}

/// An element-wise step or a copy, which reads all of what the step before it wrote.
#[derive(Clone)]
pub(super) struct Follower {
    pub step: usize,
    pub carried: VarId,
    /// Takes the carried variable's elements to the step's own.
    pub inverse: Inverse,
}

#[derive(Clone)]
pub(super) struct Chain {
    pub head: Head,
    pub followers: Vec<Follower>,
    /// Variables that no other step uses. They never leave a thread's buffer.
    pub unseen: Vec<VarId>,
}

impl Chain {
    /// The steps that come one straight after another. The whole chain runs when the first is due.
    pub(super) fn steps(&self) -> Vec<usize> {
        let head = match self.head {
            Head::Alone(step) | Head::Accumulated { sum: step, .. } => vec![step],
            Head::Summed { maker, sum, .. } => vec![maker, sum],
        };
        head.into_iter().chain(self.followers.iter().map(|follower| follower.step)).collect()
    }

    /// The steps that have been put off.
    pub(super) fn earlier_steps(&self) -> Vec<usize> {
        match &self.head {
            Head::Accumulated { clear, passes, .. } => [&[*clear], &passes[..]].concat(),
            _ => Vec::new(),
        }
    }
}

/// A step's only group, if its vertices may be merged.
pub(super) fn mergeable(step: &Step) -> Option<&Group> {
    let [group] = step.action.groups() else { return None };
    (group.may_merge() && step.work.vertices > 0).then_some(group)
}

pub(super) fn elements_of(group: &Group) -> Option<&Elements> {
    if let Independence::Elements(elements) = &group.independence { Some(elements) } else { None }
}

pub(super) fn exist(compiled: &Compiled) -> bool {
    let schedule = &compiled.schedule;
    schedule.timeline.iter().flatten().any(|&step| mergeable(&schedule.steps[step]).is_some())
}

/// A chain for every step whose vertices may be merged. Either all its steps are settled, or none.
pub(super) fn find(compiled: &Compiled, is_settled: &[bool]) -> Vec<Chain> {
    let finder = Finder::new(compiled, is_settled);
    let mut heads = FxHashMap::default();
    finder.sequences.iter().for_each(|sequence| heads.extend(finder.accumulations(sequence)));
    let mut taken = FxHashSet::default();
    for head in heads.values() {
        if let Head::Accumulated { clear, passes, .. } = head {
            taken.extend(passes.iter().chain([clear]));
        }
    }
    let mut reserved = taken.clone();
    reserved.extend(heads.keys());

    let mut chains = Vec::new();
    for &step in compiled.schedule.timeline.iter().flatten() {
        if !taken.insert(step) || mergeable(finder.step(step)).is_none() {
            continue;
        }
        let head = heads.remove(&step).or_else(|| finder.summed(step)).unwrap_or(Head::Alone(step));
        let chain = finder.extend(head, &reserved);
        taken.extend(chain.steps());
        chains.push(chain);
    }
    chains
}

struct Finder<'a> {
    compiled: &'a Compiled,
    /// By step.
    is_settled: &'a [bool],
    /// Each stretch of flows that run one after another.
    sequences: Vec<Vec<&'a Flow>>,
    /// By step, its places on the timeline.
    visits: Vec<usize>,
    /// How often one step comes straight after another.
    successors: FxHashMap<usize, (usize, usize)>,
    /// By variable, how many steps use it.
    users: Vec<usize>,
}

impl<'a> Finder<'a> {
    fn new(compiled: &'a Compiled, is_settled: &'a [bool]) -> Self {
        let schedule = &compiled.schedule;
        let mut visits = vec![0; schedule.steps.len()];
        schedule.timeline.iter().flatten().for_each(|&step| visits[step] += 1);
        let mut users = vec![0; compiled.variables.list.len()];
        schedule.steps.iter().flat_map(|step| &step.vars).for_each(|id| users[id.index as usize] += 1);

        let mut sequences = Vec::new();
        let mut pending: Vec<&Flow> = schedule.programs.iter().collect();
        while let Some(flow) = pending.pop() {
            let sequence = flow.flattened();
            pending.extend(sequence.iter().flat_map(|flow| flow.bodies()));
            sequences.push(sequence);
        }
        let mut successors = FxHashMap::default();
        for two in sequences.iter().flat_map(|sequence| sequence.windows(2)) {
            if let [Flow::Step(first), Flow::Step(second)] = two {
                let (next, count) = successors.entry(first.step).or_insert((second.step, 0));
                *count += usize::from(*next == second.step);
            }
        }
        Self { compiled, is_settled, sequences, visits, successors, users }
    }

    fn step(&self, number: usize) -> &'a Step {
        &self.compiled.schedule.steps[number]
    }

    /// The step that always comes straight after this one, and after no other.
    fn successor(&self, step: usize) -> Option<usize> {
        let &(next, count) = self.successors.get(&step)?;
        let runs_as_often = self.is_settled[step] == self.is_settled[next];
        (runs_as_often && self.visits[step] == count && self.visits[next] == count).then_some(next)
    }

    /// Whether a temporary variable is used by just so many steps.
    fn is_used_by_only(&self, id: VarId, steps: usize) -> bool {
        self.users[id.index as usize] == steps
            && self.compiled.liveness.of_variable(id.index as usize) != Lifetime::Always
    }

    /// The variable that a field is, whole and in order.
    fn plain_variable(&self, group: &Group, field: usize) -> Option<VarId> {
        let (id, piece) = group.tensors[field].only_piece()?;
        (piece == Piece::run(0, 0, self.compiled.variables[id].len)).then_some(id)
    }

    /// The stack that a step adds up.
    fn partials_of(&self, sum: usize) -> Option<VarId> {
        let group = mergeable(self.step(sum))?;
        let is_sum = elements_of(group)?.adds_up
            && group.fields.iter().map(|field| field.access).eq([Access::In, Access::Out])
            && group.tensors[0].len() >= group.tensors[1].len();
        self.plain_variable(group, 0).filter(|_| is_sum)
    }

    /// Whether a step's vertices are blocks that write `partials` in this way, and nothing else.
    fn makes(&self, step: usize, partials: VarId, access: Access) -> bool {
        mergeable(self.step(step)).is_some_and(|group| {
            let writes_them = |field: usize| {
                group.fields[field].access == access && self.plain_variable(group, field) == Some(partials)
            };
            matches!(group.independence, Independence::Blocks(_))
                && group.result_field().is_some_and(writes_them)
        })
    }

    fn summed(&self, maker: usize) -> Option<Head> {
        let sum = self.successor(maker)?;
        let partials = self.partials_of(sum)?;
        let is_apart =
            self.step(sum).action.written_variables().iter().all(|id| !self.step(maker).vars.contains(id));
        (is_apart && self.makes(maker, partials, Access::Out) && self.is_used_by_only(partials, 2))
            .then_some(Head::Summed { maker, sum, partials })
    }

    /// The accumulations that lie wholly in a sequence and its plain loops, by the step that adds each up.
    fn accumulations(&self, sequence: &[&Flow]) -> Vec<(usize, Head)> {
        let mut users = FxHashMap::<VarId, Vec<(usize, u64)>>::default();
        let mut found = Vec::new();
        for flow in sequence {
            let (flows, count) = match flow {
                Flow::Repeat { count, body, .. } => (body.flattened(), *count),
                _ => (vec![*flow], 1),
            };
            for flow in flows {
                let Flow::Step(visit) = flow else { continue };
                if count == 1
                    && let Some(partials) = self.partials_of(visit.step)
                {
                    let earlier = users.remove(&partials).unwrap_or_default();
                    found.extend(
                        self.accumulated(&earlier, visit.step, partials).map(|head| (visit.step, head)),
                    );
                }
                let written = self.step(visit.step).action.written_variables();
                written.into_iter().for_each(|id| users.entry(id).or_default().push((visit.step, count)));
            }
        }
        found
    }

    /// `earlier` has the steps that write the partials, and how often each runs.
    fn accumulated(&self, earlier: &[(usize, u64)], sum: usize, partials: VarId) -> Option<Head> {
        let [(clear, 1), adders @ ..] = earlier else { return None };
        let clearing = mergeable(self.step(*clear)).filter(|group| elements_of(group).is_some())?;
        let variable = &self.compiled.variables[partials];
        let input_bytes = |&(step, count): &(usize, u64)| {
            let group = &self.step(step).action.groups()[0];
            let inputs = group.fields.iter().zip(&group.tensors).filter(|(field, _)| !field.access.writes());
            inputs.map(|(field, tensor)| (tensor.len() * field.dtype.size()) as f64).sum::<f64>()
                * count as f64
        };
        let is_accumulation = clearing.fields.iter().map(|field| field.access).eq([Access::Out])
            && self.plain_variable(clearing, 0) == Some(partials)
            && !adders.is_empty()
            && adders.iter().all(|&(step, count)| count <= MAX_PASSES && self.makes(step, partials, Access::InOut))
            // Two steps in one loop would take turns.
            && adders.iter().filter(|(_, count)| *count > 1).count() <= 1
            && earlier.iter().map(|(step, _)| step).chain([&sum]).all(|&step| self.visits[step] == 1)
            && self.is_used_by_only(partials, earlier.len() + 1)
            // An overflow must be reported by the step in which it happens.
            && variable.dtype != DType::F16
            && adders.iter().map(input_bytes).sum::<f64>() < variable.bytes(variable.len) as f64;
        let passes = adders.iter().flat_map(|&(step, count)| std::iter::repeat_n(step, count as usize));
        is_accumulation.then(|| Head::Accumulated { clear: *clear, passes: passes.collect(), sum, partials })
    }

    fn extend(&self, head: Head, reserved: &FxHashSet<usize>) -> Chain {
        let mut chain = Chain { head, followers: Vec::new(), unseen: Vec::new() };
        let mut steps = chain.steps();
        while let Some(follower) = self.follower(&steps).filter(|follower| !reserved.contains(&follower.step))
        {
            steps.push(follower.step);
            chain.followers.push(follower);
        }
        for id in chain.followers.iter().map(|follower| follower.carried) {
            let users = steps.iter().filter(|&&step| self.step(step).vars.contains(&id)).count();
            if self.is_used_by_only(id, users) {
                chain.unseen.push(id);
            }
        }
        if let Head::Summed { partials, .. } = chain.head {
            chain.unseen.push(partials);
        }
        chain
    }

    fn follower(&self, steps: &[usize]) -> Option<Follower> {
        /// Finding a follower takes time for each step before it.
        const MAX_STEPS: usize = 12;
        let last = *steps.last().filter(|_| steps.len() < MAX_STEPS)?;
        let maker = mergeable(self.step(last))?;
        let (carried, made) = maker.tensors[maker.result_field()?].only_piece()?;
        let len = self.compiled.variables[carried].len;
        (made.len() == len).then_some(())?;

        let number = self.successor(last)?;
        let step = self.step(number);
        let seen = match &step.action {
            Action::Copy { from, rings: None, .. } => from.only_piece()?,
            _ => carried_view(mergeable(step)?, carried)?,
        };
        let inverse = Inverse::of_piece(carried, &seen.1, len).filter(|_| seen.0 == carried)?;

        // Blocks run in any order, so the steps may have nothing else in common that one of them writes.
        let is_apart = |writer: &Step, other: &Step| {
            writer.action.written_variables().iter().all(|id| *id == carried || !other.vars.contains(id))
        };
        let mut earlier = steps.iter().map(|&earlier| self.step(earlier));
        earlier.all(|earlier| is_apart(earlier, step) && is_apart(step, earlier)).then_some(Follower {
            step: number,
            carried,
            inverse,
        })
    }
}

/// The one view through which element-wise vertices read a variable.
fn carried_view(group: &Group, carried: VarId) -> Option<(VarId, Piece)> {
    let forms = &elements_of(group)?.forms;
    let mut view = None;
    for ((tensor, field), form) in group.tensors.iter().zip(&group.fields).zip(forms) {
        if tensor.node().vars().any(|id| id == carried) {
            let own = tensor.only_piece().filter(|_| field.access.reads() && matches!(form, Form::Same))?;
            (*view.get_or_insert_with(|| own.clone()) == own).then_some(())?;
        }
    }
    view
}
