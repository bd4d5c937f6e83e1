//! The Kafka APIs, one to a row: the request, its versions, its route, its rights and its handler.
//!
//! `route.rs` explains the routes and `rights.rs` the rights. A handler gets the form of rights that its row names, and
//! has no other way to ask for them. The rows for a group's coordinator have no column of rights. Their handlers must
//! call `CoordinatorContext::check` or `call` first, which checks the right on the group and reports a failure of
//! routing.

use kafka_protocol::messages::*;
use siltlog_metadata::access::AclOperation::{Alter, Describe, DescribeConfigs};
use siltlog_node::GroupRequestKind::{Deletion, OffsetCommit, Prompt, WaitsForMembers};

use super::api::{
    acls, cluster, configs, fetch, find_coordinator, groups, list_offsets, metadata, replicas, sasl, topics,
    transactions, users,
};
use super::forward::CoordinatorHandler;
use super::rights::{AclAdmin, AnyClient, AtHead, Confirmed, OnCluster, PerResource};
use super::route::Order::{Exclusive, InTurn};
use super::route::{Api, ApiRoute};

/// A row for an API that this node answers. The steps round the handler are the same for all of them.
macro_rules! local {
    ($request:ty, $versions:expr, $order:expr, $rights:expr, $handler:path) => {
        Api::new::<$request>(
            $versions,
            ApiRoute::Local($order, |mut context| {
                Box::pin(async move {
                    let request: $request = context.decode()?;
                    let rights = $rights.resolve(&context).await;
                    let response = $handler(&context, request, rights).await?;
                    context.finish(response)
                })
            }),
        )
    };
}

/// A row for an API that a group's coordinator answers. The coordinator checks the rights on the group. Its handler
/// gets a list of requests, which has several only for OffsetCommit. With `each`, the handler gets the one request by
/// itself.
macro_rules! coordinator {
    ($request:ty, $versions:expr, $kind:expr, each $handler:path) => {
        coordinator!($request, $versions, $kind, async |context, mut requests: Vec<_>| {
            let (request, version) = requests.remove(0);
            vec![$handler(context, request, version).await]
        })
    };
    ($request:ty, $versions:expr, $kind:expr, $handler:expr) => {
        Api::new::<$request>(
            $versions,
            ApiRoute::Coordinator(CoordinatorHandler {
                kind: $kind,
                group_of: super::forward::group_of::<$request>,
                run: |context, bodies| {
                    Box::pin(async move {
                        let requests = super::forward::decode_all::<$request>(bodies)?;
                        super::forward::encode_all(bodies, $handler(context, requests).await)
                    })
                },
            }),
        )
    };
}

