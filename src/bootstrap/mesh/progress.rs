//! What a rank's event loop does: it answers peers while the program does something else, and notices their death.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::herald::Herald;
use super::mend::Mender;
use super::{Fate, GLANCE, Letter, Mesh, Service, porter};
use crate::bootstrap::link::{Landing, Link};
use crate::bootstrap::message::{Card, Message, encode};
use crate::bootstrap::switchboard::{End, Handler, Operator};
use crate::bootstrap::table::Table;
use crate::{Error, Rank, Result};

/// How long a closing rank waits for a peer to take its goodbye.
const LINGER: Duration = Duration::from_millis(300);

pub struct Progress {
    mesh: Arc<Mesh>,
    service: Arc<dyn Service>,
    rendezvous: SocketAddr,
    has_kernels: bool,
    /// From the welcome until the parent has answered.
    root: Option<Arc<Link>>,
    parent: Option<Card>,
    children: Vec<(Card, Arc<Link>)>,
    table: Table,
    /// When to stop waiting for the rendezvous to say why the parent is gone, and what to say instead.
    orphaned: Option<(Instant, Error)>,
    /// News that has overtaken the table. With the table, this rank can still join the survivors.
    early: Option<Error>,
    said_goodbye: bool,
    mender: Mender,
    herald: Herald,
}

impl Progress {
    pub fn new(mesh: Arc<Mesh>, service: Arc<dyn Service>, rendezvous: SocketAddr, has_kernels: bool) -> Self {
        let (root, parent, children, orphaned, said_goodbye, early, table, mender, herald) = Default::default();
        Self {
            mesh,
            service,
            rendezvous,
            has_kernels,
            root,
            parent,
            children,
            orphaned,
            early,
            said_goodbye,
            table,
            mender,
            herald,
        }
    }

    /// How long the loop may rest when nothing happens.
    pub fn patience(&self) -> Duration {
        // Looking at the health turns a kernel's fault into a failure that peers hear of.
        let looks = self.orphaned.is_some() || self.has_kernels && self.mesh.health.check().is_ok();
        match (self.mender.is_busy() || self.herald.is_busy(), looks) {
            (true, _) => GLANCE / 5,
            (_, true) => 2 * GLANCE,
            _ => Duration::MAX,
        }
    }

    /// Delivers what is queued, or else the news that the world has failed, and says goodbye.
    pub fn leave(mut self, mut operator: Operator) {
        let mesh = self.mesh.clone();
        while mesh.board.links().iter().any(|link| link.backlog() > 0 && !self.mender.is_calling(link))
            && mesh.health.check().is_ok()
        {
            self.turn(&mut operator, LINGER / 10);
        }
        self.herald.step(&mesh, &mut self.mender);
        while self.herald.is_busy() {
            self.turn(&mut operator, LINGER / 10);
        }
        self.said_goodbye = true;
        self.mender.stop();
        mesh.board.links().iter().for_each(|link| link.say(&Message::Goodbye));
        // Closing first could reset a connection, and lose what is still on its way.
        let start = Instant::now();
        while !mesh.board.links().is_empty() && start.elapsed() < LINGER {
            self.turn(&mut operator, LINGER / 10);
        }
    }

    /// Handles what happens within `timeout`. False if nothing does.
    pub fn turn(&mut self, operator: &mut Operator, timeout: Duration) -> bool {
        let busy = operator.turn(timeout, self).map_err(|error| self.mesh.health.fail(error)).unwrap_or(false);
        if let Some((_, error)) = self.orphaned.take_if(|(since, _)| since.elapsed() > LINGER) {
            self.mesh.relay(error);
        }
        self.mender.step(&self.mesh);
        if !self.said_goodbye {
            self.herald.step(&self.mesh, &mut self.mender);
        }
        if busy {
            self.mesh.health.ring();
        }
        busy
    }

