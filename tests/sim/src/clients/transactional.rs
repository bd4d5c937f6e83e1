//! Transactional producers and their `read_committed` consumers. The producers use either version of the transaction
//! protocol, and they crash, linger as zombies, and give up on slow nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use siltlog_metadata::groups::{MemberIdentity, OffsetAndMetadata};
use siltlog_metadata::transactions::{EndTxn, ProducerIdAndEpoch, TxnAction, TxnOffsetCommit};
use siltlog_metadata::{Offset, TopicRef};
use siltlog_node::TransactionTracker;
use siltlog_reader::{Fetch, FetchPartition, Isolation, ReadAhead, ReadError};
use siltlog_segment::{BatchBuilder, BatchSequence, Batches, PlacedBatch, Record};
use siltlog_store::faulty::START_MS;
use siltlog_writer::{AppendError, IncomingBatch, TransactionError, TxnOperation};
use tokio::time::timeout;

use crate::executor::OUTSIDE;
use crate::process::Process;
use crate::topics::{Partition, TRANSACTIONAL};
use crate::world::World;

/// One instance of the producer with a transactional id.
struct ProducerInstance {
    world: Arc<World>,
    id: &'static str,
    /// The instance uses the protocol of KIP-890: partitions join a transaction implicitly, and each transaction ends
    /// with a new epoch.
    bumps_epoch: bool,
    producer: Option<ProducerIdAndEpoch>,
    /// The next sequence number for each partition.
    sequences: BTreeMap<Partition, i32>,
    connection: Option<Connection>,
}

/// A producer's connection to its transaction coordinator. The node sees it close when this is dropped.
struct Connection {
    process: Process,
    tracker: Arc<TransactionTracker>,
    is_open: Arc<AtomicBool>,
}

impl Connection {
    /// Connects to a node. In the fault phase that may be a reader, which forwards each request to a writer.
    fn open(world: &World) -> Option<Self> {
        let reader = || world.pick(world.live_nodes().into_iter().filter(|process| process.me().is_reader));
        let process = if world.should_inject(0.5) { reader() } else { world.any_writer() }?;
        Some(Self { process, tracker: Arc::default(), is_open: Arc::new(true.into()) })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.is_open.store(false, SeqCst);
    }
}

/// The instance's producer epoch is no longer the current one for its transactional id.
struct Fenced;

/// Runs one instance after another during the fault phase. Each may crash and leave a transaction open, or go on as a
/// zombie beside its successor.
pub async fn run_producers(world: Arc<World>, id: &'static str) {
    while world.faults_enabled() {
        let mut instance = ProducerInstance::new(&world, id);
        let running = async move { while instance.world.faults_enabled() && instance.work().await.is_ok() {} };
        let lifetime = Duration::from_millis(world.draw(1000..15_000));
        match world.chance(0.5) {
            true => _ = timeout(lifetime, running).await,
            false => _ = timeout(lifetime, OUTSIDE.run(running)).await,
        }
    }
}

/// Runs a new producer until it has committed a transaction.
pub async fn commit_one(world: &Arc<World>) {
    let mut instance = ProducerInstance::new(world, "last");
    while !matches!(instance.work().await, Ok(true)) {}
}

fn topic_partition(partition: Partition) -> siltlog_metadata::TopicIdPartition {
    siltlog_metadata::TopicIdPartition { topic: partition.topic(), partition: partition.index }
}

impl ProducerInstance {
    fn new(world: &Arc<World>, id: &'static str) -> Self {
        Self {
            world: world.clone(),
            id,
            bumps_epoch: world.chance(0.5),
            producer: None,
            sequences: BTreeMap::new(),
            connection: None,
        }
    }

    /// Runs one transaction, or else gets a new producer epoch. Returns whether it has committed a transaction, and
    /// fails once another instance has taken this one's place.
    async fn work(&mut self) -> Result<bool, Fenced> {
        self.world.sleep_ms(0..100).await;
        if self.producer.is_some()
            && let Ok(is_committed) = self.transact().await
        {
            return Ok(is_committed);
        }
        let timeout_ms = if self.world.should_inject(0.3) { self.world.draw(100..2000) } else { 20_000 };
        let producer = self.run_operation(TxnAction::Init(timeout_ms)).await?;
        assert_ne!(self.producer, Some(producer), "an instance was given the epoch that it had");
        (self.producer, self.sequences) = (Some(producer), BTreeMap::new());
        Ok(false)
    }

