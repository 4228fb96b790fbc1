//! The desk at which the host leaves one copy at a time, for whichever kernel comes by first.

use std::sync::atomic::AtomicU32;

use super::Ptr;

mirror! { "courier";
    structs {
        /// One for each GPU, in pinned host memory.
        CourierDesk {
            /// The number of the latest copy. The host stores it with release order, after the copy's fields.
            asked: AtomicU32,
            /// That of the latest which a thread has taken on. The CPU leaves it alone: its atomics and a GPU's do not mix.
            taken: u32,
            /// That of the latest which is complete, stored with release order.
            done: AtomicU32,
            /// Nonzero while the courier's own kernel looks for more.
            awake: AtomicU32,
            /// The destination.
            to: Ptr<u8>,
            /// The source.
            from: Ptr<u8>,
            /// How much.
            bytes: u32,
        }
    }
}
