//! Finding the other ranks, and the authenticated connections between them.

mod bursts;
mod frame;
mod handshake;
mod id;
mod interface;
mod job;
mod link;
mod mesh;
mod message;
mod process;
mod rendezvous;
mod stream;
mod switchboard;
mod table;

pub use frame::{Keeper, LARGE, MAX_HEAD};
pub use handshake::random;
pub use id::UniqueId;
pub use interface::{place_in, preferred as preferred_address};
pub use job::Job;
pub use link::{Haste, Landing, Link};
pub use mesh::{Joining, Letter, Mesh, Porter, Service};
pub use message::{Card, decode, digest, encode};
pub use process::{Origin, Socket, spawn};
