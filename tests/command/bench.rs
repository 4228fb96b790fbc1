//! `farside bench`, on host memory and on the stand-in GPU: that it runs everything, and that it catches a library that is wrong.

use std::path::PathBuf;
use std::sync::LazyLock;

use super::*;

/// The benchmark against `peer.c`.
fn against_peer(arguments: &str) -> Command {
    static PEER: LazyLock<PathBuf> =
        LazyLock::new(|| tree::compile("tests/command/peer.c", &["-shared", "-fPIC", "-ldl"]));
    let mut command = farside(&format!("bench --repeats 1 {arguments} --against"));
    command.arg(&*PEER).env("PEER_REAL", tree::root().join("lib/librccl.so.1"));
    command
}

/// Runs the benchmark, and returns its status, what it printed and its rows.
fn rows_of(command: &mut Command) -> (i32, String, Vec<serde_json::Value>) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let output = command.arg("--json").arg(file.path()).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), text.clone(), serde_json::from_reader(file).expect(&text))
}

#[test]
fn every_collective_is_checked_and_timed() {
    let (status, text, rows) = rows_of(&mut farside("bench collectives -n 1,3 --sizes 1,20001 --repeats 1"));
    assert!(status == 0 && text.contains("All 36 cases were right on every rank.\n"), "{text}");
    assert_eq!(rows.len(), 36);
    assert!(rows.iter().all(|row| row["cells"][0]["microseconds"].as_f64().unwrap() > 0.0));
    assert_eq!((&rows[21]["collective"], &rows[21]["bytes"]), (&"all-gather".into(), &(3 * 6656).into()));
}

#[test]
fn the_data_reduces_exactly_in_every_type_and_operation() {
    let text = tree::succeed(&mut farside("bench AllReduce -n 2,5 --sizes 256 --types all --ops ALL --repeats 1"));
    assert!(text.ends_with("All 144 cases were right on every rank.\n"), "{text}");
}

#[test]
fn the_preset_draws_the_same_cases_again_and_each_row_runs_alone() {
    let run = |options: &str| {
        let (status, text, rows) = rows_of(&mut farside(&format!("bench --repeats 1 {options}")));
        assert_eq!(status, 0, "{text}");
        let field = |name: &str| Vec::from_iter(rows.iter().map(|row| row[name].as_str().unwrap().to_owned()));
        (field("case"), field("options"))
    };
    let draw = |seed: u32| run(&format!("reduce -n 1 --random 4 --sizes 4..4K --seed {seed}"));
    assert!(draw(1) == draw(1) && draw(1) != draw(2));
    let (cases, options) = run("untuned -n 3 --random 8 --sizes 4..4K --cache warm");
    for part in ["counts odd", "offsets", "places in", "--group", "communicators 3", "nodes 3", "nodes 2", "split"] {
        let index = options.iter().position(|options| options.contains(part)).expect(part);
        assert_eq!(run(&options[index]).0, cases[index..=index]);
    }
}

#[test]
fn every_collective_is_right_in_place_and_off_its_alignment() {
    let line =
        "bench collectives all-to-all-v -n 3 --sizes 1000 --types f16 --counts odd --offsets 1:3 --places out,in";
    let (status, text, rows) = rows_of(farside(line).arg("--repeats=1"));
    // Three of the ten cannot work in place.
    assert_eq!((status, rows.len()), (0, 17), "{text}");
    assert_eq!([&rows[0]["bytes"], &rows[2]["bytes"], &rows[16]["bytes"]], [2 * 499, 2 * 3 * 165, 2 * 24 * 19]);
}

#[test]
fn ranks_that_pass_for_nodes_talk_over_sockets() {
    let mut command = farside("bench all-reduce -n 3 --sizes 1K --repeats 1 --nodes 2");
    let (status, text, _) = rows_of(command.env("NCCL_DEBUG", "INFO"));
    let routes = ["rank 0 reaches 1 more by TCP", "rank 2 reaches 2 more by TCP"];
    assert!(status == 0 && routes.iter().all(|route| text.contains(route)), "{text}");
}

#[test]
fn the_run_goes_on_after_a_case_that_the_peer_refuses_or_dies_in() {
    let (status, text, rows) = rows_of(&mut against_peer("all-reduce --sizes 1K --ops premulsum,sum"));
    assert!(status == 0 && rows[0]["refusal"].as_str().unwrap().contains("ncclRedOpCreatePreMulSum"), "{text}");
    assert_eq!(rows[1]["cells"][1]["contender"], "peer");

    let (status, text, rows) = rows_of(against_peer("all-reduce --sizes 256..4K").env("PEER_FAULT", "exit"));
    let failures = Vec::from_iter(rows.iter().map(|row| row["failure"].as_str()));
    assert_eq!((status, failures), (1, vec![None, Some("peer ended the run"), None]), "{text}");
    assert_eq!(rows[1]["cells"][0]["contender"], "farside");
}

