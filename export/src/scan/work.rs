//! Decodes one job's batches on a worker thread, and adds their wanted records to accumulators.

use std::collections::VecDeque;
use std::sync::Arc;

use siltlog_metadata::{Block, Offset};
use siltlog_reader::ReadError;
use siltlog_segment::{PlacedBatch, Record};
use siltlog_store::Host;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::PartitionScope;

/// Builds a pass's result for some of the records. Accumulators are filled in parallel, and handed over in read order.
pub trait Accumulator: Send + 'static {
    fn add(&mut self, partition: u32, offset: Offset, record: &Record<'_>);

    /// Called on the worker thread after the last record has been added.
    fn end(&mut self) {}
}

/// A batch that a job decodes.
pub(super) struct JobBatch {
    /// The index of its partition in the scope.
    pub index: usize,
    /// Records below this offset are skipped: they have been trimmed, or were read before their batch was rewritten.
    pub from_offset: Offset,
    pub placed: PlacedBatch,
    pub block: Arc<Block>,
}

/// A task that decodes batches. Each of its results comes with the size of the batches that it was made from.
pub(super) struct ScanJob<P> {
    pub results: mpsc::Receiver<Result<(P, u64), ReadError>>,
    task: AbortOnDropHandle<()>,
}

/// The overhead that is counted for each record, beside its key, value and headers.
const RECORD_OVERHEAD_BYTES: usize = 32;

impl<P: Accumulator> ScanJob<P> {
    /// Starts the job. It begins a new accumulator after `accumulator_bytes` of decoded records, since a client's codec
    /// may have made the batches a thousand times smaller than their records.
    pub fn start(
        host: Host,
        scope: Arc<[PartitionScope]>,
        new_accumulator: impl Fn() -> P + Send + 'static,
        mut job_batches: VecDeque<JobBatch>,
        accumulator_bytes: usize,
    ) -> Self {
        let (sender, results) = mpsc::channel(1);
        let work = async move {
            while !job_batches.is_empty()
                && let Ok(permit) = sender.reserve().await
            {
                let (scope, accumulator) = (scope.clone(), new_accumulator());
                let result;
                (result, job_batches) = host
                    .offload(move || (fill(accumulator, &scope, &mut job_batches, accumulator_bytes), job_batches))
                    .await;
                permit.send(result);
            }
        };
        Self { results, task: AbortOnDropHandle::new(tokio::spawn(work)) }
    }

    /// Waits for the task, and panics if it did. A job that had panicked would otherwise look as if it had no more
    /// records.
    pub async fn finish(self) {
        self.task.await.expect("a job does not panic");
    }
}

fn fill<P: Accumulator>(
    mut accumulator: P,
    scope: &[PartitionScope],
    job_batches: &mut VecDeque<JobBatch>,
    accumulator_bytes: usize,
) -> Result<(P, u64), ReadError> {
    let (mut size_bytes, mut batch_bytes) = (0, 0);
    while size_bytes < accumulator_bytes
        && let Some(JobBatch { index, from_offset, placed, block }) = job_batches.pop_front()
    {
        let wanted = &scope[index];
        batch_bytes += placed.batch.produced_bytes() as u64;
        if !wanted.may_match_offsets(placed.base_offset..placed.end_offset()) {
            continue;
        }
        let visit = |offset, record: &Record<'_>| {
            if offset >= from_offset && wanted.contains(offset, record.timestamp_ms) {
                let headers = record.headers.iter().flat_map(|header| [Some(header.key), header.value]);
                let fields = headers.chain([record.key, record.value]).map(|field| field.map_or(0, <[u8]>::len));
                size_bytes += RECORD_OVERHEAD_BYTES + fields.sum::<usize>();
                accumulator.add(wanted.partition, offset, record);
            }
        };
        placed.for_each(visit).map_err(|error| ReadError::damaged(&block, error))?;
    }
    accumulator.end();
    Ok((accumulator, batch_bytes))
}
