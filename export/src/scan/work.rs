//! Shows a job's records to pieces of a pass's result.

use std::collections::VecDeque;
use std::sync::Arc;

use siltlog_metadata::Block;
use siltlog_reader::ReadError;
use siltlog_segment::{Placed, Record};
use siltlog_store::Host;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::Wanted;

/// What a pass makes of some of the records. Pieces are made in parallel, and handed over in order.
pub(crate) trait Piece: Send + 'static {
    fn add(&mut self, partition: u32, offset: i64, record: &Record<'_>);

    /// No more will be added.
    fn end(&mut self) {}
}

pub(super) struct Input {
    /// Its partition's place in the scope.
    pub index: usize,
    /// Earlier records have been trimmed away, or seen before their batch was rewritten.
    pub from_offset: i64,
    pub placed: Placed,
    pub block: Arc<Block>,
}

/// Each piece comes with the size of the batches that it was made from.
pub(super) struct Job<P> {
    pub pieces: mpsc::Receiver<Result<(P, u64), ReadError>>,
    task: AbortOnDropHandle<()>,
}

/// What a record counts for beside its key, value and headers.
const RECORD_BYTES: usize = 32;

impl<P: Piece> Job<P> {
    /// A piece ends after `piece_bytes` of records, since a client's codec may have made them a thousand times smaller.
    pub fn start(
        host: Host,
        scope: Arc<[Wanted]>,
        blank: impl Fn() -> P + Send + 'static,
        mut inputs: VecDeque<Input>,
        piece_bytes: usize,
    ) -> Self {
        let (sender, pieces) = mpsc::channel(1);
        let work = async move {
            while !inputs.is_empty()
                && let Ok(turn) = sender.reserve().await
            {
                let (scope, piece) = (scope.clone(), blank());
                let made;
                (made, inputs) = host.offload(move || (fill(piece, &scope, &mut inputs, piece_bytes), inputs)).await;
                turn.send(made);
            }
        };
        Self { pieces, task: AbortOnDropHandle::new(tokio::spawn(work)) }
    }

    /// A job that had panicked would otherwise look as if it had no more records.
    pub async fn finish(self) {
        self.task.await.expect("a job does not panic");
    }
}

fn fill<P: Piece>(
    mut piece: P,
    scope: &[Wanted],
    inputs: &mut VecDeque<Input>,
    piece_bytes: usize,
) -> Result<(P, u64), ReadError> {
    let (mut size_bytes, mut batch_bytes) = (0, 0);
    while size_bytes < piece_bytes
        && let Some(Input { index, from_offset, placed, block }) = inputs.pop_front()
    {
        let wanted = &scope[index];
        batch_bytes += placed.batch.bytes().len() as u64;
        if !wanted.may_have(placed.base_offset..placed.end_offset()) {
            continue;
        }
        let show = |offset, record: &Record<'_>| {
            if offset >= from_offset && wanted.has(offset, record.timestamp_ms) {
                let headers = record.headers.iter().flat_map(|header| [Some(header.key), header.value]);
                let fields = headers.chain([record.key, record.value]).map(|field| field.map_or(0, <[u8]>::len));
                size_bytes += RECORD_BYTES + fields.sum::<usize>();
                piece.add(wanted.partition, offset, record);
            }
        };
        placed.for_each(show).map_err(|error| ReadError::damaged(&block, error))?;
    }
    piece.end();
    Ok((piece, batch_bytes))
}
