//! Runs programs in turns on the same cases, checks what they report, and makes rows of their times.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use farside::settings::show_bytes;

use super::cases::{Case, START_UP};
use super::results::{Face, Memory, Part, Results, Row, Transport};
use super::runner::Runner;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Ours(Face),
    /// A face is compared with its own peer, and for a call that this lacks with another's.
    Peer(Face),
    Floor,
}

/// A program that takes the command line of `harness.h`.
pub struct Contender<'a> {
    /// For a peer, its name in the results.
    pub name: &'static str,
    pub role: Role,
    /// Starts the program under its launcher.
    pub command: Box<dyn Fn() -> Command + 'a>,
}

/// The jobs of one size on one transport.
pub struct Heat {
    pub memory: Memory,
    pub transport: Transport,
    pub ranks: usize,
    /// Whether the ranks outnumber their cores.
    pub crowded: bool,
    pub cases: Vec<Case>,
    pub start_up: bool,
    pub turns: u16,
}

/// How many cases may end a contender's job before it is given up.
const FATAL_CASES: usize = 3;

/// Microseconds a call, and the probes before and after.
type Batch = (f64, [f64; 2]);

/// What one contender reported of one case.
#[derive(Clone, Default)]
struct Sample {
    batches: Vec<Batch>,
    wrong: bool,
    /// Whether it ended a job, and is left out from then on.
    fatal: bool,
}

impl Heat {
    pub fn run(&self, contenders: &[Contender], runner: &Runner, results: &mut Results) {
        // The last is that of start-up.
        let mut samples = vec![vec![Sample::default(); self.cases.len() + 1]; contenders.len()];
        let (mut lives, mut expected) = (vec![FATAL_CASES; contenders.len()], BTreeMap::new());
        for turn in 1..=self.turns {
            for ((contender, samples), lives) in contenders.iter().zip(&mut samples).zip(&mut lives) {
                runner.show(format!("{} ranks, turn {turn} of {}, {}", self.ranks, self.turns, contender.name));
                let mut next = 0;
                while *lives > 0 {
                    let cases = Vec::from_iter((next..self.cases.len()).filter(|&index| !samples[index].fatal));
                    let mut begun = None;
                    let Err(why) = self.turn(contender, runner, &cases, samples, &mut expected, &mut begun) else {
                        break;
                    };
                    let when = begun
                        .map_or(format!("on {} ranks", self.ranks), |index| format!("at {}", self.describe(index)));
                    let what = format!("{} ({}, {}) {when}", contender.name, self.memory, self.transport);
                    if matches!(contender.role, Role::Ours(_)) {
                        results.fail(what, why)
                    } else {
                        results.lack(what, why)
                    }
                    match begun {
                        Some(index) => (samples[index].fatal, next, *lives) = (true, index + 1, *lives - 1),
                        None => *lives = 0,
                    }
                }
            }
        }
        let sides = Vec::from_iter(contenders.iter().zip(&samples));
        for (contender, samples) in &sides {
            for (index, sample) in samples.iter().enumerate().filter(|(_, sample)| !sample.batches.is_empty()) {
                match contender.role {
                    Role::Ours(face) => results.rows.push(self.row(face, index, sample, &sides)),
                    _ if sample.wrong => results.lack(contender.name, format!("{} is wrong", self.describe(index))),
                    _ => {}
                }
            }
        }
    }

    /// Runs one job on `cases`. What it reported before a failure counts, and `begun` is the case that it did not finish.
    fn turn(
        &self,
        contender: &Contender,
        runner: &Runner,
        cases: &[usize],
        samples: &mut [Sample],
        expected: &mut BTreeMap<(usize, usize), Option<u64>>,
        begun: &mut Option<usize>,
    ) -> Result<(), String> {
        let folder = tempfile::tempdir_in(&runner.folder).map_err(|cause| cause.to_string())?;
        let [report, page]: [PathBuf; 2] = ["report", "page"].map(|name| folder.path().join(name));
        fs::write(&report, "").and_then(|()| fs::write(&page, [0; 4096])).map_err(|cause| cause.to_string())?;
        let probing = self.memory == Memory::Host && self.ranks == 2 && !self.crowded;
        let job = |cases: &[usize]| {
            let mut command = (contender.command)();
            command.arg(&report).arg(&page).arg(u8::from(probing).to_string());
            command.args(cases.iter().map(|&index| self.cases[index].word()));
            runner.run(&mut command)
        };
        if self.start_up {
            samples[self.cases.len()].batches.push((job(&[])?.as_secs_f64() * 1e6, [0.0; 2]));
        }
        let outcome = if cases.is_empty() { Ok(()) } else { job(cases).map(drop) };
        let text = fs::read_to_string(&report).map_err(|cause| cause.to_string())?;
        let (mut batches, mut sums) = (vec![Vec::new(); self.cases.len()], vec![Vec::new(); self.cases.len()]);
        let mut read = |line: &str| {
            let words = Vec::from_iter(line.split(' '));
            let index = *cases.get(words.get(1)?.parse::<usize>().ok()?)?;
            match words[..] {
                ["begin", _] => *begun = Some(index),
                ["time", _, time, before, after] => {
                    let probes = [before.parse().ok()?, after.parse().ok()?];
                    batches[index].push((time.parse::<f64>().ok()?.max(1e-3) / 1e3, probes));
                }
                ["sum", _, rank, sum] => sums[index].push((rank.parse().ok()?, sum.parse().ok()?)),
                _ => return None,
            }
            Some(())
        };
        text.lines().try_for_each(|line| read(line).ok_or(format!("it reported `{line}`")))?;
        // A time counts only once every rank's result has been checked.
        for (index, (batches, sums)) in batches.into_iter().zip(sums).enumerate() {
            let wrong = |&(rank, sum): &(usize, u64)| {
                let expected = expected.entry((index, rank)).or_insert_with(|| self.cases[index].expected(rank));
                expected.is_some_and(|expected| expected != sum)
            };
            if sums.len() == self.ranks {
                samples[index].wrong |= contender.role != Role::Floor && sums.iter().any(wrong);
                samples[index].batches.extend(batches);
                begun.take_if(|begun| *begun == index);
            }
        }
        outcome
    }

