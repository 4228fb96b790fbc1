//! A lock across a world's ranks, granted in the order of asking.
//!
//! It is one symmetric 8-byte word, which is zero while the lock is unused. Its first half counts on one rank, the
//! home, and its second half on each.
//!
//! A few ranks that map each other draw tickets, so that passing the lock on moves one cache line. The first half has
//! the next ticket above the one being served, and the second says that its rank has one.
//!
//! Others form Mellor-Crummey and Scott's queue, whose waiters poll only their own memory. The first half names the
//! last rank in the queue, and the second its rank's successor.

use crate::transport::{Atomic, Rmw, Width};
use crate::world::{Awaited, Context, Segment, World};
use crate::{Error, Rank, Result};

/// In a rank's own half: its predecessor has passed the lock on, or it has a ticket.
const GRANTED: u64 = 1 << 31;
/// More ranks than this draw no tickets, since each waiter would slow the passing on.
const FEW: usize = 8;
/// What drawing a ticket adds.
const TICKET: u64 = 1 << 16;

/// One rank's view of a lock. A rank must not ask for it again, on any thread, before it has released it.
#[derive(Clone, Copy)]
pub struct Lock<'a> {
    /// Whose ranks take turns.
    pub world: &'a World,
    /// Whose writes are complete before the next rank gets the lock.
    pub context: &'a Context,
    /// Memory of the whole world.
    pub segment: &'a Segment,
    /// Where the word is.
    pub offset: usize,
}

impl Lock<'_> {
    /// Waits for the lock.
    pub fn acquire(self) -> Result<()> {
        if self.has_tickets() {
            return self.draw_ticket();
        }
        let last = self.on_tail(Atomic::new(Rmw::Swap, Width::W32, self.name()))?;
        if last == self.name() {
            return Err(held());
        }
        if last != 0 {
            self.on_link(last, Rmw::Or, self.name())?;
            self.wait_for(GRANTED)?;
        }
        Ok(())
    }

    /// Takes the lock if it is free.
    pub fn try_acquire(self) -> Result<bool> {
        let first = if self.has_tickets() { TICKET } else { self.name() };
        let is_taken = self.on_tail(Atomic::compare_swap(Width::W32, 0, first))? == 0;
        if is_taken && self.has_tickets() {
            self.on_link(self.name(), Rmw::Swap, GRANTED)?;
        }
        Ok(is_taken)
    }

    /// Completes the context's writes, and passes the lock on.
    pub fn release(self) -> Result<()> {
        self.context.quiet()?;
        if self.has_tickets() {
            return self.serve_next();
        }
        let next = match self.on_tail(Atomic::compare_swap(Width::W32, self.name(), 0))? {
            0 => return Err(not_held()),
            last if last == self.name() => None,
            _ => Some(self.wait_for(!GRANTED)?),
        };
        self.on_link(self.name(), Rmw::Swap, 0)?;
        next.map_or(Ok(()), |next| self.on_link(next, Rmw::Or, GRANTED).map(drop))
    }

    fn has_tickets(self) -> bool {
        self.segment.wholly_mapped() && self.world.size() <= FEW
    }

    fn draw_ticket(self) -> Result<()> {
        match self.on_link(self.name(), Rmw::Swap, GRANTED)? {
            0 => {}
            GRANTED => return Err(held()),
            _ => return Err(not_zero()),
        }
        let drawn = self.on_tail(Atomic::new(Rmw::Add, Width::W32, TICKET))?;
        let ticket = (drawn / TICKET) as u16;
        match usize::from(ticket.wrapping_sub(drawn as u16)) {
            0 => Ok(()),
            ahead if ahead >= self.world.size() => Err(not_zero()),
            _ => self
                .wait(|| Ok(u64::from(self.on_tail(Atomic::new(Rmw::Load, Width::W32, 0))? as u16 == ticket)))
                .map(drop),
        }
    }

    fn serve_next(self) -> Result<()> {
        if self.on_link(self.name(), Rmw::Swap, 0)? != GRANTED {
            return Err(not_held());
        }
        let mut word = self.on_tail(Atomic::new(Rmw::Load, Width::W32, 0))?;
        loop {
            let (next, served) = (word / TICKET, (word + 1) % TICKET);
            let after = if served == next { 0 } else { next * TICKET + served };
            match self.on_tail(Atomic::compare_swap(Width::W32, word, after))? {
                found if found == word => return Ok(()),
                found => word = found,
            }
        }
    }

    /// This rank in the queue, where 0 is nobody.
    fn name(self) -> u64 {
        u64::from(self.world.rank().0) + 1
    }

    fn on_tail(self, atomic: Atomic) -> Result<u64> {
        let home = Rank((self.offset / 8 % self.world.size()) as u32);
        self.context.atomic(self.segment, home, self.offset, atomic)
    }

    fn on_link(self, name: u64, op: Rmw, value: u64) -> Result<u64> {
        if name > self.world.size() as u64 {
            return Err(not_zero());
        }
        self.context.atomic(self.segment, Rank(name as u32 - 1), self.offset + 4, Atomic::new(op, Width::W32, value))
    }

    /// Waits until some of `bits` are set in this rank's half, and gives those.
    fn wait_for(self, bits: u64) -> Result<u64> {
        self.wait(|| Ok(self.on_link(self.name(), Rmw::Load, 0)? & bits))
    }

    /// Waits until `look` gives other than 0.
    fn wait(self, look: impl Fn() -> Result<u64>) -> Result<u64> {
        let mut seen = Ok(0);
        self.world.health().wait_for(
            || Awaited::Thing("a lock"),
            || {
                seen = look();
                seen != Ok(0)
            },
        )?;
        seen
    }
}

fn held() -> Error {
    Error::Usage("this rank already holds the lock, or waits for it: release it first".into())
}

fn not_held() -> Error {
    Error::Usage("the lock is not held: take it first".into())
}

fn not_zero() -> Error {
    Error::Usage("the lock's word was not zero before its first use".into())
}