#[test]
fn an_old_peer_and_variants_get_ratios() {
    let mut command = against_peer("gather scatter all-to-all -n 3 --sizes 1k..4KiB");
    let text = tree::succeed(command.args(["--variant", "FARSIDE_MAX_BLOCKS=2 OTHER=x"]));
    for part in ["of farside over peer", "of variant1 over peer", "plain  scatter", "plain  overall", "All 6 cases"] {
        assert!(text.contains(part), "{part} is not in {text}");
    }
}

#[test]
fn a_variants_variables_reach_its_communicator() {
    let mut command = farside("bench all-reduce --sizes 1K --variant FARSIDE_BOOTSTRAP_TIMEOUT=never");
    assert_fails(&mut command, 1, &["ncclCommInitRank", "FARSIDE_BOOTSTRAP_TIMEOUT"]);
}

#[test]
fn one_stale_missing_or_extra_element_on_one_rank_is_caught() {
    for fault in ["stale", "short", "early", "long"] {
        let output = against_peer("all-reduce --sizes 1K").env("PEER_FAULT", fault).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(text.contains("bytes from peer") && !text.contains("bytes from farside"), "{fault}: {text}");
        assert_eq!(output.status.code(), Some(1));
    }
}

#[test]
fn on_gpus_every_mode_and_the_floor_run() {
    let mut command = farside("bench all-reduce gather --sizes 4100 --modes window,graph,plain --floor --repeats 1");
    let text = tree::succeed(command.envs(rig::environment()));
    assert!(text.contains("farside     floor") && text.ends_with("All 6 cases were right on every rank.\n"), "{text}");
}

#[test]
fn on_gpus_groups_on_several_communicators_run_beside_a_product_and_out_of_the_cache() {
    let line = "bench reduce-scatter --sizes 300 --types u8 --counts odd --offsets 3:6 --modes plain,window --floor \
                --cache cold --group 3 --communicators 2 --beside 20 --repeats 1";
    let text = tree::succeed(farside(line).envs(rig::environment()));
    assert!(text.ends_with("All 2 cases were right on every rank.\n"), "{text}");
}

#[test]
fn on_gpus_a_graph_that_does_nothing_is_caught() {
    for size in [1024, 1028] {
        let mut command = against_peer(&format!("all-reduce --sizes {size} --modes graph"));
        let output = command.envs(rig::environment()).env("PEER_FAULT", "idle").output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        // Two ranks, three rounds; a few bytes of a result happen to equal the poison.
        let wrong: usize =
            text.split("WRONG: ").nth(1).and_then(|rest| rest.split(' ').next()).expect(&text).parse().unwrap();
        assert!((6 * size - 60..=6 * size).contains(&wrong) && !text.contains("bytes from farside"), "{text}");
    }
}

#[test]
fn a_library_that_hangs_is_named() {
    time::with_enough_time(|factor| {
        let limit = format!("{}s", 2 * factor);
        let (status, errors) =
            outcome(against_peer(&format!("all-reduce --sizes 1K --timeout {limit}")).env("PEER_FAULT", "hang"));
        assert!(
            status != 0 && errors.contains(&format!("{limit} on all-reduce f32 sum, 2 ranks, plain, 1 KiB, with peer")),
            "{errors}"
        );
    });
}

#[test]
fn bad_requests_say_what_to_give() {
    assert_fails(&mut farside("bench all-mix"), 2, &["all-reduce", "collectives"]);
    assert_fails(&mut farside("bench reduce --sizes 1M..1K"), 2, &["the smaller first"]);
    assert_fails(&mut farside("bench reduce --variant X"), 2, &["VAR=VALUE"]);
    assert_fails(&mut farside("bench reduce --offsets 1:x"), 2, &["from 0 to"]);
    assert_fails(&mut farside("bench reduce --group 4096 --sizes 1G"), 1, &["lower --sizes or --group"]);
    assert_fails(&mut farside("bench reduce --modes graph"), 1, &["need a GPU"]);
    assert_fails(&mut farside("bench reduce --against /no/libnccl.so.2"), 1, &["/no/libnccl.so.2", "give the path"]);
    assert_fails(&mut farside("bench reduce --json /no/rows"), 1, &["/no/rows"]);
}