    fn describe(&self, index: usize) -> String {
        let Some(case) = self.cases.get(index) else { return format!("{START_UP}, {} ranks", self.ranks) };
        let size = match (case.bytes(), case.offset) {
            (0, _) => String::new(),
            (bytes, 0) => format!(", {}", show_bytes(bytes)),
            (bytes, offset) => format!(", {bytes} B, off by {}", 4 * offset),
        };
        format!("{}, {} ranks{size}", case.call.name, self.ranks)
    }

    fn row(&self, face: Face, index: usize, ours: &Sample, sides: &[(&Contender, &Vec<Sample>)]) -> Row {
        let sides = sides.iter().map(|(contender, samples)| (contender, &samples[index]));
        let sides = sides.filter(|(_, sample)| !sample.batches.is_empty() && !sample.wrong);
        let like = Role::Peer(if face == Face::Rust { Face::Openshmem } else { face });
        let peers = sides.clone().filter(|(contender, _)| matches!(contender.role, Role::Peer(_)));
        let peer = peers.min_by_key(|(contender, _)| contender.role != like);
        let floor = sides.clone().find(|(contender, _)| contender.role == Role::Floor);
        let compared = [Some(ours), peer.map(|side| side.1), floor.map(|side| side.1)];
        let compared = Vec::from_iter(compared.into_iter().flatten().map(|sample| &sample.batches[..]));
        // Without a probe that suits all, the floor goes without.
        let probe = common_probe(&compared).or_else(|| common_probe(&compared[..compared.len().min(2)]));
        let case = self.cases.get(index);
        let target = match (self.transport, face) {
            _ if self.crowded => 1.0,
            (Transport::Mapped, Face::Openshmem | Face::Rust) if case.is_none() => 10.0,
            (Transport::Mapped, Face::Openshmem | Face::Rust) => 3.0,
            (Transport::Mapped, _) | (Transport::Tcp, Face::Openshmem | Face::Rust) => 2.0,
            _ => 1.0,
        };
        Row {
            part: Part { memory: self.memory, transport: self.transport, face },
            variant: if self.crowded { "crowded" } else { "" }.into(),
            call: case.map_or(START_UP, |case| case.call.name).into(),
            ranks: self.ranks,
            bytes: case.map_or(0, Case::bytes),
            case: self.describe(index),
            farside: typical(&ours.batches, probe),
            peer: peer.map(|(contender, sample)| (contender.name.into(), typical(&sample.batches, probe))),
            floor: floor.map(|(_, sample)| typical(&sample.batches, probe)),
            target,
            probe,
            wrong: ours.wrong,
        }
    }
}

/// The times of the batches whose probes are near `probe`, or of all.
fn like(batches: &[Batch], probe: Option<f64>) -> impl Iterator<Item = f64> {
    let near = move |seen: &f64| probe.is_none_or(|probe| (probe / 1.4..=probe * 1.4).contains(seen));
    batches.iter().filter(move |(_, probes)| probes.iter().all(near)).map(|batch| batch.0)
}

/// The probe near which every side has the most batches, unless that is too few.
fn common_probe(sides: &[&[Batch]]) -> Option<f64> {
    let fewest = |probe| sides.iter().map(|side| like(side, Some(probe)).count()).min().unwrap_or(0);
    let probes = sides[0].iter().map(|batch| batch.1[0]).filter(|&probe| probe > 0.0);
    probes.max_by_key(|&probe| fewest(probe)).filter(|&probe| fewest(probe) >= 3)
}

/// The lower quartile, which leaves out the batches during which another program had a core.
fn typical(batches: &[Batch], probe: Option<f64>) -> f64 {
    let mut times = Vec::from_iter(like(batches, probe));
    times.sort_by(f64::total_cmp);
    times.get(times.len() / 4).copied().unwrap_or_else(|| typical(batches, None))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_batches_with_the_cores_equally_far_apart_are_compared() {
        let batches = |near: usize, far: usize, time: f64| {
            [vec![(time, [60.0, 64.0]); near], vec![(3.0 * time, [200.0, 190.0]); far], vec![(0.1, [60.0, 200.0])]]
                .concat()
        };
        let (ours, theirs) = (batches(9, 4, 1.0), batches(2, 9, 2.0));
        let probe = common_probe(&[&ours, &theirs]);
        assert_eq!([typical(&ours, probe), typical(&theirs, probe)], [3.0, 6.0]);
        assert_eq!(common_probe(&[&ours, &batches(0, 2, 1.0)]), None);
    }
}
