//! How a consumer is answered where a partition's last records have been removed.
//!
//! As in Kafka, it gets a batch with no records that leads to the end. Any record there, a control record too, would reach
//! the application in some clients. A client that cannot pass an empty batch asks for the same offset again, and then waits
//! for new records as if it were at the end.

use std::collections::BTreeMap;
use std::ops::Range;

use kafka_protocol::messages::FetchRequest;
use siltlog_metadata::{Offset, TopicRef};
use siltlog_reader::{Fetch, FetchPartition, FetchedPartition, ReadError};
use siltlog_segment::Batch;

/// The partitions for which a connection's last answer had nothing but vacant offsets, with those offsets.
#[derive(Default)]
pub(super) struct VacantEnds(BTreeMap<(TopicRef, u32), Range<Offset>>);

/// After an answer that has only an empty batch, kafka-go goes back to offset 1 and delivers the partition again. It does
/// not name itself, so it is known by the form of its fetch. Sarama may use that form too, and shows its application no
/// position that would have to reach the end.
pub(super) fn takes_empty_batches(request: &FetchRequest, version: i16) -> bool {
    let has_one_partition = matches!(&request.topics[..], [topic] if topic.partitions.len() == 1);
    !(version == 10 && request.session_epoch == -1 && has_one_partition)
}

impl VacantEnds {
    /// If `fetch` asks again for offsets that were vacant, returns one that asks for what follows them. That one only says
    /// how long to wait. Reading by it could skip records, since the name may by now be another topic's.
    pub fn skip(&self, fetch: &Fetch) -> Option<Fetch> {
        let end_of = |want: &FetchPartition| {
            let vacant = self.0.get(&(want.topic.clone(), want.partition))?;
            (vacant.start == want.offset).then_some(vacant.end)
        };
        if self.0.is_empty() || fetch.partitions.iter().all(|want| end_of(want).is_none()) {
            return None;
        }
        let wants = fetch
            .partitions
            .iter()
            .map(|want| FetchPartition { offset: end_of(want).unwrap_or(want.offset), ..want.clone() });
        Some(Fetch { partitions: wants.collect(), ..*fetch })
    }

    /// Completes the parts that end in vacant offsets, and remembers those that have nothing else.
    pub fn answer(
        &mut self,
        fetch: &Fetch,
        parts: &mut [Result<FetchedPartition, ReadError>],
        takes_empty_batches: bool,
    ) {
        self.0.clear();
        for (want, part) in fetch.partitions.iter().zip(parts) {
            let Some(part) = part.as_mut().ok().filter(|part| part.ends_in_gap) else { continue };
            if part.batches.is_empty() {
                self.0.insert((want.topic.clone(), want.partition), want.offset..part.next_offset);
            }
            if takes_empty_batches {
                Batch::empty().stamp_into(part.next_offset - 1, &mut part.batches);
            } else if part.batches.is_empty() {
                // kafka-go takes an answer with no batch for a broken one, unless it says that the log ends here.
                (part.stable_offset, part.end_offset) = (want.offset, want.offset);
            }
        }
    }
}
