//! Collectives as plans: the algorithms, the choice among them, their checker and their two executors.

mod batch;
mod burst;
mod call;
pub mod checker;
mod communicator;
pub mod cost;
mod enqueue;
mod exchange;
mod group;
mod host;
mod journal;
mod launch;
pub mod layout;
pub mod msccl;
mod observe;
pub mod plan;
mod probe;
mod profile;
pub mod reduce;
mod signature;
pub mod simulator;
mod staging;
mod task;
pub mod tiers;
pub mod tuning;
mod window;
pub mod wiring;

pub use self::call::{Call, Factor, Kind, Reduction};
pub use self::communicator::{Communicator, Options, Window};
pub use self::group::{Request, submit};
pub use self::launch::{MAX_STEPS, units};
pub use self::staging::fabric_of;
