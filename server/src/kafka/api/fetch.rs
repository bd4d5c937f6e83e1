//! Fetch. Its response is encoded here, because kafka-protocol would copy the records.

use std::time::Duration;

use anyhow::Result;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::FetchTopic;
use siltlog_metadata::access::AclOperation::Read;
use siltlog_metadata::access::Authorizer;
use siltlog_metadata::{Offset, State, TopicRef};
use siltlog_reader::{Fetch, FetchPartition, FetchedPartition, Isolation};
use siltlog_segment::{LEADER_EPOCH, Rope};
use tokio::time::{Instant, timeout_at};

use crate::kafka::context::{RequestContext, ResponseBody};
use crate::kafka::convert::{by_id, by_name, isolation, partition_index};
use crate::kafka::rights::{LazyAuthorizer, check_topic};
use crate::kafka::{codes, trailing_gaps};

/// The longest that a fetch waits for records. It is well within the time after which a connection counts as idle.
const MAX_WAIT: Duration = Duration::from_secs(300);

pub(in crate::kafka) async fn fetch(
    context: &RequestContext,
    request: FetchRequest,
    acls: LazyAuthorizer<'_>,
) -> Result<ResponseBody> {
    let mut encoder = ResponseEncoder { rope: Rope::default(), version: context.version };
    // Fetch sessions are always declined, with id 0. So a session that a client continues cannot be one of this node's.
    if ![0, -1].contains(&request.session_epoch) {
        encoder.begin(Code::FetchSessionIdNotFound.code(), 0);
        encoder.tagged_fields();
        return Ok(ResponseBody { bytes: encoder.rope, memory: None });
    }
    let topic_ref =
        |topic: &FetchTopic| if context.version >= 13 { by_id(topic.topic_id) } else { by_name(&topic.topic) };
    let (node, topics) = (context.node(), Vec::from_iter(request.topics.iter().map(topic_ref)));
    let denials = |authorizer: Authorizer| {
        let state = node.manifest.snapshot();
        Vec::from_iter(topics.iter().map(|topic| Some(check_topic(&authorizer, &state, Read, topic).err()?.code)))
    };
    let denied = denials(acls.for_topics(Read, &topics).await);
    let mut partitions = Vec::new();
    let mut wait = Duration::from_millis(request.max_wait_ms.max(0) as u64).min(MAX_WAIT);
    for (index, topic) in request.topics.iter().enumerate().filter(|(index, _)| denied[*index].is_none()) {
        for partition in &topic.partitions {
            // Such a partition is not read. It gets an error, and the client should not have to wait for that.
            if partition.current_leader_epoch > LEADER_EPOCH {
                wait = Duration::ZERO;
                continue;
            }
            partitions.push(FetchPartition {
                topic: topics[index].clone(),
                partition: partition_index(partition.partition),
                offset: Offset(partition.fetch_offset),
                max_bytes: partition.partition_max_bytes.max(0) as usize,
            });
        }
    }
    let min_bytes = if partitions.is_empty() || wait.is_zero() { 0 } else { request.min_bytes.max(0) as usize };
    let isolation = isolation(request.isolation_level);
    let fetch =
        Fetch { partitions, max_bytes: request.max_bytes.max(0) as usize, min_bytes, isolation, compresses: true };
    let mut history = context.client.fetch_history.lock().await;
    let deadline = Instant::now() + wait;
    let give_up = || async move { drop(timeout_at(deadline, context.client.closing.cancelled()).await) };
    if let Some(past_gaps) = history.trailing_gaps.skip(&fetch) {
        node.reader.wait_for_records(&past_gaps, give_up(), node.me.is_reader).await;
    }
    let mut fetched =
        history.source.fetch(context.frontend(), &context.frontend().metrics.kafka, &fetch, give_up()).await;
    history.trailing_gaps.fill(
        &fetch,
        &mut fetched.partitions,
        trailing_gaps::accepts_empty_batches(&request, context.version),
    );

    // Rights are checked again, since one may have been revoked while the fetch waited.
    let (mut results, revoked) = (fetched.partitions.into_iter(), denials(acls.known()));
    encoder.begin(0, request.topics.len());
    for (index, topic) in request.topics.iter().enumerate() {
        if context.version >= 13 {
            encoder.put(topic.topic_id.as_bytes());
        } else {
            encoder.name(&topic.topic);
        }
        encoder.length(Some(topic.partitions.len()));
        for partition in &topic.partitions {
            let result = match (denied[index], partition.current_leader_epoch > LEADER_EPOCH) {
                (Some(code), _) => Err(code),
                (None, true) => Err(future_epoch_error(&node.manifest.snapshot(), &topics[index], partition.partition)),
                (None, false) => {
                    results.next().expect("each partition has a result").map_err(|error| history.report(error))
                }
            };
            encoder.partition(partition.partition, denied[index].or(revoked[index]).map_or(result, Err), isolation);
        }
        encoder.tagged_fields();
    }
    encoder.tagged_fields();
    Ok(ResponseBody { bytes: encoder.rope, memory: Some(fetched.memory) })
}

