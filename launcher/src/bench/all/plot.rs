//! The results as one picture: all-reduce by size, and every cell's speed-up over its peer.

use std::collections::BTreeMap;

use farside::settings::show_bytes;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::results::{Results, Row, geometric_mean, peers};
use super::table::show_time;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

const OURS: RGBColor = RGBColor(0x1f, 0x6f, 0xd0);
const PEER: RGBColor = RGBColor(0xe0, 0x7b, 0x1a);
const SLOWER: RGBColor = RGBColor(0xcf, 0x2e, 0x3c);
const INK: RGBColor = RGBColor(0x24, 0x29, 0x2f);
const FAINT: RGBColor = RGBColor(0x6e, 0x77, 0x81);
const GRID: RGBColor = RGBColor(0xe6, 0xe9, 0xed);
/// The speed-ups that the axis spans. Cells beyond are drawn at its ends.
const SPAN: (f64, f64) = (0.25, 32.0);

/// A style for text whose middle is at the height where it is drawn.
fn font(size: u32, colour: &RGBColor, side: HPos) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(colour).pos(Pos::new(side, VPos::Center))
}

fn bold(size: u32, colour: &RGBColor, side: HPos) -> TextStyle<'static> {
    ("sans-serif", size, FontStyle::Bold).into_font().color(colour).pos(Pos::new(side, VPos::Center))
}

fn titled<'a>(area: &Area<'a>, title: &str, detail: &str) -> Result<Area<'a>, DrawingAreaErrorKind<std::io::Error>> {
    area.draw_text(title, &bold(20, &INK, HPos::Left), (16, 22))?;
    area.draw_text(detail, &font(15, &FAINT, HPos::Left), (16, 43))?;
    Ok(area.margin(60, 8, 8, 16))
}

/// An SVG file's text.
pub fn draw(results: &Results) -> Result<String, impl std::error::Error> {
    let mut groups = results.groups();
    let curve = groups.iter().map(|(name, rows)| (name.clone(), all_reduces(rows))).filter(|(_, rows)| rows.len() > 1);
    // The first group with a peer, and on a GPU the one in a graph.
    let curve = curve.min_by_key(|(_, rows)| (rows[0].peer.is_none(), rows[0].variant != "graph"));
    groups.retain(|(_, rows)| rows.iter().any(|row| row.peer.is_some()));
    let widths = [if curve.is_some() { 420 } else { 0 }, if groups.is_empty() { 0 } else { 680 }];
    let (mut text, height) = (String::new(), 110 + 27 * groups.len().max(10) as u32);
    let drawn = (|| {
        let size = (widths.iter().sum::<u32>().max(420), height + 8 + 18 * results.about.len() as u32);
        let root = SVGBackend::with_string(&mut text, size).into_drawing_area();
        root.fill(&WHITE)?;
        let (panels, notes) = root.split_vertically(height);
        let (left, right) = panels.split_horizontally(widths[0]);
        curve.iter().try_for_each(|(name, rows)| by_size(&left, name, rows))?;
        if !groups.is_empty() {
            speed_ups(&right, &groups)?;
        }
        for (line, about) in (0..).zip(&results.about) {
            notes.draw_text(about, &font(14, &FAINT, HPos::Left), (16, 8 + 18 * line))?;
        }
        root.present()
    })();
    drawn.map(|()| text)
}

/// The all-reduces at whole powers of two, on the most ranks.
fn all_reduces<'a>(rows: &[&'a Row]) -> Vec<&'a Row> {
    let rows = rows.iter().filter(|row| row.call == "all-reduce" && row.bytes.is_power_of_two());
    let most = rows.clone().map(|row| row.ranks).max();
    let by_size = rows.rev().filter(|row| Some(row.ranks) == most).map(|&row| (row.bytes, row));
    BTreeMap::from_iter(by_size).into_values().collect()
}

