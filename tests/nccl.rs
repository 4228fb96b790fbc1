//! The NCCL face, through the installed headers and libraries. The scenarios are in `tests/nccl/`.

#[path = "operators/mod.rs"]
mod operators;
#[path = "common/reference.rs"]
mod reference;
#[path = "common/rig.rs"]
mod rig;
#[path = "common/shapes.rs"]
mod shapes;
#[path = "nccl/stalls.rs"]
mod stalls;
#[path = "common/tree.rs"]
mod tree;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use farside::device::element::{DataType, Op};

#[derive(Clone, Copy)]
enum On {
    Host,
    Gpu,
}

fn command(program: impl AsRef<std::ffi::OsStr>, on: On) -> Command {
    let mut command = Command::new(program);
    match on {
        On::Host => command.env("NCCL_SOCKET_IFNAME", "lo").env("FARSIDE_GPU", "none"),
        On::Gpu => command.envs(rig::environment()),
    };
    command
}

fn scenario(name: &str, ranks: usize, on: On) -> Command {
    static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
        // Tests run in the repository's root.
        tree::compile(
            "tests/nccl/harness.c",
            &[
                "tests/nccl/collectives.c",
                "tests/nccl/communicators.c",
                "tests/nccl/resources.c",
                "tests/nccl/stalls.c",
                "-lnccl",
                "-ldl",
            ],
        )
    });
    let mut command = command(&*PROGRAM, on);
    command.args([&ranks.to_string(), name]);
    command
}

/// Runs what `command` gives for a number of ranks, in every shape.
fn spread(command: impl Fn(usize) -> Command) {
    for (ranks, per_node, transport) in shapes::SPREAD {
        tree::succeed(command(ranks).env("RANKS_PER_NODE", per_node.to_string()).env("FARSIDE_TRANSPORT", transport));
    }
}

/// A test of each scenario on each kind of rank. `4/2` is four ranks on nodes of two.
macro_rules! scenarios {
    ($($name:ident: $($ranks:literal $(/ $per_node:literal)?),+;)*) => {$(
        mod $name {
            use super::*;

            fn run(on: On) {
                $(
                    let nodes: [(&str, &str); _] = [$(("RANKS_PER_NODE", stringify!($per_node)))?];
                    tree::succeed(scenario(stringify!($name), $ranks, on).envs(nodes));
                )+
            }

            #[test]
            fn on_the_host() {
                run(On::Host);
            }

            #[test]
            fn on_gpus() {
                run(On::Gpu);
            }

            #[test]
            #[ignore = "starts many processes"]
            fn over_tcp_and_across_nodes() {
                for on in [On::Host, On::Gpu] {
                    spread(|ranks| scenario(stringify!($name), ranks, on));
                }
            }
        }
    )*};
}

scenarios! {
    every_collective: 1, 2, 3, 3/2;
    uneven_all_to_all: 1, 4, 3/2;
    groups_nest_and_mix: 1, 3, 2/1;
    windows_and_registered_buffers: 1, 3, 3/2;
    puts_and_signals: 1, 3, 3/2;
    split_orders_by_key: 5, 4/2;
    shrink_then_grow: 3;
    scalable_init_and_finalize: 1, 2;
    non_blocking_calls_return_early: 3;
    one_thread_drives_many_ranks: 1;
    bad_arguments_leave_the_communicator_usable: 2;
    mismatched_counts_are_an_error: 3;
    a_call_that_a_departed_rank_never_made_is_an_error: 3, 2/1;
    a_signal_that_a_departed_rank_never_sent_is_an_error: 2;
    the_others_exchange_messages_after_a_rank_has_left: 3, 3/1;
    abort_ends_a_stuck_call: 3;
    a_revoked_communicator_still_splits: 3;
    communicators_leave_nothing_behind: 2;
    survivors_shrink_after_a_death: 3, 3/1;
    a_forked_child_that_cleans_up_harms_nobody: 2, 3/2;
    stuck_communicators_abort_in_either_order: 3;
}

#[test]
fn a_call_allocates_nothing() {
    tree::succeed(&mut scenario("a_call_allocates_nothing", 2, On::Host));
}

