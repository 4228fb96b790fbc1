//! Teams, and how one runs a collective to its end on the host or a GPU.

use std::sync::Arc;

use parking_lot::Mutex;

use super::operand::{Buffer, Memory};
use super::world::Shared;
use crate::api::direct;
use crate::api::pe::Channel;
use crate::api::together::{self, Exchange};
use crate::collective::{Call, Communicator, Kind};
use crate::gpu::{Gpu, OwnedStream, Stream};
use crate::world::{self, Backoff, Region};
use crate::{Error, Rank, Result};

/// An ordered set of a world's ranks, this one among them, that make collective calls together.
///
/// A [`World`](crate::World) is the team of all its ranks, and [`split`](Self::split) makes others. A team's methods
/// number its members from 0.
///
/// # Collectives
///
/// All members make the same calls in the same order, and each call is done when it returns. Members that differ in
/// the kind of call, its size, operation or root get an error that says who passed what. It may fail the world.
///
/// [`Input`](crate::Input)s and [`Output`](crate::Output)s are private or symmetric memory, on the host and on GPUs
/// alike. Symmetric memory saves copies; where one member passes it, all pass the same range. An input and an output
/// must not overlap, except that a scan or a reduction may have one range as both.
#[derive(Clone)]
pub struct Team {
    engine: Arc<Engine>,
    pub(super) shared: Arc<Shared>,
}

struct Engine {
    channel: Arc<Channel>,
    on_gpu: Option<Mutex<OnGpu>>,
}

impl Drop for Engine {
    fn drop(&mut self) {
        let communicator = &self.channel.communicator;
        // A kernel cannot see that a member has left. A panic is about to fail the world, which says more.
        if communicator.team().members().iter().any(|member| member.gpu.is_some()) && !std::thread::panicking() {
            _ = communicator.part();
        }
    }
}

struct OnGpu {
    gpu: Arc<Gpu>,
    stream: OwnedStream,
    /// Pinned memory through which kernels reach private buffers.
    bounce: Option<Region>,
}

impl Team {
    pub(super) fn new(shared: Arc<Shared>, channel: Arc<Channel>) -> Result<Self> {
        let on_gpu =
            |gpu: &Arc<Gpu>| gpu.stream().map(|stream| Mutex::new(OnGpu { gpu: gpu.clone(), stream, bounce: None }));
        let on_gpu = shared.pe.world().place().gpu().map(on_gpu).transpose()?;
        Ok(Self { engine: Arc::new(Engine { channel, on_gpu }), shared })
    }

    #[inline]
    fn members(&self) -> &world::Team {
        self.engine.channel.communicator.team()
    }

