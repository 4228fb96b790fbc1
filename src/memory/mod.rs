//! Memory that peers can map, on the host or on a GPU, and the allocator that divides it.

mod allocator;
mod courier;
mod host;
mod pinned;
mod region;

pub use allocator::Allocator;
pub use courier::Courier;
pub(crate) use host::Mapping;
pub use host::{MAX_ALIGN, alignment_of, available as available_host_memory, page};
pub use pinned::Hold;
pub use region::{Place, Region, Share};
