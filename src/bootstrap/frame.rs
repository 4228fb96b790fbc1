//! A stream of frames, each a 32-bit length and that many bytes: what has arrived, and what waits to leave. No I/O.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::{Error, Result, settings::show_bytes};

/// The largest frame: room for the table of several hundred thousand ranks.
pub const MAX_FRAME: usize = 64 << 20;

/// A body of this size is worth a system call of its own, to spare a copy.
pub const LARGE: usize = 16 << 10;
/// No head of a frame that carries data is longer.
pub const MAX_HEAD: usize = 128;

/// What goes before a frame of `bytes`.
pub fn prefix(bytes: usize) -> Result<[u8; 4]> {
    bounded(bytes).map(|bytes| (bytes as u32).to_le_bytes())
}

fn bounded(bytes: usize) -> Result<usize> {
    let refuse = || Error::Usage(format!("a message of {bytes} bytes is over the limit of {}", show_bytes(MAX_FRAME)));
    (bytes <= MAX_FRAME).then_some(bytes).ok_or_else(refuse)
}

/// Bytes that have arrived. It grows with what arrives, not with what a length promises.
#[derive(Default)]
pub struct Inbox {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl Inbox {
    /// Where to put the next bytes; never empty.
    pub fn space(&mut self) -> &mut [u8] {
        let was_full = self.end == self.buffer.len();
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        // A busy connection earns a larger buffer, and with it fewer reads.
        if self.end == self.buffer.len() || was_full && self.buffer.len() < 16 << 10 {
            self.buffer.resize((2 * self.buffer.len()).max(1024), 0);
        }
        // Reading little beyond a large frame leaves little to move next time.
        let length = self.buffer[..self.end].first_chunk().map_or(0, |length| u32::from_le_bytes(*length) as usize);
        let wanted = length.saturating_add(64).max(self.end + (16 << 10)).min(self.buffer.len());
        &mut self.buffer[self.end..wanted]
    }

    /// Notes that `bytes` were put at the start of [`space`](Self::space).
    pub fn filled(&mut self, bytes: usize) {
        self.end += bytes;
    }

    /// The next `N` bytes, which are not a frame.
    pub fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let bytes = *self.buffer[self.start..self.end].first_chunk()?;
        self.start += N;
        Some(bytes)
    }

    /// The next frame, if all of it is here.
    pub fn frame(&mut self) -> Result<Option<&[u8]>> {
        let Some((length, rest)) = self.buffer[self.start..self.end].split_first_chunk() else { return Ok(None) };
        let frame = rest.get(..bounded(u32::from_le_bytes(*length) as usize)?);
        self.start += frame.map_or(0, |frame| 4 + frame.len());
        Ok(frame)
    }

    /// If the next frame is large and only its start is here: that start, which holds its head, and its length.
    pub fn large_start(&self) -> Option<(&[u8], usize)> {
        let (length, start) = self.buffer[self.start..self.end].split_first_chunk()?;
        let length = u32::from_le_bytes(*length) as usize;
        (length >= LARGE && (MAX_HEAD..length).contains(&start.len())).then_some((start, length))
    }

    /// Drops all that is here.
    pub fn clear(&mut self) {
        (self.start, self.end) = (0, 0);
    }
}

/// What keeps lent bytes in place.
pub type Keeper = Arc<dyn Send + Sync>;

/// Bytes that leave from where they are.
struct Loan {
    /// The copied bytes between the loan before and this one.
    behind: usize,
    address: usize,
    bytes: usize,
    /// None if the lender waits instead.
    keeper: Option<Keeper>,
}

/// Bytes that wait to leave: small parts as copies, large ones as loans.
#[derive(Default)]
pub struct Outbox {
    /// Those before `start` have left.
    copies: Vec<u8>,
    start: usize,
    loans: VecDeque<Loan>,
    /// The copied bytes after the last loan.
    tail: usize,
    waiting: usize,
    left: u64,
}

impl Outbox {
    /// Adds a copy of `bytes`.
    #[inline(always)]
    pub fn copy(&mut self, bytes: &[u8]) {
        // A call of `memcpy` takes longer than a word does.
        match bytes.len() {
            8 => self.copies.extend_from_slice(&bytes[..8]),
            _ => self.copies.extend_from_slice(bytes),
        }
        self.tail += bytes.len();
        self.waiting += bytes.len();
    }

    /// Makes the last frame end here. Its prefix was added when `before` bytes waited, and nothing has left or been
    /// lent since.
    #[inline]
    pub fn stretch(&mut self, before: usize) {
        let (bytes, end) = (self.waiting - before, self.copies.len());
        self.copies[end - bytes..][..4].copy_from_slice(&(bytes as u32 - 4).to_le_bytes());
    }

