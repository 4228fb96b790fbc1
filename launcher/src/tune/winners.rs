//! From the times of all plans to the few rows that are worth having.

use farside::collective::Kind;
use farside::collective::cost::Advice;
use farside::collective::tuning::table::{Row, link_name};
use farside::settings::show_bytes;

use super::Survey;
use crate::bench;

/// What a change of plan, and each size with another plan than the built-in one, must gain, as logarithms of time.
/// They keep noise out of the table: a plan must win by 35% at one size alone, or by 10% at six in a row.
const CHANGE: f64 = 0.125;
const MARGIN: f64 = 0.05;

/// The time of each of a survey's plans on one size.
pub struct Timed {
    kind: Kind,
    bytes: usize,
    times: Vec<f64>,
}

impl Timed {
    pub fn of(row: &bench::Row) -> Option<Self> {
        let kind = Kind::ALL.into_iter().find(|kind| kind.name() == bench::name(row.collective))?;
        Some(Self { kind, bytes: row.bytes, times: row.cells.iter().map(|cell| cell.microseconds).collect() })
    }
}

/// The rows for a run of `ranks`, and what they gain in words.
pub fn choose(survey: &Survey, ranks: usize, cases: &[Timed]) -> (Vec<Row>, String) {
    let (mut rows, mut summary) = (Vec::new(), format!("{ranks} ranks on {}:", link_name(Some(survey.link))));
    for cases in cases.chunk_by(|a, b| a.kind == b.kind) {
        let (kind, name) = (cases[0].kind, cases[0].kind.name());
        // A plan that the collective lacks was timed as another, and could win only by noise.
        let time = |(plan, &time): (&Advice, &f64)| match plan.algorithm {
            Some(algorithm) if !algorithm.serves(kind, ranks) => f64::INFINITY,
            _ => time,
        };
        let times: Vec<Vec<_>> =
            cases.iter().map(|case| survey.plans.iter().zip(&case.times).map(time).collect()).collect();
        let (winners, mut at, rows_before) = (best_path(&times), 0, rows.len());
        let mut add = |from, advice| rows.push(Row { link: Some(survey.link), ranks: Some(ranks), kind, from, advice });
        for run in winners.chunk_by(|a, b| a == b) {
            let (plan, first, last) = (run[0], at, at + run.len() - 1);
            at += run.len();
            if plan != 0 || first != 0 {
                // Between two sizes that were timed, the change comes half way.
                add(if first == 0 { 0 } else { cases[first].bytes / 4 * 3 }, survey.plans[plan]);
            }
            if plan != 0 {
                let gain =
                    (first..=last).map(|at| (times[at][0] / times[at][plan]).ln()).sum::<f64>() / run.len() as f64;
                let [from, to] = [first, last].map(|at| show_bytes(cases[at].bytes));
                let sizes = if first == last { from } else { format!("{from} to {to}") };
                summary += &format!("\n  {name:<14} {sizes}: {}, {:.2} times as fast", survey.plans[plan], gain.exp());
                if at == cases.len() {
                    add(cases[last].bytes / 2 * 3, Advice::default());
                }
            }
        }
        if rows.len() == rows_before {
            summary += &format!("\n  {name:<14} the built-in choice is best");
        }
    }
    (rows, summary)
}

/// For each size, the plan to use, given the times of all. Plan 0 is the built-in choice, which holds beyond both ends.
fn best_path(times: &[Vec<f64>]) -> Vec<usize> {
    let cheapest = |paths: &[(f64, Vec<usize>)], next: usize| {
        let extended = paths
            .iter()
            .map(|(cost, path)| (cost + if *path.last().unwrap_or(&0) == next { 0.0 } else { CHANGE }, path));
        extended.min_by(|a, b| a.0.total_cmp(&b.0)).map_or((0.0, Vec::new()), |(cost, path)| (cost, path.clone()))
    };
    let mut paths = vec![(0.0, Vec::new())];
    for times in times {
        let extend = |(plan, time): (usize, &f64)| {
            let (cost, path) = cheapest(&paths, plan);
            (cost + time.max(1e-6).ln() + if plan == 0 { 0.0 } else { MARGIN }, [path, vec![plan]].concat())
        };
        paths = times.iter().enumerate().map(extend).collect();
    }
    cheapest(&paths, 0).1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lasting_gain_or_a_large_one_counts_and_noise_does_not() {
        let path = |others: &[f64]| best_path(&others.iter().map(|&time| vec![1.0, 9.0, time]).collect::<Vec<_>>());
        assert_eq!(path(&[0.97, 1.1, 0.8, 1.05, 0.96]), [0; 5]);
        assert_eq!(path(&[1.2, 0.5, 1.2]), [0, 2, 0]);
        assert_eq!(path(&[1.3, 0.8, 0.85, 1.02, 0.8, 1.3]), [0, 2, 2, 2, 2, 0]);
    }

    #[test]
    fn a_winner_holds_only_where_it_was_timed_and_is_a_plan_of_its_collective() {
        use Kind::*;
        let case = |(kind, bytes, time)| Timed { kind, bytes, times: vec![2.0, time] };
        let plans = vec![Advice::default(), "two-hop".parse().unwrap()];
        let survey = Survey { link: farside::collective::cost::Fabric::Cpu, cases: 4, plans };
        let cases = [(AllGather, 256, 0.1), (Reduce, 256, 3.0), (Reduce, 512, 1.0), (Reduce, 1024, 1.0)];
        let (rows, summary) = choose(&survey, 2, &cases.map(case));
        let rows: Vec<_> = rows.iter().map(|row| format!("{} {} {}", row.kind.name(), row.from, row.advice)).collect();
        assert_eq!(rows, ["reduce 384 two-hop", "reduce 1536 auto"]);
        assert!(summary.ends_with("512 B to 1 KiB: two-hop, 2.00 times as fast"), "{summary}");
    }
}
