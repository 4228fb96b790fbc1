//! Starting worlds, teams and derived worlds, with threads as ranks.

#[path = "common/ranks.rs"]
mod ranks;
#[path = "common/rig.rs"]
mod rig;
#[path = "common/time.rs"]
mod time;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use farside::bootstrap::UniqueId;
use farside::gpu::Link;
use farside::world::{Health, JoinOptions, Place, Region, World};
use farside::{Error, Rank};
use time::with_enough_time;

fn failure(world: &World) -> String {
    world.health().wait_until(|| false).unwrap_err().to_string()
}

fn address_of(id: &UniqueId) -> SocketAddr {
    format!("{id:?}").trim_start_matches("UniqueId(").trim_end_matches(')').parse().unwrap()
}

fn join_within(id: &UniqueId, rank: usize, size: usize, milliseconds: u64) -> farside::Result<World> {
    let options = JoinOptions { timeout: Some(Duration::from_millis(milliseconds)), ..Default::default() };
    World::join_with(id, Rank(rank as u32), size, Place::Host, Health::new(), &options)
}

#[test]
fn every_rank_learns_every_value_and_the_same_nodes() {
    for size in [1, 2, 3, 10, 80] {
        let nodes: Vec<_> = (0..size).map(|rank| 6 - rank % 7).collect();
        ranks::world(&nodes, |world| {
            let team = world.team();
            let names = team.all_gather(format!("I am {}", team.rank())).unwrap();
            assert!(names.into_iter().eq((0..size).map(|rank| format!("I am {rank}"))));
            for peer in Rank::all(size) {
                let near = nodes[peer.index()] == nodes[team.rank().index()];
                assert_eq!((team.node_of(peer), team.link_to(peer) != Link::Network), (peer.index() % 7, near));
            }
            assert_eq!(world.describe(Rank(0)), format!("rank 0 (node6, pid {})", std::process::id()));
        });
    }
}

#[test]
fn values_combine_in_order_and_the_first_that_fails_or_differs_is_named() {
    ranks::world(&Vec::from_iter((0..21).map(|rank| rank / 8)), |world| {
        let (team, me) = (world.team(), world.rank().0);
        let joined = team.combine(Ok(format!("{me} ")), |earlier, later| earlier + &later);
        assert_eq!(joined, Ok((0..21).map(|rank| format!("{rank} ")).collect()));
        assert_eq!(team.disagreement(7), Ok(None));
        for odd in [3, 8, 10, 20] {
            let found = team.disagreement(u32::from(me >= odd) + u32::from(me > odd));
            assert_eq!(found, Ok(Some([(0, world.describe(Rank(0))), (1, world.describe(Rank(odd)))])));
        }
        let outcome = team.agree(if me % 9 == 8 { Err(Error::Gpu(format!("no {me}"))) } else { Ok(()) });
        let told = format!("{} failed: no 8", world.describe(Rank(8)));
        assert_eq!(outcome.unwrap_err().to_string(), if me % 9 == 8 { format!("no {me}") } else { told });
    });
}

#[test]
fn a_gathered_value_may_be_larger_than_any_frame() {
    let text = |rank: u32| rank.to_string().repeat(33 << 20);
    ranks::world(&[0, 1], |world| assert!(world.team().all_gather(text(world.rank().0)) == Ok(vec![text(0), text(1)])));
}

#[test]
fn an_id_survives_text_and_garbage_is_refused() {
    let id = UniqueId::local().unwrap();
    assert_eq!(format!(" {id}\r\n").to_uppercase().parse(), Ok(id));
    assert!(UniqueId::from_bytes([0; 128]).is_err() && "12ab".parse::<UniqueId>().is_err());
    assert!(matches!(ranks::join(&id, 2, 2, 0), Err(Error::Argument(_))));
    id.discard();
}

#[test]
fn a_split_orders_by_key_and_leaves_out_the_colorless() {
    ranks::world(&[0, 0, 1, 1, 2], |world| {
        let me = world.rank().0;
        let team = world.team().split((me != 2).then_some(i64::from(me % 2)), -i64::from(me)).unwrap();
        let listed = team.map(|team| team.all_gather(me).unwrap());
        assert_eq!(listed, [Some(vec![4, 0]), Some(vec![3, 1]), None][if me == 2 { 2 } else { me as usize % 2 }]);
        if me >= 3 {
            let pair = world.team().subset(&[Rank(4), Rank(3)]);
            assert_eq!((pair.all_gather(me), pair.node_of(Rank(1))), (Ok(vec![4, 3]), 1));
        }
    });
}

