//! CUDA and HIP behind one interface, opened at run time: finding the driver and its GPUs.

#[macro_use]
pub mod table;

pub mod api;
pub(crate) mod cache;
mod card;
pub mod compile;
pub mod cuda;
mod driver;
pub mod hip;
mod memory;
mod order;
mod steps;
mod stream;
mod timing;

use std::ffi::c_int;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

pub use self::api::{Api, Raw, Stream};
pub use self::card::{Entered, Gpu};
pub use self::compile::Unit;
use self::driver::Driver;
pub use self::driver::{Function, GpuId, Handle, Info, Link, Ticket, Vendor};
pub use self::memory::{Buffer, Memory, Pinned};
pub use self::order::{Order, Trail};
pub use self::stream::{Event, Graph, OwnedStream};
use self::table::receive;
use crate::topology::Topology;
use crate::{Error, Result, settings};

/// A vendor's driver and the GPUs that this process sees.
pub struct Runtime {
    driver: Box<dyn Driver>,
    devices: Vec<Device>,
}

struct Device {
    handle: c_int,
    info: Info,
    opened: Mutex<Option<Arc<Gpu>>>,
}

/// The outcome of looking for a vendor's driver.
enum Found {
    Driver(Box<dyn Driver>),
    /// Why there is none, or no GPU for it.
    Absent(String),
}

/// The runtime, or why there is none.
static RUNTIME: LazyLock<Result<Result<Runtime, String>>> = LazyLock::new(|| {
    let wanted = settings::GPU.get()?;
    let mut vendors = [("cuda", cuda::start as fn() -> Result<Found>), ("hip", hip::start)];
    // On a machine with both kinds, an application that links HIP means AMD's.
    if wanted == "auto" && !table::loaded("libamdhip64.so").is_empty() {
        vendors.reverse();
    }
    let mut reasons = Vec::new();
    for (name, start) in vendors.into_iter().filter(|(name, _)| ["auto", name].contains(&wanted)) {
        let unusable = |cause| {
            let name = name.to_uppercase();
            Error::Gpu(format!("{name} cannot be used: {cause}; repair it, or set FARSIDE_GPU=none to use host memory"))
        };
        match start().map_err(unusable)? {
            Found::Driver(driver) => return Runtime::new(driver).map(Ok).map_err(unusable),
            Found::Absent(why) if wanted == name => {
                return Err(Error::Gpu(format!("FARSIDE_GPU is {name}, but {why}")));
            }
            Found::Absent(why) => reasons.push(why),
        }
    }
    Ok(Err(if reasons.is_empty() { "FARSIDE_GPU is none".into() } else { reasons.join("; ") }))
});

/// The process's GPU runtime: `None` without a driver or a GPU, an error if one is there but unusable.
pub fn runtime() -> Result<Option<&'static Runtime>> {
    RUNTIME.as_ref().map(|found| found.as_ref().ok()).map_err(Error::clone)
}

/// Why [`runtime`] gives `None`; empty if it does not.
pub fn why_absent() -> &'static str {
    if let Ok(Err(why)) = &*RUNTIME { why } else { "" }
}

impl Runtime {
    fn new(driver: Box<dyn Driver>) -> Result<Self> {
        // SAFETY: the call writes one integer.
        let count = unsafe { receive(|out| driver.api().device_count(out))? };
        let devices = (0..count).map(|ordinal| {
            // SAFETY: the call writes one integer.
            let handle = unsafe { receive(|out| driver.api().device_get(out, ordinal))? };
            Ok(Device { handle, info: driver.info(ordinal as usize, handle)?, opened: Mutex::default() })
        });
        Ok(Self { devices: devices.collect::<Result<_>>()?, driver })
    }

    /// "CUDA" or "HIP".
    pub fn name(&self) -> &'static str {
        ["CUDA", "HIP"][self.driver.vendor() as usize]
    }

    /// How many GPUs this process sees.
    pub fn count(&self) -> usize {
        self.devices.len()
    }

    /// Describes each GPU, without opening any.
    pub fn infos(&self) -> impl Iterator<Item = &Info> {
        self.devices.iter().map(|device| &device.info)
    }

    /// The run-time compiler's library.
    pub fn compiler(&self) -> Result<std::path::PathBuf> {
        self.driver.compiler()
    }

    /// The ordinal of this thread's device; 0 if it has chosen none.
    pub fn current(&self) -> Result<usize> {
        Ok(self.chosen()?.unwrap_or(0))
    }

    /// The device that this thread has chosen. One that has not is given its local rank's.
    /// HIP cannot tell no choice from device 0.
    pub fn current_or_select(&'static self, local_rank: usize) -> Result<usize> {
        let ordinal = local_rank % self.count();
        self.chosen()?.map_or_else(|| self.select(ordinal).and(Ok(ordinal)), Ok)
    }

    fn chosen(&self) -> Result<Option<usize>> {
        let current = self.driver.current_device()?;
        Ok(self.devices.iter().position(|device| Some(device.handle) == current))
    }

    /// Makes a device this thread's, as `cudaSetDevice` does.
    pub fn select(&'static self, ordinal: usize) -> Result<()> {
        Ok(self.driver.set_context(self.open(ordinal)?.context)?)
    }

    /// The GPU with this ordinal. Every call gives the same one.
    pub fn open(&'static self, ordinal: usize) -> Result<Arc<Gpu>> {
        let device = self.devices.get(ordinal).ok_or_else(|| {
            Error::Argument(format!("there is no GPU {ordinal}: this process sees {}, numbered from 0", self.count()))
        })?;
        let mut opened = device.opened.lock();
        match &*opened {
            Some(gpu) => Ok(gpu.clone()),
            None => Ok(opened.insert(Arc::new(Gpu::new(self, device)?)).clone()),
        }
    }

    /// The link from the GPU `from` to `to`: [`Link::Host`] without peer access, or if either is not visible.
    pub fn link(&self, from: GpuId, to: GpuId) -> Link {
        let device = |id| self.devices.iter().find(|device| device.info.id == id);
        let direct = || {
            let (from, to) = (device(from)?, device(to)?);
            let own = if from.info.vendor == Vendor::Nvidia { Link::Nvlink } else { Link::Xgmi };
            let joins = Topology::get().ok().and_then(|topology| topology.joins(&from.info.bus_id, &to.info.bus_id));
            let (from, to, described) =
                (from.handle, to.handle, joins.map(|joins| if joins { own } else { Link::Pcie }));
            // SAFETY: the call writes one integer.
            let access = unsafe { receive(|out| self.driver.api().can_access_peer(out, from, to)).ok()? };
            (access != 0).then(|| described.or_else(|| self.driver.link(from, to).ok()).unwrap_or(Link::Pcie))
        };
        if from == to { Link::Shared } else { direct().unwrap_or(Link::Host) }
    }
}
