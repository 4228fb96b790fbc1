//! Tells a profiler plugin of one communicator's groups, calls and network writes, in NCCL's terms.

use std::collections::VecDeque;
use std::ffi::{CStr, c_int};
use std::sync::Arc;

use parking_lot::Mutex;

use super::call::{Call, Kind};
use super::cost::{Choice, Fabric};
use super::group::Request;
use super::plan::Algorithm;
use super::staging::Staging;
use crate::events::profiler::{Event, Handle, Named, Profiler, Session, State, Task};
use crate::gpu::{self, Gpu, Stream};
use crate::transport::watched::{self, Tap};
use crate::world::Team;
use crate::{Rank, Result};

/// Each of a call's proxy operations has a channel of its own, and plugins have room for this many.
const CHANNELS: usize = 32;
/// While this many groups are enqueued, further ones get no proxy events of their own.
const MAX_GROUPS: usize = 1024;

const FUNCTIONS: [&CStr; Kind::ALL.len()] = [
    c"AllReduce",
    c"AllGather",
    c"ReduceScatter",
    c"AlltoAll",
    c"Broadcast",
    c"Reduce",
    c"Gather",
    c"Scatter",
    c"AllReduce",
    c"Send",
    c"Recv",
];
const TYPES: [&CStr; 12] = [
    c"ncclInt8",
    c"ncclUint8",
    c"ncclInt32",
    c"ncclUint32",
    c"ncclInt64",
    c"ncclUint64",
    c"ncclFloat16",
    c"ncclFloat32",
    c"ncclFloat64",
    c"ncclBfloat16",
    c"ncclFloat8e4m3",
    c"ncclFloat8e5m2",
];

pub(super) struct Profile {
    session: Session,
    gpu: Option<Arc<Gpu>>,
    ranks: Arc<[Rank]>,
    books: Mutex<Books>,
}

#[derive(Default)]
struct Books {
    /// The calls so far, by `ncclFunc_t`.
    sequences: [u64; 11],
    /// Whether writes can be told apart by group: there is a network, and no graph that replays unseen.
    follows_writes: bool,
    /// The groups whose writes may yet come, the oldest first.
    groups: VecDeque<Group>,
}

struct Group {
    calls: Vec<Sender>,
    /// On a GPU, the point after its launches.
    end: Option<gpu::Event>,
}

/// A call, and what it has sent so far.
struct Sender {
    handle: Handle,
    /// A message's.
    peer: Option<(Kind, Rank)>,
    choice: Choice,
    operations: Vec<Operation>,
}

struct Operation {
    handle: Handle,
    peer: Rank,
    steps: c_int,
    bytes: usize,
}

/// The events of a group that is being run. They stop, the last first, when this is dropped.
pub(super) struct Running<'a> {
    profile: &'a Profile,
    handles: Vec<Handle>,
    /// If its writes are followed.
    stream: Option<Stream>,
}

impl Profile {
    pub fn open(
        plugin: &'static Profiler,
        team: &Team,
        staging: &Staging,
        name: &str,
        id: u64,
    ) -> Result<Option<Arc<Self>>> {
        let shape = [staging.layout.nodes().len(), team.size(), team.rank().index()].map(|count| count as c_int);
        let Some(session) = plugin.open(name, id, shape)? else { return Ok(None) };
        let books = Mutex::new(Books { follows_writes: staging.fabric == Fabric::Network, ..Books::default() });
        let (gpu, ranks) = (team.world().place().gpu().cloned(), team.world_ranks().clone());
        let profile = Arc::new(Self { session, gpu, ranks, books });
        if let Some(segment) = &staging.on_host {
            watched::tap(team.world().health(), segment.id(), Arc::downgrade(&profile) as _);
        }
        Ok(Some(profile))
    }

    /// Starts the events of this communicator's part of a group.
    pub fn start(&self, calls: &[&Request]) -> Option<Running<'_>> {
        let (session, stream, none) = (&self.session, calls.first()?.2, Handle::default());
        let is_captured = self.gpu.as_ref().is_some_and(|gpu| matches!(gpu.capturing(stream), Ok(Some(_))));
        let choices: Vec<_> = calls.iter().map(|(on, call, _)| on.describe(call)).collect();
        let books = &mut *self.books.lock();
        let users_group = session.start(Event::GroupApi(is_captured), none);
        session.record(users_group, State::Opened);
        let announce = |(&&(_, call, stream), choice): (&&Request, &Choice)| {
            let task = books.task(&call, choice, stream);
            let users_call = session.start(Event::TaskApi(&task, is_captured), users_group);
            session.stop(users_call);
            (task, users_call)
        };
        let tasks: Vec<_> = calls.iter().zip(&choices).map(announce).collect();
        session.record(users_group, State::Closing);
        let group = session.start(Event::Group, none);
        let mut handles = vec![users_group, group];
        handles.extend(tasks.iter().map(|(task, users_call)| session.start(Event::Task(task, group), *users_call)));

