//! Transactional producers in either protocol, who crash, linger as zombies, and give up on slow nodes; and their consumers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use siltlog_metadata::groups::{MemberIdentity, OffsetAndMetadata};
use siltlog_metadata::transactions::{EndTxn, ProducerIdAndEpoch, TxnAction, TxnOffsetCommit};
use siltlog_metadata::{Offset, TopicRef};
use siltlog_node::TransactionTracker;
use siltlog_reader::{Fetch, FetchPartition, Isolation, ReadAhead, ReadError};
use siltlog_segment::{BatchBuilder, BatchSequence, Batches, Codec, PlacedBatch, Record};
use siltlog_store::faulty::START_MS;
use siltlog_writer::{AppendError, IncomingBatch, TransactionError, TxnOperation};
use tokio::time::timeout;

use crate::executor::OUTSIDE;
use crate::history::Part;
use crate::journal::TRANSACTED;
use crate::process::Process;
use crate::world::World;

struct Instance {
    world: Arc<World>,
    id: &'static str,
    bumps_epoch: bool,
    producer: Option<ProducerIdAndEpoch>,
    /// The next in each partition.
    sequences: BTreeMap<Part, i32>,
    connection: Option<Connection>,
}

/// A producer's connection to its transaction coordinator. The node sees it close when this is dropped.
struct Connection {
    process: Process,
    tracker: Arc<TransactionTracker>,
    is_open: Arc<AtomicBool>,
}

impl Connection {
    /// While faults last this may be to a reader, which forwards each request to a writer.
    fn open(world: &World) -> Option<Self> {
        let reader = || world.pick(world.live_nodes().into_iter().filter(|node| node.me().is_reader));
        let process = if world.meets_fault(0.5) { reader() } else { world.any_writer() }?;
        Some(Self { process, tracker: Arc::default(), is_open: Arc::new(true.into()) })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.is_open.store(false, SeqCst);
    }
}

/// Its epoch is no longer its id's.
struct Fenced;

/// One instance after another, while the storm lasts. Each may leave a transaction open, or go on beside its successor.
pub async fn live(world: Arc<World>, id: &'static str) {
    while world.is_stormy() {
        let mut instance = Instance::new(&world, id);
        let life = async move { while instance.world.is_stormy() && instance.work().await.is_ok() {} };
        let span = Duration::from_millis(world.draw(1000..15_000));
        match world.chance(0.5) {
            true => _ = timeout(span, life).await,
            false => _ = timeout(span, OUTSIDE.run(life)).await,
        }
    }
}

pub async fn commit_one(world: &Arc<World>) {
    let mut instance = Instance::new(world, "last");
    while !matches!(instance.work().await, Ok(true)) {}
}

fn place(part: Part) -> siltlog_metadata::TopicIdPartition {
    siltlog_metadata::TopicIdPartition { topic: part.topic(), partition: part.1 }
}

impl Instance {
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

    /// Returns whether it has committed a transaction, and fails once another instance has taken its place.
    async fn work(&mut self) -> Result<bool, Fenced> {
        self.world.sleep_ms(0..100).await;
        if self.producer.is_some()
            && let Ok(is_committed) = self.transact().await
        {
            return Ok(is_committed);
        }
        let timeout_ms = if self.world.meets_fault(0.3) { self.world.draw(100..2000) } else { 20_000 };
        let producer = self.ask(TxnAction::Init(timeout_ms)).await?;
        assert_ne!(self.producer, Some(producer), "an instance was given the epoch that it had");
        (self.producer, self.sequences) = (Some(producer), BTreeMap::new());
        Ok(false)
    }

    async fn transact(&mut self) -> Result<bool, Fenced> {
        let (world, joins) = (self.world.clone(), self.bumps_epoch);
        let number = world.chain.lock().journal.begin();
        for _ in 0..world.draw(1..4) {
            let part = world.pick(TRANSACTED).unwrap();
            if !joins {
                self.ask(TxnAction::add_partitions([place(part)])).await?;
            }
            self.send(number, part).await?;
            world.sleep_ms(0..if world.chance(0.1) { 3000 } else { 100 }).await;
        }
        if world.chance(0.5) {
            if !joins {
                self.ask(TxnAction::AddGroup(self.id.into())).await?;
            }
            world.chain.lock().journal.transaction(number).has_offset = true;
            let offsets = vec![OffsetAndMetadata::new(place(TRANSACTED[0]), Offset(number as i64))];
            let by = MemberIdentity { generation: -1, ..MemberIdentity::default() };
            self.ask(TxnAction::CommitOffsets(TxnOffsetCommit {
                group: self.id.into(),
                member: by,
                offsets,
                retention_ms: None,
                joins,
            }))
            .await?;
        }
        let commits = world.chance(0.7);
        world.chain.lock().journal.transaction(number).is_to_commit = commits;
        let next = self.ask(TxnAction::End(EndTxn { commits, bumps_epoch: self.bumps_epoch })).await?;
        world.chain.lock().journal.told(number, commits);
        if self.bumps_epoch {
            (self.producer, self.sequences) = (Some(next), BTreeMap::new());
        }
        Ok(commits)
    }

