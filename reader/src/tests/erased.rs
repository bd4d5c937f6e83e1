//! Erased records are left out of every kind of read, before the compactor has removed them.

use siltlog_metadata::erasures::{EraseKeys, ErasedKeyHash, ErasureStage};

use super::*;

/// The key and the timestamp of each record of partition 0, in the order of their offsets.
type Log = Vec<(u8, i64)>;

struct Offsets(Vec<i64>);

impl RecordSink for Offsets {
    fn take(&mut self, _: u32, offset: Offset, _: &Record<'_>) {
        self.0.push(offset.0);
    }

    fn is_full(&self) -> bool {
        false
    }
}

impl Node {
    async fn write_keyed(&self, records: &[(u8, i64)], codec: Codec) {
        let mut builder = BatchBuilder::default();
        for &(key, timestamp_ms) in records {
            builder.push(&Record { timestamp_ms, key: Some(&[key]), value: Some(b"value"), ..Record::default() });
        }
        let incoming = vec![IncomingBatch { topic: topic(), partition: 0, batch: builder.finish(codec, None) }];
        let receipt = self.writer.stream().append(incoming, self.writer.budget().take(0).await).await;
        assert!(receipt.outcomes(std::future::pending::<()>()).await.iter().all(Result::is_ok));
    }

    async fn erase(&self, key: u8) {
        let key_hashes = ErasedKeyHash::pack([ErasedKeyHash::of(1.into(), &[key])]);
        let request = Request::EraseKeys(EraseKeys { topic: 1.into(), key_hashes, ..EraseKeys::default() });
        assert_eq!(self.manifest.submit(request).await.unwrap().refusal(), None);
    }

    /// Reads partition 0 as a client does that learns its position only from records.
    async fn read_without_gaps(&self, mut offset: i64, max_bytes: usize) -> Vec<(i64, i64)> {
        let (mut ahead, mut read) = (ReadAhead::default(), Vec::new());
        for _ in 0..1000 {
            let fetched = self.fetch_on(&mut ahead, request(0, offset, max_bytes), Duration::ZERO).await.unwrap();
            let new = Vec::from_iter(records(&fetched).into_iter().filter(|record| record.0 >= offset));
            assert!(!new.is_empty() || (fetched.batches.is_empty() && fetched.ends_in_gap), "nothing leads on");
            offset = new.last().map_or(offset, |last| last.0 + 1);
            read.extend(new);
            if fetched.next_offset == fetched.end_offset {
                return read;
            }
        }
        panic!("the consumer is stuck at offset {offset}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_read_gives_an_erased_record_and_every_other_record_keeps_its_offset() {
    for seed in 0..20 {
        let (mut rng, mut log) = (StdRng::seed_from_u64(seed), Log::new());
        let node = Node::start(&Bucket::default(), seed).await;
        let erased_share = [0.2, 0.9][seed as usize % 2];
        for _ in 0..15 {
            let count = rng.random_range(1..5);
            let record = |_| (u8::from(!rng.random_bool(erased_share)), rng.random_range(0..200));
            let batch = Log::from_iter((0..count).map(record));
            node.write_keyed(&batch, *Codec::ALL.choose(&mut rng).unwrap()).await;
            log.extend(batch);
        }
        node.erase(0).await;
        let mut left = Vec::from_iter((0..).zip(&log).filter(|(_, (key, _))| *key != 0).map(|(at, (_, ms))| (at, *ms)));
        let mut end = log.len() as i64;
        if seed % 4 < 2 {
            // A record that the key gets afterwards is not erased.
            node.write_keyed(&[(0, 7)], Codec::None).await;
            left.push((end, 7));
            end += 1;
        }
        let state = node.manifest.snapshot();
        let partition = locate(&state, &topic(), 0).unwrap().1;

        for (from, max_bytes) in [(0, 1), (0, usize::MAX), (end / 2, 200), (end - 1, 1)] {
            let expected = Vec::from_iter(left.iter().copied().filter(|(offset, _)| *offset >= from));
            assert_eq!(node.read_without_gaps(from, max_bytes).await, expected, "seed {seed}");
        }
        let find = async |query| {
            let found = node.reader.find_by_time(&state, &topic(), 0, query).await.unwrap();
            found.map(|found| (found.offset.0, found.timestamp_ms))
        };
        for time_ms in (0..220).step_by(20) {
            let first = left.iter().copied().find(|(_, ms)| *ms >= time_ms);
            assert_eq!(find(TimeQuery::AtOrAfter(time_ms)).await, first, "seed {seed}");
            assert_eq!(find(TimeQuery::Committed(time_ms)).await, first, "seed {seed}");
        }
        let greatest = left.iter().copied().rev().max_by_key(|(_, ms)| *ms);
        assert_eq!(find(TimeQuery::Greatest).await, greatest, "seed {seed}");
        if let [.., second_last, _] = left[..] {
            assert_eq!(node.reader.offset_of_last_records(partition, 2).await, Ok(Offset(second_last.0)));
        }
        let step = StepRequest {
            partition: 0,
            offsets: Offset::ZERO..Offset(end),
            times: TimeRange::between(OffsetSpec::Start, OffsetSpec::End, 0),
            direction: Direction::Forward,
            max_bytes: 1 << 20,
            max_records: u64::MAX,
        };
        let stepped = node.reader.read_step(partition, step, None, Offsets(Vec::new())).await.unwrap();
        assert_eq!(stepped.sink.0, Vec::from_iter(left.iter().map(|(offset, _)| *offset)), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_memory_cache_is_emptied_once_an_erasure_has_been_rewritten() {
    let node = Node::start(&Bucket::default(), 1).await;
    // These fill most of the cache, so it can hold them again only if it has got all its room back.
    node.write_large(0, 40).await;
    node.erase(0).await;
    let replay = async || {
        sleep(Duration::from_secs(1)).await;
        node.replay(0).await;
        node.blocks_read()
    };
    assert_eq!([replay().await, replay().await], [40, 40]);

    let erasure = node.manifest.snapshot().erasures(1.into()).unwrap().last().clone();
    for request in [erasure.fence_request(), erasure.advance_request(ErasureStage::Rewritten)] {
        assert_eq!(node.manifest.submit(request).await.unwrap().refusal(), None);
    }

    assert_eq!([replay().await, replay().await], [80, 80]);
}
