//! Models of the protocols that order memory, which `loom` runs in every interleaving of up to two preemptions.
//!
//! They restate `collective/host/`, `tiers/pool.rs`, `transport/proxy.rs` and their twins in `device/`, and must change
//! with them. Each must pass as it is, and fail with any one of its safeguards weakened.

use std::panic::catch_unwind;
use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::thread;

/// The safeguard that is weakened, if any.
#[derive(Clone, Copy)]
struct Weak(&'static str);

impl Weak {
    fn order(self, name: &str, order: Ordering) -> Ordering {
        if self.0 == name { Relaxed } else { order }
    }

    fn post(self, name: &str, word: &AtomicU64, value: u64) {
        word.store(value, self.order(&format!("release {name}"), Release));
    }

    fn wait(self, name: &str, word: &AtomicU64, done: impl Fn(u64) -> bool) -> u64 {
        let order = self.order(&format!("acquire {name}"), Acquire);
        loop {
            match word.load(order) {
                value if done(value) => return value,
                _ => thread::yield_now(),
            }
        }
    }
}

/// Plain memory. Loom fails any two accesses that are not ordered, unless both read.
#[derive(Default)]
struct Data(UnsafeCell<u64>);

impl Data {
    fn write(&self, value: u64) {
        // SAFETY: loom runs one thread at a time.
        self.0.with_mut(|place| unsafe { *place = value });
    }

    fn read(&self) -> u64 {
        // SAFETY: as above.
        self.0.with(|place| unsafe { *place })
    }
}

/// Runs `role` on two threads. `flags` names the words whose releases and acquires are each needed.
fn check<T: Default + 'static>(flags: &[&str], others: &[&str], role: fn(&T, usize, Weak)) {
    let passes = |weak: String| {
        let weak = Weak(weak.leak());
        let model = move || {
            let shared = Arc::new(T::default());
            let theirs = shared.clone();
            let other = thread::spawn(move || role(&theirs, 1, weak));
            role(&shared, 0, weak);
            other.join().unwrap();
        };
        catch_unwind(|| {
            let mut builder = loom::model::Builder::new();
            builder.preemption_bound = Some(2);
            builder.check(model)
        })
        .is_ok()
    };
    assert!(passes(String::new()));
    let orders = flags.iter().flat_map(|flag| [format!("release {flag}"), format!("acquire {flag}")]);
    for weak in orders.chain(others.iter().map(|other| other.to_string())) {
        assert!(!passes(weak.clone()), "the model does not need: {weak}");
    }
}

#[derive(Default)]
struct Slot {
    data: Data,
    arrived: AtomicU64,
    freed: AtomicU64,
}

#[test]
fn a_slot_is_read_after_its_flag_and_reused_after_it_is_freed() {
    check(&["arrived", "freed"], &["room"], |ring: &[Slot; 2], me, weak| {
        for round in 0..4 {
            let (slot, flag) = (&ring[round as usize % 2], round / 2 + 1);
            if me == 0 {
                if round >= 2 && weak.0 != "room" {
                    weak.wait("freed", &slot.freed, |freed| freed == flag - 1);
                }
                slot.data.write(round);
                weak.post("arrived", &slot.arrived, flag);
            } else {
                weak.wait("arrived", &slot.arrived, |arrived| arrived >= flag);
                assert_eq!(slot.data.read(), round);
                if round < 2 {
                    weak.post("freed", &slot.freed, flag);
                }
            }
        }
    });
}

/// Rank 0 broadcasts, so all that it hears of rank 1 is the signature.
#[test]
fn a_collectives_area_is_free_two_calls_later_without_asking() {
    type Areas = ([Slot; 2], [AtomicU64; 2]);
    check(&["arrived", "signature"], &["parity"], |(areas, signatures): &Areas, me, weak| {
        for call in 1..4 {
            let parity = if weak.0 == "parity" { 0 } else { call as usize % 2 };
            if me == 0 {
                areas[parity].data.write(call);
                weak.post("arrived", &areas[parity].arrived, call);
                weak.wait("signature", &signatures[parity], |stamp| stamp >= call);
            } else {
                weak.post("signature", &signatures[parity], call);
                weak.wait("arrived", &areas[parity].arrived, |flag| flag >= call);
                assert_eq!(areas[parity].data.read(), call);
            }
        }
    });
}

