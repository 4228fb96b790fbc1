//! What ranks must agree on in a call, as four words, and the message when they do not.
//!
//! | word | low bits | bits 32 to 55 |
//! |---|---|---|
//! | 0 | the count, in 56 bits | |
//! | 1 | the root | kind, type and operation, a byte each |
//! | 2, 3 | halves of the rank's factor, which may differ | a digest of the windows in use |
//!
//! A call that does not reduce has no factor, but may offer the place of its output there (`host/placed.rs`).
//! A message has no operation, but a 1 in its place if it is the library's own.
//! The top byte of each is left for a stamp, by which a reader knows that the word has arrived.

use super::call::{Call, Factor, Kind};
use crate::Error;
use crate::device::element::{DataType, Op};

/// The bits of each word that must agree.
const COMPARED: [u64; 4] = [(1 << 56) - 1, (1 << 56) - 1, 0xff_ffff << 32, 0xff_ffff << 32];

/// The signature of `call`. `place` is a digest of where it lies in windows, or 0 if it uses none.
#[inline]
pub fn of(call: &Call, place: u64) -> [u64; 4] {
    let kind = if call.kind == Kind::Recv { Kind::Send } else { call.kind };
    let root = if kind.is_rooted() { call.root.0 } else { 0 };
    let op = call.op() as u64 | u64::from(call.is_inner);
    let what = u64::from(root) | (kind as u64) << 32 | (call.datatype as u64) << 40 | op << 48;
    let words = [call.count as u64, what, place & COMPARED[2], place << 24 & COMPARED[3]];
    match call.reduction.factor {
        Factor::Bits(bits) if call.kind.reduces() => with_factor(words, bits),
        _ => words,
    }
}

/// `words` with the bits of a factor.
#[inline]
pub fn with_factor([count, what, low, high]: [u64; 4], bits: u64) -> [u64; 4] {
    [count, what, low | bits & 0xffff_ffff, high | bits >> 32]
}

/// The bits of the factor in `words`.
#[inline]
pub fn factor(words: [u64; 4]) -> u64 {
    words[2] & 0xffff_ffff | words[3] << 32
}

/// The top byte of each word for call number `sequence`.
#[inline]
pub fn stamp(sequence: u64) -> u64 {
    (sequence | 0x80) << 56
}

/// Whether all of `words` are of call number `sequence`.
#[inline]
pub fn has_arrived(words: [u64; 4], sequence: u64) -> bool {
    words.iter().all(|word| (word ^ stamp(sequence)) >> 56 == 0)
}

/// Fails unless two ranks, each given with its signature, made the same call.
#[inline]
pub fn check(sequence: u64, (me, mine): (u32, [u64; 4]), (peer, theirs): (u32, [u64; 4])) -> Result<(), Error> {
    if (0..4).all(|i| (mine[i] ^ theirs[i]) & COMPARED[i] == 0) {
        return Ok(());
    }
    Err(explain(&[sequence, peer.into(), mine[0], mine[1], theirs[0], theirs[1], me.into(), 0]))
}

/// The error for a mismatch: the call's number, the peer's rank, the first two words of this rank's
/// signature and of the peer's, and this rank.
pub fn explain(&[sequence, peer, count, what, their_count, their_what, me, _]: &[u64; 8]) -> Error {
    let (mine, theirs) = (describe(count, what, Kind::Recv), describe(their_count, their_what, Kind::Send));
    let number = sequence + 1;
    let is_message = (what >> 32) as u8 == Kind::Send as u8;
    Error::Usage(if is_message && (what >> 48) as u8 != (their_what >> 48) as u8 {
        format!(
            "between ranks {peer} and {me}, a message meets an MSCCL algorithm or an all-to-all across nodes, \
             which go as messages too: make a send and its receive on the same side of that call"
        )
    } else if is_message {
        format!(
            "message {number} from rank {peer} to rank {me} is {theirs}, but meets {mine}: pass the same count and type"
        )
    } else if mine == theirs {
        format!(
            "in collective {number}, {mine}, ranks {me} and {peer} passed different places in their windows, \
             or only one works in place or runs an MSCCL algorithm: give every rank the same offsets of the same windows, and the same algorithms"
        )
    } else {
        format!(
            "in collective {number}, rank {me} called {mine} but rank {peer} called {theirs}: all must call the same"
        )
    })
}

/// A call in words, from the first two of its signature. A message is named as its end `pairwise`.
pub fn describe(count: u64, what: u64, pairwise: Kind) -> String {
    let [.., kind, datatype, op, _] = what.to_le_bytes().map(usize::from);
    let (Some(&kind), Some(datatype), Some(op)) = (Kind::ALL.get(kind), DataType::ALL.get(datatype), Op::ALL.get(op))
    else {
        return "something unknown".into();
    };
    let name = if kind.is_pairwise() { format!("a {}", pairwise.name()) } else { kind.name().into() };
    let elements = format!(" of {} {datatype:?}", count & COMPARED[0]).to_lowercase();
    let parts = [
        (kind != Kind::Barrier, elements),
        (kind.reduces(), format!(" ({op:?})")),
        (kind.is_rooted(), format!(" with root {}", what as u32)),
    ];
    parts.into_iter().filter(|part| part.0).fold(name, |text, part| text + &part.1)
}
