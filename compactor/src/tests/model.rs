//! Random histories, checked against a model that keeps every record and knows only the rules.

use rand::prelude::*;
use siltlog_metadata::TopicConfig;
use siltlog_reader::TimeQuery;
use siltlog_store::faulty::seeds;

use super::*;

const PARTITIONS: [(u128, u32); 3] = [(1, 0), (1, 1), (2, 0)];
const SETTINGS: [(&str, &[&str]); 8] = [
    ("siltlog.repack", &["true", "true", "false"]),
    ("cleanup.policy", &["compact", "compact", "compact,delete", "delete"]),
    ("retention.ms", &["-1", "-1", "20000", "200000"]),
    ("retention.bytes", &["-1", "-1", "-1", "0", "3000"]),
    ("delete.retention.ms", &["0", "5000", "60000"]),
    ("min.cleanable.dirty.ratio", &["0", "0.3", "1"]),
    ("min.compaction.lag.ms", &["0", "0", "8000"]),
    ("max.compaction.lag.ms", &["9223372036854775807", "9223372036854775807", "10000"]),
];

/// The model of one partition.
#[derive(Default)]
struct PartitionModel {
    /// Every record that was ever acknowledged, by offset.
    written: Vec<Row>,
    /// The partition as it was last read.
    batches: Vec<SeenBatch>,
    start_offset: i64,
    /// For each tombstone: the earliest and the latest time at which its retention can have begun, and whether it
    /// surely has.
    tombstone_windows_ms: BTreeMap<i64, (i64, i64, bool)>,
}

/// A batch as it was produced, or as key compaction has left it. A consumer may get it joined with others.
struct SeenBatch {
    rows: Vec<Row>,
    size_bytes: u64,
    time_ms: i64,
}

impl PartitionModel {
    fn rows(&self) -> impl Iterator<Item = &Row> {
        self.batches.iter().flat_map(|batch| &batch.rows).filter(|row| row.offset >= self.start_offset)
    }

    async fn read(&mut self, process: &Process, (number, index): (u128, u32)) {
        self.start_offset = process.partition(number, index).await.start_offset().0;
        let mut batches = Vec::new();
        for leaf in super::repack::leaves(process, number, index).await {
            batches.extend(process.reader.batches(&leaf).await.unwrap());
        }
        batches.retain(|placed| placed.records_end_offset().0 > self.start_offset);
        let seen = batches.iter().filter(|placed| placed.batch.record_count() > 0 && !placed.batch.is_marker()).map(
            |placed| SeenBatch {
                rows: rows(placed),
                size_bytes: placed.batch.produced_bytes() as u64,
                time_ms: placed.batch.max_timestamp_ms(),
            },
        );
        self.batches = seen.collect();
        assert!(self.rows().eq(&process.read(number, index).await));
        assert!(self.rows().is_sorted_by(|a, b| a.offset < b.offset));
        assert!(self.rows().all(|row| *row == self.written[row.offset as usize]), "a record has changed or moved");
        assert!(
            self.batches.iter().all(|batch| batch.rows.iter().map(|row| row.timestamp_ms).max() == Some(batch.time_ms))
        );
        assert_eq!(
            table(self.rows()),
            table(&self.written[self.start_offset as usize..]),
            "a key has come back or gone"
        );
    }

    /// How many of the first batches retention takes.
    fn expired_count(&self, config: &TopicConfig, now_ms: i64) -> usize {
        let is_old =
            |batch: &&SeenBatch| config.retention_ms.is_some_and(|retention_ms| now_ms - batch.time_ms > retention_ms);
        let mut size_bytes: u64 = self.batches.iter().map(|batch| batch.size_bytes).sum();
        let is_spare = |batch: &&SeenBatch| {
            size_bytes -= batch.size_bytes;
            config.retention_bytes.is_some_and(|limit_bytes| size_bytes >= limit_bytes)
        };
        self.batches.iter().take_while(is_old).count().max(self.batches.iter().take_while(is_spare).count())
    }

