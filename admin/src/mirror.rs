//! How a mirrored topic stands, as `siltlog topic describe` and the HTTP API show it. The field names are part of the
//! product's interface.

use serde::Serialize;
use siltlog_metadata::{State, Topic};
use utoipa::ToSchema;

/// Where a topic is copied from, and how far the copy has come. It tells what the store knows, and asks no source.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct TopicMirrorReport {
    pub status: MirrorStatus,
    /// The source's bootstrap addresses.
    pub source_address: String,
    pub source_cluster_id: String,
    /// The topic's name at the source.
    pub source_topic: String,
    /// How many offsets the source had beyond the copy, when each partition last gained any. A mirror that is not
    /// running falls behind without changing this.
    pub lag: u64,
    /// When the mirror last fetched something that it stored, in milliseconds since 1970.
    pub copied_at: Option<i64>,
    /// When the topic was promoted, in milliseconds since 1970.
    pub promoted_at: Option<i64>,
    /// Why the topic has stopped, and how to go on.
    pub problem: Option<String>,
    /// The settings that have been changed here, and no longer follow the source.
    pub local_settings: Vec<String>,
    /// What the copy lacks, or may lack.
    pub warnings: Vec<String>,
}

/// Whether a topic is copied. Only a promoted one takes producers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum MirrorStatus {
    Mirroring,
    Stopped,
    Promoted,
}

impl TopicMirrorReport {
    /// Returns `None` if the topic was never mirrored.
    pub(crate) fn new(state: &State, topic: &Topic) -> Option<Self> {
        let mirror = state.mirror(topic.id)?;
        let status = match (mirror.promoted_ms, &mirror.problem) {
            (Some(_), _) => MirrorStatus::Promoted,
            (None, Some(_)) => MirrorStatus::Stopped,
            (None, None) => MirrorStatus::Mirroring,
        };
        let is_mirrored = status != MirrorStatus::Promoted;
        Some(Self {
            status,
            source_address: mirror.source.address.clone(),
            source_cluster_id: mirror.source.cluster_id.clone(),
            source_topic: mirror.source.topic_name.clone(),
            lag: if is_mirrored { state.mirror_lag(topic.id) } else { 0 },
            copied_at: state.mirror_positions(topic.id).map(|position| position.seen_ms).max(),
            promoted_at: mirror.promoted_ms,
            problem: mirror.problem.as_ref().map(|problem| problem.reason.clone()),
            local_settings: if is_mirrored { mirror.local_settings_in(&topic.config) } else { Vec::new() },
            warnings: state.mirror_warnings(topic.id),
        })
    }

    /// Leaves out what names the source or a setting, for someone who may not describe the topic's settings.
    pub(crate) fn hide_details(&mut self) {
        (self.source_address, self.source_cluster_id, self.source_topic) = Default::default();
        (self.problem, self.local_settings, self.warnings) = (None, Vec::new(), Vec::new());
    }
}

impl MirrorStatus {
    pub fn name(self) -> &'static str {
        match self {
            Self::Mirroring => "mirroring",
            Self::Stopped => "stopped",
            Self::Promoted => "promoted",
        }
    }
}
