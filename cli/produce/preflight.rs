//! Checks the inputs before anything is stored: that they can be read, that some record has the key, that the values
//! fit the schema, and that retention will not remove the records at once.
//!
//! A pipe can be read only once, so the packer makes the same checks on it as it goes.

use std::io::IsTerminal;
use std::ops::ControlFlow;

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressDrawTarget};
use siltlog_metadata::Topic;
use siltlog_records::json::Parser;
use siltlog_segment::BLOCK_BYTES;

use super::args::Args;
use super::input::{Input, InputPosition, OpenedInput};
use super::keys::MissingKey;
use super::parse::{ParsedRecord, parse};
use super::subject::SubjectEncoder;
use super::{max_entry_bytes, retention};
use crate::terminal::{self, count};

/// The inputs, and what checking them has found.
pub struct Preflight {
    /// Each input. The first pipe may have been opened already, and cannot be opened twice, so it comes with its open
    /// form.
    pub inputs: Vec<(Input, Option<OpenedInput>)>,
    /// Some record has the key that the flags ask for, or they ask for none.
    pub has_key: bool,
    /// The user has been told of records that are older than the retention, and has agreed.
    pub accepts_expired: bool,
    /// Counts the bytes of the pipe that has been opened.
    pub pipe_progress: ProgressBar,
    has_export: bool,
}

impl Preflight {
    /// Refuses an input that cannot be read, and a key that no record has.
    pub fn check(args: &Args, inputs: Vec<Input>) -> Result<Self> {
        let pipe_progress = terminal::progress(None, "{bytes}, {bytes_per_sec}");
        let mut preflight = Self {
            pipe_progress,
            inputs: Vec::new(),
            has_key: !args.wants_key(),
            accepts_expired: false,
            has_export: false,
        };
        let progress = progress(&inputs);
        for input in inputs {
            if !input.is_pipe() {
                let opened = input.open(args, &progress)?;
                preflight.has_export |= opened.is_export();
                opened.verify(args.memory_bytes() / 4)?;
            }
            preflight.inputs.push((input, None));
        }
        progress.finish_and_clear();
        if !preflight.has_key {
            preflight.find_key(args)?;
        }
        // A later pipe is left alone, since its writer may be waiting for an earlier one to be read.
        if let Some((input, opened)) = preflight.inputs.iter_mut().find(|(input, _)| input.is_pipe())
            && !(matches!(input, Input::Stdin) && std::io::stdin().is_terminal())
        {
            // The bar is hidden meanwhile, or the notes that follow would be printed after it on its line.
            preflight.pipe_progress.set_draw_target(ProgressDrawTarget::hidden());
            *opened = Some(input.open(args, &preflight.pipe_progress)?);
            preflight.pipe_progress.set_draw_target(ProgressDrawTarget::stderr());
        }
        Ok(preflight)
    }

    fn find_key(&mut self, args: &Args) -> Result<()> {
        let (mut missing, mut has_key) = (MissingKey::default(), false);
        let has_seen_all = self.scan(args, max_entry_bytes(BLOCK_BYTES), |parsed, _| {
            has_key = !parsed.lacks_key;
            if has_key {
                return ControlFlow::Break(());
            }
            missing.observe(args, parsed.value.as_deref().unwrap_or_default());
            ControlFlow::Continue(())
        });
        self.has_key = has_key;
        if has_seen_all && missing.record_count > 0 {
            bail!(missing.explain(args, "no record has"));
        }
        Ok(())
    }

    /// Refuses the inputs if a value does not fit the schema.
    pub fn check_values(&self, args: &Args, encoder: &mut SubjectEncoder, max_batch_bytes: usize) -> Result<()> {
        let mut outcome = Ok(());
        self.scan(args, max_entry_bytes(max_batch_bytes), |parsed, position| {
            outcome = encoder.encode(parsed).map(drop).with_context(|| position.to_string());
            if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        outcome
    }

    /// Asks before records are stored that are already older than the topic's retention.
    pub fn check_ages(&mut self, args: &Args, topic: &Topic, now_ms: i64) -> Result<()> {
        let has_times = args.timestamp_field.is_some() || args.has_whole_records() || self.has_export;
        if args.yes || !has_times || retention::retention_ms(topic).is_none() {
            return Ok(());
        }
        let (mut warning, mut expired_count, mut record_count) = (None, 0u64, 0u64);
        self.scan(args, max_entry_bytes(topic.config.max_batch_bytes), |parsed, position| {
            record_count += 1;
            if let Some(time_ms) = parsed.timestamp_ms.filter(|time_ms| retention::is_expired(topic, *time_ms, now_ms))
            {
                expired_count += 1;
                warning.get_or_insert_with(|| retention::warning(topic, position, time_ms));
            }
            ControlFlow::Continue(())
        });
        let Some(warning) = warning else { return Ok(()) };
        terminal::note(warning);
        terminal::note(format_args!("retention will remove {expired_count} of {}", count(record_count, "record")));
        retention::confirm(args.yes)?;
        self.accepts_expired = true;
        Ok(())
    }

    /// Gives `visit` the records of all inputs but pipes, and returns whether that was every record. It stops at a bad
    /// record, which the packer reports once it has stored those before it.
    fn scan(
        &self,
        args: &Args,
        max_entry_bytes: usize,
        mut visit: impl FnMut(&ParsedRecord<'_>, &InputPosition) -> ControlFlow<()>,
    ) -> bool {
        let (inputs, mut parser) = (self.inputs.iter().map(|(input, _)| input), Parser::default());
        let progress = progress(inputs.clone());
        let mut scan = |input: &Input| {
            input.open(args, &progress)?.for_each(max_entry_bytes, |entry, position| {
                let parsed = parse(args, &mut parser, entry)?;
                Ok(parsed.map_or(ControlFlow::Continue(()), |parsed| visit(&parsed, position)))
            })
        };
        inputs.clone().filter(|input| !input.is_pipe()).all(|input| scan(input).is_ok_and(|flow| flow.is_continue()))
            && !inputs.clone().any(Input::is_pipe)
    }
}

fn progress<'a>(inputs: impl IntoIterator<Item = &'a Input>) -> ProgressBar {
    let total_bytes = inputs.into_iter().filter_map(Input::size_bytes).sum();
    terminal::progress(Some(total_bytes), "checking {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}")
}
