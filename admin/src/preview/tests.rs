//! Every kind of operation is previewed, performed and followed by the real compactor, over histories that are drawn
//! from a seed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use rand::prelude::*;
use siltlog_compactor::{Compactor, CompactorOptions, SizeTargets};
use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_metadata::groups::{Group, Position};
use siltlog_metadata::mirrors::{MirrorSource, UpdateMirror};
use siltlog_metadata::tables::{CreateTable, ReportTable, TableDefinition, TableProgress, TableSettings};
use siltlog_metadata::transactions::{EndTxn, TxnAction};
use siltlog_metadata::{Offset, Request, TopicIdPartition, TxnVerification};
use siltlog_records::decode::SchemaCatalog;
use siltlog_segment::{BatchBuilder, BatchSequence, Codec, Record};
use siltlog_store::faulty::{Bucket, START_MS, seeds};
use siltlog_store::{Access, Host};
use siltlog_writer::{IncomingBatch, TxnContext, TxnOperation, Writer, WriterOptions};

use super::*;
use crate::{ConfigEdit, CostReport, EditOp, GroupReport, KeysToErase, NewTopic, Prices, TopicChange, TopicDefaults};

const MEMORY_BYTES: usize = 64 << 20;
const PARTITIONS: u32 = 3;
const GROUPS: [&str; 3] = ["a", "b", "c"];
const TABLE: &str = "table";
const TICK_MS: i64 = 60_000;

/// One topic in a simulated store, with a clock that the test moves.
struct Fixture {
    rng: StdRng,
    backfill_share: f64,
    clock_ms: Arc<AtomicI64>,
    manifest: Manifest,
    admin: Admin,
    writer: Writer,
    reader: Reader,
    topic: TopicId,
}

/// The timestamp of each committed record, by partition and offset.
type Records = BTreeMap<(u32, i64), i64>;

/// Names an operation's kind. A new kind does not compile until it is named here, and fails the test until it is drawn
/// and removes records.
fn kind(operation: &AdminOperation) -> &'static str {
    match operation {
        AdminOperation::AlterTopic { .. } => "alter",
        AdminOperation::TrimTopic { .. } => "trim",
        AdminOperation::DeleteTopic { .. } => "delete topic",
        AdminOperation::AbortTransaction(_) => "abort",
        // Its preview counts aborted records too, so it has a test of its own.
        AdminOperation::EraseKeys(_) => "erase",
        AdminOperation::ChangeGroup { change, .. } => match change {
            GroupChange::Reset { .. } => "reset",
            GroupChange::ClearLosses { .. } => "clear losses",
            GroupChange::Hold { .. } => "hold",
            GroupChange::Release => "release",
            GroupChange::DeleteOffsets(_) => "delete offsets",
            GroupChange::Delete { .. } => "delete group",
        },
    }
}

impl Fixture {
    async fn new(seed: u64) -> Self {
        let clock_ms = Arc::new(AtomicI64::new(START_MS));
        let clock = clock_ms.clone();
        let store = Bucket::default().client_on(Host::simulated(seed, move || clock.load(SeqCst))).store;
        let manifest = Manifest::open(store, ManifestOptions::new(Access::Create)).await.unwrap();
        let admin = Admin::new(manifest.clone(), TopicDefaults::default(), Duration::from_secs(60));
        let new = NewTopic { name: "t".into(), partitions: Some(PARTITIONS), config: Vec::new() };
        Self {
            rng: StdRng::seed_from_u64(seed),
            backfill_share: if seed.is_multiple_of(3) { 0.0 } else { 0.5 },
            topic: admin.create_topic(&new, ExecutionMode::Commit).await.unwrap().0,
            writer: Writer::start(manifest.clone(), WriterOptions::new(Duration::ZERO, MEMORY_BYTES)),
            reader: Reader::new(manifest.clone(), MEMORY_BYTES, None),
            clock_ms,
            admin,
            manifest,
        }
    }

