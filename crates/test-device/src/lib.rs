//! "Build, run, read back" in one call, for tests. Every run uses both executors and compares them.
//!
//! These helpers panic where a test should fail.
#![forbid(unsafe_code)]

mod values;

use poplar_sim::{
    CompileOptions, Cx, Data, Engine, EngineOptions, ExecutorKind, Graph, Part, Profile, Program, Result,
    Target, Tensor,
};
use proptest::test_runner::{Config as ProptestConfig, RngSeed};
use rand::RngExt;
pub use values::{assert_close, floats, halves, random, rng};

/// Tile counts that every operation should work on: one, a few, a prime, and a whole chip.
pub const TILE_COUNTS: [usize; 4] = [1, 4, 37, 1472];

/// A graph and one program under test.
pub struct Device {
    /// The graph.
    pub graph: Graph,
    /// The program so far.
    pub program: Program,
    /// Options for both engines.
    pub options: EngineOptions,
    inputs: u64,
    /// Each input stream, and its item for each replica.
    feeds: Vec<(String, Vec<Data>)>,
}

/// What a run gave.
#[derive(Debug)]
pub struct Run {
    /// The values of the tensors that were asked for, in the first replica.
    pub outputs: Vec<Data>,
    /// The same in every replica.
    pub by_replica: Vec<Vec<Data>>,
    /// The profile of the run.
    pub profile: Profile,
}

impl Device {
    /// One `ipu2` with this many tiles.
    pub fn new(tiles: usize) -> Self {
        Self::on(Target::ipu2().with_tiles_per_ipu(tiles))
    }

    /// Any target.
    pub fn on(target: Target) -> Self {
        Self::replicated(target, 1)
    }

    /// So many replicas, which share the IPUs of `target`.
    pub fn replicated(target: Target, replicas: usize) -> Self {
        Self {
            graph: Graph::replicated(target, replicas).unwrap(),
            program: Program::new(),
            options: EngineOptions::default(),
            inputs: 0,
            feeds: Vec::new(),
        }
    }

    /// A context that appends to the program.
    pub fn cx(&mut self) -> Cx<'_> {
        Cx::new(&self.graph, &mut self.program)
    }

    /// A linearly mapped variable that holds `values`.
    pub fn input(&mut self, values: impl Into<Data>) -> Tensor {
        let tensor = self.unmapped_input(values);
        self.graph.map_tensor_linearly(&tensor).unwrap();
        tensor
    }

    /// A variable on one tile that holds `values`.
    pub fn input_on(&mut self, tile: usize, values: impl Into<Data>) -> Tensor {
        let tensor = self.unmapped_input(values);
        self.graph.set_tile_mapping(&tensor, tile).unwrap();
        tensor
    }

    /// A variable that holds `values`, in runs of random lengths on random tiles.
    pub fn scattered_input(&mut self, values: impl Into<Data>) -> Tensor {
        let tensor = self.unmapped_input(values);
        let mut rng = rng(self.inputs);
        let mut parts = Vec::new();
        let mut start = 0;
        while start < tensor.len() {
            let end = tensor.len().min(start + rng.random_range(1..tensor.len() / 100 + 8));
            parts.push((rng.random_range(0..self.graph.tiles()), Part::range(start..end)));
            start = end;
        }
        self.graph.set_tile_parts(&tensor, &parts).unwrap();
        tensor
    }

    /// A variable that holds `values`, for the test to map.
    pub fn unmapped_input(&mut self, values: impl Into<Data>) -> Tensor {
        let values = values.into();
        self.inputs += 1;
        let tensor = self
            .graph
            .add_variable(values.dtype(), values.shape(), &format!("input{}", self.inputs))
            .unwrap();
        self.graph.set_initial_value(&tensor, values).unwrap();
        tensor
    }

    /// Appends a step that gives `tensor` other values in each replica.
    pub fn feed(&mut self, tensor: &Tensor, values_of: impl Fn(usize) -> Data) {
        let name = format!("feed{}", self.feeds.len());
        let stream = self.graph.add_input_stream(&name, tensor.dtype(), tensor.shape()).unwrap();
        self.program.push(Program::copy_from_host(stream, tensor));
        self.feeds.push((name, (0..self.graph.replicas()).map(values_of).collect()));
    }

    /// Runs the program and returns the values of `output`.
    #[track_caller]
    pub fn eval(self, output: &Tensor) -> Data {
        self.run(&[output]).outputs.remove(0)
    }

    /// Runs the program and returns the values of `outputs`.
    #[track_caller]
    pub fn run(self, outputs: &[&Tensor]) -> Run {
        match self.try_run(outputs) {
            Ok(run) => run,
            Err(error) => panic!("{error}"),
        }
    }

    /// As [`run`](Self::run), but returns an error if both executors give it. The program need not fit.
    #[track_caller]
    pub fn try_run(mut self, outputs: &[&Tensor]) -> Result<Run> {
        // Streams, unlike named reads, leave the outputs' lifetimes to the compiler, which tests more of it.
        for (number, output) in outputs.iter().enumerate() {
            let stream = self.graph.add_output_stream(&number.to_string(), output.dtype(), output.shape())?;
            self.program.push(Program::copy_to_host(output, stream));
        }
        let executable =
            self.graph.compile_with(&[self.program], CompileOptions::default().allow_out_of_memory(true))?;
        let run_on = |executor| -> Result<(Run, Option<u64>)> {
            let mut engine = Engine::with_options(executable.clone(), self.options.executor(executor))?;
            for (stream, items) in &self.feeds {
                for (replica, item) in items.iter().enumerate() {
                    engine.feed_replica(replica, stream, item.clone())?;
                }
            }
            engine.run(0)?;
            let outputs_of = |replica: usize| {
                let output =
                    |number: usize| Ok(engine.drain_replica(replica, &number.to_string())?.remove(0));
                (0..outputs.len()).map(output).collect()
            };
            let by_replica: Vec<Vec<_>> =
                (0..self.graph.replicas()).map(outputs_of).collect::<Result<_>>()?;
            let run = Run { outputs: by_replica[0].clone(), by_replica, profile: engine.profile() };
            Ok((run, engine.bytes_moved()))
        };
        match (run_on(ExecutorKind::Fast), run_on(ExecutorKind::Strict)) {
            (Ok((fast, _)), Ok((strict, bytes_moved))) => {
                assert_eq!(fast.by_replica, strict.by_replica, "the executors' values differ");
                assert!(fast.profile == strict.profile, "the executors' profiles differ");
                assert_eq!(
                    bytes_moved,
                    Some(fast.profile.exchange_bytes),
                    "strict moved other bytes than were costed"
                );
                Ok(fast)
            }
            (Err(fast), Err(strict)) => {
                assert_eq!(fast.to_string(), strict.to_string(), "the executors' errors differ");
                Err(fast)
            }
            (Err(error), Ok(_)) => panic!("only the fast executor failed: {error}"),
            (Ok(_), Err(error)) => panic!("only the strict executor failed: {error}"),
        }
    }
}

/// Settings for a property test of `cases` cases that are the same in every run.
pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// The message of the error that `result` must hold.
#[track_caller]
pub fn error_of<T, E: ToString>(result: Result<T, E>) -> String {
    result.err().expect("this should be an error").to_string()
}

/// The manual's programs are tested here, since a published crate cannot include files from outside itself.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/getting-started.md")]
#[doc = include_str!("../../../docs/writing-a-codelet.md")]
struct Manual;
