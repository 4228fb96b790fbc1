//! The benchmark's one kind of row, its target, and the file that keeps rows.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::bench::report::allowed;

macro_rules! choices {
    ($($name:ident: $($variant:ident $label:literal),*;)*) => {$(
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
        #[serde(rename_all = "lowercase")]
        pub enum $name { $($variant),* }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$variant => $label),* })
            }
        }
    )*};
}

choices! {
    Memory: Gpu "GPU", Host "host";
    Face: Nccl "NCCL API", Rocshmem "rocSHMEM", Openshmem "OpenSHMEM", Rust "Rust";
    Transport: Mapped "mapped", Tcp "TCP", Verbs "verbs", Plugin "plugin";
}

/// What can be chosen, or be missing, as a whole.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Part {
    pub memory: Memory,
    pub transport: Transport,
    pub face: Face,
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.face, self.memory)?;
        if self.transport == Transport::Mapped { Ok(()) } else { write!(f, ", {}", self.transport) }
    }
}

/// One call at one size. Times are microseconds a call.
#[derive(Clone, Serialize, Deserialize)]
pub struct Row {
    #[serde(flatten)]
    pub part: Part,
    /// What divides a part's rows in the summary, such as `graph` or `crowded`.
    pub variant: String,
    pub call: String,
    pub ranks: usize,
    pub bytes: usize,
    /// All of the case in words.
    pub case: String,
    pub farside: f64,
    /// Its name and its time.
    pub peer: Option<(String, f64)>,
    pub floor: Option<f64>,
    /// The speed-up over the peer that is asked for.
    pub target: f64,
    /// The nanoseconds in which the two cores exchanged a cache line meanwhile.
    pub probe: Option<f64>,
    pub wrong: bool,
}

impl Row {
    pub fn group(&self) -> String {
        if self.variant.is_empty() { self.part.to_string() } else { format!("{}, {}", self.part, self.variant) }
    }

    pub fn speed_up(&self) -> Option<f64> {
        self.peer.as_ref().map(|(_, time)| time / self.farside)
    }

    /// farside's time over the longest that meets the target.
    pub fn distance(&self) -> Option<f64> {
        allowed(self.target, self.peer.as_ref().map(|peer| peer.1), self.floor).map(|allowed| self.farside / allowed)
    }
}

/// Something that did not run.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Gap {
    /// The parts that are missing altogether. Empty if only a peer, a floor or some cases are.
    pub parts: Vec<Part>,
    pub what: String,
    pub why: String,
    /// Whether farside failed, rather than something being absent.
    pub failure: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Results {
    /// The hardware and the peers of each run.
    pub about: Vec<String>,
    pub gaps: Vec<Gap>,
    pub rows: Vec<Row>,
}

impl Results {
    /// Whether every time and target can be divided by, and drawn.
    pub fn is_sound(&self) -> bool {
        let times = |row: &Row| [Some(row.farside), row.peer.as_ref().map(|peer| peer.1), row.floor, Some(row.target)];
        self.rows.iter().flat_map(times).flatten().all(|time| (1e-9..1e12).contains(&time))
    }

    /// Adds `later`, whose rows replace those of the same cases.
    pub fn merge(&mut self, later: Self) {
        let same = |a: &Row, b: &Row| (a.part, &a.variant, &a.case) == (b.part, &b.variant, &b.case);
        self.rows.retain(|row| !later.rows.iter().any(|other| same(row, other)));
        self.rows.extend(later.rows);
        self.about.retain(|line| !later.about.contains(line));
        self.about.extend(later.about);
        self.gaps.retain(|gap| !later.gaps.contains(gap));
        self.gaps.extend(later.gaps);
        let measured = |part: &Part| self.rows.iter().any(|row| row.part == *part);
        self.gaps.retain(|gap| !gap.parts.iter().any(measured));
    }

    /// Notes that a peer or a floor is missing.
    pub fn lack(&mut self, what: impl fmt::Display, why: impl fmt::Display) {
        self.note(Gap { parts: Vec::new(), what: what.to_string(), why: why.to_string(), failure: false });
    }

    /// Notes that farside failed.
    pub fn fail(&mut self, what: impl fmt::Display, why: impl fmt::Display) {
        self.note(Gap { parts: Vec::new(), what: what.to_string(), why: why.to_string(), failure: true });
    }

    /// Notes that whole parts cannot run here.
    pub fn skip(&mut self, parts: &[Part], what: impl fmt::Display, why: impl fmt::Display) {
        self.note(Gap { parts: parts.to_vec(), what: what.to_string(), why: why.to_string(), failure: false });
    }

    fn note(&mut self, gap: Gap) {
        if !self.gaps.contains(&gap) {
            self.gaps.push(gap);
        }
    }

    /// The rows of each line of the summary.
    pub fn groups(&self) -> Vec<(String, Vec<&Row>)> {
        let mut groups: Vec<(String, Vec<&Row>)> = Vec::new();
        for row in &self.rows {
            match groups.iter_mut().find(|(_, rows)| (rows[0].part, &rows[0].variant) == (row.part, &row.variant)) {
                Some((_, rows)) => rows.push(row),
                None => groups.push((row.group(), vec![row])),
            }
        }
        groups.sort_by_key(|(_, rows)| rows[0].part);
        groups
    }
}

pub fn geometric_mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (count, sum) = values.fold((0, 0.0), |(count, sum), value| (count + 1, sum + value.ln()));
    (count > 0).then(|| (sum / f64::from(count)).exp())
}

/// The names of the rows' peers.
pub fn peers(rows: &[&Row]) -> String {
    let names = rows.iter().filter_map(|row| Some(&*row.peer.as_ref()?.0));
    let names = names.map(|name| if matches!(name, "MPI" | "OSHMEM") { "Open MPI" } else { name });
    Vec::from_iter(std::collections::BTreeSet::from_iter(names)).join(", ")
}
