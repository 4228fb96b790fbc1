//! The `farside` command: reads the command line and hands over to a subcommand.

mod bench;
mod compile;
mod info;
mod kernels;
mod plan;
mod run;
mod status;
mod topology;
mod tree;
mod tune;
mod words;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use farside::{Error, Result};

/// One-sided communication and collectives on a symmetric host or GPU heap
#[derive(Parser)]
#[command(name = "farside", version)]
enum Command {
    /// Start a program's ranks on this node
    Run(run::Arguments),
    /// Say what was found on this node, why anything was not, and what is set
    Info(info::Arguments),
    /// Say what the ranks of running jobs are doing, and who waits for whom
    Status(status::Arguments),
    /// Check and time collectives, beside another NCCL if asked
    #[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
    Bench {
        #[command(subcommand)]
        all: Option<bench::all::Command>,
        #[command(flatten)]
        arguments: Box<bench::Arguments>,
    },
    /// Time the plans of each collective on this node, and write the tuning table that later runs use
    Tune(tune::Arguments),
    /// Test ordering, atomics and collectives inside kernels on this node's GPUs, and print a report
    Check(kernels::check::Arguments),
    /// Print the plan for a collective on a described cluster, check it, and simulate its time
    Plan(plan::Arguments),
    /// Compile the library's kernels ahead of their first use, for this node's GPUs or for others
    Compile(compile::Arguments),
}

fn main() -> ExitCode {
    // The command's own worlds are no part of the job that is being traced.
    farside::events::mute();
    let status = match Command::parse() {
        Command::Run(arguments) => run::main(arguments),
        Command::Info(arguments) => info::main(arguments),
        Command::Status(arguments) => status::main(arguments),
        Command::Bench { all: Some(command), .. } => bench::all::main(command),
        Command::Bench { arguments, .. } => bench::main(*arguments),
        Command::Compile(arguments) => compile::main(arguments),
        Command::Tune(arguments) => tune::main(arguments),
        Command::Check(arguments) => kernels::check::main(arguments),
        Command::Plan(arguments) => plan::main(arguments),
    };
    ExitCode::from(status.unwrap_or_else(|error| {
        _ = writeln!(std::io::stderr(), "farside: {error}");
        1
    }))
}

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone.
fn say(line: std::fmt::Arguments) -> Result<()> {
    writeln!(std::io::stdout(), "{line}").map_err(Error::cannot("write the output"))
}
