//! The target's side: it registers a segment when a peer first asks for it, and serves that peer's messages.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::api::{self, SendWr};
use super::engine::Engine;
use super::objects::{Buffer, Domain, Registration};
use super::requests::{DEPOT, Key, Reach, Request};
use super::wire::{Tag, Wire};
use crate::bootstrap::{decode, encode};
use crate::transport::{Exposed, Segments};
use crate::{Result, settings};

/// A segment's region, registered.
pub struct Registered {
    pub registration: Registration,
    /// After the registration, so that the memory outlives it.
    exposed: Arc<Exposed>,
}

/// The rank's segments that the NIC has been asked to reach.
pub struct Registry {
    /// None for those that it cannot.
    known: Mutex<HashMap<u32, Option<Arc<Registered>>>>,
    domain: Arc<Domain>,
    segments: Arc<Segments>,
    gpu_direct: bool,
    atomics: bool,
}

impl Registry {
    pub fn new(domain: Arc<Domain>, segments: Arc<Segments>) -> Result<Self> {
        let gpu_direct = Some(domain.nic.distance) <= settings::GDR_LEVEL.get()?;
        let atomics = match domain.nic.port.device.atomic_cap {
            api::ATOMIC_NONE => false,
            level => settings::IB_ATOMICS.given()?.unwrap_or(level == api::ATOMIC_GLOB),
        };
        Ok(Self { known: Mutex::default(), domain, segments, gpu_direct, atomics })
    }

    /// None if the segment has been freed, or the NIC cannot reach it.
    pub fn find(&self, segment: u32) -> Result<Option<Arc<Registered>>> {
        // Held throughout, so that `forget` comes before the look-up or after the entry.
        let mut known = self.known.lock();
        let Ok(exposed) = self.segments.find(segment) else { return Ok(None) };
        if let Some(found) = known.get(&segment) {
            return Ok(found.clone());
        }
        let (region, port) = (exposed.local(), self.domain.nic.port);
        let (address, bytes, gpu) = (address(&exposed), region.len(), region.gpu().map(|gpu| &**gpu));
        // SAFETY: the region is exposed, and the result holds it.
        let register = || unsafe { self.domain.register(address, bytes, gpu) };
        let registration = match (bytes > 0 && (gpu.is_none() || self.gpu_direct)).then(register) {
            Some(Ok(registration)) => Ok(registration),
            Some(Err(cause)) => match self.domain.over_limit(&cause, bytes).filter(|_| gpu.is_none()) {
                Some(error) => return Err(error),
                None => Err(format!("it cannot be registered: {cause}")),
            },
            None => Err("it is empty, or further from the NIC than NCCL_NET_GDR_LEVEL allows".into()),
        };
        let (size, kind) = (settings::show_bytes(bytes), if gpu.is_some() { "GPU" } else { "host" });
        match &registration {
            Ok(_) => tracing::info!("{port} reaches {size} of {kind} memory directly"),
            Err(why) => tracing::info!("{port} reaches {size} of {kind} memory through a buffer, because {why}"),
        }
        let registered = registration.ok().map(|registration| Arc::new(Registered { registration, exposed }));
        Ok(known.entry(segment).or_insert(registered).clone())
    }

    /// The segment in host memory that holds `data`, if the NIC can reach it.
    pub fn holding(&self, data: &[u8]) -> Option<(u32, Arc<Registered>)> {
        let segment = self.segments.holding(data)?;
        Some((segment, self.find(segment).ok()??))
    }

    /// The segment has been freed. It stays registered while a peer has its key.
    pub fn forget(&self, segment: u32) {
        let _dropped_after_the_lock = self.known.lock().remove(&segment);
    }
}

fn address(exposed: &Exposed) -> usize {
    let region = exposed.local();
    if region.gpu().is_some() { region.address() } else { region.host_address() }
}

/// What a peer has been lent.
#[derive(Default)]
pub struct Guest {
    /// A write under a key that has been withdrawn would break the connection, so the peer says when it is done.
    keys: HashMap<u32, Arc<Registered>>,
    depot: Option<Buffer>,
}

impl Guest {
    pub fn give_back_keys(&mut self) {
        self.keys.clear();
    }

    pub fn serve(&mut self, engine: &Engine, wire: &Wire, message: &[u8]) -> Result<()> {
        let answer = match decode(message)? {
            (Request::Key { segment }, _) => Some(Some(encode(&self.lend(&engine.registry, segment)?))),
            (Request::Release { segment }, _) => self.keys.remove(&segment).and(None),
            (request, body) => {
                // SAFETY: the peer leaves the depot alone until it has heard that its request is done.
                let depot = self.depot.as_ref().map_or(&mut [][..], |depot| unsafe { depot.bytes(0, DEPOT) });
                engine.owner.apply(wire.peer, request, body, depot)?
            }
        };
        let Some(answer) = answer.as_ref().map(encode) else { return Ok(()) };
        let inline = if answer.len() <= wire.pair.inline { api::SEND_INLINE } else { 0 };
        let (wr_id, send_flags) =
            (Tag { wire: wire.index, kind: Tag::PLAIN, number: 0 }.pack(), api::SEND_SIGNALED | inline);
        // SAFETY: the peer asks again only when it has this answer, so the scratch is free.
        unsafe {
            wire.buffer.bytes(Wire::SCRATCH, answer.len()).copy_from_slice(&answer);
            let request = SendWr { wr_id, opcode: api::WR_SEND, send_flags, ..SendWr::default() };
            wire.pair.send(request, wire.buffer.part(Wire::SCRATCH, answer.len()))
        }
    }

    fn lend(&mut self, registry: &Registry, segment: u32) -> Result<Key> {
        let Some(registered) = registry.find(segment)? else {
            let depot = self.depot.take().map_or_else(|| registry.domain.buffer(DEPOT), Ok)?;
            let depot = self.depot.insert(depot);
            return Ok(Key {
                address: depot.address() as u64,
                key: depot.registration.remote_key,
                reach: Reach::Depot,
            });
        };
        let Registered { registration, exposed } = &**self.keys.entry(segment).or_insert(registered);
        let reach =
            if exposed.local().gpu().is_some() { Reach::Gpu } else { Reach::Host { atomics: registry.atomics } };
        Ok(Key { address: address(exposed) as u64, key: registration.remote_key, reach })
    }
}