#[rustfmt::skip]
static APIS: &[Api] = &[
    Api::new::<ProduceRequest>(3..=13, ApiRoute::Writer),
    // Versions 17 and 18 add only what Kafka's own replicas use.
    local!(FetchRequest,                       4..=16, InTurn,    PerResource,          fetch::fetch),
    local!(ListOffsetsRequest,                 1..=10, InTurn,    AtHead::SinceArrival, list_offsets::list_offsets),
    local!(MetadataRequest,                    0..=13, InTurn,    PerResource,          metadata::metadata),
    // An earlier read could miss an OffsetCommit that was ahead of this request on the connection, and was forwarded.
    local!(OffsetFetchRequest,                 1..=9,  InTurn,    AtHead::Now,          groups::offset_fetch),
    coordinator!(OffsetCommitRequest,          2..=9,  OffsetCommit,                    groups::offset_commit),
    coordinator!(OffsetDeleteRequest,          0..=0,  Deletion,                   each groups::offset_delete),
    coordinator!(JoinGroupRequest,             0..=9,  WaitsForMembers,            each groups::join_group),
    coordinator!(SyncGroupRequest,             0..=5,  WaitsForMembers,            each groups::sync_group),
    coordinator!(HeartbeatRequest,             0..=4,  Prompt,                     each groups::heartbeat),
    coordinator!(LeaveGroupRequest,            0..=5,  Prompt,                     each groups::leave_group),
    coordinator!(ConsumerGroupHeartbeatRequest, 0..=1, Prompt,                     each groups::consumer_group_heartbeat),
    local!(ListGroupsRequest,                  0..=5,  InTurn,    AtHead::SinceArrival, groups::list_groups),
    local!(DescribeGroupsRequest,              0..=6,  InTurn,    AtHead::SinceArrival, groups::describe_groups),
    local!(ConsumerGroupDescribeRequest,       0..=1,  InTurn,    AtHead::SinceArrival, groups::consumer_group_describe),
    coordinator!(DeleteGroupsRequest,          0..=2,  Deletion,                   each groups::delete_groups),
    local!(FindCoordinatorRequest,             0..=6,  InTurn,    PerResource,          find_coordinator::find_coordinator),
    local!(ApiVersionsRequest,                 0..=4,  InTurn,    AnyClient,            cluster::api_versions),
    local!(CreateTopicsRequest,                2..=7,  Exclusive, Confirmed,            topics::create_topics),
    local!(DeleteTopicsRequest,                1..=6,  Exclusive, Confirmed,            topics::delete_topics),
    local!(DeleteRecordsRequest,               0..=2,  Exclusive, Confirmed,            topics::delete_records),
    local!(InitProducerIdRequest,              0..=5,  InTurn,    PerResource,          transactions::init_producer_id),
    // Later versions are used only between Kafka's brokers.
    local!(AddPartitionsToTxnRequest,          0..=3,  InTurn,    PerResource,          transactions::add_partitions),
    local!(AddOffsetsToTxnRequest,             0..=4,  InTurn,    PerResource,          transactions::add_offsets),
    local!(EndTxnRequest,                      0..=5,  InTurn,    PerResource,          transactions::end_txn),
    local!(TxnOffsetCommitRequest,             0..=5,  InTurn,    PerResource,          transactions::txn_offset_commit),
    local!(WriteTxnMarkersRequest,             1..=1,  InTurn,    Confirmed,            transactions::write_txn_markers),
    local!(DescribeProducersRequest,           0..=0,  InTurn,    AtHead::SinceArrival, transactions::describe_producers),
    local!(DescribeTransactionsRequest,        0..=0,  InTurn,    AtHead::SinceArrival, transactions::describe_transactions),
    local!(ListTransactionsRequest,            0..=2,  InTurn,    AtHead::SinceArrival, transactions::list_transactions),
    local!(OffsetForLeaderEpochRequest,        2..=4,  InTurn,    AtHead::SinceArrival, list_offsets::offset_for_leader_epoch),
    local!(DescribeConfigsRequest,             1..=4,  InTurn,    AtHead::Now,          configs::describe_configs),
    local!(AlterConfigsRequest,                0..=2,  Exclusive, Confirmed,            configs::alter_configs),
    local!(DescribeLogDirsRequest,             1..=4,  InTurn,    OnCluster(Describe),  cluster::describe_log_dirs),
    local!(CreatePartitionsRequest,            0..=3,  Exclusive, Confirmed,            topics::create_partitions),
    local!(IncrementalAlterConfigsRequest,     0..=1,  Exclusive, Confirmed,            configs::incremental_alter_configs),
    local!(DescribeClusterRequest,             0..=2,  InTurn,    PerResource,          cluster::describe_cluster),
    local!(ListConfigResourcesRequest,         0..=1,  InTurn,    OnCluster(DescribeConfigs), configs::list_config_resources),
    local!(DescribeTopicPartitionsRequest,     0..=0,  InTurn,    AtHead::Now,          metadata::describe_topic_partitions),
    local!(AlterPartitionReassignmentsRequest, 0..=1,  Exclusive, AtHead::Now,          replicas::alter_reassignments),
    local!(ListPartitionReassignmentsRequest,  0..=0,  InTurn,    OnCluster(Describe),  replicas::list_reassignments),
    local!(DescribeAclsRequest,                1..=3,  InTurn,    AclAdmin(Describe),   acls::describe_acls),
    local!(CreateAclsRequest,                  1..=3,  Exclusive, OnCluster(Alter),     acls::create_acls),
    local!(DeleteAclsRequest,                  1..=3,  Exclusive, AclAdmin(Alter),      acls::delete_acls),
];

/// These are served only with `--auth`. Otherwise anyone could set a password, and use it once logins are on.
#[rustfmt::skip]
static LOGIN_APIS: &[Api] = &[
    local!(SaslHandshakeRequest,                0..=1, InTurn, AnyClient,                  sasl::sasl_handshake),
    local!(SaslAuthenticateRequest,             0..=2, InTurn, AnyClient,                  sasl::sasl_authenticate),
    local!(DescribeUserScramCredentialsRequest, 0..=0, InTurn, AtHead::Now,                users::describe_credentials),
    local!(AlterUserScramCredentialsRequest,    0..=0, InTurn, OnCluster(Alter),           users::alter_credentials),
    local!(DescribeClientQuotasRequest,         0..=1, InTurn, OnCluster(DescribeConfigs), users::describe_client_quotas),
];

/// The APIs of a node with logins, or of one without.
pub(super) fn all(has_logins: bool) -> impl Iterator<Item = &'static Api> {
    APIS.iter().chain(LOGIN_APIS.iter().filter(move |_| has_logins))
}

pub(super) fn with_key(key: i16, has_logins: bool) -> Option<&'static Api> {
    all(has_logins).find(|api| api.info.key as i16 == key)
}
