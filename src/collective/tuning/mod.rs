//! Advice on the choice of plan, from `NCCL_ALGO` and `NCCL_PROTO`, a tuner plugin and a measured table, in that order.
//!
//! All three are asked once, when a communicator is made, and the answers kept by size. The team then takes its first
//! member's, so ranks that are advised differently still choose alike, and no call waits for a plugin.

mod plugin;
pub mod table;
mod variables;

pub use self::plugin::TUNER;
use serde::{Deserialize, Serialize};

use self::plugin::Tuner;
use self::table::{Table, link_name};
use self::variables::Variables;
use super::call::Kind;
use super::cost::{Advice, Choice};
use super::staging::Staging;
use super::tiers::{Cut, Pool};
use crate::Result;
use crate::world::Team;

/// The kinds that take advice, which come first in [`Kind::ALL`].
const KINDS: usize = Kind::Barrier as usize;
/// The most changes of advice that are looked for between two neighbouring sizes of the survey.
const CHANGES: usize = 4;

/// For each kind, the sizes of a block from which each piece of advice holds, in rising order. Empty without advice.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Rules(Vec<Vec<(usize, Advice)>>);

impl Rules {
    /// Asks this rank's advisers about `team`, which a plugin knows by `id`.
    pub fn gather(team: &Team, staging: &Staging, id: u64) -> Result<Self> {
        let (size, gpu) = (team.size(), team.world().place().gpu());
        let table = Table::load(gpu.map(|gpu| gpu.info()))?.map_or_else(Table::default, |(table, path)| {
            let own = table.only(staging.fabric, size);
            if team.rank().index() == 0 {
                let (path, link, rows) = (path.display(), link_name(Some(staging.fabric)), own.0.len());
                tracing::info!("rows of the tuning table {path} for {size} ranks on {link}: {rows}");
            }
            own
        });
        let (variables, tuner) = (Variables::read(), Tuner::start(team, staging, id)?);
        if size == 1 || (table.is_empty() && variables.is_empty() && tuner.is_none()) {
            return Ok(Self::default());
        }
        let survey = |kind: Kind| {
            let blocks = blocks_of(kind, size);
            let advise = |bytes: usize| {
                let plan = |advice| staging.plan(kind, bytes, false, variables.restrict(kind, advice));
                let plugged = tuner.as_ref().map_or(Advice::default(), |tuner| tuner.ask(kind, bytes * blocks, plan));
                let advice = variables.restrict(kind, plugged.or(table.at(kind, bytes * blocks)));
                Advice { algorithm: advice.algorithm.filter(|algorithm| algorithm.serves(kind, size)), ..advice }
            };
            let octaves =
                (0..40).flat_map(|power| [2usize << power, 3 << power]).filter(|size| size * blocks <= 1 << 40);
            let mut sizes: Vec<_> = octaves.chain(table.starts(kind).map(|start| start.div_ceil(blocks))).collect();
            sizes.sort_unstable();
            changes(&sizes, advise)
        };
        Ok(Self(Kind::ALL[..KINDS].iter().copied().map(survey).collect()))
    }

    /// The advice on blocks of `bytes`.
    #[inline]
    pub fn at(&self, kind: Kind, bytes: usize) -> Advice {
        let Some(rules) = self.0.get(kind as usize) else { return Advice::default() };
        rules[rules.partition_point(|rule| rule.0 <= bytes) - 1].1
    }

    /// Logs those of a team of `size`, by the larger buffer as tables do.
    pub fn log(&self, size: usize) {
        for (kind, rules) in Kind::ALL.iter().zip(&self.0).filter(|(_, rules)| rules[..] != [Default::default()]) {
            let blocks = blocks_of(*kind, size);
            let rules: Vec<_> =
                rules.iter().map(|(from, advice)| format!("from {} bytes {advice}", from * blocks)).collect();
            tracing::info!("{} is tuned: {}", kind.name(), rules.join("; "));
        }
    }
}

/// How many blocks the larger buffer has.
fn blocks_of(kind: Kind, size: usize) -> usize {
    kind.blocks(size, true).into_iter().fold(1, usize::max)
}

/// Where `advise` changes its answer, to the byte, as far as that shows at the rising `sizes`.
fn changes(sizes: &[usize], advise: impl Fn(usize) -> Advice) -> Vec<(usize, Advice)> {
    let (mut rules, mut known) = (vec![(0, advise(1))], 1);
    for &size in sizes.iter().filter(|&&size| size > 1) {
        let there = advise(size);
        for _ in 0..CHANGES {
            let (before, mut change) = (rules[rules.len() - 1].1, (size, there));
            if before == there || known == size {
                break;
            }
            while known + 1 < change.0 {
                let middle = known.midpoint(change.0);
                match advise(middle) {
                    advice if advice == before => known = middle,
                    advice => change = (middle, advice),
                }
            }
            known = change.0;
            rules.push(change);
        }
        known = size;
    }
    rules
}

impl Staging {
    /// How a collective of blocks of `bytes` is done under `advice`. `windowed` says whether a window plan is possible.
    #[inline]
    pub(super) fn plan(&self, kind: Kind, bytes: usize, windowed: bool, advice: Advice) -> Choice {
        match &self.pool {
            None => with_advised_blocks(self.planner.advised(kind, bytes, windowed, advice), advice),
            Some(pool) => pool.cut(kind, bytes, advice).choice,
        }
    }
}

impl Pool {
    /// How a collective of blocks of `bytes` is cut for tiers under `advice`.
    pub(super) fn cut(&self, kind: Kind, bytes: usize, advice: Advice) -> Cut {
        let cut = self.sizes.advised(advice).cut(&self.tiers, kind, bytes);
        Cut { choice: with_advised_blocks(cut.choice, advice), ..cut }
    }
}

#[inline]
fn with_advised_blocks(choice: Choice, advice: Advice) -> Choice {
    // Packets are cut so that each block has one round.
    let most = advice.blocks.filter(|_| !choice.packets).map_or(usize::MAX, usize::from);
    Choice { blocks: choice.blocks.min(most), ..choice }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blocks(count: usize) -> Advice {
        Advice { blocks: Some(count as u8), ..Advice::default() }
    }

    #[test]
    fn thresholds_are_found_to_the_byte() {
        let advise = |bytes| blocks([5, 1000, 1001, 1400].iter().filter(|&&start| bytes >= start).count());
        let found = changes(&[0, 2, 2, 999, 2000, 1 << 40], advise);
        assert_eq!(found, [(0, 0), (5, 1), (1000, 2), (1001, 3), (1400, 4)].map(|(from, count)| (from, blocks(count))));
    }

    #[test]
    fn an_adviser_that_never_repeats_itself_gives_few_rules_in_order() {
        let calls = std::cell::Cell::new(0);
        let found = changes(&[2, 2, 3, 1 << 20, 1 << 40], |_| blocks(calls.replace(calls.get() + 1)));
        assert!(found.len() <= 1 + 5 * CHANGES && found.is_sorted_by(|a, b| a.0 < b.0), "{found:?}");
    }
}
