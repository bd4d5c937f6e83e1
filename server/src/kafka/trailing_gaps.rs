//! Answers a consumer that has reached a trailing gap: offsets at the end of a partition whose records have been
//! removed.
//!
//! As in Kafka, the consumer gets a batch with no records, which moves its position to the end. Any record there, even
//! a control record, would reach the application in some clients. A client that cannot get past an empty batch asks for
//! the same offset again, and is then made to wait for new records as if it were at the end.

use std::collections::BTreeMap;
use std::ops::Range;

use kafka_protocol::messages::FetchRequest;
use siltlog_metadata::{Offset, TopicRef};
use siltlog_reader::{Fetch, FetchPartition, FetchedPartition, ReadError};
use siltlog_segment::Batch;

/// The partitions for which a connection's last response had nothing but a trailing gap, each with that gap's offsets.
#[derive(Default)]
pub(super) struct TrailingGaps(BTreeMap<(TopicRef, u32), Range<Offset>>);

/// Whether the client that sent this request may be given an empty batch.
///
/// After a response that has only an empty batch, kafka-go goes back to offset 1 and delivers the partition again. It
/// does not name itself, so it is recognised by the form of its fetch. Sarama may use that form too. That does no harm,
/// since sarama shows its application no position that would have to reach the end.
pub(super) fn accepts_empty_batches(request: &FetchRequest, version: i16) -> bool {
    let has_one_partition = matches!(&request.topics[..], [topic] if topic.partitions.len() == 1);
    !(version == 10 && request.session_epoch == -1 && has_one_partition)
}

impl TrailingGaps {
    /// If `fetch` asks again for the start of a gap, returns a fetch for what follows the gap. Use the result only to
    /// wait for records. Reading with it could skip some, since the name may by now belong to another topic.
    pub fn skip(&self, fetch: &Fetch) -> Option<Fetch> {
        let gap_end = |requested: &FetchPartition| {
            let gap = self.0.get(&(requested.topic.clone(), requested.partition))?;
            (gap.start == requested.offset).then_some(gap.end)
        };
        if self.0.is_empty() || fetch.partitions.iter().all(|requested| gap_end(requested).is_none()) {
            return None;
        }
        let past_gap = |requested: &FetchPartition| FetchPartition {
            offset: gap_end(requested).unwrap_or(requested.offset),
            ..requested.clone()
        };
        Some(Fetch { partitions: fetch.partitions.iter().map(past_gap).collect(), ..*fetch })
    }

    /// Adds an empty batch to each result that ends in a gap, and remembers the partitions that had nothing else.
    pub fn fill(
        &mut self,
        fetch: &Fetch,
        results: &mut [Result<FetchedPartition, ReadError>],
        accepts_empty_batches: bool,
    ) {
        self.0.clear();
        for (requested, result) in fetch.partitions.iter().zip(results) {
            let Some(fetched) = result.as_mut().ok().filter(|fetched| fetched.ends_in_gap) else { continue };
            if fetched.batches.is_empty() {
                self.0.insert((requested.topic.clone(), requested.partition), requested.offset..fetched.next_offset);
            }
            if accepts_empty_batches {
                Batch::empty().stamp_into(fetched.next_offset - 1, &mut fetched.batches);
            } else if fetched.batches.is_empty() {
                // kafka-go takes a response with no batch for a broken one, unless it says that the log ends here.
                (fetched.stable_offset, fetched.end_offset) = (requested.offset, requested.offset);
            }
        }
    }
}