fn by_size(area: &Area, name: &str, rows: &[&Row]) -> Drawn {
    let area =
        titled(area, "All-reduce: time of a call", &format!("{name}, {} ranks; lower is better", rows[0].ranks))?;
    let points = |time: fn(&Row) -> Option<f64>| {
        Vec::from_iter(rows.iter().filter_map(|row| Some(((row.bytes as f64).log2(), time(row)?.log10()))))
    };
    let lines = [
        (peers(rows), PEER, points(|row| Some(row.peer.as_ref()?.1))),
        ("farside".into(), OURS, points(|row| Some(row.farside))),
        ("floor".into(), FAINT, points(|row| row.floor)),
    ];
    let times = || lines.iter().flat_map(|line| &line.2).map(|point| point.1);
    let (low, high) = (times().fold(f64::MAX, f64::min).floor(), times().fold(f64::MIN, f64::max).floor() + 1.0);
    let (first, last) = (rows[0].bytes.ilog2(), rows[rows.len() - 1].bytes.ilog2());
    let mut chart = ChartBuilder::on(&area)
        .x_label_area_size(28)
        .y_label_area_size(58)
        .build_cartesian_2d(f64::from(first) - 0.5..f64::from(last) + 0.5, low..high)?;
    let (left, right) = (chart.x_range().start, chart.x_range().end);
    for power in (low as i32..=high as i32).map(f64::from) {
        chart.draw_series([PathElement::new([(left, power), (right, power)], GRID)])?;
        let time = show_time(10f64.powf(power)).replace(".00", "").replace(".0", "");
        chart
            .draw_series([EmptyElement::at((left, power)) + Text::new(time, (-8, 0), font(15, &FAINT, HPos::Right))])?;
    }
    for power in (first..=last).step_by((last - first).div_ceil(4) as usize) {
        let label = Text::new(show_bytes(1 << power), (0, 16), font(15, &FAINT, HPos::Center));
        chart
            .draw_series([EmptyElement::at((power.into(), low)) + PathElement::new([(0, 0), (0, 5)], FAINT) + label])?;
    }
    for (name, colour, points) in lines.into_iter().filter(|line| !line.2.is_empty()) {
        let (style, radius) = if colour == FAINT { (colour.stroke_width(1), 0) } else { (colour.stroke_width(2), 3) };
        let series = chart.draw_series(LineSeries::new(points, style.filled()).point_size(radius))?;
        series.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font(("sans-serif", 16, &INK)).draw()
}

fn speed_ups(area: &Area, groups: &[(String, Vec<&Row>)]) -> Drawn {
    let detail = "A dot is one call at one size; the bar is their geometric mean";
    let area = titled(area, "Speed-up over the peer", detail)?;
    let bottom = -(groups.len() as f64);
    let mut chart = ChartBuilder::on(&area)
        .margin_right(44)
        .x_label_area_size(28)
        .y_label_area_size(315)
        .build_cartesian_2d(SPAN.0.log2()..SPAN.1.log2(), bottom..0.0)?;
    let (left, right) = (chart.x_range().start, chart.x_range().end);
    for power in (left as i32 + 1..=right as i32).map(f64::from) {
        let label = Text::new(format!("{}×", power.exp2()), (0, 16), font(15, &FAINT, HPos::Center));
        chart.draw_series([PathElement::new(
            [(power, bottom), (power, 0.0)],
            if power == 0.0 { FAINT } else { GRID },
        )])?;
        chart.draw_series([EmptyElement::at((power, bottom)) + label])?;
    }
    let (mut random, place) = (fastrand::Rng::with_seed(1), |speed_up: f64| speed_up.log2().clamp(left, right));
    for (line, (name, rows)) in (0..).zip(groups) {
        let (middle, speed_ups) = (-0.5 - f64::from(line), || rows.iter().filter_map(|row| row.speed_up()));
        let colour = |speed_up| if speed_up < 1.0 { SLOWER } else { OURS }.mix(0.4).filled();
        let dot = |speed_up| Circle::new((place(speed_up), middle + 0.5 * (random.f64() - 0.5)), 2, colour(speed_up));
        chart.draw_series(speed_ups().map(dot))?;
        let mean = geometric_mean(speed_ups()).unwrap_or(1.0);
        chart.draw_series([
            EmptyElement::at((place(mean), middle)) + Rectangle::new([(-1, -10), (2, 10)], INK.filled())
        ])?;
        let names = Text::new(name.clone(), (-307, 0), font(15, &INK, HPos::Left));
        let peers = Text::new(format!("vs {}", peers(rows)), (-4, 0), font(14, &FAINT, HPos::Right));
        chart.draw_series([EmptyElement::at((left, middle)) + names + peers])?;
        let mean = Text::new(format!("{mean:.1}×"), (44, 0), bold(16, &INK, HPos::Right));
        chart.draw_series([EmptyElement::at((right, middle)) + mean])?;
    }
    Ok(())
}
