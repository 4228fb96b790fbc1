//! A further thread of a rank, with TCP links of its own that carry nothing but data.
//!
//! The mesh's own links tell who has left or died. A porter only reports a link that ends while its peer stays.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::{GLANCE, Mesh, Service};
use crate::bootstrap::link::{Callee, Landing, Link};
use crate::bootstrap::message::{Message, decode};
use crate::bootstrap::spawn;
use crate::bootstrap::switchboard::{End, Handler, Operator, Switchboard};
use crate::{Error, Rank, Result};

/// How long a porter looks for more work before it sleeps.
const ALERT: Duration = Duration::from_micros(300);
/// How long the mesh has to say why a porter's link was closed.
const DOUBT: Duration = Duration::from_secs(2);

type Job = Box<dyn FnOnce() -> Result<()> + Send>;

/// Dropping it closes its links, with whatever they still hold.
pub struct Porter {
    /// Where it listens.
    pub address: SocketAddr,
    mesh: Arc<Mesh>,
    board: Arc<Switchboard>,
    /// None ends the thread.
    jobs: mpsc::Sender<Option<Job>>,
    thread: Option<JoinHandle<()>>,
}

struct Round {
    mesh: Arc<Mesh>,
    service: Arc<dyn Service>,
    closed: Vec<(Rank, Instant, std::io::Error)>,
}

impl Porter {
    /// Starts one whose frames go to `service`.
    pub fn start(mesh: &Arc<Mesh>, service: Arc<dyn Service>) -> Result<Self> {
        let (operator, address) = mesh.board.listen_again(mesh.card.address.ip())?;
        let (board, (jobs, queue)) = (operator.board.clone(), mpsc::channel());
        let round = Round { mesh: mesh.clone(), service, closed: Vec::new() };
        let thread = Some(spawn("farside-porter", move || round.run(operator, &queue))?);
        Ok(Self { address, mesh: mesh.clone(), board, jobs, thread })
    }

    /// Calls a porter of `rank`.
    pub fn dial(&self, rank: Rank, address: SocketAddr) -> Result<Arc<Link>> {
        let link = self.board.dial(Callee { rank: Some(rank), name: 0, address: Some(address) });
        link.map_err(|cause| self.mesh.unreachable(&self.mesh.table()[rank.index()], &cause))
    }

    /// Has its thread run `job`, after those before it. An error fails the world.
    pub fn give(&self, job: impl FnOnce() -> Result<()> + Send + 'static) {
        _ = self.jobs.send(Some(Box::new(job)));
        self.board.wake();
    }
}

impl Drop for Porter {
    fn drop(&mut self) {
        // A forked child has no thread to wait for.
        if !self.mesh.origin.is_here() {
            return std::mem::forget(self.thread.take());
        }
        _ = self.jobs.send(None);
        self.board.wake();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Round {
    fn run(mut self, mut operator: Operator, queue: &mpsc::Receiver<Option<Job>>) {
        let (health, mut busy_at) = (self.mesh.health.clone(), Instant::now());
        loop {
            let rest = if self.closed.is_empty() { Duration::MAX } else { GLANCE };
            match operator.turn(if busy_at.elapsed() < ALERT { Duration::ZERO } else { rest }, &mut self) {
                Ok(true) => (busy_at, ()) = (Instant::now(), health.ring()),
                Ok(false) => std::thread::yield_now(),
                Err(error) => health.fail(error),
            }
            for job in queue.try_iter() {
                let Some(job) = job else { return };
                job().unwrap_or_else(|error| health.fail(error));
            }
            self.closed.retain(|(rank, ..)| self.mesh.gone(*rank).is_none());
            for (rank, _, cause) in self.closed.extract_if(.., |(_, since, _)| since.elapsed() > DOUBT) {
                self.mesh.relay(self.mesh.unreachable(&self.mesh.table()[rank.index()], &cause));
            }
        }
    }
}

impl Handler for Round {
    fn opened(&mut self, link: &Arc<Link>) -> Result<()> {
        let known = link.peer().is_some_and(|rank| rank.index() < self.mesh.size);
        known.then_some(()).ok_or_else(|| Error::Usage("it is not in this world".into()))
    }

    fn message(&mut self, link: &Arc<Link>, message: Message, body: &[u8], _: &mut VecDeque<OwnedFd>) -> Result<()> {
        match (message, link.peer()) {
            (Message::Data, Some(from)) => self.service.serve(from, link, body),
            _ => Err(Error::Usage("a message is out of place".into())),
        }
    }

    fn land(&mut self, link: &Link, start: &[u8], length: usize) -> Result<Option<Box<dyn Landing>>> {
        land(&*self.service, link, start, length)
    }

    fn ended(&mut self, link: &Arc<Link>, end: End, _: bool) {
        let Some(card) = link.peer().and_then(|rank| self.mesh.table().get(rank.index())) else { return };
        let cause = match end {
            End::Invalid(cause) => return self.mesh.relay(self.mesh.refusal(card, &cause)),
            End::Lost(cause) => cause,
            End::Goodbye | End::Stranger => std::io::ErrorKind::ConnectionReset.into(),
        };
        self.closed.push((card.rank, Instant::now(), cause));
    }
}

/// Asks `service` where the body of a large frame goes, if it is data.
pub(super) fn land(
    service: &dyn Service,
    link: &Link,
    start: &[u8],
    length: usize,
) -> Result<Option<Box<dyn Landing>>> {
    match (decode(start), link.peer()) {
        (Ok((Message::Data, rest)), Some(from)) => service.land(from, rest, length - (start.len() - rest.len())),
        _ => Ok(None),
    }
}
