//! Finds or creates the topic, and then either stores the records or replays the outcome of an earlier request.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use siltlog_metadata::{IdempotencyKey, IdempotencyRecord, State, TopicConfig};
use siltlog_writer::{AppendError, AtomicAppend, DatedIdempotencyKey};
use tokio::time::{sleep_until, timeout_at};

use super::key::RequestKey;
use super::pack::Partitioner;
use super::request::{AppendClient, AppendRequest, AppendRequestError, RecordSource, StoredRecords};
use crate::node::Node;

/// One request on its way into the log.
struct Appender<'a, R, C> {
    node: &'a Node,
    client: C,
    request: Arc<AppendRequest<R>>,
    keyless_hash: u32,
}

/// What one state says is to be done with a request.
enum Plan {
    Store { partitions: Vec<u32>, batches: AtomicAppend, key: Option<IdempotencyKey> },
    Replay(IdempotencyRecord),
}

/// Each attempt after the first follows a deletion of the topic.
const MAX_ATTEMPTS: usize = 4;

impl Node {
    /// Stores all of the request's records or none. If an earlier request with the same idempotency key has stored
    /// them, it returns where that one put them.
    pub async fn append_atomically<R: RecordSource, C: AppendClient<R::Error>>(
        &self,
        request: AppendRequest<R>,
        client: C,
    ) -> Result<StoredRecords<C::ResponsePermit>, R::Error> {
        let random = || self.manifest.host().random() as u32;
        let keyless_hash = request.key.as_ref().map_or_else(random, RequestKey::partition_hash);
        Appender { node: self, client, request: Arc::new(request), keyless_hash }.run().await
    }
}

impl<R: RecordSource, C: AppendClient<R::Error>> Appender<'_, R, C> {
    async fn run(mut self) -> Result<StoredRecords<C::ResponsePermit>, R::Error> {
        let AppendRequest { arrived_ms, deadline, .. } = *self.request;
        for _ in 0..MAX_ATTEMPTS {
            let plan = timeout_at(deadline, self.plan()).await.map_err(|_| AppendRequestError::TimedOut)??;
            let (partitions, batches, key) = match plan {
                Plan::Store { partitions, batches, key } => (partitions, batches, key),
                Plan::Replay(record) => return self.replay(record).await,
            };
            let stored_bytes = Some(batches.size_bytes());
            let response_permit = self.client.reserve_response(partitions.len()).await?;
            let memory = self.client.take_memory().await?;
            // The body may have taken any time to arrive, and the right may have been revoked meanwhile.
            self.client.check_write(&self.request.topic).await?;
            let dated = key.map(|key| DatedIdempotencyKey { key, arrived_ms });
            match self.node.writer.append_atomic(batches, dated, memory, sleep_until(deadline)).await {
                Ok(first_offsets) => {
                    return Ok(StoredRecords { partitions, first_offsets, stored_bytes, response_permit });
                }
                // Another copy of the request has landed first, and the refusal's commit shows where.
                Err(error @ AppendError::AlreadyStored) => {
                    drop(response_permit);
                    let record = key.and_then(|key| self.node.manifest.snapshot().idempotency_record(key.id).cloned());
                    return self.replay(record.ok_or(AppendRequestError::Append(error))?).await;
                }
                Err(AppendError::NoSuchTopic(_)) => {}
                Err(error) => return Err(AppendRequestError::Append(error).into()),
            }
        }
        Err(AppendRequestError::TopicKeepsChanging.into())
    }

    /// Only new records go ahead on the state that this node happens to know, because their commit confirms it.
    /// Anything else is decided from the head: the topic may just have been created, changed or replaced, or another
    /// writer may have taken the key.
    async fn plan(&self) -> Result<Plan, R::Error> {
        match self.plan_at(&self.node.manifest.snapshot()).await {
            Ok(plan @ Plan::Store { .. }) => return Ok(plan),
            Err(error) if R::is_malformed(&error) => return Err(error),
            _ => {}
        }
        let mut head = self.client.head().await?;
        if head.topic_named(&self.request.topic).is_none() && self.request.topic_id.is_none() {
            head = self.create_topic().await?;
        }
        self.plan_at(&head).await
    }

    async fn plan_at(&self, state: &Arc<State>) -> Result<Plan, R::Error> {
        let (request, name) = (self.request.clone(), &self.request.topic);
        let topic = state.topic_named(name).ok_or_else(|| AppendRequestError::NoSuchTopic(name.clone()))?.clone();
        if let Some(id) = request.topic_id.as_ref().filter(|id| **id != topic.id.to_string()) {
            return Err(AppendRequestError::WrongTopicId { topic: name.clone(), id: id.clone() }.into());
        }
        let key = request.key.as_ref().map(|key| key.for_topic(&topic));
        if let Some(record) = key.and_then(|key| state.idempotency_record(key.id)) {
            return Ok(Plan::Replay(record.clone()));
        }
        let (partitioner, now_ms) = (self.partitioner(topic.partition_count()), self.node.manifest.host().now_ms());
        let validation = topic.config.validates_schemas().then(|| (self.node.schema_validator.clone(), state.clone()));
        let permit = OptionFuture::from(validation.as_ref().map(|_| self.node.writer.schema_check_permit())).await;
        let pack = move || {
            let _permit = permit;
            let schemas = validation.as_ref().map(|(validator, state)| validator.for_topic(state, &topic));
            let (partitions, packer) = partitioner.pack(&request.records, &topic.config, schemas, now_ms)?;
            let batches = AtomicAppend::new(&topic, packer.finish().collect(), now_ms);
            Ok(Plan::Store { partitions, batches: batches.map_err(AppendRequestError::Append)?, key })
        };
        self.client.offload(pack).await
    }

    /// Returns a state that has the topic. The records are checked first, so that a request which the new topic would
    /// refuse leaves no topic behind.
    async fn create_topic(&self) -> Result<Arc<State>, R::Error> {
        let (request, name, admin) = (self.request.clone(), &self.request.topic, &self.node.admin);
        if !request.auto_create {
            return Err(AppendRequestError::NoSuchTopic(name.clone()).into());
        }
        self.client.check_create(name).await?;
        let (partitioner, now_ms) = (self.partitioner(admin.defaults().partitions), self.node.manifest.host().now_ms());
        let check =
            move || partitioner.pack(&request.records, &TopicConfig::new(BTreeMap::new()), None, now_ms).map(drop);
        self.client.offload(check).await?;
        Ok(admin.ensure_topic(name).await.map_err(AppendRequestError::CreateTopic)?)
    }

    /// Rebuilds the outcome of the earlier request with the same key. The record has only each partition's first
    /// offset, so the records are partitioned again, over as many partitions as the topic had then.
    async fn replay(&self, record: IdempotencyRecord) -> Result<StoredRecords<C::ResponsePermit>, R::Error> {
        if !self.request.key.as_ref().is_some_and(|key| key.has_same_body_as(&record.key)) {
            return Err(AppendRequestError::KeyReused.into());
        }
        let (request, partitioner) = (self.request.clone(), self.partitioner(record.key.partitions));
        let partitions = self.client.offload(move || partitioner.partitions(&request.records)).await?;
        let response_permit = self.client.reserve_response(partitions.len()).await?;
        Ok(StoredRecords { partitions, first_offsets: record.starts, stored_bytes: None, response_permit })
    }

    fn partitioner(&self, partition_count: u32) -> Partitioner {
        Partitioner { partition_count, keyless_hash: self.keyless_hash }
    }
}
