//! What truly differs between the vendors, as one trait, and the words it is stated in.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::fmt;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::api::{Api, Raw, Stream};
use super::table::Failure;
use crate::Result;

/// A GPU's maker. Its number is its column in the function tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Vendor {
    /// CUDA.
    Nvidia,
    /// HIP.
    Amd,
}

/// Names a GPU alike in every process of a node, whichever devices each one sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GpuId(pub [u8; 16]);

impl fmt::Display for GpuId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// What lies between two ranks, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Link {
    /// They use the same GPU.
    Shared,
    /// AMD's links between GPUs.
    Xgmi,
    /// NVIDIA's links between GPUs.
    Nvlink,
    /// Peer access over PCIe.
    Pcie,
    /// Host memory.
    Host,
    /// A network.
    Network,
}

/// What a GPU is.
#[derive(Clone, Debug)]
pub struct Info {
    /// Its number in this process.
    pub ordinal: usize,
    /// Its identity on the node.
    pub id: GpuId,
    /// Its product name.
    pub name: String,
    /// Its compiler target, such as `sm_90` or `gfx942:sramecc+:xnack-`.
    pub arch: String,
    /// Its maker.
    pub vendor: Vendor,
    /// Its PCI address, such as `0000:3b:00.0`.
    pub bus_id: String,
    /// How many multiprocessors (compute units) it has.
    pub multiprocessors: usize,
    /// Threads in a wave (warp).
    pub wave: usize,
    /// Whether its kernels can touch any host memory, pinned or not.
    pub reaches_pageable: bool,
}

/// What another rank on the node needs to map some GPU memory.
#[derive(Debug)]
pub struct Handle {
    /// Keeps the memory alive, where the driver shares by descriptor. It travels over a Unix socket.
    pub fd: Option<OwnedFd>,
    /// The rest.
    pub ticket: Ticket,
}

/// The part of a [`Handle`] that is plain data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    /// The size of the whole allocation.
    pub bytes: usize,
    /// The vendor's own.
    pub(super) opaque: Vec<u8>,
}

/// GPU memory that a [`Driver`] has mapped.
#[derive(Clone, Copy)]
pub(super) struct Mapping {
    pub address: usize,
    pub bytes: usize,
    /// The vendor's own.
    pub token: u64,
}

/// A loaded kernel. It stays loaded for the life of the process.
#[derive(Clone, Copy, Debug)]
pub struct Function {
    /// The vendor's handle.
    pub raw: Raw,
    /// Its module.
    pub module: Raw,
    /// Lets the kernel start before the one ahead of it in the stream has ended, where the GPU can
    /// (sm_90 and later). It must then run `griddepcontrol.wait` before it touches memory.
    pub overlaps: bool,
    /// Whether its argument is the executor's, and it notes its steps in a log that is given there.
    pub logs: bool,
}

/// One launch of a kernel.
pub(super) struct Launch<'a> {
    pub function: Raw,
    pub overlaps: bool,
    pub blocks: u32,
    pub threads: u32,
    pub args: &'a [u8],
    pub stream: Stream,
}

/// A vendor's driver. A `device` is the vendor's handle; calls about memory need that device current.
pub(super) trait Driver: Send + Sync {
    fn vendor(&self) -> Vendor;
    fn api(&self) -> &Api;
    fn info(&self, ordinal: usize, device: c_int) -> Result<Info>;
    /// The link between two devices that have peer access.
    fn link(&self, device: c_int, peer: c_int) -> Result<Link>;

    /// The thread's device, if it has chosen one.
    fn current_device(&self) -> Result<Option<c_int>>;
    /// What `set_context` takes to make `device` current.
    fn context_of(&self, device: c_int) -> Result<Raw>;
    fn context(&self) -> Result<Raw, Failure>;
    fn set_context(&self, context: Raw) -> Result<(), Failure>;

    /// Shareable memory that is coherent across GPUs. Fails with `Exhausted` if it does not fit.
    fn allocate(&self, device: c_int, bytes: usize) -> Result<Mapping>;
    /// Shares the whole allocation at `base`.
    fn export(&self, device: c_int, base: usize, bytes: usize) -> Result<Handle>;
    fn import(&self, device: c_int, handle: Handle) -> Result<Mapping>;
    /// A dma-buf that holds the range, and the range's offset in it.
    fn dma_buf(&self, address: usize, bytes: usize) -> Result<(c_int, u64), Failure>;
    /// Ends a mapping, which nothing uses any more. It may wait for the device's kernels.
    unsafe fn unmap(&self, mapping: Mapping) -> Result<(), Failure>;

    /// The run-time compiler's library, found without loading it.
    fn compiler(&self) -> Result<PathBuf>;
    /// Its options for a target and for exact arithmetic.
    fn options(&self, arch: &str) -> Vec<String>;

    unsafe fn launch(&self, launch: &Launch) -> Result<(), Failure>;
    unsafe fn wait_value(&self, stream: Stream, address: usize, value: u32, how: c_uint) -> Result<(), Failure>;
}

/// The text that `call` writes to a buffer of the length it is given.
pub(super) fn text(call: impl FnOnce(*mut c_char, c_int) -> Result<(), Failure>) -> Result<String> {
    let mut buffer = [0u8; 257];
    call(buffer.as_mut_ptr().cast(), 256)?;
    Ok(CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy().into_owned())
}
