//! The charts of the performance page, as SVG.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use crate::dca::Sweep;

const THEIRS: RGBColor = RGBColor(0x9a, 0xa5, 0xb1);
const OURS: RGBColor = RGBColor(0xc2, 0x41, 0x0c);
const FONT: (&str, u32) = ("sans-serif", 15);

fn swatch(colour: RGBColor) -> impl Fn((i32, i32)) -> Rectangle<(i32, i32)> {
    move |(x, y)| Rectangle::new([(x, y - 5), (x + 18, y + 5)], colour.filled())
}

/// Our instructions over the C provider's, a bar for each row.
pub fn bars(path: &Path, names: &[String], theirs: &[f64], ours: &[f64]) -> Result<()> {
    let rows = names.len();
    let area = SVGBackend::new(path, (760, 24 * rows as u32 + 70)).into_drawing_area();
    area.fill(&WHITE)?;
    let longest = theirs.iter().copied().fold(0.0, f64::max);
    let mut chart = ChartBuilder::on(&area)
        .margin(10)
        .x_label_area_size(45)
        .y_label_area_size(200)
        .build_cartesian_2d(0.0..longest * 1.05, (0..rows - 1).into_segmented())?;
    let name = |place: &SegmentValue<usize>| match place {
        SegmentValue::CenterOf(from_bottom) => names[rows - 1 - from_bottom].clone(),
        _ => String::new(),
    };
    chart
        .configure_mesh()
        .disable_y_mesh()
        .max_light_lines(1)
        .light_line_style(TRANSPARENT)
        .label_style(FONT)
        .y_labels(rows)
        .y_label_formatter(&name)
        .x_label_formatter(&|count| format!("{count:.0}"))
        .x_desc("x86-64 instructions for each request or completion")
        .draw()?;
    for (label, counts, colour) in [("C libhns 65", theirs, THEIRS), ("ours", ours, OURS)] {
        let bar = |(row, &count): (usize, &f64)| {
            let corners = [
                (0.0, SegmentValue::Exact(rows - 1 - row)),
                (count, SegmentValue::Exact(rows - row)),
            ];
            let mut bar = Rectangle::new(corners, colour.filled());
            bar.set_margin(4, 4, 0, 0);
            bar
        };
        chart
            .draw_series(counts.iter().enumerate().map(bar))?
            .label(label)
            .legend(swatch(colour));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::LowerRight)
        .label_font(FONT)
        .draw()?;
    Ok(area.present()?)
}

/// Memory against the number of QPs, on logarithmic axes.
pub fn memory(path: &Path, sweeps: &[Sweep]) -> Result<()> {
    let area = SVGBackend::new(path, (760, 440)).into_drawing_area();
    area.fill(&WHITE)?;
    let (first, last) = (&sweeps[0], &sweeps[sweeps.len() - 1]);
    let qps = (first.qps as f64..last.qps as f64).log_scale().base(2.0);
    let mut chart = ChartBuilder::on(&area)
        .margin(10)
        .margin_right(30)
        .x_label_area_size(45)
        .y_label_area_size(65)
        .build_cartesian_2d(qps, (1.0..last.ordinary.with_driver * 2.0).log_scale())?;
    let whole = |figure: &f64| format!("{figure:.0}");
    chart
        .configure_mesh()
        .max_light_lines(1)
        .light_line_style(TRANSPARENT)
        .label_style(FONT)
        .x_label_formatter(&whole)
        .y_label_formatter(&whole)
        .x_desc("QPs")
        .y_desc("peak memory growth, MiB")
        .draw()?;
    let mut line = |label: &str, colour: RGBColor, figure: fn(&Sweep) -> f64| -> Result<()> {
        let points = sweeps.iter().map(|sweep| (sweep.qps as f64, figure(sweep)));
        chart
            .draw_series(LineSeries::new(points, colour.stroke_width(3)))?
            .label(label)
            .legend(swatch(colour));
        Ok(())
    };
    line(
        "ordinary QPs, process and driver",
        RGBColor(0x3e, 0x4c, 0x59),
        |sweep| sweep.ordinary.with_driver,
    )?;
    line("ordinary QPs, process", THEIRS, |sweep| {
        sweep.ordinary.process
    })?;
    line(
        "DCA, process and driver",
        RGBColor(0xf5, 0xa5, 0x6b),
        |sweep| sweep.dca.with_driver,
    )?;
    line("DCA, process", OURS, |sweep| sweep.dca.process)?;
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(FONT)
        .draw()?;
    Ok(area.present()?)
}
