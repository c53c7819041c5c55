//! The project's chores. Run them as `cargo xtask NAME`.
#![forbid(unsafe_code)]
#![allow(clippy::print_stdout)]

mod api;
mod conformance;
mod operators;
mod package;
mod python;
mod shell;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use shell::{built, cargo, root, run, target_dir};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Chore {
    /// Check formatting, lints, documentation and the public API, and run the tests
    Ci,
    /// Check that the API still has what a commit's user docs and examples show
    Api {
        /// [default: the last release, which xtask/api-baseline.txt names]
        baseline: Option<String>,
    },
    /// Write the table in docs/operators.md from the registry
    Operators,
    /// Build and install the wheel, lint all Python and JavaScript, and test the package and the report in Chromium
    Python {
        /// The interpreter of an environment with PyTorch, to compare training with that too
        #[arg(long, value_name = "PYTHON")]
        pytorch: Option<PathBuf>,
    },
    /// Run ONNX cases on both executors
    Conformance {
        /// Folders of cases
        #[arg(required = true)]
        folders: Vec<PathBuf>,
    },
    /// Compare cycles and memory with published measurements
    Fidelity {
        /// The folder of the measurements [default: ../shared/hardware], then --quick, --write or --only TEXT
        #[arg(allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Time the sparse planner and compiler, how costs grow, and then popsim and onnxruntime in alternating rounds
    Bench {
        /// Host threads for both
        #[arg(long, default_value = "2")]
        threads: usize,
        /// Rounds of each workload
        #[arg(long, default_value = "5")]
        rounds: usize,
        /// More folders to measure, each with a `model.onnx` and an `inputs.npz`
        cases: Vec<PathBuf>,
    },
}

fn ci() -> Result<()> {
    // The fuzz targets are a workspace of their own.
    for workspace in [root().to_owned(), root().join("fuzz")] {
        let cargo = |words: &str| {
            run(cargo().args(words.split(' ')).current_dir(&workspace).env("CARGO_TARGET_DIR", target_dir()))
        };
        cargo("fmt --all --check")?;
        cargo("clippy --locked --workspace --all-targets -- --deny warnings")?;
    }
    run(cargo().args(["doc", "--workspace", "--no-deps"]).env("RUSTDOCFLAGS", "--deny warnings"))?;
    run(cargo().args(["test", "--locked", "--workspace"]))?;
    operators::run(false)?;
    for example in [
        "first_graph",
        "own_codelet",
        "build_and_train",
        "own_operator",
        "causal_attention",
        "prune_and_regrow",
    ] {
        run(&mut built(&format!("examples/{example}"))?)?;
    }
    let Some(baseline) = api::find_commit(api::released()) else {
        println!("warning: the API is not checked, since this copy lacks the commit {}", api::released());
        return Ok(());
    };
    api::check(&baseline)
}

fn main() -> Result<()> {
    match Chore::parse() {
        Chore::Ci => ci(),
        Chore::Api { baseline } => {
            let name = baseline.as_deref().unwrap_or(api::released());
            api::check(&api::find_commit(name).with_context(|| format!("git has no commit `{name}`"))?)
        }
        Chore::Operators => operators::run(true),
        Chore::Python { pytorch } => package::check(pytorch.as_deref()),
        Chore::Conformance { folders } => conformance::run(&folders),
        Chore::Fidelity { args } => {
            let has_folder = args.first().is_some_and(|first| !first.starts_with('-'));
            let python = python::environment("shapes", &["onnx"])?();
            let mut fidelity = built("fidelity")?;
            fidelity.args((!has_folder).then_some("../shared/hardware")).args(args);
            run(fidelity.arg("--python").arg(python.get_program()))
        }
        Chore::Bench { threads, rounds, cases } => {
            let python =
                python::with_pytorch("bench", &["onnx", "onnxruntime", "onnxscript", "transformers"])?;
            run(cargo().args(["build", "--release", "--package", "popsim"]))?;
            let target = target_dir();
            let paths = [target.join("release/popsim"), target.join("bench")];
            run(cargo().args(["bench", "--package", "popsparse", "--bench", "planning"]))?;
            run(python().arg("xtask/bench_sparse.py").arg(&paths[0]))?;
            run(python().arg("xtask/bench_growth.py").args(&paths))?;
            // optimum wants its own version of transformers.
            let exporter = python::with_pytorch("export", &["optimum-onnx", "onnxruntime"])?;
            let counts = [threads, rounds].map(|number| number.to_string());
            run(exporter().arg("xtask/bench_generate.py").args(&paths).args(&counts))?;
            run(python()
                .arg("xtask/bench.py")
                .args(paths)
                .args(counts)
                .args(cases.iter().map(std::path::absolute).collect::<Result<Vec<_>, _>>()?))
        }
    }
}
