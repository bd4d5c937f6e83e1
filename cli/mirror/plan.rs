//! `siltlog mirror --dry-run`: lists the chosen topics as the source has them. It does not open the store.

use anyhow::{Result, bail};
use siltlog_mirror::source::SourcePartition;
use siltlog_mirror::{MirrorError, Source, TopicPatterns};

use crate::terminal::{self, escape_name, note};

/// One line of the list.
#[derive(serde::Serialize)]
struct PlannedTopic<'a> {
    name: &'a str,
    partitions: u32,
    /// How many offsets lie from the partitions' starts to their last stable offsets.
    offsets: u64,
}

pub(super) async fn show(source: &dyn Source, patterns: &TopicPatterns, json: bool) -> Result<()> {
    let cluster = source.cluster().await.map_err(MirrorError::Source)?;
    if let Some(pattern) = patterns.unmatched(cluster.topics.iter().map(|topic| &*topic.name)).pop() {
        bail!(MirrorError::NoMatch(pattern));
    }
    let chosen = Vec::from_iter(cluster.topics.iter().filter(|topic| patterns.chooses(topic)));
    let partitions = Vec::from_iter(chosen.iter().flat_map(|topic| {
        (0..topic.partitions).map(|index| SourcePartition { topic: topic.name.clone(), topic_id: topic.id, index })
    }));
    let offsets =
        source.offsets(&partitions).await.into_iter().collect::<Result<Vec<_>, _>>().map_err(MirrorError::Source)?;
    let mut counts = offsets.iter().map(|offsets| offsets.stable_offset.count_since(offsets.start_offset));
    let topics = Vec::from_iter(chosen.iter().map(|topic| PlannedTopic {
        name: &topic.name,
        partitions: topic.partitions,
        offsets: counts.by_ref().take(topic.partitions as usize).sum(),
    }));
    if json {
        return terminal::print_json(&topics);
    }
    let rows =
        topics.iter().map(|topic| format!("{}\t{}\t{}", escape_name(topic.name), topic.partitions, topic.offsets));
    terminal::table(std::io::stdout(), ["TOPIC\tPARTITIONS\tOFFSETS".into()].into_iter().chain(rows))?;
    note("nothing was copied, because of --dry-run");
    Ok(())
}
