//! One test's times by size, as an SVG plot.

use std::fs;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use ucs::config::Size;

use super::Measured;
use crate::meter::Summary;

const PIXELS: (u32, u32) = (800, 460);
/// More than the mean of the labels, in whatever font the viewer has.
const LETTER_WIDTH: i32 = 7;
const FONT: &str = "sans-serif";
// Told apart with any colour vision.
const FERRUX: RGBColor = RGBColor(213, 94, 0);
const UCX: RGBColor = RGBColor(0, 114, 178);
const GREY: RGBColor = RGBColor(110, 110, 110);
const GRID: RGBColor = RGBColor(228, 228, 228);

/// Writes one file for each transport and test. Logarithmic axes have no place for size 0.
pub fn write_all(folder: &Path, rows: &[Measured]) -> Result<()> {
    let series = |a: &Measured, b: &Measured| {
        (&a.row.transport, a.row.test) == (&b.row.transport, b.row.test)
    };
    for rows in rows.chunk_by(series) {
        let mut rows = Vec::from_iter(rows.iter().filter(|it| it.row.size > 0));
        rows.sort_by_key(|it| it.row.size);
        if let Some(Measured { row, .. }) = rows.first() {
            let file = folder.join(format!("{}-{}.svg", row.transport, row.test.name()));
            fs::write(&file, draw(&rows)?)
                .with_context(|| format!("cannot write {}", file.display()))?;
        }
    }
    Ok(())
}

fn span(values: impl Iterator<Item = f64>) -> Range<f64> {
    let Summary { min, max, .. } = Summary::of(values);
    min..max
}

fn draw(rows: &[&Measured]) -> Result<String> {
    let first = &rows[0].row;
    let latency = first.test.is_ping_pong();
    let x = |it: &Measured| (it.row.size as f64).log2();
    let y = |it: &Measured, time: f64| match latency {
        true => time,
        false => it.row.size as f64 / time * 1e6 / f64::from(1 << 20),
    };
    let line = |pick: fn(&Measured) -> Option<Summary>| {
        Vec::from_iter(
            rows.iter()
                .filter_map(|it| Some((x(it), y(it, pick(it)?.median)))),
        )
    };
    let lines = [
        ("Ferrux", FERRUX, 3, line(|it| Some(it.ferrux_us))),
        ("UCX", UCX, 3, line(|it| Some(it.ucx_us))),
        ("Bare loop", GREY, 1, line(|it| it.bare_us)),
    ];
    let across = span(rows.iter().map(|it| x(it)));
    let up = span(lines.iter().flat_map(|line| &line.3).map(|point| point.1));
    let (bottom, top) = (up.start / 2.0, up.end * 1.5);
    let (caption, unit) = match latency {
        true => ("latency, lower is better", "µs one way"),
        false => ("bandwidth, higher is better", "MiB/s"),
    };

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, PIXELS).into_drawing_area();
    area.fill(&WHITE)?;
    let caption = format!("{} over {}: {caption}", first.test.name(), first.transport);
    let mut chart = ChartBuilder::on(&area)
        .caption(caption, (FONT, 22))
        .margin(14)
        .margin_right(28)
        .x_label_area_size(44)
        .y_label_area_size(70)
        .build_cartesian_2d(
            across.start - 0.25..across.end + 0.25,
            (bottom..top).log_scale(),
        )?;
    chart
        .configure_mesh()
        .x_labels((across.end - across.start + 1.0).min(14.0) as usize)
        .x_label_formatter(&|power| Size(power.exp2().round() as usize).to_string())
        .y_label_formatter(&|value| (*value as f32).to_string())
        .x_desc("Message size in bytes")
        .y_desc(unit)
        .label_style((FONT, 16))
        .bold_line_style(GRID)
        .light_line_style(TRANSPARENT)
        .draw()?;

    for (count, run) in rows.chunk_by(|a, b| a.protocol == b.protocol).enumerate() {
        let Some(name) = &run[0].protocol else {
            continue;
        };
        let at = x(run[0]);
        if count > 0 {
            let mark = [(at, bottom), (at, top)];
            chart.draw_series(DashedLineSeries::new(mark, 4, 4, FERRUX.mix(0.6).into()))?;
        }
        let style = TextStyle::from((FONT, 15))
            .color(&FERRUX)
            .pos(Pos::new(HPos::Left, VPos::Bottom));
        // A late change has its name end at the edge.
        let room = PIXELS.0 as i32 - chart.backend_coord(&(at, bottom)).0;
        let indent = (room - LETTER_WIDTH * name.len() as i32).min(5);
        // Neighbours take different heights, as they can be close.
        let label = Text::new(name.clone(), (indent, -4 - 14 * (count as i32 % 2)), style);
        chart.draw_series([EmptyElement::at((at, bottom)) + label])?;
    }
    for (name, colour, width, points) in lines.into_iter().filter(|line| !line.3.is_empty()) {
        let style = colour.stroke_width(width);
        chart
            .draw_series(LineSeries::new(points, style.filled()).point_size(width))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font((FONT, 17))
        .background_style(WHITE)
        .draw()?;
    area.present()?;
    drop((chart, area));
    Ok(svg)
}
