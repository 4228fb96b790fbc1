//! The Rust face: the types that the crate exports.

mod blocks;
mod builder;
mod collectives;
mod context;
mod kernel;
mod number;
mod one_sided;
mod operand;
mod pending;
mod symmetric;
mod team;
mod worker;
mod world;

pub use self::builder::Builder;
pub use self::context::Context;
pub use self::kernel::Kernel;
pub use self::number::{Integer, Number, Op};
pub use self::one_sided::Signal;
pub use self::operand::{Input, Output};
pub use self::pending::Pending;
pub use self::symmetric::{Slice, Symmetric};
pub use self::team::Team;
pub use self::world::World;
