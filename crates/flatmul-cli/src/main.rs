//! The `flatmul` command. Results go to standard output, and progress to standard error.

mod bench;
mod common;
mod devices;
mod explain;
mod generate;
mod problems;
mod test;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Quantized matmul and attention kernels whose results do not depend on the batch.
#[derive(Parser)]
#[command(name = "flatmul", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    common: common::Common,
}

#[derive(Subcommand)]
enum Command {
    /// Run a language model on a prompt
    Generate(generate::Arguments),
    /// Check every kernel that the device can run against the reference
    Test(test::Arguments),
    /// Time products, attention or a model's step
    Bench(bench::Arguments),
    /// Show the plan for a problem, and why each other kernel lost
    Explain(explain::Arguments),
    /// List the devices, and why one is unusable
    Devices,
}

fn main() -> ExitCode {
    let Arguments { command, common } = Arguments::parse();
    let result = match command {
        Command::Generate(arguments) => generate::run(&arguments, &common),
        Command::Test(arguments) => test::run(&arguments, &common),
        Command::Bench(arguments) => bench::run(&arguments, &common),
        Command::Explain(arguments) => explain::run(&arguments, &common),
        Command::Devices => devices::run(&common),
    };
    match result {
        Err(error) if !is_closed_pipe(&error) => {
            // There is nowhere left to report a failure to write this.
            let _ = writeln!(std::io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// Whether the reader of our output has left, as `head` does.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}
