//! The Rust API, as its users see it: on one node, on several, and on the rig's GPUs.

#[path = "../common/rig.rs"]
mod rig;
mod scenarios;
#[path = "../common/shapes.rs"]
mod shapes;
#[path = "../common/tree.rs"]
mod tree;

use std::process::Command;
use std::time::Duration;

use farside::{Builder, Error, Op, Rank, Result, Signal, UniqueId, World};
use scenarios::refused;

/// Runs `work` on threads as the ranks of a world. `nodes` has each rank's simulated node.
fn try_ranks(
    nodes: &[usize],
    place: impl Fn(Builder, usize) -> Builder,
    work: impl Fn(&World) -> Result<()> + Sync,
) -> Vec<std::thread::Result<Result<()>>> {
    let (id, work) = (&UniqueId::local().unwrap(), &work);
    std::thread::scope(|scope| {
        let start = |(rank, node): (usize, &usize)| {
            let builder = World::builder().heap_size(scenarios::HEAP).timeout(Duration::from_secs(60));
            let builder = place(builder.host_id(format!("node{node}")), rank);
            scope.spawn(move || work(&builder.join(id, Rank(rank as u32), nodes.len())?))
        };
        nodes.iter().enumerate().map(start).collect::<Vec<_>>().into_iter().map(|rank| rank.join()).collect()
    })
}

fn ranks(nodes: &[usize], place: impl Fn(Builder, usize) -> Builder, work: impl Fn(&World) -> Result<()> + Sync) {
    let outcomes = try_ranks(nodes, place, work);
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Ok(Ok(())))), "on nodes {nodes:?}: {outcomes:?}");
}

fn host(builder: Builder, _: usize) -> Builder {
    builder
}

macro_rules! everywhere {
    ($($test:ident: $scenario:ident;)*) => {
        $(#[test]
        fn $test() {
            for nodes in [&[0][..], &[0, 0], &[0, 0, 0], &[0, 1, 0, 2]] {
                ranks(nodes, host, scenarios::$scenario);
            }
        })*

        fn all_scenarios(world: &World) -> Result<()> {
            $(scenarios::$scenario(world)?;)*
            scenarios::allocations_that_differ(world)
        }
    };
}

everywhere! {
    puts_and_gets_move_exactly_their_elements: puts_and_gets;
    a_transfer_finishes_whether_it_is_awaited_dropped_or_forgotten: non_blocking;
    atomics_give_old_values_and_lose_no_update: atomics;
    a_signal_follows_its_data: signals;
    collectives_move_private_and_symmetric_memory: moving_collectives;
    reductions_and_scans_agree_with_a_plain_fold: reductions;
    a_split_orders_members_by_key: teams;
    memory_is_reused_only_when_every_rank_has_dropped_it: drops;
    bad_arguments_are_errors_and_touch_nothing: bad_arguments;
}

#[test]
fn an_allocation_that_differs_fails_on_all_and_takes_nothing() {
    for nodes in [[0, 0, 0], [0, 1, 2]] {
        ranks(&nodes, host, scenarios::allocations_that_differ);
    }
}

#[test]
fn all_of_it_works_on_gpus_and_kernels_reach_the_world() {
    rig::run(&[], || {
        for nodes in [&[0, 0][..], &[0, 0, 1]] {
            ranks(nodes, Builder::gpu, |world| all_scenarios(world).and_then(|()| scenarios::kernels(world)));
        }
    });
}

#[test]
#[ignore = "starts many processes"]
fn all_of_it_works_over_tcp_and_across_nodes() {
    for (size, per_node, transport) in shapes::SPREAD {
        let nodes: Vec<_> = (0..size).map(|rank| rank / per_node).collect();
        rig::in_child(
            &format!("{nodes:?} {transport}"),
            |child| child.envs(rig::environment()).env("FARSIDE_TRANSPORT", transport),
            || {
                ranks(&nodes, host, all_scenarios);
                ranks(&nodes, Builder::gpu, |world| all_scenarios(world).and_then(|()| scenarios::kernels(world)));
                ranks(&nodes, |builder, rank| if rank % 3 == 0 { builder } else { builder.gpu(rank) }, all_scenarios);
            },
        );
    }
}

#[test]
fn ranks_may_share_a_gpu_or_have_none() {
    rig::run(&[], || {
        ranks(
            &[0, 0],
            |builder, _| builder.gpu(3),
            |world| all_scenarios(world).and_then(|()| scenarios::kernels(world)),
        );
        ranks(&[0, 0], |builder, rank| if rank == 0 { builder } else { builder.any_gpu() }, all_scenarios);
    });
}

