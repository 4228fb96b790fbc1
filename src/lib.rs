//! One-sided communication and collectives on a symmetric host or GPU heap.
//!
//! ```
//! use farside::{Op, World};
//!
//! fn main() -> farside::Result<()> {
//!     let world = World::init()?;
//!     let inbox = world.alloc::<u32>(1)?;
//!
//!     // Each rank writes its number into the next rank's memory.
//!     inbox.on(world.neighbour(1)).store(0, world.rank().0)?;
//!     world.barrier()?;
//!     assert_eq!(inbox.local().load(0)?, world.neighbour(-1).0);
//!
//!     let mut sum = [0];
//!     world.all_reduce(&inbox, &mut sum, Op::Sum)?;
//!     println!("rank {} of {}: the ranks add up to {}", world.rank(), world.size(), sum[0]);
//!     Ok(())
//! }
//! ```
//!
//! `cargo run` runs it as one rank, and `farside run -n 4 target/debug/program` as four. Building needs no MPI, CUDA
//! or HIP: a GPU's driver is opened when a world asks for it.
//!
//! | to | use |
//! |---|---|
//! | join the other ranks, on the host or on GPUs | [`World`], [`Builder`] |
//! | allocate memory that all ranks reach | [`World::alloc`], [`Symmetric`] |
//! | put, get, signal and apply atomics | [`Slice`], [`Signal`], [`Pending`] |
//! | wait for a peer's write | [`Symmetric::wait_until`] |
//! | order and complete writes | [`World::fence`], [`World::quiet`], [`Context`] |
//! | broadcast, gather, reduce, scan | [`Team`] |
//! | communicate from your own GPU kernel | [`World::compile`], [`Kernel`] |
//!
//! # What safe code can rely on
//!
//! Peers write symmetric memory at any time, so the crate never gives out a reference to it: every access is a
//! bounds-checked copy or an atomic, on a [`Pod`] type. A race gives unspecified values, not undefined behaviour. No
//! peer writes private memory, and a non-blocking call owns its buffer. Ranks that disagree on an allocation all get an
//! error, and memory is reused only after every rank has dropped it. Only launching a kernel is `unsafe`.

// Much of the lower layers serves only the C faces and the command.
#![cfg_attr(not(feature = "internals"), allow(dead_code, unused_imports))]
#![cfg_attr(not(feature = "internals"), warn(missing_docs))]

#[cfg(feature = "abi")]
#[doc(hidden)]
pub mod abi;

mod error;
#[cfg(test)]
#[path = "../tests/common/mutate.rs"]
mod mutate;
mod rank;

/// Makes the manual's program a test.
#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct Manual;

// Safe functions of the lower layers take raw addresses, so the crate's users must not reach them.
#[cfg(not(feature = "internals"))]
mod api;
#[cfg(not(feature = "internals"))]
mod bootstrap;
#[cfg(not(feature = "internals"))]
mod collective;
#[cfg(not(feature = "internals"))]
mod device;
#[cfg(not(feature = "internals"))]
mod events;
#[cfg(not(feature = "internals"))]
mod fault;
#[cfg(not(feature = "internals"))]
mod gpu;
#[cfg(not(feature = "internals"))]
mod health;
#[cfg(not(feature = "internals"))]
mod memory;
mod plugins;
#[cfg(not(feature = "internals"))]
mod settings;
#[cfg(not(feature = "internals"))]
mod topology;
#[cfg(not(feature = "internals"))]
mod transport;
#[cfg(not(feature = "internals"))]
mod world;
#[cfg(not(feature = "internals"))]
mod xml;

#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod api;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod bootstrap;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod collective;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod device;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod events;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod fault;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod gpu;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod health;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod memory;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod settings;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod topology;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod transport;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod world;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod xml;

#[doc(inline)]
pub use api::safe::{
    Builder, Context, Input, Integer, Kernel, Number, Op, Output, Pending, Signal, Slice, Symmetric, Team, World,
};
#[doc(inline)]
pub use bootstrap::UniqueId;
#[doc(no_inline)]
pub use bytemuck::Pod;
pub use error::{Error, Result};
pub use rank::Rank;