    /// Whatever a pass did, it must have had a reason for each record that it removed.
    async fn check_pass(&mut self, process: &Process, partition_id: (u128, u32), config: &TopicConfig, now_ms: i64) {
        let before: Vec<Row> = self.rows().cloned().collect();
        let kept = self.batches[self.expired_count(config, now_ms)..].iter().flat_map(|batch| &batch.rows);
        let first_kept = kept.map(|row| row.offset).find(|offset| *offset >= self.start_offset);
        let old_start_offset = self.start_offset;
        self.read(process, partition_id).await;
        assert!(self.start_offset >= old_start_offset && (config.deletes || self.start_offset == old_start_offset));
        let after: BTreeSet<i64> = self.rows().map(|row| row.offset).collect();
        assert!(after.iter().all(|offset| before.iter().any(|row| row.offset == *offset)), "a record has returned");
        if config.compacts {
            for row in before.iter().filter(|row| row.value.is_none()) {
                let window = self.tombstone_windows_ms.entry(row.offset).or_insert((now_ms, now_ms, false));
                if !window.2 {
                    *window = (window.0.min(now_ms), window.1.max(now_ms), false);
                }
            }
        }
        // Compaction changes batches' sizes and times, and so what a later round's retention takes.
        let retention_follows_compaction = config.compacts && config.deletes;
        let lag_ms = config.number("min.compaction.lag.ms");
        let is_old_enough = |row: &Row| lag_ms == 0 || row.timestamp_ms <= now_ms - lag_ms;
        for row in before.iter().filter(|row| !after.contains(&row.offset)) {
            let is_superseded =
                before.iter().any(|later| later.offset > row.offset && later.key == row.key && is_old_enough(later));
            let has_stayed = |(since_ms, ..): &(i64, _, _)| since_ms + config.number("delete.retention.ms") <= now_ms;
            let is_compacted = is_superseded
                || row.key.is_none()
                || self.tombstone_windows_ms.get(&row.offset).is_some_and(has_stayed);
            let is_expired = row.offset < self.start_offset
                && (first_kept.is_none_or(|kept| row.offset < kept)
                    || (retention_follows_compaction
                        && (config.retention_bytes.is_some()
                            || config
                                .retention_ms
                                .is_some_and(|retention_ms| now_ms - row.timestamp_ms > retention_ms))));
            assert!(is_expired || (config.compacts && is_compacted), "{row:?} was lost");
        }
    }

    /// After a pass with no grace period, nothing may be left that has a reason to go.
    fn check_nothing_is_due(&mut self, config: &TopicConfig, now_ms: i64) {
        assert_eq!(self.expired_count(config, now_ms), 0);
        if !config.compacts {
            return;
        }
        let lag_ms = config.number("min.compaction.lag.ms");
        let old_enough = self.batches.iter().take_while(|batch| lag_ms == 0 || batch.time_ms <= now_ms - lag_ms);
        let mut keys = BTreeSet::new();
        for row in old_enough.flat_map(|batch| &batch.rows) {
            assert!(row.key.is_some() && keys.insert(&row.key), "{row:?} supersedes a record that is still there");
            if let Some((_, by_ms, has_begun)) = self.tombstone_windows_ms.get_mut(&row.offset) {
                *has_begun = true;
                assert!(*by_ms + config.number("delete.retention.ms") > now_ms, "{row:?} has overstayed");
            }
        }
    }

    async fn check_look_ups(&self, process: &Process, (number, index): (u128, u32), rng: &mut StdRng) {
        let (partition, state) = (process.partition(number, index).await, process.manifest.snapshot());
        let Some(offset) = (self.start_offset..partition.end_offset().0).choose(rng) else { return };
        let fetched = process.fetch(number, index, offset, 1).await.unwrap();
        let first = fetched_batches(&fetched).iter().flat_map(rows).find(|row| row.offset >= offset);
        assert_eq!(first.as_ref(), self.rows().find(|row| row.offset >= offset));
        assert!(first.is_some() || fetched.next_offset == partition.end_offset());

        let time_ms = self.written[offset as usize].timestamp_ms;
        let greatest_ms = self.rows().map(|row| row.timestamp_ms).max().unwrap_or(0);
        for (query, time_ms) in [(TimeQuery::AtOrAfter(time_ms), time_ms), (TimeQuery::Greatest, greatest_ms)] {
            let found = process.reader.find_by_time(&state, &TopicRef::Id(topic(number)), index, query).await.unwrap();
            let expected = self.rows().find(|row| row.timestamp_ms >= time_ms);
            assert_eq!(found.map(|found| found.offset.0), expected.map(|row| row.offset));
        }
        let count = rng.random_range(0..20);
        let from = process.reader.offset_of_last_records(&partition, count as u64).await.unwrap();
        assert_eq!(self.rows().filter(|row| row.offset >= from.0).count(), self.rows().count().min(count));
    }
}

/// What a consumer that reads these records ends up with.
fn table<'a>(rows: impl IntoIterator<Item = &'a Row>) -> BTreeMap<&'a String, &'a String> {
    let latest: BTreeMap<_, _> = rows.into_iter().filter_map(|row| Some((row.key.as_ref()?, &row.value))).collect();
    latest.into_iter().filter_map(|(key, value)| Some((key, value.as_ref()?))).collect()
}

fn random_rows(rng: &mut StdRng, now_ms: i64, may_lack_key: bool) -> Vec<Row> {
    let keys = *[3, 12, 300].choose(rng).unwrap();
    let row = |_| Row {
        offset: -1,
        timestamp_ms: now_ms - rng.random_range(0..4000) - if rng.random_bool(0.05) { 100_000 } else { 0 },
        key: Some(format!("k{}", rng.random_range(0..keys))).filter(|_| !(may_lack_key && rng.random_bool(0.1))),
        value: Some(format!("{:x}{}", rng.random::<u64>(), "-".repeat(rng.random_range(0..60))))
            .filter(|_| rng.random_bool(0.85)),
    };
    (0..[1, 2, 4, 9][now_ms as usize / 7 % 4]).map(row).collect()
}

