//! The routes behind the console's first page: the cluster's overview, and the usage of topics.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::Query;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use siltlog_admin::{Bill, TopicUsage, fresh_bytes};
use siltlog_cluster::protocol::status::NodeStatus;
use siltlog_metadata::access::AclOperation::Describe;
use siltlog_metadata::access::Resource;
use siltlog_metadata::{NodeInfo, State};
use siltlog_node::Node;
use utoipa::{IntoParams, ToSchema};

use super::{NoQuery, ServerState, find_topic};
use crate::http::auth::AuthContext;
use crate::http::history::Sample;
use crate::http::problem::Problem;

/// A summary of the cluster, as one node sees it.
#[derive(Serialize, ToSchema)]
struct Overview {
    version: &'static str,
    store: String,
    /// Whether the store is a local directory. If it is, the bill is what S3 would charge.
    is_directory: bool,
    cluster_id: String,
    topics: usize,
    partitions: u64,
    groups: usize,
    /// The number of deleted topics that can still be restored. `stored_bytes` includes them.
    deleted_topics: usize,
    stored_bytes: u64,
    /// The size of the records that the compactor has yet to seal.
    fresh_bytes: u64,
    /// The writers, and the readers and compactors that this node knows of. This node is the first.
    nodes: Vec<NodeReport>,
    /// The rates over the last 15 minutes, oldest first.
    throughput: Vec<Rates>,
    /// The share of this node's block lookups in the last 15 minutes that needed no request to the store.
    cache_hit_rate: Option<f64>,
    bill: Bill,
}

/// One node of the cluster, and its roles.
#[derive(Serialize, ToSchema)]
struct NodeReport {
    id: String,
    is_writer: bool,
    is_reader: bool,
    is_compactor: bool,
    is_sequencer: bool,
    /// Whether this node can reach it. A node that is only a compactor takes no calls, and counts as reachable while
    /// its reports arrive.
    is_reachable: bool,
    /// Whether the node reports how many requests it makes to the store, so that the bill includes them.
    is_in_bill: bool,
    /// It is null for a node that is only a compactor.
    kafka_address: Option<String>,
    http_address: Option<String>,
}

/// Throughput at one time. Each figure is a rate for one second.
#[derive(Serialize, ToSchema)]
struct Rates {
    time_ms: i64,
    /// The bytes produced through every writer and command.
    produced_bytes: f64,
    produced_records: f64,
    /// The bytes fetched through this node alone.
    fetched_bytes: f64,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct UsageQuery {
    /// Report on this topic only.
    topic: Option<String>,
}

/// The cluster at a glance
#[utoipa::path(
    get, path = "/v1/overview", tag = "operations",
    responses((status = 200, description = "What the console's first page shows.", body = Overview)),
)]
pub(super) async fn overview(server: ServerState, auth: AuthContext, _: Query<NoQuery>) -> Result<Response, Problem> {
    auth.check(Describe, Resource::Cluster).await?;
    let (node, state) = (&server.node, server.head().await?);
    let (usages, storage) = (TopicUsage::all(&node.manifest, &node.reader).await?, server.storage.latest(node).await);
    let (samples, statuses) = (server.history.samples(), node.statuses());
    let now = Sample::take(&server.frontend, samples.last().map(|sample| sample.produced).unwrap_or_default());
    let (first, nodes) = (samples.first().copied().unwrap_or(now), nodes(node, &state, &statuses));
    let topics_per_month = || usages.iter().fold(0.0, |sum, usage| sum + usage.dollars_per_month);
    let bill = Bill::new(
        &Vec::from_iter(statuses.iter().map(siltlog_node::requests_of)),
        nodes.iter().filter(|node| !node.is_in_bill).count(),
        storage.map_or_else(topics_per_month, |storage| storage.dollars_per_month),
        storage.map(|storage| storage.listed_ms),
        now.time_ms,
    );
    let hits = |sample: Sample| sample.cache.memory_hits + sample.cache.disk_hits;
    let lookups = |sample: Sample| sample.cache.memory_hits + sample.cache.memory_misses;
    let (hits, lookups) = (hits(now) - hits(first), lookups(now) - lookups(first));
    let overview = Overview {
        version: env!("CARGO_PKG_VERSION"),
        store: node.manifest.store().url().to_owned(),
        is_directory: node.manifest.store().is_directory(),
        cluster_id: node.manifest.cluster_id().to_string(),
        topics: state.topics().count(),
        partitions: state.topics().map(|topic| u64::from(topic.partition_count())).sum(),
        groups: state.groups().count(),
        deleted_topics: state.deleted_topics().count(),
        stored_bytes: usages.iter().map(|usage| usage.stored_bytes).sum(),
        fresh_bytes: fresh_bytes(&state),
        nodes,
        throughput: samples.windows(2).map(|pair| Rates::between(pair[0], pair[1])).collect(),
        cache_hit_rate: (lookups > 0).then(|| (hits as f64 / lookups as f64).min(1.0)),
        bill,
    };
    server.report(overview).await
}

