//! The replicas that clients are told of, and the requests that reassign them.
//!
//! The bucket holds the records, and any node serves any partition. But tools judge a topic by its replicas, and some
//! destroy one whose count they cannot put right. So a partition lists as many as its topic's replication factor, all
//! of them live and in sync, and a reassignment can change that number.

use std::collections::BTreeSet;

use anyhow::Result;
use futures_util::future::join_all;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic};
use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse, BrokerId,
    ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse,
};
use siltlog_admin::AdminError;
use siltlog_metadata::access::AclOperation::Alter;
use siltlog_metadata::access::{Denied, Resource};
use siltlog_metadata::settings::MAX_REPLICATION_FACTOR;
use siltlog_metadata::{State, Topic, TopicRef};

use crate::kafka::brokers::Brokers;
use crate::kafka::codes::{self, Failure};
use crate::kafka::context::RequestContext;
use crate::kafka::convert::{by_name, partition_index, repeated};
use crate::kafka::rights::Head;

/// One topic's replicas, as one client sees them.
pub(super) struct Replicas {
    brokers: Vec<BrokerId>,
    factor: usize,
}

impl Replicas {
    pub fn new(topic: &Topic, brokers: &Brokers) -> Self {
        Self { brokers: brokers.all().map(|(id, _)| id).collect(), factor: topic.config.replication_factor().into() }
    }

    /// A partition's replicas, which are its leader and the brokers after that. Where there are too few brokers, some
    /// are listed again, because tools take an id that is not a broker's for a replica that is down.
    pub fn led_by(&self, leader: BrokerId) -> Vec<BrokerId> {
        let first = self.brokers.iter().position(|id| *id == leader).unwrap_or(0);
        self.brokers.iter().copied().cycle().skip(first).take(self.factor).collect()
    }

    /// Returns the replicas that a reassignment asks for, if Kafka would accept that list or [`Self::led_by`] could
    /// have given it.
    fn check<'a>(&self, partition: &'a ReassignablePartition) -> Result<&'a [BrokerId], Failure> {
        let nothing_to_cancel =
            || Failure::new(Code::NoReassignmentInProgress, "the partition has no reassignment to cancel");
        let ids = partition.replicas.as_deref().ok_or_else(nothing_to_cancel)?;
        if ids.is_empty() || !ids.iter().all(|id| self.brokers.contains(id)) {
            return Err(invalid_assignment(
                "a partition needs at least one replica, and each must be one of the brokers",
            ));
        }
        if BTreeSet::from_iter(ids).len() < ids.len().min(self.brokers.len()) {
            return Err(invalid_assignment(
                "a broker may be listed twice only if there are more replicas than brokers",
            ));
        }
        Ok(ids)
    }
}

fn invalid_assignment(why: &str) -> Failure {
    Failure::new(Code::InvalidReplicaAssignment, why)
}

pub(super) fn check_factor(factor: usize) -> Result<u16, Failure> {
    let why = || format!("the replication factor must be from 1 to {MAX_REPLICATION_FACTOR}");
    let factor = u16::try_from(factor).ok().filter(|factor| (1..=MAX_REPLICATION_FACTOR).contains(factor));
    factor.ok_or_else(|| Failure::new(Code::InvalidReplicationFactor, why()))
}

pub(in crate::kafka) async fn alter_reassignments(
    context: &RequestContext,
    request: AlterPartitionReassignmentsRequest,
    head: Head,
) -> Result<AlterPartitionReassignmentsResponse> {
    let (head, may_change) = (head.authorize_admin(Alter, Resource::Cluster), request.allow_replication_factor_change);
    // All of a topic's partitions are checked together, so the topic must be named only once.
    let head = head.and_then(|head| match repeated(request.topics.iter().map(|topic| &topic.name)).is_empty() {
        true => Ok(head),
        false => Err(Failure::invalid_request("the request names a topic twice")),
    });
    let answer = async |topic: &ReassignableTopic| {
        let outcomes = match &head {
            Ok(head) => reassign(context, head, topic, may_change).await,
            Err(failure) => vec![Err(failure.clone()); topic.partitions.len()],
        };
        let partitions = topic.partitions.iter().zip(outcomes).map(|(partition, outcome)| {
            let (code, message) = codes::code_and_message(&outcome);
            let response = ReassignablePartitionResponse::default().with_partition_index(partition.partition_index);
            response.with_error_code(code).with_error_message(message)
        });
        ReassignableTopicResponse::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
    };
    let responses = join_all(request.topics.iter().map(answer).collect::<Vec<_>>()).await;
    let (code, message) = codes::code_and_message(&head);
    Ok(AlterPartitionReassignmentsResponse::default()
        .with_allow_replication_factor_change(may_change)
        .with_error_code(code)
        .with_error_message(message)
        .with_responses(responses))
}

/// Reassigns one topic's partitions, which can change only its replication factor. Returns an outcome for each
/// partition that was named.
async fn reassign(
    context: &RequestContext,
    head: &State,
    requested: &ReassignableTopic,
    may_change_factor: bool,
) -> Vec<Result<(), Failure>> {
    let Some(topic) = head.topic_named(&requested.name) else {
        return vec![Err(AdminError::NoSuchTopic(by_name(&requested.name)).into()); requested.partitions.len()];
    };
    let brokers = context.brokers();
    let (leaders, replicas) = (brokers.leaders(topic), Replicas::new(topic, &brokers));
    // The factor is `None` if the partition is to stay as it is.
    let new_factor = |partition: &ReassignablePartition| -> Result<Option<u16>, Failure> {
        let leader = leaders.get(partition_index(partition.partition_index) as usize);
        let (leader, ids) = (*leader.ok_or(AdminError::NoSuchPartition)?, replicas.check(partition)?);
        if ids == replicas.led_by(leader) {
            Ok(None)
        } else if ids.len() == replicas.factor {
            Err(invalid_assignment(
                "partitions are spread over the nodes automatically; only their number of replicas can change",
            ))
        } else if may_change_factor {
            check_factor(ids.len()).map(Some)
        } else {
            Err(Failure::new(
                Code::InvalidReplicationFactor,
                "the request does not allow the replication factor to change",
            ))
        }
    };
    let factors = Vec::from_iter(requested.partitions.iter().map(new_factor));
    let change = match factors.iter().flatten().flatten().next() {
        None => Ok(()),
        Some(&factor) => {
            let named = BTreeSet::from_iter(requested.partitions.iter().map(|partition| partition.partition_index));
            let has_new_factor = |outcome: &Result<_, _>| matches!(outcome, Ok(Some(new)) if *new == factor);
            if named.len() == leaders.len() && factors.iter().all(has_new_factor) {
                let admin = &context.node().admin;
                admin.set_replication_factor(&TopicRef::Id(topic.id), factor).await.map_err(Failure::from)
            } else {
                Err(invalid_assignment(
                    "a topic has one replication factor, so give all its partitions the new one in one request",
                ))
            }
        }
    };
    factors.into_iter().map(|factor| factor?.map_or(Ok(()), |_| change.clone())).collect()
}

/// A reassignment is complete when it is acknowledged, so none is ever in progress.
pub(in crate::kafka) async fn list_reassignments(
    _: &RequestContext,
    _: ListPartitionReassignmentsRequest,
    allowed: Result<(), Denied>,
) -> Result<ListPartitionReassignmentsResponse> {
    let (code, message) = codes::code_and_message(&allowed.map_err(Failure::from));
    Ok(ListPartitionReassignmentsResponse::default().with_error_code(code).with_error_message(message))
}
