//! Runs an executable's programs, on either of two executors.

mod fast;
mod launch;
mod strict;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use launch::{Findings, Launch};

use crate::compile::{Action, Compiled, Flow, Tally, Visit, compute_cycles, stretches};
use crate::rounding::scramble;
use crate::{DType, Data, Error, Executable, HalfOverflow, Profile, Result, Rounding, Tensor, ensure};

/// The most host threads that may be asked for.
pub const MAX_THREADS: usize = 1024;

/// How an engine runs programs. Both run the same vertices and give the same bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExecutorKind {
    /// Keeps each variable whole in host memory, and reads operands where they are.
    #[default]
    Fast,
    /// Keeps each tile's memory, carries out every transfer, and refuses to use values that were never written.
    Strict,
}

/// Options of [`Engine::with_options`].
#[derive(Clone, Copy, Debug, Default)]
pub struct EngineOptions {
    executor: ExecutorKind,
    threads: usize,
    seed: u64,
    half_overflow: Option<HalfOverflow>,
    rounding: Rounding,
    trap: bool,
}

impl EngineOptions {
    /// Which executor to use.
    pub fn executor(self, executor: ExecutorKind) -> Self {
        Self { executor, ..self }
    }

    /// How many host threads to use. The default, 0, shares rayon's global pool. Results do not depend on it.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// The seed of stochastic rounding.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The seed that was set, for random numbers that a program draws from a tensor.
    #[doc(hidden)]
    pub fn current_seed(&self) -> u64 {
        self.seed
    }

    /// What half-precision overflow gives. Without this an engine saturates, as the hardware does, and an ONNX session
    /// takes the mode in which its model means what ONNX says.
    pub fn half_overflow(self, half_overflow: HalfOverflow) -> Self {
        Self { half_overflow: Some(half_overflow), ..self }
    }

    /// The overflow mode, if one was set.
    #[doc(hidden)]
    pub fn chosen_half_overflow(&self) -> Option<HalfOverflow> {
        self.half_overflow
    }

    /// The rounding that was set.
    #[doc(hidden)]
    pub fn current_rounding(&self) -> Rounding {
        self.rounding
    }

    /// How results are rounded to half precision.
    #[doc(alias = "enableStochasticRounding")]
    pub fn rounding(self, rounding: Rounding) -> Self {
        Self { rounding, ..self }
    }

    /// Stops with an [`Error::Fault`] at the first vertex that overflows half precision or writes a NaN.
    pub fn trap(self, trap: bool) -> Self {
        Self { trap, ..self }
    }
}

/// The device's memory, and the steps that change it.
trait Executor: Send {
    /// Carries out a step's transfers and runs its vertices. Host transfers are left to the engine.
    fn step(&mut self, step: usize, launch: Launch) -> Result<Findings>;

    /// `reader` names the step or host read, for errors.
    fn read(&self, tensor: &Tensor, reader: &str) -> Result<Data>;

    fn write(&mut self, tensor: &Tensor, values: &Data);

    /// Says that `time` has passed.
    fn retire(&mut self, _time: u32) {}

    fn bytes_moved(&self) -> Option<u64> {
        None
    }
}

type Printer = Box<dyn FnMut(&str, &Data) + Send>;

/// A simulated device with an [`Executable`] loaded on it.
pub struct Engine {
    compiled: Arc<Compiled>,
    options: EngineOptions,
    executor: Box<dyn Executor>,
    pool: Option<Arc<rayon::ThreadPool>>,
    streams: Vec<VecDeque<Data>>,
    printer: Printer,
    random_position: u64,
    tally: Tally,
    first_overflow: Option<String>,
    stop: Arc<AtomicBool>,
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine").field("options", &self.options).finish_non_exhaustive()
    }
}

impl Engine {
    /// Loads `executable` on the fast executor.
    pub fn new(executable: Executable) -> Result<Self> {
        Self::with_options(executable, EngineOptions::default())
    }

