//! Draws bar charts and line charts as SVG.

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::cell;

pub struct Chart {
    /// The name of the chart's file, without the extension.
    pub(super) name: &'static str,
    pub(super) title: &'static str,
    kind: ChartKind,
}

enum ChartKind {
    Bars(Vec<Bar>),
    /// Each line has a label and a panel of its own. Its points are pairs of minutes and a value.
    Lines(Vec<(&'static str, Vec<(f64, f64)>)>),
}

struct Bar {
    label: String,
    value: f64,
    is_siltlog: bool,
}

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type DrawResult = Result<(), DrawingAreaErrorKind<std::io::Error>>;

const WIDTH: u32 = 760;
const LABEL_WIDTH: u32 = 270;
const BAR_HEIGHT: u32 = 26;
const PANEL_HEIGHT: u32 = 130;
const FONT: (&str, u32) = ("sans-serif", 16);
const SILTLOG_COLOUR: RGBColor = RGBColor(0x1f, 0x6f, 0xb2);
const OTHER_COLOUR: RGBColor = RGBColor(0xa8, 0xad, 0xb3);

impl Chart {
    /// Creates a bar chart. Each bar is a label, a value, and whether it shows Siltlog. Bars with no value are left
    /// out.
    pub fn bars(
        name: &'static str,
        title: &'static str,
        bars: impl IntoIterator<Item = (String, Option<f64>, bool)>,
    ) -> Self {
        let bars =
            bars.into_iter().filter_map(|(label, value, is_siltlog)| Some(Bar { label, value: value?, is_siltlog }));
        Self { name, title, kind: ChartKind::Bars(bars.collect()) }
    }

    pub fn lines(name: &'static str, title: &'static str, lines: Vec<(&'static str, Vec<(f64, f64)>)>) -> Self {
        Self { name, title, kind: ChartKind::Lines(lines) }
    }

    pub(super) fn svg(&self) -> String {
        let mut svg = String::new();
        self.draw(&mut svg).expect("drawing into a string does not fail");
        svg
    }

    fn draw(&self, svg: &mut String) -> DrawResult {
        let height = match &self.kind {
            ChartKind::Bars(bars) => BAR_HEIGHT * bars.len() as u32 + 30,
            ChartKind::Lines(lines) => PANEL_HEIGHT * lines.len() as u32,
        };
        let root = SVGBackend::with_string(svg, (WIDTH, height + 45)).into_drawing_area();
        root.fill(&WHITE)?;
        let area = root.margin(8, 4, 8, 20).titled(self.title, (FONT.0, FONT.1 + 3))?;
        match &self.kind {
            ChartKind::Bars(bars) => draw_bars(&area, bars)?,
            ChartKind::Lines(lines) => {
                let panels = area.split_evenly((lines.len(), 1));
                panels.iter().zip(lines).try_for_each(|(panel, (label, points))| draw_line(panel, label, points))?;
            }
        }
        root.present()
    }
}

fn draw_bars(area: &Area<'_>, bars: &[Bar]) -> DrawResult {
    let (end, top) = (axis_end(bars.iter().map(|bar| bar.value)), bars.len() as f64);
    let mut chart =
        ChartBuilder::on(area).margin_left(LABEL_WIDTH).x_label_area_size(26).build_cartesian_2d(0.0..end, 0.0..top)?;
    let mut mesh = chart.configure_mesh();
    mesh.disable_y_mesh().max_light_lines(0).x_labels(7).label_style(FONT);
    mesh.x_label_formatter(&|value| tick(*value, end)).draw()?;
    let style = TextStyle::from(FONT).pos(Pos::new(HPos::Right, VPos::Center));
    for (bar, row) in bars.iter().zip(0..) {
        let middle = top - f64::from(row) - 0.5;
        let colour = if bar.is_siltlog { SILTLOG_COLOUR } else { OTHER_COLOUR };
        chart.draw_series([Rectangle::new([(0.0, middle - 0.35), (bar.value, middle + 0.35)], colour.filled())])?;
        let ((x, y), (left, above)) = (chart.backend_coord(&(0.0, middle)), area.get_base_pixel());
        area.draw_text(&bar.label, &style, (x - left - 8, y - above))?;
    }
    Ok(())
}

fn draw_line(area: &Area<'_>, label: &str, points: &[(f64, f64)]) -> DrawResult {
    let (minutes, end) = (points.last().map_or(1.0, |last| last.0), axis_end(points.iter().map(|point| point.1)));
    let mut chart = ChartBuilder::on(area)
        .caption(label, FONT)
        .x_label_area_size(26)
        .y_label_area_size(60)
        .build_cartesian_2d(0.0..minutes, 0.0..end)?;
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(0).y_labels(4).label_style(FONT);
    mesh.x_label_formatter(&|value| tick(*value, minutes)).y_label_formatter(&|value| tick(*value, end)).draw()?;
    chart.draw_series([PathElement::new(points, SILTLOG_COLOUR.stroke_width(2))]).map(drop)
}

fn axis_end(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(0.01, f64::max) * 1.05
}

fn tick(value: f64, axis_end: f64) -> String {
    cell(value, if axis_end < 8.0 { 1 } else { 0 })
}
