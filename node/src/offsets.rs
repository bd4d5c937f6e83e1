//! Looks up offsets by time, within what the consumer's isolation level lets it read.

use siltlog_metadata::{State, TopicRef};
use siltlog_reader::{Isolation, ReadError, TimeQuery, TimestampAndOffset};

use crate::node::Node;

impl Node {
    /// Finds the record that `query` asks for. Under [`Isolation::Committed`], a record at or past the partition's
    /// stable offset in `state` is not found, because a consumer that began there could skip an open transaction's
    /// records.
    pub async fn find_visible_by_time(
        &self,
        state: &State,
        topic: &TopicRef,
        index: u32,
        query: TimeQuery,
        isolation: Isolation,
    ) -> Result<Option<TimestampAndOffset>, ReadError> {
        let found = self.reader.find_by_time(state, topic, index, query).await?;
        let partition = state.find(topic).and_then(|topic| topic.partition(index));
        let is_stable =
            |found: &TimestampAndOffset| partition.is_some_and(|partition| found.offset < partition.stable_offset());
        Ok(found.filter(|found| isolation == Isolation::Uncommitted || is_stable(found)))
    }
}
