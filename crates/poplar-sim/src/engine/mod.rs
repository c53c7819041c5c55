//! Runs an executable's programs, on either of two executors.

mod control;
mod fast;
mod launch;
mod remote;
mod strict;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use launch::{Findings, Launch};

use crate::compile::{Compiled, Tally};
use crate::rounding::scramble;
use crate::{
    Data, Error, Executable, HalfOverflow, InstructionSet, Profile, Result, Rounding, Tensor, ensure,
};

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
    instruction_set: InstructionSet,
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

    /// The host's vector instructions. The default is the widest that it has. Results do not depend on it.
    pub fn instruction_set(self, instruction_set: InstructionSet) -> Self {
        Self { instruction_set, ..self }
    }

    /// The seed of stochastic rounding.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The seed that was set, for random numbers that a program draws from a tensor.
    pub fn current_seed(&self) -> u64 {
        self.seed
    }

    /// What half-precision overflow gives. Without this an engine saturates, as the hardware does, and an ONNX session
    /// takes the mode in which its model means what ONNX says.
    pub fn half_overflow(self, half_overflow: HalfOverflow) -> Self {
        Self { half_overflow: Some(half_overflow), ..self }
    }

    /// The overflow mode, if one was set.
    pub fn chosen_half_overflow(&self) -> Option<HalfOverflow> {
        self.half_overflow
    }

    /// Whether a half-precision overflow has been set to give a finite number, or to stop the run.
    pub fn hides_or_traps_overflow(&self) -> bool {
        self.trap || matches!(self.half_overflow, Some(HalfOverflow::Saturate | HalfOverflow::SaturateFinite))
    }

    /// The rounding that was set.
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

/// The memory of every replica, and the steps that change it.
trait Executor: Send {
    /// Carries out a step's transfers within a replica and runs its vertices. Those with the host or Streaming Memory are left
    /// to the engine.
    fn step(&mut self, replica: usize, step: usize, launch: Launch) -> Result<Findings>;

    /// Carries out a step that is a copy, from the memory of one replica to that of another.
    fn copy_across(&mut self, step: usize, sender: usize, receiver: usize) -> Result<()>;

    /// `reader` names the step or host read, for errors.
    fn read(&self, replica: usize, tensor: &Tensor, reader: &str) -> Result<Data>;

    fn write(&mut self, replica: usize, tensor: &Tensor, values: &Data);

