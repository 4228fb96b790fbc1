//! `farside bench all` on the host: that it covers every face, catches what is wrong, and reports on saved results.

use serde_json::{Value, json};

use super::*;

/// The status, what was printed, and the rows of a run on the host.
fn measure(options: &str, variables: &[(&str, &str)]) -> (i32, String, Vec<Value>) {
    let (folder, mut command) = (tempfile::tempdir().unwrap(), farside(&format!("bench all --turns 1 {options}")));
    let output = command.envs(variables.iter().copied()).current_dir(&folder).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
    let saved = std::fs::read(folder.path().join("farside-bench/results.json")).expect(&text);
    let rows = serde_json::from_slice::<Value>(&saved).unwrap()["rows"].as_array().unwrap().clone();
    (output.status.code().unwrap(), text, rows)
}

#[test]
fn every_call_of_every_face_is_checked_and_what_cannot_run_is_named() {
    let (status, text, rows) = measure("-n 3 --transports mapped --largest 4K --alone", &[]);
    assert!(status == 0 && text.contains("- GPU: ") && text.contains("- MPI: --alone"), "{text}");
    for (face, count) in [("nccl", 10), ("openshmem", 26), ("rust", 24)] {
        let calls = rows.iter().filter(|row| row["face"] == face).map(|row| row["call"].to_string());
        assert_eq!(std::collections::BTreeSet::from_iter(calls).len(), count, "{face}: {text}");
    }
}

#[test]
fn a_wrong_result_and_a_crash_are_failures_that_spare_the_other_cases() {
    let folder = tempfile::tempdir().unwrap();
    let faults = "#include <shmem.h>\n#define shmem_float_get shmem_float_put\n#define shmem_long_p(...) exit(3)\n";
    std::fs::write(folder.path().join("faults.h"), faults).unwrap();
    let compiler = format!("cc -include {}/faults.h", folder.path().display());
    let options = "-n 3 --faces openshmem --transports tcp --calls p,put,get --largest 8 --alone";
    let (status, text, rows) = measure(options, &[("SHMEM_CC", &compiler)]);
    assert!(status == 1 && text.contains("FAILED: farside's OpenSHMEM (host, TCP) at p, 3 ranks"), "{text}");
    assert!(text.ends_with("3 of 6 cells were WRONG.\n"), "{text}");
    assert!(rows.iter().all(|row| row["wrong"] == (row["call"] == "get")), "{text}");
}

#[test]
#[ignore = "needs Open MPI"]
fn open_mpi_is_found_and_every_cell_has_its_peer_and_floor() {
    let (status, text, rows) = measure("--memory host -n 2 --transports mapped,tcp --largest 8", &[]);
    assert!(status == 0 && rows.len() > 200, "{text}");
    let cores = std::thread::available_parallelism().unwrap().get();
    for row in rows {
        let has_floor = row["floor"].is_f64() || row["call"] == "lock" || row["variant"] == "crowded" || cores < 2;
        assert!(row["peer"][1].is_f64() && has_floor, "{row}: {text}");
    }
}

#[test]
fn saved_results_are_merged_and_listed_by_distance_from_their_targets() {
    let row = |case: &str, farside: f64, peer: f64, floor: f64| {
        json!({"memory": "host", "transport": "tcp", "face": "rust", "variant": "", "call": "all-reduce", "ranks": 2,
            "bytes": 1 << case.len(), "case": case, "farside": farside, "peer": ["MPI", peer], "floor": floor,
            "target": 2.0, "wrong": false})
    };
    let part = json!({"memory": "host", "transport": "tcp", "face": "rust"});
    let gap = json!({"parts": [part], "what": "TCP", "why": "it was down", "failure": false});
    let first = [row("twice as fast", 1.0, 2.0, 0.1), row("at its floor", 1.1, 1.2, 1.0), row("stale", 9.0, 1.0, 0.1)];
    let second = [row("stale", 3.0, 4.0, 0.1), row("slower", 1.1, 1.0, 1.0), row("worst", 4.0, 4.0, 1.0)];
    let folder = tempfile::tempdir().unwrap();
    let save = |name: &str, value: Value| std::fs::write(folder.path().join(name), value.to_string()).unwrap();
    save("a", json!({"about": [], "gaps": [gap], "rows": first}));
    save("b", json!({"about": [], "gaps": [], "rows": second}));
    save("c", json!({"about": [], "gaps": [], "rows": [row("instant", 0.0, 1.0, 1.0)]}));

    let text = tree::succeed(farside("bench all --from a b --out .").current_dir(&folder));
    let listed = text.split_once("3 of 3 that miss").expect(&text).1.lines().filter(|line| line.starts_with("| Rust"));
    let listed = Vec::from_iter(listed.map(|line| [2, 8].map(|column| line.split('|').nth(column).unwrap().trim())));
    assert_eq!(listed, [["worst", "2.00"], ["stale", "1.50"], ["slower", "1.10"]], "{text}");
    assert!(text.contains("2 of 5") && !text.contains("it was down"), "{text}");
    // The geometric mean of 2, 12/11, 4/3, 10/11 and 1.
    assert!(std::fs::read_to_string(folder.path().join("plot.svg")).unwrap().contains("1.2×"));
    assert_fails(farside("bench all --from c").current_dir(&folder), 1, &["out of range"]);
    assert_fails(farside("bench all --from table.md").current_dir(&folder), 1, &["table.md", "give a JSON file"]);
}

#[test]
fn bad_requests_for_the_whole_benchmark_say_what_to_give() {
    assert_fails(&mut farside("bench all --calls putt"), 2, &["put-signal", "start-up"]);
    assert_fails(&mut farside("bench all -n 1"), 2, &["from 2 to"]);
    assert_fails(&mut farside("bench all --memory gpu --faces openshmem"), 1, &["change --faces"]);
    assert_fails(&mut farside("bench all --open-mpi /no/such"), 1, &["/no/such/bin/ompi_info", "--open-mpi"]);
    assert_fails(&mut farside("bench all --out /dev/null/x"), 1, &["/dev/null/x", "--out"]);
}
