//! `FARSIDE_TRACE`.

use super::*;

#[test]
fn one_file_has_every_ranks_calls_and_network_work_on_one_clock() {
    let name = "a \"name\" \\ with\nlines,\n{\"ph\":\"E\"}] <b>\u{1}\u{e9}";
    let (slices, marks, _) =
        traced(scenario("a_few_calls", 3, On::Host).envs([("RANKS_PER_NODE", "1"), ("COMM_NAME", name)]));
    assert!(slices.iter().all(|slice| slice.end.is_some()));
    let first_sums = [0, 1, 2].map(|rank| {
        let calls = of_rank(&slices, rank).filter(|slice| !slice.path.contains("network") && slice.path.starts_with("nccl"));
        let calls: Vec<_> = calls.collect();
        let paths = "ncclAllReduce ncclAllReduce/all-reduce ncclAllReduce ncclAllReduce/all-reduce ncclGroupStart ncclSend \
                     ncclRecv ncclGroupEnd ncclGroupEnd/group ncclBroadcast ncclBroadcast/broadcast ncclCommDestroy";
        assert_eq!(calls.iter().map(|slice| &*slice.path).collect::<Vec<_>>().join(" "), paths);
        let details = &calls[1].details;
        assert!(details["communicator"] == name && details["count"] == 1000 && details["rank"] == rank, "{details}");
        let puts = of_rank(&slices, rank).filter(|slice| slice.path == "ncclGroupEnd/group/network put");
        let to_next = puts.filter(|put| put.details["peer"] == (rank + 1) % 3);
        // With the rest of its signature's line.
        assert_eq!(to_next.map(|put| put.details["bytes"].as_u64().unwrap()).sum::<u64>(), 20000 + 56);
        calls[1]
    });
    // No rank ends a sum before all have begun it.
    assert!(first_sums.iter().all(|a| first_sums.iter().all(|b| a.start < b.end.unwrap() + 1e3)), "{first_sums:?}");
    assert_eq!(marks.iter().filter(|mark| mark["name"] == "send" && mark["args"]["count"] == 5000).count(), 3);
}

/// The courier's kernel belongs to no call, and runs whenever the GPU's counters are read.
fn is_gpu_work(slice: &Slice) -> bool {
    slice.track.starts_with("GPU ") && slice.path != "kernel"
}

#[test]
fn gpu_work_has_a_track_and_follows_its_call() {
    let (slices, ..) = traced(scenario("a_few_calls", 2, On::Gpu).env("RANKS_PER_NODE", "1"));
    for rank in 0..2 {
        let (kernels, host): (Vec<_>, Vec<_>) = of_rank(&slices, rank).partition(|slice| is_gpu_work(slice));
        let kernels: Vec<_> = kernels.into_iter().filter(|slice| !slice.path.contains('/')).collect();
        let calls = host.iter().filter(|slice| {
            slice.path.starts_with("nccl") && !slice.path.contains("network") && slice.path.contains('/')
        });
        assert_eq!(
            kernels.iter().map(|slice| &*slice.path).collect::<Vec<_>>(),
            ["all-reduce", "all-reduce", "group", "broadcast"]
        );
        assert!(
            kernels
                .iter()
                .zip(calls)
                .all(|(kernel, call)| call.start <= kernel.start && Some(kernel.start) < kernel.end)
        );
        assert!(host.iter().any(|slice| slice.track == "farside-proxy" && slice.path == "network put"));
    }
    let (slices, ..) = traced(&mut scenario("a_captured_sum", 2, On::Gpu));
    assert!(slices.iter().any(|slice| slice.path.ends_with("all-reduce")), "{slices:?}");
    assert!(!slices.iter().any(is_gpu_work), "{slices:?}");
}

#[test]
fn a_kernel_shows_the_steps_of_its_plan() {
    let mut command = scenario("sums_of_four_sizes", 2, On::Gpu);
    let (slices, ..) = traced(command.envs([("FARSIDE_PLAN", "two-hop,slots"), ("FARSIDE_MAX_BLOCKS", "1")]));
    for rank in 0..2 {
        let steps = of_rank(&slices, rank).filter(|slice| is_gpu_work(slice));
        let steps: Vec<_> = steps.collect();
        let last = steps.iter().rposition(|slice| slice.path == "all-reduce").unwrap();
        // Each rank sends its peer half of the 400,000 bytes, folds the other half, and gets the peer's.
        for name in ["scatter", "fold", "gather"] {
            let own = steps[last..].iter().filter(|slice| slice.path == format!("all-reduce/{name}"));
            let bytes: u64 = own.map(|slice| slice.details["bytes"].as_u64().unwrap()).sum();
            assert!(bytes.abs_diff(200_000) < 1024, "{name}: {bytes} in {steps:?}");
        }
    }
}

#[test]
fn a_dead_ranks_last_call_is_left_open_and_the_others_mark_the_failure() {
    let (slices, marks, _) = traced(&mut scenario("a_rank_dies", 3, On::Host));
    let open: Vec<_> =
        slices.iter().filter(|slice| slice.end.is_none()).map(|it| (&it.process[..6], &*it.path)).collect();
    assert_eq!(open, [("rank 1", "ncclRecv"), ("rank 1", "ncclRecv/receive")]);
    assert_eq!(marks.iter().filter(|mark| mark["args"]["message"].as_str().unwrap().contains("rank 1 (")).count(), 2);
}

#[test]
fn a_new_job_replaces_the_file_and_ends_it_at_the_limit() {
    let (program, file) =
        (tree::compile("examples/shmem/histogram.c", &["-lfarside"]), tempfile::NamedTempFile::new().unwrap());
    let run = |ranks: &str, limit: &str| {
        let mut command = tree::farside();
        command
            .args(["run", "-n", ranks])
            .arg(&program)
            .env("FARSIDE_TRACE", file.path())
            .env("FARSIDE_TRACE_SIZE", limit);
        tree::succeed(&mut command);
        serde_json::from_slice::<Vec<Value>>(&std::fs::read(file.path()).unwrap()).unwrap()
    };
    let count = |events: &[Value], start: &str| {
        events.iter().filter(|it| it["name"].as_str().is_some_and(|name| name.starts_with(start))).count()
    };
    let events = run("2", "1G");
    assert_eq!(
        ["process_name", "shmem_int_max_reduce", "shmem_long_atomic_inc"].map(|name| count(&events, name)),
        [2, 2, 40000]
    );
    let events = run("1", "1");
    assert_eq!(["process_name", "the trace ends here"].map(|name| count(&events, name)), [1, 1]);
}

#[test]
fn a_file_that_cannot_be_written_is_explained_on_all_ranks() {
    assert_refused(
        "FARSIDE_TRACE",
        "absent/trace.json",
        &[],
        &["cannot write the trace absent/trace.json", "No such file"],
    );
    assert_refused("FARSIDE_TRACE", "/dev/null", &[], &["not a regular file"]);
}
