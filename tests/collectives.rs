//! Collectives, sends and receives give the reference's bits on both executors and over every path.
//!
//! GPU ranks run on the rig. With `TEST_ON_CARD=1` they run on this machine's GPUs instead.

#[path = "collectives/msccl.rs"]
mod msccl;
#[path = "common/ranks.rs"]
mod ranks;
#[path = "common/reference.rs"]
mod reference;
#[path = "common/rig.rs"]
mod rig;
#[path = "collectives/team.rs"]
mod team;

use farside::Rank;
use farside::collective::{Call, Kind, Options};
use farside::device::element::{DataType, Op};
use farside::device::plan::WIPE_PERIOD;
use team::{Case, Member, Setup, on_gpus};

const PLANS: [&str; 5] =
    ["", "one-hop,packets", "two-hop,packets", "one-hop,slots,chunk=512", "two-hop,slots,chunk=768,depth=1"];

#[test]
fn ranks_of_one_node_fold_in_their_order_over_a_network_too() {
    for nodes in [&[0; 3][..], &[0; 4], &[0, 0, 0, 0, 1]] {
        random_calls(Setup { transport: Some(farside::settings::Transport::Tcp), ..Setup::host(nodes) }, 40);
    }
}

/// Seeded calls of every kind, type, operation, alignment and placement, one after another on the same mailboxes.
fn random_calls(setup: Setup, calls: u64) {
    setup.run(|member| {
        for (index, plan) in PLANS.into_iter().enumerate() {
            let comm = member.communicator(&Options { plan: Some(plan.into()), ..Options::default() });
            let scale = if team::on_card() { 8 } else { 1 };
            (0..calls * scale)
                .for_each(|seed| member.verify(&comm, &[Case::random(seed * 8 + index as u64, setup.size())]));
        }
    });
}

#[test]
fn host_ranks_match_the_reference() {
    for size in [1, 2, 3, 4, 8] {
        random_calls(Setup::host(&[0; 8][..size]), 60);
    }
}

#[test]
fn any_tuning_table_keeps_the_bits() {
    let (mut random, mut text) = (fastrand::Rng::with_seed(9), String::new());
    for (kind, from) in Kind::ALL[..8].iter().flat_map(|kind| (0..20).map(move |power| (kind.name(), 1 << power))) {
        let choices = [["auto", "one-hop", "two-hop"], ["", "packets", "slots"], ["", "blocks=1", "blocks=2"]];
        text += &format!("any any {kind} {from} {}\n", choices.map(|words| words[random.usize(..3)]).join(" "));
    }
    let table = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&table, text).unwrap();
    let run = |setup: Setup, calls| {
        setup.run(|member| {
            let comm = member.communicator(&Options::default());
            (0..calls).for_each(|seed| member.verify(&comm, &[Case::random(seed, setup.size())]));
            [5_000, 20_000].iter().for_each(|&count| member.verify(&comm, &[Case::new(Kind::AllReduce, count)]));
        })
    };
    let (path, layouts) = (table.path(), [&[0, 0, 0][..], &[0, 1, 2], &[0, 0, 1, 1]]);
    // A child that runs host ranks has to be told from one that runs GPUs.
    rig::in_child(
        "host",
        |child| child.env("FARSIDE_TUNING", path),
        || {
            // SAFETY: no other thread has been started.
            unsafe { std::env::remove_var("RIG_CASE") };
            layouts.iter().for_each(|nodes| run(Setup::host(nodes), 40));
        },
    );
    rig::in_child(
        "GPUs",
        |child| child.envs(rig::environment()).env("RIG_MULTIPROCESSORS", "3").env("FARSIDE_TUNING", path),
        || {
            [layouts[0], layouts[2]].iter().for_each(|nodes| run(Setup::gpus(nodes), 10));
        },
    );
}

#[test]
fn host_ranks_on_several_nodes_match_the_reference() {
    for nodes in [&[0, 1][..], &[0, 1, 0, 1, 1], &[0, 1, 2, 3, 4]] {
        random_calls(Setup::host(nodes), 20);
    }
}

