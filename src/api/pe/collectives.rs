//! A PE's collectives from the host, which run the plans of a communicator.

use std::sync::Arc;

use super::{Pe, PeTeam, TeamId, no_such_pe};
use crate::api::on_stream::{host_range, host_range_mut};
use crate::api::together::unless_empty;
use crate::collective::{Call, Communicator, Kind, Options, Window};
use crate::device::element::{DataType, Op};
use crate::gpu::Stream;
use crate::world::{Heap, Team};
use crate::{Error, Rank, Result};

/// A team's communicator, for which the heap is a window.
pub struct Channel {
    _window: Window,
    /// The communicator.
    pub communicator: Communicator,
}

impl Channel {
    /// Collective on `team`.
    pub fn new(team: Team, heap: &Heap) -> Result<Arc<Self>> {
        let communicator = Communicator::new(team, &Options::default())?;
        Ok(Arc::new(Self { _window: communicator.attach(heap.segment().clone())?, communicator }))
    }
}

/// An element of a reduction, with its size in bytes.
#[derive(Clone, Copy, Debug)]
pub enum Number {
    /// A signed integer.
    Signed(usize),
    /// An unsigned integer.
    Unsigned(usize),
    /// An IEEE float.
    Float(usize),
    /// A bfloat16.
    Brain,
}

/// The operation of a reduction.
#[derive(Clone, Copy, Debug)]
pub enum Fold {
    /// Sum, Prod, Max or Min.
    Arithmetic(Op),
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
}

impl Number {
    fn bytes(self) -> usize {
        if let Self::Signed(bytes) | Self::Unsigned(bytes) | Self::Float(bytes) = self { bytes } else { 2 }
    }

    fn datatype(self) -> Option<DataType> {
        use DataType::*;
        let family: &[_] = match self {
            Self::Signed(_) => &[I8, I32, I64],
            Self::Unsigned(_) => &[U8, U32, U64],
            Self::Float(_) => &[F16, F32, F64],
            Self::Brain => &[Bf16],
        };
        family.iter().copied().find(|datatype| datatype.bytes() == self.bytes())
    }
}

impl Fold {
    /// Folds `next` into `total`: bitwise for any integers, or as 16-bit ones.
    fn step(self, signed: bool, total: &mut [u8], next: &[u8]) {
        let widen = |word| if signed { i32::from(word as i16) } else { i32::from(word) };
        let read = |bytes: &[u8]| u16::from_ne_bytes([bytes[0], bytes[bytes.len() - 1]]);
        for (total, next) in total.chunks_mut(2).zip(next.chunks(2)) {
            let (a, b) = (read(total), read(next));
            let folded = match self {
                Self::And => a & b,
                Self::Or => a | b,
                Self::Xor => a ^ b,
                Self::Arithmetic(Op::Max) => widen(a).max(widen(b)) as u16,
                Self::Arithmetic(Op::Min) => widen(a).min(widen(b)) as u16,
                Self::Arithmetic(Op::Prod) => a.wrapping_mul(b),
                Self::Arithmetic(_) => a.wrapping_add(b),
            };
            total.copy_from_slice(&folded.to_ne_bytes()[..total.len()]);
        }
    }
}

impl PeTeam {
    /// Collective the first time.
    pub(in crate::api) fn channel(&self, pe: &Pe) -> Result<&Arc<Channel>> {
        self.channel.get_or_init(|| Channel::new(self.team.clone(), &pe.heap)).as_ref().map_err(Error::clone)
    }
}

impl Pe {
    /// Waits for every member, with `quiet` after the earlier puts are complete. Without a stream it needs no kernel.
    pub fn barrier(&self, team: TeamId, quiet: bool, stream: Option<Stream>) -> Result<()> {
        let Some(stream) = stream else {
            return self.team(team)?.team.agree(if quiet { self.quiet() } else { Ok(()) });
        };
        if quiet {
            self.quiet_on_stream(stream)?;
        }
        // SAFETY: a barrier has no buffers.
        unsafe { self.run(&*self.team(team)?, Call::BARRIER, Some(stream)) }
    }

    /// A broadcast, all-to-all or all-gather of `bytes` from each sender to each receiver.
    ///
    /// # Safety
    /// The PE's place can read `source` and write `dest`, as far as `kind` needs, until the call has run.
    pub unsafe fn exchange(
        &self,
        team: TeamId,
        kind: Kind,
        (dest, source, bytes): (usize, usize, usize),
        root: i32,
        stream: Option<Stream>,
    ) -> Result<()> {
        let team = self.team(team)?;
        if root as u32 >= team.shape.size {
            return Err(no_such_pe(root, team.shape.size));
        }
        let call = Call { root: Rank(root as u32), ..Call::new(kind, source, dest, bytes, DataType::U8) };
        // SAFETY: the caller's promise.
        unsafe { self.run(&team, call, stream) }
    }

    /// An all-reduce of `count` elements. For what communicators lack (16-bit integers and bitwise operations) it
    /// waits for `stream`, and folds on the host.
    ///
    /// # Safety
    /// The PE's place can read `source` and write `dest`, until the call has run.
    pub unsafe fn reduce(
        &self,
        team: TeamId,
        (number, fold): (Number, Fold),
        (dest, source, count): (usize, usize, usize),
        stream: Option<Stream>,
    ) -> Result<()> {
        let (team, bytes) = (self.team(team)?, count * number.bytes());
        if let (Some(datatype), Fold::Arithmetic(op)) = (number.datatype(), fold) {
            let mut call = Call::new(Kind::AllReduce, source, dest, count, datatype);
            call.reduction.op = op;
            // SAFETY: the caller's promise.
            return unsafe { self.run(&team, call, stream) };
        }
        let gpu = self.world().place().gpu();
        gpu.zip(stream).map_or(Ok(()), |(gpu, stream)| gpu.synchronize(stream))?;
        let (mut total, holder) = (vec![0; bytes], |address| gpu.filter(|gpu| gpu.knows(address)));
        match holder(source) {
            Some(gpu) => gpu.read(source, &mut total)?,
            // SAFETY: the caller's promise.
            None => total.copy_from_slice(unsafe { host_range(source, bytes) }),
        }
        super::teams::all_alike(&team.team, "count, type and operation", format!("{count} {number:?} {fold:?}"))?;
        for piece in total.chunks_mut(1 << 16) {
            let folded = team.team.combine(Ok(piece.to_vec()), |mut total, next| {
                fold.step(matches!(number, Number::Signed(_)), &mut total, &next);
                total
            })?;
            piece.copy_from_slice(&folded);
        }
        match holder(dest) {
            Some(gpu) => gpu.write(dest, &total)?,
            // SAFETY: the caller's promise.
            None => unsafe { host_range_mut(dest, bytes) }.copy_from_slice(&total),
        }
        Ok(())
    }

    /// # Safety
    /// As for [`submit`].
    unsafe fn run(&self, team: &PeTeam, call: Call, stream: Option<Stream>) -> Result<()> {
        let communicator = &team.channel(self)?.communicator;
        self.on(stream, |stream| {
            communicator.check(&call, stream)?;
            // SAFETY: the caller's promise.
            unsafe { communicator.submit(unless_empty(&call), stream) }
        })
    }
}
