//! The metrics that are read off the node and its state. Nothing here asks the bucket.

use std::cmp::Reverse;

use prometheus::{GaugeVec, IntCounterVec, Opts, Registry, TextEncoder};
use siltlog_admin::{GroupReport, fresh_bytes};
use siltlog_metadata::access::AclOperation::Describe;
use siltlog_metadata::access::{Authorizer, Resource};
use siltlog_metadata::{State, Topic};
use siltlog_store::RequestKind;
use siltlog_writer::MAX_UNSEALED_EXTENTS;

use super::{SOUND, counters, register};
use crate::auth::Tls;
use crate::frontend::Frontend;

struct Page {
    registry: Registry,
    rights: Authorizer,
    max_partitions: usize,
    left_out: GaugeVec,
}

/// Prometheus's text format. `groups` are `None` if they could not be reported on.
pub(crate) fn scrape(
    frontend: &Frontend,
    rights: Authorizer,
    groups: Option<&[GroupReport]>,
    max_partitions: usize,
) -> String {
    let registry = Registry::new();
    let help = "Partitions that have no series because of --metrics-partitions.";
    let left_out = gauges(&registry, "partitions_left_out", help, &["of"]);
    let (page, state) = (Page { registry, rights, max_partitions, left_out }, frontend.node.manifest.snapshot());
    page.node(frontend, &state);
    page.topics(&state);
    page.partitions(&state);
    page.gauge("groups_reported", "1 if the series of groups could be worked out.", f64::from(groups.is_some()));
    let visible = GroupReport::visible_to(groups.unwrap_or_default(), &page.rights);
    let whole = visible.iter().filter(|group| group.hidden_topics == 0).count();
    let help =
        "Groups whose series are missing or partial, because the user may not describe them or a topic of theirs.";
    page.gauge("groups_hidden", help, (groups.unwrap_or_default().len() - whole) as f64);
    page.groups(&visible);
    let mut families = frontend.meters.registry.gather();
    families.extend(page.registry.gather());
    TextEncoder::new().encode_to_string(&families).expect(SOUND)
}

impl Page {
    fn node(&self, frontend: &Frontend, state: &State) {
        let node = &frontend.node;
        let about = self.gauges("build_info", "Always 1.", &["version", "cluster"]);
        about.with_label_values(&[env!("CARGO_PKG_VERSION"), &node.manifest.cluster_id().to_string()]).set(1.0);

        let commits = node.manifest.commit_counts();
        self.counter("commits_total", "Commits that this node has made.", commits.won);
        self.counter("commit_races_lost_total", "Its commits whose slot another process had taken.", commits.lost);
        let waited = node.manifest.oldest_submission_wait().unwrap_or_default().as_secs_f64();
        self.gauge("commit_wait_seconds", "How long its oldest submission has been waiting to land.", waited);
        let last_commit = state.last_commit_ms() as f64 / 1000.0;
        self.gauge("last_commit_timestamp_seconds", "The time of the newest commit that it knows.", last_commit);
        let is_sequencer = state.sequencer().is_some_and(|sequencer| sequencer.id == node.me.id);
        self.gauge("sequencer", "1 if this node is the sequencer.", f64::from(is_sequencer));

        if let Some(time) = frontend.tls.as_ref().and_then(Tls::expires_at) {
            self.gauge("certificate_expiry_timestamp_seconds", "Of the certificate that it serves.", time as f64);
        }
        let logins = frontend.authenticator.logins();
        self.counter("logins_failed_total", "Logins with a wrong name or password.", logins.failed);
        self.counter(
            "logins_throttled_total",
            "Logins that were not judged, after too many failures.",
            logins.throttled,
        );
        let help = "Idempotent producers that are remembered, each once for every partition that it has written to.";
        self.gauge("producers", help, state.producer_count() as f64);

        let requests = self.counters("store_requests_total", "Requests to the store, failed ones too.", &["kind"]);
        let failures = self.counters("store_failures_total", "Requests to the store that failed.", &["kind"]);
        let bytes = self.counters("store_bytes_total", "Objects' bytes sent to the store or read from it.", &["kind"]);
        for kind in RequestKind::ALL {
            let usage = node.manifest.store().meter().usage(kind);
            for (series, value) in [(&requests, usage.requests), (&failures, usage.failures), (&bytes, usage.bytes)] {
                series.with_label_values(&[kind.name()]).inc_by(value);
            }
        }

        let hits = self.counters("cache_hits_total", "Look-ups of blocks that a tier of the cache had.", &["tier"]);
        let misses = self.counters("cache_misses_total", "Look-ups of blocks that it did not have.", &["tier"]);
        let cache = node.reader.cache_counts();
        for (tier, hit, missed) in
            [("memory", cache.memory_hits, cache.memory_misses), ("disk", cache.disk_hits, cache.disk_misses)]
        {
            hits.with_label_values(&[tier]).inc_by(hit);
            misses.with_label_values(&[tier]).inc_by(missed);
        }

        self.gauge("compactor_backlog_bytes", "The size of what is not sealed yet.", fresh_bytes(state) as f64);
        self.gauge("compactor_backlog_extents", "Extents that are not sealed yet.", state.fresh_count() as f64);
        self.gauge("compactor_backlog_limit_extents", "At this many, producers wait.", MAX_UNSEALED_EXTENTS as f64);
    }