    /// A batch that draws from few keys. It has tombstones, and records with no key while the topic accepts them. Some
    /// batches are backfilled with old timestamps.
    fn batch(&mut self) -> BatchBuilder {
        let compacts = self.manifest.snapshot().topic(self.topic).unwrap().config.compacts;
        let age_ms = if self.rng.random_bool(self.backfill_share) { self.rng.random_range(1..30) * TICK_MS } else { 0 };
        let mut builder = BatchBuilder::default();
        for _ in 0..self.rng.random_range(1..8) {
            let key = [self.rng.random_range(b'a'..b'm')];
            builder.push(&Record {
                timestamp_ms: self.clock_ms.load(SeqCst) - age_ms - self.rng.random_range(0..1000),
                key: (compacts || self.rng.random_bool(0.8)).then_some(&key),
                value: self.rng.random_bool(0.85).then_some(b"value"),
                headers: Vec::new(),
            });
        }
        builder
    }

    async fn append(&self, within: Option<TxnContext<'_>>, incoming: Vec<IncomingBatch>) {
        let receipt = self.writer.stream().append_with_txn(within, incoming, self.writer.budget().take(0).await).await;
        assert!(receipt.outcomes(std::future::pending::<()>()).await.iter().all(Result::is_ok));
    }

    async fn produce(&mut self) {
        let topic = TopicRef::Id(self.topic);
        let batch =
            |partition| IncomingBatch { topic: topic.clone(), partition, batch: self.batch().finish(Codec::Lz4, None) };
        let incoming = (0..PARTITIONS).map(batch).collect();
        self.append(None, incoming).await;
        self.clock_ms.fetch_add(TICK_MS, SeqCst);
    }

    async fn open_transaction(&mut self) -> TransactionMetadata {
        let submit = |request| self.manifest.submit(Request::Transaction(request));
        let init = TxnOperation { id: "p", producer: None, action: TxnAction::Init(900_000) };
        let producer = init.run(&self.manifest, Duration::from_secs(8), |_| true, submit).await.unwrap();
        let sequence = BatchSequence {
            producer_id: producer.producer_id,
            producer_epoch: producer.epoch().to_wire(),
            base_sequence: 0,
        };
        let batch = self.batch().finish_transactional(Codec::None, sequence);
        let within = TxnContext { id: "p", verification: TxnVerification::Joins, assume_current_until: Instant::now() };
        self.append(Some(within), vec![IncomingBatch { topic: TopicRef::Id(self.topic), partition: 0, batch }]).await;
        self.manifest.snapshot().transaction("p").unwrap().clone()
    }

    async fn commit(&self, transaction: &TransactionMetadata) {
        let submit = |request| self.manifest.submit(Request::Transaction(request));
        let end = TxnOperation {
            id: "p",
            producer: Some(transaction.status.producer),
            action: TxnAction::End(EndTxn { commits: true, bumps_epoch: true }),
        };
        end.run(&self.manifest, Duration::from_secs(8), |_| true, submit).await.unwrap();
    }

    /// Runs the compactor, with sizes so small that a few dozen records fill segments and pages.
    async fn compact(&self) {
        let targets = SizeTargets {
            segment_bytes: 6000,
            finished_segment_bytes: 700,
            block_bytes: 300,
            min_extents_to_page: 2,
            ..SizeTargets::default()
        };
        let options = CompactorOptions { size_targets: targets, ..CompactorOptions::new(MEMORY_BYTES, Duration::ZERO) };
        Compactor::new(self.manifest.clone(), options).run_once().await.unwrap();
    }

    async fn create_table(&self) {
        let settings = TableSettings { every_ms: TICK_MS, ..TableSettings::default() };
        let (name, store_url) = (TABLE.into(), "memory://".into());
        let definition = TableDefinition { name, topic: self.topic, store_url, settings, ..TableDefinition::default() };
        assert_eq!(
            self.manifest.submit(Request::CreateTable(CreateTable { definition })).await.unwrap().refusal(),
            None
        );
    }