    /// Runs one transaction, and returns whether it was committed.
    async fn transact(&mut self) -> Result<bool, Fenced> {
        let (world, joins) = (self.world.clone(), self.bumps_epoch);
        let number = world.chain.lock().transactions.begin();
        for _ in 0..world.draw(1..4) {
            let partition = world.pick(TRANSACTIONAL).unwrap();
            if !joins {
                self.run_operation(TxnAction::add_partitions([topic_partition(partition)])).await?;
            }
            self.send(number, partition).await?;
            world.sleep_ms(0..if world.chance(0.1) { 3000 } else { 100 }).await;
        }
        if world.chance(0.5) {
            if !joins {
                self.run_operation(TxnAction::AddGroup(self.id.into())).await?;
            }
            world.chain.lock().transactions.transaction(number).has_offset = true;
            let offsets = vec![OffsetAndMetadata::new(topic_partition(TRANSACTIONAL[0]), Offset(number as i64))];
            let member = MemberIdentity { generation_or_member_epoch: -1, ..MemberIdentity::default() };
            self.run_operation(TxnAction::CommitOffsets(TxnOffsetCommit {
                group: self.id.into(),
                member,
                offsets,
                retention_ms: None,
                joins,
            }))
            .await?;
        }
        let commits = world.chance(0.7);
        world.chain.lock().transactions.transaction(number).commit_requested = commits;
        let next = self.run_operation(TxnAction::End(EndTxn { commits, bumps_epoch: self.bumps_epoch })).await?;
        world.chain.lock().transactions.on_ended(number, commits);
        if self.bumps_epoch {
            (self.producer, self.sequences) = (Some(next), BTreeMap::new());
        }
        Ok(commits)
    }

    /// Sends an operation to one node after another until it has a definite outcome. It closes each connection as it
    /// gives up on it.
    async fn run_operation(&mut self, action: TxnAction) -> Result<ProducerIdAndEpoch, Fenced> {
        loop {
            self.world.sleep_ms(1..20).await;
            let Some(connection) = self.connection.take().or_else(|| Connection::open(&self.world)) else { continue };
            let (tracker, is_open) = (connection.tracker.clone(), connection.is_open.clone());
            let operation = TxnOperation { id: self.id, producer: self.producer, action: action.clone() };
            let run =
                async move |process: Process| tracker.run(process.node(), operation, || is_open.load(SeqCst)).await;
            let outcome = self.request(connection.process.clone(), run).await;
            self.connection = Some(connection).filter(|_| matches!(outcome, Some(Ok(_))) && self.world.chance(0.8));
            self.world.trace((self.id, format!("{:?} {action:?} {outcome:?}", self.producer)));
            match outcome {
                Some(Ok(producer)) => return Ok(producer),
                Some(Err(TransactionError::Fenced)) => return Err(Fenced),
                // Under KIP-890, this is how a producer that commits learns that its transaction has timed out.
                Some(Err(TransactionError::NotInTransaction)) => return Err(Fenced),
                Some(Err(
                    TransactionError::PossiblyStale
                    | TransactionError::Unavailable(_)
                    | TransactionError::OutcomeUnknown(_),
                ))
                | None => {}
                Some(Err(error)) => panic!("a transaction was refused for no good reason: {error}"),
            }
        }
    }

    /// Sends a new batch in transaction `number`, and resends it until it is acknowledged or the instance is fenced.
    async fn send(&mut self, number: usize, partition: Partition) -> Result<(), Fenced> {
        let keys = Vec::from_iter((0..self.world.draw(1..4)).map(|_| self.world.draw(0..12)));
        let (producer, next) = (self.producer.unwrap(), self.sequences.entry(partition).or_default());
        let first_sequence = std::mem::replace(next, *next + keys.len() as i32);
        self.world.chain.lock().transactions.on_send(number, producer, partition, first_sequence, &keys);
        let (mut builder, value) = (BatchBuilder::default(), number.to_string());
        for key in keys {
            builder.push(&Record {
                timestamp_ms: START_MS - 86_400_000,
                key: Some(&[key]),
                value: Some(value.as_bytes()),
                headers: Vec::new(),
            });
        }
        let sequence = BatchSequence {
            producer_id: producer.producer_id,
            producer_epoch: producer.epoch().to_wire(),
            base_sequence: first_sequence,
        };
        let incoming = IncomingBatch {
            topic: TopicRef::Id(partition.topic()),
            partition: partition.index,
            batch: builder.finish_transactional(super::codec_of(number), sequence),
        };
        let (id, joins) = (self.id, self.bumps_epoch);
        loop {
            let incoming = vec![incoming.clone()];
            self.world.sleep_ms(1..20).await;
            let Some(process) = self.world.any_writer() else { continue };
            let outcome = self.request(process, async move |process: Process| {
                let (transaction, writer) =
                    (process.node().arrival_bound().transaction_context(id, joins), process.writer);
                let receipt =
                    writer.stream().append_with_txn(Some(transaction), incoming, writer.budget().take(0).await).await;
                receipt.outcomes(std::future::pending::<()>()).await.remove(0)
            });
            match outcome.await {
                Some(Ok(_)) => return Ok(()),
                Some(Err(AppendError::StaleProducerEpoch | AppendError::NotInTransaction)) => return Err(Fenced),
                Some(Err(AppendError::NotStored(_) | AppendError::OutcomeUnknown(_))) | None => {}
                Some(Err(error)) => panic!("a transaction's batch was refused for no good reason: {error}"),
            }
        }
    }

