//! Consumers of the partitions that are written without transactions. They report all that they read to the `History`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use siltlog_metadata::{Offset, TopicRef};
use siltlog_reader::{Fetch, FetchPartition, Isolation, ReadAhead, ReadError};
use siltlog_segment::{Batches, PlacedBatch};

use super::key_lookup::look_up;
use super::{parse_record_id, record_value};
use crate::process::Process;
use crate::topics::{DELETABLE, NON_TRANSACTIONAL, PLAIN, Partition};
use crate::world::World;

/// Follows every partition during the fault phase. Now and then it seeks to the start or the end of one, checks the
/// node's latest offset for it, or looks up a key in it.
pub async fn tail(world: Arc<World>, process: Process) {
    let (mut positions, mut read_ahead) = (BTreeMap::<Partition, i64>::new(), ReadAhead::default());
    while world.faults_enabled() {
        let partition = world.pick(NON_TRANSACTIONAL).unwrap();
        let (position, acknowledged_end) =
            (positions.entry(partition).or_default(), world.history.lock().acknowledged_end(partition));
        match world.draw(0..20) {
            0 => *position = 0,
            1..3 => *position = acknowledged_end,
            3..6 => {
                let arrival = process.manifest.poll_mark();
                world.sleep_ms(0..100).await;
                let Ok(head) = process.manifest.sync_since(arrival).await else { continue };
                let end_offset =
                    head.any_topic(partition.topic()).unwrap().partition(partition.index).unwrap().end_offset();
                assert!(
                    end_offset >= Offset(acknowledged_end),
                    "an acknowledged record is past a node's latest offset"
                );
            }
            6..12 if PLAIN.contains(&partition) => _ = look_up(&world, &process, partition).await,
            _ => {}
        }
        let _ = fetch_once(&world, &process, partition, position, &mut read_ahead).await;
        world.sleep_ms(1..300).await;
    }
}

/// Makes one fetch and checks its records. Advances `position`, and returns the offsets of the records.
async fn fetch_once(
    world: &World,
    process: &Process,
    partition: Partition,
    position: &mut i64,
    read_ahead: &mut ReadAhead,
) -> Result<Vec<i64>, ReadError> {
    let (topic, max_bytes) = (TopicRef::Id(partition.topic()), world.draw(1..20_000));
    let fetch = Fetch {
        partitions: vec![FetchPartition { topic, partition: partition.index, offset: Offset(*position), max_bytes }],
        max_bytes,
        min_bytes: 1,
        isolation: Isolation::Committed,
        compresses: true,
    };
    let fetched = process
        .reader
        .fetch(&fetch, read_ahead, tokio::time::sleep(Duration::from_millis(200)))
        .await
        .partitions
        .remove(0);
    let fetched = fetched.inspect_err(|error| match error {
        ReadError::Unavailable(_) => {}
        ReadError::Damaged { .. } if process.corruption.of_records.load(SeqCst) => {}
        ReadError::NoSuchTopic(_) if partition == DELETABLE => {}
        ReadError::OutOfRange { start_offset, .. } if *position < start_offset.0 => *position = start_offset.0,
        error => panic!("a consumer cannot read {partition:?} at {position}: {error}"),
    })?;
    let (mut history, mut offsets) = (world.history.lock(), Vec::new());
    for batch in Batches(fetched.batches.to_bytes()) {
        let batch = batch.ok().filter(|batch| batch.passes_crc()).expect("damaged records were served");
        let placed = PlacedBatch { base_offset: batch.base_offset(), batch };
        let visit = |Offset(offset), record: &siltlog_segment::Record<'_>| {
            let record_id = record.value.and_then(parse_record_id).expect("a record that nobody sent");
            assert_eq!(record.value, Some(&record_value(record_id, history.attempts[record_id.0].size_bytes)[..]));
            history.on_read(partition, offset, record_id);
            if offset >= *position {
                history.on_skip(partition, *position..offset);
                *position = offset + 1;
                offsets.push(offset);
            }
        };
        placed.for_each(visit).unwrap();
    }
    history.on_skip(partition, *position..fetched.next_offset.0);
    *position = fetched.next_offset.0;
    Ok(offsets)
}

/// Reads from `position` to the partition's present end, and returns the offsets of the records.
pub async fn read_to_end(world: &World, process: &Process, partition: Partition, mut position: i64) -> BTreeSet<i64> {
    let end_offset =
        world.chain.lock().head.any_topic(partition.topic()).unwrap().partition(partition.index).unwrap().end_offset();
    let (mut offsets, mut read_ahead) = (BTreeSet::new(), ReadAhead::default());
    while position < end_offset.0 {
        offsets
            .extend(fetch_once(world, process, partition, &mut position, &mut read_ahead).await.into_iter().flatten());
        world.sleep_ms(1..2).await;
    }
    offsets
}