    /// Reports that the table, if there is one, has read these offsets.
    async fn report_table(&self, offsets: Vec<i64>) {
        let Some(table) = self.manifest.snapshot().table(TABLE).map(|table| table.definition.id) else { return };
        let progress = Some(TableProgress { offsets, ..TableProgress::default() });
        let report = Request::ReportTable(ReportTable { table, progress, ..ReportTable::default() });
        assert_eq!(self.manifest.submit(report).await.unwrap().refusal(), None);
    }

    async fn sync_table(&self) {
        let state = self.manifest.snapshot();
        let partitions = state.any_topic(self.topic).into_iter().flat_map(Topic::partitions);
        self.report_table(partitions.map(|(_, partition)| partition.end_offset().0).collect()).await;
    }

    /// The topic's committed records, and those of an open transaction.
    async fn records(&self) -> Records {
        let (state, mut records) = (self.manifest.sync().await.unwrap(), Records::new());
        for (index, partition) in state.topic(self.topic).into_iter().flat_map(Topic::partitions) {
            let mut walk = self.reader.walk(partition, Offset::ZERO);
            while let Some(leaf) = walk.next_leaf().await.unwrap() {
                let aborted = self.reader.aborted(partition, leaf.offsets.clone()).await.unwrap();
                for placed in self.reader.batches(&leaf).await.unwrap().iter().filter(|batch| !aborted.hides(batch)) {
                    placed
                        .for_each(|offset, record| _ = records.insert((index, offset.0), record.timestamp_ms))
                        .unwrap();
                }
            }
            records.retain(|(other, offset), _| *other != index || *offset >= partition.start_offset().0);
        }
        records
    }

    /// A random span that ends half way between two ticks, so that it splits no batch.
    fn random_span_ms(&mut self) -> i64 {
        self.rng.random_range(0..10) * TICK_MS + TICK_MS / 2
    }

    fn random_offsets(&mut self) -> Vec<(u32, Offset)> {
        let state = self.manifest.snapshot();
        let ends =
            state.topic(self.topic).unwrap().partitions().map(|(index, partition)| (index, partition.end_offset().0));
        let place = |(index, end): (u32, i64)| {
            self.rng.random_bool(0.7).then(|| (index, Offset(self.rng.random_range(0..=end))))
        };
        ends.filter_map(place).collect()
    }

    fn random_setting(&mut self) -> ConfigEdit {
        let (name, value) = match self.rng.random_range(0..7) {
            0..2 => ("retention.ms", self.random_span_ms().to_string()),
            2 => ("retention.bytes", self.rng.random_range(300..3000).to_string()),
            3 => ("min.compaction.lag.ms", (self.random_span_ms() * self.rng.random_range(0..2)).to_string()),
            4 => ("delete.retention.ms", (self.random_span_ms() * self.rng.random_range(0..2)).to_string()),
            _ => ("cleanup.policy", ["delete", "compact", "compact,delete"].choose(&mut self.rng).unwrap().to_string()),
        };
        ConfigEdit { name: name.into(), op: EditOp::Set(value) }
    }

    async fn random_operation(&mut self) -> AdminOperation {
        let (topic, group) = (self.topic, GROUPS.choose(&mut self.rng).unwrap().to_string());
        let offsets = self
            .random_offsets()
            .into_iter()
            .map(|(partition, offset)| (TopicIdPartition { topic, partition }, offset));
        let change = match self.rng.random_range(0..27) {
            0..7 => {
                let change =
                    TopicChange { edits: vec![self.random_setting(), self.random_setting()], ..TopicChange::default() };
                return AdminOperation::AlterTopic { topic, change };
            }
            7 => return AdminOperation::TrimTopic { topic, cuts: self.random_offsets() },
            8 => return AdminOperation::AbortTransaction(Box::new(self.open_transaction().await)),
            9..14 => GroupChange::Reset { offsets: offsets.collect(), evicts: false },
            14..19 => GroupChange::Hold { hold_ms: self.random_span_ms() * self.rng.random_range(1..20) },
            19..21 => GroupChange::Release,
            21..25 => GroupChange::DeleteOffsets(offsets.map(|(topic_partition, _)| topic_partition).collect()),
            25 => GroupChange::ClearLosses { topic, partition: None },
            _ => GroupChange::Delete { evicts: false },
        };
        AdminOperation::ChangeGroup { group, change }
    }

