//! A fetch whose bytes other nodes read: what to ask them for, and how their answers make one.

use std::sync::Arc;

use siltlog_manifest::TopicId;
use siltlog_manifest::state::State;
use siltlog_segment::Rope;
use siltlog_store::Grant;

use crate::fetch::{MAX_ANSWER_BYTES, resolve};
use crate::{Fetch, Fetched, Part, ReadAhead, Reader};

/// What one of a fetch's wants needs.
pub enum Share {
    /// There are no records for it, or there is no room for them in this answer.
    Nothing(Part),
    /// About this much is to be read.
    Bytes { topic: TopicId, size_bytes: usize },
    /// It may be an error, which only the confirmed head can tell.
    Doubtful,
}

impl Reader {
    /// Waits as [`Self::fetch`] does, and reads nothing.
    pub async fn apportion(&self, fetch: &Fetch, give_up: impl Future<Output = ()>) -> (Arc<State>, Vec<Share>) {
        let (state, _) = self.wait(fetch, give_up, false).await;
        let mut bytes_left = fetch.max_bytes.min(MAX_ANSWER_BYTES).min(self.answers.free_bytes() / 12).max(1);
        let shares = fetch.wants.iter().map(|want| {
            let Ok((topic, partition)) = resolve(&state, want) else { return Share::Doubtful };
            let (start_offset, end_offset) = (partition.start_offset(), partition.end_offset());
            if want.offset == end_offset || bytes_left == 0 {
                return Share::Nothing(Part {
                    start_offset,
                    end_offset,
                    batches: Rope::default(),
                    next_offset: want.offset,
                });
            }
            let (limit_bytes, mut size_bytes) = (want.max_bytes.min(bytes_left), 0);
            for extent in partition.extents_from(want.offset) {
                size_bytes += extent.totals.batch_bytes as usize;
                if size_bytes >= limit_bytes {
                    break;
                }
            }
            let size_bytes = size_bytes.min(limit_bytes).max(1);
            bytes_left -= size_bytes;
            Share::Bytes { topic: topic.id, size_bytes }
        });
        let shares = shares.collect();
        (state, shares)
    }

    pub async fn room_for_answer(&self, size_bytes: usize) -> Grant {
        self.answers.take(size_bytes).await
    }

    /// Reads the parts that are missing, and holds the whole to the fetch's limits. `memory` is for those that are there.
    pub async fn complete(
        &self,
        fetch: &Fetch,
        parts: Vec<Option<Part>>,
        mut memory: Grant,
        ahead: &mut ReadAhead,
    ) -> Fetched {
        let missing = fetch.wants.iter().zip(&parts).filter(|(_, part)| part.is_none()).map(|(want, _)| want.clone());
        let missing = Fetch { wants: missing.collect(), max_bytes: fetch.max_bytes, min_bytes: 0 };
        let mut read = Vec::new().into_iter();
        if !missing.wants.is_empty() {
            // Waiting for more of a budget while holding some of it could be for ever.
            drop(memory);
            let fetched = self.fetch(&missing, ahead, async {}).await;
            (read, memory) = (fetched.parts.into_iter(), fetched.memory);
        }
        let (mut bytes_left, mut is_first) = (fetch.max_bytes.min(MAX_ANSWER_BYTES), true);
        let parts = fetch.wants.iter().zip(parts).map(|(want, part)| {
            let mut part = part.map_or_else(|| read.next().expect("one for each that was missing"), Ok)?;
            // Each node sends its first batch whole, but only the answer's first may pass the limits.
            if !is_first && part.batches.len() > want.max_bytes.min(bytes_left) {
                (part.batches, part.next_offset) = (Rope::default(), want.offset);
            }
            is_first &= part.batches.is_empty();
            bytes_left = bytes_left.saturating_sub(part.batches.len());
            Ok(part)
        });
        Fetched { parts: parts.collect(), memory }
    }
}
