//! The queue through which kernels hand the host whatever they cannot do with loads and stores.
//!
//! A kernel thread draws a ticket from `tail` and owns request `ticket % PROXY_SLOTS` once that
//! request's `turn` is `PROXY_TURNS * (ticket / PROXY_SLOTS)`. From then on the turn counts up:
//! posted (by the kernel), answered (by the host, if the kernel wants a reply), free again (by
//! whoever read it last). Each side only loads and stores host memory, since GPU atomics on it
//! are not atomic against the CPU's.

use std::sync::atomic::AtomicU64;

use super::{Plain, Ptr};

mirror! { "proxy";
    consts {
        PROXY_SLOTS: u32 = 1024;
        PROXY_BOUNCE_BYTES: u32 = 4096;
        PROXY_POSTED: u32 = 1;
        PROXY_ANSWERED: u32 = 2;
        PROXY_TURNS: u32 = 3;
    }
    enums {
        /// What a request asks for.
        Errand {
            /// Write `bytes` from the request's bounce slot.
            Put,
            /// Read `bytes` into the request's bounce slot.
            Get,
            /// Write `bytes` from `source`, then set the 8-byte word at offset `operand` to `value`.
            PutSignal,
            /// Write the low `bytes` bytes of `value`, undivided.
            Store,
            /// Read `bytes` bytes, undivided. They are the reply.
            Load,
            /// Apply `atomic` to a word of `bytes` bytes. The reply is its old value.
            Atomic,
            /// Reply when every earlier request is complete at its target.
            Quiet,
        }

        /// An atomic operation on a word of 4 or 8 bytes.
        Rmw { Load, Swap, CompareSwap, Add, And, Or, Xor, }
    }
    structs {
        /// One request, a cache line of pinned host memory.
        ProxyRequest {
            /// Whose turn it is. Stored with release order and loaded with acquire order on both sides.
            turn: AtomicU64,
            /// What to do.
            errand: Errand,
            /// For [`Errand::Atomic`].
            atomic: Rmw,
            /// Nonzero if the kernel waits for an answer.
            reply: u16,
            /// The target's rank in the world.
            rank: u32,
            /// The target's segment.
            segment: u32,
            /// For [`Errand::PutSignal`], unless 0: where four words go first. Their source lies as far from `source` as
            /// they do from `offset`.
            words: u32,
            /// Where in that segment.
            offset: u64,
            /// How much.
            bytes: u64,
            /// Pinned memory, at the address that the CPU knows it by.
            source: u64,
            /// The value to compare with, or the offset of the signal.
            operand: u64,
            /// What to write or combine; afterwards the reply.
            value: u64,
        }

        /// The kernels' end of the queue, in the GPU's own memory.
        ProxyQueue {
            /// The next ticket.
            tail: u64,
            /// No ticket below this one is still in flight.
            quiet: u64,
            /// [`PROXY_SLOTS`] requests.
            requests: Ptr<ProxyRequest>,
            /// [`PROXY_BOUNCE_BYTES`] for each request, in pinned host memory.
            bounce: Ptr<u8>,
        }
    }
}

// SAFETY: all its fields are 8 bytes wide.
unsafe impl Plain for ProxyQueue {}