    /// Runs `work` in `process`. Returns `None` if no response came in time, though the work then goes on.
    async fn request<T: 'static>(&self, process: Process, work: impl AsyncFnOnce(Process) -> T + 'static) -> Option<T> {
        let max_wait =
            Duration::from_millis(if self.world.should_inject(0.5) { self.world.draw(20..600) } else { 8000 });
        let response = process.pid.run(async move {
            let _connection = process.connect()?;
            Some(work(process).await)
        });
        timeout(max_wait, response).await.ok()?.ok()?
    }
}

/// Follows the transactional partitions during the fault phase, and now and then seeks back to a random offset.
pub async fn tail(world: Arc<World>, process: Process) {
    let mut positions = BTreeMap::<Partition, i64>::new();
    while world.faults_enabled() {
        let partition = world.pick(TRANSACTIONAL).unwrap();
        let position = positions.entry(partition).or_default();
        if world.chance(0.2) {
            *position = world.draw(0..=*position);
        }
        fetch_once(&world, &process, partition, position).await;
        world.sleep_ms(1..500).await;
    }
}

/// Reads and checks every transactional partition from its start to its end.
pub async fn read_all(world: &World, process: &Process) {
    for partition in TRANSACTIONAL {
        let end_offset = world
            .chain
            .lock()
            .head
            .any_topic(partition.topic())
            .unwrap()
            .partition(partition.index)
            .unwrap()
            .end_offset();
        let mut position = 0;
        while position < end_offset.0 {
            fetch_once(world, process, partition, &mut position).await;
            world.sleep_ms(1..2).await;
        }
    }
}

/// Makes one fetch, drops the aborted records as Kafka's consumer does, and has the rest checked.
async fn fetch_once(world: &World, process: &Process, partition: Partition, position: &mut i64) {
    let (topic, max_bytes) = (TopicRef::Id(partition.topic()), world.draw(1..5000));
    let partitions = vec![FetchPartition { topic, partition: partition.index, offset: Offset(*position), max_bytes }];
    let fetch = Fetch { partitions, max_bytes, min_bytes: 1, isolation: Isolation::Committed, compresses: true };
    let give_up = tokio::time::sleep(Duration::from_millis(200));
    let fetched = match process.reader.fetch(&fetch, &mut ReadAhead::default(), give_up).await.partitions.remove(0) {
        Ok(fetched) => fetched,
        Err(ReadError::Unavailable(_)) => return,
        Err(ReadError::Damaged { .. }) if process.corruption.of_records.load(SeqCst) => return,
        Err(error) => panic!("a consumer cannot read {partition:?} at {position}: {error}"),
    };
    let (mut aborted, mut aborted_producers, mut received) =
        (fetched.aborted.all().to_vec(), BTreeSet::new(), BTreeMap::new());
    for batch in Batches(fetched.batches.to_bytes()) {
        let batch = batch.ok().filter(|batch| batch.passes_crc()).expect("damaged records were served");
        let placed = PlacedBatch { base_offset: batch.base_offset(), batch };
        aborted_producers.extend(
            aborted.extract_if(.., |abort| abort.first_offset < placed.end_offset().0).map(|abort| abort.producer_id),
        );
        let producer_id = placed.batch.transactional_producer_id().unwrap_or(-1);
        let visit = |Offset(offset), record: &Record<'_>| match placed.batch.is_marker() {
            true if record.key == Some(&[0; 4]) => _ = aborted_producers.remove(&producer_id),
            false if offset >= *position && !aborted_producers.contains(&producer_id) => {
                received.insert(offset, str::from_utf8(record.value.unwrap()).unwrap().parse().unwrap());
            }
            _ => {}
        };
        placed.for_each(visit).unwrap();
    }
    world.chain.lock().transactions.on_fetch(partition, *position..fetched.next_offset.0, &received);
    *position = fetched.next_offset.0;
}
