//! The compiler: a row of passes from a graph and its programs to an [`Executable`].
//!
//! `schedule` turns programs into steps, and `planner` plans each distinct one: `operands` resolves its views,
//! `placement` finds what must move, and `verify` checks its writes. `traffic` and `exchange` fold its `transfers` into
//! cycles, with what tiles `relay` and `arrange` on the way, and `cost` adds those of its vertices.
//! After `liveness`, `code` decides which steps share theirs, and `allocate` lays out each tile in its `regions`.
//! All this is done once, for one replica; only `meetings` and `io_tiles` see all. A `tally` follows a run, or the `path`
//! that is assumed for one, with a `clock` for each IPU, and `timeline`, `tensors` and `summary` make a profile of it.

mod allocate;
mod arrange;
mod clock;
mod code;
mod cost;
mod exchange;
mod flow;
mod fullest;
mod io_tiles;
mod liveness;
mod meetings;
mod occupancy;
mod operands;
mod pack;
mod path;
mod placement;
mod planner;
mod regions;
mod relay;
mod schedule;
mod step;
mod summary;
mod tally;
mod tensors;
mod timeline;
mod traffic;
mod transfers;
mod verify;

use std::sync::{Arc, OnceLock};

use allocate::{Addresses, Allocation, Contents};
pub(crate) use cost::compute_cycles;
pub(crate) use flow::{Flow, Visit, stretches};
pub(crate) use liveness::{Lifetime, Liveness};
pub(crate) use operands::{Operand, Operands};
pub(crate) use pack::{Packing, Request, pack};
pub(crate) use placement::{Address, Place};
pub(crate) use schedule::Schedule;
pub(crate) use step::{Action, Plan, Step, StepView};
pub(crate) use tally::{StepRun, Tally};
pub(crate) use transfers::{Direction, Transfer, for_each_transfer};

use crate::graph::{Descriptions, Host, Variables};
use crate::{Error, Graph, Profile, Program, Result, Sparsity, Target, ensure};

/// Options of [`Graph::compile_with`].
#[derive(Clone, Copy, Debug, Default)]
pub struct CompileOptions {
    allow_out_of_memory: bool,
}

impl CompileOptions {
    /// Lets a program that does not fit compile and run all the same. Its profile says that it does not fit.
    pub fn allow_out_of_memory(mut self, allow: bool) -> Self {
        self.allow_out_of_memory = allow;
        self
    }
}

/// Compiled programs, which an [`Engine`](crate::Engine) can run. It holds no element storage, and cloning is cheap.
#[derive(Clone)]
pub struct Executable {
    pub(crate) compiled: Arc<Compiled>,
    profile: Arc<Profile>,
}

pub(crate) struct Compiled {
    /// One replica's, as is everything below.
    pub target: Target,
    pub replicas: usize,
    pub variables: Variables,
    pub host: Host,
    pub schedule: Schedule,
    pub liveness: Liveness,
    pub allocation: Allocation,
    pub descriptions: Descriptions,
    sparsity: OnceLock<Sparsity>,
    addresses: OnceLock<Addresses>,
}

impl Compiled {
    /// The IPUs of all replicas together.
    fn all_ipus(&self) -> usize {
        self.replicas * self.target.ipus
    }

    /// Each IPU, and then the I/O tiles of each if it has any.
    fn lanes(&self) -> usize {
        self.all_ipus() * (1 + usize::from(self.target.io_tiles > 0))
    }

    pub(crate) fn addresses(&self) -> &Addresses {
        let Self { target, variables, schedule, liveness, allocation, .. } = self;
        self.addresses.get_or_init(|| {
            Addresses::new(Contents { target, variables, schedule, liveness }, &allocation.memory)
        })
    }
}

impl Graph {
    /// Compiles `programs` for the whole target. An engine runs them by their position in this list.
    #[doc(alias = "compileGraph")]
    pub fn compile(&self, programs: &[Program]) -> Result<Executable> {
        self.compile_with(programs, CompileOptions::default())
    }

    /// As [`compile`](Self::compile), with options.
    pub fn compile_with(&self, programs: &[Program], options: CompileOptions) -> Result<Executable> {
        ensure!(!programs.is_empty(), "compile", "needs at least one program");
        let target = self.target().clone();
        let state = self.state();
        let mut variables = state.variables.clone();
        let host = state.host.clone();
        let sets = state.compute_sets.clone();
        let descriptions = state.descriptions.clone();
        drop(state);

        verify::every_element_is_mapped(&variables)?;
        let mut schedule = Schedule::new(&target, self.replicas(), &mut variables, &host, &sets, programs)?;
        let liveness = Liveness::new(&variables, &host, &schedule);
        let code = code::lay_down(&target, &variables, &liveness, &mut schedule);
        let contents =
            Contents { target: &target, variables: &variables, schedule: &schedule, liveness: &liveness };
        let allocation = Allocation::new(contents, code, &host);
        let compiled = Compiled {
            target,
            replicas: self.replicas(),
            variables,
            host,
            schedule,
            liveness,
            allocation,
            descriptions,
            sparsity: OnceLock::new(),
            addresses: OnceLock::new(),
        };
        let profile = compiled.profile(&Tally::predict(&compiled, 0));
        tracing::debug!(steps = compiled.schedule.steps.len(), cycles = profile.cycles.total, "compiled");
        if !profile.fits && !options.allow_out_of_memory {
            return Err(Error::OutOfMemory(Box::new(profile)));
        }
        Ok(Executable { compiled: Arc::new(compiled), profile: Arc::new(profile) })
    }
}

impl Executable {
    /// The profile of one run of the first program.
    ///
    /// With no data to go on, it counts a while loop once, or as often as
    /// [expected](Program::repeat_while_expecting), and takes the costliest branch. It has notes that say so.
    /// [`Engine::profile`](crate::Engine::profile) has what really ran.
    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    /// Gives every later profile its [`sparsity`](Profile::sparsity), unless it has one.
    pub fn note_sparsity(&mut self, sparsity: Sparsity) {
        Arc::make_mut(&mut self.profile).sparsity =
            Some(self.compiled.sparsity.get_or_init(|| sparsity).clone());
    }

    /// As [`profile`](Self::profile), for any of the programs.
    pub fn profile_of(&self, program: usize) -> Result<Profile> {
        self.compiled.schedule.program(program)?;
        Ok(self.compiled.profile(&Tally::predict(&self.compiled, program)))
    }
}

impl std::fmt::Debug for Executable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Executable").field("cycles", &self.profile.cycles).finish_non_exhaustive()
    }
}
