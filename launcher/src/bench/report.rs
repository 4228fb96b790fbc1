//! The benchmark's rows, as a table, as geometric means and by distance from their targets.

use std::collections::BTreeSet;
use std::fmt::Write;

use farside::settings::show_bytes;
use serde::{Deserialize, Serialize};

use super::case::{Case, Collective, Mode, Twists, name};

pub const OURS: &str = "farside";
pub const PEER: &str = "peer";
pub const FLOOR: &str = "floor";

/// The largest size that counts as small.
const SMALL: usize = 4 << 20;

/// So close to the floor, a case has met its target whatever the peer takes.
const NEAR: f64 = 1.15;

/// How many of the cases that miss their targets are listed.
const LISTED: usize = 25;

/// The longest time that meets a target. It is never more than the peer's.
pub fn allowed(target: f64, peer: Option<f64>, floor: Option<f64>) -> Option<f64> {
    let near_floor = floor.map(|floor| NEAR * floor);
    peer.map(|peer| (peer / target).max(near_floor.unwrap_or(0.0)).min(peer)).or(near_floor)
}

/// One contender's result on one case.
#[derive(Clone, Serialize, Deserialize)]
pub struct Cell {
    pub contender: String,
    pub microseconds: f64,
    /// Over all ranks and rounds.
    pub wrong_bytes: u64,
}