    /// Previews and performs the operation, runs the compactor, and asserts that the preview was right. Returns the
    /// preview, unless the operation is refused.
    async fn check(&self, operation: &AdminOperation) -> Option<Preview> {
        let (before, old) = (self.records().await, self.manifest.snapshot());
        let preview = self.admin.preview(&self.reader, operation, &Authorizer::UNLIMITED).await;
        assert_eq!(self.manifest.sync().await.unwrap().next_slot(), old.next_slot(), "a preview writes nothing");
        let preview = match (preview, self.admin.perform(&self.reader, operation).await) {
            (Ok(preview), Ok(())) => preview,
            (Err(PreviewError::Refused(predicted)), Err(refusal)) if predicted == refusal => return None,
            outcomes => panic!("{operation:?} gave {outcomes:?}"),
        };
        let (performed, left) = (self.manifest.snapshot(), self.records().await);
        self.sync_table().await;
        self.compact().await;
        let (after, new) = (self.records().await, self.manifest.snapshot());
        let mut gone = Records::from_iter(before.clone().into_iter().filter(|(place, _)| !after.contains_key(place)));
        if kind(operation) == "abort" {
            // The compactor's work waits for an open transaction, and would go on after a commit just the same.
            let stable_offset = old.any_partition(self.topic, 0).unwrap().stable_offset();
            gone.retain(|(_, offset), _| *offset >= stable_offset.0);
        }
        let context = format!("{operation:?}\n{preview:?}\n{gone:?}");

        assert_eq!((preview.removed.records, preview.removed.uncounted_records), (gone.len() as u64, 0), "{context}");
        assert!(gone.is_empty() || preview.needs_confirmation, "{context}");
        for impact in &preview.partitions {
            let times = Vec::from_iter(gone.iter().filter(|(place, _)| place.0 == impact.partition).map(|(_, ms)| *ms));
            assert_eq!(impact.removed.records, times.len() as u64, "{context}");
            if old.any_partition(self.topic, impact.partition).unwrap().markers_until() == Offset::ZERO
                && kind(operation) != "abort"
            {
                assert_eq!(impact.removed.newest_timestamp, times.into_iter().max(), "{context}");
            }
            let first_left = after.keys().find(|place| place.0 == impact.partition);
            assert!(first_left.is_none_or(|place| place.1 >= impact.new_start_offset.0), "{context}");
        }
        if let Some(table) = old.table(TABLE).filter(|_| kind(operation) != "abort") {
            let unread = gone.keys().filter(|(partition, offset)| Offset(*offset) >= table.next_offset(*partition));
            let (held, missed): (Vec<(u32, i64)>, Vec<_>) = unread.copied().partition(|place| left.contains_key(place));
            let [held_records, missed] = [held, missed].map(|places| places.len() as u64);
            let is_restorable = matches!(operation, AdminOperation::DeleteTopic { purge: false, .. });
            let (missed_records, pending_records) = if is_restorable { (0, missed) } else { (missed, 0) };
            let impact = preview.tables.get(TABLE).copied().unwrap_or_default();
            assert_eq!(impact, TableImpact { missed_records, held_records, pending_records }, "{context}");
        }
        for group in GROUPS.into_iter().filter(|_| kind(operation) != "abort") {
            let position = |state: &State, partition| {
                state.group(group)?.position(TopicIdPartition { topic: self.topic, partition })?.offset()
            };
            let state = if ["delete topic", "release"].contains(&kind(operation)) { &old } else { &performed };
            let reads = state.group(group).filter(|group| group.positions_in(self.topic).next().is_some());
            let is_unread = |&&(partition, offset): &&(u32, i64)| {
                let topic_partition = TopicIdPartition { topic: self.topic, partition };
                reads.and_then(|group| group.unread_from(topic_partition)).is_some_and(|from| from <= Offset(offset))
            };
            let is_skipped = |&&(index, offset): &&(u32, i64)| match (position(&old, index), position(state, index)) {
                (None, None) => {
                    let had_offsets = |group: &&Group| group.positions_in(self.topic).next().is_some();
                    let deleted = old.group(group).filter(had_offsets).filter(|_| state.group(group).is_none());
                    let from = deleted
                        .and_then(|group| group.unread_from(TopicIdPartition { topic: self.topic, partition: index }));
                    from.is_some_and(|from| from <= Offset(offset))
                }
                (from, until) => (from.unwrap_or(Offset::ZERO)..until.unwrap_or(Offset::MAX)).contains(&Offset(offset)),
            };
            let impact = preview.groups.get(group).copied().unwrap_or_default();
            let unread = gone.keys().filter(is_unread).count() as u64;
            assert_eq!(impact.lost_records + impact.compacted_records, unread, "{group}: {context}");
            assert_eq!(impact.skipped_records, before.keys().filter(is_skipped).count() as u64, "{group}: {context}");
            if kind(operation) == "alter" {
                let lost = |state: &State| {
                    let positions = state.group(group).into_iter().flat_map(|group| group.positions());
                    positions.map(|position: &Position| position.lost_records).sum::<u64>()
                };
                // A record that both retention and key compaction would take is recorded as lost only if retention is
                // first.
                let least = if new.topic(self.topic).unwrap().config.compacts { 0 } else { impact.lost_records };
                assert!((least..=impact.lost_records).contains(&(lost(&new) - lost(&old))), "{group}: {context}");
            }
        }
        Some(preview)
    }
}