#[test]
fn one_rank_without_memory_fails_a_grouped_init_on_all() {
    tree::succeed(&mut scenario("one_rank_without_memory_fails_a_grouped_init_on_all", 3, On::Host));
}

#[test]
#[ignore = "replays a thousand times"]
fn a_graph_stays_right_over_a_thousand_replays() {
    tree::succeed(scenario("graphs_replay_between_plain_calls", 2, On::Gpu).env("REPLAYS", "1000"));
}

#[test]
#[ignore = "needs valgrind"]
fn valgrind_finds_nothing() {
    let plain = scenario("bad_arguments_leave_the_communicator_usable", 2, On::Host);
    for per_node in ["2", "1"] {
        let mut valgrind = command("valgrind", On::Host);
        valgrind.args(tree::VALGRIND).arg(plain.get_program()).args(plain.get_args()).env("RANKS_PER_NODE", per_node);
        tree::succeed(valgrind.args(["split_orders_by_key", "puts_and_signals", "mismatched_counts_are_an_error"]));
    }
}

#[test]
fn abort_does_not_wait_for_another_communicator() {
    tree::succeed(&mut scenario("abort_does_not_wait_for_another_communicator", 2, On::Gpu));
}

#[test]
fn a_rank_without_memory_fails_a_grouped_init_on_all() {
    tree::succeed(&mut scenario("a_rank_without_memory_fails_a_grouped_init_on_all", 3, On::Gpu));
}

#[test]
fn destroy_does_not_wait_for_a_late_rank() {
    tree::succeed(scenario("destroy_does_not_wait_for_a_late_rank", 3, On::Gpu).env("RANKS_PER_NODE", "2"));
}

#[test]
fn a_replay_that_a_departed_rank_never_made_is_an_error() {
    tree::succeed(&mut scenario("a_replay_that_a_departed_rank_never_made_is_an_error", 2, On::Gpu));
}

#[test]
fn graphs_replay_between_plain_calls() {
    tree::succeed(&mut scenario("graphs_replay_between_plain_calls", 3, On::Gpu));
    tree::succeed(scenario("graphs_replay_between_plain_calls", 2, On::Gpu).env("RANKS_PER_NODE", "1"));
}

#[test]
#[ignore = "starts many processes"]
fn graphs_and_aborts_work_over_tcp_and_across_nodes() {
    spread(|ranks| scenario("graphs_replay_between_plain_calls", ranks, On::Gpu));
    spread(|ranks| scenario("a_replay_that_a_departed_rank_never_made_is_an_error", ranks, On::Gpu));
    spread(|ranks| scenario("abort_does_not_wait_for_another_communicator", ranks, On::Gpu));
}

/// Writes the input of the scenario `reference_bits`, and gives its path.
fn reference_cases(ranks: usize, per_node: usize) -> tempfile::TempPath {
    const COUNT: usize = 333;
    let nodes: Vec<_> = (0..ranks).map(|rank| rank / per_node).collect();
    let mut cases = Vec::new();
    for (&datatype, &op) in DataType::ALL.iter().flat_map(|datatype| Op::ALL.iter().map(move |op| (datatype, op))) {
        let inputs: Vec<_> = (0..ranks).map(|rank| reference::input(datatype, COUNT, rank as u64)).collect();
        let scalars = reference::elements(datatype, &reference::input(datatype, ranks, 99));
        let head = [datatype as usize, op as usize, COUNT, inputs[0].len()];
        cases.extend(head.iter().flat_map(|&number| (number as i32).to_le_bytes()));
        for (scalar, input) in scalars.iter().zip(&inputs) {
            cases.extend(scalar.to_le_bytes().iter().chain(input));
        }
        cases.extend(reference::reduce(datatype, op, &inputs, &nodes, &scalars));
    }
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    std::fs::write(&path, cases).unwrap();
    path
}

#[test]
#[ignore = "compiles with sanitizers"]
fn sanitizers_find_nothing_in_the_kernels_of_collectives() {
    let parts = ["tests/nccl/collectives.c", "tests/nccl/communicators.c", "-lnccl", "-ldl"];
    let program = tree::compile("tests/nccl/harness.c", &[&parts[..], &rig::SANITIZERS].concat());
    for per_node in [3, 2] {
        let (cases, mut command) = (reference_cases(3, per_node), command(&program, On::Gpu));
        command.envs(rig::sanitized()).env("CASES", &cases).env("RANKS_PER_NODE", per_node.to_string());
        command.args(["3", "every_collective", "reference_bits", "uneven_all_to_all", "groups_nest_and_mix"]);
        tree::succeed(command.args([
            "windows_and_registered_buffers",
            "puts_and_signals",
            "mismatched_counts_are_an_error",
        ]));
    }
}

