use std::sync::Arc;

use axum::extract::Query;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use siltlog_admin::{Prices, TopicUsage, fresh_bytes, month_of, with_steady_index};
use siltlog_manifest::state::access::Operation::Describe;
use siltlog_manifest::state::access::Resource;
use siltlog_manifest::state::{Member, State, TopicRef};
use siltlog_reader::ReadError;
use utoipa::{IntoParams, ToSchema};

use super::{NoQuery, Shared, find_topic};
use crate::Node;
use crate::http::history::Sample;
use crate::http::login::Visitor;
use crate::http::problem::Problem;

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
    stored_bytes: u64,
    /// What the compactor has yet to seal.
    fresh_bytes: u64,
    /// The writers, and the readers that this node knows of. It is the first.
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
    is_sequencer: bool,
    /// From this node.
    is_reachable: bool,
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

/// In dollars, at S3's prices in us-east-1. Requests are this node's alone.
#[derive(Serialize, ToSchema)]
struct Bill {
    /// For the part of this month (UTC) that has passed, had the store held all along what it holds now.
    storage_so_far: f64,
    requests_so_far: f64,
    /// When the month began, or this node started if that was later.
    requests_since_ms: i64,
    storage_per_month: f64,
    /// At the pace of the last 15 minutes.
    requests_per_month: f64,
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
pub(super) async fn overview(door: Shared, visitor: Visitor, _: Query<NoQuery>) -> Result<Response, Problem> {
    visitor.check(Describe, Resource::Cluster).await?;
    let (node, (opening, samples)) = (&door.node, door.history.samples());
    let (state, usages) = (door.head().await?, all_usage(node).await?);
    let now = Sample::take(node, samples.last().unwrap_or(&opening).produced);
    let (first, month) = (samples.first().copied().unwrap_or(now), month_of(now.time_ms));
    let month_ms = (month.end - month.start) as f64;
    let storage_per_month = usages.iter().fold(0.0, |sum, usage| sum + usage.dollars_per_month);
    let recent_dollars = samples.last().unwrap_or(&now).request_dollars - first.request_dollars;
    let recent_ms = (samples.last().unwrap_or(&now).time_ms - first.time_ms).max(1);
    let bill = Bill {
        storage_so_far: storage_per_month * (now.time_ms - month.start) as f64 / month_ms,
        requests_so_far: now.request_dollars - opening.request_dollars,
        requests_since_ms: opening.time_ms,
        storage_per_month,
        requests_per_month: recent_dollars * month_ms / recent_ms as f64,
    };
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
        stored_bytes: usages.iter().map(|usage| usage.stored_bytes).sum(),
        fresh_bytes: fresh_bytes(&state),
        nodes: nodes(node, &state),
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
    visitor: Visitor,
    Query(query): Query<UsageQuery>,
) -> Result<Response, Problem> {
    let head = door.head().await?;
    let usages = match query.topic {
        Some(name) => {
            visitor.check(Describe, Resource::Topic(&name)).await?;
            let (reader, id) = (&door.node.reader, find_topic(&head, &name)?.id);
            let report = |state: Arc<State>| async move {
                let topic = state.topic(id).ok_or(ReadError::NoSuchTopic(TopicRef::Id(id)))?;
                TopicUsage::new(reader, topic, Prices::default()).await
            };
            vec![with_steady_index(&door.node.manifest, report).await?]
        }
        None => all_usage(&door.node).await?,
    };
    let rights = visitor.rights();
    door.report(Vec::from_iter(usages.into_iter().filter_map(|usage| usage.seen_with(&rights)))).await
}

async fn all_usage(node: &Node) -> Result<Vec<TopicUsage>, ReadError> {
    let report = |state: Arc<State>| async move {
        let mut usages = Vec::new();
        for topic in Vec::from_iter(state.topics().chain(state.deleted_topics())) {
            usages.push(TopicUsage::new(&node.reader, topic, Prices::default()).await?);
            tokio::task::coop::consume_budget().await;
        }
        Ok(usages)
    };
    with_steady_index(&node.manifest, report).await
}

fn nodes(node: &Node, state: &State) -> Vec<NodeReport> {
    let reachable = node.manifest.servers();
    let mut members = Vec::from_iter(reachable.iter().chain(state.writers()).filter(|one| one.id != node.me.id));
    members.sort_by_key(|one| (!one.is_writer, one.broker_id, one.id));
    members.dedup_by_key(|one| one.id);
    let report = |member: &Arc<Member>| NodeReport {
        id: member.id.to_string(),
        is_writer: member.is_writer,
        is_reader: member.is_reader,
        is_sequencer: state.sequencer().is_some_and(|sequencer| sequencer.id == member.id),
        is_reachable: member.id == node.me.id || reachable.iter().any(|one| one.id == member.id),
        kafka_address: (member.kafka_port > 0).then(|| member.kafka_address()),
        http_address: (member.kafka_port > 0 && member.http_port > 0).then(|| member.http_address()),
    };
    [&node.me].into_iter().chain(members).map(report).collect()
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
