//! The metrics that are read from the node and its state at each scrape. Nothing here makes a request to the bucket.

use std::cmp::Reverse;

use prometheus::{GaugeVec, IntCounterVec, Registry, TextEncoder};
use siltlog_admin::tables::TableSummary;
use siltlog_admin::{Compression, GroupReport, fresh_bytes};
use siltlog_metadata::access::AclOperation::Describe;
use siltlog_metadata::access::{Authorizer, Resource};
use siltlog_metadata::{State, Topic};
use siltlog_node::Node;
use siltlog_store::RequestKind;
use siltlog_writer::MAX_UNSEALED_EXTENTS;

use super::mirror::{add_mirror, add_mirrored_topics};
use super::registry::{VALID_METRIC, counters, gauges};
use super::tables::add_tables;
use crate::auth::Tls;
use crate::frontend::Frontend;

/// The series of one scrape, while they are being collected.
struct Scrape {
    registry: Registry,
    /// Only the topics and groups that the scraping user may describe get series.
    authorizer: Authorizer,
    max_partitions: usize,
    left_out: GaugeVec,
}

/// Returns all metrics in Prometheus's text format. `groups` and `tables` are `None` if their reports could not
/// be made.
pub(crate) fn scrape(
    frontend: &Frontend,
    authorizer: Authorizer,
    groups: Option<&[GroupReport]>,
    tables: Option<&[TableSummary]>,
    max_partitions: usize,
) -> String {
    let registry = Registry::new();
    let help = "Partitions that have no series because of --metrics-partitions.";
    let left_out = gauges(&registry, "partitions_left_out", help, &["of"]);
    let (scrape, state) =
        (Scrape { registry, authorizer, max_partitions, left_out }, frontend.node.manifest.snapshot());
    scrape.add_node(frontend, &state);
    scrape.add_store(&frontend.node, &state);
    scrape.add_topics(&state);
    scrape.add_partitions(&state);
    add_tables(&scrape.registry, &scrape.authorizer, &state, tables);
    add_mirrored_topics(&scrape.registry, &state);
    if let Some(mirror) = frontend.metrics.mirror.get() {
        add_mirror(&scrape.registry, &scrape.authorizer, &mirror.report());
    }
    scrape.gauge(
        "groups_reported",
        "1 if the groups' series could be worked out, and 0 if they are missing.",
        f64::from(groups.is_some()),
    );
    let visible = GroupReport::visible_to(groups.unwrap_or_default(), &scrape.authorizer);
    let complete_count = visible.iter().filter(|group| group.hidden_topics == 0).count();
    let help =
        "Groups whose series are missing or partial, because the user may not describe them or a topic of theirs.";
    scrape.gauge("groups_hidden", help, (groups.unwrap_or_default().len() - complete_count) as f64);
    scrape.add_groups(&visible);
    let mut families = frontend.metrics.registry.gather();
    families.extend(scrape.registry.gather());
    TextEncoder::new().encode_to_string(&families).expect(VALID_METRIC)
}

impl Scrape {
    fn add_node(&self, frontend: &Frontend, state: &State) {
        let node = &frontend.node;
        let build_info = self.gauges(
            "build_info",
            "Always 1. The labels give Siltlog's version and the cluster id.",
            &["version", "cluster"],
        );
        build_info.with_label_values(&[env!("CARGO_PKG_VERSION"), &node.manifest.cluster_id().to_string()]).set(1.0);

        let commits = node.manifest.commit_counts();
        self.counter("commits_total", "Commits that this node has made.", commits.won);
        self.counter(
            "commit_races_lost_total",
            "This node's attempts to commit whose slot another process had taken.",
            commits.lost,
        );
        let waited = node.manifest.oldest_submission_wait().unwrap_or_default().as_secs_f64();
        self.gauge("commit_wait_seconds", "How long this node's oldest submission has waited for its commit.", waited);
        let last_commit = state.last_commit_ms() as f64 / 1000.0;
        self.gauge("last_commit_timestamp_seconds", "The time of the newest commit that this node knows.", last_commit);
        let is_sequencer = state.sequencer().is_some_and(|sequencer| sequencer.id == node.me.id);
        self.gauge("sequencer", "1 if this node is the sequencer, and 0 otherwise.", f64::from(is_sequencer));

        if let Some(time) = frontend.tls.as_ref().and_then(Tls::expires_at) {
            self.gauge(
                "certificate_expiry_timestamp_seconds",
                "When this node's TLS certificate expires.",
                time as f64,
            );
        }
        let login_counts = frontend.authenticator.login_counts();
        self.counter("logins_failed_total", "Logins with a wrong name or password.", login_counts.failed);
        self.counter(
            "logins_throttled_total",
            "Logins that were refused, right or wrong, after too many failures.",
            login_counts.throttled,
        );
        let help = "Idempotent producers that the store remembers, counted once for each partition written to.";
        self.gauge("producers", help, state.producer_count() as f64);
    }

