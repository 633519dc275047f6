//! Drawing line charts as SVG. The lines' names go in a legend of plain HTML.

use std::ops::Range;

use maud::{Markup, PreEscaped, html};
use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, ValueFormatter};
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;

use crate::base::units;

/// Paul Tol's "muted" scheme, which colour-blind readers can tell apart.
const COLOURS: [u32; 9] =
    [0x332288, 0xcc6677, 0x117733, 0x88ccee, 0x882255, 0xddcc77, 0x44aa99, 0xaa4499, 0x999933];
pub(super) const MAX_LINES: usize = COLOURS.len();

pub(super) type Line = (String, Vec<(f64, f64)>);

pub(super) struct Chart {
    pub title: &'static str,
    pub axes: [(&'static str, Scale); 2],
    pub lines: Vec<Line>,
    /// The latency bounds in microseconds, each of which is a dashed line.
    pub bounds: Vec<f64>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scale {
    /// A linear scale that starts at zero.
    Linear,
    Logarithmic,
    /// Equal steps for 90, 99, 99.9 and 99.99, and one more step for the maximum.
    Percentile,
    /// Logarithmic, and marked at powers of two.
    Bytes,
}

/// An axis, whose values have been through [`Scale::place`].
struct Axis {
    scale: Scale,
    span: Range<f64>,
}

impl Chart {
    pub(super) fn render(&self) -> Markup {
        let mut drawing = String::new();
        let is_drawn = self.draw(&mut drawing).is_some();
        html! {
            figure {
                figcaption { b { (self.title) } }
                @if is_drawn { (PreEscaped(drawing)) }
                ul.legend {
                    @for ((name, _), colour) in self.lines.iter().zip(COLOURS) {
                        li { i style=(format!("background: #{colour:06x}")) {} (name) }
                    }
                    @for &bound in &self.bounds {
                        li { i.bound {} "latency bound, " (units::brief(bound)) " µs" }
                    }
                }
            }
        }
    }

    /// Draws the chart, or returns `None` if it has no points.
    fn draw(&self, drawing: &mut String) -> Option<()> {
        let [(across, x), (up, y)] = self.axes;
        let place = |(_, points): &Line| -> Vec<_> {
            let placed = points.iter().map(|point| (x.place(point.0), y.place(point.1)));
            placed.filter(|point| point.0.is_finite() && point.1.is_finite()).collect()
        };
        let lines: Vec<_> = self.lines.iter().map(place).collect();
        let x = Axis::around(x, lines.iter().flatten().map(|point| point.0))?;
        let bounds = self.bounds.iter().map(|&it| y.place(it)).filter(|it| it.is_finite());
        let heights = lines.iter().flatten().map(|point| point.1).chain(bounds.clone());
        let (y, Range { start, end }) = (Axis::around(y, heights)?, x.range());

        let area = SVGBackend::with_string(drawing, (600, 340)).into_drawing_area();
        let mut chart = ChartBuilder::on(&area);
        chart.margin(10).margin_right(30).x_label_area_size(44).y_label_area_size(62);
        let mut chart = chart.build_cartesian_2d(x, y).ok()?;
        let mut mesh = chart.configure_mesh();
        mesh.x_desc(across).y_desc(up).x_labels(9).y_labels(8).label_style(("sans-serif", 16));
        mesh.light_line_style(TRANSPARENT).bold_line_style(BLACK.mix(0.1)).draw().ok()?;
        for (points, colour) in lines.into_iter().zip(COLOURS) {
            let [_, red, green, blue] = colour.to_be_bytes();
            let style = RGBColor(red, green, blue).filled().stroke_width(2);
            let dot = if points.len() <= 32 { 3 } else { 0 };
            chart.draw_series(LineSeries::new(points, style).point_size(dot)).ok()?;
        }
        for height in bounds {
            let ends = [(start, height), (end, height)];
            chart.draw_series(DashedLineSeries::new(ends, 8, 6, BLACK.stroke_width(2))).ok()?;
        }
        area.present().ok()
    }
}

impl Scale {
    fn place(self, value: f64) -> f64 {
        match self {
            Self::Linear => value,
            Self::Logarithmic => value.log10(),
            Self::Percentile => (2.0 - (100.0 - value).log10()).min(5.0),
            Self::Bytes => value.log2(),
        }
    }
}

impl Axis {
    fn around(scale: Scale, locations: impl Iterator<Item = f64> + Clone) -> Option<Self> {
        let (least, most) = (locations.clone().reduce(f64::min)?, locations.reduce(f64::max)?);
        let span = match scale {
            Scale::Linear => 0.0..if most > 0.0 { most * 1.05 } else { 1.0 },
            Scale::Percentile => 0.0..5.0,
            Scale::Logarithmic | Scale::Bytes => least - 0.25..most + 0.25,
        };
        Some(Self { scale, span })
    }
}

impl Ranged for Axis {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, pixels: (i32, i32)) -> i32 {
        RangedCoordf64::from(self.range()).map(value, pixels)
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        let (most, Range { start, end }) = (hint.max_num_points().max(1), self.range());
        let within: &[f64] = match self.scale {
            Scale::Linear => return RangedCoordf64::from(self.range()).key_points(hint),
            Scale::Logarithmic if end - start < 2.5 => &[1.0, 2.0, 5.0],
            _ => &[1.0],
        };
        let wholes = (start.floor() as i32..=end as i32).map(f64::from);
        let marks = wholes.flat_map(|whole| within.iter().map(move |it| whole + it.log10()));
        let marks: Vec<_> = marks.filter(|mark| (start..=end).contains(mark)).collect();
        marks.iter().copied().step_by(marks.len().div_ceil(most).max(1)).collect()
    }

    fn range(&self) -> Range<f64> {
        self.span.clone()
    }
}

impl ValueFormatter<f64> for Axis {
    fn format_ext(&self, &place: &f64) -> String {
        match self.scale {
            Scale::Linear => units::brief(place),
            Scale::Logarithmic => units::brief(10f64.powf(place) * (1.0 + 1e-9)),
            Scale::Percentile => {
                ["min", "90", "99", "99.9", "99.99", "max"][(place as usize).min(5)].into()
            }
            Scale::Bytes => units::bytes(place.exp2().round() as u64),
        }
    }
}