    /// Says that `time` has passed.
    fn retire(&mut self, _replica: usize, _time: u32) {}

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
    /// By replica and stream.
    streams: Vec<Vec<VecDeque<Data>>>,
    /// By replica and remote buffer.
    remote: Vec<Vec<Data>>,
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
        let instructions = options.instruction_set;
        ensure!(
            instructions.is_available(),
            format!("instruction set `{instructions}`"),
            "is not one that this host has"
        );
        let compiled = executable.compiled;
        let pool = (options.threads > 0)
            .then(|| rayon::ThreadPoolBuilder::new().num_threads(options.threads).build());
        let pool = pool.transpose().map_err(|error| Error::invalid("threads", error))?.map(Arc::new);
        let load = || -> Result<Box<dyn Executor>> {
            Ok(match options.executor {
                ExecutorKind::Fast => Box::new(fast::Fast::new(compiled.clone(), options)?),
                ExecutorKind::Strict => Box::new(strict::Strict::new(compiled.clone())?),
            })
        };
        let mut executor = pool.as_ref().map_or_else(load, |pool| pool.install(load))?;
        for replica in 0..compiled.replicas {
            for index in &compiled.host.replica_indices {
                executor.write(replica, index, &Data::scalar(replica as u32));
            }
        }
        Ok(Self {
            options,
            executor,
            pool,
            streams: vec![vec![VecDeque::new(); compiled.host.streams.len()]; compiled.replicas],
            remote: vec![
                compiled.host.remote.values().map(|info| info.first_values.clone()).collect();
                compiled.replicas
            ],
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
        let replicas = Vec::from_iter(0..compiled.replicas);
        // Entering the pool once is several times cheaper than entering it for each step.
        let result = match self.pool.clone() {
            Some(pool) => pool.install(|| self.flow(&compiled, flow, &replicas)),
            None => rayon::scope(|_| self.flow(&compiled, flow, &replicas)),
        };
        if result.is_err() {
            self.streams.iter_mut().flatten().for_each(VecDeque::clear);
        }
        result
    }

    /// Starts the random numbers afresh from the options' seed and `stream`. What follows then depends on no earlier run.
    #[doc(alias = "setSeed")]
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

    /// Clears the flag of [`first_overflow`](Self::first_overflow).
    pub fn clear_overflow(&mut self) {
        self.first_overflow = None;
    }

    /// The bytes that tiles have received from other tiles, in all runs. Only the strict executor moves any.
    pub fn bytes_moved(&self) -> Option<u64> {
        self.executor.bytes_moved()
    }

    /// Queues one item on an input stream of the first replica.
    #[doc(alias = "connectStream")]
    pub fn feed(&mut self, stream: &str, item: impl Into<Data>) -> Result<()> {
        self.feed_replica(0, stream, item)
    }

    /// As [`feed`](Self::feed), for any replica. Each has its own queues.
    pub fn feed_replica(&mut self, replica: usize, stream: &str, item: impl Into<Data>) -> Result<()> {
        self.check_replica(replica)?;
        let (number, info) = self.stream(stream, true)?;
        let item = item.into();
        item.check_fills(info.dtype, &info.shape, format!("stream `{stream}`"))?;
        self.streams[replica][number].push_back(item);
        Ok(())
    }

    /// Takes the items that the first replica has put on an output stream, oldest first.
    pub fn drain(&mut self, stream: &str) -> Result<Vec<Data>> {
        self.drain_replica(0, stream)
    }

    /// As [`drain`](Self::drain), for any replica.
    pub fn drain_replica(&mut self, replica: usize, stream: &str) -> Result<Vec<Data>> {
        self.check_replica(replica)?;
        let number = self.stream(stream, false)?.0;
        Ok(self.streams[replica][number].drain(..).collect())
    }

    /// Reads the tensor that [`Graph::create_host_read`](crate::Graph::create_host_read) named, in the first replica.
    #[doc(alias = "readTensor")]
    pub fn read(&self, name: &str) -> Result<Data> {
        self.read_replica(0, name)
    }

    /// As [`read`](Self::read), for any replica.
    pub fn read_replica(&self, replica: usize, name: &str) -> Result<Data> {
        self.check_replica(replica)?;
        let place = format!("host read `{name}`");
        let tensor =
            self.compiled.host.reads.get(name).ok_or_else(|| Error::invalid(&place, "does not exist"))?;
        self.executor
            .read(replica, tensor, &place)
            .map_err(|error| in_replica(error, &self.compiled, replica))
    }

    /// Writes the tensor that [`Graph::create_host_write`](crate::Graph::create_host_write) named, in every replica.
    #[doc(alias = "writeTensor")]
    pub fn write(&mut self, name: &str, values: impl Into<Data>) -> Result<()> {
        self.write_to(0..self.compiled.replicas, name, &values.into())
    }

    /// As [`write`](Self::write), in one replica alone.
    pub fn write_replica(&mut self, replica: usize, name: &str, values: impl Into<Data>) -> Result<()> {
        self.check_replica(replica)?;
        self.write_to(replica..replica + 1, name, &values.into())
    }

    /// Receives the title and values of each printed tensor, from each replica in turn. By default they are logged with `tracing`.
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

    fn check_replica(&self, replica: usize) -> Result<()> {
        let count = self.compiled.replicas;
        ensure!(replica < count, format!("replica {replica}"), "does not exist: the graph has {count}");
        Ok(())
    }

    fn write_to(&mut self, replicas: Range<usize>, name: &str, values: &Data) -> Result<()> {
        let place = format!("host write `{name}`");
        let tensor =
            self.compiled.host.writes.get(name).ok_or_else(|| Error::invalid(&place, "does not exist"))?;
        values.check_fills(tensor.dtype(), tensor.shape(), place)?;
        replicas.for_each(|replica| self.executor.write(replica, tensor, values));
        Ok(())
    }
}

/// Executors count a replica's tiles from 0. This names the tile of a fault among those of the whole target.
fn in_replica(mut error: Error, compiled: &Compiled, replica: usize) -> Error {
    if let Error::Fault { tile, .. } = &mut error {
        *tile += replica * compiled.target.tiles();
    }
    error
}