/// Nodes with these many ranks each, which take turns in the order of ranks.
fn dealt(sizes: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let mut places: Vec<_> =
        sizes.into_iter().enumerate().flat_map(|(node, size)| (0..size).map(move |nth| (nth, node))).collect();
    places.sort();
    places.into_iter().map(|(_, node)| node).collect()
}

/// Each kind in turn, over several rounds and in one.
fn every_kind(setup: Setup, seeds: u64) {
    setup.run(|member| {
        for plan in ["", "two-hop,chunk=512"] {
            let comm = member.communicator(&Options { plan: Some(plan.into()), ..Options::default() });
            // Among many, an all-to-all would take more sockets than one process may have.
            for seed in
                (0..9 * seeds).filter(|seed| setup.size() < 20 || Kind::ALL[*seed as usize % 9] != Kind::AllToAll)
            {
                let (kind, case) = (Kind::ALL[seed as usize % 9], Case::random(seed, setup.size()));
                let count = 1 + case.count % if kind.blocks(2, true) == [1, 1] { 4000 } else { 150 };
                member.verify(&comm, &[Case { kind, count, bias: case.bias && kind == Kind::AllReduce, ..case }]);
            }
        }
    });
}

#[test]
fn tiers_match_the_reference_on_the_host() {
    every_kind(Setup::host(&dealt([2, 2])), 4);
    every_kind(Setup::host(&dealt([10, 9])), 1);
    every_kind(Setup::host(&dealt([2, 5, 2, 3, 2])), 2);
    every_kind(Setup::host(&dealt([1; 11])), 2);
    every_kind(Setup::host(&dealt([1; 16])), 2);
}

#[test]
fn tiers_match_the_reference_where_nodes_form_groups_of_several_sizes() {
    every_kind(Setup::host(&dealt((0..35).map(|node| 1 + usize::from(node % 16 == 2)))), 1);
}

#[test]
#[ignore = "starts many ranks"]
fn tiers_match_the_reference_through_relays_and_on_many_gpus() {
    every_kind(Setup::host(&dealt([1; 129])), 1);
    on_gpus(&[], || every_kind(Setup { on_gpu: 0x6_0001_0007, ..Setup::host(&dealt([1; 35])) }, 1));
}

#[test]
fn tiers_match_the_reference_on_gpus() {
    on_gpus(&[], || {
        every_kind(Setup::gpus(&dealt([3, 2])), 2);
        every_kind(Setup { on_gpu: 0x8023, ..Setup::host(&dealt([1; 16])) }, 1);
    });
    on_gpus(&[("RIG_WAVE", "64")], || every_kind(Setup { on_gpu: 0b10110, ..Setup::host(&dealt([2, 2, 1])) }, 1));
}

#[test]
fn large_calls_in_tiers_go_round_their_rings_and_borrow_lanes() {
    let work = |member: &Member| {
        let comm = member.communicator(&Options::default());
        let bytes =
            |kind, count: usize, in_place| Case { datatype: DataType::U64, in_place, ..Case::new(kind, count / 8) };
        member.verify(&comm, &[bytes(Kind::AllToAll, 1_100_008, false)]);
        member.verify(&comm, &[bytes(Kind::AllToAll, 1_100_008, true)]);
        let comm = member.communicator(&Options { plan: Some("chunk=1K".into()), ..Options::default() });
        member.verify(&comm, &[bytes(Kind::AllReduce, 200_008, true), bytes(Kind::AllGather, 50_008, false)]);
    };
    on_gpus(&[], || Setup { on_gpu: 0b0111, ..Setup::host(&[0, 0, 1, 1]) }.run(work));
    Setup::host(&[0, 0, 1, 1]).run(work);
}

