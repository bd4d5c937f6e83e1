//! Writes two small stores that together contain every kind of fact and object. With `SILTLOG_NEW_FIXTURE=NAME` they
//! are saved in `tests/fixtures/NAME`, for every later version to open.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use siltlog_admin::schemas::{Deletion, ForeignVersion, GivenIds, NewReference, NewSchema, VersionSpec};
use siltlog_admin::{Admin, AdminOperation, ExecutionMode, GroupChange, KeysToErase, TopicDefaults, UserEdit, scram};
use siltlog_cluster::protocol::PeerApi;
use siltlog_cluster::{Cluster, ClusterOptions, Network, PeerError};
use siltlog_compactor::{Compactor, CompactorOptions, SizeTargets};
use siltlog_manifest::chain::{Chain, keys};
use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_metadata::access::{Acl, AclOperation, Authorizer, ResourceType};
use siltlog_metadata::backups::{EndBackup, FinishedBackup, PinBackup};
use siltlog_metadata::claims::{ClaimId, Job, UpdateClaims};
use siltlog_metadata::groups::{
    AssignedPartition, CONSUMER, GroupMember, GroupMetadata, GroupOperation, GroupState, MemberIdentity,
    MembershipChange, MembershipUpdate, OffsetAndMetadata, OffsetCommit,
};
use siltlog_metadata::schemas::{CompatibilityLevel, RegistryMode, SchemaType};
use siltlog_metadata::tables::{
    AlterTable, AssignTable, CreateTable, DeleteTable, RebuildTable, TABLES_FOLDER, TableDefinition, TableSettings,
};
use siltlog_metadata::transactions::{EndTxn, ProducerIdAndEpoch, TxnAction, TxnOffsetCommit};
use siltlog_metadata::{
    AlterTopic, CreateTopic, DeleteTopic, FullScan, IdempotencyKey, NodeInfo, Offset, Request, RestoreTopic, SchemaId,
    SchemaVersion, StoredFact, Sweep, TopicId, TopicIdPartition, TopicRef, TxnVerification,
};
use siltlog_mirror::model::{ModelRecord, ModelSource, Producer};
use siltlog_mirror::{Mirror, MirrorOptions, Promotion};
use siltlog_reader::Reader;
use siltlog_records::decode::SchemaCatalog;
use siltlog_segment::{BatchBuilder, BatchSequence, Codec, Header, Record};
use siltlog_store::faulty::{Bucket, Client, Fault};
use siltlog_store::{Access, Host, RequestKind, UPLOADS};
use siltlog_tables::{SyncOptions, TableSyncer};
use siltlog_writer::{
    AtomicAppend, DatedIdempotencyKey, IncomingBatch, TxnContext, TxnOperation, Writer, WriterOptions,
};

/// 2026-01-01.
const START_MS: i64 = 1_767_225_600_000;
const DAY_MS: i64 = 86_400_000;
const MEMORY_BYTES: usize = 64 << 20;
const TIMEOUT: Duration = Duration::from_secs(60);
const ORDERS: u128 = 1;
const ACCOUNTS: u128 = 2;
const SPARE: u128 = 3;

/// With these sizes a few dozen records fill several segments and two levels of pages.
const TINY_SIZES: SizeTargets = SizeTargets {
    segment_bytes: 3000,
    finished_segment_bytes: 300,
    exclusive_bytes: 1500,
    small_segment_bytes: 100,
    block_bytes: 600,
    merge_count: 3,
    min_extents_to_page: 2,
    list_extents: 2,
    max_keys: 100,
};

/// The bucket and the clock that the script's processes share.
#[derive(Default)]
struct World {
    bucket: Bucket,
    elapsed_ms: Arc<AtomicI64>,
    /// Numbers the records, and seeds the processes.
    count: AtomicU64,
}

struct Process<'a> {
    world: &'a World,
    client: Client,
    manifest: Manifest,
    writer: Writer,
    admin: Admin,
}

/// A network on which no peer can be reached.
struct NoNetwork;

impl Network for NoNetwork {
    fn call(
        &self,
        _: &NodeInfo,
        _: PeerApi,
        _: Bytes,
    ) -> futures_util::future::BoxFuture<'static, Result<Bytes, PeerError>> {
        Box::pin(async { Err(PeerError::Gone("there is no network".into())) })
    }
}

