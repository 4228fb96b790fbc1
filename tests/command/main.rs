//! The `farside` command, used as a user would: from the built tree.

mod bench;
mod bench_all;
mod info;
mod mps;
mod plan;
#[path = "../common/rig.rs"]
mod rig;
mod run;
#[path = "../common/time.rs"]
mod time;
mod topology;
#[path = "../common/tree.rs"]
mod tree;

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// `farside` with these space-separated arguments.
fn farside(arguments: &str) -> Command {
    let mut command = tree::farside();
    command.args(arguments.split_whitespace());
    command
}

/// `farside run OPTIONS sh -c SCRIPT`.
fn script(options: &str, script: &str) -> Command {
    let mut command = farside(&format!("run {options} sh -c"));
    command.arg(script);
    command
}

/// The status and standard error of a command.
fn outcome(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    (output.status.code().unwrap(), String::from_utf8_lossy(&output.stderr).into_owned())
}

#[track_caller]
fn assert_fails(command: &mut Command, status: i32, words: &[&str]) {
    let (found, errors) = outcome(command);
    assert!(found == status && words.iter().all(|word| errors.contains(word)), "{command:?} gave {found}: {errors}");
}

fn sorted_lines(command: &mut Command) -> Vec<String> {
    let mut lines: Vec<_> = tree::succeed(command).lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

/// Starts a command and reads its first `lines` lines. Its output stays open.
fn start(command: &mut Command, lines: usize) -> (Child, Vec<String>) {
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let read = BufReader::new(child.stdout.as_mut().unwrap()).lines().take(lines).map(Result::unwrap).collect();
    (child, read)
}

fn send(child: &Child, signal: Signal) {
    kill(Pid::from_raw(child.id() as i32), signal).unwrap();
}

/// A process's state letter; `None` once it has ended.
fn state(pid: &str) -> Option<char> {
    let stat = std::fs::read_to_string(Path::new("/proc").join(pid).join("stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|&state| state != 'Z')
}

#[track_caller]
fn eventually(what: &str, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(200), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
