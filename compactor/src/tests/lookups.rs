//! Look-ups by key find exactly what a full scan finds, and read little else.

use std::ops::Range;

use rand::prelude::*;
use siltlog_metadata::schemas::{RegisterSchema, Schema, SchemaChange, SchemaType};
use siltlog_reader::{OffsetSpec, RecordSink};
use siltlog_records::decode::{FoundSchema, SchemaCatalog};
use siltlog_records::follow::{Selection, TopicFollower};
use siltlog_records::key_index::key_hash;
use siltlog_records::search::{Order, Search};
use siltlog_records::{Filter, RecordSelector};
use siltlog_store::faulty::seeds;

use super::transactions::Producer;
use super::*;
use crate::verify::key_index::KeyIndexVerifier;

/// The partition and the offset of each record that was found, in that order.
type Places = Vec<(u32, i64)>;

/// A sink that is full after every third record, so that rounds also end in the middle of a block.
struct Matches {
    selector: RecordSelector,
    places: Places,
    room: usize,
}

const EVERYTHING: Selection =
    Selection { partition: None, from: OffsetSpec::Start, last_records: None, until: None, follows: false };
const SEGMENT_PER_PASS: SizeTargets = SizeTargets { finished_segment_bytes: 0, segment_bytes: 1 << 20, ..TINY };

impl RecordSink for Matches {
    fn take(&mut self, partition: u32, offset: Offset, record: &Record<'_>) {
        if self.selector.select(record).is_some() {
            self.places.push((partition, offset.0));
            self.room -= 1;
        }
    }

    fn is_full(&self) -> bool {
        self.room == 0
    }
}

