//! A rank's connections and their completions, which a waiting caller handles, else a thread.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;

use super::api::{self, Wc};
use super::inbound::{Guest, Registry};
use super::objects::{Completions, Domain, UNREACHABLE};
use super::port::Nic;
use super::requests::{MESSAGE, Owner};
use super::wire::{RECEIVES, SENDS, Slots, Tag, Wire};
use crate::bootstrap::decode;
use crate::health::{Awaited, Backoff};
use crate::transport::Ends;
use crate::{Error, Rank, Result};

/// While callers poll, the thread asks for no interrupts and only looks in this often.
const STANDBY: Duration = Duration::from_micros(500);
/// How often a long wait looks for peers that have left.
const SWEEP: Duration = Duration::from_millis(2);

pub struct Engine {
    /// First, so that no connection outlives the memory that it reaches.
    table: Mutex<Table>,
    pub registry: Registry,
    pub slots: Slots,
    pub domain: Arc<Domain>,
    pub owner: Owner,
    pub ends: Ends,
    /// A caller has polled since the thread last looked.
    relieved: AtomicBool,
    closing: AtomicBool,
    call: EventFd,
}

struct Table {
    /// With what a peer has been lent, where the connection is the peer's.
    wires: Vec<(Arc<Wire>, Option<Guest>)>,
    /// Each holds all that its wires can have under way, and serves twice as many as the one before.
    queues: Vec<Arc<Completions>>,
    /// For how many more wires the last has room.
    room: usize,
    batch: [Wc; 32],
    swept: Instant,
}

impl Engine {
    pub fn new(nic: Nic, ends: Ends) -> Result<Self> {
        let (domain, owner) = (Domain::new(nic)?, Owner::new(ends.mesh.card().rank, ends.segments.clone()));
        let (wires, queues, room, batch, relieved, closing) = Default::default();
        let table = Mutex::new(Table { wires, queues, room, batch, swept: Instant::now() });
        let (registry, slots) = (Registry::new(domain.clone(), ends.segments.clone())?, Slots::new(&domain)?);
        let call = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let call = call.map_err(Error::cannot("make an event descriptor"))?;
        Ok(Self { table, registry, slots, domain, owner, ends, relieved, closing, call })
    }

    /// A rank, as messages name it.
    pub fn name(&self, rank: Rank) -> String {
        self.ends.mesh.table()[rank.index()].to_string()
    }

    /// The error for a read from a rank that has left.
    pub fn left(&self, rank: Rank) -> Error {
        Error::Remote(format!("{} has left the world", self.name(rank)))
    }

    /// A new end, not yet connected. It has a guest if it serves the peer's operations.
    pub fn add_wire(&self, peer: Rank, guest: Option<Guest>) -> Result<Arc<Wire>> {
        let (mut table, each) = (self.table.lock(), SENDS + RECEIVES);
        if table.room == 0 {
            let room =
                (8 << table.queues.len().min(16)).min(self.domain.nic.port.device.max_cqe as usize / each).max(1);
            table.queues.push(self.domain.completions(room * each)?);
            table.room = room;
        }
        let wire = Arc::new(Wire::new(&self.domain, &table.queues[table.queues.len() - 1], peer, table.wires.len())?);
        table.wires.push((wire.clone(), guest));
        table.room -= 1;
        Ok(wire)
    }

    /// Handles what has completed, unless another thread is at it. False if nothing had.
    pub fn poll(&self) -> bool {
        self.relieved.store(true, Ordering::Relaxed);
        self.table.try_lock().is_some_and(|mut table| self.reap(&mut table))
    }

    /// Has the thread take over at once. If this is missed, it does so after [`STANDBY`].
    pub fn hand_back(&self) {
        if self.relieved.swap(false, Ordering::Relaxed) {
            _ = self.call.write(1);
        }
    }

    /// Waits until `ready` gives a value. None if `wire`'s peer has left first.
    pub fn wait<T>(&self, wire: &Wire, mut ready: impl FnMut() -> Option<T>) -> Result<Option<T>> {
        let (mut backoff, mut turns) = (Backoff::new(&self.ends.health), 0u32);
        loop {
            let closed = wire.is_closed();
            match ready() {
                Some(value) => return Ok(Some(value)),
                None if closed => return self.ends.health.check().and(Ok(None)),
                None if self.poll() => continue,
                // Closed, so that the NIC lets go of the caller's memory.
                None => backoff.snooze_for(|| Awaited::From("a transfer", wire.peer)).inspect_err(|_| wire.close())?,
            }
            turns = turns.wrapping_add(1);
            if turns.is_multiple_of(64) || backoff.is_sleeping() {
                self.sweep();
            }
        }
    }

