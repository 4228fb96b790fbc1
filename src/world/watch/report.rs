//! Works out from a census who is missing from which call, and puts that in words.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde::{Deserialize, Serialize};

use super::survey::{Census, State};
use crate::Rank;
use crate::bootstrap::digest;
use crate::health::{Account, Need, Ranks, Wait};

/// The most groups of ranks in a report on a stall.
const LINES: usize = 16;

/// What the ranks of one world are doing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// The number of ranks.
    pub size: usize,
    /// The host and process of the first.
    pub first: String,
    /// Those that hold others up come first.
    pub groups: Vec<Group>,
}

/// Ranks that do the same.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Group {
    /// Who they are.
    pub ranks: Ranks,
    /// The host and process of the first.
    pub first: String,
    /// The longest of their waits.
    pub seconds: f64,
    /// What they do.
    pub doing: Doing,
}

/// What a rank does.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Doing {
    /// In a word.
    pub state: Condition,
    /// What it waits for, in this world or else in another of its process, or why the world has failed.
    pub detail: Option<String>,
    /// The ranks that hold its wait up.
    pub missing: Ranks,
    /// Its recent calls, oldest first, with the members of each communicator.
    pub calls: Vec<(Ranks, Vec<String>)>,
}

/// A rank's state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    /// It did not answer.
    #[default]
    Silent,
    /// It has left the world, or died.
    Left,
    /// Its world has failed.
    Failed,
    /// It is in no long wait.
    Running,
    /// Its process waits in another world.
    Elsewhere,
    /// It has waited for a while.
    Waiting,
}

/// Each rank's entry in a census; None for one that is silent.
struct Analysis<'a> {
    states: Vec<Option<(Option<&'a State>, f64)>>,
    absentees: BTreeMap<&'a Need, Ranks>,
}

impl<'a> Analysis<'a> {
    fn state(&self, rank: Rank) -> Option<&'a State> {
        (*self.states.get(rank.index())?)?.0
    }

    fn account(&self, rank: Rank, id: u64) -> Option<&'a Account> {
        self.state(rank)?.accounts.iter().find(|account| account.id == id)
    }

    /// Who keeps `me` in a wait.
    fn missing(&mut self, me: Rank, need: &'a Need) -> Ranks {
        if let Some(known) = self.absentees.get(need) {
            return known.clone();
        }
        let found = match *need {
            Need::Unknown => Ranks::default(),
            Need::Rank(rank) => [rank].into_iter().collect(),
            Need::Call(id, peer, lane, number) => {
                let pair = self.account(peer, id).and_then(|it| it.pairs.iter().find(|(_, with)| with.contains(me)));
                let met = lane.met_by(pair.map_or([0; 4], |(pair, _)| *pair));
                return [peer].into_iter().filter(|_| met < number).collect();
            }
            Need::Meeting(ref members) => {
                let is_there = |state: &State| state.waits.iter().any(|wait| wait.need == *need);
                members.iter().filter(|&rank| !self.state(rank).is_some_and(is_there)).collect()
            }
            Need::Step(id, number) => {
                // One that has left, or has destroyed the team, may well have made the step.
                let is_behind = |&rank: &Rank| match self.account(rank, id) {
                    Some(account) => account.begun < number,
                    None => self.states.get(rank.index()).is_some_and(Option::is_none),
                };
                self.account(me, id).into_iter().flat_map(|account| account.members.iter()).filter(is_behind).collect()
            }
            Need::Collective(id, number) => {
                let members = self.account(me, id).into_iter().flat_map(|account| account.members.iter());
                let members: Vec<_> = members.map(|rank| (rank, self.account(rank, id))).collect();
                let behind = |count: fn(&Account) -> u64| -> Ranks {
                    members.iter().filter(|(_, account)| account.map_or(0, count) < number).map(|it| it.0).collect()
                };
                Some(behind(|it| it.made)).filter(|ranks| !ranks.is_empty()).unwrap_or_else(|| behind(|it| it.begun))
            }
        };
        self.absentees.entry(need).or_insert(found).clone()
    }

    fn doing(&mut self, me: Rank) -> Doing {
        let Some(state) = self.state(me) else {
            let state = if self.states[me.index()].is_some() { Condition::Left } else { Condition::Silent };
            return Doing { state, ..Doing::default() };
        };
        let held_up = |wait: &'a Wait| {
            Some((wait, self.missing(me, &wait.need))).filter(|(_, ranks)| !ranks.is_empty() && !ranks.contains(me))
        };
        let certain = state.waits.iter().find(|wait| !matches!(wait.need, Need::Step(..)));
        let wait = state.waits.iter().find_map(held_up).or(certain.map(|wait| (wait, Ranks::default())));
        let (condition, detail, missing) = match (wait, &state.failure, &state.elsewhere) {
            (Some((wait, missing)), ..) => (Condition::Waiting, Some(&wait.what), missing),
            (_, Some(failure), _) => (Condition::Failed, Some(failure), Ranks::default()),
            (.., Some(wait)) => (Condition::Elsewhere, Some(wait), Ranks::default()),
            _ => (Condition::Running, None, Ranks::default()),
        };
        let used = state.accounts.iter().filter(|account| !account.recent.is_empty());
        let calls = used.map(|account| (account.members.clone(), account.recent.clone())).collect();
        Doing { state: condition, detail: detail.cloned(), missing, calls }
    }
}