#[test]
fn messages_with_and_without_lanes_follow_each_other_in_one_launch() {
    // Among eight ranks all but the last size need a lane, and only the first keeps eight blocks busy.
    const SIZES: [usize; 7] = [600_000, 300_000, 300_000, 300_000, 300_000, 300_000, 290_000];
    rig::run(&[("RIG_MULTIPROCESSORS", "8")], || {
        Setup { on_gpu: 1, ..Setup::host(&[0, 1, 0, 1, 0, 1, 0, 1]) }.run(|member| {
            let comm = member.communicator(&Options::default());
            let data = [0, 1].map(|seed| reference::input(DataType::U8, SIZES[0], seed));
            let inputs = data.each_ref().map(|data| member.store(data, 0));
            for (peers, sizes) in [(&[1][..], &SIZES[..]), (&[2], &SIZES), (&[1, 3, 5, 7], &SIZES[5..])] {
                let (mut calls, mut expected) = (Vec::new(), Vec::new());
                for (&peer, (nth, &count)) in
                    peers.iter().flat_map(|peer| [peer].into_iter().cycle().zip(sizes.iter().enumerate()))
                {
                    let which = (nth + peer / 2) % 2;
                    if member.rank == 0 {
                        calls.push(Call {
                            root: Rank(peer as u32),
                            ..Call::new(Kind::Send, inputs[which], 0, count, DataType::U8)
                        });
                    } else if member.rank == peer {
                        let output = member.store(&vec![0; count], 0);
                        calls.push(Call::new(Kind::Recv, 0, output, count, DataType::U8));
                        expected.push((output, &data[which][..count]));
                    }
                }
                member.submit(&comm, &calls).unwrap();
                expected.iter().for_each(|&(output, wanted)| assert!(member.load(output, wanted.len()) == wanted));
            }
            member.meet();
        });
    });
}

#[test]
fn gpu_ranks_match_the_reference() {
    on_gpus(&[], || [1, 2, 3, 8].into_iter().for_each(|size| random_calls(Setup::gpus(&[0; 8][..size]), 20)));
    on_gpus(&[("RIG_WAVE", "64")], || random_calls(Setup::gpus(&[0; 4]), 20));
}

#[test]
fn gpu_ranks_without_peer_access_or_on_several_nodes_match_the_reference() {
    on_gpus(&[("RIG_PEERS", "01,23")], || {
        random_calls(Setup::gpus(&[0; 4]), 8);
        random_calls(Setup::gpus(&[0, 0, 1, 2]), 8);
    });
}

#[test]
fn large_transfers_of_gpus_spread_over_several_sockets_whose_threads_end_with_the_world() {
    let porters = || {
        let name = |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("comm")).ok();
        std::fs::read_dir("/proc/self/task")
            .unwrap()
            .flatten()
            .filter_map(name)
            .filter(|name| name.contains("porter"))
            .count()
    };
    rig::run(&[("RIG_MULTIPROCESSORS", "3"), ("FARSIDE_SOCKET_THREADS", "2")], || {
        for nodes in [[0, 1, 2], [0, 1, 1]] {
            Setup { on_gpu: 0b011, ..Setup::host(&nodes) }.run(|member| {
                let comm = member.communicator(&Options { plan: Some("chunk=32K".into()), ..Options::default() });
                member.verify(&comm, &[Kind::AllReduce, Kind::AllToAll].map(|kind| Case::new(kind, 100_001)));
                member.meet();
                assert!(porters() >= 4);
                member.meet();
                // The root leaves while its data is under way.
                member.verify(&comm, &[Case::new(Kind::Broadcast, 50_000)]);
            });
        }
        // A thread that has been joined may still be listed for a moment.
        while porters() > 0 {
            std::thread::yield_now();
        }
    });
}

#[test]
fn host_and_gpu_ranks_in_one_team_get_the_same_bits() {
    on_gpus(&[], || {
        random_calls(Setup { on_gpu: 0b101, ..Setup::host(&[0; 4]) }, 20);
        random_calls(Setup { on_gpu: 0b10, ..Setup::host(&[0, 1]) }, 8);
    });
}

fn every_reduction(setup: Setup) {
    setup.run(|member| {
        for plan in ["packets", "slots"] {
            let comm = member.communicator(&Options { plan: Some(plan.into()), ..Options::default() });
            for (&datatype, &op) in
                DataType::ALL.iter().flat_map(|datatype| Op::ALL.iter().map(move |op| (datatype, op)))
            {
                member.verify(&comm, &[Case { datatype, op, harsh: true, ..Case::new(Kind::AllReduce, 1500) }]);
            }
        }
    });
}

#[test]
fn every_type_and_operation_keeps_its_bits_on_extreme_values() {
    every_reduction(Setup::host(&[0; 3]));
    every_reduction(Setup::host(&[0, 1, 2]));
    on_gpus(&[], || [3, 1].into_iter().for_each(|size| every_reduction(Setup::gpus(&[0; 3][..size]))));
}

