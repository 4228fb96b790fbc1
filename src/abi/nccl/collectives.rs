//! Collectives, sends and receives, and the operations that a program makes for them.

use std::ffi::c_int;

use super::comm::Comm;
use super::config::{API_MAGIC, Fields, Versioned};
use super::handle::{Handle, serial};
use super::status::Status;
use super::{array, datatype_of, given, group, rank_of};
use crate::collective::msccl::Program;
use crate::collective::{Call, Factor, Kind, Reduction};
use crate::device::element::{DataType, Op};
use crate::gpu::{Raw, Stream};
use crate::{Error, Rank, Result};

/// `ncclNumOps`: the first number for a program's own operations.
const OWN_OPS: c_int = Op::PreMulSum as c_int;

/// Where `ncclCollConfig_t` has its `launchCompletionEvent`.
const EVENT_OFFSET: usize = 64;

/// A call's arguments, as C gives them. Those that a call lacks are 0.
#[derive(Default)]
pub(super) struct Arguments {
    pub send: usize,
    pub recv: usize,
    pub count: usize,
    pub datatype: c_int,
    pub op: c_int,
    pub root: c_int,
    pub bias: usize,
    pub config: Option<*const Versioned>,
    pub program: Option<&'static Program>,
}

/// Checks a call and enqueues it.
///
/// # Safety
/// The pointers are as `nccl.h` describes them.
pub(super) unsafe fn call(kind: Kind, arguments: Arguments, comm: Handle, stream: Stream) -> Result<()> {
    let Arguments { send, recv, count, datatype, op, root, bias, config, program } = arguments;
    let comm = comm.get()?;
    let communicator = group::usable(&comm)?;
    let (team, datatype, paired) = (communicator.team(), datatype_of(datatype)?, kind.is_pairwise());
    let root = rank_of(root, team.size(), if paired { "peer" } else { "root" })?;
    let mut call =
        Call { reduction: reduction(&comm, op, datatype)?, root, bias, ..Call::new(kind, send, recv, count, datatype) };
    communicator.check(&call, stream)?;
    if let Some((Program { ranks, chunks, .. }, why)) =
        program.and_then(|program| Some((program, program.obstacle(&call, team.rank(), team.size())?)))
    {
        return Err(Error::Argument(format!(
            "the MSCCL algorithm, for {ranks} ranks and {chunks} chunks, cannot do this {} of {count}: {why}",
            kind.name()
        )));
    }
    let suits = |program: &&Program| program.suits(&call, team.rank(), team.size());
    call.program = program.or(Program::installed()?.iter().copied().find(suits));
    // SAFETY: the caller's promise.
    if let Some(fields) = unsafe { Fields::of(config.unwrap_or_default(), API_MAGIC, "NCCL_COLLCONFIG_INITIALIZER") }?
        && let (Some(event @ 1..), Some(gpu)) = (fields.get(EVENT_OFFSET, 23200), comm.place.gpu())
    {
        // SAFETY: the caller's event and stream.
        gpu.call(|api| unsafe { api.event_record(Raw(event), stream) })?;
    }
    let rank = team.rank();
    if paired {
        tracing::info!(target: "P2P", "rank {rank}: {kind:?} of {count} {datatype:?} at {:#x}, peer {root}", send | recv);
    } else {
        let op = call.reduction.op;
        tracing::info!(target: "COLL", "rank {rank}: {kind:?} of {count} {datatype:?}, {send:#x} to {recv:#x}, {op:?}, root {root}");
        call.program
            .inspect(|program| tracing::info!(target: "COLL", "rank {rank}: by MSCCL algorithm {:?}", program.name));
    }
    // SAFETY: the caller's promise.
    unsafe { group::enqueue(&comm, &call, stream) }
}

