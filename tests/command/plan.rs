//! `farside plan`.

use super::{assert_fails, farside, tree};

/// What it prints, but for the time that building took.
fn plan(arguments: &[&str]) -> String {
    let output = tree::succeed(farside("plan").args(arguments));
    let (before, rest) = output.split_once(", built in ").unwrap();
    format!("{before}:{}", rest.split_once(':').unwrap().1)
}

#[test]
fn it_prints_a_ranks_steps_checks_them_and_sets_their_time_beside_nccls() {
    let output = plan(&["all-reduce", "--size", "32M", "--nodes", "16", "--rank", "9"]);
    for words in [
        "all-reduce of 32 MiB on 128 ranks in 16 nodes",
        "Plan of rank 9: 8 rails, halving and doubling between nodes, 11 mailboxes",
        "128 KiB  send input[theirs] to ranks 8, 10-15",
        "64 KiB  reduce output[1] and rank 1 into output[1]",
        "Checked on all ranks",
        "Simulated, not measured",
        "NCCL's ring",
        "NCCL's tree",
        // 2 * 127 * 32 MiB over 128 ranks of 7 * 48 + 50 GB/s.
        "bandwidth bound   172.5 us",
    ] {
        assert!(output.contains(words), "no {words:?} in {output}");
    }
}

#[test]
fn every_collective_has_an_answer_on_every_kind_of_cluster() {
    for kind in "all-reduce all-gather reduce-scatter all-to-all broadcast reduce gather scatter barrier".split(' ') {
        for nodes in ["1x1", "1", "3x1", "2,9,3"] {
            let output = tree::succeed(&mut farside(&format!("plan {kind} --size 1M --nodes {nodes}")));
            let is_answer = output.contains("Simulated") || output.contains("shift by shift");
            assert!(is_answer && !output.contains("NaN") && !output.contains("inf"), "{output}");
        }
    }
}

#[test]
fn a_cluster_can_be_described_as_people_type_it() {
    let on = |nodes: &[&str], nic, latency| {
        plan(
            &[&["AllReduce", "--size", "1 MiB", "--link", "NVLink", "--nic", nic, "--latency", latency], nodes]
                .concat(),
        )
    };
    let expected = on(&["-N", "3", "-n", "4"], "200", "2");
    assert!(expected.contains("12 ranks in 3 nodes") && expected.contains("200 Gb/s for each GPU, 2 us"), "{expected}");
    assert_eq!(on(&["--nodes", "3 x 4"], "200 Gb/s", "2 µs"), expected);
    assert_eq!(on(&["--nodes", "4, 4,4"], "25GB/s", "2000ns"), expected);
    assert_eq!(on(&["--nodes", "2X4,4"], "200gbps", "0.002 MS"), expected);
    assert_eq!(on(&["--nodes", "3x4"], "200G", "2us"), expected);
    assert_eq!(on(&["-N", "3", "--gpus-per-node", "4", "--type", "Float", "--op", "SUM"], "200", "2"), expected);
}

#[test]
fn it_says_when_a_cluster_is_too_large_to_check() {
    assert!(plan(&["barrier", "--nodes", "300x128"]).contains("Not checked"));
}

#[test]
fn what_it_cannot_plan_is_refused_with_the_remedy() {
    for (arguments, status, words) in [
        ("--nodes 0", 1, "give a count"),
        ("--nodes 8,,8", 1, "give a count"),
        ("--nodes 4,096", 1, "write a count without one"),
        ("--nodes 99999999999", 1, "at most 32767 nodes"),
        ("--nodes 2x500", 1, "1 to 128 ranks"),
        ("--nodes 8,8 -n 4", 1, "leave out --ranks-per-node"),
        ("--nodes 1,9000x8", 1, "put more ranks on that node"),
        ("--rank 16", 1, "the ranks are 0 to 15"),
        ("--nodes 4096 --size 1T --exact", 1, "leave it out"),
        ("--size 2T", 2, "to 1 TiB"),
        ("--nic fast", 2, "such as 400G"),
        ("--nic 0", 2, "from 100 Mb/s"),
        ("--latency 5s", 2, "such as 5us"),
        ("--link glue", 2, "xGMI, NVLink, PCIe"),
        ("send", 2, "all-reduce, all-gather"),
    ] {
        assert_fails(&mut farside(&format!("plan {arguments}")), status, &[words]);
    }
}

#[test]
fn it_checks_an_msccl_file() {
    let output = tree::succeed(farside("plan").arg(tree::repository().join("tests/nccl/msccl/copy.xml")));
    assert!(
        output.contains("\"copy\": all-to-all on 1 rank in 2 chunks") && output.contains("no deadlock"),
        "{output}"
    );
    assert_fails(&mut farside("plan nowhere.xml"), 1, &["cannot read nowhere.xml"]);
}

#[test]
fn info_names_the_files_that_steer_collectives_and_a_broken_ones_line() {
    let folder = tempfile::tempdir().unwrap();
    let save = |name: &str, bytes: &[u8]| std::fs::write(folder.path().join(name), bytes).unwrap();
    let mut info = farside("info");
    info.envs([("MSCCL_ALGO_DIR", folder.path()), ("FARSIDE_CACHE_DIR", folder.path())]);
    save("copy.xml", &std::fs::read(tree::repository().join("tests/nccl/msccl/copy.xml")).unwrap());
    save("._copy.xml", b"what an archiver left");
    let utf16: Vec<_> = "\u{feff}cpu 2 reduce 0 two-hop\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    save("tuning-host.txt", &utf16);
    let output = tree::succeed(&mut info);
    assert!(output.contains("tuning-host.txt (rows: 1)") && output.contains("(algorithms: 1)"), "{output}");
    save("more.xml", b"\n<algo>");
    assert_fails(&mut info, 1, &["more.xml:2: <algo> is never closed"]);
    save("tuning-host.txt", b"\n\ncpu 2");
    assert_fails(&mut info, 1, &["tuning-host.txt:3: a row has"]);
}