    /// Loads `executable`.
    pub fn with_options(executable: Executable, options: EngineOptions) -> Result<Self> {
        ensure!(options.threads <= MAX_THREADS, "threads", "{} is more than {MAX_THREADS}", options.threads);
        let compiled = executable.compiled;
        let mut executor: Box<dyn Executor> = match options.executor {
            ExecutorKind::Fast => Box::new(fast::Fast::new(compiled.clone(), options)?),
            ExecutorKind::Strict => Box::new(strict::Strict::new(compiled.clone())?),
        };
        compiled.host.initial_values.iter().for_each(|(tensor, values)| executor.write(tensor, values));
        let pool = (options.threads > 0)
            .then(|| rayon::ThreadPoolBuilder::new().num_threads(options.threads).build());
        Ok(Self {
            options,
            executor,
            pool: pool.transpose().map_err(|error| Error::invalid("threads", error))?.map(Arc::new),
            streams: vec![VecDeque::new(); compiled.host.streams.len()],
            printer: Box::new(|title, values| tracing::info!("{title}: {values}")),
            random_position: 0,
            tally: Tally::new(&compiled),
            first_overflow: None,
            stop: Arc::default(),
            compiled,
        })
    }

    /// Runs the program at this position among those compiled.
    ///
    /// After an error the engine can still be used. Its streams are emptied, and variables keep what was written.
    pub fn run(&mut self, program: usize) -> Result<()> {
        let compiled = self.compiled.clone();
        let flow = compiled.schedule.program(program)?;
        self.tally = Tally::new(&compiled);
        // Entering the pool once is several times cheaper than entering it for each step.
        let result = match self.pool.clone() {
            Some(pool) => pool.install(|| self.flow(&compiled, flow)),
            None => rayon::scope(|_| self.flow(&compiled, flow)),
        };
        if result.is_err() {
            self.streams.iter_mut().for_each(VecDeque::clear);
        }
        result
    }

    /// Starts the random numbers afresh from the options' seed and `stream`. What follows then depends on no earlier run.
    #[doc(alias = "setSeed")]
    #[doc(hidden)]
    pub fn reseed(&mut self, stream: u64) {
        self.random_position = scramble(stream);
    }

    /// The profile of the last run, with the loop counts, branches and data-dependent cycles that it really had.
    pub fn profile(&self) -> Profile {
        self.compiled.profile(&self.tally)
    }

    /// The first step, in any run, in which a half-precision result was too large. Like the hardware's flag, it is sticky.
    pub fn first_overflow(&self) -> Option<&str> {
        self.first_overflow.as_deref()
    }

    /// The bytes that tiles have received from other tiles, in all runs. Only the strict executor moves any.
    pub fn bytes_moved(&self) -> Option<u64> {
        self.executor.bytes_moved()
    }

    /// Queues one item on an input stream.
    #[doc(alias = "connectStream")]
    pub fn feed(&mut self, stream: &str, item: impl Into<Data>) -> Result<()> {
        let (item, (number, info)) = (item.into(), self.stream(stream, true)?);
        item.check_fills(info.dtype, &info.shape, format!("stream `{stream}`"))?;
        self.streams[number].push_back(item);
        Ok(())
    }

    /// Takes the items that programs have put on an output stream, oldest first.
    pub fn drain(&mut self, stream: &str) -> Result<Vec<Data>> {
        let number = self.stream(stream, false)?.0;
        Ok(self.streams[number].drain(..).collect())
    }

    /// Reads the tensor that [`Graph::create_host_read`](crate::Graph::create_host_read) named.
    #[doc(alias = "readTensor")]
    pub fn read(&self, name: &str) -> Result<Data> {
        let place = format!("host read `{name}`");
        let tensor =
            self.compiled.host.reads.get(name).ok_or_else(|| Error::invalid(&place, "does not exist"))?;
        self.executor.read(tensor, &place)
    }

    /// Writes the tensor that [`Graph::create_host_write`](crate::Graph::create_host_write) named.
    #[doc(alias = "writeTensor")]
    pub fn write(&mut self, name: &str, values: impl Into<Data>) -> Result<()> {
        let (values, place) = (values.into(), format!("host write `{name}`"));
        let tensor =
            self.compiled.host.writes.get(name).ok_or_else(|| Error::invalid(&place, "does not exist"))?;
        values.check_fills(tensor.dtype(), tensor.shape(), place)?;
        self.executor.write(tensor, &values);
        Ok(())
    }

    /// Receives the title and values of each printed tensor. By default they are logged with `tracing`.
    pub fn on_print(&mut self, printer: impl FnMut(&str, &Data) + Send + 'static) {
        self.printer = Box::new(printer);
    }

    /// While `flag` is set, a run ends with [`Error::Stopped`] when a loop would go round again. Any thread may set it.
    pub fn stop_when(&mut self, flag: Arc<AtomicBool>) {
        self.stop = flag;
    }