fn reduction(comm: &Comm, op: c_int, datatype: DataType) -> Result<Reduction> {
    if (0..OWN_OPS).contains(&op) {
        return Ok(Op::ALL[op as usize].into());
    }
    let (made_for, factor) = comm.made.lock().operations.get(&op).copied().ok_or_else(|| unknown_op(op))?;
    require!(made_for == datatype, "operation {op} was made for {made_for:?}, not {datatype:?}");
    Ok(Reduction { op: Op::PreMulSum, factor })
}

fn unknown_op(op: c_int) -> Error {
    Error::Argument(format!("operation {op} was not made on this communicator, or has been destroyed"))
}

/// Each row exports a collective and its form with a config. It lists the arguments that follow the type.
macro_rules! collectives {
    ($($kind:ident: $name:ident, $configured:ident($($extra:ident),*);)*) => {$(export! {
        fn $name(send: usize, recv: usize, count: usize, datatype: c_int, $($extra: c_int,)* comm: Handle, stream: Stream) {
            let arguments = Arguments { send, recv, count, datatype, $($extra,)* ..Arguments::default() };
            // SAFETY: the caller's pointers.
            unsafe { call(Kind::$kind, arguments, comm, stream) }
        }

        fn $configured(
            send: usize, recv: usize, count: usize, datatype: c_int, $($extra: c_int,)* comm: Handle, stream: Stream,
            config: *const Versioned,
        ) {
            let arguments = Arguments { send, recv, count, datatype, config: Some(config), $($extra,)* ..Arguments::default() };
            // SAFETY: the caller's pointers.
            unsafe { call(Kind::$kind, arguments, comm, stream) }
        }
    })*};
}

collectives! {
    AllReduce: ncclAllReduce, ncclAllReduceConfig(op);
    Reduce: ncclReduce, ncclReduceConfig(op, root);
    ReduceScatter: ncclReduceScatter, ncclReduceScatterConfig(op);
    Broadcast: ncclBroadcast, ncclBroadcastConfig(root);
    AllGather: ncclAllGather, ncclAllGatherConfig();
    Gather: ncclGather, ncclGatherConfig(root);
    Scatter: ncclScatter, ncclScatterConfig(root);
    AllToAll: ncclAlltoAll, ncclAlltoAllConfig();
}

/// One side of an all-to-all-v: the buffer, and each rank's count and offset in elements.
type Side = (usize, *const usize, *const usize);

/// # Safety
/// The pointers are as `nccl.h` describes them.
unsafe fn all_to_all_v(send: Side, recv: Side, datatype: c_int, comm: Handle, stream: Stream) -> Result<Status> {
    let comm = comm.get()?;
    let communicator = group::usable(&comm)?;
    let (size, datatype) = (communicator.team().size(), datatype_of(datatype)?);
    let message = |kind, (buffer, counts, offsets): Side, peer: Rank| {
        // SAFETY: the caller's promise.
        let (counts, offsets) =
            unsafe { (array(counts, size, "a list of counts")?, array(offsets, size, "a list of offsets")?) };
        let (count, offset) = (counts[peer.index()], offsets[peer.index()]);
        let address = offset.checked_mul(datatype.bytes()).and_then(|bytes| buffer.checked_add(bytes));
        require!(count == 0 || address.is_some(), "the offset for rank {peer}, {offset}, is beyond any buffer");
        let address = address.filter(|_| buffer != 0).unwrap_or(0);
        let (input, output) = if kind == Kind::Send { (address, 0) } else { (0, address) };
        Ok(Call { root: peer, ..Call::new(kind, input, output, count, datatype) })
    };
    let calls = Rank::all(size).flat_map(|peer| [message(Kind::Send, send, peer), message(Kind::Recv, recv, peer)]);
    calls.clone().try_for_each(|call| communicator.check(&call?, stream))?;
    // SAFETY: the caller's promise.
    group::together(|| calls.into_iter().try_for_each(|call| unsafe { group::enqueue(&comm, &call?, stream) }))
}