#[test]
fn the_preview_of_every_operation_equals_what_is_then_removed() {
    let (mut removing, mut reasons) = (BTreeSet::new(), RemovedRecords::default());
    let mut tables = TableImpact::default();
    for seed in seeds(0..32) {
        println!("seed {seed}");
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        runtime.block_on(async {
            let mut fixture = Fixture::new(seed).await;
            if seed % 4 < 2 {
                fixture.create_table().await;
            }
            for step in (0..40).rev() {
                fixture.produce().await;
                fixture.sync_table().await;
                fixture.compact().await;
                fixture.report_table(vec![0, step, 2 * step]).await;
                let operation = match step {
                    0 => AdminOperation::DeleteTopic { topic: fixture.topic, purge: seed % 2 == 0 },
                    _ => fixture.random_operation().await,
                };
                if let Some(preview) = fixture.check(&operation).await.filter(|preview| preview.removed.records > 0) {
                    removing.insert(kind(&operation));
                    reasons += preview.removed;
                    tables += preview.tables.get(TABLE).copied().unwrap_or_default();
                }
            }
        });
    }
    let all = ["abort", "alter", "delete group", "delete offsets", "delete topic", "hold", "release", "reset", "trim"];
    assert_eq!(Vec::from_iter(removing), all);
    assert!(reasons.superseded_records > 0 && reasons.keyless_records > 0 && reasons.expired_tombstones > 0);
    assert!(reasons.unblocked_records > 0);
    assert!(tables.missed_records > 0 && tables.held_records > 0 && tables.pending_records > 0, "{tables:?}");
}