#[test]
fn a_messages_area_is_reused_once_the_receiver_has_finished_the_last_but_one() {
    check(&["arrived", "finished"], &["count"], |(areas, finished): &([Slot; 2], AtomicU64), me, weak| {
        for number in 0..3 {
            let area = &areas[number as usize % 2];
            if me == 0 {
                weak.wait("finished", finished, |finished| finished + 1 + u64::from(weak.0 == "count") >= number);
                area.data.write(number);
                weak.post("arrived", &area.arrived, number + 1);
            } else {
                weak.wait("arrived", &area.arrived, |flag| flag > number);
                assert_eq!(area.data.read(), number);
                weak.post("finished", finished, number + 1);
            }
        }
    });
}

/// Two cards, and a receipt for every second note.
#[test]
fn a_notes_card_is_reused_once_a_receipt_covers_it() {
    check(&["signed", "receipt"], &["count"], |(cards, receipt): &([Slot; 2], AtomicU64), me, weak| {
        for number in 0..3 {
            let card = &cards[number as usize % 2];
            if me == 0 {
                weak.wait("receipt", receipt, |finished| finished + 2 + u64::from(weak.0 == "count") > number);
                card.data.write(number);
                weak.post("signed", &card.arrived, number + 1);
            } else {
                weak.wait("signed", &card.arrived, |stamp| stamp > number);
                assert_eq!(card.data.read(), number);
                if number % 2 == 1 {
                    weak.post("receipt", receipt, number + 1);
                }
            }
        }
    });
}

/// The receiver reads what an earlier sender left in the lane, and then grants the lane to the next.
#[test]
fn a_lane_is_written_only_after_its_grant() {
    check(&["grant", "arrived"], &[], |(lane, grant): &(Slot, AtomicU64), me, weak| {
        for mark in 1..3 {
            if me == 0 {
                assert_eq!(lane.data.read(), mark - 1);
                weak.post("grant", grant, mark);
                weak.wait("arrived", &lane.arrived, |flag| flag == mark);
            } else {
                weak.wait("grant", grant, |grant| grant == mark);
                lane.data.write(mark);
                weak.post("arrived", &lane.arrived, mark);
            }
        }
    });
}

/// Two threads of one rank receive. A write stands for a grant and all that it lets the sender do.
#[test]
fn a_lane_is_lent_to_one_receive_at_a_time() {
    check(&["lent"], &[], |(lane, lent): &(Data, AtomicU64), me, weak| {
        while lent.compare_exchange(0, 1, weak.order("acquire lent", Acquire), Relaxed).is_err() {
            thread::yield_now();
        }
        lane.write(me as u64);
        assert_eq!(lane.read(), me as u64);
        lent.fetch_and(0, weak.order("release lent", Release));
    });
}

/// A queue of one request, so that every ticket reuses it. The first and last requests want no answer.
#[test]
fn a_proxys_request_belongs_to_one_side_at_a_time() {
    const POSTED: u64 = 1;
    const ANSWERED: u64 = 2;
    const TURNS: u64 = 3;
    check(&["posted", "answered", "served"], &[], |(request, turn): &(Data, AtomicU64), me, weak| {
        for ticket in 0..3 {
            let at = |step: u64| ticket * TURNS + step;
            if me == 0 {
                weak.wait("served", turn, |turn| turn == at(0));
                request.write(ticket);
                weak.post("posted", turn, at(POSTED));
                if ticket == 1 {
                    weak.wait("answered", turn, |turn| turn == at(ANSWERED));
                    assert_eq!(request.read(), 42);
                    weak.post("read", turn, at(TURNS));
                }
            } else {
                weak.wait("posted", turn, |turn| turn == at(POSTED));
                assert_eq!(request.read(), ticket);
                if ticket == 1 {
                    request.write(42);
                    weak.post("answered", turn, at(ANSWERED));
                } else {
                    weak.post("served", turn, at(TURNS));
                }
            }
        }
    });
}
