//! What commands share for the terminal: notes, tables, confirmations, progress bars and signals.

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use siltlog_reader::{Progress, ProgressCallback};
use tokio::signal::unix::{SignalKind, signal};

/// An error that ends the command with status 2.
#[derive(Debug)]
pub struct BadUsage(pub String);

impl std::error::Error for BadUsage {}

impl Display for BadUsage {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.0)
    }
}

/// Prints a line on stderr. Unlike `eprintln!`, it does not panic if stderr is closed.
pub fn note(line: impl Display) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

/// Formats an error with its causes, leaving out those that it already quotes.
pub fn explain(error: &anyhow::Error) -> String {
    let causes = error.chain().skip(1).map(ToString::to_string);
    causes.fold(error.to_string(), |text, cause| if text.contains(&cause) { text } else { format!("{text}: {cause}") })
}

/// Aligns rows whose cells are separated by tabs.
pub fn table(out: impl Write, rows: impl IntoIterator<Item = String>) -> std::io::Result<()> {
    let mut out = tabwriter::TabWriter::new(out);
    rows.into_iter().try_for_each(|row| writeln!(out, "{row}"))?;
    out.flush()
}

/// Prints a table on stderr, and ignores errors. A closed pipe ends a command with success, which must not happen to
/// one that is only showing what it is about to do.
pub fn note_table(rows: impl IntoIterator<Item = String>) {
    let _ = table(std::io::stderr(), rows);
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string_pretty(value)?)?)
}

pub fn size(bytes: u64) -> impl Display {
    bytesize::ByteSize(bytes).display().iec()
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// Escapes a name that a client chose, so that it has nothing that a table or a terminal would act on.
pub fn escape_name(text: &str) -> String {
    text.chars().map(|c| if "\"'".contains(c) { c.to_string() } else { c.escape_debug().to_string() }).collect()
}

/// Formats a count with its noun, such as `1 record` or `2 records`.
pub fn count(count: impl Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// Asks before a destructive step, which the caller has just shown. It fails unless the answer is yes or `yes` is set.
pub fn confirm(question: &str, yes: bool) -> Result<()> {
    if yes {
        return Ok(());
    }
    if !std::io::stdin().is_terminal() {
        bail!(BadUsage("nothing was changed; there is no terminal to ask on, so pass --yes to go ahead".into()));
    }
    write!(std::io::stderr(), "{question} [y/N] ").ok().context("nothing was changed; there is nowhere to ask")?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    if !["y", "yes"].contains(&answer.trim().to_ascii_lowercase().as_str()) {
        bail!("nothing was changed");
    }
    Ok(())
}

/// A progress bar that is drawn only if stderr is a terminal, and is cleared when it is dropped.
pub fn progress(total: Option<u64>, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are constants");
    total.map_or_else(ProgressBar::no_length, ProgressBar::new).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// A progress bar, and the watcher through which a compactor or a reader moves it.
pub fn progress_watcher() -> (ProgressBar, ProgressCallback) {
    const WAITING: &str = "{spinner} {msg}";
    let progress = progress(None, WAITING);
    let bar = progress.clone();
    let style = |template| ProgressStyle::with_template(template).expect("the templates are constants");
    let watcher = move |step| match step {
        Progress::Began { job, total_bytes } => {
            let template =
                total_bytes.map_or(WAITING, |_| "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left");
            // Each of these calls may redraw the bar, and their order keeps it from showing the old job with the new
            // total.
            bar.set_style(style(WAITING));
            bar.set_message(job);
            bar.reset();
            bar.set_length(total_bytes.unwrap_or(0));
            bar.set_style(style(template));
            bar.enable_steady_tick(Duration::from_millis(200));
        }
        // A total is an estimate, which further passes can outgrow.
        Progress::Advanced { bytes } => bar.update(|state| {
            state.set_pos(state.pos() + bytes);
            state.set_len(state.len().unwrap_or(0).max(state.pos()));
        }),
    };
    (progress, Box::new(watcher))
}

/// Resolves at the next SIGTERM or SIGINT. From this call on, neither ends the process by itself.
pub fn stop_signal() -> Result<impl Future<Output = ()> + use<>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
