//! The metrics of mirrored topics, and of the mirror that a node runs.

use prometheus::Registry;
use siltlog_metadata::State;
use siltlog_metadata::access::AclOperation::Describe;
use siltlog_metadata::access::{Authorizer, Resource};
use siltlog_mirror::{MirrorReport, TopicProgress, TopicStatus};

use super::registry::{counters, gauges};

/// Every node has these, so they also tell of a mirror that runs as a command, or that does not run at all.
pub(super) fn add_mirrored_topics(registry: &Registry, state: &State) {
    let set = |name, help, value| gauges(registry, name, help, &[]).with_label_values::<&str>(&[]).set(value);
    let mirrored = state.topics().filter(|topic| state.is_mirrored(topic.id));
    let mirrors = Vec::from_iter(mirrored.filter_map(|topic| state.mirror(topic.id)));
    set("mirrored_topics", "Topics that are copies of another cluster's, and are not promoted.", mirrors.len() as f64);
    let stopped = mirrors.iter().filter(|mirror| mirror.problem.is_some()).count();
    set("mirrored_topics_stopped", "Mirrored topics for which a mirror has recorded a problem.", stopped as f64);
}

/// The totals cover every topic, so that alerts work whichever topics the scraping user may describe.
pub(super) fn add_mirror(registry: &Registry, authorizer: &Authorizer, report: &MirrorReport) {
    let count = |name, help, value| counters(registry, name, help, &[]).with_label_values::<&str>(&[]).inc_by(value);
    count("mirror_records_total", "Records that this node's mirror has copied.", report.copied_records);
    count("mirror_bytes_total", "The size of the batches that this node's mirror has copied.", report.copied_bytes);

    let set = |name, help, value| gauges(registry, name, help, &[]).with_label_values::<&str>(&[]).set(value);
    let is_mirroring = |topic: &&TopicProgress| topic.status == TopicStatus::Mirroring;
    let lag: u64 = report.topics.values().filter(is_mirroring).map(TopicProgress::lag).sum();
    set("mirror_lag_records", "Offsets that are still to copy, in all topics that have not stopped.", lag as f64);
    set("mirror_stopped_topics", "Topics that the mirror has had to stop copying.", report.stopped().count() as f64);
    let help = "1 while the mirror is retrying a failure or cannot copy the groups' offsets, and 0 otherwise.";
    set("mirror_failing", help, (report.retrying.is_some() || report.groups_problem.is_some()).into());
    let help = "When the source last listed its topics, or 0 before the first time.";
    set("mirror_last_refresh_timestamp_seconds", help, report.refreshed_at.unwrap_or(0) as f64 / 1000.0);

    let lag = gauges(registry, "mirror_topic_lag_records", "A topic's offsets that are still to copy.", &["topic"]);
    let help = "1 if the mirror has had to stop copying a topic, and 0 otherwise.";
    let stopped = gauges(registry, "mirror_topic_stopped", help, &["topic"]);
    for (name, topic) in &report.topics {
        if topic.status != TopicStatus::Promoted && authorizer.may(Describe, Resource::Topic(name)) {
            lag.with_label_values(&[name]).set(topic.lag() as f64);
            stopped.with_label_values(&[name]).set((!is_mirroring(&topic)).into());
        }
    }
}
