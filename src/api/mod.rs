//! The safe API, which the C faces and the command use too.

pub mod direct;
pub mod lock;
pub mod on_stream;
pub mod pe;
pub mod regroup;
pub mod safe;
pub mod scan;
pub mod signals;
pub mod strided;
pub mod together;