    /// A turn for a caller that polls.
    #[inline(always)]
    pub fn glimpse(&mut self, operator: &mut Operator) -> bool {
        // A caller that gives up its core after each look must see every link in it.
        let glimpsed = if self.mesh.health.is_crowded() { None } else { operator.glimpse(self) };
        let Some(busy) = glimpsed else { return self.turn(operator, Duration::ZERO) };
        if busy {
            self.mesh.health.ring();
        }
        busy
    }

    fn card(&self, rank: Rank) -> Option<&Card> {
        let mut neighbours = self.parent.iter().chain(self.children.iter().map(|(card, _)| card));
        self.mesh.table.get().map_or_else(|| neighbours.find(|card| card.rank == rank), |table| table.get(rank.index()))
    }

    fn describe(&self, rank: Rank) -> String {
        self.card(rank).map_or_else(|| format!("rank {rank}"), Card::to_string)
    }

    fn attach(&mut self, parent: Card) {
        match self.mesh.route_to(&parent) {
            Ok(Some(link)) => link.say(&Message::Attach(self.mesh.card.clone())),
            Ok(None) => self.orphan(&parent),
            Err(error) => self.mesh.relay(error),
        }
        self.parent = Some(parent);
    }

    fn orphan(&mut self, parent: &Card) {
        let error = format!("{parent} exited during start-up, or a firewall refuses calls to {}", parent.address);
        self.orphaned = Some((Instant::now(), Error::Remote(error)));
    }

    fn take_table(&mut self, body: &[u8]) -> Result<()> {
        let whole = self.table.add(body, self.mesh.size)?;
        self.children.iter().try_for_each(|(_, child)| child.send(&encode(&Message::Table), body, None))?;
        if let Some(table) = whole {
            self.children.clear();
            _ = self.mesh.table.set(table);
            self.early.take().into_iter().for_each(|error| self.mesh.relay(error));
        }
        Ok(())
    }

    fn rendezvous_ended(&mut self, link: &Link, end: End, heard: bool) {
        if !heard {
            *self.mesh.unanswered.lock() = Some(end);
        } else if self.root.take_if(|root| root.token == link.token).is_some() && self.mesh.table.get().is_none() {
            let address = self.rendezvous;
            self.mesh.relay(Error::Remote(format!("the process that runs the rendezvous at {address} exited")));
        }
    }
}

impl Handler for Progress {
    fn opened(&mut self, link: &Arc<Link>) -> Result<()> {
        let mends = self.mender.forget(link);
        if link.callee.is_some_and(|callee| callee.rank.is_some()) && link.backlog() == 0 {
            link.say(&Message::Watching);
        }
        if let Some(rank) = link.peer().filter(|_| link.callee.is_none() || mends) {
            let mut peers = self.mesh.peers.lock();
            let peer = peers.entry(rank).or_default();
            peer.open_links += 1;
            peer.route.get_or_insert_with(|| link.clone());
            drop(peers);
            if rank.index() >= self.mesh.size {
                return Err(Error::Usage("it is not in this world".into()));
            }
            self.mesh.news.get().into_iter().for_each(|news| link.say(&Message::Failed(news.clone())));
            if self.said_goodbye {
                link.say(&Message::Goodbye);
            }
        }
        Ok(())
    }

