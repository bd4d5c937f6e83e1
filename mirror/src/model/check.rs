//! Reads a copy as a Kafka consumer does, and compares it with the model.

use std::collections::{BTreeMap, BTreeSet};

use siltlog_metadata::{Offset, State, TopicId, TopicIdPartition, TopicRef};
use siltlog_reader::{Fetch, FetchPartition, Isolation, ReadAhead, ReadError, Reader};
use siltlog_segment::{Batches, PlacedBatch, Record};

use super::{ModelRecord, ModelSource};

/// Reads a partition's committed records from `offset` on. It goes by the list of aborts and the markers alone, as a
/// client must.
pub async fn read_committed(
    reader: &Reader,
    topic: TopicId,
    partition: u32,
    mut offset: Offset,
) -> Result<BTreeMap<Offset, ModelRecord>, ReadError> {
    let (mut records, text) = (BTreeMap::new(), |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned());
    loop {
        let partitions = vec![FetchPartition { topic: TopicRef::Id(topic), partition, offset, max_bytes: 700 }];
        let fetch =
            Fetch { partitions, max_bytes: 700, min_bytes: 0, isolation: Isolation::Committed, compresses: true };
        let fetched = reader.fetch(&fetch, &mut ReadAhead::default(), async {}).await.partitions.remove(0)?;
        let (mut ahead, mut aborting) = (fetched.aborted.all().to_vec(), BTreeSet::new());
        for batch in Batches(fetched.batches.to_bytes()).map(|batch| batch.expect("a valid batch")) {
            assert!(batch.passes_crc() && batch.leader_epoch() == Some(0), "a consumer gets a bad batch");
            let placed = PlacedBatch { base_offset: batch.base_offset(), batch };
            let reached = ahead.extract_if(.., |abort| abort.first_offset() < placed.end_offset());
            aborting.extend(reached.map(|abort| abort.producer_id));
            match placed.batch.transactional_producer_id() {
                Some(id) if placed.batch.is_marker() => {
                    _ = placed.batch.marker_commits() == Ok(Some(false)) && aborting.remove(&id)
                }
                Some(id) if aborting.contains(&id) => {}
                _ => {
                    let keep = |at, record: &Record<'_>| {
                        let (key, value) = (text(record.key.unwrap_or_default()), record.value.map(text));
                        let record = ModelRecord { key, value, timestamp_ms: record.timestamp_ms };
                        assert!(at < offset || records.insert(at, record).is_none(), "two records have one offset");
                    };
                    placed.for_each(keep).expect("a valid batch");
                }
            }
        }
        if fetched.next_offset >= fetched.stable_offset {
            return Ok(records);
        }
        assert!(fetched.next_offset > offset, "a consumer is stuck at {offset}");
        offset = fetched.next_offset;
    }
}

impl ModelSource {
    /// Asserts that the copy of `name` has nothing that the source did not commit. Unless it has diverged, it must also
    /// have all that the source has, and the groups' offsets. `state` must be the head, and nothing may be changing.
    pub async fn assert_copied(&self, reader: &Reader, state: &State, name: &str) {
        let topic = state.topic_named(name).expect("the topic has been copied");
        let mirror = state.mirror(topic.id).expect("the topic is a mirror");
        for (index, partition) in topic.partitions() {
            let copy =
                read_committed(reader, topic.id, index, partition.start_offset()).await.expect("the copy is read");
            let (log, at) = (self.log(name, index).clone(), format!("in partition {index} of {name}"));
            let is_part_of = |history: &BTreeMap<_, _>| copy.iter().all(|(offset, it)| history.get(offset) == Some(it));
            if mirror.has_diverged() {
                let history = log.committed_history();
                assert!(
                    log.earlier_histories.iter().chain([&history]).any(is_part_of),
                    "a copy mixes two histories {at}"
                );
                continue;
            }
            assert!(is_part_of(&log.committed_history()), "a copy has a record that its source does not {at}");
            let offsets = log.offsets();
            assert_eq!(
                (partition.stable_offset(), partition.end_offset()),
                (offsets.stable_offset, offsets.end_offset),
                "{at}"
            );
            if mirror.follows_start(&topic.config) {
                assert_eq!(partition.start_offset(), offsets.start_offset, "the start differs {at}");
            }
            let source = log.committed();
            if topic.config.compacts {
                assert_eq!(latest_values(&copy), latest_values(&source), "a copy has other keys than its source {at}");
            } else {
                assert!(source.keys().all(|offset| copy.contains_key(offset)), "a copy lacks a record {at}");
            }
        }
        for (group, offsets) in &self.lock().offsets {
            let copied = offsets.iter().filter(|((of, _), _)| **of == *name && !mirror.has_diverged());
            for ((_, index), offset) in copied {
                let topic_partition = TopicIdPartition { topic: topic.id, partition: *index };
                let position = state.group(group).and_then(|group| group.position(topic_partition)?.offset());
                assert_eq!(position, Some(*offset), "group {group} has another offset in partition {index} of {name}");
            }
        }
    }
}

/// The offset of each key's last record, unless that is a tombstone.
fn latest_values(records: &BTreeMap<Offset, ModelRecord>) -> BTreeMap<&str, Offset> {
    let mut latest = BTreeMap::from_iter(records.iter().map(|(offset, record)| (record.key.as_str(), *offset)));
    latest.retain(|_, offset| records[offset].value.is_some());
    latest
}
