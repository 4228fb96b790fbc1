//! Runs a group of calls, on any mix of communicators, so that none waits for a later one.

use std::collections::HashMap;

use super::call::{Call, Kind};
use super::communicator::Communicator;
use super::host::{Phase, drive};
use super::{journal, observe};
use crate::gpu::Stream;
use crate::{Error, Result};

/// A call, the communicator that it is made on, and its stream, which ranks on the host ignore.
pub type Request<'a> = (&'a Communicator, Call, Stream);

/// Runs calls that have passed [`Communicator::check`]. Ranks on a GPU return once they are
/// enqueued, and ranks on the host when they are done.
///
/// A communicator's collectives run in order, and so do the messages of each pair. Messages to and
/// from different peers do not wait for each other.
///
/// # Safety
/// Each call's memory is valid, and nothing else uses it, until the call has run.
pub unsafe fn submit(group: &[Request]) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        if let [(communicator, call, stream)] = group { communicator.submit(call, *stream) } else { submit_any(group) }
    }
}

impl Communicator {
    /// [`submit`] for one call. It spares a small one the copy into a group, which stalls on the stores that built it.
    ///
    /// # Safety
    /// As there.
    #[inline(always)]
    pub unsafe fn submit(&self, call: &Call, stream: Stream) -> Result<()> {
        let is_brief = self.is_brief(call) && !crate::events::is_on();
        // SAFETY: the caller's promise.
        unsafe { if is_brief { self.run_brief(call) } else { submit_any(&[(self, *call, stream)]) } }
    }
}

unsafe fn submit_any(group: &[Request]) -> Result<()> {
    let _seen = crate::events::is_on().then(|| observe::start(group));
    // SAFETY: the caller's promise.
    journal::recorded(group.iter().map(|(communicator, call, _)| (*communicator, call)), || unsafe { run(group) })
}

#[inline(always)]
unsafe fn run(group: &[Request]) -> Result<()> {
    let Some(&(first, ref call, stream)) = group.first() else { return Ok(()) };
    let is_plain = |(communicator, call, _): &Request| {
        std::ptr::eq(*communicator, first)
            && (call.root != first.team.rank() || !call.kind.is_pairwise())
            && !first.exchanges(call)
    };
    let calls = group.iter().map(|(_, call, _)| call).filter(|call| first.has_work(call));
    // SAFETY: the caller's promise.
    unsafe {
        match (group.iter().all(is_plain), first.team.world().place().gpu(), group) {
            (true, _, [_]) if !first.has_work(call) => Ok(()),
            (true, Some(_), [_]) => first.launch(std::slice::from_ref(call), &[stream]),
            (true, None, _) => first.run_together(calls),
            _ => submit_many(group),
        }
    }
}

unsafe fn submit_many(group: &[Request]) -> Result<()> {
    let mut batches: Vec<Batch> = Vec::new();
    for &(communicator, call, stream) in group.iter().filter(|(communicator, call, _)| communicator.has_work(call)) {
        let known = batches.iter().position(|batch| std::ptr::eq(batch.communicator, communicator));
        let index = known.unwrap_or_else(|| {
            batches.push(Batch { communicator, calls: Vec::new(), streams: Vec::new() });
            batches.len() - 1
        });
        batches[index].calls.push(call);
        if !batches[index].streams.contains(&stream) {
            batches[index].streams.push(stream);
        }
    }
    batches.iter_mut().try_for_each(Batch::arrange)?;
    let (mut on_gpu, mut on_host) = (Vec::new(), Vec::new());
    for Batch { communicator, calls, streams } in &batches {
        match (communicator.team.world().place().gpu(), communicator.phases(calls)?) {
            (Some(_), phases) => on_gpu.push((communicator, phases, streams)),
            (None, phases) => on_host.push((*communicator, phases)),
        }
    }
    // In turns: one GPU's queue could fill with launches that wait for another's.
    for phase in 0..on_gpu.iter().map(|(_, phases, _)| phases.len()).max().unwrap_or(0) {
        for (communicator, phases, streams) in on_gpu.iter().filter(|(_, phases, _)| phase < phases.len()) {
            communicator.journal.record_inner(phases[phase].iter());
            // SAFETY: the caller's promise.
            unsafe { communicator.launch(&phases[phase], streams)? };
        }
    }
    let on_host = on_host.iter().map(|(communicator, phases)| {
        (*communicator, phases.iter().map(|calls| Phase::new(communicator, calls.iter())).collect::<Vec<_>>())
    });
    // SAFETY: the caller's promise.
    unsafe { drive(&on_host.collect::<Vec<_>>()) }
}

/// One communicator's part of a group.
struct Batch<'a> {
    communicator: &'a Communicator,
    calls: Vec<Call>,
    streams: Vec<Stream>,
}

impl Communicator {
    /// How far a message travels round the ranks. Both its ends get the same answer.
    pub(super) fn shift(&self, call: &Call) -> Option<usize> {
        let (size, me, peer) = (self.team.size(), self.team.rank().index(), call.root.index());
        call.kind
            .is_pairwise()
            .then(|| (size + if call.kind == Kind::Send { peer } else { 2 * me + size - peer } - me) % size)
    }

    /// Collectives, then each pair's first message by its shift, then each pair's second, and so on.
    pub(super) fn in_shared_order(&self, calls: Vec<Call>) -> impl Iterator<Item = Call> {
        let mut seen = HashMap::with_hasher(foldhash::fast::FixedState::default());
        let mut key = |call: &Call| {
            let shift = self.shift(call)?;
            let earlier = seen.entry((call.kind, shift)).and_modify(|count| *count += 1).or_insert(0usize);
            Some((*earlier, shift, call.kind == Kind::Recv))
        };
        let mut keyed: Vec<_> = calls.into_iter().map(|call| (key(&call), call)).collect();
        keyed.sort_by_key(|(key, _)| *key);
        keyed.into_iter().map(|(_, call)| call)
    }
}

impl Batch<'_> {
    /// Puts collectives first, then messages in an order that all ranks share, so that it can be cut
    /// into launches anywhere. A message to oneself becomes one copy.
    fn arrange(&mut self) -> Result<()> {
        let (communicator, me) = (self.communicator, self.communicator.team.rank());
        let mut calls = communicator.in_shared_order(std::mem::take(&mut self.calls));
        while let Some(mut call) = calls.next() {
            if call.kind.is_pairwise() && call.root == me {
                let matches = |other: &Call| {
                    (other.kind, other.root, other.count, other.datatype) == (Kind::Recv, me, call.count, call.datatype)
                };
                let receive = calls.next().filter(|other| call.kind == Kind::Send && matches(other)).ok_or_else(|| {
                    Error::Usage(format!("rank {me} has a {} to itself without its other end, of the same count and type, in the same group", call.kind.name()))
                })?;
                call.output = receive.output;
            }
            self.calls.push(call);
        }
        Ok(())
    }
}