#[tokio::test(start_paused = true)]
async fn the_preview_of_an_erasure_equals_what_is_then_removed() {
    for seed in 0..6 {
        let mut fixture = Fixture::new(seed).await;
        for step in 0..12 {
            fixture.produce().await;
            if step % 5 == 4 {
                fixture.compact().await;
            }
        }
        let transaction = fixture.open_transaction().await;
        let Fixture { admin, manifest, reader, topic, .. } = &fixture;
        let (before, state) = (fixture.records().await, manifest.snapshot());
        let keys = KeysToErase::new(["a", "nobody", "c", "a"], false, |_| String::new()).unwrap();
        let catalog = SchemaCatalog::of_state(move || state.clone());
        let plan = admin.plan_erasure(reader, *topic, &keys, catalog, &|_| {}).await.unwrap();
        let operation = AdminOperation::EraseKeys(Box::new(plan));
        let preview = admin.preview(reader, &operation, &Authorizer::UNLIMITED).await.unwrap();
        assert!(manifest.sync().await.unwrap().erasures(*topic).is_none(), "a preview erases nothing");

        admin.perform(reader, &operation).await.unwrap();
        fixture.commit(&transaction).await;
        fixture.compact().await;

        let after = fixture.records().await;
        let gone = Records::from_iter(before.into_iter().filter(|(place, _)| !after.contains_key(place)));
        assert!(!gone.is_empty() && !after.is_empty());
        assert_eq!(preview.removed.records, gone.len() as u64, "seed {seed}");
        for PartitionImpact { partition, removed, .. } in &preview.partitions {
            let times = Vec::from_iter(gone.iter().filter(|(place, _)| place.0 == *partition).map(|(_, ms)| *ms));
            assert_eq!((removed.records, removed.newest_timestamp), (times.len() as u64, times.into_iter().max()));
        }
        let impact = preview.erasure.unwrap();
        assert_eq!((impact.unmatched_keys, impact.has_mirror_source), (vec![2], false));
    }
}

#[tokio::test(start_paused = true)]
async fn the_preview_of_an_erasure_says_that_a_mirror_has_a_source() {
    let Fixture { admin, manifest, reader, .. } = &Fixture::new(0).await;
    let (cluster_id, topic_name, address) = ("kafka".into(), "copy".into(), "localhost:9092".into());
    let source = MirrorSource { cluster_id, topic_name, address, topic_id: None };
    let update = UpdateMirror { topic: 7.into(), source, partitions: 1, ..UpdateMirror::default() };
    assert_eq!(manifest.submit(Request::UpdateMirror(update)).await.unwrap().refusal(), None);
    let (keys, state) = (KeysToErase::new(["a"], false, |_| String::new()).unwrap(), manifest.snapshot());
    let catalog = SchemaCatalog::of_state(move || state.clone());
    let plan = admin.plan_erasure(reader, 7.into(), &keys, catalog, &|_| {}).await.unwrap();
    assert!(plan.preview.erasure.unwrap().has_mirror_source);
}