/// The error for a partition that was asked for with a later leader epoch than the only one there is. A missing topic
/// or partition is reported ahead of that.
fn future_epoch_error(state: &State, topic: &TopicRef, index: i32) -> Code {
    match state.find(topic).map(|topic| topic.partition(partition_index(index))) {
        None => codes::no_such_topic(topic),
        Some(None) => Code::UnknownTopicOrPartition,
        Some(Some(_)) => Code::UnknownLeaderEpoch,
    }
}

/// Writes a Fetch response into a rope, which takes the batches without copying them.
struct ResponseEncoder {
    rope: Rope,
    version: i16,
}

impl ResponseEncoder {
    /// Writes the fields that come before the first topic.
    fn begin(&mut self, code: i16, topic_count: usize) {
        let (throttle_ms, session_id) = (0i32, 0i32);
        self.put(&throttle_ms.to_be_bytes());
        if self.version >= 7 {
            self.put(&code.to_be_bytes());
            self.put(&session_id.to_be_bytes());
        }
        self.length(Some(topic_count));
    }

    fn partition(&mut self, index: i32, result: Result<FetchedPartition, Code>, isolation: Isolation) {
        let (code, [start_offset, last_stable_offset, end_offset], mut aborts, batches) = match result {
            Ok(fetched) => {
                let offsets = [fetched.start_offset, fetched.stable_offset, fetched.end_offset];
                (0, offsets, fetched.aborted.all().to_vec(), fetched.batches)
            }
            Err(code) => (code.code(), [Offset::NONE; 3], Vec::new(), Rope::default()),
        };
        let preferred_replica = -1i32;
        self.put(&index.to_be_bytes());
        self.put(&code.to_be_bytes());
        self.put(&end_offset.0.to_be_bytes());
        self.put(&last_stable_offset.0.to_be_bytes());
        if self.version >= 5 {
            self.put(&start_offset.0.to_be_bytes());
        }
        // Some clients rely on the aborted transactions being in the order of their first offsets.
        aborts.sort_unstable_by_key(|abort| abort.first_offset);
        self.length((isolation == Isolation::Committed).then_some(aborts.len()));
        for abort in aborts {
            self.put(&abort.producer_id.to_be_bytes());
            self.put(&abort.first_offset.to_be_bytes());
            self.tagged_fields();
        }
        if self.version >= 11 {
            self.put(&preferred_replica.to_be_bytes());
        }
        // A partition with no batches gets empty records, because librdkafka rejects null.
        self.length(Some(batches.len()));
        self.rope.append(batches);
        self.tagged_fields();
    }

    fn is_flexible(&self) -> bool {
        self.version >= 12
    }

    fn name(&mut self, name: &str) {
        if self.is_flexible() {
            self.length(Some(name.len()));
        } else {
            self.put(&(name.len() as i16).to_be_bytes());
        }
        self.put(name.as_bytes());
    }

    /// Writes the length of an array or of bytes. `None` stands for null.
    fn length(&mut self, len: Option<usize>) {
        let len = len.map_or(-1, |len| len as i32);
        if !self.is_flexible() {
            return self.put(&len.to_be_bytes());
        }
        let mut rest = (len + 1) as u32;
        while rest >= 0x80 {
            self.put(&[rest as u8 | 0x80]);
            rest >>= 7;
        }
        self.put(&[rest as u8]);
    }

    /// Writes an empty set of tagged fields. They would only hold their defaults, and older librdkafka fails on those.
    fn tagged_fields(&mut self) {
        if self.is_flexible() {
            self.put(&[0]);
        }
    }

    fn put(&mut self, bytes: &[u8]) {
        self.rope.push_slice(bytes);
    }
}
