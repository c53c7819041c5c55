//! The `popsim` command. This is the only crate that prints.
#![forbid(unsafe_code)]

mod commands;
mod console;
mod files;
mod fit;
mod flags;
mod interrupt;
mod report;
mod summary;
mod trainer;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use commands::{check, demo, generate, ir, run, sparse, targets, train};

/// Runs and trains ONNX models on a simulated Graphcore IPU: what they compute, whether they fit, and where the cycles go.
#[derive(Parser)]
#[command(
    version,
    args_override_self = true,
    after_help = "Exit status: 0 done; 1 a fault while running, or a failed case; 2 bad usage or input; 3 does not fit; 130 interrupted."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Train a small classifier on built-in data, with no download
    Demo(demo::Args),
    /// Compute a model's outputs and summarise its profile
    Run(run::RunArgs),
    /// Compile only: does the model fit, and how many cycles does it take
    Profile(run::CommonArgs),
    /// Train a model's weights on the simulated device
    Train(train::Args),
    /// Generate text with a language model, whose key-value cache stays on the device
    Generate(generate::Args),
    /// Plan and profile a sparse fully-connected layer beside the dense one
    Sparse(sparse::Args),
    /// Show a saved profile, or the difference of two
    Report(commands::report::Args),
    /// Print the IR after any pass, and why patterns declined
    Ir(ir::Args),
    /// Run cases in the ONNX backend-test layout, or folders of them
    Check(check::Args),
    /// List the ONNX operators that are supported
    Operators,
    /// List the targets, or print one as TOML to edit
    Targets(targets::Args),
    /// Print the script that completes commands and flags in a shell
    Completions { shell: clap_complete::Shell },
}

/// A failure of the work itself, which the command has already reported.
#[derive(Debug, thiserror::Error)]
#[error("failed")]
struct Failed;

fn exit_status(error: &anyhow::Error) -> u8 {
    use poplar_sim::Error::{Fault, HostMemory, OutOfMemory};
    match error.downcast_ref() {
        Some(popart_ir::Error::Device(OutOfMemory(_))) => 3,
        Some(popart_ir::Error::Device(Fault { .. } | HostMemory(_))) => 1,
        Some(popart_ir::Error::Diverged { .. }) => 1,
        _ if error.is::<Failed>() => 1,
        _ if error.is::<interrupt::Interrupted>() => interrupt::STATUS,
        _ => 2,
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    console::show_warnings();
    let result = match cli.command {
        Command::Demo(args) => demo::run(&args),
        Command::Run(args) => run::run(&args),
        Command::Profile(args) => run::profile(&args),
        Command::Train(args) => train::run(&args),
        Command::Generate(args) => generate::run(&args),
        Command::Sparse(args) => sparse::run(&args),
        Command::Report(args) => commands::report::run(&args),
        Command::Ir(args) => ir::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Operators => console::print(popart_ir::operator_table().trim_end()),
        Command::Targets(args) => targets::run(&args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "popsim", &mut script);
            console::print(String::from_utf8_lossy(&script).replace('\t', "    ").trim_end())
        }
    };
    result.map_or_else(
        |error| {
            if !error.is::<Failed>() {
                console::error(&error);
            }
            exit_status(&error).into()
        },
        |()| ExitCode::SUCCESS,
    )
}
