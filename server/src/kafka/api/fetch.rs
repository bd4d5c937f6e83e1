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
use crate::kafka::{codes, vacant};

/// Well within the time after which a connection counts as idle.
const MAX_WAIT: Duration = Duration::from_secs(300);

pub(in crate::kafka) async fn fetch(
    context: &RequestContext,
    request: FetchRequest,
    acls: LazyAuthorizer<'_>,
) -> Result<ResponseBody> {
    let mut out = Encoder { rope: Rope::default(), version: context.version };
    // Sessions are declined with id 0, so any session that a client continues is one that we never had.
    if ![0, -1].contains(&request.session_epoch) {
        out.begin(Code::FetchSessionIdNotFound.code(), 0);
        out.tagged_fields();
        return Ok(ResponseBody { bytes: out.rope, memory: None });
    }
    let named = |topic: &FetchTopic| if context.version >= 13 { by_id(topic.topic_id) } else { by_name(&topic.topic) };
    let (node, topics) = (context.node(), Vec::from_iter(request.topics.iter().map(named)));
    let denials = |authorizer: Authorizer| {
        let state = node.manifest.snapshot();
        Vec::from_iter(topics.iter().map(|topic| Some(check_topic(&authorizer, &state, Read, topic).err()?.code)))
    };
    let denied = denials(acls.for_topics(Read, &topics).await);
    let mut wants = Vec::new();
    let mut wait = Duration::from_millis(request.max_wait_ms.max(0) as u64).min(MAX_WAIT);
    for (at, topic) in request.topics.iter().enumerate().filter(|(at, _)| denied[*at].is_none()) {
        for partition in &topic.partitions {
            if partition.current_leader_epoch > LEADER_EPOCH {
                wait = Duration::ZERO;
                continue;
            }
            wants.push(FetchPartition {
                topic: topics[at].clone(),
                partition: partition_index(partition.partition),
                offset: Offset(partition.fetch_offset),
                max_bytes: partition.partition_max_bytes.max(0) as usize,
            });
        }
    }
    let min_bytes = if wants.is_empty() || wait.is_zero() { 0 } else { request.min_bytes.max(0) as usize };
    let isolation = isolation(request.isolation_level);
    let fetch = Fetch { partitions: wants, max_bytes: request.max_bytes.max(0) as usize, min_bytes, isolation };
    let mut history = context.client.fetch_history.lock().await;
    let deadline = Instant::now() + wait;
    let give_up = || async move { drop(timeout_at(deadline, context.client.closing.cancelled()).await) };
    if let Some(beyond) = history.vacant_ends.skip(&fetch) {
        node.reader.wait_for_records(&beyond, give_up(), node.me.is_reader).await;
    }
    let mut fetched =
        history.source.fetch(context.frontend(), &context.frontend().meters.kafka, &fetch, give_up()).await;
    history.vacant_ends.answer(&fetch, &mut fetched.partitions, vacant::takes_empty_batches(&request, context.version));

    // A right may have been taken away while it waited.
    let (mut parts, revoked) = (fetched.partitions.into_iter(), denials(acls.known()));
    out.begin(0, request.topics.len());
    for (at, topic) in request.topics.iter().enumerate() {
        if context.version >= 13 {
            out.put(topic.topic_id.as_bytes());
        } else {
            out.name(&topic.topic);
        }
        out.length(Some(topic.partitions.len()));
        for partition in &topic.partitions {
            let part = match (denied[at], partition.current_leader_epoch > LEADER_EPOCH) {
                (Some(code), _) => Err(code),
                (None, true) => Err(refuse_epoch(&node.manifest.snapshot(), &topics[at], partition.partition)),
                (None, false) => parts.next().expect("one for each want").map_err(|error| history.report(error)),
            };
            out.partition(partition.partition, denied[at].or(revoked[at]).map_or(part, Err), isolation);
        }
        out.tagged_fields();
    }
    out.tagged_fields();
    Ok(ResponseBody { bytes: out.rope, memory: Some(fetched.memory) })
}

/// For a leader epoch that is ahead of the only one there is.
fn refuse_epoch(state: &State, topic: &TopicRef, index: i32) -> Code {
    match state.find(topic).map(|topic| topic.partition(partition_index(index))) {
        None => codes::no_such_topic(topic),
        Some(None) => Code::UnknownTopicOrPartition,
        Some(Some(_)) => Code::UnknownLeaderEpoch,
    }
}

struct Encoder {
    rope: Rope,
    version: i16,
}

impl Encoder {
    fn begin(&mut self, code: i16, topic_count: usize) {
        let (throttle_ms, session_id) = (0i32, 0i32);
        self.put(&throttle_ms.to_be_bytes());
        if self.version >= 7 {
            self.put(&code.to_be_bytes());
            self.put(&session_id.to_be_bytes());
        }
        self.length(Some(topic_count));
    }

    fn partition(&mut self, index: i32, part: Result<FetchedPartition, Code>, isolation: Isolation) {
        let (code, [start_offset, last_stable_offset, end_offset], mut aborts, batches) = match part {
            Ok(part) => {
                (0, [part.start_offset, part.stable_offset, part.end_offset], part.aborted.all().to_vec(), part.batches)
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
        // Some clients take them to be in this order.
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
        // Empty, never null, which librdkafka rejects.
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

    /// Of an array or of bytes; `None` is null.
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

    /// None is ever sent: they would hold their defaults, and older librdkafka fails on those.
    fn tagged_fields(&mut self) {
        if self.is_flexible() {
            self.put(&[0]);
        }
    }

    fn put(&mut self, bytes: &[u8]) {
        self.rope.push_slice(bytes);
    }
}
