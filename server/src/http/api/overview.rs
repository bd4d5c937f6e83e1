use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::Query;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use siltlog_admin::{Bill, TopicUsage, fresh_bytes};
use siltlog_metadata::access::AclOperation::Describe;
use siltlog_metadata::access::Resource;
use siltlog_metadata::{NodeInfo, State};
use utoipa::{IntoParams, ToSchema};

use super::{NoQuery, Shared, find_topic};
use crate::Node;
use crate::http::history::Sample;
use crate::http::login::AuthContext;
use crate::http::problem::Problem;
use crate::peer::NodeStatus;

#[derive(Serialize, ToSchema)]
struct Overview {
    version: &'static str,
    store: String,
    /// If so, the bill is what S3 would charge.
    is_directory: bool,
    cluster_id: String,
    topics: usize,
    partitions: u64,
    groups: usize,
    /// Those that can still be restored. `stored_bytes` includes them.
    deleted_topics: usize,
    stored_bytes: u64,
    /// What the compactor has yet to seal.
    fresh_bytes: u64,
    /// The writers, and the readers and compactors that this node knows of. It is the first.
    nodes: Vec<NodeReport>,
    /// Over the last 15 minutes, oldest first.
    throughput: Vec<Rates>,
    /// The share of this node's look-ups of blocks in that time that needed no request to the store.
    cache_hit_rate: Option<f64>,
    bill: Bill,
}

#[derive(Serialize, ToSchema)]
struct NodeReport {
    id: String,
    is_writer: bool,
    is_reader: bool,
    is_compactor: bool,
    is_sequencer: bool,
    /// From this node. A compactor alone takes no calls, and is reachable while its reports arrive.
    is_reachable: bool,
    /// Whether it reports its requests to the store, so that the bill has them.
    is_in_bill: bool,
    /// Null for a node that is only a compactor.
    kafka_address: Option<String>,
    http_address: Option<String>,
}

/// Each is for a second.
#[derive(Serialize, ToSchema)]
struct Rates {
    time_ms: i64,
    /// Through every writer and command.
    produced_bytes: f64,
    produced_records: f64,
    /// Through this node.
    fetched_bytes: f64,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct UsageQuery {
    /// Only this one.
    topic: Option<String>,
}

/// The cluster at a glance
#[utoipa::path(
    get, path = "/v1/overview", tag = "operations",
    responses((status = 200, description = "What the console's first page shows.", body = Overview)),
)]
pub(super) async fn overview(door: Shared, visitor: AuthContext, _: Query<NoQuery>) -> Result<Response, Problem> {
    visitor.check(Describe, Resource::Cluster).await?;
    let (node, state) = (&door.node, door.head().await?);
    let (usages, storage) = (TopicUsage::all(&node.manifest, &node.reader).await?, door.storage.latest(node).await);
    let (samples, statuses) = (door.history.samples(), node.statuses.all());
    let now = Sample::take(node, samples.last().map(|sample| sample.produced).unwrap_or_default());
    let (first, nodes) = (samples.first().copied().unwrap_or(now), nodes(node, &state, &statuses));
    let topics_per_month = || usages.iter().fold(0.0, |sum, usage| sum + usage.dollars_per_month);
    let bill = Bill::new(
        &Vec::from_iter(statuses.iter().map(NodeStatus::requests)),
        nodes.iter().filter(|node| !node.is_in_bill).count(),
        storage.map_or_else(topics_per_month, |storage| storage.dollars_per_month),
        storage.map(|storage| storage.listed_ms),
        now.time_ms,
    );
    let hits = |sample: Sample| sample.cache.memory_hits + sample.cache.disk_hits;
    let look_ups = |sample: Sample| sample.cache.memory_hits + sample.cache.memory_misses;
    let (hits, look_ups) = (hits(now) - hits(first), look_ups(now) - look_ups(first));
    let overview = Overview {
        version: env!("CARGO_PKG_VERSION"),
        store: node.manifest.store().url().to_owned(),
        is_directory: node.manifest.store().is_directory(),
        cluster_id: node.manifest.cluster().to_string(),
        topics: state.topics().count(),
        partitions: state.topics().map(|topic| u64::from(topic.partition_count())).sum(),
        groups: state.groups().count(),
        deleted_topics: state.deleted_topics().count(),
        stored_bytes: usages.iter().map(|usage| usage.stored_bytes).sum(),
        fresh_bytes: fresh_bytes(&state),
        nodes,
        throughput: samples.windows(2).map(|pair| Rates::between(pair[0], pair[1])).collect(),
        cache_hit_rate: (look_ups > 0).then(|| (hits as f64 / look_ups as f64).min(1.0)),
        bill,
    };
    door.report(overview).await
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
    door: Shared,
    visitor: AuthContext,
    Query(query): Query<UsageQuery>,
) -> Result<Response, Problem> {
    let head = door.head().await?;
    let usages = match query.topic {
        Some(name) => {
            visitor.check(Describe, Resource::Topic(&name)).await?;
            vec![TopicUsage::of_topic(&door.node.manifest, &door.node.reader, find_topic(&head, &name)?.id).await?]
        }
        None => TopicUsage::all(&door.node.manifest, &door.node.reader).await?,
    };
    let rights = visitor.rights();
    door.report(Vec::from_iter(usages.into_iter().filter_map(|usage| usage.seen_with(&rights)))).await
}

fn nodes(node: &Node, state: &State, statuses: &[NodeStatus]) -> Vec<NodeReport> {
    let statuses = BTreeMap::from_iter(statuses.iter().map(|status| (status.member.id, status)));
    let (servers, writers) = (node.manifest.servers(), node.manifest.writers());
    let reporters = statuses.values().filter(|status| status.is_listed()).map(|status| &status.member);
    let mut members = Vec::from_iter(servers.iter().chain(&writers).map(Arc::as_ref).chain(reporters));
    members.retain(|one| one.id != node.me.id);
    members.sort_by_key(|one| (!one.is_writer, !one.is_reader, one.broker_id, one.id));
    members.dedup_by_key(|one| one.id);
    let report = |member: &NodeInfo| {
        let (is_me, status) = (member.id == node.me.id, statuses.get(&member.id));
        let is_reporting = status.is_some_and(|status| status.is_reporting());
        let is_compactor_alone = !member.is_writer && !member.is_reader;
        NodeReport {
            id: member.id.to_string(),
            is_writer: member.is_writer,
            is_reader: member.is_reader,
            is_compactor: is_compactor_alone || status.is_some_and(|status| status.is_compactor),
            is_sequencer: state.sequencer().is_some_and(|sequencer| sequencer.id == member.id),
            is_reachable: is_me
                || servers.iter().any(|one| one.id == member.id)
                || (is_compactor_alone && is_reporting),
            is_in_bill: is_me || is_reporting || status.is_some_and(|status| status.has_stopped),
            kafka_address: (member.kafka_port > 0).then(|| member.kafka_address()),
            http_address: (member.http_port > 0).then(|| member.http_address()),
        }
    };
    [node.me.as_ref()].into_iter().chain(members).map(report).collect()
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
