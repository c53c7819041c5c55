//! Runs and trains ONNX models on the simulated IPU.
//!
//! A [`Model`] is loaded or made with a [`Builder`]. A [`Session`] imports it as an [`Ir`] with fixed shapes, folds
//! constants, rewrites by [`Patterns`], lowers to the op libraries, and runs the result.
//! A [`TrainingSession`] also differentiates it, and updates its weights on the device.
//!
//! ```
//! use popart_ir::ndarray::array;
//! use popart_ir::{Builder, DType, Session, SessionOptions};
//!
//! let mut builder = Builder::new(13);
//! let x = builder.input("x", DType::F32, &["batch".into(), 2.into()]);
//! let w = builder.initializer("w", array![[1.0_f32], [10.0]]);
//! let y = builder.op("MatMul", [&x, &w]).add();
//! builder.output(&y);
//!
//! let mut session = Session::new(builder.model()?, SessionOptions::default())?;
//! let outputs = session.run(&[("x", array![[1.0_f32, 2.0], [3.0, 4.0]].into())])?;
//! assert_eq!(outputs[0].1.to_array::<f32>()?, array![[21.0], [43.0]].into_dyn());
//! assert!(session.profile().is_some_and(|profile| profile.fits));
//! # Ok::<(), popart_ir::Error>(())
//! ```
#![forbid(unsafe_code)]

// Each module uses only those before it, as `tests/ir/layers.rs` checks.
mod dim;

mod error;

mod limits;

mod files;

mod array;

mod onnx;

mod ir;

mod lower;

mod ops;

mod patterns;

mod model;

mod training;

mod generation;

mod options;

mod passes;

mod session;

mod builder;

pub use array::{Array, ElementType, as_inputs};
pub use builder::{Attribute, Builder, NodeBuilder};
pub use dim::Dim;
pub use error::{Error, Result};
#[doc(hidden)]
pub use files::{check_writable, folder_of, write_whole};
pub use generation::{Generation, LanguageModel, Prompts};
pub use ir::{AnchorKind, GRADIENT_PREFIX, Ir, PatternEvent, Type};
pub use model::{Metadata, Model, Pruning};
pub use onnx::ValueInfo;
#[doc(hidden)]
pub use ops::operator_table;
pub use ops::{AttributeValue, Attributes, GradientOperands, OwnOperator, register_operator};
pub use options::{DataFlow, Pass, SessionOptions, VirtualGraphMode, WeightFormat};
pub use patterns::{Found, OwnPattern, PatternLevel, Patterns, Replacement, Template};
pub use poplar_sim::{
    self, DType, Data, EngineOptions, ExecutorKind, HalfOverflow, Profile, Rounding, Target, half, ndarray,
};
pub use poplin::MatMulOptions;
pub use popops;
pub use session::{
    Attempt, Comparison, Deviation, ErrorGrowth, Evaluation, Fit, GenerationProfile, Generator, Largest,
    Session, Setting, SettingCost, TrainingSession,
};
pub use training::{Loss, Optimizer, Schedule, Training};
