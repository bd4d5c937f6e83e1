//! A workload's report: Markdown tables in which each target stands beside its result, and charts.

mod chart;
mod machine;
mod page;

use std::cell::RefCell;
use std::fmt::{self, Display};

pub use chart::Chart;
pub use machine::hardware;
pub use page::Page;

pub const MIB: f64 = (1 << 20) as f64;
pub const GIB: f64 = (1 << 30) as f64;

/// One workload's tables, targets and charts, in the order in which it added them.
#[derive(Default)]
pub struct Section {
    paragraphs: RefCell<Vec<String>>,
    targets: RefCell<Vec<Target>>,
    charts: RefCell<Vec<Chart>>,
}

/// A goal for one figure, and the result that was measured.
pub struct Target {
    what: String,
    bound: Bound,
    result: String,
    pub is_met: bool,
}

#[derive(Clone, Copy)]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

impl Section {
    pub fn add_paragraph(&self, paragraph: String) {
        self.paragraphs.borrow_mut().push(paragraph);
    }

    /// Adds a table, unless it has no rows.
    pub fn table<const N: usize>(&self, headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
        if let Some(table) = table(headings, rows) {
            self.add_paragraph(table);
        }
    }

    pub fn chart(&self, chart: Chart) {
        self.charts.borrow_mut().push(chart);
    }

    /// Compares `result` with a target, and returns a cell that shows both. `result` is `None` if its rigs were not
    /// run.
    #[must_use]
    pub fn target(&self, what: &str, bound: Bound, result: Option<f64>, decimals: usize) -> String {
        let Some(value) = result else { return cell(None, 0) };
        let is_met = match bound {
            Bound::AtLeast(min) => value >= min,
            Bound::AtMost(max) => value <= max,
        };
        let result = cell(result, decimals);
        let shown = if is_met { format!("{result} ({bound})") } else { format!("**{result}** ({bound})") };
        self.targets.borrow_mut().push(Target { what: what.to_owned(), bound, result, is_met });
        shown
    }

    pub fn text(&self) -> String {
        self.paragraphs.borrow().join("\n\n")
    }

    pub fn into_targets(self) -> Vec<Target> {
        self.targets.into_inner()
    }
}

impl Display for Bound {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(min) => write!(out, "≥ {}", with_commas(&min.to_string())),
            Self::AtMost(max) => write!(out, "≤ {}", with_commas(&max.to_string())),
        }
    }
}

/// Returns a table of every target of a run, each with the name of its workload.
pub fn summary(targets: &[(String, Target)]) -> Option<String> {
    let row = |(workload, Target { what, bound, result, is_met }): &(String, Target)| {
        let met = if *is_met { "yes" } else { "**no**" };
        [workload.clone(), what.clone(), bound.to_string(), result.clone(), met.to_owned()]
    };
    table(["Workload", "What", "Target", "Result", "Met"], targets.iter().map(row))
}

fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Option<String> {
    let rows: Vec<_> = rows.into_iter().map(|row| format!("| {} |", row.join(" | "))).collect();
    (!rows.is_empty()).then(|| format!("| {} |\n|{}\n{}", headings.join(" | "), "---|".repeat(N), rows.join("\n")))
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some((values[(values.len() - 1) / 2] + upper) / 2.0)
}

pub fn ratio(dividend: Option<f64>, divisor: Option<f64>) -> Option<f64> {
    Some(dividend? / divisor?)
}

/// Formats a number for a table, or `-` where a rig has no such figure.
pub fn cell(value: impl Into<Option<f64>>, decimals: usize) -> String {
    value.into().map_or_else(|| "-".to_owned(), |value| with_commas(&format!("{value:.decimals$}")))
}

pub fn count(number: impl Into<u64>) -> String {
    with_commas(&number.into().to_string())
}

/// Puts a comma between thousands.
fn with_commas(number: &str) -> String {
    let (mut text, whole_digits) = (number.to_owned(), number.find('.').unwrap_or(number.len()));
    for at in (1..whole_digits).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_median_ignores_order_and_outliers() {
        assert_eq!(median([900.0, 1.0, 2.0]), Some(2.0));
        assert_eq!(median([4.0, 900.0, 1.0, 2.0]), Some(3.0));
        assert_eq!(median([]), None);
    }

    #[test]
    fn a_miss_is_bold_even_where_rounding_hides_it() {
        let section = Section::default();
        assert_eq!(section.target("a", Bound::AtLeast(500_000.0), Some(1_234_567.0), 0), "1,234,567 (≥ 500,000)");
        assert_eq!(section.target("b", Bound::AtMost(0.6), Some(0.6004), 2), "**0.60** (≤ 0.6)");
        assert_eq!(section.target("c", Bound::AtMost(1.0), None, 2), "-");
        assert_eq!(Vec::from_iter(section.into_targets().iter().map(|target| target.is_met)), [true, false]);
    }
}
