//! The desk at which the host leaves one copy at a time, for whichever kernel comes by first.

use std::sync::atomic::{AtomicU32, AtomicU64};

mirror! { "courier";
    structs {
        /// One for each GPU, in pinned host memory.
        CourierDesk {
            /// The number of the latest copy. The host stores it with release order, after the copy's fields.
            asked: AtomicU32,
            /// That of the latest which a thread has reached for. The CPU only reads it: its atomics and a GPU's do not mix.
            taken: AtomicU32,
            /// That of the latest which the host would rather make itself.
            withdrawn: AtomicU32,
            /// That of the latest which a thread has therefore put back.
            declined: AtomicU32,
            /// That of the latest which is complete, stored with release order.
            done: AtomicU32,
            /// Nonzero while the courier's own kernel looks for more.
            awake: AtomicU32,
            /// Nonzero while neither that kernel nor the driver makes copies.
            overdue: AtomicU32,
            /// The destination.
            to: AtomicU64,
            /// The source.
            from: AtomicU64,
            /// How much.
            bytes: AtomicU32,
        }
    }
}