    fn visible<'a>(&self, state: &'a State) -> impl Iterator<Item = &'a Topic> {
        state.topics().filter(|topic| self.rights.may(Describe, Resource::Topic(&topic.name)))
    }

    fn topics(&self, state: &State) {
        let stored = self.gauges("topic_stored_bytes", "What a topic takes in the bucket.", &["topic"]);
        let retained = self.gauges("topic_retained_bytes", "Its batches, at the size that consumers get.", &["topic"]);
        let produced = self.counters("topic_produced_bytes_total", "Every batch that it has ever taken.", &["topic"]);
        let partitions = self.gauges("topic_partitions", "Its number of partitions.", &["topic"]);
        for topic in self.visible(state) {
            let name = [&*topic.name];
            stored.with_label_values(&name).set(topic.stored_bytes() as f64);
            retained.with_label_values(&name).set(topic.retained_bytes() as f64);
            produced.with_label_values(&name).inc_by(topic.produced_bytes());
            partitions.with_label_values(&name).set(topic.partition_count().into());
        }
    }

    /// Those that have taken the most.
    fn partitions(&self, state: &State) {
        let labels = ["topic", "partition"];
        let produced = self.counters("partition_produced_bytes_total", "Every batch that it has ever taken.", &labels);
        let start = self.gauges("partition_start_offset", "The oldest offset that a partition has.", &labels);
        let end = self.gauges("partition_end_offset", "The offset that its next record will get.", &labels);
        let all = self.visible(state).flat_map(|topic| topic.partitions().map(move |(index, one)| (topic, index, one)));
        for (topic, index, partition) in self.cap("topics", all.collect(), |(_, _, one)| Reverse(one.produced_bytes()))
        {
            let values = [&*topic.name, &index.to_string()];
            produced.with_label_values(&values).inc_by(partition.produced_bytes());
            start.with_label_values(&values).set(partition.start_offset().0 as f64);
            end.with_label_values(&values).set(partition.end_offset().0 as f64);
        }
    }

    fn groups(&self, groups: &[GroupReport]) {
        let members = self.gauges("group_members", "A group's members.", &["group"]);
        let help = "Records that its lag leaves out, in partitions where it has no commit.";
        let uncounted = self.gauges("group_uncounted_records", help, &["group"]);
        let help = "Partitions in which its offset is past the end.";
        let past_end = self.gauges("group_partitions_past_end", help, &["group"]);
        let of_groups = self.lag_gauges("group", &["group"]);
        let labels = ["group", "topic", "partition"];
        let of_partitions = self.lag_gauges("group_partition", &labels);
        let committed = self.gauges("group_partition_committed_offset", "The next that the group reads.", &labels);
        let set = |gauges: &[GaugeVec; 5], labels: &[&str], values: [Option<f64>; 5]| {
            for (gauge, value) in gauges.iter().zip(values) {
                value.inspect(|value| gauge.with_label_values(labels).set(*value));
            }
        };
        let count = |count: Option<u64>| count.map(|count| count as f64);
        for group in groups {
            members.with_label_values(&[&group.group]).set(group.members as f64);
            // A lag and a loss of 0 would be taken for good news.
            if group.is_all_hidden {
                continue;
            }
            uncounted.with_label_values(&[&group.group]).set(group.uncounted as f64);
            past_end.with_label_values(&[&group.group]).set(group.partitions_past_end as f64);
            let margin = group.partitions.iter().filter_map(|one| one.margin).min();
            let (lag, lost) = (count(Some(group.lag)), count(Some(group.lost)));
            set(&of_groups, &[&group.group], [lag, group.lag_seconds, count(margin), group.margin_seconds, lost]);
        }
        let all = groups.iter().flat_map(|group| group.partitions.iter().map(move |one| (group, one)));
        for (group, one) in self.cap("groups", all.collect(), |(_, one)| one.risk_order()) {
            let values =
                [count(one.lag), one.lag_seconds, count(one.margin), one.margin_seconds, count(Some(one.lost))];
            let labels = [&group.group[..], &one.topic, &one.partition.to_string()];
            set(&of_partitions, &labels, values);
            one.committed.inspect(|offset| committed.with_label_values(&labels).set(offset.0 as f64));
        }
    }

    fn lag_gauges(&self, prefix: &str, labels: &[&str]) -> [GaugeVec; 5] {
        [
            ("lag_records", "Committed records that the group has not read."),
            ("lag_seconds", "The age of the oldest of them that is left. Absent if all are gone."),
            ("margin_records", "Offsets between a partition's start and the group's place; the least."),
            ("margin_seconds", "Until retention takes an unread record. Absent if it never will."),
            ("lost_records", "Records that were removed before the group read them, until it is reset."),
        ]
        .map(|(name, help)| self.gauges(&format!("{prefix}_{name}"), help, labels))
    }

    /// As many as may have series, the least first. Ties go to the earlier, so that scrapes agree.
    fn cap<T, K: Ord>(&self, of: &str, mut all: Vec<T>, key: impl Fn(&T) -> K) -> Vec<T> {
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

fn gauges(registry: &Registry, name: &str, help: &str, labels: &[&str]) -> GaugeVec {
    register(registry, GaugeVec::new(Opts::new(format!("siltlog_{name}"), help), labels))
}
