//! The choice of plan under tuner plugins, tables and NCCL's variables. The scenario checks the sums.

use super::*;

/// The plans of all-reduces of 8, 1000, 1004 and 400,000 bytes, which all three ranks must share; and the output.
fn plans(on: On, variables: &[(&str, &str)]) -> (Vec<String>, String) {
    let (slices, _, text) = traced(scenario("sums_of_four_sizes", 3, on).envs(variables.iter().copied()));
    let of =
        |rank| of_rank(&slices, rank).filter_map(|slice| Some(slice.details["plan"].as_str()?.to_owned())).collect();
    let all: [Vec<_>; 3] = [0, 1, 2].map(of);
    assert!(all[0].len() == 4 && all[0] == all[1] && all[0] == all[2], "{all:?}");
    (all[0].clone(), text)
}

/// The hops of each of those.
fn hops(variables: &[(&str, &str)]) -> Vec<usize> {
    plans(On::Host, variables).0.iter().map(|plan| 1 + usize::from(plan.starts_with("two-hop"))).collect()
}

fn table(text: &str) -> tempfile::TempPath {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).map(|()| file.into_temp_path()).unwrap()
}

const UNTUNED: [usize; 4] = [1, 1, 1, 2];
const AS_THE_PLUGIN_WANTS: [usize; 4] = [2, 2, 1, 1];

#[test]
fn every_version_of_a_plugin_steers_to_the_byte() {
    assert_eq!(hops(&[]), UNTUNED);
    for version in 2..=7 {
        let (plans, text) = plans(On::Host, &[("NCCL_TUNER_PLUGIN", plugin("tuner", version).to_str().unwrap())]);
        assert_eq!(plans, AS_THE_PLUGIN_WANTS.map(|hops| ["one", "two"][hops - 1].to_owned() + "-hop slots blocks=1"));
        assert_eq!(["tuner: 3 ranks on 1 nodes", "tuner: ended"].map(|line| text.matches(line).count()), [3, 3]);
    }
}

#[test]
fn on_gpus_a_plugin_also_chooses_the_protocol_and_the_blocks() {
    let (before, _) = plans(On::Gpu, &[]);
    assert!(before[0].contains("packets") && !before[3].ends_with("blocks=1"), "{before:?}");
    let (after, _) = plans(On::Gpu, &[("NCCL_TUNER_PLUGIN", plugin("tuner", 4).to_str().unwrap())]);
    assert_eq!([&after[0], &after[3]], ["two-hop slots blocks=1", "one-hop slots blocks=1"]);
    let (simple, _) = plans(On::Gpu, &[("NCCL_PROTO", "simple")]);
    assert!(simple.iter().all(|plan| plan.contains("slots")), "{simple:?}");
    assert_eq!(plans(On::Gpu, &[("NCCL_ALGO", "allreduce:tree"), ("NCCL_PROTO", "Simple")]).0, before);
}

#[test]
fn a_plugin_is_found_by_name_by_default_and_in_the_net_plugins_library() {
    for (file, name) in [("libnccl-tuner-mine.so", "mine"), ("librccl-tuner.so", ""), ("libnccl-net.so", "")] {
        let folder = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink(plugin("tuner", 5), folder.path().join(file)).unwrap();
        let with = |name| hops(&[("LD_LIBRARY_PATH", folder.path().to_str().unwrap()), ("NCCL_TUNER_PLUGIN", name)]);
        assert_eq!([with(name), with("None")], [AS_THE_PLUGIN_WANTS, UNTUNED], "{file}");
    }
}

#[test]
fn variables_outrank_a_plugin_and_that_a_table() {
    let (table, plugin) = (table("cpu 3 all-reduce 1001 two-hop\ncpu 4 all-reduce 0 two-hop"), plugin("tuner", 3));
    let all = [("FARSIDE_TUNING", table.to_str().unwrap()), ("NCCL_TUNER_PLUGIN", plugin.to_str().unwrap())];
    assert_eq!(hops(&all[..1]), [1, 1, 2, 2]);
    assert_eq!(hops(&all), AS_THE_PLUGIN_WANTS);
    assert_eq!(hops(&[all[0], all[1], ("NCCL_ALGO", "Tree;AllReduce:Ring")]), [2; 4]);
    assert_eq!(hops(&[("NCCL_ALGO", "Ring"), ("FARSIDE_PLAN", "one-hop")]), [1; 4]);
    assert_eq!(hops(&[("NCCL_ALGO", "fastest"), ("NCCL_PROTO", "LL")]), UNTUNED);
}

#[test]
fn ranks_that_are_advised_differently_follow_the_first() {
    let (table, plugin) = (table("any any all-reduce 0 two-hop"), plugin("tuner", 6));
    let (table, plugin) = (table.to_str().unwrap(), plugin.to_str().unwrap());
    assert_eq!(hops(&[("FARSIDE_TUNING_0", table), ("NCCL_TUNER_PLUGIN_1", plugin)]), [2; 4]);
    assert_eq!(hops(&[("FARSIDE_TUNING_1", table), ("NCCL_ALGO_2", "CollnetDirect")]), UNTUNED);
    let (_, text) =
        plans(On::Host, &[("NCCL_TUNER_PLUGIN_2", plugin), ("RANKS_PER_NODE", "2"), ("NCCL_DEBUG", "WARN")]);
    assert!(text.contains("all follow rank 0's") && text.contains("tuner: 3 ranks on 2 nodes"), "{text}");
}

#[test]
fn a_bad_plugin_or_table_on_one_rank_is_explained_on_all() {
    assert_refused("NCCL_TUNER_PLUGIN", "absent", &[], &["NCCL_TUNER_PLUGIN", "libnccl-tuner-absent.so"]);
    assert_refused("NCCL_TUNER_PLUGIN", plugin("tuner", 99), &[], &["exports none of ncclTunerPlugin_v2 to"]);
    assert_refused("NCCL_TUNER_PLUGIN", plugin("tuner", 2), &[("TUNER_REFUSES", "1")], &["no licence for 2 ranks"]);
    let broken = table("# one\r\n\r\ncpu 2 all-reduce 0 three-hop\r\n");
    assert_refused("FARSIDE_TUNING", &broken, &[], &[&format!("{}:3: ", broken.display()), "three-hop"]);
    assert_refused("FARSIDE_TUNING", "/dev/zero", &[], &["at most 256 KiB"]);
    assert_refused("FARSIDE_TUNING", "absent.txt", &[], &["absent.txt: there is no such"]);
}

#[test]
fn tune_writes_a_table_that_later_runs_read() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tuning-host.txt");
    std::fs::write(&path, "cpu 3 all-reduce 0 two-hop\ncpu 2 gather 0 blocks=1\n").unwrap();
    let mut tune = tree::farside();
    tune.args(["tune", "--largest", "1 KiB", "--repeats", "1"]).env("FARSIDE_CACHE_DIR", folder.path());
    let text = tree::succeed(&mut tune);
    assert!(
        ["2 ranks on cpu:", "all-reduce ", "broadcast ", "tuning-host.txt"].iter().all(|it| text.contains(it)),
        "{text}"
    );
    // The rows for two ranks have been replaced, and those for three kept.
    assert!(!std::fs::read_to_string(&path).unwrap().contains("gather"));
    assert_eq!(hops(&[("FARSIDE_TUNING", ""), ("FARSIDE_CACHE_DIR", folder.path().to_str().unwrap())]), [2; 4]);
}
