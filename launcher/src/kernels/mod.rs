//! The command that runs the kernels of `launcher/kernels/` on this node's GPUs.

pub mod check;

use farside::gpu::{self, Runtime};
use farside::{Error, Result};

fn runtime() -> Result<&'static Runtime> {
    gpu::runtime()?.ok_or_else(|| Error::Usage(format!("this command needs a GPU, but {}", gpu::why_absent())))
}