    fn stream(&self, name: &str, is_input: bool) -> Result<(usize, &crate::graph::StreamInfo)> {
        let found = self.compiled.host.streams.get_full(name).filter(|(.., info)| info.is_input == is_input);
        let kind = if is_input { "input" } else { "output" };
        found
            .map(|(number, _, info)| (number, info))
            .ok_or_else(|| Error::invalid(format!("{kind} stream `{name}`"), "does not exist"))
    }

    fn flow(&mut self, compiled: &Compiled, flow: &Flow) -> Result<()> {
        match flow {
            Flow::Step(visit) => drop(self.visit(compiled, *visit)?),
            Flow::Sequence(flows) => flows.iter().try_for_each(|flow| self.flow(compiled, flow))?,
            Flow::Repeat { count, body, times } => {
                (0..*count).try_for_each(|_| self.iteration(compiled, body))?;
                self.executor.retire(times.end);
            }
            Flow::Pipeline { stages, times } => {
                for (count, running) in stretches(stages) {
                    (0..count)
                        .flat_map(|_| &running)
                        .try_for_each(|stage| self.iteration(compiled, stage))?;
                }
                self.executor.retire(times.end);
            }
            Flow::While { prepare, test, body, times, .. } => {
                self.flow(compiled, prepare)?;
                while self.visit(compiled, *test)? != Some(0) {
                    self.iteration(compiled, body)?;
                    self.flow(compiled, prepare)?;
                }
                self.executor.retire(times.end);
            }
            Flow::Switch { test, arms } => {
                let value = self.visit(compiled, *test)?;
                let chosen = arms.iter().find(|(case, _)| case.is_none() || case.map(i128::from) == value);
                chosen.map_or(Ok(()), |(_, arm)| self.flow(compiled, arm))?;
            }
        }
        Ok(())
    }

    fn iteration(&mut self, compiled: &Compiled, body: &Flow) -> Result<()> {
        if self.stop.load(Ordering::Relaxed) { Err(Error::Stopped) } else { self.flow(compiled, body) }
    }

    /// Runs one step. A test gives the value that it tested.
    fn visit(&mut self, compiled: &Compiled, visit: Visit) -> Result<Option<i128>> {
        let step = &compiled.schedule.steps[visit.step];
        self.random_position = self.random_position.wrapping_add(1);
        let launch = Launch {
            options: self.options,
            seed: scramble(scramble(self.options.seed) ^ self.random_position),
        };
        let Findings { added_cycles: added, overflowed } = self.executor.step(visit.step, launch)?;
        if overflowed && self.first_overflow.is_none() {
            self.first_overflow = Some(step.label.to_string());
        }
        let read = |tensor| self.executor.read(tensor, &step.label.to_string());
        let mut tested = None;
        match &step.action {
            Action::FromHost { stream, to } => {
                let item = self.streams[*stream].pop_front();
                self.executor.write(
                    to,
                    &item.ok_or_else(|| Error::invalid(&step.label, "has no more items; feed it first"))?,
                );
            }
            Action::ToHost { from, stream } => {
                let item = read(from)?.reshape(&compiled.host.streams[*stream].shape)?;
                self.streams[*stream].push_back(item);
            }
            Action::Print { title, tensor } => {
                let values = read(tensor)?;
                (self.printer)(title, &values);
            }
            Action::Test { value, .. } => tested = Some(integer(&read(value)?)),
            Action::Execute(_) | Action::Copy { .. } | Action::WriteUndef(_) => {}
        }
        let computed =
            (!added.is_empty()).then(|| compute_cycles(&compiled.target, &step.action, &added).phase);
        self.tally.record(visit.step, step, computed.as_ref());
        self.executor.retire(visit.time);
        Ok(tested)
    }
}

/// The value of one integer or bool.
fn integer(value: &Data) -> i128 {
    use crate::Element;
    let bytes = value.stored();
    match value.dtype() {
        DType::I8 => i8::from_bytes(bytes).into(),
        DType::I16 => i16::from_bytes(bytes).into(),
        DType::I32 => i32::from_bytes(bytes).into(),
        DType::I64 => i64::from_bytes(bytes).into(),
        DType::U16 => u16::from_bytes(bytes).into(),
        DType::U32 => u32::from_bytes(bytes).into(),
        DType::U64 => u64::from_bytes(bytes).into(),
        _ => bytes[0].into(),
    }
}
