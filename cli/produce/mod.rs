//! `siltlog produce`. However it ends, it says exactly what was stored, and `--resume` stores exactly the rest.
//!
//! The inputs are checked first (`preflight`). A thread then reads them (`input`), turns each entry into a record
//! (`parse`), encodes it if there is a schema (`subject`) and packs the records (`chunks`), while this module sends the
//! chunks to a writer and collects the receipts (`outcome`).

mod args;
mod chunks;
mod input;
mod keys;
mod outcome;
mod parquet;
mod parse;
mod placement;
mod preflight;
mod resume;
mod retention;
mod subject;

use std::io::IsTerminal;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::ProgressBar;
use siltlog_manifest::Manifest;
use siltlog_metadata::{State, Topic};
use siltlog_records::validate::SchemaValidator;
use siltlog_segment::BLOCK_BYTES;
use siltlog_store::Access;
use siltlog_writer::{PendingAppend, Writer, WriterOptions};
use tokio::sync::mpsc;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

pub use self::args::Args;
use self::chunks::{Chunk, InputSpan, Packer};
use self::input::Input;
use self::outcome::collect_receipts;
use self::preflight::Preflight;
use self::resume::RunHistory;
use self::subject::{SchemaPrecheck, SubjectEncoder};
use crate::store::{MEMORY_BYTES, StoreArgs, admin, choose_partitions, find_topic};
use crate::terminal::{self, BadUsage, count};

const MAX_RECORD_BYTES: usize = 100 << 20;
/// JSON escapes can make a line six times as long as its record.
const ENTRY_TO_RECORD_RATIO: usize = 8;
const NOTHING_STORED: &str = "nothing was stored";

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    args.check()?;
    let inputs = Input::find_all(store, &args.files).await.context(NOTHING_STORED)?;
    let mut preflight = block_in_place(|| Preflight::check(&args, inputs)).context(NOTHING_STORED)?;
    // A store that does not exist has no subject.
    let manifest = store.manifest(if args.subject.is_some() { Access::Write } else { Access::Create }).await?;
    let encoder =
        block_in_place(|| checked_encoder(&manifest.snapshot(), &args, &preflight)).context(NOTHING_STORED)?;
    let mut topic = ensure_topic(&manifest, &args).await?;
    block_in_place(|| preflight.check_ages(&args, &topic, manifest.host().now_ms()))?;
    // More bytes in flight would be no faster, and would leave more records in doubt after a failure.
    let in_flight_bytes = (args.memory_bytes() / 8).min(MEMORY_BYTES / 4);
    let mut history = None;
    if args.resume {
        let opened = RunHistory::open(&manifest, &topic, in_flight_bytes).await.context(NOTHING_STORED)?;
        topic = history.insert(opened).topic.clone();
    }

    let progress = match preflight.inputs.iter().map(|(input, _)| input.size_bytes()).sum() {
        Some(total) => terminal::progress(Some(total), "{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left"),
        None if std::io::stdin().is_terminal() => ProgressBar::hidden(),
        None => preflight.pipe_progress.clone(),
    };
    let (name, is_resumed) = (topic.name.clone(), args.resume);
    let (out, chunks) = mpsc::channel(1);
    let validator = SchemaValidator::default();
    let precheck = topic.config.validates_schemas().then(|| SchemaPrecheck::new(&manifest, &validator, topic.id));
    let packer = Packer { args, topic, precheck, host: manifest.host().clone(), progress: progress.clone(), out };
    let signalled = terminal::stop_signal()?;
    let packing = std::thread::spawn(|| packer.run(preflight, history, encoder));

    let flush_interval = Duration::from_millis(if manifest.store().is_directory() { 10 } else { 100 });
    let options = WriterOptions {
        schema_check: Some(Arc::new(move |state, topic, batch| validator.check_batch(state, topic, batch))),
        ..WriterOptions::new(flush_interval, in_flight_bytes)
    };
    let writer = Writer::start(manifest.clone(), options);
    // The writer's budget bounds how many receipts are open.
    let (receipts, pending_receipts) = mpsc::unbounded_channel();
    let (failed, stop_waiting) = (CancellationToken::new(), CancellationToken::new());
    let packed = async {
        send(&writer, chunks, receipts).await?;
        packing.join().map_err(|_| anyhow!("reading the input crashed"))
    };
    let interrupted = async {
        signalled.await;
        progress.suspend(|| terminal::note("waiting for the commits in flight; interrupt again to stop at once"));
        let (again, stop_waiting) = (terminal::stop_signal()?, stop_waiting.clone());
        tokio::spawn(async move {
            again.await;
            stop_waiting.cancel();
        });
        Err(anyhow!("interrupted"))
    };
    let sending = async {
        tokio::select! {
            sent = packed => sent,
            () = failed.cancelled() => Ok(()),
            stopped = interrupted => stopped,
        }
    };
    let (sent, mut outcome) = tokio::join!(sending, collect_receipts(pending_receipts, &failed, &stop_waiting));
    progress.finish_and_clear();
    manifest.finish_background_writes().await;
    outcome.is_resumed = is_resumed;
    if let Some(error) = outcome.error().or(sent.err()) {
        let report = format!("{}\n{outcome}", terminal::explain(&error));
        ensure!(!error.is::<BadUsage>(), BadUsage(report));
        bail!(report);
    }
    terminal::note(format_args!(
        "stored {} in {name}",
        count(outcome.stored.map_or(0, |span| span.record_count), "record")
    ));
    Ok(())
}

