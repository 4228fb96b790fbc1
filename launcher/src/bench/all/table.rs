//! The results as Markdown, aligned so that it also reads on a terminal.

use super::results::{Results, Row, geometric_mean, peers};

/// A time in microseconds, to three digits.
pub fn show_time(microseconds: f64) -> String {
    let units = [(1e6, "s"), (1e3, "ms"), (1.0, "µs")];
    let (scale, unit) = units.into_iter().find(|unit| microseconds >= unit.0).unwrap_or((1e-3, "ns"));
    let value = microseconds / scale;
    format!("{value:.*} {unit}", usize::from(value < 100.0) + usize::from(value < 10.0))
}

fn ratio(value: Option<f64>) -> String {
    value.map(|value| format!("{value:.2}")).unwrap_or_default()
}

/// The first `texts` columns are aligned to the left.
fn table<const N: usize>(heading: [&str; N], texts: usize, rows: impl Iterator<Item = [String; N]>) -> String {
    let mut lines = Vec::from_iter([heading.map(String::from)].into_iter().chain(rows));
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).fold(3, usize::max);
    let widths: [_; N] = std::array::from_fn(width);
    lines.insert(1, std::array::from_fn(|i| "-".repeat(widths[i] - 1) + if i < texts { "-" } else { ":" }));
    let cell = |(i, cell): (usize, &String)| match widths[i] {
        width if i < texts => format!("| {cell:<width$} "),
        width => format!("| {cell:>width$} "),
    };
    lines.iter().map(|line| line.iter().enumerate().map(cell).collect::<String>() + "|\n").collect()
}

fn cells<'a>(rows: impl Iterator<Item = &'a Row>) -> String {
    let line = |row: &Row| {
        let time = |time: Option<f64>| time.map(show_time).unwrap_or_default();
        let ours = if row.wrong { "WRONG".into() } else { show_time(row.farside) };
        let (peer, target) = (time(row.peer.as_ref().map(|peer| peer.1)), row.peer.as_ref().map(|_| row.target));
        let [speed_up, target, distance] = [row.speed_up(), target, row.distance()].map(ratio);
        [row.group(), row.case.clone(), ours, peer, time(row.floor), speed_up, target, distance]
    };
    table(["part", "case", "farside", "peer", "floor", "speed-up", "target", "distance"], 2, rows.map(line))
}

/// The means, the `worst` cells by distance from their targets, and what did not run.
pub fn summary(results: &Results, worst: usize) -> String {
    let mut text: String = results.about.iter().map(|line| format!("- {line}\n")).collect();
    let line = |(name, rows): (String, Vec<&Row>)| {
        let speed_ups = || rows.iter().filter_map(|row| row.speed_up());
        let distances = || rows.iter().filter_map(|row| row.distance());
        let target = geometric_mean(rows.iter().filter(|row| row.peer.is_some()).map(|row| row.target));
        let over_floor = geometric_mean(rows.iter().filter_map(|row| Some(row.farside / row.floor?)));
        let [mean, target, least, over_floor] =
            [geometric_mean(speed_ups()), target, speed_ups().reduce(f64::min), over_floor].map(ratio);
        let met = format!("{} of {}", distances().filter(|&distance| distance <= 1.0).count(), distances().count());
        let slower = speed_ups().filter(|&speed_up| speed_up < 1.0).count().to_string();
        [name, peers(&rows), rows.len().to_string(), mean, target, least, slower, over_floor, met]
    };
    if !results.rows.is_empty() {
        let heading = ["part", "peer", "cells", "speed-up", "target", "least", "slower", "over floor", "met"];
        text += &format!("\n## Geometric means\n\n{}", table(heading, 2, results.groups().into_iter().map(line)));
    }
    let mut missed = Vec::from_iter(results.rows.iter().filter(|row| row.wrong || row.distance() > Some(1.0)));
    missed.sort_by(|a, b| {
        b.wrong.cmp(&a.wrong).then(b.distance().unwrap_or(0.0).total_cmp(&a.distance().unwrap_or(0.0)))
    });
    if !missed.is_empty() {
        let title = format!("Furthest from their targets: {} of {} that miss", worst.min(missed.len()), missed.len());
        text += &format!("\n## {title}\n\n{}", cells(missed.into_iter().take(worst)));
    }
    if !results.gaps.is_empty() {
        text += "\n## Not run\n\n";
    }
    for gap in &results.gaps {
        text += &format!("- {}{}: {}\n", if gap.failure { "FAILED: " } else { "" }, gap.what, gap.why);
    }
    text
}

pub fn everything(results: &Results) -> String {
    let rows = results.groups().into_iter().flat_map(|(_, rows)| rows);
    format!("# farside bench all\n\n{}\n## Every cell\n\n{}", summary(results, usize::MAX), cells(rows))
}