    /// Adds the metrics of the bucket, the cache and the compactor's backlog.
    fn add_store(&self, node: &Node, state: &State) {
        let requests =
            self.counters("store_requests_total", "Requests to the store, including failed ones.", &["kind"]);
        let failures = self.counters("store_failures_total", "Requests to the store that failed.", &["kind"]);
        let bytes = self.counters(
            "store_bytes_total",
            "Bytes of objects that were sent to the store or read from it.",
            &["kind"],
        );
        for kind in RequestKind::ALL {
            let usage = node.manifest.store().meter().usage(kind);
            for (series, value) in [(&requests, usage.requests), (&failures, usage.failures), (&bytes, usage.bytes)] {
                series.with_label_values(&[kind.name()]).inc_by(value);
            }
        }

        let hits = self.counters("cache_hits_total", "Look-ups of blocks that a tier of the cache had.", &["tier"]);
        let misses =
            self.counters("cache_misses_total", "Look-ups of blocks that a tier of the cache did not have.", &["tier"]);
        let cache = node.reader.cache_counts();
        for (tier, hit, missed) in
            [("memory", cache.memory_hits, cache.memory_misses), ("disk", cache.disk_hits, cache.disk_misses)]
        {
            hits.with_label_values(&[tier]).inc_by(hit);
            misses.with_label_values(&[tier]).inc_by(missed);
        }

        self.gauge(
            "compactor_backlog_bytes",
            "The size of the records that are not sealed yet.",
            fresh_bytes(state) as f64,
        );
        self.gauge("compactor_backlog_extents", "Extents that are not sealed yet.", state.fresh_count() as f64);
        self.gauge(
            "compactor_backlog_limit_extents",
            "The number of unsealed extents at which producers have to wait.",
            MAX_UNSEALED_EXTENTS as f64,
        );
        let unfinished = || state.all_erasures().flat_map(|erasures| erasures.uncollected());
        self.gauge(
            "compactor_unfinished_erasures",
            "Erasures whose records the log's objects may still hold.",
            unfinished().count() as f64,
        );
        self.gauge(
            "compactor_oldest_erasure_timestamp_seconds",
            "When the oldest unfinished erasure began, or 0 if there is none.",
            unfinished().map(|erasure| erasure.time_ms).min().unwrap_or(0) as f64 / 1000.0,
        );
    }

