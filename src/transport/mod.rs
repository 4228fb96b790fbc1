//! Put, get, atomics and signals: by loads and stores where a peer's memory is mapped, else over a network.

pub(crate) mod access;
mod context;
mod plugin;
mod protocol;
mod proxy;
mod questions;
mod route;
mod segment;
mod sockets;
mod streams;
pub mod verbs;
pub mod watched;
mod wire;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::access::{Atomic, Width};
pub use self::context::{Context, Signal};
pub use self::protocol::{Head, Responder};
pub use self::proxy::Proxy;
pub use self::route::{Backend, Ends, Found, Offers, Provider, Route, Router};
pub use self::segment::{Exposed, Segment, SegmentRef, Segments};
pub use self::sockets::Sockets;
pub use crate::device::proxy::Rmw;
use crate::health::Health;
use crate::{Rank, Result};

/// A place in some rank's exposed memory.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Location {
    /// The segment's id.
    pub segment: u32,
    /// Bytes from its start.
    pub offset: usize,
}

/// A way to reach memory that is not mapped. Operations on one rank take effect in the order of the calls.
///
/// A rank that has left the world in good order has no use for writes, so those to it succeed and are lost.
pub trait Network: Send + Sync {
    /// Writes `data`, then applies `signal`. Returns when `data` may be changed.
    fn put(&self, to: Rank, at: Location, data: &[u8], signal: Option<(Location, Atomic)>) -> Result<()>;
    /// Reads into `data`.
    fn get(&self, from: Rank, at: Location, data: &mut [u8]) -> Result<()>;
    /// Applies `atomic` and gives the word's old value.
    fn atomic(&self, to: Rank, at: Location, atomic: Atomic) -> Result<u64>;
    /// Starts `atomic`.
    fn post_atomic(&self, to: Rank, at: Location, atomic: Atomic) -> Result<()>;
    /// Like [`post_atomic`](Self::post_atomic), but it may be held until the next other operation on that rank, a
    /// [`push`](Self::push), or a wait.
    fn post_atomic_ahead(&self, to: Rank, at: Location, atomic: Atomic) -> Result<()> {
        self.post_atomic(to, at, atomic)
    }
    /// Like [`put`](Self::put), but it may be held as by [`post_atomic_ahead`](Self::post_atomic_ahead).
    fn put_ahead(&self, to: Rank, at: Location, data: &[u8], signal: Option<(Location, Atomic)>) -> Result<()> {
        self.put(to, at, data, signal)
    }
    /// Like [`put_ahead`](Self::put_ahead), but `data` may be read after the call. A large one may be overtaken by
    /// anything but a flush.
    ///
    /// # Safety
    /// `data` stays as it is until it has arrived.
    unsafe fn put_lent(&self, to: Rank, at: Location, data: &[u8], signal: Option<(Location, Atomic)>) -> Result<()> {
        self.put_ahead(to, at, data, signal)
    }
    /// Sends all that is held.
    fn push(&self) {}
    /// Starts reading into `data`. It is done after a flush, and may see the writes that are started until then.
    ///
    /// # Safety
    /// `data` stays writable and otherwise unused until a flush of that rank has returned.
    unsafe fn start_get(&self, from: Rank, at: Location, data: *mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        self.get(from, at, unsafe { &mut *data })
    }
    /// Starts `atomic`. After a flush, `old`, which is as wide as the word, holds its old value.
    ///
    /// # Safety
    /// As for [`start_get`](Self::start_get).
    unsafe fn start_atomic(&self, to: Rank, at: Location, atomic: Atomic, old: *mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        self.atomic(to, at, atomic).map(|value| unsafe { (*old).copy_from_slice(&value.to_le_bytes()[..old.len()]) })
    }
    /// Waits until all that was started on these ranks has taken effect.
    fn flush(&self, ranks: &[Rank]) -> Result<()>;
    /// Whether some of that rank's memory may be mapped as well.
    fn is_near(&self, _rank: Rank) -> bool {
        false
    }
}

/// What the contexts of one rank share.
pub struct Transport {
    /// The rank in its world.
    pub rank: Rank,
    /// Its health.
    pub health: Arc<Health>,
    /// What it has exposed.
    pub segments: Arc<Segments>,
    /// None in a world of one.
    pub network: Option<Box<dyn Network>>,
}
