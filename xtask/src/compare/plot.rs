//! The sweep as one small SVG image.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::combinators::WithKeyPoints;
use plotters::prelude::*;

use super::report;

const PANEL_SIZE: (u32, u32) = (440, 280);

/// The colours also differ for the colour-blind.
const LINES: [(&str, RGBColor); 2] =
    [("UCX", RGBColor(213, 94, 0)), ("ucx-rs", RGBColor(0, 114, 178))];

pub(super) struct Panel {
    pub title: String,
    /// Each size, with UCX's figure and ours. All are above zero, since the axes are logarithmic.
    pub points: Vec<(u64, [f64; 2])>,
}

/// Lays the panels out two to a row.
pub(super) fn draw(panels: &[Panel]) -> Result<String> {
    let (mut text, rows) = (String::new(), panels.len().div_ceil(2));
    {
        let size = (2 * PANEL_SIZE.0, rows as u32 * PANEL_SIZE.1);
        let image = SVGBackend::with_string(&mut text, size).into_drawing_area();
        // A page with a dark theme would hide the black text.
        image.fill(&WHITE)?;
        let areas = image.split_evenly((rows, 2));
        panels.iter().zip(&areas).try_for_each(|(panel, area)| draw_panel(panel, area))?;
        image.present()?;
    }
    Ok(text)
}

fn draw_panel(panel: &Panel, area: &DrawingArea<SVGBackend<'_>, Shift>) -> Result<()> {
    let all = || panel.points.iter();
    let sizes = span(all().map(|point| (point.0 as f64).log2()));
    let figures = span(all().flat_map(|point| point.1.map(f64::log10)));
    let mut chart = ChartBuilder::on(area)
        .caption(&panel.title, ("sans-serif", 18))
        .margin(14)
        .x_label_area_size(20)
        .y_label_area_size(48)
        .build_cartesian_2d(
            axis(2.0, sizes, (sizes[1] - sizes[0]) as usize / 7 + 1),
            axis(10.0, figures, 1),
        )?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.12))
        .label_style(("sans-serif", 14))
        .x_label_formatter(&|&size| report::size(size as u64))
        .y_label_formatter(&f64::to_string)
        .draw()?;
    for (index, (name, colour)) in LINES.into_iter().enumerate() {
        let points = panel.points.iter().map(|(size, pair)| (*size as f64, pair[index]));
        let style = colour.stroke_width(2);
        chart
            .draw_series(LineSeries::new(points, style))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    Ok(legend.position(SeriesLabelPosition::UpperLeft).label_font(("sans-serif", 14)).draw()?)
}

/// A logarithmic axis between two powers of `base`, with a tick at every `step`th power.
fn axis(base: f64, [low, high]: [i32; 2], step: usize) -> WithKeyPoints<LogCoord<f64>> {
    let ticks = (low..=high).step_by(step).map(|power| base.powi(power)).collect();
    (base.powi(low)..base.powi(high)).log_scale().with_key_points(ticks)
}

/// Two different whole numbers that have all of `values` between them.
fn span(values: impl Iterator<Item = f64>) -> [i32; 2] {
    let ends = values.map(|it| [it.floor() as i32, it.ceil() as i32]);
    let [low, high] = ends.reduce(|a, b| [a[0].min(b[0]), a[1].max(b[1])]).unwrap_or_default();
    [low, high.max(low + 1)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_sweep_makes_a_small_image() {
        let point = |power: u32| (1 << power, [0.1, 0.08].map(|it| it * 1.5f64.powi(power as i32)));
        let panel = || Panel { title: "Latency".to_owned(), points: (0..=26).map(point).collect() };
        let image = draw(&[panel(), panel(), panel(), panel()]).unwrap();
        for text in ["<svg", "</svg>", "Latency", "ucx-rs", "\n1 MiB\n", "\n0.1\n", "\n1000\n"] {
            assert!(image.contains(text), "{text} is not in {image}");
        }
        assert!(image.len() < 40_000, "{} bytes", image.len());
    }

    #[test]
    fn one_size_is_enough() {
        draw(&[Panel { title: String::new(), points: vec![(1, [1.0, 1.0])] }]).unwrap();
    }
}
