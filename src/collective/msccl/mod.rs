//! Algorithms from MSCCL's XML files: read, checked, and run as levels of messages, copies and folds.

mod file;
mod schedule;

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::LazyLock;

use parking_lot::Mutex;

use self::file::File;
use super::call::{Call, Kind};
use crate::device::element::Op;
use crate::device::plan::Buffer;
use crate::xml::Element;
use crate::{Error, Rank, Result, settings};

/// The scratch of a communicator that runs such an algorithm. A call that would need more runs in several passes.
pub const SCRATCH: usize = 16 << 20;

/// The first of some chunks of a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Place {
    rank: usize,
    buffer: Buffer,
    chunk: usize,
}

/// Chunks that are copied or sent, or folded into others of the same rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Move {
    from: Place,
    to: Place,
    count: usize,
    folds: bool,
}

/// An algorithm that has passed the checker.
#[derive(Debug, PartialEq, Eq)]
pub struct Program {
    /// Its name in the file.
    pub name: String,
    /// The collective that it does.
    pub kind: Kind,
    /// On how many ranks.
    pub ranks: usize,
    /// Into how many chunks it cuts the larger buffer.
    pub chunks: usize,
    /// The sizes of that buffer for which it is chosen.
    pub sizes: RangeInclusive<usize>,
    /// Whether it works with separate buffers, and in place.
    pub placements: [bool; 2],
    /// Tells it from others in a signature.
    pub(super) digest: u64,
    /// The most chunks of scratch on a rank.
    scratch: usize,
    /// For each rank, the moves that can be under way at once, in the order that all ranks share.
    levels: Vec<Vec<Vec<Move>>>,
}

impl Program {
    /// Reads and checks a file. Each different algorithm stays in memory once, since graphs and groups may refer to it.
    pub fn load(path: &Path) -> Result<&'static Self> {
        static LOADED: LazyLock<Mutex<HashMap<u64, &'static Program>>> = LazyLock::new(Mutex::default);
        let root = Element::read(path, "algo")?;
        let file = File::new(&root)?;
        let mut made = None;
        for in_place in [false, true].into_iter().filter(|&in_place| file.placements[usize::from(in_place)]) {
            made = Some(schedule::check(&file, in_place)?);
        }
        let (levels, scratch) = made.ok_or_else(|| root.fault("it has neither inplace nor outofplace set"))?;
        let File { name, kind, ranks, chunks, sizes, placements, .. } = file;
        let mut hasher = DefaultHasher::new();
        (&name, kind, chunks, &sizes, placements, &levels).hash(&mut hasher);
        let digest = hasher.finish();
        let own = |rank| {
            let is_own = move |step: &&Move| step.from.rank == rank || step.to.rank == rank;
            let levels = levels.iter().map(|level| level.iter().filter(is_own).copied().collect::<Vec<_>>());
            levels.filter(|level| !level.is_empty()).collect()
        };
        let levels = (0..ranks).map(own).collect();
        let program = Self { name, kind, ranks, chunks, sizes, placements, digest, scratch, levels };
        Ok(*LOADED.lock().entry(digest).or_insert_with(|| Box::leak(Box::new(program))))
    }

    /// The algorithms in `MSCCL_ALGO_DIR`, in the order of their files' names. They are read once.
    pub fn installed() -> Result<&'static [&'static Self]> {
        static INSTALLED: LazyLock<Result<Vec<&'static Program>>> = LazyLock::new(|| {
            let Some(folder) = settings::MSCCL_ALGO_DIR.given()? else { return Ok(Vec::new()) };
            let entries = std::fs::read_dir(&folder).and_then(Iterator::collect::<Result<Vec<_>, _>>);
            let entries = entries.map_err(|cause| Error::Usage(format!("MSCCL_ALGO_DIR is {folder:?}: {cause}")))?;
            let mut paths: Vec<_> = entries.iter().map(|entry| entry.path()).collect();
            paths.retain(|path| path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("xml")));
            // Editors and archivers leave hidden files with the same ending.
            paths.retain(|path| path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b".")));
            paths.sort();
            paths.iter().map(|path| Program::load(path)).collect()
        });
        INSTALLED.as_deref().map_err(Error::clone)
    }

    /// How many levels and moves a rank has.
    pub fn work(&self, rank: Rank) -> (usize, usize) {
        let levels = &self.levels[rank.index()];
        (levels.len(), levels.iter().map(Vec::len).sum())
    }

    /// The elements in the larger buffer of `call`.
    fn elements(&self, call: &Call) -> usize {
        call.count.saturating_mul(if self.kind == Kind::AllReduce { 1 } else { self.ranks })
    }

    /// Why it cannot do the call of `rank` among `size`, if it cannot.
    pub fn obstacle(&self, call: &Call, rank: Rank, size: usize) -> Option<&'static str> {
        let own = rank.index().wrapping_mul(call.bytes());
        let in_place = match self.kind {
            Kind::AllGather => call.input == call.output.wrapping_add(own),
            Kind::ReduceScatter => call.output == call.input.wrapping_add(own),
            _ => call.input == call.output,
        };
        let obstacles = [
            (call.kind != self.kind || call.bias != 0, "it does another collective"),
            (size != self.ranks, "it is for another number of ranks"),
            (matches!(call.op(), Op::Avg | Op::PreMulSum), "it takes only Sum, Prod, Max and Min"),
            (!self.elements(call).is_multiple_of(self.chunks), "the elements do not divide into its chunks"),
            (
                !self.placements[usize::from(in_place)],
                ["it works only in place", "it does not work in place"][usize::from(in_place)],
            ),
        ];
        obstacles.into_iter().find_map(|(holds, why)| holds.then_some(why))
    }

    /// Whether it can do the call, and is meant for its size.
    pub fn suits(&self, call: &Call, rank: Rank, size: usize) -> bool {
        let bytes = self.elements(call).saturating_mul(call.datatype.bytes());
        self.sizes.contains(&bytes) && self.obstacle(call, rank, size).is_none()
    }

    /// The phases in which `rank` does `call`, with [`SCRATCH`] bytes at `scratch`.
    pub(super) fn expand(&self, call: &Call, rank: Rank, scratch: usize) -> Vec<Vec<Call>> {
        let mut phases = Vec::new();
        let chunk = self.elements(call) / self.chunks * call.datatype.bytes();
        let pass = chunk.min(SCRATCH / self.scratch.max(1) / 16 * 16);
        for done in (0..chunk).step_by(pass) {
            let address = |place: Place, nth: usize| match place.buffer {
                Buffer::Input => call.input + (place.chunk + nth) * chunk + done,
                Buffer::Output => call.output + (place.chunk + nth) * chunk + done,
                _ => scratch + (place.chunk + nth) * pass,
            };
            let calls = |&Move { from, to, count, folds }: &Move| {
                // Only in a single pass do a move's chunks lie side by side.
                let (count, bytes) = if pass == chunk { (1, count * chunk) } else { (count, pass.min(chunk - done)) };
                let (kind, peer) =
                    if from.rank == rank.index() && !folds { (Kind::Send, to) } else { (Kind::Recv, from) };
                (0..count).map(move |nth| Call {
                    root: Rank(peer.rank as u32),
                    reduction: call.reduction,
                    is_inner: true,
                    ..Call::new(
                        kind,
                        address(from, nth),
                        address(to, nth),
                        bytes / call.datatype.bytes(),
                        call.datatype,
                    )
                })
            };
            phases.extend(self.levels[rank.index()].iter().map(|level| level.iter().flat_map(calls).collect()));
        }
        phases
    }
}
