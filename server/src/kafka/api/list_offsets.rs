//! ListOffsets and OffsetForLeaderEpoch. Both answer from the confirmed head, so "latest" never goes backwards
//! between nodes.

use anyhow::Result;
use futures_util::StreamExt;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::list_offsets_request::ListOffsetsPartition;
use kafka_protocol::messages::list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse};
use kafka_protocol::messages::offset_for_leader_epoch_response::{EpochEndOffset, OffsetForLeaderTopicResult};
use kafka_protocol::messages::{
    ListOffsetsRequest, ListOffsetsResponse, OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse,
};
use siltlog_metadata::access::AclOperation::{ClusterAction, Describe};
use siltlog_metadata::access::Resource;
use siltlog_metadata::{Partition, State};
use siltlog_reader::{Isolation, TimeQuery, TimestampAndOffset};
use siltlog_segment::{LEADER_EPOCH, NO_TIMESTAMP};

use crate::kafka::codes;
use crate::kafka::context::RequestContext;
use crate::kafka::convert::{by_name, isolation, partition_index, repeated};
use crate::kafka::rights::Head;

// The special timestamps with which ListOffsets asks for something other than a time.
const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const MAX_TIMESTAMP: i64 = -3;
const EARLIEST_LOCAL: i64 = -4;
const LATEST_TIERED: i64 = -5;
const PARALLEL_LOOK_UPS: usize = 32;

pub(in crate::kafka) async fn list_offsets(
    context: &RequestContext,
    request: ListOffsetsRequest,
    head: Head,
) -> Result<ListOffsetsResponse> {
    let requested = || {
        request
            .topics
            .iter()
            .flat_map(|topic| topic.partitions.iter().map(|partition| (topic.name.as_str(), partition)))
    };
    let duplicates = repeated(requested().map(|(name, partition)| (name, partition.partition_index)));
    let (mut look_ups, isolation) = (Vec::new(), isolation(request.isolation_level));
    for (name, partition) in requested() {
        let (head, is_repeated) = (&head, duplicates.contains(&(name, partition.partition_index)));
        look_ups.push(async move {
            let found = match head.authorize(codes::STORE_UNAVAILABLE, Describe, Resource::Topic(name)) {
                _ if is_repeated && head.authorizer.may(Describe, Resource::Topic(name)) => Err(Code::InvalidRequest),
                Err(code) => Err(code),
                Ok(state) => look_up(context, state, name, partition, isolation).await,
            };
            let response = ListOffsetsPartitionResponse::default().with_partition_index(partition.partition_index);
            match found {
                Ok(Some(found)) => response
                    .with_offset(found.offset.0)
                    .with_timestamp(found.timestamp_ms)
                    .with_leader_epoch(if context.version >= 4 { LEADER_EPOCH } else { -1 }),
                Ok(None) => response,
                Err(code) => response.with_error_code(code.code()),
            }
        });
    }
    let mut answers =
        futures_util::stream::iter(look_ups).buffered(PARALLEL_LOOK_UPS).collect::<Vec<_>>().await.into_iter();
    let topics = request.topics.iter().map(|topic| {
        let partitions = answers.by_ref().take(topic.partitions.len()).collect();
        ListOffsetsTopicResponse::default().with_name(topic.name.clone()).with_partitions(partitions)
    });
    Ok(ListOffsetsResponse::default().with_topics(topics.collect()))
}

/// Finds the offset that one partition of a ListOffsets request asks for. Returns `None` if there is none.
async fn look_up(
    context: &RequestContext,
    state: &State,
    name: &str,
    requested: &ListOffsetsPartition,
    isolation: Isolation,
) -> Result<Option<TimestampAndOffset>, Code> {
    let min_version = match requested.timestamp {
        EARLIEST.. => 0,
        MAX_TIMESTAMP => 7,
        EARLIEST_LOCAL => 8,
        LATEST_TIERED => 9,
        _ => i16::MAX,
    };
    if context.version < min_version {
        return Err(Code::UnsupportedVersion);
    }
    let partition = checked_partition(state, name, requested.partition_index, requested.current_leader_epoch)?;
    let without_timestamp = |offset| Ok(Some(TimestampAndOffset { offset, timestamp_ms: NO_TIMESTAMP }));
    let query = match requested.timestamp {
        LATEST => return without_timestamp(isolation.end_of(partition)),
        EARLIEST | EARLIEST_LOCAL => return without_timestamp(partition.start_offset()),
        LATEST_TIERED => return Ok(None),
        MAX_TIMESTAMP => TimeQuery::Greatest,
        time_ms => TimeQuery::AtOrAfter(time_ms),
    };
    let (topic, index) = (by_name(name), partition_index(requested.partition_index));
    let found = context.node().find_visible_by_time(state, &topic, index, query, isolation).await;
    found
        .inspect_err(|error| tracing::error!("a look-up by time failed: {error}"))
        .map_err(|error| codes::of_read(&error))
}

pub(in crate::kafka) async fn offset_for_leader_epoch(
    _: &RequestContext,
    request: OffsetForLeaderEpochRequest,
    head: Head,
) -> Result<OffsetForLeaderEpochResponse> {
    let topics = request.topics.into_iter().map(|topic| {
        let state = match head.authorizer.may(ClusterAction, Resource::Cluster) {
            true => head.state(codes::STORE_UNAVAILABLE),
            false => head.authorize(codes::STORE_UNAVAILABLE, Describe, Resource::Topic(&topic.topic)),
        };
        let partitions = topic.partitions.iter().map(|requested| {
            let undefined = EpochEndOffset::default().with_partition(requested.partition);
            match state.and_then(|state| {
                checked_partition(state, &topic.topic, requested.partition, requested.current_leader_epoch)
            }) {
                Ok(partition) if requested.leader_epoch == LEADER_EPOCH => {
                    undefined.with_leader_epoch(LEADER_EPOCH).with_end_offset(partition.end_offset().0)
                }
                // An earlier epoch ends where the log starts. The value -1 stands for no epoch, and has no end.
                Ok(partition) if requested.leader_epoch < -1 => {
                    undefined.with_leader_epoch(requested.leader_epoch).with_end_offset(partition.start_offset().0)
                }
                Ok(_) => undefined,
                Err(code) => undefined.with_error_code(code.code()),
            }
        });
        OffsetForLeaderTopicResult::default().with_partitions(partitions.collect()).with_topic(topic.topic)
    });
    Ok(OffsetForLeaderEpochResponse::default().with_topics(topics.collect()))
}

/// Looks up a partition, and checks the leader epoch that the client has sent for it.
fn checked_partition<'a>(state: &'a State, name: &str, index: i32, leader_epoch: i32) -> Result<&'a Partition, Code> {
    let partition = state.topic_named(name).and_then(|topic| topic.partition(partition_index(index)));
    let partition = partition.ok_or(Code::UnknownTopicOrPartition)?;
    codes::check_leader_epoch(leader_epoch).map(|()| partition)
}