macro_rules! all_to_all_v {
    ($($name:ident)*) => {$(export! {
        fn $name(
            send: usize, send_counts: *const usize, send_offsets: *const usize,
            recv: usize, recv_counts: *const usize, recv_offsets: *const usize,
            datatype: c_int, comm: Handle, stream: Stream,
        ) {
            // SAFETY: the caller's pointers.
            unsafe { all_to_all_v((send, send_counts, send_offsets), (recv, recv_counts, recv_offsets), datatype, comm, stream) }
        }
    })*};
}

all_to_all_v!(ncclAllToAllv ncclAlltoAllv);

export! {
    fn ncclBcast(buffer: usize, count: usize, datatype: c_int, root: c_int, comm: Handle, stream: Stream) {
        let arguments = Arguments { send: buffer, recv: buffer, count, datatype, root, ..Arguments::default() };
        // SAFETY: the caller's buffer.
        unsafe { call(Kind::Broadcast, arguments, comm, stream) }
    }

    fn ncclAllToAll(send: usize, recv: usize, count: usize, datatype: c_int, comm: Handle, stream: Stream) {
        // SAFETY: the caller's buffers.
        unsafe { call(Kind::AllToAll, Arguments { send, recv, count, datatype, ..Arguments::default() }, comm, stream) }
    }

    fn ncclAllReduceWithBias(
        send: usize, recv: usize, count: usize, datatype: c_int, op: c_int, comm: Handle, stream: Stream, bias: usize,
    ) {
        require!(bias != 0 || count == 0, "bias is NULL");
        let arguments = Arguments { send, recv, count, datatype, op, bias, ..Arguments::default() };
        // SAFETY: the caller's buffers.
        unsafe { call(Kind::AllReduce, arguments, comm, stream) }
    }

    fn ncclSend(send: usize, count: usize, datatype: c_int, root: c_int, comm: Handle, stream: Stream) {
        // SAFETY: the caller's buffer.
        unsafe { call(Kind::Send, Arguments { send, count, datatype, root, ..Arguments::default() }, comm, stream) }
    }

    fn ncclRecv(recv: usize, count: usize, datatype: c_int, root: c_int, comm: Handle, stream: Stream) {
        // SAFETY: the caller's buffer.
        unsafe { call(Kind::Recv, Arguments { recv, count, datatype, root, ..Arguments::default() }, comm, stream) }
    }

    fn ncclRedOpCreatePreMulSum(out: Option<&mut c_int>, scalar: *const u8, datatype: c_int, residence: c_int, comm: Handle) {
        let (out, datatype, comm) = (given(out, "op")?, datatype_of(datatype)?, comm.get()?);
        require!(!scalar.is_null(), "scalar is NULL");
        require!(matches!(residence, 0 | 1), "residence is {residence}: pass ncclScalarDevice or ncclScalarHostImmediate");
        let factor = if residence == 0 {
            let reached = comm.place.gpu().is_none_or(|gpu| gpu.reaches(scalar as usize));
            require!(reached, "the GPU cannot reach the scalar at {scalar:p}: pass ncclScalarHostImmediate");
            Factor::At(scalar as usize)
        } else {
            let mut bits = [0; 8];
            // SAFETY: the scalar is one element in host memory.
            unsafe { scalar.copy_to_nonoverlapping(bits.as_mut_ptr(), datatype.bytes()) };
            Factor::Bits(u64::from_le_bytes(bits))
        };
        // Numbers are drawn for the whole process, so that another communicator's operation is refused.
        *out = OWN_OPS + (serial() % (c_int::MAX - OWN_OPS) as usize) as c_int;
        comm.made.lock().operations.insert(*out, (datatype, factor));
        Ok(())
    }

    fn ncclRedOpDestroy(op: c_int, comm: Handle) {
        comm.get()?.made.lock().operations.remove(&op).map(drop).ok_or_else(|| unknown_op(op))
    }
}