fn everywhere(size: usize, work: impl Fn(&Member) + Sync + Copy) {
    Setup::host(&[0; 8][..size]).run(work);
    on_gpus(&[], || Setup::gpus(&[0; 8][..size]).run(work));
}

/// As `everywhere`, and in tiers too.
fn at_any_width(size: usize, work: impl Fn(&Member) + Sync + Copy) {
    everywhere(size, work);
    let nodes = &[0, 1, 0, 1][..size];
    Setup::host(nodes).run(work);
    on_gpus(&[], || Setup::gpus(nodes).run(work));
}

#[test]
fn a_group_of_many_mixed_collectives_runs_in_order() {
    at_any_width(3, |member| {
        let comm = member.communicator(&Options::default());
        let cases: Vec<_> =
            (0..40).map(|seed| Case { count: 1 + seed as usize * 77, ..Case::random(seed, 3) }).collect();
        member.verify(&comm, &cases);
    });
}

#[test]
fn hundreds_of_small_collectives_overlap_however_each_rank_groups_them() {
    let work = |member: &Member| {
        // The tags wrap in the first group.
        let options = Options { first_sequence: 2 * u64::from(WIPE_PERIOD) - 30, ..Options::default() };
        let comm = member.communicator(&options);
        let case = |seed: u64| {
            let count = if seed % 41 == 40 { 9000 } else { 1 + seed as usize * 7 % 300 };
            Case { count, datatype: DataType::Bf16, bias: false, ..Case::random(seed, 3) }
        };
        let cases: Vec<_> = (0..if team::on_card() { 2000 } else { 150 }).map(case).collect();
        cases.chunks([150, 37, 1][member.rank]).for_each(|group| member.verify(&comm, group));

        // Each of these triples what the one before left.
        let buffer = member.store(&1u64.to_le_bytes(), 0);
        member.submit(&comm, &[Call::new(Kind::AllReduce, buffer, buffer, 1, DataType::U64); 20]).unwrap();
        assert_eq!(member.load(buffer, 8), 3u64.pow(20).to_le_bytes());
    };
    on_gpus(&[], || [0b111, 0b011].into_iter().for_each(|on_gpu| Setup { on_gpu, ..Setup::host(&[0; 3]) }.run(work)));
}

#[test]
fn windows_give_the_same_bits_without_staging() {
    everywhere(3, |member| {
        let comm = member.communicator(&Options { plan: Some("window".into()), ..Options::default() });
        let _window = comm.register(member.arena.address(), member.arena.len(), true).unwrap();
        let call = Call::new(Kind::AllReduce, member.arena.address(), member.arena.address(), 64, DataType::F32);
        assert_eq!(comm.describe(&call).algorithm, farside::collective::plan::Algorithm::Window);
        for seed in 0..60 {
            let case = Case::random(seed, 3);
            member.verify(&comm, &[Case { skew: [0; 2], shift: case.skew[0], ..case }]);
        }
    });
}

#[test]
fn large_blocks_cross_a_network_into_windows_whoever_has_them() {
    for nodes in [&[0, 1][..], &[0, 1, 2]] {
        Setup::host(nodes).run(|member| {
            let comm = member.communicator(&Options::default());
            let mut window = Some(comm.register(member.arena.address(), member.arena.len(), true).unwrap());
            for seed in 0..4 {
                // Then a rank offers no place, and all go by the plan.
                window.take_if(|_| seed == 2 && member.rank == 1);
                let cases = [Kind::AllToAll, Kind::Broadcast, Kind::AllGather, Kind::Barrier].map(|kind| Case {
                    skew: [8, 3],
                    root: seed as usize % 2,
                    in_place: seed % 2 == 1,
                    seed,
                    ..Case::new(kind, 33_001)
                });
                member.verify(&comm, &cases);
            }
        });
    }
}