/// Returns the encoder for `--subject`, once every value that can be read twice has been found to fit.
fn checked_encoder(state: &State, args: &Args, preflight: &Preflight) -> Result<Option<SubjectEncoder>> {
    let Some(subject) = &args.subject else { return Ok(None) };
    let mut encoder = SubjectEncoder::new(state, subject, args)?;
    let max_batch_bytes = state.topic_named(&args.topic).map_or(BLOCK_BYTES, |topic| topic.config.max_batch_bytes);
    preflight.check_values(args, &mut encoder, max_batch_bytes)?;
    terminal::note(format_args!("encoding with {}", encoder.name));
    Ok(Some(encoder))
}

/// Returns the topic, and creates it if it does not exist.
async fn ensure_topic(manifest: &Manifest, args: &Args) -> Result<Topic> {
    let mut state = manifest.snapshot();
    if state.topic_named(&args.topic).is_none() {
        ensure!(
            args.partition.unwrap_or(0) == 0,
            "there is no topic {:?}; give it partitions with `siltlog topic create`",
            args.topic
        );
        state = admin(manifest).ensure_topic(&args.topic).await?;
        terminal::note(format_args!("created topic {}", args.topic));
    }
    let topic = find_topic(&state, &args.topic)?.clone();
    if state.is_mirrored(topic.id) {
        return Err(siltlog_writer::AppendError::Mirrored.into());
    }
    choose_partitions(&topic, args.partition)?;
    Ok(topic)
}

/// Appends each chunk to the log in order, and passes on its receipt.
async fn send(
    writer: &Writer,
    mut chunks: mpsc::Receiver<Result<Chunk>>,
    receipts: mpsc::UnboundedSender<(InputSpan, PendingAppend)>,
) -> Result<()> {
    let mut stream = writer.stream();
    while let Some(Chunk { batches, span }) = chunks.recv().await.transpose()? {
        let memory = writer.budget().take(batches.iter().map(|incoming| incoming.batch.len() + 1024).sum()).await;
        let _ = receipts.send((span, stream.append(batches, memory).await));
    }
    Ok(())
}

/// The longest line or JSON value that is read, for a topic that takes batches of this size.
fn max_entry_bytes(max_batch_bytes: usize) -> usize {
    max_batch_bytes.clamp(BLOCK_BYTES, MAX_RECORD_BYTES) * ENTRY_TO_RECORD_RATIO
}
