use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use siltlog_metadata::{Offset, TopicRef};
use siltlog_reader::{Fetch, FetchPartition, Isolation, ReadAhead, ReadError};
use siltlog_segment::{Batches, PlacedBatch};

use super::{mark, value};
use crate::history::{FICKLE, PARTS, Part};
use crate::process::Process;
use crate::world::World;

/// Follows every partition, and now and then starts one again, or asks for its latest offset.
pub async fn tail(world: Arc<World>, node: Process) {
    let (mut positions, mut ahead) = (BTreeMap::<Part, i64>::new(), ReadAhead::default());
    while world.is_stormy() {
        let part = world.pick(PARTS).unwrap();
        let (position, acknowledged_end) =
            (positions.entry(part).or_default(), world.history.lock().acknowledged_end(part));
        match world.draw(0..20) {
            0 => *position = 0,
            1..3 => *position = acknowledged_end,
            3..6 => {
                let arrival = node.manifest.arrival();
                world.sleep_ms(0..100).await;
                let Ok(head) = node.manifest.sync_since(arrival).await else { continue };
                let end_offset = head.any_topic(part.topic()).unwrap().partition(part.1).unwrap().end_offset();
                assert!(
                    end_offset >= Offset(acknowledged_end),
                    "an acknowledged record is past a node's latest offset"
                );
            }
            _ => {}
        }
        let _ = read(&world, &node, part, position, &mut ahead).await;
        world.sleep_ms(1..300).await;
    }
}

/// One fetch. Moves `position` on, and gives the offsets of the records.
async fn read(
    world: &World,
    node: &Process,
    part: Part,
    position: &mut i64,
    ahead: &mut ReadAhead,
) -> Result<Vec<i64>, ReadError> {
    let (topic, max_bytes) = (TopicRef::Id(part.topic()), world.draw(1..20_000));
    let fetch = Fetch {
        partitions: vec![FetchPartition { topic, partition: part.1, offset: Offset(*position), max_bytes }],
        max_bytes,
        min_bytes: 1,
        isolation: Isolation::Committed,
    };
    let fetched =
        node.reader.fetch(&fetch, ahead, tokio::time::sleep(Duration::from_millis(200))).await.partitions.remove(0);
    let fetched = fetched.inspect_err(|error| match error {
        ReadError::Unavailable(_) => {}
        ReadError::Damaged { .. } if node.lies.about_records.load(SeqCst) => {}
        ReadError::NoSuchTopic(_) if part == FICKLE => {}
        ReadError::OutOfRange { start_offset, .. } if *position < (*start_offset).0 => *position = (*start_offset).0,
        error => panic!("a consumer cannot read {part:?} at {position}: {error}"),
    })?;
    let (mut history, mut offsets) = (world.history.lock(), Vec::new());
    for batch in Batches(fetched.batches.to_bytes()) {
        let batch = batch.ok().filter(|batch| batch.passes_crc()).expect("damaged records were served");
        let placed = PlacedBatch { base_offset: batch.base_offset(), batch };
        let visit = |Offset(offset), record: &siltlog_segment::Record<'_>| {
            let found = record.value.and_then(mark).expect("a record that nobody sent");
            assert_eq!(record.value, Some(&value(found, history.sendings[found.0].size_bytes)[..]));
            history.saw(part, offset, found);
            if offset >= *position {
                history.passed_over(part, *position..offset);
                *position = offset + 1;
                offsets.push(offset);
            }
        };
        placed.for_each(visit).unwrap();
    }
    history.passed_over(part, *position..fetched.next_offset.0);
    *position = fetched.next_offset.0;
    Ok(offsets)
}

/// Reads from `position` to where the partition ends now, and gives the offsets of the records.
pub async fn read_to_end(world: &World, node: &Process, part: Part, mut position: i64) -> BTreeSet<i64> {
    let end_offset = world.chain.lock().head.any_topic(part.topic()).unwrap().partition(part.1).unwrap().end_offset();
    let (mut offsets, mut ahead) = (BTreeSet::new(), ReadAhead::default());
    while position < end_offset.0 {
        offsets.extend(read(world, node, part, &mut position, &mut ahead).await.into_iter().flatten());
        world.sleep_ms(1..2).await;
    }
    offsets
}