fn topic_partition(topic: u128, partition: u32) -> TopicIdPartition {
    TopicIdPartition { topic: topic.into(), partition }
}

impl World {
    async fn start(&self) -> Process<'_> {
        let elapsed_ms = self.elapsed_ms.clone();
        let host = Host::simulated(self.count.fetch_add(1, SeqCst), move || START_MS + elapsed_ms.load(SeqCst));
        let client = self.bucket.client_on(host);
        let options = ManifestOptions { inline_bytes: 1000, ..ManifestOptions::new(Access::Create) };
        let manifest = Manifest::open(client.store.clone(), options).await.unwrap();
        let writer = Writer::start(manifest.clone(), WriterOptions::new(Duration::ZERO, MEMORY_BYTES));
        let admin = Admin::new(manifest.clone(), TopicDefaults::default(), TIMEOUT);
        Process { world: self, client, manifest, writer, admin }
    }

    /// Builds a batch of `count` records, each with a value that no other record has. An empty `key` stands for a null
    /// key.
    fn batch(&self, count: usize, key: &str) -> BatchBuilder {
        let mut builder = BatchBuilder::default();
        for _ in 0..count {
            let number = self.count.fetch_add(1, SeqCst);
            let value =
                [format!("record {number} {}", "silt ".repeat(8)).as_bytes(), &[0xff][..number as usize % 2]].concat();
            let headers = vec![Header { key: b"h", value: (!number.is_multiple_of(3)).then_some(b"v") }];
            let (timestamp_ms, key) = (START_MS + number as i64, Some(key.as_bytes()).filter(|key| !key.is_empty()));
            builder.push(&Record { timestamp_ms, key, value: Some(&value), headers });
        }
        builder
    }
}

