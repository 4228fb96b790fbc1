//! The safe API, which the C faces and the command use too.

pub mod lock;

pub mod on_stream;

pub mod regroup;

pub mod scan;
pub mod signals;

pub mod strided;

pub mod together;

pub mod pe;

pub mod safe;
