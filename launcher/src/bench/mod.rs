//! `farside bench`: checks and times collectives through the NCCL ABI, beside another library if asked.
//!
//! The command starts copies of itself as ranks (`sweep`), and sums up the rows that they leave.

pub mod all;
mod case;
mod choice;
mod contenders;
mod data;
mod floor;
mod gpu;
mod host;
mod measure;
mod meeting;
mod nccl;
mod options;
mod report;
mod sweep;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;

use farside::{Error, Result};
use nix::sys::memfd::{MFdFlags, memfd_create};

pub use case::name;
pub use contenders::prepare_environment;
pub use options::Arguments;
pub use report::Row;

use crate::run::{Launch, supervise};
use crate::{say, tree};

/// The source of the kernels that fill and check buffers.
pub const KERNELS: &str = "#include \"farside/bench.hpp\"\n";

/// How often a run's ranks are started again, after the case that ended them.
const RESTARTS: usize = 3;

/// The statuses of an error, the watchdog and a crash. Others come from a user who has had enough.
const MISHAPS: [u8; 5] = [1, 124, 128 + libc::SIGABRT as u8, 128 + libc::SIGBUS as u8, 128 + libc::SIGSEGV as u8];

pub fn main(arguments: Arguments) -> Result<u8> {
    let ours = tree::library("libnccl.so.2")?;
    if let Some(rows) = &arguments.rows {
        return sweep::run(&arguments, &ours, rows).map(|()| 0);
    }
    farside::settings::ALL.iter().try_for_each(|entry| entry.check())?;
    let create =
        |path: &std::path::PathBuf| File::create(path).map_err(Error::cannot(format!("write {}", path.display())));
    let json = arguments.json.as_ref().map(create).transpose()?;
    let program = std::env::current_exe().map_err(Error::cannot("find the farside command"))?;
    // The ranks inherit this file.
    let rows = memfd_create("rows", MFdFlags::empty()).map_err(Error::cannot("make a file for the results"))?;
    let rows_path = format!("/proc/self/fd/{}", rows.as_raw_fd());
    let read = || -> Result<Vec<Row>> {
        let text = std::fs::read_to_string(&rows_path).map_err(Error::cannot("read the results"))?;
        Ok(text.lines().map_while(|line| serde_json::from_str(line).ok()).collect())
    };
    let most_ranks = arguments.ranks().iter().copied().max().unwrap_or(1);
    supervise(arguments.placement.mps.wanted(most_ranks), |supervisor| {
        // Rows from before a failure are still worth having.
        let (mut status, mut rows) = (0, Vec::new());
        'runs: for (index, run) in arguments.runs().into_iter().enumerate() {
            let first = rows.len();
            for _ in 0..=RESTARTS {
                let before = rows.len();
                let command = || {
                    let mut command = Command::new(&program);
                    command.args(["bench", "--rows", &rows_path, &format!("--run={index}")]);
                    command.arg(format!("--skip={}", before - first)).args(std::env::args_os().skip(2));
                    command
                };
                let launch = Launch { command: &command, ranks: Some(run.ranks), bind: !arguments.placement.no_bind };
                let ended = launch.run(supervisor)?;
                (status, rows) = (status.max(ended), read()?);
                if ended != 0 && (rows.is_empty() || !MISHAPS.contains(&ended)) {
                    break 'runs;
                }
                if rows[before..].last().is_none_or(|row| row.failure.is_none()) {
                    break;
                }
            }
        }
        if let Some(file) = json {
            serde_json::to_writer_pretty(std::io::BufWriter::new(file), &rows)
                .map_err(Error::cannot("write the JSON file"))?;
        }
        if !rows.is_empty() {
            say(format_args!(
                "{}{}\n{}",
                report::summary(&rows),
                report::distances(&rows),
                report::verdict(&rows, status)
            ))?;
        }
        Ok(if status == 0 { u8::from(rows.iter().any(Row::is_wrong)) } else { status })
    })
}