/// One way to store the key `number`, and what a user would type to find it. Schema 1 is a string, and 2 a long.
fn key_form(form: usize, number: u8) -> (String, String) {
    let schema = r#"{"type":"struct","fields":[{"type":"int32","optional":false,"field":"id"}],"optional":false}"#;
    match form {
        0 => (format!("k{number}"), format!("k{number}")),
        1 => (format!("\0\0\0\0\x01\x06a {number}"), format!("a {number}")),
        2 => (format!("\0\0\0\0\x02{}", char::from(2 * number)), number.to_string()),
        3 => (format!(r#"{{"schema":{schema},"payload":{{"id":{number}}}}}"#), format!(r#"{{ "id": {number} }}"#)),
        _ => (format!("\x02{}", char::from(number)), format!("02 {number:02x}")),
    }
}

impl Process {
    async fn register(&self, number: u128, text: &str) {
        let schema = Schema { guid: number.into(), fingerprint: number.into(), text: text.into(), ..Schema::default() };
        let state = self.manifest.sync().await.unwrap();
        let request = RegisterSchema::checked_against(state.schemas(), &number.to_string(), schema);
        self.run(SchemaChange::Register(request).into()).await;
    }

    fn selector(&self, key: &str) -> RecordSelector {
        let manifest = self.manifest.clone();
        let catalog = SchemaCatalog::of_state(move || manifest.snapshot());
        RecordSelector::new(Filter::new(Some(key.into()), None, true), catalog, false)
    }

    /// Reads topic 1 as `siltlog consume --key` does, or without `skips` by fetching all of it.
    async fn consume(&self, selector: &RecordSelector, selection: Selection, skips: bool) -> Result<Places, ReadError> {
        let (reader, state) = (&self.reader, self.manifest.snapshot());
        let topic = state.topic(topic(1)).unwrap();
        let mut follower = TopicFollower::start(reader, &state, topic, selection, Some(selector), 0, drop).await?;
        let mut sink = Matches { selector: selector.clone(), places: Vec::new(), room: 0 };
        loop {
            let fetch = follower.next_fetch(1 << 20);
            if fetch.partitions.is_empty() {
                sink.places.sort_by_key(|(partition, _)| *partition);
                return Ok(sink.places);
            }
            sink.room = 3;
            let round = if skips && follower.is_in_sealed_history() {
                follower.read_by_key(selector.key_lookup().unwrap(), sink).await
            } else {
                let fetched = reader.fetch(&fetch, &mut ReadAhead::default(), sleep(PAUSE)).await;
                follower.read(&fetch, fetched.partitions, sink).await
            };
            round.failure.map_or(Ok(()), |(_, error)| Err(error))?;
            sink = round.sink;
        }
    }

    async fn look_up(&self, key: &str) -> Result<Places, ReadError> {
        self.consume(&self.selector(key), EVERYTHING, true).await
    }

    /// Pages through a search of topic 1. Returns what it found and the number of pages.
    async fn search(&self, selector: &RecordSelector, order: Order, limit: usize) -> (Places, usize) {
        let (reader, state) = (&self.reader, self.manifest.snapshot());
        let (topic, search) = (state.topic(topic(1)).unwrap(), Search { order, selector: selector.clone(), limit });
        let mut cursor =
            Some(search.begin(reader, &state, topic, 0..topic.partition_count(), None, 0).await.unwrap().0);
        let (mut places, mut pages) = (Vec::new(), 0);
        while let Some(from) = cursor {
            let page = search.run(reader, topic, &from).await.unwrap();
            let text = String::from_utf8(page.records.into_parts().0).unwrap();
            let field = |record: &str, name: &str| {
                record.split_once(name).unwrap().1.split(',').next().unwrap().parse::<i64>().unwrap()
            };
            let place = |record: &str| (field(record, r#""partition":"#) as u32, field(record, r#""offset":"#));
            places.extend(text.split(r#"{"topic""#).skip(1).map(place));
            (cursor, pages) = (page.next_cursor, pages + 1);
        }
        places.sort_unstable();
        (places, pages)
    }

    /// Compares each way of looking `key` up with a full scan, and returns how many records have it.
    async fn check_key(&self, key: &str, rng: &mut StdRng) -> usize {
        let selector = self.selector(key);
        let all = self.consume(&selector, EVERYTHING, false).await.unwrap();
        assert_eq!(self.consume(&selector, EVERYTHING, true).await.unwrap(), all, "{key}");
        for order in [Order::Oldest, Order::Newest] {
            assert_eq!(self.search(&selector, order, rng.random_range(1..9)).await.0, all, "{key}, {order:?}");
        }

        let (from, until) = (rng.random_range(0..40), rng.random_range(20..150));
        let [from_spec, until_spec] = [from, until].map(|offset| OffsetSpec::Offset(Offset(offset)));
        let range = Selection { from: from_spec, until: Some(until_spec), ..EVERYTHING };
        let within = all.iter().filter(|(_, offset)| (from..until).contains(offset));
        assert!(self.consume(&selector, range, true).await.unwrap().iter().eq(within), "{key} in {from}..{until}");

        let count = rng.random_range(0..4);
        let last = self.consume(&selector, Selection { last_records: Some(count as u64), ..EVERYTHING }, true).await;
        let expected = all.chunk_by(|a, b| a.0 == b.0).flat_map(|run| &run[run.len().saturating_sub(count)..]);
        assert!(last.unwrap().iter().eq(expected), "the last {count} of {key}");
        all.len()
    }
}

/// Returns how many records were found for each form of key.
async fn random_history(seed: u64) -> [usize; 5] {
    let mut rng = StdRng::seed_from_u64(seed);
    let (finished_segment_bytes, block_bytes) = (rng.random_range(0..2) * 2000, rng.random_range(300..1500));
    let size_targets = SizeTargets { finished_segment_bytes, block_bytes, max_keys: 1000, ..TINY };
    let (cluster, a) = Cluster::with_topic(size_targets, &[("delete.retention.ms", "0")]).await;
    a.create(2, 1, &[]).await;
    a.register(1, r#""string""#).await;
    let (mut producer, mut is_open) = (Producer::start(&a, "p").await, false);
    let (mut partitions, mut found) = (1, [0; 5]);
    for step in 0..100 {
        let form = rng.random_range(0..5);
        let random_row = |_| {
            let key = key_form(if rng.random_bool(0.8) { form } else { 0 }, rng.random_range(0..10)).0;
            row(
                &key,
                Some("a value that repeats, and so makes a block worth repacking").filter(|_| rng.random_bool(0.9)),
            )
        };
        let rows = Vec::from_iter((0..step % 7 + 1).map(random_row));
        // Until now, segments have been indexed without knowing what these keys are.
        if step == 60 {
            a.register(2, r#""long""#).await;
        }
        match rng.random_range(0..100) {
            0..45 => {
                let batches = [(1, rng.random_range(0..partitions), &rows[..]), (2, 0, &rows[..1])];
                a.send(&batches, *Codec::ALL.choose(&mut rng).unwrap()).await.unwrap();
            }
            45..55 => (_, is_open) = (producer.send(&a, 1, &rows).await, true),
            55..63 if is_open => (_, is_open) = (producer.end(&a, rng.random()).await, false),
            63..66 => {
                partitions += 1;
                a.run(Request::AlterTopic(AlterTopic::new(topic(1), Some(partitions), None))).await;
            }
            66..68 => a.trim(1, 0, rng.random_range(0..=a.partition(1, 0).await.stable_offset().0 / 2)).await,
            68..70 => a.configure(1, "cleanup.policy", ["compact", "delete"].choose(&mut rng).unwrap()).await,
            70..73 => drop(a.compact().await),
            73..88 => assert_eq!(a.compact_thoroughly().await.problems, [""; 0]),
            _ => {
                let b = cluster.start().await;
                for (form, found) in found.iter_mut().enumerate() {
                    *found += b.check_key(&key_form(form, rng.random_range(0..10)).1, &mut rng).await;
                }
            }
        }
    }
    cluster.assert_undamaged().await;
    found
}

#[tokio::test(start_paused = true)]
async fn a_look_up_finds_what_a_full_scan_finds() {
    let mut sums = [0; 5];
    for seed in seeds(0..12) {
        println!("seed {seed}");
        sums.iter_mut().zip(random_history(seed).await).for_each(|(sum, found)| *sum += found);
    }
    assert!(sums.iter().all(|sum| *sum > 0), "a form of key was never found: {sums:?}");
}

/// Seals a segment of three blocks for each of `segments`. The key 7 is in the middle block of every tenth.
async fn seal_segments(process: &Process, form: usize, segments: Range<u64>) {
    for segment in segments {
        for number in [1, if segment % 10 == 0 { 7 } else { 2 }, 3] {
            process.write(&[set(&key_form(form, number).0, &incompressible(segment, 200))]).await;
        }
        process.compact_thoroughly().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_look_up_reads_the_indexes_at_once_and_only_the_blocks_that_have_the_key() {
    for form in [0, 1, 3] {
        let (cluster, a) = Cluster::with_topic(SizeTargets { list_extents: 128, ..SEGMENT_PER_PASS }, &[]).await;
        a.register(1, r#""string""#).await;
        seal_segments(&a, form, 0..60).await;
        let (key, expected) = (key_form(form, 7).1, Vec::from_iter((0..6).map(|at| (0, 30 * at + 1))));
        for is_search in [false, true] {
            let (b, reads) = (cluster.start().await, Arc::new(AtomicU64::new(0)));
            let (counted, latency) = (reads.clone(), Duration::from_millis(100));
            b.client.inject(move |_, key| {
                key.starts_with(keys::SEGMENTS).then(|| (counted.fetch_add(1, SeqCst), Fault::Delay(latency)).1)
            });
            let start = tokio::time::Instant::now();
            match is_search {
                true => assert_eq!(b.search(&b.selector(&key), Order::Newest, 50).await, (expected.clone(), 1)),
                false => assert_eq!(b.look_up(&key).await.unwrap(), expected),
            }
            // Each segment's directory is read, and a footer and a block for each match and the odd false positive.
            assert!((72..=80).contains(&reads.load(SeqCst)), "{reads:?} reads for form {form}");
            assert!(start.elapsed() < 6 * latency, "the reads took {:?}", start.elapsed());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_index_whose_groups_lie_between_the_blocks_finds_every_key() {
    let (cluster, a) = Cluster::with_topic(SEGMENT_PER_PASS, &[]).await;
    for first in (0..3000).step_by(100) {
        a.write(&Vec::from_iter((first..first + 100).map(|number| set(&format!("k{number}"), "v")))).await;
    }
    a.compact_thoroughly().await;
    let (partition, mut blocks) = (a.partition(1, 0).await, Vec::new());
    let mut walk = a.reader.walk(&partition, Offset::ZERO);
    while let Some(leaf) = walk.next_leaf().await.unwrap() {
        blocks.push(keys::block_range(&leaf.block));
    }
    assert!(blocks.windows(2).filter(|pair| pair[0].end < pair[1].start).count() > 1, "no shard lies between blocks");
    for number in (0..3000).step_by(37) {
        assert_eq!(a.look_up(&format!("k{number}")).await.unwrap(), [(0, number)]);
    }
    cluster.assert_undamaged().await;
}

#[tokio::test(start_paused = true)]
async fn keys_are_found_as_another_registry_decodes_them() {
    let (_cluster, a) = Cluster::with_topic(SEGMENT_PER_PASS, &[]).await;
    a.register(1, r#""string""#).await;
    a.write(&[set("\0\0\0\0\x01\x02x", "known"), set("other", "plain")]).await;
    a.compact_thoroughly().await;
    a.write(&[set("\0\0\0\0\x09\x02x", "unknown")]).await;
    a.compact_thoroughly().await;
    let text = r#"{"type":"record","name":"K","fields":[{"name":"id","type":"string"}]}"#;
    let schema = FoundSchema { id: None, kind: SchemaType::Avro, text: text.into(), dependencies: Vec::new() };
    let catalog = SchemaCatalog::new(move |_| Ok(Some(schema.clone())));
    let selector = RecordSelector::new(Filter::new(Some(r#"{"id":"x"}"#.into()), None, false), catalog, false);
    assert_eq!(a.consume(&selector, EVERYTHING, true).await.unwrap(), [(0, 0), (0, 2)]);
}

#[tokio::test(start_paused = true)]
async fn a_damaged_index_hides_nothing_and_is_repaired() {
    let (cluster, a) = Cluster::with_topic(SizeTargets { block_bytes: 64 << 10, ..SEGMENT_PER_PASS }, &[]).await;
    for thousand in 0..10 {
        a.write(&Vec::from_iter((0..1000).map(|number| set(&format!("k{}", thousand * 1000 + number), "v")))).await;
    }
    a.compact_thoroughly().await;
    // The byte before the directory is in the last shard, which has the hashes that begin with 0xff.
    let wanted = (0..10_000).find(|number| key_hash(format!("k{number}").as_bytes()) >> 56 == 0xff).unwrap();
    for bytes_before_directory in [0, 1] {
        let extent = a.partition(1, 0).await.extents().next().unwrap().clone();
        let (key, index) = (Object::of(&extent.block).key(), extent.sealed().unwrap().key_index.unwrap());
        a.flip_byte(&key, index.position as usize - bytes_before_directory).await;
        let b = cluster.start().await;
        assert_eq!(b.look_up(&format!("k{wanted}")).await.unwrap(), [(0, wanted)]);

        let compactor = b.compactor(GRACE);
        let report = compactor.verify(VerifyDepth::Deep).await.unwrap();
        assert!(matches!(&report.damage[..], [damage] if damage.key == key && damage.lost.is_empty()));
        assert!(compactor.repair(report).await.unwrap().damage.is_empty());
        cluster.assert_undamaged().await;
    }
}

#[tokio::test(start_paused = true)]
async fn verify_notices_an_index_that_lacks_a_key() {
    let (_cluster, a) = Cluster::with_topic(SEGMENT_PER_PASS, &[]).await;
    seal_segments(&a, 0, 0..1).await;
    let partition = a.partition(1, 0).await;
    let mut walk = a.reader.walk(&partition, Offset::ZERO);
    let (first, second) = (walk.next_leaf().await.unwrap().unwrap(), walk.next_leaf().await.unwrap().unwrap());
    let lacking = ReadError::damaged(&second.block, "its key index lacks a key");
    for (leaf, expected) in [(&second, Ok(())), (&first, Err(lacking))] {
        let compactor = a.compactor(GRACE);
        let mut verifier = KeyIndexVerifier::open(&compactor, &second).await;
        verifier.check(&second.block, a.reader.batches(leaf).await.unwrap()).await;
        assert_eq!(verifier.finish(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_look_up_goes_on_when_a_segment_is_replaced_and_names_one_that_is_lost() {
    let (cluster, a) = Cluster::with_topic(SEGMENT_PER_PASS, &[]).await;
    seal_segments(&a, 0, 0..1).await;
    let stale = cluster.start().await;
    a.configure(1, "cleanup.policy", "compact").await;
    a.write(&[set("k1", "newer")]).await;
    a.compact_thoroughly().await;
    assert_eq!(stale.look_up("k7").await.unwrap(), [(0, 1)]);

    let segments = a.list(keys::SEGMENTS).await;
    a.client.store.delete(&segments).await.unwrap();
    let error = cluster.start().await.look_up("k7").await.unwrap_err();
    assert!(matches!(&error, ReadError::Damaged { key: named, .. } if segments.contains(named)), "{error}");
}

#[test]
fn the_hash_of_a_key_does_not_change() {
    assert_eq!(key_hash(b""), 0xd1fb_a762_150c_532c);
}
