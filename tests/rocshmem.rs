//! rocSHMEM programs, built for the CPU and run on the stand-in driver: on one node, across several, and going wrong.

#[path = "common/rig.rs"]
mod rig;
#[path = "common/shapes.rs"]
mod shapes;
#[path = "common/tree.rs"]
mod tree;

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use farside::api::pe::Pe;
use farside::bootstrap::UniqueId;
use farside::gpu::{self, Unit};
use farside::world::{Health, Place, World};
use farside::{Error, Rank};

/// Compiles HIP source for the CPU, with waves of `wave` lanes.
fn compile(source: &str, wave: u32, more: &[&str]) -> PathBuf {
    let name = format!("{}-{wave}-{}", Path::new(source).file_stem().unwrap().display(), more.len());
    let output = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let mut command = Command::new(compiler());
    command.args(["-Wall", "-Wextra", "-Werror", &format!("-DFARSIDE_HOST_WAVE={wave}"), source]).args(more);
    command.arg("-I").arg(tree::root().join("include")).arg("-L").arg(tree::root().join("lib"));
    command.arg(format!("-Wl,-rpath,{}", tree::root().join("lib").display()));
    tree::succeed(command.arg("-lrocshmem").arg("-o").arg(&output).current_dir(tree::repository()));
    output
}

/// A script that stands in for nvcc and hipcc.
fn compiler() -> &'static Path {
    static SCRIPT: LazyLock<PathBuf> = LazyLock::new(|| {
        let (path, rig) = (Path::new(env!("CARGO_TARGET_TMPDIR")).join("rigcc"), rig::folder().display());
        let script = format!(
            "#!/bin/sh\nfor word; do shift; case $word in -arch=*|-O3) ;; *) set -- \"$@\" \"$word\";; esac; done\n\
             exec c++ -std=c++17 -O1 -fno-strict-aliasing -I'{}/tests/device/rig' -x c++ \"$@\" -L'{rig}' -lcuda\n",
            tree::repository().display()
        );
        let draft = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap().into_temp_path();
        // A child writes it, so that no fork of another test holds it open for writing when it is run.
        tree::succeed(Command::new("sh").args(["-c", "printf %s \"$0\" >\"$1\"", &script]).arg(&draft));
        std::fs::set_permissions(&draft, PermissionsExt::from_mode(0o755)).unwrap();
        draft.persist(&path).unwrap();
        path
    });
    &SCRIPT
}

/// The `farside` command on the rig, for five minutes at most.
fn farside() -> Command {
    let mut command = Command::new("timeout");
    command.arg("300").arg(tree::root().join("bin/farside")).envs(rig::environment()).env("ROCSHMEM_HEAP_SIZE", "16M");
    command
}

/// A job with a PE for each letter of `nodes`, on the node that the letter names. The program's arguments may follow.
fn job(nodes: &str, program: &Path) -> Command {
    let script = format!("FARSIDE_HOST_ID=$(echo {nodes} | cut -c$((FARSIDE_RANK + 1))) exec \"$0\" \"$@\"");
    let mut command = farside();
    command.args(["run", "--no-bind", "--mps=never", "-n", &nodes.len().to_string(), "sh", "-c", &script]).arg(program);
    command
}

/// A job of `program` in each shape.
fn spread(program: &Path) -> [Command; shapes::SPREAD.len()] {
    shapes::SPREAD.map(|(pes, per_node, transport)| {
        let mut job = job(&(0..pes).map(|pe| (pe / per_node).to_string()).collect::<String>(), program);
        job.env("FARSIDE_TRANSPORT", transport);
        job
    })
}

static CHECKS: LazyLock<PathBuf> = LazyLock::new(|| compile("tests/device/checks.cu", 32, &[]));
static FAULTS: LazyLock<PathBuf> = LazyLock::new(|| compile("tests/device/faults.cu", 32, &["-lnccl"]));

#[track_caller]
fn assert_checks_pass(job: &mut Command, rounds: u32) {
    assert_eq!(tree::succeed(job.arg(rounds.to_string())), "12 checks passed\n");
}