        books.follows_writes &= !is_captured;
        let is_followed = books.follows_writes && session.wants_proxy();
        if !is_followed {
            books.groups.drain(..).for_each(|group| self.retire(group));
        }
        let is_followed = is_followed && books.groups.len() < MAX_GROUPS;
        if is_followed {
            let senders = calls.iter().zip(choices).zip(&handles[2..]).map(|(((_, call, _), choice), &handle)| {
                let peer = call.kind.is_pairwise().then(|| (call.kind, self.ranks[call.root.index()]));
                Sender { handle, peer, choice, operations: Vec::new() }
            });
            books.groups.push_back(Group { calls: senders.collect(), end: None });
        }
        handles.extend(self.gpu.as_ref().map(|_| session.start(Event::Launch(stream.0 as usize), users_group)));
        Some(Running { profile: self, handles, stream: is_followed.then_some(stream) })
    }

    fn retire(&self, group: Group) {
        for Operation { handle, steps, bytes, .. } in group.calls.into_iter().flat_map(|call| call.operations) {
            self.session.record(handle, State::Sent(bytes, steps));
            self.session.stop(handle);
        }
    }

    /// Starts a step of the call that a write most likely belongs to: kernels do not say.
    fn start_step(&self, to: Rank, bytes: usize) -> Option<Handle> {
        let groups = &mut self.books.lock().groups;
        while groups.len() > 1 && groups[0].end.as_ref().is_none_or(|end| end.is_done().unwrap_or(true)) {
            self.retire(groups.pop_front()?);
        }
        let calls = &mut groups.front_mut()?.calls;
        let fits = [Some((Kind::Send, to)), None].map(|peer| calls.iter().position(|call| call.peer == peer));
        let Sender { handle, choice, operations, .. } = &mut calls[fits[0].or(fits[1])?];
        let channel = operations.iter().position(|operation| operation.peer == to).unwrap_or(operations.len());
        if channel == operations.len() && channel < CHANNELS {
            let peer = self.ranks.iter().position(|&rank| rank == to)? as c_int;
            let (steps, chunk) = (choice.rounds.max(1) as c_int, choice.chunk as c_int);
            let handle =
                self.session.start(Event::ProxyOperation { channel: channel as u8, peer, steps, chunk }, *handle);
            self.session.record(handle, State::InProgress);
            operations.push(Operation { handle, peer: to, steps: 0, bytes: 0 });
        }
        let operation = operations.get_mut(channel)?;
        let step = self.session.start(Event::ProxyStep(operation.steps), operation.handle);
        (operation.steps, operation.bytes) = (operation.steps.saturating_add(1), operation.bytes + bytes);
        self.session.record(step, State::Sending(bytes));
        Some(step)
    }
}

impl Books {
    /// A barrier counts as an all-reduce of nothing.
    fn task(&mut self, call: &Call, choice: &Choice, stream: Stream) -> Task {
        let function = Named(call.kind.nccl_number().unwrap_or(4), FUNCTIONS[call.kind as usize]);
        let sequence = &mut self.sequences[usize::from(function.0)];
        Task {
            function,
            is_message: call.kind.is_pairwise(),
            sequence: std::mem::replace(sequence, *sequence + 1),
            input: if call.kind == Kind::Recv { 0 } else { call.input },
            output: if call.kind == Kind::Send { 0 } else { call.output },
            count: call.count,
            bytes: call.bytes(),
            root: call.root.0 as c_int,
            datatype: Named(call.datatype as u8, TYPES[call.datatype as usize]),
            op: call.op() as u32,
            channels: choice.blocks as u8,
            algorithm: if choice.algorithm == Algorithm::OneHop {
                Named(2, c"COLLNET_DIRECT")
            } else {
                Named(1, c"RING")
            },
            protocol: if choice.packets { Named(0, c"LL") } else { Named(2, c"SIMPLE") },
            stream: stream.0 as usize,
        }
    }
}

impl Tap for Profile {
    fn around(&self, to: Rank, bytes: usize, put: &dyn Fn() -> Result<()>) -> Result<()> {
        let (step, outcome) = (self.start_step(to, bytes), put());
        self.session.stop(step.unwrap_or_default());
        outcome
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let Profile { session, gpu, books, .. } = self.profile;
        match (self.stream, gpu) {
            (None, _) => {}
            (Some(_), None) => books.lock().groups.drain(..).for_each(|group| self.profile.retire(group)),
            (Some(stream), Some(gpu)) => {
                let end = gpu.event(false).ok().filter(|end| end.record(stream).is_ok());
                books.lock().groups.back_mut().into_iter().zip(end).for_each(|(group, end)| group.end = Some(end));
            }
        }
        self.handles.iter().rev().for_each(|&handle| session.stop(handle));
    }
}

impl Drop for Profile {
    fn drop(&mut self) {
        std::mem::take(&mut self.books.get_mut().groups).into_iter().for_each(|group| self.retire(group));
    }
}
