//! Any batches fetch back as the same records after repacking, from any offset.

use rand::prelude::*;
use siltlog_segment::BatchSequence;
use siltlog_store::faulty::seeds;

use super::repack::leaves;
use super::transactions::Producer;
use super::*;

/// All that a consumer can tell about a record, and about the batch that it came in.
#[derive(Debug, Clone, PartialEq)]
struct SeenRecord {
    offset: Offset,
    timestamp_ms: i64,
    key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
    headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    codec: Codec,
    /// The producer's id and epoch, and the record's sequence number.
    sequence: Option<(i64, i16, i64)>,
    is_transactional: bool,
    is_hidden: bool,
}

fn random_bytes(rng: &mut StdRng, max_bytes: usize) -> Vec<u8> {
    (0..rng.random_range(0..=max_bytes)).map(|_| rng.random()).collect()
}

fn random_json(rng: &mut StdRng, depth: u32) -> String {
    let scalars = ["null", "true", "-0", "007", "1.50", "1e+9", "9223372036854775808", r#""a\"\u00e9é""#, r#""""#];
    let items = |rng: &mut StdRng, item: &dyn Fn(&mut StdRng) -> String| {
        Vec::from_iter((0..rng.random_range(0..5)).map(|_| item(rng)))
            .join([",", ",", ", ", "\n,"].choose(rng).unwrap())
    };
    let field = |rng: &mut StdRng| format!(r#""field{}":{}"#, rng.random_range(0..6), random_json(rng, depth + 1));
    match if depth == 0 { 0 } else { rng.random_range(depth.min(2)..8) } {
        0 | 2 if depth < 4 => format!("{{{}}}", items(rng, &field)),
        1 => format!("[{}]", items(rng, &|rng| random_json(rng, depth + 1))),
        3..6 => (rng.random::<i64>() >> rng.random_range(0..64)).to_string(),
        _ => scalars.choose(rng).unwrap().to_string(),
    }
}

/// A value that is JSON, nearly JSON, binary or null.
fn random_value(rng: &mut StdRng) -> Option<Vec<u8>> {
    let mut value = random_json(rng, 0).into_bytes();
    let at = rng.random_range(0..value.len());
    match rng.random_range(0..14) {
        0 => return None,
        1 => value = random_bytes(rng, 40),
        2 => value.truncate(at),
        3 => value[at] = rng.random(),
        4 => drop(value.splice(..0, [0, 0, 0, 0, 7])),
        5 => value.push(b'\n'),
        _ => {}
    }
    Some(value)
}

fn random_batch(rng: &mut StdRng, now_ms: i64) -> BatchBuilder {
    let mut builder = BatchBuilder::default();
    for _ in 0..*[1, 1, 3, 3, 20].choose(rng).unwrap() {
        let key = Some(format!("key-{}", rng.random_range(0..400))).filter(|_| rng.random_bool(0.95));
        let (value, trace) = (random_value(rng), random_bytes(rng, 4));
        let header = |_| Header {
            key: [&b"trace"[..], b"", b"\xff"].choose(rng).unwrap(),
            value: [None, Some(&b""[..]), Some(&trace)].choose(rng).copied().unwrap(),
        };
        let headers = (0..[0, 0, 1, 3][value.as_ref().map_or(0, Vec::len) % 4]).map(header).collect();
        let timestamp_ms = match rng.random_range(0..30) {
            0 => -1,
            1 => rng.random_range(0..now_ms),
            _ => now_ms - rng.random_range(0..50),
        };
        builder.push(&Record {
            timestamp_ms,
            key: key.as_deref().map(str::as_bytes),
            value: value.as_deref(),
            headers,
        });
    }
    builder
}

/// Makes one fetch, and returns its records from `offset` on with the offset at which to continue.
async fn fetch_once(process: &Process, offset: Offset, max_bytes: usize) -> (Vec<SeenRecord>, Offset) {
    let (fetched, mut seen) = (process.fetch(1, 0, offset.0, max_bytes).await.unwrap(), Vec::new());
    let batches = fetched_batches(&fetched);
    assert!(fetched.batches.len() <= max_bytes || batches.len() == 1);
    for placed @ PlacedBatch { base_offset, batch } in &batches {
        let mut max_timestamp_ms = i64::MIN;
        let note = |offset: Offset, record: &Record<'_>| {
            max_timestamp_ms = max_timestamp_ms.max(record.timestamp_ms);
            let sequence = |BatchSequence { producer_id, producer_epoch, base_sequence }| {
                (producer_id, producer_epoch, i64::from(base_sequence) + (offset - *base_offset))
            };
            seen.push(SeenRecord {
                offset,
                timestamp_ms: record.timestamp_ms,
                key: record.key.map(Vec::from),
                value: record.value.map(Vec::from),
                headers: record.headers.iter().map(|header| (header.key.into(), header.value.map(Vec::from))).collect(),
                codec: batch.codec().unwrap(),
                sequence: batch.sequence().map(sequence),
                is_transactional: batch.is_transactional(),
                is_hidden: fetched.aborted.hides(placed),
            });
        };
        placed.for_each(note).unwrap();
        assert!(batch.passes_crc() && batch.max_timestamp_ms() == max_timestamp_ms);
    }
    seen.retain(|record| record.offset >= offset);
    (seen, fetched.next_offset)
}

async fn fetch_all(process: &Process) -> Vec<SeenRecord> {
    let (partition, mut all) = (process.partition(1, 0).await, Vec::new());
    let mut offset = partition.start_offset();
    while offset < partition.stable_offset() {
        let seen;
        (seen, offset) = fetch_once(process, offset, 1 << 20).await;
        all.extend(seen);
    }
    all
}

/// Writes a history that is never repacked. It has open and ended transactions, and may have gaps.
async fn write_history(cluster: &Cluster, a: &Process, rng: &mut StdRng) {
    let mut producers = [Producer::start(a, "x").await, Producer::start(a, "y").await];
    let (mut next_sequence, mut codec, mut sender) = (0, Codec::None, 0);
    for step in 0..150 {
        if rng.random_bool(0.2) {
            (codec, sender) = (*Codec::ALL.choose(rng).unwrap(), rng.random_range(0..4));
        }
        let builder = random_batch(rng, cluster.now_ms());
        match producers.get_mut(sender) {
            Some(producer) => {
                producer.send_batch(a, 1, builder, codec).await;
                if rng.random_bool(0.3) {
                    producer.end(a, rng.random()).await;
                }
            }
            None if sender == 2 => a.send_batch(1, builder.finish(codec, None)).await,
            None => {
                let sequence = BatchSequence { producer_id: 7, producer_epoch: 0, base_sequence: next_sequence };
                next_sequence += builder.record_count();
                a.send_batch(1, builder.finish(codec, Some(sequence))).await;
            }
        }
        cluster.advance_clock(rng.random_range(0..3));
        match step {
            40 if rng.random_bool(0.3) => a.configure(1, "message.timestamp.type", "LogAppendTime").await,
            60 => a.configure(1, "message.timestamp.type", "CreateTime").await,
            80 | 130 => {
                for producer in producers.iter_mut().filter(|producer| producer.has_sent()) {
                    producer.end(a, rng.random()).await;
                }
                a.configure(1, "cleanup.policy", if step == 80 && rng.random() { "compact" } else { "delete" }).await;
                a.compact_thoroughly().await;
                a.configure(1, "cleanup.policy", "delete").await;
            }
            _ => {}
        }
    }
    a.trim(1, 0, rng.random_range(0..10)).await;
}

#[tokio::test(start_paused = true)]
async fn any_batches_fetch_back_as_the_same_records_from_any_offset() {
    let (mut repacked_leaves, mut all_leaves) = (0, 0);
    for seed in seeds(0..12) {
        println!("seed {seed}");
        let rng = &mut StdRng::seed_from_u64(seed);
        let size_targets = SizeTargets { block_bytes: *[6000, 1 << 20].choose(rng).unwrap(), ..SizeTargets::default() };
        let (cluster, a) = Cluster::with_topic(size_targets, &[("siltlog.repack", "false")]).await;
        write_history(&cluster, &a, rng).await;
        let expected = fetch_all(&a).await;
        a.configure(1, "siltlog.repack", "true").await;
        assert_eq!(a.compact_thoroughly().await.problems, [""; 0]);

        let b = cluster.start().await;
        assert_eq!(fetch_all(&b).await, expected);
        let partition = b.partition(1, 0).await;
        for offset in (partition.start_offset().0..partition.stable_offset().0).map(Offset) {
            // Only a fetch with a large limit is served from the blocks that the cache has recompressed.
            let max_bytes = if rng.random_bool(0.05) { 1 << 20 } else { rng.random_range(1..1500) };
            let (seen, next_offset) = fetch_once(&b, offset, max_bytes).await;
            assert!(next_offset > offset);
            assert!(seen.iter().eq(expected.iter().filter(|record| (offset..next_offset).contains(&record.offset))));
        }
        cluster.assert_undamaged().await;
        let leaves = leaves(&b, 1, 0).await;
        repacked_leaves += leaves.iter().filter(|leaf| leaf.block.is_repacked).count();
        all_leaves += leaves.len();
    }
    assert!(repacked_leaves * 4 > all_leaves * 3, "only {repacked_leaves} of {all_leaves} leaves were repacked");
}