    /// Asks one node after another, and closes each connection as it gives up on it.
    async fn ask(&mut self, step: TxnAction) -> Result<ProducerIdAndEpoch, Fenced> {
        loop {
            self.world.sleep_ms(1..20).await;
            let Some(connection) = self.connection.take().or_else(|| Connection::open(&self.world)) else { continue };
            let (tracker, is_open) = (connection.tracker.clone(), connection.is_open.clone());
            let operation = TxnOperation { id: self.id, producer: self.producer, action: step.clone() };
            let run =
                async move |process: Process| tracker.run(process.node(), operation, || is_open.load(SeqCst)).await;
            let outcome = self.request(connection.process.clone(), run).await;
            self.connection = Some(connection).filter(|_| matches!(outcome, Some(Ok(_))) && self.world.chance(0.8));
            self.world.note((self.id, format!("{:?} {step:?} {outcome:?}", self.producer)));
            match outcome {
                Some(Ok(producer)) => return Ok(producer),
                Some(Err(TransactionError::Fenced)) => return Err(Fenced),
                // Under KIP-890 that is how a commit learns of a timeout.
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

    async fn send(&mut self, number: usize, part: Part) -> Result<(), Fenced> {
        let keys = Vec::from_iter((0..self.world.draw(1..4)).map(|_| self.world.draw(0..12)));
        let (producer, next) = (self.producer.unwrap(), self.sequences.entry(part).or_default());
        let first = std::mem::replace(next, *next + keys.len() as i32);
        self.world.chain.lock().journal.sending(number, producer, part, first, &keys);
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
            producer_epoch: producer.epoch as i16,
            base_sequence: first,
        };
        let incoming = IncomingBatch {
            topic: TopicRef::Id(part.topic()),
            partition: part.1,
            batch: builder.finish_transactional(Codec::None, sequence),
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

    /// `None` if no answer came in time, though the work goes on.
    async fn request<T: 'static>(&self, process: Process, work: impl AsyncFnOnce(Process) -> T + 'static) -> Option<T> {
        let max_wait = Duration::from_millis(if self.world.meets_fault(0.5) { self.world.draw(20..600) } else { 8000 });
        let answer = process.pid.run(async move {
            let _connection = process.connect()?;
            Some(work(process).await)
        });
        timeout(max_wait, answer).await.ok()?.ok()?
    }
}

/// Follows the partitions, and now and then starts one again from anywhere.
pub async fn tail(world: Arc<World>, node: Process) {
    let mut positions = BTreeMap::<Part, i64>::new();
    while world.is_stormy() {
        let part = world.pick(TRANSACTED).unwrap();
        let position = positions.entry(part).or_default();
        if world.chance(0.2) {
            *position = world.draw(0..=*position);
        }
        read(&world, &node, part, position).await;
        world.sleep_ms(1..500).await;
    }
}

pub async fn read_all(world: &World, node: &Process) {
    for part in TRANSACTED {
        let end_offset =
            world.chain.lock().head.any_topic(part.topic()).unwrap().partition(part.1).unwrap().end_offset();
        let mut position = 0;
        while position < end_offset.0 {
            read(world, node, part, &mut position).await;
            world.sleep_ms(1..2).await;
        }
    }
}

/// One fetch, read as Kafka's consumer does.
async fn read(world: &World, node: &Process, part: Part, position: &mut i64) {
    let (topic, max_bytes) = (TopicRef::Id(part.topic()), world.draw(1..5000));
    let wants = vec![FetchPartition { topic, partition: part.1, offset: Offset(*position), max_bytes }];
    let fetch = Fetch { partitions: wants, max_bytes, min_bytes: 1, isolation: Isolation::Committed };
    let give_up = tokio::time::sleep(Duration::from_millis(200));
    let fetched = match node.reader.fetch(&fetch, &mut ReadAhead::default(), give_up).await.partitions.remove(0) {
        Ok(fetched) => fetched,
        Err(ReadError::Unavailable(_)) => return,
        Err(ReadError::Damaged { .. }) if node.lies.about_records.load(SeqCst) => return,
        Err(error) => panic!("a consumer cannot read {part:?} at {position}: {error}"),
    };
    let (mut listed, mut aborting, mut got) = (fetched.aborted.all().to_vec(), BTreeSet::new(), BTreeMap::new());
    for batch in Batches(fetched.batches.to_bytes()) {
        let batch = batch.ok().filter(|batch| batch.passes_crc()).expect("damaged records were served");
        let placed = PlacedBatch { base_offset: batch.base_offset(), batch };
        aborting.extend(
            listed.extract_if(.., |abort| abort.first_offset < placed.end_offset().0).map(|abort| abort.producer_id),
        );
        let producer_id = placed.batch.transactional_producer_id().unwrap_or(-1);
        let visit = |Offset(offset), record: &Record<'_>| match placed.batch.is_marker() {
            true if record.key == Some(&[0; 4]) => _ = aborting.remove(&producer_id),
            false if offset >= *position && !aborting.contains(&producer_id) => {
                got.insert(offset, str::from_utf8(record.value.unwrap()).unwrap().parse().unwrap());
            }
            _ => {}
        };
        placed.for_each(visit).unwrap();
    }
    world.chain.lock().journal.consumed(part, *position..fetched.next_offset.0, &got);
    *position = fetched.next_offset.0;
}
