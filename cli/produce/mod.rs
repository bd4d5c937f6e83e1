//! `siltlog produce`. However it ends, it says exactly what was stored, and `--resume` stores exactly the rest.

mod args;
mod chunks;
mod input;
mod keys;
mod ledger;
mod parquet;
mod parse;
mod placement;
mod resume;
mod retention;
mod survey;

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::ProgressBar;
use siltlog_manifest::Manifest;
use siltlog_metadata::Topic;
use siltlog_segment::BLOCK_BYTES;
use siltlog_store::Access;
use siltlog_writer::{Receipt, Writer, WriterOptions};
use tokio::sync::mpsc;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

pub use self::args::Args;
use self::chunks::{Chunk, Packer, Span};
use self::input::Input;
use self::ledger::settle;
use self::resume::History;
use self::survey::Survey;
use crate::store::{MEMORY_BYTES, StoreArgs, admin, choose_partitions, find_topic};
use crate::terminal::{self, BadUsage, count};

const MAX_RECORD_BYTES: usize = 100 << 20;
/// JSON escapes can make a line six times as long as its record.
const ENTRY_TO_RECORD_RATIO: usize = 8;
const NOTHING_STORED: &str = "nothing was stored";

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    args.check()?;
    let inputs = Input::find_all(store, &args.files).await.context(NOTHING_STORED)?;
    let mut survey = block_in_place(|| Survey::of(&args, inputs)).context(NOTHING_STORED)?;
    let manifest = store.manifest(Access::Create).await?;
    let mut topic = ensure_topic(&manifest, &args).await?;
    block_in_place(|| survey.check_ages(&args, &topic, manifest.host().now_ms()))?;
    // More than this would not make it faster, and would leave more in doubt after a failure.
    let in_flight_bytes = (args.memory_bytes() / 8).min(MEMORY_BYTES / 4);
    let mut history = None;
    if args.resume {
        let opened = History::open(&manifest, &topic, in_flight_bytes).await.context(NOTHING_STORED)?;
        topic = history.insert(opened).topic.clone();
    }

    let progress = match survey.inputs.iter().map(|(input, _)| input.size_bytes()).sum() {
        Some(total) => terminal::progress(Some(total), "{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left"),
        None if std::io::stdin().is_terminal() => ProgressBar::hidden(),
        None => survey.pipe_progress.clone(),
    };
    let (name, is_resumed) = (topic.name.clone(), args.resume);
    let (out, chunks) = mpsc::channel(1);
    let packer = Packer { args, topic, host: manifest.host().clone(), progress: progress.clone(), out };
    let signalled = terminal::stop_signal()?;
    let packing = std::thread::spawn(|| packer.run(survey, history));

    let flush_interval = Duration::from_millis(if manifest.store().is_directory() { 10 } else { 100 });
    let writer = Writer::start(manifest.clone(), WriterOptions::new(flush_interval, in_flight_bytes));
    // The writer's budget bounds how many receipts are open.
    let (receipts, unsettled) = mpsc::unbounded_channel();
    let (failed, impatient) = (CancellationToken::new(), CancellationToken::new());
    let packed = async {
        send(&writer, chunks, receipts).await?;
        packing.join().map_err(|_| anyhow!("reading the input crashed"))
    };
    let interrupted = async {
        signalled.await;
        progress.suspend(|| terminal::note("waiting for the commits in flight; interrupt again to stop at once"));
        let (again, impatient) = (terminal::stop_signal()?, impatient.clone());
        tokio::spawn(async move {
            again.await;
            impatient.cancel();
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
    let (sent, mut ledger) = tokio::join!(sending, settle(unsettled, &failed, &impatient));
    progress.finish_and_clear();
    manifest.close().await;
    ledger.is_resumed = is_resumed;
    if let Some(error) = ledger.error().or(sent.err()) {
        let account = format!("{}\n{ledger}", terminal::explain(&error));
        ensure!(!error.is::<BadUsage>(), BadUsage(account));
        bail!(account);
    }
    terminal::note(format_args!(
        "stored {} in {name}",
        count(ledger.stored.map_or(0, |span| span.record_count), "record")
    ));
    Ok(())
}

async fn ensure_topic(manifest: &Manifest, args: &Args) -> Result<Topic> {
    let mut state = manifest.snapshot();
    if state.topic_named(&args.topic).is_none() {
        ensure!(
            args.partition.unwrap_or(0) == 0,
            "there is no topic {:?}; give it partitions with `siltlog topic create`",
            args.topic
        );
        state = admin(manifest).ensure(&args.topic).await?;
        terminal::note(format_args!("created topic {}", args.topic));
    }
    let topic = find_topic(&state, &args.topic)?.clone();
    choose_partitions(&topic, args.partition)?;
    Ok(topic)
}

async fn send(
    writer: &Writer,
    mut chunks: mpsc::Receiver<Result<Chunk>>,
    receipts: mpsc::UnboundedSender<(Span, Receipt)>,
) -> Result<()> {
    let mut stream = writer.stream();
    while let Some(Chunk { batches, span }) = chunks.recv().await.transpose()? {
        let memory = writer.budget().take(batches.iter().map(|one| one.batch.len() + 1024).sum()).await;
        let _ = receipts.send((span, stream.append(batches, memory).await));
    }
    Ok(())
}

/// The longest line or JSON value that is read, for a topic that takes batches of this size.
fn max_entry_bytes(max_batch_bytes: usize) -> usize {
    max_batch_bytes.clamp(BLOCK_BYTES, MAX_RECORD_BYTES) * ENTRY_TO_RECORD_RATIO
}