#[test]
fn device_calls_work_on_one_node() {
    assert_checks_pass(&mut job("a", &CHECKS), 3);
    assert_checks_pass(&mut job("aaa", &CHECKS), 18);
}

#[test]
fn device_calls_work_with_waves_of_64() {
    let checks = compile("tests/device/checks.cu", 64, &[]);
    assert_checks_pass(job("aa", &checks).env("RIG_WAVE", "64"), 18);
    assert_checks_pass(job("ab", &checks).env("RIG_WAVE", "64"), 9);
}

#[test]
fn device_calls_work_across_nodes() {
    assert_checks_pass(&mut job("abaa", &CHECKS), 9);
}

#[test]
fn a_kernels_reduction_can_be_the_first_call_across_two_hosts() {
    let sums = tree::succeed(job("aabb", &FAULTS).arg("sum-first").env("FARSIDE_TRANSPORT", "tcp"));
    assert_eq!(sums + &tree::succeed(job("aabb", &FAULTS).arg("sum-first")), "4006\n".repeat(8));
}

#[test]
fn a_waiting_kernel_gets_its_data_while_it_fills_the_gpu_or_its_host_holds_up_the_driver() {
    for (scene, full) in [("hold-up", "0"), ("hold-up", "1"), ("full", "1")] {
        assert_eq!(tree::succeed(job("ab", &FAULTS).args([scene, "1"]).env("RIG_FULL", full)), "done\n".repeat(2));
    }
}

#[test]
#[ignore = "compiles with sanitizers"]
fn sanitizers_find_nothing_in_device_calls() {
    let checks = compile("tests/device/checks.cu", 32, &rig::SANITIZERS);
    for nodes in ["aaa", "aba"] {
        assert_checks_pass(job(nodes, &checks).envs(rig::sanitized()), 3);
    }
}

#[test]
fn device_calls_work_without_peer_access_and_on_a_heap_in_host_memory() {
    assert_checks_pass(job("aa", &CHECKS).env("RIG_PEERS", "none"), 3);
    assert_checks_pass(job("aa", &CHECKS).env("FARSIDE_HEAP_MEMORY", "host"), 3);
}

#[test]
#[ignore = "starts many processes"]
fn barriers_take_several_steps_in_a_large_team() {
    assert_checks_pass(&mut job(&"a".repeat(18), &CHECKS), 2);
}

fn assert_host_calls_pass<const N: usize>(jobs: impl Fn(&Path) -> [Command; N]) {
    static BUILT: LazyLock<[PathBuf; 2]> = LazyLock::new(|| {
        let library = "tests/device/library.cu";
        [compile("tests/device/host.cu", 32, &[library]), compile(library, 32, &["-shared", "-fPIC"])]
    });
    for mut job in jobs(&BUILT[0]) {
        assert_eq!(tree::succeed(job.arg(&BUILT[1])), "the host's calls passed\n");
    }
}

#[test]
fn host_and_stream_calls_work_on_one_node_and_across_nodes() {
    assert_host_calls_pass(|host| ["aaa", "abacb"].map(|nodes| job(nodes, host)));
}

fn assert_examples_pass<const N: usize>(jobs: impl Fn(&Path) -> [Command; N]) {
    static BUILT: LazyLock<[PathBuf; 5]> = LazyLock::new(|| {
        let names = ["ring", "halo", "experts", "matmul", "with_nccl"];
        names.map(|name| compile(&format!("examples/kernels/{name}.cu"), 32, &["-lnccl"]))
    });
    for mut job in BUILT.iter().flat_map(|example| jobs(example)) {
        let printed = tree::succeed(job.arg("3"));
        assert!(printed.contains("both right") || printed.contains("PE 1 has the message of PE 0"), "{printed}");
    }
}

#[test]
fn the_examples_get_right_results() {
    assert_examples_pass(|example| ["aaa", "ab"].map(|nodes| job(nodes, example)));
}

