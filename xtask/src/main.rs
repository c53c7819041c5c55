//! The project's chores. Run them as `cargo xtask NAME`.
#![allow(clippy::print_stdout)]

mod conformance;
mod operators;
mod package;
mod python;
mod shell;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use shell::{built, cargo, run};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Chore {
    /// Check formatting, lints and documentation, and run the tests
    Ci,
    /// Write the table in docs/operators.md from the registry
    Operators,
    /// Build and install the wheel, lint all Python and JavaScript, and test the package and the report in Chromium
    Python,
    /// Run ONNX cases on both executors
    Conformance {
        /// Folders of cases
        #[arg(required = true)]
        folders: Vec<PathBuf>,
    },
    /// Compare cycles and memory with published measurements
    Fidelity {
        /// The folder of the measurements [default: ../shared/hardware], then --write or --only TEXT
        #[arg(allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Time the sparse planner and compiler, then popsim and onnxruntime in alternating rounds
    Bench {
        /// Host threads for both
        #[arg(long, default_value = "2")]
        threads: usize,
        /// Rounds of each workload
        #[arg(long, default_value = "5")]
        rounds: usize,
    },
}

fn main() -> Result<()> {
    match Chore::parse() {
        Chore::Ci => {
            run(cargo().args(["fmt", "--all", "--check"]))?;
            run(cargo().args([
                "clippy",
                "--locked",
                "--workspace",
                "--all-targets",
                "--",
                "--deny",
                "warnings",
            ]))?;
            run(cargo().args(["doc", "--workspace", "--no-deps"]).env("RUSTDOCFLAGS", "--deny warnings"))?;
            run(cargo().args(["test", "--workspace"]))?;
            operators::run(false)?;
            ["first_graph", "own_codelet", "build_and_train", "causal_attention"]
                .into_iter()
                .try_for_each(|example| run(&mut built(&format!("examples/{example}"))?))
        }
        Chore::Operators => operators::run(true),
        Chore::Python => package::check(),
        Chore::Conformance { folders } => conformance::run(&folders),
        Chore::Fidelity { args } => {
            let has_folder = args.first().is_some_and(|first| !first.starts_with('-'));
            run(built("fidelity")?.args((!has_folder).then_some("../shared/hardware")).args(args))
        }
        Chore::Bench { threads, rounds } => {
            let python = python::environment("bench", &["numpy", "onnx", "onnxruntime", "huggingface_hub"])?;
            run(cargo().args(["build", "--release", "--package", "popsim"]))?;
            let target = shell::target_dir();
            let paths = [target.join("release/popsim"), target.join("bench")];
            run(cargo().args(["bench", "--package", "popsparse", "--bench", "planning"]))?;
            run(python().arg("xtask/bench_sparse.py").arg(&paths[0]))?;
            run(python()
                .arg("xtask/bench.py")
                .args(paths)
                .args([threads, rounds].map(|number| number.to_string())))
        }
    }
}
