//! Runs the benchmark's jobs one at a time, out of sight and for a limited time, and shows the progress.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

pub struct Runner {
    /// For programs and their output. It is removed afterwards.
    pub folder: PathBuf,
    /// This command.
    pub farside: PathBuf,
    limit: Duration,
    bar: ProgressBar,
}

impl Runner {
    pub fn new(folder: PathBuf, farside: PathBuf, limit: Duration, stages: usize) -> Self {
        let style = ProgressStyle::with_template("[{elapsed}] {pos}/{len} {prefix}: {wide_msg}");
        let bar = ProgressBar::new(stages as u64).with_style(style.expect("the template is valid"));
        Self { folder, farside, limit, bar }
    }

    /// Starts the next stage. Without a terminal, each stage has a line.
    pub fn stage(&self, name: String) {
        self.bar.inc(1);
        if self.bar.is_hidden() {
            let (at, stages) = (self.bar.position(), self.bar.length().unwrap_or(0));
            eprintln!("[{}s] {at}/{stages} {name}", self.bar.elapsed().as_secs());
        }
        self.bar.set_prefix(name);
    }

    pub fn show(&self, message: String) {
        self.bar.set_message(message);
    }

    /// How long the job took, or why it failed. `command` must end its ranks on SIGTERM.
    pub fn run(&self, command: &mut Command) -> Result<Duration, String> {
        let (log, program) = (self.folder.join("log"), command.get_program().display().to_string());
        let file = File::create(&log).map_err(|cause| format!("cannot write {}: {cause}", log.display()))?;
        let start = Instant::now();
        let child = file.try_clone().and_then(|copy| command.stdin(Stdio::null()).stdout(copy).stderr(file).spawn());
        let mut child = child.map_err(|cause| format!("cannot start {program}: {cause}"))?;
        let (pid, (ended, end)) = (Pid::from_raw(child.id() as i32), mpsc::channel());
        std::thread::spawn(move || ended.send((child.wait(), start.elapsed())));
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            let first = signal == Signal::SIGTERM;
            match end.recv_timeout(if first { self.limit } else { Duration::from_secs(10) }) {
                Ok((Ok(status), time)) if first && status.success() => return Ok(time),
                Ok(_) if first => return Err(last_words(&log)),
                Err(RecvTimeoutError::Timeout) => _ = kill(pid, signal),
                _ => break,
            }
        }
        Err(format!("a job had not ended after {:?}: if it is only slow, raise --timeout", self.limit))
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// The end of a log, on one line.
pub fn last_words(log: &Path) -> String {
    let text = String::from_utf8_lossy(&std::fs::read(log).unwrap_or_default()).into_owned();
    let lines = Vec::from_iter(text.lines().map(str::trim).filter(|line| line.contains(char::is_alphabetic)));
    lines[lines.len().saturating_sub(4)..].join(" / ").chars().take(800).collect()
}
