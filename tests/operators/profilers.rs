//! What profiler plugins and the vendors' profilers are told.

use super::*;

const EVERYTHING: &str = "4095";

/// What `profiler.c` prints for two ranks, each on a node of its own.
fn profile(name: &str, version: u32, mask: &str, on: On) -> String {
    let mut command = scenario(name, 2, on);
    command.envs([("PROFILER_MASK", mask), ("COMM_NAME", "mine"), ("RANKS_PER_NODE", "1"), ("NCCL_ALGO", "Ring")]);
    let text = tree::succeed(command.env("NCCL_PROFILER_PLUGIN", plugin("profiler", version)));
    assert_eq!(text.matches("ended with 0 open").count(), 2, "{text}");
    text
}

fn lines<'a>(text: &'a str, starts: &[&str]) -> Vec<&'a str> {
    text.lines().filter(|line| starts.iter().any(|start| line.starts_with(start))).collect()
}

#[test]
fn every_version_gets_groups_collectives_messages_and_proxy_events() {
    for version in 1..=8 {
        let text = profile("a_few_calls", version, EVERYTHING, On::Host);
        let (coll, p2p) = if version < 5 { ("Group", "Group") } else { ("CollApi", "P2pApi") };
        let mut expected = format!(
            "Coll in {coll}: AllReduce 0 of 1000 ncclInt32 root 0 RING SIMPLE\n\
             Coll in {coll}: AllReduce 1 of 3000 ncclInt32 root 0 RING SIMPLE\n\
             P2p in {p2p}: Send of 5000 ncclFloat32 peer 1\n\
             P2p in {p2p}: Recv of 5000 ncclFloat32 peer 1\n\
             Coll in {coll}: Broadcast 0 of 7 ncclFloat64 root 1 RING SIMPLE"
        );
        let names =
            ["AllReduce", "Send", "Recv", "Broadcast", "ncclInt32", "ncclFloat32", "ncclFloat64", "RING", "SIMPLE"];
        for (name, number) in names.into_iter().zip([4, 6, 7, 0, 2, 7, 8, 1, 2]).filter(|_| version == 1) {
            expected = expected.replace(name, &number.to_string());
        }
        assert_eq!(lines(&text, &["Coll in", "P2p in"]).join("\n"), expected, "{text}");
        assert_eq!(lines(&text, &["Group in nothing"]).len(), 4, "{text}");
        assert_eq!(lines(&text, &["GroupApi in nothing"]).len(), if version < 5 { 0 } else { 4 }, "{text}");
        assert!(text.contains("ProxyOp in P2p: peer 1") && text.contains("ProxyStep in ProxyOp"), "{text}");
        // Two hops send each half of a sum once. A small message goes with the rest of its signature's line.
        assert_eq!(
            lines(&text, &["sent"])[..3],
            ["sent 4000 for Coll", "sent 12000 for Coll", "sent 20056 for P2p"],
            "{text}"
        );
        if version >= 4 {
            let ids = lines(&text, &["id "]);
            assert!(text.contains("init mine: rank 1 of 2 on 2 nodes") && ids.len() == 2 && ids[0] == ids[1], "{text}");
        }
    }
}

#[test]
fn a_plugin_gets_what_it_asks_for_and_its_parents() {
    let types = |mask| {
        let text = profile("a_few_calls", 5, mask, On::Host);
        let types = text.lines().filter_map(|line| Some(line.split_once(" in ")?.0.to_owned()));
        Vec::from_iter(types.collect::<std::collections::BTreeSet<_>>()).join(" ")
    };
    assert_eq!(["0", "4"].map(types), ["", "Group GroupApi P2p P2pApi"]);
}

#[test]
fn on_gpus_there_are_launches_and_the_proxys_writes() {
    let text = profile("a_few_calls", 6, EVERYTHING, On::Gpu);
    assert_eq!(lines(&text, &["Launch in GroupApi"]).len(), 4, "{text}");
    assert!(text.contains("ProxyOp in Coll: peer 1") && text.contains("ProxyStep in ProxyOp"), "{text}");
    let text = profile("a_captured_sum", 7, EVERYTHING, On::Gpu);
    assert_eq!(lines(&text, &["CollApi", "Proxy"]), ["CollApi in GroupApi: AllReduce of 1 captured 1"]);
}

#[test]
fn a_named_plugin_that_cannot_load_or_start_is_explained_on_all_ranks() {
    assert_refused("NCCL_PROFILER_PLUGIN", "absent", &[], &["NCCL_PROFILER_PLUGIN", "libnccl-profiler-absent.so"]);
    assert_refused("NCCL_PROFILER_PLUGIN", "./README.md", &[], &["README.md does not load", "ELF"]);
    assert_refused("NCCL_PROFILER_PLUGIN", plugin("profiler", 3), &[], &["does not start", "invalid usage"]);
}

#[test]
fn calls_are_ranges_under_a_vendors_profiler_and_only_then() {
    let tool = plugin("ranges", 0);
    let ranges = |variables: &[(&str, &Path)]| {
        tree::succeed(scenario("a_few_calls", 2, On::Host).envs(variables.iter().copied()))
    };
    let rocprof = [("LD_PRELOAD", &*tool), ("ROCP_TOOL_LIBRARIES", &tool)];
    for (vendor, text) in [("roctx", ranges(&rocprof)), ("nvtx", ranges(&[("NVTX_INJECTION64_PATH", &tool)]))] {
        let count = |range: &str| text.matches(&format!("{vendor} {range}\n")).count();
        assert_eq!(
            ["0 ncclAllReduce", "1 all-reduce", "1 group", "0 ncclCommDestroy"].map(count),
            [4, 4, 2, 2],
            "{text}"
        );
    }
    assert!(!ranges(&rocprof[..1]).contains("roctx"));
}