    /// Adds `bytes` themselves.
    ///
    /// # Safety
    /// They stay readable while `keeper` lives; without one, until they have left or been [`recall`](Self::recall)ed.
    pub unsafe fn lend(&mut self, bytes: &[u8], keeper: Option<Keeper>) {
        let behind = std::mem::take(&mut self.tail);
        self.loans.push_back(Loan { behind, address: bytes.as_ptr() as usize, bytes: bytes.len(), keeper });
        self.waiting += bytes.len();
    }

    /// Copies the loans that have no keeper.
    pub fn recall(&mut self) {
        for loan in self.loans.iter_mut().filter(|loan| loan.keeper.is_none()) {
            let copy = loan.bytes().to_vec();
            loan.address = copy.as_ptr() as usize;
            loan.keeper = Some(Arc::new(copy));
        }
    }

    /// The next bytes to leave, up to the end of the first loan.
    pub fn front(&self) -> [&[u8]; 2] {
        let loan = self.loans.front();
        [&self.copies[self.start..][..loan.map_or(self.tail, |loan| loan.behind)], loan.map_or(&[], Loan::bytes)]
    }

    /// Notes that `bytes` of the [`front`](Self::front) have left.
    pub fn advance(&mut self, bytes: usize) {
        (self.waiting, self.left) = (self.waiting - bytes, self.left + bytes as u64);
        let ahead = self.loans.front_mut().map_or(&mut self.tail, |loan| &mut loan.behind);
        let copied = bytes.min(*ahead);
        *ahead -= copied;
        self.start += copied;
        if 2 * self.start >= self.copies.len() {
            self.copies.drain(..std::mem::take(&mut self.start));
        }
        // The table of a large world passes through once, and its room is not needed again.
        if self.copies.is_empty() && self.copies.capacity() > 4 << 20 {
            self.copies = Vec::new();
        }
        self.loans.pop_front_if(|loan| {
            (loan.address, loan.bytes) = (loan.address + (bytes - copied), loan.bytes - (bytes - copied));
            loan.behind + loan.bytes == 0
        });
    }

    /// How many bytes wait.
    #[inline]
    pub fn waiting(&self) -> usize {
        self.waiting
    }

    /// How many bytes have left since the start.
    pub fn left(&self) -> u64 {
        self.left
    }

    /// The memory that this takes itself.
    pub fn footprint(&self) -> usize {
        self.copies.len() - self.start + self.loans.len() * size_of::<Loan>()
    }
}

impl Loan {
    fn bytes(&self) -> &[u8] {
        // SAFETY: the promise made to `lend`.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.bytes) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_any_splitting() {
        let mut random = fastrand::Rng::with_seed(1);
        let sent: Vec<_> = (0..200).map(|index| vec![index as u8; random.usize(..1 << (index % 18))]).collect();
        let stream: Vec<_> =
            sent.iter().flat_map(|frame| [&prefix(frame.len()).unwrap()[..], frame].concat()).collect();
        let (mut rest, mut inbox, mut received) = (&stream[..], Inbox::default(), Vec::new());
        while !rest.is_empty() {
            let space = inbox.space();
            let bytes = random.usize(1..=space.len()).min(rest.len());
            space[..bytes].copy_from_slice(rest.split_off(..bytes).unwrap());
            inbox.filled(bytes);
            while let Some(frame) = inbox.frame().unwrap() {
                received.push(frame.to_vec());
            }
        }
        assert!(received == sent);
    }

    #[test]
    fn copies_and_loans_leave_in_order_however_they_are_cut() {
        let mut random = fastrand::Rng::with_seed(2);
        let stream: Vec<_> = (0..100_000).map(|_| random.u8(..)).collect();
        let (mut lent, mut outbox, mut added, mut left) = (stream.clone(), Outbox::default(), 0, Vec::<u8>::new());
        while left.len() < stream.len() {
            let part = &lent[added..(added + random.usize(1..300)).min(stream.len())];
            match random.u8(..8) {
                // SAFETY: the bytes do not change until they are recalled.
                0..3 if !part.is_empty() => unsafe { outbox.lend(part, None) },
                _ => outbox.copy(part),
            }
            added += part.len();
            if random.u8(..16) == 0 {
                outbox.recall();
                lent[..added].fill(0);
            }
            let front = outbox.front().concat();
            let bytes = random.usize(..400).min(front.len());
            left.extend(&front[..bytes]);
            outbox.advance(bytes);
            assert_eq!((outbox.waiting(), outbox.left()), (added - left.len(), left.len() as u64));
        }
        assert!(left == stream && outbox.footprint() == 0);
    }

    #[test]
    fn an_oversized_frame_is_refused_by_its_length() {
        let mut inbox = Inbox::default();
        inbox.space()[..4].fill(0xff);
        inbox.filled(4);
        assert!(inbox.frame().is_err() && prefix(MAX_FRAME + 1).is_err());
    }
}