impl Cell {
    /// From each rank's seconds a call in each repetition, and its wrong bytes: the slowest rank's median.
    pub fn new(contender: &str, ranks: Vec<(Vec<f64>, u64)>) -> Self {
        let wrong_bytes = ranks.iter().map(|rank| rank.1).sum();
        let median = |(mut seconds, _): (Vec<f64>, u64)| {
            seconds.sort_by(f64::total_cmp);
            seconds[seconds.len() / 2]
        };
        Self {
            contender: contender.into(),
            microseconds: ranks.into_iter().map(median).fold(0.0, f64::max) * 1e6,
            wrong_bytes,
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Row {
    /// All of the case in words.
    pub case: String,
    pub collective: Collective,
    pub r#type: String,
    pub op: Option<String>,
    pub mode: Mode,
    pub ranks: usize,
    pub bytes: usize,
    #[serde(flatten)]
    pub twists: Twists,
    /// The words after `farside bench` that run the case alone.
    pub options: String,
    /// Of the contenders that finished it.
    pub cells: Vec<Cell>,
    /// How many times as fast as the peer farside should be.
    pub target: f64,
    /// farside's time over the longest that meets the target, if there is a peer or a floor to say.
    pub distance: Option<f64>,
    /// The error with which the peer turned the case down.
    pub refusal: Option<String>,
    /// Who hung, crashed or failed in it.
    pub failure: Option<String>,
}

impl Row {
    pub fn new(case: &Case, cells: Vec<Cell>) -> Self {
        let Case { collective, mode, ranks, twists, .. } = *case;
        let mut row = Self {
            case: case.to_string(),
            collective,
            r#type: case.type_name().into(),
            op: case.op_name().map(Into::into),
            mode,
            ranks,
            bytes: case.bytes(),
            twists,
            options: case.options(),
            cells: Vec::new(),
            target: 2.0,
            distance: None,
            refusal: None,
            failure: None,
        };
        if twists.nodes == 1 && !collective.joins() {
            row.target = match (mode, row.is_small()) {
                (Mode::Graph, true) => 3.0,
                (_, true) => 2.0,
                (Mode::Window, false) => 1.2,
                (_, false) => 1.5,
            };
        }
        cells.into_iter().for_each(|cell| row.add(cell));
        row
    }

    pub fn add(&mut self, cell: Cell) {
        self.cells.push(cell);
        let allowed = allowed(self.target, self.time(PEER), self.time(FLOOR));
        self.distance = self.time(OURS).zip(allowed).map(|(ours, allowed)| ours / allowed);
    }

    /// The bytes of all calls that are made at once.
    fn total(&self) -> usize {
        self.bytes * self.twists.group * self.twists.communicators
    }

    fn is_small(&self) -> bool {
        self.total() <= SMALL
    }

    fn time(&self, contender: &str) -> Option<f64> {
        self.cells.iter().find(|cell| cell.contender == contender).map(|cell| cell.microseconds)
    }

    /// What the others are compared with: the peer, or else farside as it comes.
    fn reference(&self) -> &'static str {
        if self.time(PEER).is_some() || self.refusal.is_some() { PEER } else { OURS }
    }

    /// How many times faster than the reference `contender` is.
    fn ratio(&self, contender: &str) -> Option<f64> {
        let ratio = self.time(self.reference())? / self.time(contender)?;
        (![FLOOR, self.reference()].contains(&contender)).then_some(ratio)
    }

    /// The names of the columns.
    pub fn heading(&self) -> String {
        let mut line = format!("{:>10} {:>7}", "size", "GB/s");
        for Cell { contender, .. } in &self.cells {
            _ = write!(line, " {contender:>9}{}", if self.ratio(contender).is_some() { "   ratio" } else { "" });
        }
        line
    }

    pub fn line(&self) -> String {
        let rate = self.time(OURS).map_or(0.0, |time| self.total() as f64 / time / 1e3);
        let mut line = format!("{:>10} {rate:>7.2}", show_bytes(self.bytes));
        for cell in &self.cells {
            let ratio = self.ratio(&cell.contender).map(|ratio| format!(" {ratio:>6.2}x")).unwrap_or_default();
            _ = write!(line, " {:>9.2}{ratio}", cell.microseconds);
        }
        self.troubles().iter().fold(line, |line, trouble| line + "  " + trouble)
    }

    fn troubles(&self) -> Vec<String> {
        let wrong = self.cells.iter().filter(|cell| cell.wrong_bytes > 0);
        let wrong = wrong.map(|cell| format!("WRONG: {} bytes from {}", cell.wrong_bytes, cell.contender));
        let refusal = self.refusal.iter().map(|refusal| format!("refused by the peer: {refusal}"));
        wrong.chain(refusal).chain(self.failure.iter().map(|failure| format!("FAILED: {failure}"))).collect()
    }

    pub fn is_wrong(&self) -> bool {
        self.cells.iter().any(|cell| cell.wrong_bytes > 0)
    }

    /// The kinds of case that this is one of, each with its place among the kinds.
    fn kinds(&self) -> Vec<(usize, usize, String)> {
        let twists = self.twists.words().into_iter().map(|twist| (2, 0, twist.0.to_owned()));
        let own =
            [(0, self.collective as usize, name(self.collective)), (1, self.ranks, format!("{} ranks", self.ranks))];
        own.into_iter().chain(twists).collect()
    }
}

/// For each contender that has ratios: their geometric means in each mode, and the worst.
pub fn summary(rows: &[Row]) -> String {
    let mut text = String::new();
    let Some(fullest) = rows.iter().max_by_key(|row| row.cells.len()) else { return text };
    let kinds: Vec<_> = rows.iter().map(Row::kinds).collect();
    for Cell { contender, .. } in fullest.cells.iter().filter(|cell| fullest.ratio(&cell.contender).is_some()) {
        _ = writeln!(text, "\nSpeed-up of {contender} over {}, geometric means", fullest.reference());
        _ = writeln!(text, "{:<22} {:>8} {:>7} {:>7}", "", "to 4 MiB", "above", "worst");
        for mode in rows.iter().map(|row| row.mode).collect::<BTreeSet<_>>() {
            let mut add = |label: &str, wanted: &dyn Fn(usize) -> bool| {
                let rows = rows.iter().enumerate().filter(|(index, row)| row.mode == mode && wanted(*index));
                let ratios: Vec<_> = rows.filter_map(|(_, row)| Some((row, row.ratio(contender)?))).collect();
                let [small, large] = [true, false].map(|small| {
                    geometric_mean(ratios.iter().filter(|(row, _)| row.is_small() == small).map(|entry| entry.1))
                });
                if let Some((Row { case, .. }, worst)) = ratios.iter().min_by(|a, b| a.1.total_cmp(&b.1)) {
                    _ = writeln!(text, "{:<6} {label:<15} {small:>8} {large:>7} {worst:>6.2}x  {case}", name(mode));
                }
            };
            for kind in kinds.iter().flatten().collect::<BTreeSet<_>>() {
                if !kinds.iter().all(|own| own.contains(kind)) {
                    add(&kind.2, &|index| kinds[index].contains(kind));
                }
            }
            add("overall", &|_| true);
        }
    }
    text
}

/// The cases that are furthest from their targets.
pub fn distances(rows: &[Row]) -> String {
    let mut judged: Vec<_> = rows.iter().filter_map(|row| Some((row.distance?, row))).collect();
    if judged.is_empty() {
        return String::new();
    }
    judged.sort_by(|a, b| b.0.total_cmp(&a.0));
    let missed = judged.iter().filter(|entry| entry.0 > 1.0).count();
    let mut text = format!("\n{} of {} cases meet their targets", judged.len() - missed, judged.len());
    if rows.iter().any(|row| row.reference() == PEER) {
        let slower = rows.iter().filter(|row| row.ratio(OURS).is_some_and(|ratio| ratio < 1.0)).count();
        _ = write!(text, ", and {slower} are slower than the peer");
    }
    text += ".\n";
    if missed > 0 {
        _ = writeln!(text, "distance target {OURS:>9} {PEER:>9} {FLOOR:>9}  farside bench ...");
    }
    for (distance, row) in &judged[..missed.min(LISTED)] {
        let [ours, peer, floor] =
            [OURS, PEER, FLOOR].map(|name| row.time(name).map_or("-".into(), |time| format!("{time:.2}")));
        _ = writeln!(text, "{distance:>8.2} {:>5.1}x {ours:>9} {peer:>9} {floor:>9}  {}", row.target, row.options);
    }
    text
}

/// Whether all was well in a run that ended with `status`, after the cases in which it was not.
pub fn verdict(rows: &[Row], status: u8) -> String {
    let troubles =
        |row: &Row| Vec::from_iter(row.troubles().iter().map(|trouble| format!("{}: {trouble}\n", row.options)));
    let listed: String = rows.iter().flat_map(troubles).take(LISTED).collect();
    let wrong: Vec<_> = rows.iter().filter(|row| row.is_wrong()).collect();
    let finished = rows.iter().filter(|row| row.failure.is_none()).count();
    match wrong.first() {
        Some(first) => format!("{listed}{} of {} cases were WRONG, first {}.", wrong.len(), rows.len(), first.case),
        None if status != 0 => format!("{listed}The run failed; {finished} cases were finished."),
        None => format!("{listed}All {} cases were right on every rank.", rows.len()),
    }
}

fn geometric_mean(ratios: impl Iterator<Item = f64>) -> String {
    let (count, sum) = ratios.fold((0, 0.0), |(count, sum), ratio| (count + 1, sum + ratio.ln()));
    if count == 0 { "-".into() } else { format!("{:.2}x", (sum / f64::from(count)).exp()) }
}

#[cfg(test)]
mod tests {
    use farside::device::element::DataType;

    use super::*;

    #[test]
    fn a_time_is_the_slowest_ranks_median() {
        let cell = Cell::new(OURS, vec![(vec![9.0, 1.0, 2.0], 1), (vec![3.0, 4.0, 0.5], 2)]);
        assert_eq!((cell.microseconds, cell.wrong_bytes), (3e6, 3));
    }

    #[test]
    fn a_target_is_met_by_the_ratio_or_near_the_floor_but_never_behind_the_peer() {
        let distance = |mode, size, times: [f64; 3]| {
            let (collective, datatype, twists) = (Collective::Broadcast, DataType::U8, Twists::NONE);
            let cells =
                [OURS, PEER, FLOOR].into_iter().zip(times).map(|(name, time)| Cell::new(name, vec![(vec![time], 0)]));
            let row = Row::new(&Case { collective, datatype, op: None, mode, ranks: 2, size, twists }, cells.collect());
            (row.distance.unwrap() * 100.0).round()
        };
        assert_eq!(distance(Mode::Graph, 1024, [4.0, 6.0, 1.0]), 200.0);
        assert_eq!(distance(Mode::Plain, 1024, [3.0, 6.0, 1.0]), 100.0);
        assert_eq!(distance(Mode::Window, 8 << 20, [10.0, 6.0, 1.0]), 200.0);
        assert_eq!(distance(Mode::Graph, 1024, [4.6, 6.0, 4.0]), 100.0);
        assert_eq!(distance(Mode::Graph, 1024, [9.0, 6.0, 9.0]), 150.0);
    }

    #[test]
    fn means_are_geometric_and_split_after_4_mib() {
        let row = |(size, peer)| {
            let (collective, datatype) = (Collective::Broadcast, DataType::U8);
            let cell = |contender, seconds| Cell::new(contender, vec![(vec![seconds], 0)]);
            let case = Case { collective, datatype, op: None, mode: Mode::Graph, ranks: 2, size, twists: Twists::NONE };
            Row::new(&case, vec![cell(OURS, 1.0), cell(PEER, peer)])
        };
        let text = summary(&[(1024, 2.0), (4 << 20, 8.0), (8 << 20, 0.5)].map(row));
        let last: Vec<_> = text.lines().last().unwrap().split_whitespace().collect();
        assert_eq!(last.join(" "), "graph overall 4.00x 0.50x 0.50x broadcast u8, 2 ranks, graph, 8 MiB");
    }
}
