//! Medians, targets and Markdown tables.

use std::fs;
use std::process::Command;

use siltlog_rig::Process;

pub const MIB: f64 = (1 << 20) as f64;
pub const GIB: f64 = (1 << 30) as f64;

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some((values[(values.len() - 1) / 2] + upper) / 2.0)
}

/// A table's cell: `-` where a rig has no such figure.
pub fn cell(value: Option<f64>, decimals: usize) -> String {
    value.map_or_else(|| "-".to_owned(), |value| format!("{value:.decimals$}"))
}

/// Prints nothing if there are no rows.
pub fn print_table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let rows: Vec<_> = rows.into_iter().map(|row| format!("| {} |", row.join(" | "))).collect();
    if !rows.is_empty() {
        println!("\n| {} |\n|{}\n{}", headings.join(" | "), "---|".repeat(N), rows.join("\n"));
    }
}

#[derive(Clone, Copy)]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

#[derive(Default)]
pub struct Targets {
    rows: Vec<[String; 4]>,
}

impl Targets {
    /// A target whose rigs were not run has no result, and is left out.
    pub fn check(&mut self, what: &str, bound: Bound, result: Option<f64>, decimals: usize) {
        let Some(result) = result else { return };
        let (target, met) = match bound {
            Bound::AtLeast(least) => (format!("at least {least}"), result >= least),
            Bound::AtMost(most) => (format!("at most {most}"), result <= most),
        };
        let verdict = if met { "yes" } else { "**no**" };
        self.rows.push([what.to_owned(), target, cell(Some(result), decimals), verdict.to_owned()]);
    }

    pub fn print(self) {
        print_table(["What", "Target", "Result", "Met"], self.rows);
    }
}

pub fn hardware() -> String {
    let field = |file: &str, name: &str| {
        let text = fs::read_to_string(file).ok()?;
        Some(text.lines().find(|line| line.starts_with(name))?.split_once(':')?.1.trim().to_owned())
    };
    let processor = field("/proc/cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.to_owned());
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let memory_kib =
        field("/proc/meminfo", "MemTotal").and_then(|total| total.strip_suffix(" kB")?.parse::<f64>().ok());
    let memory_gib = cell(memory_kib.map(|kib| kib / f64::from(1 << 20)), 0);
    let kernel = Process::run(Command::new("uname").arg("-sr"), []).success();
    let disk = Process::run(Command::new("df").arg("--output=fstype").arg(std::env::temp_dir()), []).success();
    let (kernel, file_system) = (kernel.trim(), disk.lines().last().unwrap_or("?"));
    format!(
        "{cores} cores of {processor}, shared by client and server; {memory_gib} GiB; {kernel}; data on {file_system}."
    )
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
}