#[test]
fn a_kernels_wrong_call_is_an_error() {
    const SOURCE: &str = r#"extern "C" __global__ void stray(int* word) { rocshmem::rocshmem_int_p(word, 1, 5); }"#;
    rig::run(&[], || {
        refused!(World::builder().gpu(8).init(), Argument, "no GPU 8");
        refused!(World::init().unwrap().compile(SOURCE, "stray"), Usage, "on the host");
        ranks(&[0], Builder::gpu, |world| {
            refused!(world.compile("not C++", "stray"), Gpu, "error");
            let (word, kernel) = (world.alloc::<i32>(1)?, world.compile(SOURCE, "stray")?);
            // SAFETY: the kernel takes one pointer, and checks its rank before it writes.
            unsafe { kernel.launch(1, 1, &word.address()) }?;
            refused!(kernel.wait(), Argument, "no PE 5");
            Ok(())
        });
    });
}

#[test]
fn collectives_that_differ_fail_the_world() {
    for len in [0, 3] {
        ranks(&[0, 0], host, |world| {
            let outcome = world.all_reduce_in_place(&mut vec![1; [2, len][world.rank().index()]], Op::Sum);
            assert!(outcome.unwrap_err().to_string().contains("all-reduce of 2 i32"));
            assert!(world.check().is_err());
            Ok(())
        });
    }
}

#[test]
fn survivors_shrink_without_rank_0_and_go_on() {
    let outcomes = try_ranks(&[0, 0, 1, 1], host, |world| {
        // Rank 0 goes once all have started, and the others may hear of it in either call.
        let started = world.barrier();
        assert!(world.rank() != Rank(0), "rank 0 dies");
        assert!(started.and_then(|()| world.barrier()).unwrap_err().to_string().contains("rank 0"));
        let survivors = world.shrink(&[3, 2, 1].map(Rank))?;
        let (word, mut all) = (survivors.alloc::<u32>(1)?, [0; 3]);
        word.local().store(0, world.rank().0)?;
        survivors.all_gather(&word, &mut all)?;
        assert_eq!(all, [3, 2, 1]);
        Ok(())
    });
    assert!(matches!(outcomes[..], [Err(_), Ok(Ok(())), Ok(Ok(())), Ok(Ok(()))]), "{outcomes:?}");
}

#[test]
fn a_members_data_is_not_taken_for_the_place_of_a_broadcast() {
    const BYTES: usize = 16 << 10;
    ranks(&[0, 0], host, |world| {
        let data = world.alloc::<u8>(BYTES)?;
        let outcome = match world.rank() {
            Rank(0) => world.broadcast(&data, Rank(0)),
            // The size, root, segment and offset that a member of the broadcast would tell the root.
            _ => world.all_gather(&[BYTES as u64, 0, 0, 0], &mut [0; 8]),
        };
        assert!(outcome.unwrap_err().to_string().contains("all must call the same"));
        Ok(())
    });
}

#[test]
fn a_heap_that_no_address_space_holds_is_refused() {
    rig::run(&[], || {
        for bytes in [usize::MAX, usize::MAX - 4096, usize::MAX / 2] {
            for builder in [World::builder(), World::builder().gpu(0)] {
                refused!(builder.heap_size(bytes).init(), Exhausted, "does not fit");
            }
        }
    });
}

#[test]
fn one_buffer_can_fill_a_heap_of_any_size() {
    let world = World::builder().heap_size(1001).init().unwrap();
    let all = world.alloc::<u8>(1001).unwrap();
    all.local().store(1000, 7).unwrap();
    assert_eq!(all.local().load(1000), Ok(7));
}

#[test]
fn a_started_get_from_a_rank_that_has_left_fails_alone() {
    ranks(&[0, 1, 2], host, |world| {
        let (data, rest) = (world.alloc::<u32>(1)?, world.split((world.rank().0 < 2).then_some(0), 0)?);
        data.local().store(0, 7)?;
        world.barrier()?;
        let Some(rest) = rest else { return Ok(()) };
        while data.on(Rank(2)).load(0).is_ok() {}
        let gets = [2, 1 - world.rank().0].map(|rank| data.on(Rank(rank)).start_get(0, vec![0]));
        rest.barrier()?;
        let [lost, got] = gets.map(|get| get?.wait());
        assert!(matches!(lost, Err(Error::Remote(text)) if text.contains("rank 2")) && got == Ok(vec![7]));
        rest.barrier()
    });
}

#[test]
fn scans_that_differ_are_errors() {
    ranks(&[0, 0], host, |world| {
        let (me, mut output) = (world.rank().index(), [0; 2]);
        refused!(world.scan(&[1, 2], &mut output, [Op::Sum, Op::Max][me]), Usage, "scan of 2 i32 (Max");
        refused!(world.exclusive_scan(&[1][..me], &mut output[..me], Op::Sum), Usage, "exclusive scan of 0 i32");
        world.barrier()
    });
}

