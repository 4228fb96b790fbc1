//! Carries the news of a failure past ranks that are stopped.
//!
//! A rank that hears it repeats it on all its links, and so also to the rank that told it. Each sees to it that the next
//! running rank below it, round the ring, has heard: while none of those that it has told answers, it calls more.

use std::time::{Duration, Instant};

use super::Mesh;
use super::mend::Mender;
use crate::Rank;

/// The most ranks that one calls. Those between it and the last may all be stopped.
const FURTHEST: usize = 64;
/// How long the ranks of a wave have to answer. Each wave reaches four times as far as the one before.
const PATIENCE: Duration = Duration::from_millis(80);

#[derive(Default)]
pub struct Herald {
    /// How many of the ranks below have been told, or called.
    reach: usize,
    /// The start of the wave whose answers it awaits.
    since: Option<Instant>,
    is_done: bool,
}

impl Herald {
    /// Whether it awaits answers.
    pub fn is_busy(&self) -> bool {
        self.since.is_some() && !self.is_done
    }

    /// Starts the next wave, if one is due.
    pub fn step(&mut self, mesh: &Mesh, mender: &mut Mender) {
        let (Some(_), Some(table), false) = (mesh.news.get(), mesh.table.get(), self.is_done) else { return };
        let (me, size) = (mesh.card.rank.index(), table.len());
        let below = (1..size).take(FURTHEST).map(|back| Rank(((me + size - back) % size) as u32));
        let unheard: Vec<_> = below.take_while(|rank| !mender.informed.contains(rank)).collect();
        loop {
            let linked: Vec<_> = mesh.board.links().iter().filter_map(|link| link.peer()).collect();
            let may_answer = unheard.iter().take(self.reach).any(|rank| linked.contains(rank));
            if may_answer && self.since.is_some_and(|since| since.elapsed() < PATIENCE) {
                return;
            }
            if self.reach >= unheard.len() {
                self.is_done = true;
                return;
            }
            let told = self.reach;
            self.reach = (4 * told).max(1);
            let wave = unheard.iter().take(self.reach).skip(told).filter(|rank| !linked.contains(rank));
            wave.for_each(|rank| mender.call(mesh, &table[rank.index()]));
            self.since = Some(Instant::now());
        }
    }
}