impl Process<'_> {
    /// Commits a request, and asserts that it is not refused.
    async fn submit(&self, request: Request) {
        assert_eq!(self.manifest.submit(request.clone()).await.unwrap().refusal(), None, "{request:?}");
    }

    /// Joins the cluster as its only writer, and so becomes the sequencer.
    async fn join(&self, id: u128) -> Cluster {
        let me = NodeInfo { id: id.into(), kafka_host: "127.0.0.1".into(), is_writer: true, ..NodeInfo::default() };
        let (network, flush_interval) = (Arc::new(NoNetwork), Duration::ZERO);
        let (cluster, joined) = Cluster::join(
            self.manifest.clone(),
            ClusterOptions { me, network, flush_interval, forwarded_bytes: 1 << 20 },
        );
        joined.await;
        cluster
    }

    async fn create(&self, topic: u128, name: &str, partitions: u32, config: &[(&str, &str)]) {
        let config = config.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        self.submit(Request::CreateTopic(CreateTopic { topic: topic.into(), name: name.into(), partitions, config }))
            .await;
    }

    async fn send(&self, destination: TopicIdPartition, batch: Bytes, transaction: Option<TxnContext<'_>>) {
        let incoming =
            vec![IncomingBatch { topic: TopicRef::Id(destination.topic), partition: destination.partition, batch }];
        let receipt =
            self.writer.stream().append_with_txn(transaction, incoming, self.writer.budget().take(0).await).await;
        receipt.outcomes(std::future::pending::<()>()).await.remove(0).unwrap();
    }

    async fn compact(&self, gc_grace: Duration) {
        let options = CompactorOptions { size_targets: TINY_SIZES, ..CompactorOptions::new(MEMORY_BYTES, gc_grace) };
        Compactor::new(self.manifest.clone(), options).run_once().await.unwrap();
    }

    async fn run_txn_operation(
        &self,
        id: &str,
        producer: Option<ProducerIdAndEpoch>,
        action: TxnAction,
    ) -> ProducerIdAndEpoch {
        let submit = |request| self.manifest.submit(Request::Transaction(request));
        TxnOperation { id, producer, action }.run(&self.manifest, TIMEOUT, |_| true, submit).await.unwrap()
    }

    /// Runs a transaction with records and a group's offset. If `commits` is `None`, the transaction is left open.
    async fn transact(&self, id: &str, commits: Option<bool>) {
        let (destination, producer) =
            (topic_partition(ORDERS, 1), self.run_txn_operation(id, None, TxnAction::Init(900_000)).await);
        self.run_txn_operation(id, Some(producer), TxnAction::add_partitions([destination])).await;
        let sequence = BatchSequence {
            producer_id: producer.producer_id,
            producer_epoch: producer.epoch().to_wire(),
            base_sequence: 0,
        };
        let transaction =
            TxnContext { id, verification: TxnVerification::Joins, assume_current_until: tokio::time::Instant::now() };
        self.send(destination, self.world.batch(2, id).finish_transactional(Codec::None, sequence), Some(transaction))
            .await;
        let (member, offsets) = (
            MemberIdentity { generation_or_member_epoch: -1, ..MemberIdentity::default() },
            vec![OffsetAndMetadata::new(destination, Offset(2))],
        );
        let offset_commit = TxnOffsetCommit { group: "audit".into(), member, offsets, retention_ms: None, joins: true };
        self.run_txn_operation(id, Some(producer), TxnAction::CommitOffsets(offset_commit)).await;
        if let Some(commits) = commits {
            self.run_txn_operation(id, Some(producer), TxnAction::End(EndTxn { commits, bumps_epoch: true })).await;
        }
    }

    /// Produces batches of every codec and from every kind of producer, both inlined in commits and in segments of
    /// their own.
    async fn produce(&self, round: u128) {
        let codecs = [Codec::None, Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd];
        for (codec, first) in codecs.into_iter().zip((0..).step_by(2)) {
            let sequence = BatchSequence { producer_id: round as i64, producer_epoch: 0, base_sequence: first };
            self.send(topic_partition(ORDERS, 0), self.world.batch(2, "k").finish(codec, Some(sequence)), None).await;
        }
        self.send(topic_partition(ORDERS, 0), self.world.batch(16, "").finish(Codec::None, None), None).await;
        self.transact(&format!("committed-{round}"), Some(true)).await;
        self.transact(&format!("aborted-{round}"), Some(false)).await;
        let (state, now_ms) = (self.manifest.snapshot(), self.manifest.host().now_ms());
        let batches = vec![(1, self.world.batch(1, "posted").finish(Codec::None, None))];
        let append = AtomicAppend::new(state.topic(ORDERS.into()).unwrap(), batches, now_ms).unwrap();
        let idempotency_key = DatedIdempotencyKey {
            key: IdempotencyKey { id: round.into(), digest: 7, partitions: 3 },
            arrived_ms: now_ms,
        };
        let memory = self.writer.budget().take(0).await;
        self.writer.append_atomic(append, Some(idempotency_key), memory, std::future::pending::<()>()).await.unwrap();
    }

    async fn assert_has_repacked_block(&self) {
        let (state, reader) = (self.manifest.snapshot(), Reader::new(self.manifest.clone(), MEMORY_BYTES, None));
        let mut walk = reader.walk(state.any_partition(ORDERS.into(), 0).unwrap(), Offset::ZERO);
        let repacked = walk.next_where(0, |extent| extent.height > 0 || extent.block.is_repacked).await.unwrap();
        assert!(repacked.is_some_and(|leaf| leaf.sealed().unwrap().key_index.is_some()), "nothing is repacked");
    }

    async fn manage_topics(&self) {
        self.create(ORDERS, "orders", 1, &[]).await;
        let config = [BTreeMap::new(), BTreeMap::from([("max.message.bytes".into(), "2000000".into())])];
        self.submit(Request::AlterTopic(AlterTopic::new(ORDERS.into(), Some(3), Some(config)))).await;
        let compacts = [("cleanup.policy", "compact"), ("delete.retention.ms", "3000000000000")];
        self.create(ACCOUNTS, "accounts", 1, &compacts).await;
        for key in ["a", "b", "a", "gone"] {
            self.send(topic_partition(ACCOUNTS, 0), self.world.batch(2, key).finish(Codec::Lz4, None), None).await;
        }
        let mut tombstone = BatchBuilder::default();
        tombstone.push(&Record { timestamp_ms: START_MS, key: Some(b"gone"), value: None, headers: Vec::new() });
        self.send(topic_partition(ACCOUNTS, 0), tombstone.finish(Codec::None, None), None).await;
        self.create(SPARE, "purged", 1, &[]).await;
        self.submit(Request::DeleteTopic(DeleteTopic { topic: SPARE.into(), purge: false })).await;
        self.submit(Request::RestoreTopic(RestoreTopic { topic: SPARE.into(), name: "restored".into() })).await;
        self.submit(Request::DeleteTopic(DeleteTopic { topic: SPARE.into(), purge: true })).await;
    }

    async fn manage_users(&self) {
        for name in ["root", "ann", "gone"] {
            let verifiers = scram::verifiers(b"password", self.manifest.host());
            let edit = UserEdit { verifiers, is_admin: Some(name == "root"), ..UserEdit::default() };
            self.admin.edit_user(name, edit).await.unwrap();
            let (kind, operation, host) = (ResourceType::Topic as i32, AclOperation::Read as i32, "10.0.0.0/8".into());
            let acl =
                Acl { user: name.into(), kind, name: "ord".into(), is_prefixed: true, operation, denies: false, host };
            self.admin.add_acls(vec![acl]).await.unwrap();
        }
        self.admin.delete_user("gone").await.unwrap();
    }

    async fn manage_schemas(&self) {
        let (admin, anyone) = (&self.admin, &Authorizer::UNLIMITED);
        let money = NewReference { name: "money.proto".into(), subject: "money".into(), version: VersionSpec::Latest };
        for (subject, kind, text, reference) in [
            ("accounts-value", SchemaType::Avro, r#"{"type": "array", "items": "int"}"#, None),
            ("accounts-value", SchemaType::Avro, r#"{"type": "array", "items": "long"}"#, None),
            ("money", SchemaType::Protobuf, "syntax = 'proto3'; message Money { int64 cents = 1; }", None),
            (
                "orders-value",
                SchemaType::Protobuf,
                "import 'money.proto'; message O { optional Money m = 1; }",
                Some(money),
            ),
            ("orders-key", SchemaType::Json, r#"{"type": "string", "maxLength": 9}"#, None),
            ("gone", SchemaType::Json, r#"{"type": "integer"}"#, None),
        ] {
            let new = NewSchema { kind, text: text.into(), references: Vec::from_iter(reference), normalize: false };
            admin.register_schema(subject, new, GivenIds::default(), anyone, ExecutionMode::Commit).await.unwrap();
        }
        let first = Some(VersionSpec::Number(SchemaVersion(1)));
        admin.delete_schemas("accounts-value", first, Deletion::Soft, anyone).await.unwrap();
        admin.delete_schemas("gone", None, Deletion::SoftThenPermanent, anyone).await.unwrap();
        admin.set_registry_mode(Some("money"), Some(RegistryMode::ReadOnly), false).await.unwrap();

        let foreign = ForeignVersion {
            subject: "imported".into(),
            version: SchemaVersion(3),
            is_deleted: false,
            id: SchemaId(40),
            guid: Some(7.into()),
            kind: SchemaType::Avro,
            text: r#"{ "type": "string" }"#.into(),
            references: Vec::new(),
        };
        let levels = vec![(Some("imported".into()), CompatibilityLevel::FullTransitive)];
        admin.import_schemas(admin.plan_import(vec![foreign], levels).await.unwrap()).await.unwrap();

        let (kind, operation) = (ResourceType::Subject as i32, AclOperation::Write as i32);
        let acl = Acl {
            user: "ann".into(),
            kind,
            name: "orders-value".into(),
            operation,
            host: "*".into(),
            ..Acl::default()
        };
        admin.add_acls(vec![acl]).await.unwrap();
    }

    async fn manage_groups(&self) {
        let (coordinator, seen, partition) =
            (NODE_ID.into(), self.manifest.snapshot().next_slot(), topic_partition(ORDERS, 0));
        let (member, offsets) = (
            MemberIdentity { generation_or_member_epoch: -1, ..MemberIdentity::default() },
            vec![OffsetAndMetadata::new(partition, Offset(1))],
        );
        let commit = OffsetCommit { coordinator, seen, member, retention_ms: None, now_ms: START_MS, offsets };
        self.submit(GroupOperation::Commit(commit).of("billing")).await;
        let assigned = vec![AssignedPartition { topic_partition: partition, since_epoch: 1 }];
        let members =
            vec![GroupMember { id: "m".into(), topics: vec!["orders".into()], assigned, ..GroupMember::default() }];
        let (state, protocol_type) = (GroupState::Stable as i32, CONSUMER.into());
        let metadata = GroupMetadata { stamp: 1, state, generation: 1, protocol_type, ..GroupMetadata::default() };
        let change = MembershipChange { metadata, members, removed: Vec::new() };
        self.submit(
            GroupOperation::UpdateMembership(MembershipUpdate { coordinator, replaces: 0, change }).of("billing"),
        )
        .await;
        self.admin.change_group("billing", &GroupChange::Hold { hold_ms: DAY_MS }).await.unwrap();

        self.admin
            .change_group("gone", &GroupChange::Reset { offsets: vec![(partition, Offset::ZERO)], evicts: false })
            .await
            .unwrap();
        let reader = Reader::new(self.manifest.clone(), MEMORY_BYTES, None);
        self.admin.trim_topic(&reader, &TopicRef::Id(partition.topic), &[(0, Some(Offset(3)))]).await.unwrap();
        self.admin
            .change_group("gone", &GroupChange::ClearLosses { topic: partition.topic, partition: None })
            .await
            .unwrap();
        self.admin.change_group("gone", &GroupChange::DeleteOffsets(vec![partition])).await.unwrap();
        self.admin.change_group("gone", &GroupChange::Delete { evicts: false }).await.unwrap();
    }

    /// Leaves a promoted topic, and a mirrored one with a gap, a group, and an abort whose marker has not arrived.
    async fn mirror_topics(&self) {
        let source = ModelSource::new(0);
        let record = |key: &str| vec![ModelRecord { key: key.into(), value: Some("v".into()), timestamp_ms: START_MS }];
        for name in ["mirrored", "promoted"] {
            source.lock().create(name, 1, &[("segment.ms", "60000"), ("vendor.setting", "on")]);
            source.lock().commit("moved", name, 0, Offset(2));
            let mut log = source.log(name, 0);
            ["a", "b", "b"].into_iter().for_each(|key| _ = log.append(Producer::Idempotent(9), record(key)));
            log.clean(false);
        }
        (1..=2).for_each(|id| _ = source.log("mirrored", 0).append(Producer::Transactional(id), record("c")));
        source.log("mirrored", 0).end_transaction(1, false, START_MS);
        Mirror::new(self.manifest.clone(), source.clone(), MirrorOptions::default()).unwrap().run().await.unwrap();
        let promotion = Promotion::check(&self.manifest, "promoted", &*source, true).await.unwrap();
        promotion.commit(&self.manifest).await.unwrap();
    }

    /// Leaves a finished backup, and the pin of a run that has died, after a third destination has been forgotten.
    async fn record_backups(&self) {
        for url in ["/mnt/backup", "s3://backups/log", "/mnt/gone"] {
            self.submit(Request::PinBackup(PinBackup { url: url.into(), run: 7, lifetime_ms: 300_000 })).await;
        }
        let finished = Some(FinishedBackup { next_slot: self.manifest.snapshot().next_slot(), time_ms: START_MS });
        self.submit(Request::EndBackup(EndBackup { url: "/mnt/backup".into(), run: 7, finished })).await;
        self.submit(Request::ForgetBackup("/mnt/gone".into())).await;
    }

    /// Leaves a finished claim, and one of a compactor that has died.
    async fn claim_jobs(&self) {
        let [first, second] = [1, 2].map(|number| ClaimId { compactor: 7, number });
        let jobs = [Job::cleaning([topic_partition(ACCOUNTS, 0)]), Job::rewriting([1.into()])];
        for ((id, finished), job) in [(first, vec![]), (second, vec![first])].into_iter().zip(jobs) {
            let update = UpdateClaims { id, finished, candidates: vec![job], ..UpdateClaims::default() };
            self.submit(Request::UpdateClaims(update)).await;
        }
    }

    /// Leaves an append table and an upsert table with files, after a third has come and gone.
    async fn manage_tables(&self) {
        let syncer = TableSyncer::new(self.manifest.clone(), SyncOptions::for_node(MEMORY_BYTES));
        let settings = TableSettings { every_ms: 60_000, snapshot_retention_ms: DAY_MS, ..TableSettings::default() };
        for (id, name, topic, is_upsert) in
            [(1, "orders", ORDERS, false), (2, "accounts", ACCOUNTS, true), (3, "gone", ORDERS, false)]
        {
            let definition = TableDefinition {
                id: id.into(),
                name: name.into(),
                topic: topic.into(),
                is_upsert,
                store_url: siltlog_tables::store_url(&self.client.store),
                settings: settings.clone(),
                ..TableDefinition::default()
            };
            self.submit(Request::CreateTable(CreateTable { definition })).await;
            syncer.sync(id.into()).await.unwrap();
        }
        let settings = TableSettings { every_ms: 5000, ..settings };
        let based_on = self.manifest.snapshot().any_table(1.into()).unwrap().definition.settings.clone();
        self.submit(Request::AlterTable(AlterTable { table: 1.into(), settings, based_on })).await;
        self.submit(Request::AssignTable(AssignTable { table: 1.into(), owner: 7, previous_owner: None })).await;
        self.submit(Request::RebuildTable(RebuildTable { table: 1.into() })).await;
        self.submit(Request::DeleteTable(DeleteTable { table: 3.into(), keep_files: false })).await;
        self.send(topic_partition(ACCOUNTS, 0), self.world.batch(1, "b").finish(Codec::None, None), None).await;
        for id in 1..=3 {
            syncer.sync(id.into()).await.unwrap();
        }
    }

    /// Writes records of a key to the orders, and erases them.
    async fn erase(&self, key: &str) {
        self.send(topic_partition(ORDERS, 1), self.world.batch(2, key).finish(Codec::Lz4, None), None).await;
        let (reader, state) = (Reader::new(self.manifest.clone(), MEMORY_BYTES, None), self.manifest.snapshot());
        let keys = KeysToErase::new([key], false, |_| String::new()).unwrap();
        let catalog = SchemaCatalog::of_state(move || state.clone());
        let plan = self.admin.plan_erasure(&reader, ORDERS.into(), &keys, catalog, &|_| {}).await.unwrap();
        self.admin.perform(&reader, &AdminOperation::EraseKeys(Box::new(plan))).await.unwrap();
    }

    /// Leaves what killed processes do: an inbox object, the marker of an unfinished upload, and a probe.
    async fn leave_crash_debris(&self) {
        self.join(NODE_ID + 1).await;
        self.client.inject(|_, key| key.starts_with(&format!("{}/", keys::INBOX)).then_some(Fault::Refuse));
        let (store, late) = (&self.client.store, self.world.start().await);
        let is_commit = |kind, key: &str| kind == RequestKind::Put && key.starts_with(keys::COMMITS);
        late.client.inject(move |kind, key| is_commit(kind, key).then_some(Fault::Delay(Duration::from_secs(1))));
        let (topic, config) = (TopicId::from(9), BTreeMap::new());
        let _pending = late.manifest.submit(Request::CreateTopic(CreateTopic {
            topic,
            name: "posted".into(),
            partitions: 1,
            config,
        }));
        for _ in 0..100 {
            if !store.list(keys::INBOX, "").await.unwrap().is_empty() {
                break;
            }
            self.send(topic_partition(ORDERS, 0), self.world.batch(1, "").finish(Codec::None, None), None).await;
            tokio::time::sleep(Duration::from_millis(400)).await;
        }
        late.client.inject(|_, _| Some(Fault::Refuse));
        let segment = keys::segment(self.manifest.snapshot().epoch(), 5.into());
        store.upload(&format!("{UPLOADS}/{segment}"), &["an upload's id".into()]).await.unwrap();
        store.upload(&store.probe_key(), &[Bytes::from_static(&[0])]).await.unwrap();
    }

    /// Returns every object in the bucket, by its key.
    async fn objects(&self) -> BTreeMap<String, Bytes> {
        self.manifest.finish_background_writes().await;
        let (store, mut objects) = (self.world.bucket.client(0).store, BTreeMap::new());
        for key in store.list("", "").await.unwrap() {
            objects.insert(key.clone(), store.get(&key).await.unwrap().unwrap());
        }
        objects
    }
}

/// The id of the first node.
const NODE_ID: u128 = 77;

/// How many kinds of fact this version can decode.
fn known_kinds() -> usize {
    let decodes = |tag: u64| {
        // A fact's payload is either a varint or length-delimited, and a single zero byte is valid as either.
        [0, 2].into_iter().any(|wire_type| {
            let mut bytes = Vec::new();
            [tag << 3 | wire_type, 0].into_iter().for_each(|number| prost::encoding::encode_varint(number, &mut bytes));
            StoredFact::decode(&bytes[..]).is_ok_and(|stored| stored.fact.is_some())
        })
    };
    (1..1000).filter(|tag| decodes(*tag)).count()
}

#[tokio::test(start_paused = true)]
async fn two_stores_have_every_kind_of_fact_and_object() {
    let (world, forever) = (World::default(), Duration::from_secs(1000 * 86_400));
    let first_process = world.start().await;
    let cluster = first_process.join(NODE_ID).await;
    first_process.manage_topics().await;
    first_process.manage_users().await;
    first_process.manage_schemas().await;
    first_process.produce(1).await;
    first_process.manage_groups().await;
    first_process.manage_tables().await;
    first_process.mirror_topics().await;
    first_process.claim_jobs().await;
    first_process.record_backups().await;
    cluster.announce_closed().await;
    cluster.leave().await.unwrap();
    first_process.manifest.finish_background_writes().await;
    drop((first_process, cluster));

    let process = world.start().await;
    // A clock that is briefly far ahead leaves a time in the future, which the compactor then clamps.
    world.elapsed_ms.store(400 * DAY_MS, SeqCst);
    let reset = GroupChange::Reset { offsets: vec![(topic_partition(ORDERS, 0), Offset(3))], evicts: false };
    process.admin.change_group("early", &reset).await.unwrap();
    world.elapsed_ms.store(30 * DAY_MS, SeqCst);
    process.compact(forever).await;
    process.erase("rewritten").await;
    process.produce(2).await;
    process.compact(forever).await;
    process.submit(Request::RaiseFloor(1)).await;
    // A real sweep would delete the commits that this store is meant to show.
    let epoch = process.manifest.snapshot().epoch().0;
    let full_scan = Some(FullScan { reclaim_at_ms: Some(DAY_MS) });
    process.submit(Request::RecordSweep(Sweep { epoch, baseline: None, full_scan })).await;
    let young = process.objects().await;
    let (chain, mut kinds) = (Chain::new(process.client.store.clone()), HashSet::new());
    for slot in young.keys().filter_map(|key| keys::parse_commit(key)) {
        let stored_commit = chain.read_commit(slot).await.unwrap().unwrap();
        kinds.extend(
            stored_commit.commit.facts.iter().map(|stored| std::mem::discriminant(stored.fact.as_ref().unwrap())),
        );
    }
    assert_eq!(kinds.len(), known_kinds(), "a new kind of fact needs a place in this script, and a new fixture");

    process.create(SPARE + 1, "deleted", 1, &[]).await;
    process.send(topic_partition(SPARE + 1, 0), world.batch(1, "").finish(Codec::None, None), None).await;
    process.submit(Request::DeleteTopic(DeleteTopic { topic: (SPARE + 1).into(), purge: false })).await;
    process.transact("open", None).await;
    process.compact(Duration::ZERO).await;
    process.assert_has_repacked_block().await;
    process.send(topic_partition(ORDERS, 0), world.batch(16, "").finish(Codec::None, None), None).await;
    process.erase("hidden").await;
    process.leave_crash_debris().await;
    let collected = process.objects().await;
    let folders =
        [keys::COMMITS, keys::CHECKPOINTS, keys::RETIRED, keys::SPARES, keys::PAGES, keys::INBOX, keys::SEGMENTS];
    for folder in folders.into_iter().chain([UPLOADS, siltlog_store::PROBES, TABLES_FOLDER]) {
        assert!(collected.keys().any(|key| key.starts_with(folder)), "there is nothing in {folder}");
    }

    if let Some(name) = std::env::var_os("SILTLOG_NEW_FIXTURE") {
        let fixture_dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(name);
        assert!(!fixture_dir.exists(), "a fixture is never written again; choose another name");
        for (store, objects) in [("young", young), ("collected", collected)] {
            for (path, bytes) in objects.into_iter().map(|(key, bytes)| (fixture_dir.join(store).join(key), bytes)) {
                std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, bytes)).unwrap();
            }
        }
    }
}