    fn message(
        &mut self,
        link: &Arc<Link>,
        message: Message,
        body: &[u8],
        descriptors: &mut VecDeque<OwnedFd>,
    ) -> Result<()> {
        crate::fault::Point::Message.reach();
        match (message, link.peer()) {
            (Message::Data, Some(from)) => self.service.serve(from, link, body)?,
            (Message::Mail { channel, with_descriptor }, Some(from)) => {
                if let Some((_, listener)) = self.mesh.listener.get().filter(|(own, _)| *own == channel) {
                    return listener(from, body);
                }
                let letter = Letter { bytes: body.to_vec(), descriptor: descriptors.pop_front_if(|_| with_descriptor) };
                self.mesh.mail.lock().entry((from, channel)).or_default().push_back(letter);
            }
            (Message::Call { topic }, Some(from)) => self.mesh.answer(from, topic, body)?,
            (Message::Note { topic }, Some(from)) => self.mesh.take_note(from, topic, body)?,
            (Message::Failed(error), from) => {
                self.mender.informed.extend(from);
                // Only a rank that has the table calls outside the tree.
                match from.is_none_or(|from| self.card(from).is_some()) {
                    true => self.mesh.relay(error),
                    false => self.early = Some(error),
                }
            }
            (Message::Watching, Some(_)) => {}
            (Message::Welcome { parent }, None) => {
                crate::fault::Point::Welcome.reach();
                self.root = Some(link.clone());
                parent.into_iter().for_each(|parent| self.attach(parent));
            }
            (Message::Attach(card), Some(_)) => {
                self.children.push((card, link.clone()));
                link.say(&Message::Attached);
            }
            (Message::Attached, Some(_)) => self.root.take().iter().for_each(|root| root.say(&Message::Goodbye)),
            (Message::Refused { callee, .. }, _) if self.said_goodbye && callee == self.mesh.card.rank => {}
            (Message::Refused { caller, callee }, Some(_)) => self.mesh.refused(caller, callee),
            (Message::Exiting(status), Some(from)) => {
                self.mesh.peers.lock().entry(from).or_default().status = Some(status)
            }
            (Message::Table, _) => self.take_table(body)?,
            _ => return Err(Error::Usage("a message is out of place".into())),
        }
        Ok(())
    }

    fn land(&mut self, link: &Link, start: &[u8], length: usize) -> Result<Option<Box<dyn Landing>>> {
        porter::land(&*self.service, link, start, length)
    }

    fn ended(&mut self, link: &Arc<Link>, end: End, heard: bool) {
        let Some(rank) = link.peer() else { return self.rendezvous_ended(link, end, heard) };
        if self.mender.forget(link) {
            return;
        }
        if matches!(end, End::Goodbye) && !self.said_goodbye {
            self.mender.lose(&self.mesh, link, rank);
        }
        // A call that nobody takes, or that is given up before a word, may be to or from a rank that has left in
        // good order. If it died instead, its neighbours in the tree say so.
        let established = link.identity.get().is_some() && (heard || link.callee.is_some());
        let who = self.describe(rank);
        let quiet_end = if matches!(end, End::Goodbye) { Fate::Left } else { Fate::Absent };
        let death = match end {
            End::Goodbye | End::Stranger => None,
            End::Invalid(cause) => Some(self.mesh.refusal(&who, &cause)),
            End::Lost(cause) if End::is_closed(&cause) => established.then(|| {
                let status = self.mesh.peers.lock().get(&rank).and_then(|peer| peer.status);
                Error::Remote(format!(
                    "{who} exited{}",
                    status.map_or(String::new(), |it| format!(" with status {it}"))
                ))
            }),
            End::Lost(cause) => Some(match self.card(rank) {
                Some(card) => self.mesh.unreachable(card, &cause),
                None => Error::Remote(format!("lost the connection to {who}: {cause}")),
            }),
        };
        let remote = link.callee.is_some_and(|callee| callee.address.is_some());
        if death.is_none() && remote && !established && self.mesh.table.get().is_some() {
            self.mesh.refused(self.mesh.card.rank, rank);
        }
        let death = death.filter(|_| !self.said_goodbye);
        if let Some(error) = &death {
            self.mesh.relay(error.clone());
        } else if let Some(parent) = self.parent.clone().filter(|parent| parent.rank == rank && self.root.is_some()) {
            self.orphan(&parent);
        }
        let mut peers = self.mesh.peers.lock();
        let peer = peers.entry(rank).or_default();
        peer.open_links -= 1;
        peer.fate.get_or_insert(death.map_or(quiet_end, Fate::Died));
    }
}