async fn random_history(seed: u64) -> PassSummary {
    let mut rng = StdRng::seed_from_u64(seed);
    let size_targets = SizeTargets {
        max_keys: *[3, 1000].choose(&mut rng).unwrap(),
        segment_bytes: *[900, 6000].choose(&mut rng).unwrap(),
        finished_segment_bytes: *[0, 700].choose(&mut rng).unwrap(),
        ..TINY
    };
    let cluster = Cluster::new(size_targets);
    let (user, node) = (cluster.start().await, cluster.start().await);
    user.create(1, 2, &[COMPACT, ("delete.retention.ms", "5000")]).await;
    user.create(2, 1, &[]).await;
    let background = node.compactor(Duration::from_secs(30));
    let (mut logs, mut sum) = (PARTITIONS.map(|_| PartitionModel::default()), PassSummary::default());
    for _ in 0..120 {
        let chosen = rng.random_range(0..PARTITIONS.len());
        let ((number, index), now_ms, state) =
            (PARTITIONS[chosen], cluster.now_ms(), user.manifest.sync().await.unwrap());
        let config = |number| state.topic(topic(number)).unwrap().config.clone();
        let choice = rng.random_range(0..100);
        match choice {
            0..50 => {
                let mut rows = random_rows(&mut rng, now_ms, !config(number).compacts);
                let base_offset =
                    user.send(&[(number, index, &rows)], *Codec::ALL.choose(&mut rng).unwrap()).await.unwrap()[0];
                rows.iter_mut().zip(base_offset..).for_each(|(row, offset)| row.offset = offset);
                logs[chosen].written.extend(rows);
                cluster.advance_clock(rng.random_range(0..900));
            }
            50..58 => cluster.advance_clock(rng.random_range(-3000..12_000)),
            58..60 => cluster.advance_clock(*[-20_000, 70_000, DAY_MS].choose(&mut rng).unwrap()),
            60..68 => {
                let (name, values) = SETTINGS.choose(&mut rng).unwrap();
                user.configure(number, name, values.choose(&mut rng).unwrap()).await;
            }
            68..70 => user.trim(number, index, rng.random_range(0..=logs[chosen].written.len() as i64 / 2)).await,
            _ => {}
        }
        if choice < 70 {
            logs[chosen].read(&user, PARTITIONS[chosen]).await;
            continue;
        }
        node.manifest.sync().await.unwrap();
        let summary = match choice {
            70..79 => background.pass(BACKGROUND).await.unwrap(),
            79..85 => cluster.start().await.compact().await,
            85..90 => {
                let (killed, lifetime) = (cluster.start().await, Duration::from_millis(rng.random_range(0..400)));
                let summary = tokio::time::timeout(lifetime, killed.compact_thoroughly()).await.unwrap_or_default();
                drop(killed);
                sleep(PAUSE).await;
                summary
            }
            90..94 => {
                let (other, lag) = (cluster.start().await, Duration::from_millis(rng.random_range(0..150)));
                tokio::join!(node.compact_thoroughly(), async { (sleep(lag).await, other.compact_thoroughly().await) })
                    .0
            }
            _ => node.compact_thoroughly().await,
        };
        assert_eq!(summary.problems, [""; 0]);
        sum.compacted_records += summary.compacted_records;
        sum.expired_records += summary.expired_records;
        sum.merged_segments += summary.merged_segments;
        sum.rewritten_segments += summary.rewritten_segments;
        sum.repacked_segments += summary.repacked_segments;
        sum.paged_extents += summary.paged_extents;
        let new_process = cluster.start().await;
        for (log, partition_id) in logs.iter_mut().zip(PARTITIONS) {
            log.check_pass(&new_process, partition_id, &config(partition_id.0), now_ms).await;
            log.check_look_ups(&new_process, partition_id, &mut rng).await;
            if choice >= 94 {
                log.check_nothing_is_due(&config(partition_id.0), now_ms);
            }
        }
        if choice >= 94 {
            let live = logs.iter().flat_map(PartitionModel::rows).filter_map(|row| row.value.clone()).collect();
            assert_eq!(cluster.stored_values().await, live);
            assert_eq!(
                (new_process.compact_thoroughly().await, new_process.requests(RequestKind::Put)),
                (PassSummary::default(), 0)
            );
        }
    }
    cluster.assert_undamaged().await;
    sum
}

#[tokio::test(start_paused = true)]
async fn passes_remove_only_what_the_rules_allow_and_deleted_keys_never_return() {
    let mut sums = Vec::new();
    for seed in seeds(0..30) {
        println!("seed {seed}");
        sums.push(random_history(seed).await);
    }
    let jobs: [fn(&PassSummary) -> u64; 6] = [
        |sum| sum.compacted_records,
        |sum| sum.expired_records,
        |sum| sum.merged_segments,
        |sum| sum.rewritten_segments,
        |sum| sum.repacked_segments,
        |sum| sum.paged_extents,
    ];
    assert!(jobs.iter().all(|job| sums.iter().map(job).sum::<u64>() > 0), "a job never ran: {sums:?}");
}