    /// Closes the connections of ranks that have left. Their NICs are silent, and ours would try for a long time.
    pub fn sweep(&self) {
        let Some(mut table) = self.table.try_lock().filter(|table| table.swept.elapsed() >= SWEEP) else { return };
        let has_left = |wire: &Wire| !wire.is_closed() && self.ends.mesh.gone(wire.peer).is_some();
        let left: Vec<_> = table.wires.iter().filter(|(wire, _)| has_left(wire)).map(|(wire, _)| wire.index).collect();
        while !left.is_empty() && self.reap(&mut table) {}
        for index in left {
            table.wires[index].0.close();
            table.wires[index].1.iter_mut().for_each(Guest::give_back_keys);
        }
        table.swept = Instant::now();
    }

    fn reap(&self, Table { wires, queues, batch, .. }: &mut Table) -> bool {
        let mut busy = false;
        for queue in queues.iter() {
            for completion in queue.poll(batch).unwrap_or_else(|error| (self.ends.health.fail(error), &[]).1) {
                let tag = Tag::unpack(completion.wr_id);
                let (wire, guest) = &mut wires[tag.wire];
                if let Err(error) = self.complete(wire, guest.as_mut(), tag, completion) {
                    // The failure comes first, lest a waiter take the closed wire for a departure.
                    if self.ends.mesh.gone(wire.peer).is_none() {
                        self.ends.health.fail(error);
                    }
                    wire.close();
                }
                busy = true;
            }
        }
        busy
    }

    fn complete(&self, wire: &Wire, guest: Option<&mut Guest>, tag: Tag, completion: &Wc) -> Result<()> {
        if tag.kind < Tag::PLAIN {
            self.slots.give_back(tag.kind);
        }
        match completion.status {
            _ if wire.is_closed() => {}
            api::WC_SUCCESS if tag.kind == Tag::RECEIVE => {
                let mut copy = [0; MESSAGE];
                let message = &mut copy[..MESSAGE.min(completion.byte_len as usize)];
                // SAFETY: the receive has completed, and is posted again only after this.
                message.copy_from_slice(unsafe { wire.buffer.bytes(tag.number as usize * MESSAGE, message.len()) });
                wire.receive(tag.number)?;
                let handled = match guest {
                    Some(guest) => guest.serve(self, wire, message),
                    None => decode(message).map(|(answer, _)| *wire.answer.lock() = Some(answer)),
                };
                handled.map_err(|cause| match cause {
                    Error::Usage(_) | Error::Argument(_) => {
                        Error::Remote(format!("refused a message from {}: {cause}", self.name(wire.peer)))
                    }
                    cause => cause,
                })?;
            }
            // Pairs with the load in `Wire::has_completed`.
            api::WC_SUCCESS => wire.completed.store(tag.number, Ordering::Release),
            // The request that failed has a completion of its own, at the end that made it.
            api::WC_WR_FLUSH_ERR if tag.kind == Tag::RECEIVE => {}
            status => {
                let (peer, nic, words) = (self.name(wire.peer), self.domain.nic, self.domain.status(status));
                let remedy = match status {
                    api::WC_RETRY_EXC_ERR => {
                        format!("on a congested network raise NCCL_IB_TIMEOUT; else {UNREACHABLE}")
                    }
                    _ => "see `dmesg` on both hosts, or set NCCL_IB_DISABLE=1 to use TCP".into(),
                };
                return Err(Error::Remote(format!(
                    "a transfer to {peer} failed on {nic}: {words} (status {status}, vendor's code {:#x}): {remedy}",
                    completion.vendor_err
                )));
            }
        }
        Ok(())
    }

    /// The thread's whole life. Only messages and failures wake it: one-sided traffic costs the target nothing.
    pub fn run(&self) {
        while !self.closing.load(Ordering::Relaxed) {
            let (stand_by, mut table) = (self.relieved.swap(false, Ordering::Relaxed), self.table.lock());
            if !stand_by {
                self.domain.clear_events();
                table.queues.iter().for_each(|queue| queue.arm());
            }
            let busy = self.reap(&mut table);
            drop(table);
            if busy {
                self.ends.health.ring();
                continue;
            }
            let mut awaited = [self.call.as_fd(), self.domain.events()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            _ = ppoll(&mut awaited[..if stand_by { 1 } else { 2 }], stand_by.then(|| STANDBY.into()), None);
            if awaited[0].any() == Some(true) {
                _ = self.call.read();
            }
        }
    }

    /// Ends the thread's loop.
    pub fn stop(&self) {
        self.closing.store(true, Ordering::Relaxed);
        _ = self.call.write(1);
    }
}
