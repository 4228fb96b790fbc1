//! The words through which the host stops waiting kernels, and a kernel tells the host of a fault.

use std::sync::atomic::{AtomicU32, AtomicU64};

mirror! { "alarm";
    structs {
        /// One for each rank of a world, in host memory that its GPU can reach.
        Alarm {
            /// Nonzero once the world has failed. Every wait looks at it after a while.
            abort: AtomicU32,
            /// Set by a kernel with release order, after `fault` and before `abort`.
            faulted: AtomicU32,
            /// What the kernel saw, in a form that the layer which launched it explains.
            fault: [u64; 8],
            /// The host's count of the samples that have found a wait.
            epoch: AtomicU32,
            /// 1 more than the earliest `epoch` in which a present wait of the program's own grew long, or 0.
            oldest_wait: AtomicU32,
            /// The address of the GPU's `CourierDesk`, or 0.
            courier: AtomicU64,
        }
    }
}