#[test]
fn ranks_in_different_calls_are_told_so() {
    ranks::world(&[0, 0], |world| {
        let team = world.team();
        let error = if world.rank() == Rank(0) { team.split(None, 0).err() } else { team.agree(Ok(())).err() };
        assert!(error.unwrap().to_string().contains("are in different collective calls"));
    });
}

#[test]
fn waiting_for_a_rank_that_has_left_is_an_error() {
    ranks::world(&[0, 1, 2], |world| {
        if world.rank() != Rank(2) {
            let message = world.team().all_gather(0).unwrap_err().to_string();
            assert!(message.contains("rank 2 (node2") && message.contains("has left"), "{message}");
        }
    });
}

#[test]
fn ranks_that_never_join_are_named() {
    with_enough_time(|factor| {
        let id = UniqueId::local().unwrap();
        for error in ranks::threads(3, |index| join_within(&id, 2 * index, 5, 1000 * factor).unwrap_err()) {
            assert!(
                matches!(&error, Error::Timeout(text) if text.starts_with("ranks 1, 3 of 5 did not join")),
                "{error}"
            );
        }
    });
}

#[test]
fn a_duplicate_rank_or_another_size_is_named_to_all() {
    for (claims, complaint) in
        [([(0, 4), (1, 4), (1, 4)], "are the same rank"), ([(0, 3), (1, 3), (2, 4)], "joins a world of")]
    {
        let id = UniqueId::local().unwrap();
        for error in ranks::threads(3, |index| ranks::join(&id, claims[index].0, claims[index].1, index).unwrap_err()) {
            assert!(error.to_string().contains(complaint), "{error}");
        }
        id.discard();
    }
}

#[test]
fn a_used_id_is_refused() {
    let id = UniqueId::local().unwrap();
    ranks::threads(2, |rank| ranks::join(&id, rank, 2, 0).unwrap());
    assert!(ranks::join(&id, 0, 2, 0).unwrap_err().to_string().contains("its unique id has been used"));
}

#[test]
fn another_thread_can_end_a_start_up_and_the_others_hear_why() {
    with_enough_time(|factor| {
        let (id, health) = (UniqueId::local().unwrap(), Health::new());
        let errors = ranks::threads(3, |index| match index {
            0 => World::join(&id, Rank(0), 3, Place::Host, health.clone()).err(),
            1 => ranks::join(&id, 1, 3, 0).err(),
            _ => {
                std::thread::sleep(Duration::from_millis(500 * factor));
                health.fail(Error::Usage("given up".into()));
                None
            }
        });
        assert_eq!(errors[0], Some(Error::Usage("given up".into())));
        for other in [errors[1].clone(), ranks::join(&id, 2, 3, 0).err()] {
            let message = other.unwrap().to_string();
            assert!(message.starts_with("rank 0 (") && message.ends_with("failed: given up"), "{message}");
        }
    });
}

#[test]
fn strangers_at_the_rendezvous_are_dropped_and_delay_nobody() {
    let id = UniqueId::local().unwrap();
    let call = || TcpStream::connect(address_of(&id)).unwrap();
    let silent: Vec<_> = (0..200).map(|_| call()).collect();
    for opening in [&b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"[..], &[&b"farside\0"[..], &[7; 56]].concat()] {
        let (mut stranger, mut heard) = (call(), Vec::new());
        stranger.write_all(opening).unwrap();
        _ = stranger.read_to_end(&mut heard);
        assert!(heard.len() <= 32, "more than a greeting");
    }
    ranks::threads(3, |rank| ranks::join(&id, rank, 3, rank).unwrap());
    drop(silent);
}