/// The size, skew, tiers and cost of topics
#[utoipa::path(
    get, path = "/v1/usage", tag = "topics", params(UsageQuery),
    responses(
        (status = 200, description = "The live topics by name, then the deleted ones.", body = Vec<TopicUsage>),
        (status = 404, description = "There is no such topic."),
    ),
)]
pub(super) async fn usage(
    server: ServerState,
    auth: AuthContext,
    Query(query): Query<UsageQuery>,
) -> Result<Response, Problem> {
    let head = server.head().await?;
    let usages = match query.topic {
        Some(name) => {
            auth.check(Describe, Resource::Topic(&name)).await?;
            vec![TopicUsage::of_topic(&server.node.manifest, &server.node.reader, find_topic(&head, &name)?.id).await?]
        }
        None => TopicUsage::all(&server.node.manifest, &server.node.reader).await?,
    };
    let authorizer = auth.authorizer();
    server.report(Vec::from_iter(usages.into_iter().filter_map(|usage| usage.visible_to(&authorizer)))).await
}

/// Reports on this node, and then on the other writers, readers and compactors that it knows of.
fn nodes(node: &Node, state: &State, statuses: &[NodeStatus]) -> Vec<NodeReport> {
    let statuses = BTreeMap::from_iter(statuses.iter().map(|status| (status.node.id, status)));
    let (peers, writers) = (node.cluster.nodes(), node.cluster.writers());
    let reporters = statuses.values().filter(|status| status.is_listed()).map(|status| &status.node);
    let mut others = Vec::from_iter(peers.iter().chain(&writers).map(Arc::as_ref).chain(reporters));
    others.retain(|other| other.id != node.me.id);
    others.sort_by_key(|other| (!other.is_writer, !other.is_reader, other.broker_id, other.id));
    others.dedup_by_key(|other| other.id);
    let report = |info: &NodeInfo| {
        let (is_me, status) = (info.id == node.me.id, statuses.get(&info.id));
        let is_reporting = status.is_some_and(|status| status.is_reporting());
        let is_compactor_alone = !info.is_writer && !info.is_reader;
        NodeReport {
            id: info.id.to_string(),
            is_writer: info.is_writer,
            is_reader: info.is_reader,
            is_compactor: is_compactor_alone || status.is_some_and(|status| status.is_compactor),
            is_sequencer: state.sequencer().is_some_and(|sequencer| sequencer.id == info.id),
            is_reachable: is_me
                || peers.iter().any(|other| other.id == info.id)
                || (is_compactor_alone && is_reporting),
            is_in_bill: is_me || is_reporting || status.is_some_and(|status| status.has_stopped),
            kafka_address: (info.kafka_port > 0).then(|| info.kafka_address()),
            http_address: (info.http_port > 0).then(|| info.http_address()),
        }
    };
    [node.me.as_ref()].into_iter().chain(others).map(report).collect()
}

impl Rates {
    fn between(before: Sample, after: Sample) -> Self {
        let rate = |count: fn(Sample) -> u64| {
            count(after).saturating_sub(count(before)) as f64 * 1000.0 / (after.time_ms - before.time_ms).max(1) as f64
        };
        Self {
            time_ms: after.time_ms,
            produced_bytes: rate(|sample| sample.produced.size_bytes),
            produced_records: rate(|sample| sample.produced.offsets),
            fetched_bytes: rate(|sample| sample.fetched_bytes),
        }
    }
}
