//! Keeps the ranks connected while others leave in good order, so that news of a failure still reaches all.
//!
//! They are connected as long as each but the lowest has a link to a lower rank, as a world's first exchange leaves
//! them. A rank that loses its last such link calls the ranks below it, nearest first, until one answers. Most of those
//! have left, and their hosts may be gone, so a call that comes to nothing is no failure.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use nix::errno::Errno;

use super::{GLANCE, Mesh};
use crate::Rank;
use crate::bootstrap::link::Link;
use crate::bootstrap::message::Card;
use crate::bootstrap::process::Socket;

#[derive(Default)]
pub struct Mender {
    /// The ranks that know of a failure. They pass it on before they leave.
    pub informed: HashSet<Rank>,
    /// The sockets of the lower ranks that have just left. Each waits for its own to close, and so for the repair.
    kept: Vec<Socket>,
    /// How many of the ranks below have been tried.
    tried: usize,
    /// The calls that have no answer yet, with their starts.
    calls: Vec<(Arc<Link>, Instant)>,
}

impl Mender {
    /// Whether it may have a call to make.
    pub fn is_busy(&self) -> bool {
        !self.kept.is_empty()
    }

    /// The peer has said goodbye on `link`.
    pub fn lose(&mut self, mesh: &Mesh, link: &Link, peer: Rank) {
        if peer < mesh.card.rank && !self.informed.contains(&peer) {
            self.kept.extend(link.take_socket());
        }
    }

    /// Whether `link` is one of its unanswered calls.
    pub fn is_calling(&self, link: &Link) -> bool {
        self.calls.iter().any(|(call, _)| call.token == link.token)
    }

    /// Ends that, and tells whether it was so.
    pub fn forget(&mut self, link: &Link) -> bool {
        self.calls.extract_if(.., |(call, _)| call.token == link.token).count() > 0
    }

    /// Makes the next call, if one is needed. A rank that is slow to answer may be stopped, and is not waited for.
    pub fn step(&mut self, mesh: &Mesh) {
        let me = mesh.card.rank;
        let leads_down = |link: &Arc<Link>| link.identity.get().is_some() && link.peer().is_some_and(|peer| peer < me);
        let Some(table) = mesh.table.get().filter(|_| self.is_busy() && !mesh.board.links().iter().any(leads_down))
        else {
            return self.kept.clear();
        };
        while self.calls.last().is_none_or(|(_, since)| since.elapsed() >= GLANCE) {
            let Some(card) = table[..me.index() - self.tried].last() else { return self.kept.clear() };
            self.tried += 1;
            self.call(mesh, card);
        }
    }

    /// Calls a rank, unless it is known to be gone.
    pub fn call(&mut self, mesh: &Mesh, card: &Card) {
        if mesh.gone(card.rank).is_none() {
            self.calls.extend(mesh.board.dial(mesh.callee(card)).map(|link| (link, Instant::now())));
        }
    }

    /// Gives up, because this rank leaves too.
    pub fn stop(&mut self) {
        self.kept.clear();
        self.calls.iter().for_each(|(link, _)| link.sever(Errno::ECANCELED));
    }
}