    /// This rank's place in the team.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.members().rank()
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.members().size()
    }

    /// All members, in order.
    pub fn ranks(&self) -> impl DoubleEndedIterator<Item = Rank> + ExactSizeIterator + Clone + use<> {
        Rank::all(self.size())
    }

    /// The member that is `distance` places after this one, in a ring. A negative distance goes back.
    pub fn neighbour(&self, distance: isize) -> Rank {
        Rank(((self.rank().index() + distance.rem_euclid(self.size() as isize) as usize) % self.size()) as u32)
    }

    /// A member's rank in the world, which is what [`Symmetric::on`](crate::Symmetric::on) takes.
    pub fn world_rank(&self, member: Rank) -> Result<Rank> {
        self.check(member).map(|()| self.members().world_rank(member))
    }

    /// The number of the node that this rank is on, among the team's nodes. As a colour, it splits the team by node.
    pub fn node(&self) -> usize {
        self.members().node_of(self.rank())
    }

    /// The team of the members that pass the same `colour`, ordered by `key` and then by rank. All members call it,
    /// and one that passes no colour gets no team.
    pub fn split(&self, colour: Option<usize>, key: i64) -> Result<Option<Team>> {
        // Finds a member that is in another call.
        self.sync()?;
        let Some(team) = self.members().split(colour.map(|colour| colour as i64), key)? else { return Ok(None) };
        Self::new(self.shared.clone(), Channel::new(team, self.shared.pe.heap())?).map(Some)
    }

    /// Completes this rank's writes, as [`World::quiet`](crate::World::quiet) does, and waits for all members.
    #[inline]
    pub fn barrier(&self) -> Result<()> {
        self.shared.lane.quiet_before_barrier()?;
        self.sync()
    }

    /// Waits for all members, but not for writes that are under way.
    #[inline]
    pub fn sync(&self) -> Result<()> {
        // SAFETY: a barrier has no buffers.
        unsafe { self.run(Call::BARRIER, [Buffer::default(); 2]) }
    }

    #[inline]
    pub(super) fn check(&self, member: Rank) -> Result<()> {
        let absent = || Error::Argument(format!("there is no rank {member} in a team of {}", self.size()));
        (member.index() < self.size()).then_some(()).ok_or_else(absent)
    }

    /// Runs `call` on these buffers to its end.
    ///
    /// # Safety
    /// The root is a member. The buffers are as long as the call needs, and the output can be written.
    #[inline(always)]
    pub(super) unsafe fn run(&self, mut call: Call, [input, output]: [Buffer; 2]) -> Result<()> {
        (call.input, call.output) = (input.address, output.address);
        let call = together::unless_empty(&call);
        // SAFETY: the caller's promise, and the call is done when either returns.
        unsafe {
            match &self.engine.on_gpu {
                None => self.engine.channel.communicator.submit(call, Stream::NULL),
                Some(on_gpu) => self.run_on_gpu(on_gpu, *call, input, output),
            }
        }?;
        // A plan may have copied memory that peers write: keep the compiler from reading that in place of the copy.
        // SAFETY: the assembly is empty.
        unsafe { std::arch::asm!("/* {0} */", in(reg) output.address, options(nostack, preserves_flags)) };
        Ok(())
    }

    /// Does a call with a root in one copy, if all members are on the host, map each other and pass symmetric memory.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    pub(super) unsafe fn run_direct(&self, mut call: Call, [input, output]: [Buffer; 2]) -> Result<bool> {
        let (heap, with) = (self.shared.pe.heap(), &self.engine.channel.communicator);
        if !heap.segment().wholly_mapped() || !with.shares_memory() {
            return Ok(false);
        }
        let shared = if call.kind == Kind::Gather { output } else { input };
        let place = heap.offset_of(shared.address).map(|offset| (heap.segment().id(), offset));
        let is_idle = call.kind == Kind::Broadcast && call.root == self.rank();
        (call.input, call.output) = (input.address, if is_idle { 0 } else { output.address });
        // SAFETY: the caller's promise.
        unsafe { direct::run(with, &self.shared.lane.route.context, &call, place) }
    }

    #[inline(never)]
    unsafe fn run_on_gpu(&self, on_gpu: &Mutex<OnGpu>, mut call: Call, input: Buffer, output: Buffer) -> Result<()> {
        let on_gpu = &mut *on_gpu.lock();
        let [reads, writes] =
            [input, output].map(|buffer| if buffer.memory == Memory::Symmetric { 0 } else { buffer.bytes });
        let second = if input == output { 0 } else { reads.next_multiple_of(256) };
        let bytes = reads.max(second + writes);
        if on_gpu.bounce.as_ref().map_or(0, Region::len) < bytes {
            let place = self.members().world().place();
            on_gpu.bounce = Some(Region::pinned(place, bytes.next_power_of_two().max(64 << 10))?);
        }
        let (address, host) = on_gpu.bounce.as_ref().map_or((0, 0), |it| (it.address(), it.host_address()));
        // SAFETY: the caller's promise; the bounce buffer holds both, and no kernel uses it outside this call.
        unsafe {
            if reads > 0 {
                (host as *mut u8).copy_from(input.address as _, reads);
                call.input = address;
            }
            if writes > 0 {
                call.output = address + second;
            }
            self.engine.channel.communicator.submit(&call, on_gpu.stream.raw())?;
            self.await_kernel(on_gpu)?;
            if writes > 0 {
                (output.address as *mut u8).copy_from((host + second) as _, writes);
            }
        }
        Ok(())
    }

    fn await_kernel(&self, OnGpu { gpu, stream, .. }: &OnGpu) -> Result<()> {
        let world = self.members().world();
        let mut backoff = Backoff::new(world.health());
        while !gpu.is_idle(stream.raw())? && backoff.snooze().is_ok() {}
        // A failure ends the kernel.
        world.health().check().inspect_err(|_| _ = stream.synchronize())
    }

    /// This team as the collectives built on its own see it.
    pub(super) fn exchange(&self) -> impl Exchange {
        Private(self)
    }
}

struct Private<'a>(&'a Team);

impl Exchange for Private<'_> {
    fn team(&self) -> &world::Team {
        self.0.members()
    }

    fn on_host(&self) -> Option<&Communicator> {
        self.0.engine.on_gpu.is_none().then_some(&self.0.engine.channel.communicator)
    }

    unsafe fn exchange(&self, call: Call) -> Result<()> {
        let [inputs, outputs] = call.kind.blocks(self.0.size(), true);
        let buffer = |address, blocks| Buffer { address, bytes: blocks * call.bytes(), memory: Memory::Private };
        let buffers = [buffer(call.input, inputs), buffer(call.output, outputs)];
        // SAFETY: the caller's promise.
        unsafe { self.0.run(call, buffers) }
    }
}

impl std::fmt::Debug for Team {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.members().fmt(f)
    }
}