    fn visible_topics<'a>(&self, state: &'a State) -> impl Iterator<Item = &'a Topic> {
        state.topics().filter(|topic| self.authorizer.may(Describe, Resource::Topic(&topic.name)))
    }

    fn add_topics(&self, state: &State) {
        let stored = self.gauges("topic_stored_bytes", "The space that a topic takes in the bucket.", &["topic"]);
        let retained = self.gauges("topic_retained_bytes", "The size of a topic's batches as produced.", &["topic"]);
        let unrepacked = self.gauges(
            "topic_unrepacked_bytes",
            "The size as produced of a topic's batches that are not repacked yet.",
            &["topic"],
        );
        let produced = self.counters(
            "topic_produced_bytes_total",
            "The size of all batches ever produced to a topic.",
            &["topic"],
        );
        let partitions = self.gauges("topic_partitions", "The number of a topic's partitions.", &["topic"]);
        for topic in self.visible_topics(state) {
            let name = [&*topic.name];
            stored.with_label_values(&name).set(topic.stored_bytes() as f64);
            retained.with_label_values(&name).set(topic.retained_bytes() as f64);
            unrepacked.with_label_values(&name).set(Compression::of(state, topic).unrepacked_bytes as f64);
            produced.with_label_values(&name).inc_by(topic.produced_bytes());
            partitions.with_label_values(&name).set(topic.partition_count().into());
        }
    }

    /// If there are too many partitions, those that have received the most bytes get series.
    fn add_partitions(&self, state: &State) {
        let labels = ["topic", "partition"];
        let produced = self.counters(
            "partition_produced_bytes_total",
            "The size of all batches ever produced to a partition.",
            &labels,
        );
        let start = self.gauges("partition_start_offset", "The oldest offset that a partition has.", &labels);
        let end = self.gauges("partition_end_offset", "The offset that a partition's next record will get.", &labels);
        let partitions = self
            .visible_topics(state)
            .flat_map(|topic| topic.partitions().map(move |(index, partition)| (topic, index, partition)));
        for (topic, index, partition) in
            self.limit_series("topics", partitions.collect(), |(_, _, partition)| Reverse(partition.produced_bytes()))
        {
            let values = [&*topic.name, &index.to_string()];
            produced.with_label_values(&values).inc_by(partition.produced_bytes());
            start.with_label_values(&values).set(partition.start_offset().0 as f64);
            end.with_label_values(&values).set(partition.end_offset().0 as f64);
        }
    }

    fn add_groups(&self, groups: &[GroupReport]) {
        let members = self.gauges("group_members", "The number of a group's members.", &["group"]);
        let help = "Records that a group's lag leaves out, in partitions where it has committed no offset.";
        let uncounted = self.gauges("group_uncounted_records", help, &["group"]);
        let help = "Partitions in which a group's offset is past the end.";
        let past_end = self.gauges("group_partitions_past_end", help, &["group"]);
        let group_gauges = self.lag_gauges("group", &["group"]);
        let labels = ["group", "topic", "partition"];
        let partition_gauges = self.lag_gauges("group_partition", &labels);
        let committed = self.gauges(
            "group_partition_committed_offset",
            "The next offset that a group will read in a partition.",
            &labels,
        );
        let set = |gauges: &[GaugeVec; 5], labels: &[&str], values: [Option<f64>; 5]| {
            for (gauge, value) in gauges.iter().zip(values) {
                value.inspect(|value| gauge.with_label_values(labels).set(*value));
            }
        };
        let count = |count: Option<u64>| count.map(|count| count as f64);
        for group in groups {
            members.with_label_values(&[&group.group]).set(group.members as f64);
            // A group whose topics are all hidden gets no more series, because a lag and a loss of 0 would look like
            // good news.
            if group.is_all_hidden {
                continue;
            }
            uncounted.with_label_values(&[&group.group]).set(group.uncounted as f64);
            past_end.with_label_values(&[&group.group]).set(group.partitions_past_end as f64);
            let margin = group.partitions.iter().filter_map(|partition| partition.margin).min();
            let (lag, lost) = (count(Some(group.lag)), count(Some(group.lost)));
            set(&group_gauges, &[&group.group], [lag, group.lag_seconds, count(margin), group.margin_seconds, lost]);
        }
        let partitions =
            groups.iter().flat_map(|group| group.partitions.iter().map(move |partition| (group, partition)));
        for (group, partition) in
            self.limit_series("groups", partitions.collect(), |(_, partition)| partition.risk_order())
        {
            let values = [
                count(partition.lag),
                partition.lag_seconds,
                count(partition.margin),
                partition.margin_seconds,
                count(Some(partition.lost)),
            ];
            let labels = [&group.group[..], &partition.topic, &partition.partition.to_string()];
            set(&partition_gauges, &labels, values);
            partition.committed.inspect(|offset| committed.with_label_values(&labels).set(offset.0 as f64));
        }
    }

    /// Creates the five families that exist both for whole groups and for their partitions.
    fn lag_gauges(&self, prefix: &str, labels: &[&str]) -> [GaugeVec; 5] {
        [
            ("lag_records", "Committed records that the group has not read."),
            (
                "lag_seconds",
                "The age of the oldest unread record that still exists. It is absent if all have been removed.",
            ),
            ("margin_records", "The fewest offsets between a partition's start and the group's position in it."),
            (
                "margin_seconds",
                "The time until retention removes an unread record. It is absent if none is threatened.",
            ),
            (
                "lost_records",
                "Records that were removed before the group read them. A reset of its offsets clears this.",
            ),
        ]
        .map(|(name, help)| self.gauges(&format!("{prefix}_{name}"), help, labels))
    }

    /// Keeps the partitions with the lowest keys, up to `--metrics-partitions`, and counts the others under the label
    /// `of`. Ties go to the earlier partition, so that successive scrapes agree.
    fn limit_series<T, K: Ord>(&self, of: &str, mut all: Vec<T>, key: impl Fn(&T) -> K) -> Vec<T> {
        self.left_out.with_label_values(&[of]).set(all.len().saturating_sub(self.max_partitions) as f64);
        if all.len() > self.max_partitions {
            all.sort_by_cached_key(key);
            all.truncate(self.max_partitions);
        }
        all
    }

    fn counters(&self, name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
        counters(&self.registry, name, help, labels)
    }

    fn counter(&self, name: &str, help: &str, value: u64) {
        self.counters(name, help, &[]).with_label_values::<&str>(&[]).inc_by(value);
    }

    fn gauges(&self, name: &str, help: &str, labels: &[&str]) -> GaugeVec {
        gauges(&self.registry, name, help, labels)
    }

    fn gauge(&self, name: &str, help: &str, value: f64) {
        self.gauges(name, help, &[]).with_label_values::<&str>(&[]).set(value);
    }
}