impl Status {
    /// `place` gives a rank's host and process. With `brief`, ranks that wait are not told apart by their earlier calls.
    pub(super) fn new(census: &Census, size: usize, brief: bool, place: impl Fn(Rank) -> String) -> Self {
        let mut analysis = Analysis { states: vec![None; size], absentees: BTreeMap::new() };
        for (state, (ranks, waited)) in &census.0 {
            for rank in ranks.iter().take_while(|rank| rank.index() < size) {
                analysis.states[rank.index()] = Some((state.as_ref(), waited.as_secs_f64()));
            }
        }
        // Ranks in one state do the same, unless it waits for a single rank. A list of missing ranks can be as long
        // as the world, so working it out for each would take the square of that.
        let (mut runs, mut run_of) = (Vec::<Vec<_>>::new(), BTreeMap::new());
        let is_personal = |wait: &Wait| matches!(wait.need, Need::Rank(_) | Need::Call(..));
        for rank in Rank::all(size) {
            let shared = analysis.state(rank).filter(|state| !state.waits.iter().any(is_personal));
            let run = shared.map_or(runs.len(), |state| *run_of.entry(std::ptr::from_ref(state)).or_insert(runs.len()));
            runs.resize_with(runs.len().max(run + 1), Vec::new);
            runs[run].push(rank);
        }
        let mut alike = BTreeMap::<_, (Vec<_>, f64)>::new();
        for run in runs {
            let mut doing = analysis.doing(run[0]);
            doing.calls.retain(|_| !brief || doing.state != Condition::Waiting);
            let waited = analysis.states[run[0].index()].filter(|_| doing.state == Condition::Waiting);
            let (ranks, seconds) = alike.entry(doing).or_default();
            ranks.extend(run);
            *seconds = seconds.max(waited.map_or(0.0, |(_, seconds)| seconds));
        }
        let group = |(doing, (ranks, seconds)): (_, (Vec<_>, _))| Group {
            first: place(ranks[0]),
            ranks: ranks.into_iter().collect(),
            seconds,
            doing,
        };
        let mut status = Self { size, first: place(Rank(0)), groups: alike.into_iter().map(group).collect() };
        let culprits = status.culprits();
        status.groups.sort_by_cached_key(|group| {
            let is_bystander = !group.ranks.iter().any(|rank| culprits.contains(rank));
            (is_bystander, group.doing.state != Condition::Waiting, group.ranks.clone())
        });
        status
    }

    fn union(&self, part: impl Fn(&Group) -> Option<&Ranks>) -> Ranks {
        let distinct: std::collections::BTreeSet<_> = self.groups.iter().filter_map(part).collect();
        distinct.into_iter().flat_map(Ranks::iter).collect()
    }

    /// The ranks that are waited for, and do not themselves wait for a known rank.
    pub fn culprits(&self) -> Ranks {
        let held = self.union(|group| (!group.doing.missing.is_empty()).then_some(&group.ranks));
        self.union(|group| Some(&group.doing.missing)).iter().filter(|&rank| !held.contains(rank)).collect()
    }

