//! Look-ups by key, which skip blocks by their segments' key indexes and yet must find every record of the key.

use std::collections::BTreeSet;

use siltlog_metadata::Offset;
use siltlog_reader::{Direction, IndexedSchema, KeyDecoding, KeyLookup, ReadError, RecordSink, StepRequest, TimeRange};
use siltlog_records::key_index::key_hash;
use siltlog_segment::Record;

use crate::process::Process;
use crate::topics::Partition;
use crate::world::World;

/// The offsets at which a key has been found.
struct KeyOffsets {
    key: [u8; 1],
    offsets: BTreeSet<i64>,
}

/// The simulation's keys have no schema.
struct NoSchemas;

/// Looks up a random key in a partition that loses no records, and checks the result against the `History`. It fails
/// if an object cannot be read, as when a compactor has just replaced it.
pub async fn look_up(world: &World, process: &Process, partition: Partition) -> Result<(), ReadError> {
    let (key, state) = ([world.draw(0..8)], process.manifest.snapshot());
    let Some(stored) = state.any_partition(partition.topic(), partition.index) else { return Ok(()) };
    let (lookup, mut sink) =
        (KeyLookup::new(vec![key_hash(&key)], NoSchemas), KeyOffsets { key, offsets: BTreeSet::new() });
    let mut step = StepRequest {
        partition: partition.index,
        offsets: Offset::ZERO..stored.end_offset(),
        times: TimeRange::default(),
        direction: if world.chance(0.5) { Direction::Forward } else { Direction::Backward },
        max_bytes: world.draw(1..20_000),
        max_records: u64::MAX,
    };
    while !step.offsets.is_empty() {
        let outcome = process.reader.read_step(stored, step.clone(), Some(&lookup), sink).await?;
        (sink, step.offsets) = (outcome.sink, outcome.unread);
    }
    let known = world.history.lock().offsets_of_key(partition, key[0], stored.end_offset().0);
    assert!(sink.offsets.is_superset(&known), "a look-up by key has missed a record of {partition:?}");
    Ok(())
}

impl RecordSink for KeyOffsets {
    fn take(&mut self, _: u32, offset: Offset, record: &Record<'_>) {
        self.offsets.extend((record.key == Some(&self.key)).then_some(offset.0));
    }

    fn is_full(&self) -> bool {
        false
    }
}

impl KeyDecoding for NoSchemas {
    fn agrees_with(&self, _: u32, _: &[IndexedSchema]) -> bool {
        true
    }

    fn may_have_schema_from(&self, _: u32) -> bool {
        false
    }
}
