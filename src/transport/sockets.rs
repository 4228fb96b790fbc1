//! The network path over sockets: TCP between nodes, and Unix sockets for memory that a node's ranks cannot map.

use std::sync::Arc;

use super::Location;
use super::protocol::{Body, Head, Responder, record};
use super::wire::Wire;
use crate::bootstrap::{Haste, Landing, Link, Mesh, Service, decode};
use crate::health::{Awaited, Health};
use crate::{Error, Rank, Result};

/// A sender waits while more than this is queued behind a full socket.
const MAX_BACKLOG: usize = 64 << 10;
/// No peer that keeps to its windows leaves this much unread.
pub const MAX_UNREAD: usize = 1 << 30;

/// Carries the protocol's messages on the links of a [`Mesh`], and closes it when dropped.
pub struct Sockets {
    /// The links.
    pub mesh: Arc<Mesh>,
    /// What the mesh's thread serves requests with.
    pub responder: Arc<Responder>,
    /// The rank's health.
    pub health: Arc<Health>,
}

impl Service for Responder {
    fn serve(&self, from: Rank, link: &Link, frame: &[u8]) -> Result<()> {
        // The event loop sends what is held after each read.
        self.handle(from, frame, |head, body| match body {
            _ if link.backlog() > MAX_UNREAD && link.footprint() > MAX_UNREAD => {
                Err(Error::Usage("it does not read its answers".into()))
            }
            Body::Passing(bytes) => link.send_data(&head, bytes, Haste::Held),
            // SAFETY: the segment keeps its bytes in place.
            Body::Exposed(bytes, segment) => unsafe {
                link.lend_data(&head, bytes, Some(segment.clone()), Haste::Held).map(drop)
            },
        })
    }

    fn land(&self, from: Rank, start: &[u8], length: usize) -> Result<Option<Box<dyn Landing>>> {
        let (head, here) = decode(start)?;
        let arrival = self.expect(from, &head, length - (start.len() - here.len()))?;
        Ok(arrival.map(|arrival| Box::new(arrival) as _))
    }
}

impl Sockets {
    /// Has `send` add a frame to the link to a rank, once that has room.
    #[inline(always)]
    fn with_link(&self, to: Rank, haste: Haste, send: impl FnOnce(&Link, Haste) -> Result<()>) -> Result<()> {
        self.health.check()?;
        let Some(link) = self.mesh.route(to)? else { return Ok(()) };
        // Where all ranks are near, waits do not serve the links.
        let haste = if haste == Haste::Held && self.is_local(to) { Haste::Soon } else { haste };
        if link.backlog() > MAX_BACKLOG {
            self.await_room(to, &|| link.backlog() <= MAX_BACKLOG)?;
        }
        send(link, haste)?;
        match haste {
            Haste::Held => self.mesh.hold(link),
            _ if link.backlog() > 0 => self.mesh.hurry(),
            _ => {}
        }
        Ok(())
    }

    #[inline(never)]
    fn await_room(&self, to: Rank, done: &dyn Fn() -> bool) -> Result<()> {
        self.health.wait_for(|| Awaited::From("room to send", to), done)
    }
}

impl Wire for Sockets {
    fn parts(&self) -> (&Mesh, &Health, &Responder) {
        (&self.mesh, &self.health, &self.responder)
    }

    fn send(&self, to: Rank, head: &Head, body: &[u8], haste: Haste) -> Result<()> {
        self.with_link(to, haste, |link, haste| {
            // SAFETY: this waits until the body has left, or recalls it.
            let mark = unsafe { link.lend_data(head, body, None, haste) }?;
            if link.has_sent(mark) {
                return Ok(());
            }
            self.await_room(to, &|| link.has_sent(mark)).inspect_err(|_| link.recall())
        })
    }

    #[inline(always)]
    fn send_put(&self, to: Rank, at: Location, data: &[u8], haste: Haste) -> Result<()> {
        let Some(word) = record(at.offset, data) else {
            return self.send(to, &Head::Put { at, signal: None }, data, haste);
        };
        let head = (at.segment, &Head::Puts { segment: at.segment });
        self.with_link(to, haste, |link, haste| link.send_record(head, word, data, haste))
    }

    fn release(&self) {
        self.mesh.push();
    }

    fn recall(&self, rank: Rank) {
        self.mesh.recall(rank);
    }

    fn is_local(&self, rank: Rank) -> bool {
        self.mesh.card().is_near(&self.mesh.table()[rank.index()])
    }
}

impl Drop for Sockets {
    fn drop(&mut self) {
        self.mesh.close();
    }
}