#[test]
fn a_fixed_address_serves_one_world_after_another_and_checks_the_token() {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let id = UniqueId::fixed(address, "right");
    assert!(join_within(&id, 1, 2, 50).unwrap_err().to_string().starts_with("rank 0 did not open the rendezvous"));
    ranks::threads(2, |rank| {
        if rank == 1 {
            let intruder = ranks::join(&UniqueId::fixed(address, "wrong"), 1, 2, 0).unwrap_err().to_string();
            assert!(intruder.contains("does not share this job's secret"), "{intruder}");
        }
        for _ in 0..20 {
            assert_eq!(ranks::join(&id, rank, 2, 0).unwrap().team().all_gather(rank), Ok(vec![0, 1]));
        }
    });
}

#[test]
fn one_failure_reaches_every_rank() {
    let nodes: Vec<_> = (0..20).map(|rank| rank / 3).collect();
    let worlds = ranks::world(&nodes, |world| world);
    worlds[13].health().fail(Error::Gpu("it melted".into()));
    for world in worlds.iter().filter(|world| world.rank() != Rank(13)) {
        assert_eq!(failure(world), format!("{} failed: it melted", world.describe(Rank(13))));
    }
}

#[test]
fn a_kernels_fault_is_explained() {
    let health = Health::new();
    health.explain_with(Box::new(|fault| Error::Usage(format!("fault {}", fault[0]))));
    health.alarm().faulted.store(1, std::sync::atomic::Ordering::Release);
    health.alarm().abort.store(1, std::sync::atomic::Ordering::Release);
    assert_eq!(health.wait_until(|| false), Err(Error::Usage("fault 0".into())));
}

#[test]
fn a_derived_world_outlives_its_failed_parent() {
    ranks::world(&[0, 0, 1, 1], |world| {
        if world.rank() == Rank(0) {
            return world.health().fail(Error::Gpu("it melted".into()));
        }
        failure(&world);
        let members = [3, 1, 2].map(Rank);
        let (old_rank, child) = (world.rank(), world.derive(&members, Place::Host, Health::new()).unwrap());
        drop(world);
        assert_eq!(child.team().all_gather(old_rank), Ok(members.to_vec()));
        let segment = child.team().expose(Region::new(&Place::Host, 8)).unwrap();
        assert_eq!(segment.mapped(Rank(0)).is_some(), old_rank != Rank(1));
    });
}

#[test]
fn deriving_with_a_rank_that_has_left_fails_on_all() {
    for leaver in [0, 2] {
        // Or the one that fails first leaves too, and is named instead.
        let failed = std::sync::Barrier::new(2);
        ranks::world(&[0, 0, 1], |world| {
            if world.rank() != Rank(leaver) {
                let message = world.derive(&[0, 1, 2].map(Rank), Place::Host, Health::new()).unwrap_err().to_string();
                failed.wait();
                assert!(message.contains(&format!("rank {leaver} (")) && message.contains("has left"), "{message}");
            }
        });
    }
}

#[test]
fn a_refused_first_call_to_a_living_rank_fails_the_world() {
    // Each listener gives way to one at another port, so that calls are refused as by a firewall.
    let refuse_calls = || {
        let elsewhere = TcpListener::bind("127.0.0.1:0").unwrap();
        elsewhere.set_nonblocking(true).unwrap();
        // SAFETY: the process is this test's own, and every descriptor stays open. A socket without a peer listens.
        (3..1024).for_each(|fd| unsafe {
            let mut address = [0u8; 0];
            if libc::getsockname(fd, address.as_mut_ptr().cast(), &mut 0) == 0
                && libc::getpeername(fd, address.as_mut_ptr().cast(), &mut 0) != 0
            {
                libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&elsewhere), fd);
            }
        })
    };
    let body = || {
        let worlds = ranks::world(&[0, 1, 2, 3, 4, 5], |world| world);
        refuse_calls();
        ranks::threads(6, |rank| {
            // Pairs that are not linked yet exist whatever the order of arrival.
            for peer in Rank::all(6).filter(|peer| peer.index() != rank) {
                let pair = [peer.min(Rank(rank as u32)), peer.max(Rank(rank as u32))];
                _ = worlds[rank].team().subset(&pair).all_gather(());
            }
            let message = failure(&worlds[rank]);
            assert!(message.contains("a firewall refuses the call"), "{message}");
        });
    };
    rig::in_child("", |child| child.env("NCCL_SOCKET_IFNAME", "lo"), body);
}