    /// One sentence on the whole.
    pub fn summary(&self) -> String {
        let (culprits, missing) = (self.culprits(), self.union(|group| Some(&group.doing.missing)));
        let waiting = self.union(|group| (group.doing.state == Condition::Waiting).then_some(&group.ranks));
        let seconds = self.groups.iter().map(|group| group.seconds).fold(0.0, f64::max);
        let world = format!("the world of {} ranks whose first is at {}", self.size, self.first);
        match (waiting.is_empty(), culprits.is_empty(), missing.is_empty()) {
            (true, ..) => format!("{world} has no long wait"),
            (_, false, _) => format!("{world} has waited {seconds:.1} s for {culprits}"),
            (.., false) => format!("in {world}, {missing} have waited {seconds:.1} s for each other"),
            _ => format!("in {world}, a wait of {waiting} has lasted {seconds:.1} s"),
        }
    }

    /// A number that stands for who does what, whatever the times and the calls so far.
    pub(super) fn outline(&self) -> u64 {
        let parts =
            self.groups.iter().map(|Group { ranks, doing, .. }| (ranks, doing.state, &doing.detail, &doing.missing));
        digest(&parts.collect::<Vec<_>>())
    }

    /// The report on a stall.
    pub fn stall(&self) -> String {
        let mut text = format!("stall: {}", self.summary());
        for group in self.groups.iter().take(LINES) {
            _ = write!(text, "\n  {group}");
            for (members, calls) in group.doing.calls.iter().take(4) {
                calls.last().iter().for_each(|call| _ = write!(text, "\n    last call{}: {call}", self.among(members)));
            }
        }
        let rest: usize = self.groups.iter().skip(LINES).map(|group| group.ranks.len()).sum();
        let rest = if rest > 0 { format!(" the other {rest} ranks and") } else { String::new() };
        text + &format!(
            "\n  The waits go on. `farside status` shows{rest} recent calls; FARSIDE_STALL_TIMEOUT times this report."
        )
    }

    fn among(&self, members: &Ranks) -> String {
        if members.len() == self.size { String::new() } else { format!(" in the team of {members}") }
    }
}

/// All of it, with the recent calls.
impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.summary())?;
        for group in &self.groups {
            write!(f, "\n  {group}")?;
            for (members, calls) in &group.doing.calls {
                write!(f, "\n    recent calls{}:", self.among(members))?;
                calls.iter().try_for_each(|call| write!(f, "\n      {call}"))?;
            }
        }
        Ok(())
    }
}

impl std::fmt::Display for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Doing { state, missing, .. }, detail) = (&self.doing, self.doing.detail.as_deref().unwrap_or_default());
        write!(f, "{} ({}{}): ", self.ranks, if self.ranks.len() > 1 { "the first at " } else { "" }, self.first)?;
        match state {
            Condition::Silent => write!(f, "no answer: stopped, swapped out or cut off"),
            Condition::Left => write!(f, "left the world, or exited"),
            Condition::Failed => write!(f, "failed: {detail}"),
            Condition::Running => write!(f, "running, in no wait of farside's"),
            Condition::Elsewhere => write!(f, "waiting {detail}"),
            Condition::Waiting => write!(f, "waiting {:.1} s {detail}", self.seconds),
        }?;
        if missing.is_empty() { Ok(()) } else { write!(f, "; missing: {missing}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_other_rank_of_131072_is_found_missing() {
        const SIZE: usize = 131_072;
        let [even, odd] = [0, 1].map(|first| Rank::all(SIZE).skip(first).step_by(2).collect::<Ranks>());
        let wait = Wait { what: "in a barrier".into(), need: Need::Meeting(Rank::all(SIZE).collect()) };
        let states = [(vec![wait], &even), (Vec::new(), &odd)];
        let entries = states
            .map(|(waits, ranks)| (Some(State { waits, ..State::default() }), (ranks.clone(), Default::default())));
        let status = Status::new(&Census(entries.into()), SIZE, true, |rank| rank.to_string());
        let groups: Vec<_> =
            status.groups.iter().map(|group| (&group.ranks, &*group.first, group.doing.state)).collect();
        assert!(
            groups == [(&odd, "1", Condition::Running), (&even, "0", Condition::Waiting)] && status.culprits() == odd
        );
    }
}