#[test]
fn a_mismatch_across_a_network_leaves_the_outputs_as_they_were() {
    for counts in [[2, 3], [2, 40_000], [40_000, 40_001]] {
        Setup::host(&[0, 1]).run(|member| {
            let comm = member.communicator(&Options::default());
            let _window = comm.register(member.arena.address(), member.arena.len(), true).unwrap();
            let [input, output] = [1, 0].map(|byte| member.store(&vec![byte; 400_000], 0));
            member.meet();
            let call = Call::new(Kind::AllGather, input, output, counts[member.rank], DataType::F32);
            let message = member.submit(&comm, &[call]).unwrap_err().to_string();
            assert!(counts.iter().all(|count| message.contains(&format!("all-gather of {count} f32"))), "{message}");
            member.meet();
            assert!(member.load(output, 400_000).iter().all(|&byte| byte == 0));
        });
    }
}

#[test]
fn messages_between_all_pairs_progress_together_at_any_size() {
    at_any_width(4, |member| {
        let comm = member.communicator(&Options { plan: Some("chunk=2K".into()), ..Options::default() });
        for seed in 0..4 {
            // Several messages for each pair, more in all than one launch holds, and posted in each rank's own order.
            let length = |from: usize, to: usize, nth: usize| {
                [0, 3, 4096, 150_001]
                    [fastrand::Rng::with_seed((seed * 999 + from * 99 + to * 9 + nth) as u64).usize(..4)]
            };
            let data = |from, to, nth| {
                reference::input(DataType::U8, length(from, to, nth), (from * 99 + to * 9 + nth) as u64)
            };
            let (me, mut calls, mut expected) = (member.rank, Vec::new(), Vec::new());
            member.reset();
            for (peer, nth) in (0..4).flat_map(|shift| (0..4).map(move |nth| ((me * 3 + shift) % 4, nth))) {
                let (sent, wanted) = (data(me, peer, nth), data(peer, me, nth));
                let (input, output) = (member.store(&sent, nth), member.store(&vec![0; wanted.len()], peer));
                let ends = [(Kind::Recv, wanted.len()), (Kind::Send, sent.len())];
                calls.extend(ends.map(|(kind, count)| Call {
                    root: Rank(peer as u32),
                    ..Call::new(kind, input, output, count, DataType::U8)
                }));
                expected.push((output, wanted));
            }
            member.submit(&comm, &calls).unwrap();
            expected.iter().for_each(|(output, wanted)| assert!(member.load(*output, wanted.len()) == *wanted));
        }
    });
}

#[test]
fn small_sends_finish_before_their_receives_are_posted() {
    everywhere(2, |member| {
        let comm = member.communicator(&Options::default());
        let (input, output) = (member.store(&[member.rank as u8 + 1; 8], 0), member.store(&[0; 8], 0));
        for kind in [Kind::Send, Kind::Send, Kind::Recv, Kind::Recv] {
            member
                .submit(
                    &comm,
                    &[Call { root: Rank(1 - member.rank as u32), ..Call::new(kind, input, output, 8, DataType::U8) }],
                )
                .unwrap();
        }
        assert_eq!(member.load(output, 8), [2 - member.rank as u8; 8]);
    });
}

#[test]
fn small_and_large_messages_of_cpus_keep_their_order_however_far_the_sender_is_ahead() {
    for (nodes, seed) in [[0, 0], [0, 1]].iter().flat_map(|nodes| (0..3).map(move |seed| (nodes, seed))) {
        Setup::host(nodes).run(|member| {
            let (comm, mut random) = (member.communicator(&Options::default()), fastrand::Rng::with_seed(seed));
            let mut own = fastrand::Rng::with_seed(seed + member.rank as u64);
            let sizes = [1, 8, 32, 33, 5000, 33_535, 33_536, 65_535, 65_536, 700_000];
            let mut sizes = std::iter::repeat_with(|| sizes[random.usize(..[3, 6, 10][seed as usize])])
                .take(300)
                .zip(0..)
                .peekable();
            while sizes.peek().is_some() {
                member.reset();
                let data = |(count, seed)| reference::input(DataType::U8, count, seed);
                let group: Vec<_> = sizes.by_ref().take(own.usize(1..12)).map(data).collect();
                let call = |data: &Vec<u8>| {
                    let place = member.store(&if member.rank == 0 { data.clone() } else { vec![0; data.len()] }, 1);
                    let kind = [Kind::Send, Kind::Recv][member.rank];
                    Call {
                        root: Rank(1 - member.rank as u32),
                        ..Call::new(kind, place, place, data.len(), DataType::U8)
                    }
                };
                let calls: Vec<_> = group.iter().map(call).collect();
                member.submit(&comm, &calls).unwrap();
                assert!(calls.iter().zip(&group).all(|(call, data)| member.load(call.output, data.len()) == *data));
            }
        });
    }
}