#[test]
#[ignore = "starts many processes"]
fn device_calls_host_calls_and_examples_work_over_tcp_and_across_nodes() {
    spread(&CHECKS).iter_mut().for_each(|job| assert_checks_pass(job, 3));
    assert_host_calls_pass(spread);
    assert_examples_pass(spread);
}

#[test]
fn farside_check_compiles_its_kernels_at_run_time() {
    let report = tree::succeed(farside().args(["check", "-n", "2", "--rounds", "3", "--mps=never"]));
    assert!(report.ends_with("12 of 12 checks passed on 2 PEs.\n") && report.contains("Stand-in"), "{report}");
}

#[test]
fn nvidia_peers_over_pcie_leave_atomics_to_the_hosts() {
    for (pcie, agent) in [("0", "the GPUs' own"), ("1", "applied by each owner's host")] {
        let check = ["check", "-n", "3", "--rounds", "3", "--mps=never"];
        let report = tree::succeed(farside().args(check).env("RIG_PCIE", pcie));
        assert!(report.contains(&format!("atomics are {agent}")), "{report}");
    }
}

#[test]
fn the_kernel_benchmark_checks_and_times_every_call() {
    let (folder, mut command) = (tempfile::tempdir().unwrap(), farside());
    command.args("bench all --faces rocshmem --transports mapped -n 2 --largest 8 --alone --mps never".split(' '));
    let report = tree::succeed(command.arg("--compiler").arg(compiler()).arg("--out").arg(folder.path()));
    assert!(report.ends_with("All 36 cells were right on every rank.\n") && !report.contains("floor:"), "{report}");
}

/// The status of a scene of `faults.cu`, and all that it printed.
fn play(job: &mut Command) -> (Option<i32>, String) {
    let output = job.output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(!printed.contains("has returned"), "{printed}");
    (output.status.code(), printed)
}

#[test]
fn running_out_gives_the_failure_value_and_names_the_variable() {
    let limits = [("ROCSHMEM_MAX_NUM_TEAMS", "2"), ("ROCSHMEM_MAX_NUM_CONTEXTS", "2")];
    let (status, printed) = play(job("aa", &FAULTS).arg("run-out").envs(limits));
    assert_eq!(status, Some(0), "{printed}");
    for message in [
        "the symmetric heap (16 MiB) has 4 MiB free, 8 MiB asked: raise ROCSHMEM_HEAP_SIZE",
        "all 2 teams are in use: destroy one, or raise ROCSHMEM_MAX_NUM_TEAMS",
        "all 2 contexts were in use: raise ROCSHMEM_MAX_NUM_CONTEXTS",
    ] {
        assert!(printed.contains(message), "{printed}");
    }
}

#[test]
fn a_wrong_call_ends_the_job_with_its_cause() {
    for (scene, message) in [
        ("kernel-pe", "PE 1: in a kernel: there is no PE 2 in a team of 2"),
        ("kernel-address", "are not in the symmetric heap"),
        ("kernel-team", "PE 1: in a kernel: 0x0 is not a team of this PE"),
        ("host-pe", "PE 1: a put: there is no PE -1 in a team of 2"),
        ("host-address", "PE 1: an atomic: the 4 bytes at"),
        ("stream-source", "PE 1: a put: the GPU cannot reach"),
        ("sizes-differ", "every PE must pass the same size and alignment, not (1000, 128) on rank 0"),
        ("early-destroy", "destroyed the communicator before collective number 1"),
        ("double-free", "it was never allocated, or is freed"),
        ("no-init", "rocshmem_init has not been called"),
        ("old-layout", "rebuild them with its headers"),
    ] {
        let (status, printed) = play(job("aa", &FAULTS).arg(scene));
        assert!(status == Some(1) && printed.contains(message), "{scene} ended with {status:?}:\n{printed}");
    }
}

#[test]
fn a_kernel_that_waits_for_a_dead_pe_ends_the_job_naming_it() {
    for nodes in ["aa", "ab"] {
        let (status, printed) = play(job(nodes, &FAULTS).arg("vanish"));
        assert!(status == Some(1) && printed.contains("PE 0: the job ends: rank 1 ("), "{status:?}: {printed}");
    }
}