#[tokio::test(start_paused = true)]
async fn an_erasure_takes_a_form_of_its_key_that_is_first_stored_after_the_search() {
    let fixture = Fixture::new(0).await;
    let Fixture { admin, manifest, reader, topic, .. } = &fixture;
    let (keys, state) = (KeysToErase::new(["ann"], false, |_| String::new()).unwrap(), manifest.snapshot());
    let catalog = SchemaCatalog::of_state(move || state.clone());
    let plan = admin.plan_erasure(reader, *topic, &keys, catalog, &|_| {}).await.unwrap();
    let mut builder = BatchBuilder::default();
    for name in ["ann", "bob"] {
        let key = format!(r#"{{"schema":{{"type":"string","optional":false}},"payload":"{name}"}}"#);
        builder.push(&Record { timestamp_ms: START_MS, key: Some(key.as_bytes()), ..Record::default() });
    }
    let batch = builder.finish(Codec::None, None);
    fixture.append(None, vec![IncomingBatch { topic: TopicRef::Id(*topic), partition: 1, batch }]).await;

    admin.perform(reader, &AdminOperation::EraseKeys(Box::new(plan))).await.unwrap();
    fixture.compact().await;

    assert_eq!(Vec::from_iter(fixture.records().await.into_keys()), [(1, 1)]);
}

#[tokio::test(start_paused = true)]
async fn a_groups_report_names_the_table_that_alone_keeps_its_unread_records() {
    let mut fixture = Fixture::new(0).await;
    fixture.create_table().await;
    fixture.produce().await;
    let Fixture { admin, manifest, reader, topic, .. } = &fixture;
    let offsets = vec![(TopicIdPartition { topic: *topic, partition: 0 }, Offset::ZERO)];
    admin.change_group("g", &GroupChange::Reset { offsets, evicts: false }).await.unwrap();
    let report = async || GroupReport::named(manifest, reader, "g").await.unwrap().unwrap();
    assert!(report().await.held_by_tables.is_empty());

    let edits = vec![ConfigEdit { name: "retention.ms".into(), op: EditOp::Set("1000".into()) }];
    let change = TopicChange { edits, ..TopicChange::default() };
    admin.perform(reader, &AdminOperation::AlterTopic { topic: *topic, change }).await.unwrap();
    fixture.compact().await;
    let held = report().await;
    assert_eq!((held.margin_seconds, held.lost, held.held_by_tables), (Some(0.0), 0, [TABLE.into()].into()));
    fixture.sync_table().await;
    assert!(report().await.held_by_tables.is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_files_of_tables_are_not_reported_as_overhead() {
    let Fixture { manifest, reader, .. } = &Fixture::new(0).await;
    let (store, state) = (manifest.store(), manifest.snapshot());
    let before = CostReport::new(store, reader, &state, Prices::default()).await.unwrap();
    store.upload("tables/t/data/1.parquet", &["12345".into()]).await.unwrap();
    let after = CostReport::new(store, reader, &state, Prices::default()).await.unwrap();
    assert_eq!((after.tables.objects, after.tables.stored_bytes), (1, 5));
    assert_eq!(after.overhead.stored_bytes, before.overhead.stored_bytes);
    assert_eq!(after.total.stored_bytes, before.total.stored_bytes + 5);
}

#[tokio::test(start_paused = true)]
async fn a_count_that_runs_out_of_memory_or_time_says_so_and_never_overstates() {
    let mut fixture = Fixture::new(1).await;
    for _ in 0..20 {
        fixture.produce().await;
    }
    let offsets = vec![(TopicIdPartition { topic: fixture.topic, partition: 0 }, Offset::ZERO)];
    let change = GroupChange::Reset { offsets, evicts: false };
    fixture.admin.perform(&fixture.reader, &AdminOperation::ChangeGroup { group: "g".into(), change }).await.unwrap();
    let state = fixture.manifest.snapshot();
    let config = &TopicConfig::new([("cleanup.policy".into(), "compact".into())].into());
    let retention = Retention { config, holds: &state.holds(fixture.topic), now_ms: fixture.clock_ms.load(SeqCst) };
    let view = PartitionView::all(&fixture.reader, &state, state.topic(fixture.topic).unwrap())[0];
    let count = async |timeout, max_keys| {
        let (mut preview, limits) = (view.unchanged(), CountLimits { deadline: Instant::now() + timeout, max_keys });
        view.add_compacted(&mut preview, retention, fixture.manifest.host(), limits).await.unwrap();
        let (removed, unread) = (preview.impact.removed, preview.groups["g"]);
        assert_eq!((unread.compacted_records, unread.uncounted_records), (removed.records, removed.uncounted_records));
        (removed.records, removed.uncounted_records)
    };
    let ((all, none), (some, uncounted)) = (count(COUNT_TIMEOUT, 100).await, count(COUNT_TIMEOUT, 3).await);
    assert!(none == 0 && 0 < some && some < all && all <= some + uncounted, "{all} {some} {uncounted}");
    assert_eq!(count(Duration::ZERO, 100).await, (0, view.partition.record_count()));
}