#[test]
fn every_type_and_operation_gives_the_references_bits() {
    for (ranks, per_node) in [(3, 3), (5, 2)] {
        let path = reference_cases(ranks, per_node);
        for on in [On::Host, On::Gpu] {
            tree::succeed(
                scenario("reference_bits", ranks, on).env("CASES", &path).env("RANKS_PER_NODE", per_node.to_string()),
            );
        }
    }
}

fn exported(library: &str) -> BTreeSet<String> {
    let list =
        tree::succeed(Command::new("nm").args(["-Dj", "--defined-only"]).arg(tree::root().join("lib").join(library)));
    list.lines().map(String::from).collect()
}

#[test]
fn both_fronts_export_what_the_header_declares() {
    let header = tree::succeed(Command::new("cc").args(["-E", "-P"]).arg(tree::root().join("include/nccl.h")));
    let before_parentheses = header.split('(').filter_map(|text| text.rsplit(|c: char| !c.is_alphanumeric()).next());
    let declared: BTreeSet<_> = before_parentheses.filter(|name| name.contains("ccl")).map(String::from).collect();
    // nccl.h has 73 functions, nccl_device.h 23 and RCCL 10 more; each has a twin.
    assert_eq!(declared.len(), 2 * (73 + 23 + 10));
    let runtime = exported("libfarside.so");
    for front in ["libnccl.so.2", "librccl.so.1"] {
        let names = exported(front);
        assert_eq!(names.iter().filter(|name| !name.starts_with("_Z")).cloned().collect::<BTreeSet<_>>(), declared);
        assert!(names.is_disjoint(&runtime));
        let dynamic = tree::succeed(Command::new("readelf").arg("-d").arg(tree::root().join("lib").join(front)));
        assert!(dynamic.contains(&format!("soname: [{front}]")) && dynamic.contains("[$ORIGIN]"), "{dynamic}");
    }
}

#[test]
fn the_rccl_front_serves_cpp_programs_and_has_its_own_version() {
    for abi in ["-D_GLIBCXX_USE_CXX11_ABI=0", "-D_GLIBCXX_USE_CXX11_ABI=1"] {
        let program = tree::compile("tests/nccl/rccl.cpp", &[abi, "-lrccl"]);
        let (folder, mut command) = (tree::repository().join("tests/nccl/msccl"), command(program, On::Host));
        command
            .arg(folder.join("copy.xml"))
            .env("MSCCL_ALGO_DIR", folder)
            .envs([("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_SUBSYS", "COLL")]);
        let output = command.env("NCCL_DEBUG_FILE", "/dev/stderr").output().unwrap();
        let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert_eq!(out, "23100 23100 7 8\n", "{err}");
        assert_eq!(err.matches("by MSCCL algorithm \"copy\"").count(), 2, "{err}");
    }
}

#[test]
fn the_log_follows_the_variables_and_the_configuration_file() {
    let run = |variables: &[(&str, &str)]| {
        tree::succeed(
            scenario("bad_arguments_leave_the_communicator_usable", 1, On::Host).envs(variables.iter().copied()),
        )
    };
    let has = |log: &str| {
        ["farside version", "WARN ncclAllReduce", "Init COMPLETE", "AllReduce of 100"].map(|words| log.contains(words))
    };
    assert_eq!(has(&run(&[])), [false; 4]);
    assert_eq!(has(&run(&[("NCCL_DEBUG", "VERSION")])), [true, false, false, false]);
    assert_eq!(has(&run(&[("NCCL_DEBUG", " warn")])), [true, true, false, false]);
    assert_eq!(has(&run(&[("NCCL_DEBUG", "INFO")])), [true, true, true, false]);
    assert_eq!(has(&run(&[("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_SUBSYS", "^init")])), [true, true, false, true]);

    let folder = tempfile::tempdir().unwrap();
    let (conf, logs) = (folder.path().join("conf"), folder.path().join("logs"));
    std::fs::create_dir(&logs).unwrap();
    let text = format!("NCCL_DEBUG=WARN\r\nNCCL_DEBUG_SUBSYS=COLL\r\nNCCL_DEBUG_FILE={}/%p.log\r\n", logs.display());
    std::fs::write(&conf, text).unwrap();
    assert_eq!(has(&run(&[("NCCL_CONF_FILE", conf.to_str().unwrap()), ("NCCL_DEBUG", "INFO")])), [false; 4]);
    let path = logs.read_dir().unwrap().next().unwrap().unwrap().path();
    let log = std::fs::read_to_string(&path).unwrap();
    assert_eq!(has(&log), [true, true, false, true]);
    assert!(log.contains(&format!(":{}:", path.file_stem().unwrap().display())), "{log}");
}