#[test]
fn results_stay_right_while_packet_tags_wrap() {
    everywhere(2, |member| {
        let comm =
            member.communicator(&Options { first_sequence: 2 * u64::from(WIPE_PERIOD) - 4, ..Options::default() });
        (0..8).for_each(|seed| member.verify(&comm, &[Case { seed, ..Case::new(Kind::AllReduce, 4) }]));
    });
}

#[test]
fn a_mismatch_fails_every_rank_with_both_calls() {
    let usual = Call::new(Kind::AllReduce, 0, 0, 80_000, DataType::F32);
    let odd = [
        (Call { count: 80_002, ..usual }, "all-reduce of 80002 f32"),
        (Call { count: 10, ..usual }, "all-reduce of 10 f32"),
        (Call { datatype: DataType::Bf16, ..usual }, "of 80000 bf16"),
        (Call { reduction: Op::Max.into(), ..usual }, "(Max)"),
        (Call { kind: Kind::Broadcast, ..usual }, "broadcast of 80000 f32 with root 0"),
        (Call { kind: Kind::AllToAll, count: 10, ..usual }, "all-to-all of 10 f32"),
    ];
    let check = |setup: Setup| {
        for (call, words) in odd {
            setup.run(|member| {
                let (comm, buffer) = (member.communicator(&Options::default()), member.store(&vec![0; 400_000], 0));
                let call = Call { input: buffer, output: buffer, ..if member.rank == 0 { call } else { usual } };
                member.meet();
                let message = member.submit(&comm, &[call]).unwrap_err().to_string();
                assert!(
                    [words, "all-reduce of 80000 f32 (Sum)", "rank 0"].iter().all(|part| message.contains(part)),
                    "{message}"
                );
            });
        }
    };
    check(Setup::host(&[0, 0, 1]));
    on_gpus(&[], || [[0; 3], [0, 0, 1]].iter().for_each(|nodes| check(Setup::gpus(nodes))));
}

#[test]
fn a_small_mismatch_of_type_kind_root_or_message_gives_both_sides() {
    let call = |kind, count, datatype, root| Call { root: Rank(root), ..Call::new(kind, 0, 0, count, datatype) };
    let (sum, [f32, bf16]) = (call(Kind::AllReduce, 1, DataType::F32, 0), [DataType::F32, DataType::Bf16]);
    let cases = [
        ([call(Kind::AllReduce, 1, bf16, 0), sum], ["all-reduce of 1 bf16", "all-reduce of 1 f32"]),
        ([call(Kind::AllGather, 1, f32, 0), sum], ["all-gather of 1 f32", "in collective 1, "]),
        ([0, 1].map(|root| call(Kind::Broadcast, 1, f32, root)), ["with root 0", "with root 1"]),
        ([call(Kind::Send, 8, f32, 1), call(Kind::Recv, 9, f32, 0)], ["a send of 8 f32", "a receive of 9 f32"]),
        ([call(Kind::Send, 8, bf16, 1), call(Kind::Recv, 4, f32, 0)], ["a send of 8 bf16", "a receive of 4 f32"]),
        ([call(Kind::Send, 8, f32, 1), call(Kind::Recv, 20_000, f32, 0)], ["a send of 8 f32", "a receive of 20000"]),
        ([call(Kind::Send, 20_000, f32, 1), call(Kind::Recv, 8, f32, 0)], ["a send of 20000", "a receive of 8 f32"]),
    ];
    let check = |setup: Setup| {
        for (calls, words) in cases {
            setup.run(|member| {
                let (comm, buffer) = (member.communicator(&Options::default()), member.store(&[0; 80_000], 0));
                member.meet();
                let sent = member.submit(&comm, &[Call { input: buffer, output: buffer, ..calls[member.rank] }]);
                // A small send is over before its receive has looked at it.
                assert!(sent.is_err() || calls[member.rank].kind == Kind::Send);
                let message = member.world.health().wait_until(|| false).unwrap_err().to_string();
                assert!(words.iter().all(|part| message.contains(part)), "{message}");
            });
        }
    };
    [[0, 0], [0, 1]].iter().for_each(|nodes| check(Setup::host(nodes)));
    on_gpus(&[], || [[0, 0], [0, 1]].iter().for_each(|nodes| check(Setup::gpus(nodes))));
}