#[test]
fn nobody_waits_for_ever_for_a_rank_that_has_gone() {
    type Work = fn(&World) -> Result<()>;
    let endings: [(Work, &str); 3] = [
        (|_| Ok(()), "left the world"),
        (|_| std::panic::resume_unwind(Box::new(())), "panicked"),
        (|world| world.check().map(|()| world.abort("no input")), "aborted the world: no input"),
    ];
    for (nodes, (end, text), in_barrier) in [[0, 0], [0, 1]]
        .into_iter()
        .flat_map(|nodes| endings.into_iter().flat_map(move |ending| [(nodes, ending, false), (nodes, ending, true)]))
    {
        let outcomes = try_ranks(&nodes, host, |world| {
            let flag = world.alloc::<u32>(1)?;
            match (world.rank(), in_barrier) {
                (Rank(0), _) => end(world),
                (_, true) => world.barrier(),
                (_, false) => flag.wait_until(0, |value| value != 0).map(drop),
            }
        });
        refused!(outcomes[1].as_ref().unwrap().clone(), Remote, text);
    }
}

#[test]
fn a_collective_on_gpus_ends_when_a_member_has_left() {
    rig::run(&[], || {
        ranks(&[0, 0], Builder::gpu, |world| {
            if world.rank() == Rank(1) {
                refused!(world.barrier(), Remote, "destroyed the communicator before collective");
            }
            Ok(())
        });
    });
}

#[test]
fn a_rank_that_leaves_delivers_its_writes_first() {
    ranks(&[0, 1], host, |world| {
        let (data, flag) = (world.alloc::<u8>(1 << 20)?, world.alloc::<u64>(1)?);
        if world.rank() == Rank(0) {
            return data.on(Rank(1)).start_put_signal(0, vec![3; 1 << 20], Signal::set(&flag, 0, 1)).map(drop);
        }
        flag.wait_until(0, |value| value == 1)?;
        assert!(data.local().to_vec()? == vec![3; 1 << 20]);
        Ok(())
    });
}

#[test]
fn one_worlds_memory_is_refused_in_another_and_outlives_its_own() {
    let [one, other] = [(); 2].map(|()| World::builder().heap_size(4096).init().unwrap());
    let [data, foreign] = [&one, &other].map(|world| world.alloc::<u64>(2).unwrap());
    refused!(data.local().put_signal(0, &[1], Signal::set(&foreign, 0, 1)), Argument, "different worlds");
    refused!(one.broadcast(&foreign, Rank(0)), Argument, "another world");
    drop(other);
    foreign.local().store(1, 8).unwrap();
    data.local().copy_from(foreign.local()).unwrap();
    assert_eq!(data.local().to_vec(), Ok(vec![0, 8]));
}

#[test]
fn the_examples_check_their_results_under_the_launcher() {
    tree::succeed(Command::new(env!("CARGO")).args(["build", "--examples"]).current_dir(tree::repository()));
    let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("debug/examples");
    for name in ["histogram", "stencil", "sort"] {
        for (ranks, nodes, transport) in [(1, 1, "auto"), (3, 1, "auto"), (4, 2, "auto"), (5, 3, "tcp")] {
            let script = format!("FARSIDE_HOST_ID=node$((FARSIDE_RANK % {nodes})) exec \"$0\"");
            let mut farside = tree::farside();
            farside.args(["run", "-n", &ranks.to_string(), "sh", "-c", &script]).arg(folder.join(name));
            let output = tree::succeed(farside.env("FARSIDE_TRANSPORT", transport));
            assert!(output.starts_with(name) && output.contains("as one rank"), "{output}");
        }
    }
}

#[test]
fn with_default_features_a_program_compiles_and_no_lower_layer_is_public() {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--package=farside", "--lib", "--message-format=json"]).current_dir(tree::repository());
    let messages = tree::succeed(&mut cargo);
    assert!(!messages.contains("compiler-message"), "{messages}");
    let mut messages = messages.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let library = messages.rfind(|message| message["target"]["name"] == "farside").unwrap();
    let mut files = library["filenames"].as_array().unwrap().iter().filter_map(|file| file.as_str());
    let metadata = std::path::Path::new(files.find(|file| file.ends_with(".rmeta")).unwrap());

    let folder = tempfile::tempdir().unwrap();
    let check = |source: &str| {
        std::fs::write(folder.path().join("user.rs"), source).unwrap();
        let mut rustc = Command::new("rustc");
        rustc.args(["--edition=2024", "--emit=metadata", "user.rs", "-L"]).arg(metadata.parent().unwrap());
        let output = rustc.arg(format!("--extern=farside={}", metadata.display())).current_dir(&folder).output();
        String::from_utf8(output.unwrap().stderr).unwrap()
    };
    assert_eq!(check(include_str!("../../examples/stencil.rs")), "");
    let modules = include_str!("../../src/lib.rs").lines().filter_map(|line| line.strip_prefix("pub mod "));
    let uses: Vec<_> = modules.map(|module| format!("use farside::{module}")).collect();
    let errors = check(&format!("{} fn main() {{}}", uses.concat()));
    assert!(uses.len() > 5 && errors.matches("error[E0").count() == uses.len(), "{errors}");
}
