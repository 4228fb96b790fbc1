//! The stand-in CUDA driver of `tests/rig/`, and processes that run on it.
#![allow(dead_code)] // Each test binary uses a part.

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// The folder that holds `libcuda.so` and `libnvrtc.so.13`, brought up to date once a process.
pub fn folder() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| build("libcuda.so").parent().unwrap().to_owned());
    &FOLDER
}

/// Brings the rig and one of its files up to date, and returns that file's path.
pub fn build(file: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("rig");
    std::fs::create_dir_all(&folder).unwrap();
    let lock = File::create(folder.join("lock")).unwrap();
    lock.lock().unwrap();
    let mut make = Command::new("make");
    make.args(["-j2", "-C", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/rig"), "all"]).arg(folder.join(file));
    let output = make.arg(format!("OUT={}", folder.display())).env_remove("MAKEFLAGS").output().unwrap();
    assert!(output.status.success(), "cannot build the rig:\n{}", String::from_utf8_lossy(&output.stderr));
    folder.join(file)
}

/// The variables that put a process on the rig, with all its devices.
pub fn environment() -> Vec<(&'static str, OsString)> {
    let inherited = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let search_path = [folder().to_owned()].into_iter().chain(std::env::split_paths(&inherited));
    vec![
        ("LD_LIBRARY_PATH", std::env::join_paths(search_path.filter(|path| path.is_absolute())).unwrap()),
        ("FARSIDE_CACHE_DIR", folder().join("cache").into()),
        ("FARSIDE_GPU", "cuda".into()),
        ("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7".into()),
        ("NCCL_SOCKET_IFNAME", "lo".into()),
    ]
}

/// The flags for a program that runs with [`sanitized`].
pub const SANITIZERS: [&str; 3] = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"];

/// The further variables that have the library's kernels compiled with [`SANITIZERS`] too.
pub fn sanitized() -> [(&'static str, OsString); 3] {
    [
        ("RIG_FLAGS", SANITIZERS.join(" ").into()),
        ("FARSIDE_CACHE_DIR", folder().join("cache/sanitized").into()),
        // Fibers share a thread, and so would share its stack of frames that have returned.
        ("ASAN_OPTIONS", "detect_leaks=0:detect_stack_use_after_return=0".into()),
    ]
}

/// Runs `body` on the rig with these further variables. See [`in_child`].
#[track_caller]
pub fn run(variables: &[(&str, &str)], body: impl FnOnce()) {
    in_child(&format!("{variables:?}"), |child| child.envs(environment()).envs(variables.iter().copied()), body);
}

/// Runs `body` in a child process that `prepare` sets up, for five minutes at most.
///
/// The child runs the calling test from its start, and in it only the call with this place and
/// `case` does anything. So code outside the bodies must be harmless to repeat.
#[track_caller]
pub fn in_child(case: &str, prepare: impl FnOnce(&mut Command) -> &mut Command, body: impl FnOnce()) {
    const DONE: &str = "the child's part is done";
    let case = format!("{} {case}", std::panic::Location::caller());
    if let Ok(wanted) = std::env::var("RIG_CASE") {
        if wanted == case {
            body();
            println!("{DONE}");
            std::process::exit(0);
        }
        return;
    }
    let test = std::thread::current().name().expect("call this on the test's own thread").to_owned();
    let mut child = Command::new("timeout");
    child.args(["--signal=KILL", "300"]).arg(std::env::current_exe().unwrap());
    child.args([&test, "--exact", "--include-ignored", "--nocapture"]).env("RIG_CASE", &case);
    let scratch = tempfile::tempdir().unwrap();
    let output = prepare(child.env("TMPDIR", scratch.path())).output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && out.contains(DONE), "{case} ended with {}:\n{out}{err}", output.status);
    print!("{out}{err}");
}