/// For a scene that waits until its input is closed.
#[track_caller]
fn assert_reported_and_finished(scene: &[&str], words: &str) {
    let mut command = job("aa", &FAULTS);
    command.args(scene).env("FARSIDE_STALL_TIMEOUT", "200ms").stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let (mut errors, mut text) = (BufReader::new(child.stderr.take().unwrap()), String::new());
    while !text.contains(words) {
        assert!(errors.read_line(&mut text).unwrap() > 0, "{text}");
    }
    drop(child.stdin.take());
    text += &std::io::read_to_string(errors).unwrap();
    assert!(child.wait().unwrap().success(), "{text}");
}

#[test]
fn a_pe_that_is_missing_from_a_kernels_barrier_is_named_and_the_job_then_finishes() {
    assert_reported_and_finished(&["late-kernel"], "step 2 of kernels' collectives among ranks 0-1; missing: rank 0\n");
}

#[test]
fn a_wait_for_a_variable_in_a_kernel_or_a_stream_is_reported_and_the_job_then_finishes() {
    for scene in [&["late-write"][..], &["late-write", "in a stream"]] {
        assert_reported_and_finished(scene, "s on the GPU for a peer's write to a variable\n");
    }
}

#[test]
fn global_exit_ends_every_pe_with_its_status() {
    assert_eq!(play(job("aa", &FAULTS).arg("kernel-exit")).0, Some(7));
    let (status, printed) = play(job("ab", &FAULTS).arg("host-exit"));
    assert_eq!((status, printed.trim()), (Some(0), "last words"));
}

#[test]
fn a_unique_id_starts_pes_with_and_without_a_gpu() {
    for gpu in ["cuda", "none"] {
        let folder = tempfile::tempdir().unwrap();
        tree::succeed(job("aa", &FAULTS).arg("by-id").arg(folder.path().join("id")).env("FARSIDE_GPU", gpu));
    }
}

#[test]
fn the_inner_layer_s_wait_returns_false_when_the_world_fails() {
    const KERNEL: &str = r#"#include "farside/state.hpp"
        struct Argument { const farside::State* state; };
        FARSIDE_KERNEL(1) two_waits(Argument argument) {
          int* words = reinterpret_cast<int*>(argument.state->heap);
          for (int i = 0; i < 2; i++) words[1 + i] = 10 + farside::wait_until(argument.state, words, farside::Compare::Equal, i);
        }"#;
    rig::run(&[("FARSIDE_HEAP_SIZE", "1M")], || {
        let gpu = gpu::runtime().unwrap().unwrap().open(0).unwrap();
        let world = World::join(&UniqueId::alone(), Rank(0), 1, Place::Gpu(gpu.clone()), Health::new()).unwrap();
        let (pe, stream) = (Pe::new(&world).unwrap(), gpu.stream().unwrap());
        let kernel = gpu.load(&[Unit { source: KERNEL.into(), entry: "two_waits" }]).unwrap()[0];
        let state = pe.state().unwrap();
        // SAFETY: that is the kernel's argument, and the PE outlives it.
        unsafe { gpu.launch(&kernel, 1, 1, &state.home.0.to_ne_bytes(), stream.raw()).unwrap() };
        world.health().fail(Error::Timeout("the test has waited enough".into()));
        stream.synchronize().unwrap();
        assert_eq!([4, 8].map(|offset| pe.peek(state.heap.0 + offset, 4).unwrap()), [11, 10]);
    });
}

#[test]
fn the_manual_shows_the_kernel_of_an_example() {
    let (_, rest) = include_str!("../docs/kernels.md").split_once("```cpp\n").unwrap();
    let (kernel, _) = rest.split_once("```").unwrap();
    assert!(include_str!("../examples/kernels/ring.cu").contains(kernel), "ring.cu lacks:\n{kernel}");
}
