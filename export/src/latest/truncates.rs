//! Decides which change events come before their table's last TRUNCATE.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use siltlog_metadata::Offset;
use siltlog_records::decode::change::SourcePosition;

/// The last TRUNCATE of each source table. An upsert table stores this, so its serialized names must never change.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Truncates(BTreeMap<String, EventPlace>);

/// Where an event is in the database's history and in the topic.
///
/// The database's order comes first. It is the same for every partition, and for the events that a connector sends a
/// second time after a restart.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct EventPlace {
    pub position: SourcePosition,
    pub timestamp_ms: i64,
    pub partition: u32,
    pub offset: Offset,
}

impl EventPlace {
    pub fn is_before(self, other: Self) -> bool {
        self.position.compare(other.position).then(self.in_topic().cmp(&other.in_topic())).is_lt()
    }

    pub fn in_topic(self) -> (i64, u32, Offset) {
        (self.timestamp_ms, self.partition, self.offset)
    }
}

impl Truncates {
    pub fn add(&mut self, table: String, place: EventPlace) {
        self.0
            .entry(table)
            .and_modify(|last| *last = if last.is_before(place) { place } else { *last })
            .or_insert(place);
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(table, place)| self.add(table, place));
    }

    /// Whether the row that an event wrote at `place` has been truncated since.
    pub fn deletes(&self, table: &str, place: EventPlace) -> bool {
        self.0.get(table).is_some_and(|truncate| place.is_before(*truncate))
    }
}
