//! Compiles a model for the shapes that it is given, and runs it.

mod inputs;
mod options;

pub use options::SessionOptions;
use poplar_sim::{CompileOptions, Engine, Executable, Graph, Profile, Program};

use crate::ir::{Origin, ValueId};
use crate::lower::Lowering;
use crate::{Array, Ir, Model, Result};

/// A model on a simulated device.
///
/// Shapes are fixed when compiling, as on the device. A session compiles when it is first used, and again whenever
/// the shape of an input changes, or the values of one that decide a shape.
pub struct Session {
    model: Model,
    options: SessionOptions,
    compiled: Option<Compiled>,
    /// Loaded with `compiled`, once values are wanted.
    engine: Option<Engine>,
}

struct Compiled {
    shapes: Vec<Vec<usize>>,
    ir: Ir,
    executable: Executable,
}

impl Session {
    /// A session that has not compiled yet.
    pub fn new(model: Model, options: SessionOptions) -> Result<Self> {
        options.target.validate()?;
        Ok(Self { model, options, compiled: None, engine: None })
    }

    /// The model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The IR that was last compiled.
    pub fn ir(&self) -> Option<&Ir> {
        self.compiled.as_ref().map(|compiled| &compiled.ir)
    }

    /// The profile of one run of what was last compiled.
    pub fn profile(&self) -> Option<Profile> {
        self.compiled.as_ref().map(|compiled| compiled.executable.profile().clone())
    }

    /// The bytes that the strict executor has moved between tiles since it was loaded.
    pub fn bytes_moved(&self) -> Option<u64> {
        self.engine.as_ref()?.bytes_moved()
    }

    /// Compiles, without allocating any element storage. `inputs` may be partial or empty if the options bind
    /// every dimension.
    pub fn compile(&mut self, inputs: &[(&str, Array)]) -> Result<&Profile> {
        let shapes = self.options.input_shapes(&self.model, inputs)?;
        if !self.compiled.as_ref().is_some_and(|compiled| compiled.serves(&shapes, inputs)) {
            (self.compiled, self.engine) = (None, None);
        }
        let compiled = match self.compiled.take() {
            Some(compiled) => compiled,
            None => Compiled::new(&self.model, &self.options, shapes, inputs)?,
        };
        Ok(self.compiled.insert(compiled).executable.profile())
    }

    /// Compiles and loads the device, so that the first run is as fast as later ones.
    pub fn load(&mut self, inputs: &[(&str, Array)]) -> Result<()> {
        self.loaded(inputs).map(drop)
    }

    /// Computes the model's outputs, in its own order and types.
    pub fn run(&mut self, inputs: &[(&str, Array)]) -> Result<Vec<(String, Array)>> {
        let inputs = inputs::in_declared_types(&self.model, inputs)?;
        let (ir, engine) = self.loaded(&inputs)?;
        let fed = streamed_inputs(ir)
            .map(|value| Ok((value, inputs::find(&inputs, &ir[value].name)?.to_device(ir[value].ty.dtype)?)));
        for (value, values) in fed.collect::<Result<Vec<_>>>()? {
            engine.feed(&ir[value].name, values)?;
        }
        engine.run(0)?;
        let output = |(number, output): (usize, &crate::ir::Output)| {
            let values = engine.drain(&output_stream(number, &output.name))?.remove(0);
            Ok((output.name.clone(), Array::from(values).convert(output.element_type)?))
        };
        ir.outputs.iter().enumerate().map(output).collect()
    }

    fn loaded(&mut self, inputs: &[(&str, Array)]) -> Result<(&Ir, &mut Engine)> {
        self.compile(inputs)?;
        let compiled = self.compiled.as_ref().expect("it has just compiled");
        let engine = match self.engine.take() {
            Some(engine) => engine,
            None => Engine::with_options(compiled.executable.clone(), self.options.engine)?,
        };
        Ok((&compiled.ir, self.engine.insert(engine)))
    }
}

/// The inputs that reach the device: all but those that nothing uses or that only decide shapes.
fn streamed_inputs(ir: &Ir) -> impl Iterator<Item = ValueId> {
    ir.value_ids().filter(|&value| matches!(ir[value].origin, Origin::Input) && ir.is_used(value))
}

/// An output may have the name of an input, or of another output.
fn output_stream(number: usize, name: &str) -> String {
    format!("{name} (output {number})")
}

impl Compiled {
    fn new(
        model: &Model,
        options: &SessionOptions,
        shapes: Vec<Vec<usize>>,
        inputs: &[(&str, Array)],
    ) -> Result<Self> {
        let ir = Ir::prepare(model, options, inputs)?;
        if options.target.ipus > 1 {
            tracing::warn!("the model runs on the first of the target's {} IPUs", options.target.ipus);
        }
        let graph = Graph::new(options.target.clone())?.virtual_graph(0..options.target.tiles_per_ipu)?;
        let (mut lowering, mut program) =
            (Lowering::new(&ir, &graph, options.matmul).with_planned_sources(), Program::new());
        for value in streamed_inputs(&ir) {
            let stream = graph.add_input_stream(&ir[value].name, ir[value].ty.dtype, &ir[value].ty.shape)?;
            program.push(Program::copy_from_host(stream, &lowering.tensor(value)?));
        }
        lowering.lower(&ir.schedule(), &mut program)?;
        for (number, output) in ir.outputs.iter().enumerate() {
            let tensor = lowering.tensor(output.value)?;
            let stream = graph.add_output_stream(
                &output_stream(number, &output.name),
                tensor.dtype(),
                tensor.shape(),
            )?;
            program.push(Program::copy_to_host(&tensor, stream));
        }
        let executable = graph.compile_with(
            &[program],
            CompileOptions::default().allow_out_of_memory(options.allow_out_of_memory),
        )?;
        Ok(Self { shapes, ir, executable })
    }

    fn serves(&self, shapes: &[Vec<usize>], inputs: &[(&str, Array)]) -> bool {
        let is_unchanged = |(name, bound): &(String, poplar_sim::Data)| {
            inputs::find(inputs, name)
                .and_then(|array| array.to_device(bound.dtype()))
                .is_ok_and(|values| values == *bound)
        };
        self.shapes == shapes && self.ir.bound_inputs.iter().all(is_unchanged)
    }
}