#[test]
fn a_missing_configuration_file_is_reported_but_not_fatal() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = scenario("split_orders_by_key", 1, On::Host);
    let output = command.env("NCCL_CONF_FILE", folder.path().join("absent")).output().unwrap();
    let err = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && err.contains("absent (NCCL_CONF_FILE): No such file"), "{err}");
}

#[test]
fn tuning_variables_are_never_fatal() {
    let nonsense =
        ["NCCL_MAX_CTAS", "NCCL_COMM_BLOCKING", "NCCL_ALGO", "NCCL_PROTO", "NCCL_MAX_NCHANNELS", "NCCL_NTHREADS"];
    let mut command = scenario("split_orders_by_key", 2, On::Host);
    let log = tree::succeed(command.envs(nonsense.map(|name| (name, "-lots"))).env("NCCL_DEBUG", "WARN"));
    assert!(log.contains("NCCL_MAX_CTAS is \"-lots\" and is ignored"), "{log}");
}

#[test]
fn the_example_averages_under_the_launcher() {
    let example = tree::compile("examples/all_reduce.c", &["-lnccl"]);
    let expected: Vec<_> = (0..4).map(|rank| format!("rank {rank} of 4: element 10 averages to 15")).collect();
    for (nodes, transport) in [(1, "auto"), (1, "tcp"), (2, "auto"), (3, "auto")] {
        let script = format!("FARSIDE_HOST_ID=node$((FARSIDE_RANK % {nodes})) exec \"$0\"");
        let mut farside = tree::farside();
        farside.args(["run", "-n", "4", "sh", "-c", &script]).arg(&example).env("FARSIDE_TRANSPORT", transport);
        let output = tree::succeed(&mut farside);
        assert_eq!(output.lines().collect::<BTreeSet<_>>(), expected.iter().map(String::as_str).collect());
    }
}

#[test]
fn the_survivors_of_the_example_go_on_whichever_rank_is_killed() {
    let example = tree::compile("examples/survive.c", &["-lnccl"]);
    for victim in [0, 2] {
        let mut command = tree::farside();
        let output =
            tree::succeed(command.args(["run", "-n", "4", "--keep-going"]).arg(&example).arg(victim.to_string()));
        let lines =
            |rank| [format!("rank {rank} goes on without rank {victim}"), format!("rank {rank} finished among 3")];
        let expected: BTreeSet<_> = (0..4).filter(|&rank| rank != victim).flat_map(lines).collect();
        assert_eq!(output.lines().map(String::from).collect::<BTreeSet<_>>(), expected);
    }
}

#[test]
fn paths_can_be_disabled() {
    for (on, disabled, path) in [
        (On::Gpu, &["NCCL_SHM_DISABLE"][..], "by mapped GPU memory"),
        (On::Gpu, &["NCCL_P2P_DISABLE"], "by host memory"),
        (On::Gpu, &["NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"], "by TCP"),
        (On::Host, &["NCCL_SHM_DISABLE"], "by TCP"),
    ] {
        let mut command = scenario("windows_and_registered_buffers", 2, on);
        command.arg("puts_and_signals").envs(disabled.iter().map(|name| (name, "1")));
        let log = tree::succeed(command.env("NCCL_DEBUG", "INFO"));
        assert!(log.contains(path), "{disabled:?}:\n{log}");
    }
}