#[test]
fn failing_the_world_ends_a_call_that_waits() {
    everywhere(2, |member| {
        let comm = member.communicator(&Options::default());
        member.meet();
        if member.rank == 0 {
            let buffer = member.store(&[0; 64], 0);
            let error =
                member.submit(&comm, &[Call::new(Kind::AllReduce, buffer, buffer, 16, DataType::F32)]).unwrap_err();
            assert!(error.to_string().contains("given up"), "{error}");
        } else {
            std::thread::sleep(std::time::Duration::from_millis(50));
            member.world.health().fail(farside::Error::Usage("given up".into()));
        }
    });
}

#[test]
fn sends_and_groups_on_the_host_fail_when_their_peer_has_left() {
    for nodes in [[0, 0], [0, 1]] {
        for kinds in [&[Kind::Send][..], &[Kind::Recv, Kind::Recv], &[Kind::AllReduce, Kind::AllGather]] {
            Setup::host(&nodes).run(|member| {
                let (comm, buffer) = (member.communicator(&Options::default()), member.arena.address());
                member.meet();
                if member.rank == 1 {
                    let calls: Vec<_> =
                        kinds.iter().map(|&kind| Call::new(kind, buffer, buffer, 8 << 20, DataType::U8)).collect();
                    let error = member.submit(&comm, &calls).unwrap_err().to_string();
                    assert!(error.contains("rank 0") && error.contains("has left the world"), "{error}");
                }
            });
        }
    }
}

#[test]
fn graphs_and_plain_calls_on_two_streams_run_in_the_order_of_their_launches() {
    let check = |nodes: &[usize]| {
        Setup::gpus(nodes).run(|member| {
            let (comm, gpu) = (member.communicator(&Options::default()), member.world.place().gpu().unwrap());
            let streams = [gpu.stream().unwrap(), gpu.stream().unwrap()];
            let [a, b] = streams.each_ref().map(|stream| stream.raw());
            let words = |value: u64| reference::buffer(DataType::U64, (0..3000).map(|i| value.wrapping_mul(i)));
            let buffer = member.store(&words(1), 0);
            // Each call triples the buffer, so one that is lost, early or concurrent shows.
            let call = Call::new(Kind::AllReduce, buffer, buffer, 3000, DataType::U64);
            // SAFETY: the arena outlives the communicator's work.
            let triple = |stream| unsafe { farside::collective::submit(&[(&comm, call, stream)]) };
            let chain = gpu.capture(a, || (0..3).try_for_each(|_| triple(a))).unwrap();
            let event = gpu.event(false).unwrap();
            let join = |from, to| event.record(from).and_then(|()| event.hold(to));
            let forked =
                gpu.capture(a, || join(a, b).and(triple(a)).and(triple(b)).and(triple(a)).and(join(b, a))).unwrap();
            member.meet();
            let (mut random, mut calls) = (fastrand::Rng::with_seed(3), 0);
            for _ in 0..if team::on_card() { 1000 } else { 30 } {
                let (graph, stream) =
                    (random.choice([None, Some(&chain), Some(&forked)]).unwrap(), [a, b][fastrand::usize(..2)]);
                // SAFETY: as above.
                graph.map_or_else(|| triple(stream), |graph| unsafe { graph.launch(stream) }).unwrap();
                calls += if graph.is_some() { 3 } else { 1 };
            }
            comm.flush().unwrap();
            assert!(member.load(buffer, 24_000) == words(3u64.wrapping_pow(calls)));
            member.meet();
        });
    };
    on_gpus(&[], || [[0; 3], [0, 1, 0]].iter().for_each(|nodes| check(nodes)));
}
