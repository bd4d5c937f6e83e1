//! Describes the machine on which the figures were measured.

use std::fs;
use std::process::Command;

use siltlog_rig::Process;

use super::cell;

pub fn hardware() -> String {
    let field = |file: &str, name: &str| {
        let text = fs::read_to_string(file).ok()?;
        Some(text.lines().find(|line| line.starts_with(name))?.split_once(':')?.1.trim().to_owned())
    };
    let processor = field("/proc/cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.to_owned());
    let processor = processor.replace("(R)", "").replace(" Processor", "");
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let memory_kib =
        field("/proc/meminfo", "MemTotal").and_then(|total| total.strip_suffix(" kB")?.parse::<f64>().ok());
    let memory_gib = cell(memory_kib.map(|kib| kib / f64::from(1 << 20)), 0);
    let disk = Process::run(Command::new("df").arg("--output=fstype").arg(std::env::temp_dir()), []).success();
    format!("{cores} cores of {processor}, {memory_gib} GiB, {}", disk.lines().last().unwrap_or("?"))
}
