//! One opened GPU: making it current, and loading and launching its kernels.

use std::collections::HashMap;
use std::ffi::{CString, c_int, c_uint};
use std::marker::PhantomData;

use parking_lot::Mutex;

use super::api::{self, Api, Raw, Stream};
use super::compile::{Compiler, Unit};
use super::driver::{Driver, Function, GpuId, Info, Launch, Link, Vendor};
use super::table::receive;
use super::{Device, Runtime};
use crate::{Error, Result};

/// A GPU. Its methods work with any device current and leave it so, and are legal during a capture.
pub struct Gpu {
    runtime: &'static Runtime,
    info: &'static Info,
    pub(super) driver: &'static dyn Driver,
    pub(super) device: c_int,
    pub(super) context: Raw,
    /// For the library's own copies.
    pub(super) stream: Stream,
    can_overlap: bool,
    /// By source. None is ever unloaded, since a graph may still name its kernels.
    modules: Mutex<HashMap<String, Raw>>,
}

/// Keeps a GPU current on this thread, and restores what was there when dropped.
pub struct Entered {
    driver: &'static dyn Driver,
    context: Option<Raw>,
    capture_mode: Option<c_int>,
    this_thread: PhantomData<*const ()>,
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        if let Some(mode) = &mut self.capture_mode {
            // SAFETY: the call exchanges one integer.
            _ = unsafe { self.driver.api().capture_mode(mode) };
        }
        if let Some(context) = self.context {
            _ = self.driver.set_context(context);
        }
    }
}

impl Gpu {
    pub(super) fn new(runtime: &'static Runtime, device: &'static Device) -> Result<Self> {
        let (driver, info) = (&*runtime.driver, &device.info);
        let mut gpu = Self {
            runtime,
            info,
            driver,
            device: device.handle,
            context: driver.context_of(device.handle)?,
            stream: Stream::NULL,
            can_overlap: info.vendor == Vendor::Nvidia && info.arch[3..].parse().is_ok_and(|sm: u32| sm >= 90),
            modules: Mutex::default(),
        };
        let _entered = gpu.enter_relaxed()?;
        // HIP gives each priority hardware queues of its own, so these copies pass ordinary kernels.
        // SAFETY: the call writes one handle.
        gpu.stream = unsafe { receive(|out| driver.api().stream_create(out, api::STREAM_NON_BLOCKING, -1))? };
        Ok(gpu)
    }

    /// Another handle on it.
    pub fn shared(&self) -> Result<std::sync::Arc<Self>> {
        self.runtime.open(self.info.ordinal)
    }

    /// What it is.
    pub fn info(&self) -> &Info {
        self.info
    }

    /// The link to another GPU of this node: [`Link::Host`] without peer access, or if it is not visible.
    pub fn link_to(&self, peer: GpuId) -> Link {
        self.runtime.link(self.info.id, peer)
    }

    /// The vendor's functions. Most need [`Gpu::enter`] first.
    #[inline]
    pub fn api(&self) -> &'static Api {
        self.driver.api()
    }

    /// Makes this GPU current. If it is already, that costs one call.
    #[inline]
    pub fn enter(&self) -> Result<Entered> {
        let context = Some(self.driver.context()?).filter(|&current| current != self.context);
        if context.is_some() {
            self.driver.set_context(self.context)?;
        }
        Ok(Entered { driver: self.driver, context, capture_mode: None, this_thread: PhantomData })
    }

    /// As [`Gpu::enter`], and allows the calls that a capture on any thread would forbid.
    pub fn enter_relaxed(&self) -> Result<Entered> {
        let (mut entered, mut mode) = (self.enter()?, api::CAPTURE_RELAXED);
        // SAFETY: the call exchanges one integer.
        unsafe { self.api().capture_mode(&mut mode)? };
        entered.capture_mode = Some(mode);
        Ok(entered)
    }

    /// Compiles kernels, or takes them from the cache, and loads them. The first load of a source can
    /// wait for the GPU's running kernels; a later one does not.
    pub fn load(&self, units: &[Unit]) -> Result<Vec<Function>> {
        let mut modules = self.modules.lock();
        let mut sources: Vec<_> = units.iter().map(|unit| &*unit.source).collect();
        sources.retain(|source| !modules.contains_key(*source));
        sources.sort_unstable();
        sources.dedup();
        let _entered = self.enter_relaxed()?;
        if !sources.is_empty() {
            let compiler =
                Compiler::new(self.info.vendor, self.driver.compiler()?, self.driver.options(&self.info.arch));
            for (source, image) in sources.iter().zip(compiler.build_all(&sources)?) {
                // SAFETY: the image is the compiler's whole output, and the driver copies it.
                let module = unsafe { receive(|out| self.api().module_load(out, image.as_ptr().cast()))? };
                modules.insert(source.to_string(), module);
            }
        }
        let function = |unit: &Unit| {
            let (module, name) = (modules[&unit.source], CString::new(unit.entry).unwrap_or_default());
            // SAFETY: the module is loaded. This call also completes a lazy load.
            let raw = unsafe { receive(|out| self.api().module_function(out, module, name.as_ptr())) };
            let raw = raw.map_err(|cause| Error::Gpu(format!("cannot load the kernel {name:?}: {cause}")))?;
            Ok(Function { raw, module, overlaps: false, logs: false })
        };
        units.iter().map(function).collect()
    }

    /// Enqueues a kernel. `args` is the start of its one by-value parameter, of at most 4 KiB.
    ///
    /// # Safety
    /// The stream and the function are this GPU's, and the kernel is sound with these arguments.
    #[inline]
    pub unsafe fn launch(&self, f: &Function, blocks: u32, threads: u32, args: &[u8], stream: Stream) -> Result<()> {
        let _entered = self.enter()?;
        let launch =
            Launch { function: f.raw, overlaps: f.overlaps && self.can_overlap, blocks, threads, args, stream };
        if crate::events::is_on() {
            // SAFETY: the caller's promise.
            let start = |args: &[u8]| unsafe { self.driver.launch(&Launch { args, ..launch }) }.map_err(Error::from);
            return super::timing::timed(&self.shared()?, &launch, f.logs, start);
        }
        // SAFETY: the caller's promise.
        unsafe { self.driver.launch(&launch) }.map_err(Error::from)
    }

    /// Holds a stream until the 32-bit word at `address` is [`api::WAIT_AT_LEAST`] or [`api::WAIT_EQUAL`] `value`.
    ///
    /// # Safety
    /// The stream is this GPU's, and the word stays pinned or allocated until the wait is over.
    pub unsafe fn wait_value(&self, stream: Stream, address: usize, value: u32, how: c_uint) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller's promise.
        unsafe { self.driver.wait_value(stream, address, value, how) }.map_err(Error::from)
    }
}

impl std::fmt::Debug for Gpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "GPU {} ({})", self.info.ordinal, self.info.name)
    }
}
