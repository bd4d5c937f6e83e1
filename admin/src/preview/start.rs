//! Counts what is removed when retention or a trim moves a partition's start, and what a group skips when its offset
//! moves.

use siltlog_metadata::groups::{Group, Holds, Position};
use siltlog_metadata::tables::Table;
use siltlog_metadata::{Cut, Offset, Partition, State, Topic, TopicConfig, TopicIdPartition};
use siltlog_reader::{ReadError, Reader};

use super::report::PartitionPreview;

/// A preview also warns of the unread records that retention removes within this time, since it is hardly enough to
/// bring a stopped consumer back.
pub const SOON_MS: i64 = 10 * 60 * 1000;

/// One partition, together with the state in which its groups' offsets are looked up.
#[derive(Clone, Copy)]
pub(super) struct PartitionView<'a> {
    pub reader: &'a Reader,
    pub state: &'a State,
    pub topic: &'a Topic,
    pub index: u32,
    pub partition: &'a Partition,
}

/// The rules by which a compactor would move the starts of a topic's partitions.
#[derive(Clone, Copy)]
pub(super) struct Retention<'a> {
    pub config: &'a TopicConfig,
    pub holds: &'a Holds<'a>,
    pub now_ms: i64,
}

impl<'a> PartitionView<'a> {
    pub fn all(reader: &'a Reader, state: &'a State, topic: &'a Topic) -> Vec<Self> {
        topic.partitions().map(|(index, partition)| Self { reader, state, topic, index, partition }).collect()
    }

    pub fn topic_partition(self) -> TopicIdPartition {
        TopicIdPartition { topic: self.topic.id, partition: self.index }
    }

    pub fn unchanged(self) -> PartitionPreview {
        PartitionPreview::new(self.topic, self.index, self.partition)
    }

    /// Each table of the topic, with its first unread offset that is not before `start_offset`.
    pub fn tables(self, start_offset: Offset) -> Vec<(&'a Table, Offset)> {
        let tables = self.state.tables_of(self.topic.id);
        tables.map(|table| (table, table.next_offset(self.index).max(start_offset))).collect()
    }

    /// Previews the deletion of the topic, which its tables can go on reading until it is purged.
    pub async fn deleted(self, purge: bool) -> Result<PartitionPreview, ReadError> {
        let mut preview = self.trimmed(self.partition.end_offset(), Offset::ZERO).await?;
        for impact in preview.tables.values_mut() {
            let unread = std::mem::take(&mut impact.held_records);
            *(if purge { &mut impact.missed_records } else { &mut impact.pending_records }) = unread;
        }
        Ok(preview)
    }

    /// Previews moving the partition's start to `offset`. Only the records from `waits_from` on wait for tables.
    async fn trimmed(self, offset: Offset, waits_from: Offset) -> Result<PartitionPreview, ReadError> {
        let Self { reader, partition, .. } = self;
        let (mut preview, offsets) = (self.unchanged(), partition.start_offset()..offset.max(partition.start_offset()));
        preview.impact.new_start_offset = offsets.end;
        preview.impact.removed.records = reader.count_records(partition, offsets.clone()).await?;
        if preview.impact.removed.records > 0 {
            preview.impact.removed.newest_timestamp = reader.newest_timestamp_in(partition, offsets.clone()).await?;
        }
        for (group, unread) in Vec::from_iter(self.state.unread(self.topic_partition(), offsets.end)) {
            preview.group(&group.name).lost_records = reader.count_records(partition, unread).await?;
        }
        for (table, unread_from) in self.tables(offsets.start).into_iter().filter(|(_, from)| *from < offsets.end) {
            let held_from = waits_from.clamp(unread_from, offsets.end);
            preview.table(table).missed_records = reader.count_records(partition, unread_from..held_from).await?;
            preview.table(table).held_records = reader.count_records(partition, held_from..offsets.end).await?;
        }
        Ok(preview)
    }

    /// Previews a trim to `offset`, after which retention removes the old batches that waited behind the trimmed ones.
    pub async fn trimmed_then_retained(
        self,
        offset: Offset,
        retention: Retention<'_>,
    ) -> Result<PartitionPreview, ReadError> {
        let mut until_offset = offset;
        // What retention would remove without the trim is not an effect of the trim.
        if offset > self.retained_start(retention).await? {
            until_offset = self.cut_from(offset, retention).await?.0.before();
        }
        let mut preview = self.trimmed(until_offset, offset).await?;
        preview.impact.removed.unblocked_records =
            self.reader.count_records(self.partition, offset..until_offset).await?;
        Ok(preview)
    }

    /// The partition's start offset once retention has removed all that is due and that holds allow.
    pub async fn retained_start(self, retention: Retention<'_>) -> Result<Offset, ReadError> {
        Ok(self.cut_from(self.partition.start_offset(), retention).await?.0.before())
    }

    /// Returns the cut that retention ends up making from `start_offset`, and the offset that its last pass would have
    /// cut at without holds. A pass that removes a young batch lets the next one remove the old batches behind it, so
    /// this repeats until a pass would remove nothing.
    async fn cut_from(self, mut start_offset: Offset, retention: Retention<'_>) -> Result<(Cut, Offset), ReadError> {
        let (Self { reader, partition, index, .. }, Retention { config, holds, now_ms }) = (self, retention);
        loop {
            let wanted = reader.retained_from(partition, start_offset, config, now_ms, 0).await?;
            let cut =
                reader.apply_holds((index, wanted).into(), holds, partition, start_offset, config, now_ms).await?;
            if cut.before() == start_offset {
                return Ok((cut, wanted));
            }
            start_offset = cut.before();
        }
    }

    /// Previews a compactor applying all the retention that is due, and counts what holds keep from it.
    pub async fn retained(self, retention: Retention<'_>) -> Result<PartitionPreview, ReadError> {
        let (cut, mut wanted) = self.cut_from(self.partition.start_offset(), retention).await?;
        if wanted != cut.before() {
            // Without the holds, that pass would let the next one remove the old batches behind it, so those are held
            // too.
            wanted = self.reader.retained_from(self.partition, wanted, retention.config, retention.now_ms, 0).await?;
        }
        let mut preview = self.trimmed(cut.before(), Offset::ZERO).await?;
        preview.held_bytes = self.batch_bytes(cut.before(), wanted).await?;
        for (group, unread) in Vec::from_iter(self.state.unread(self.topic_partition(), wanted)) {
            let held = cut.before().max(unread.start)..unread.end;
            preview.group(&group.name).held_records = self.reader.count_records(self.partition, held).await?;
        }
        for (group, hold_ms, unread_from) in Vec::from_iter(retention.holds.on(self.index)) {
            let overdue = cut.overdue.iter().filter(|overdue| overdue.by_ms == hold_ms);
            let kept_from = overdue.map(|overdue| overdue.before()).fold(unread_from.max(cut.before()), Offset::max);
            preview.group(&group.name).held_bytes = self.batch_bytes(kept_from, wanted).await?;
        }
        Ok(preview)
    }

    /// Adds what groups lose within [`SOON_MS`], beyond what `preview` already counts.
    pub async fn add_soon_lost(self, preview: &mut PartitionPreview, now: Retention<'_>) -> Result<(), ReadError> {
        let soon_start = self.retained_start(Retention { now_ms: now.now_ms + SOON_MS, ..now }).await?;
        for (group, unread) in Vec::from_iter(self.state.unread(self.topic_partition(), soon_start)) {
            let later = unread.start.max(preview.impact.new_start_offset)..unread.end;
            preview.group(&group.name).soon_lost_records = self.reader.count_records(self.partition, later).await?;
        }
        Ok(())
    }

    /// Adds what the group `name` skips as it changes from `before` to what it is in this view's state.
    pub async fn add_skipped(
        self,
        preview: &mut PartitionPreview,
        name: &str,
        before: Option<&Group>,
    ) -> Result<(), ReadError> {
        let Self { reader, partition, .. } = self;
        let committed = |group: Option<&Group>| group?.position(self.topic_partition()).and_then(Position::offset);
        let after = self.state.group(name);
        let from_offset = match (committed(before), committed(after)) {
            // A group that is deleted gives up the partitions that it has yet to commit in, too.
            (None, None) => {
                before.filter(|_| after.is_none()).and_then(|group| group.unread_from(self.topic_partition()))
            }
            // A group with no commit has read nothing.
            (from_offset, _) => from_offset.or(Some(Offset::ZERO)),
        };
        let Some(from_offset) = from_offset else { return Ok(()) };
        // A consumer that finds no commit starts at the end by default.
        let until_offset = committed(after).unwrap_or(Offset::MAX);
        let offsets = from_offset.max(partition.start_offset())..until_offset.min(partition.stable_offset());
        let impact = preview.group(name);
        impact.skipped_records = reader.count_records(partition, offsets.clone()).await?;
        if impact.skipped_records > 0 {
            impact.newest_skipped_timestamp = reader.newest_timestamp_in(partition, offsets).await?;
        }
        Ok(())
    }

    async fn batch_bytes(self, from_offset: Offset, until_offset: Offset) -> Result<u64, ReadError> {
        if from_offset >= until_offset {
            return Ok(0);
        }
        let bytes_from = async |offset| self.reader.batch_bytes_from(self.partition, offset).await;
        Ok(bytes_from(from_offset).await? - bytes_from(until_offset).await?)
    }
}
