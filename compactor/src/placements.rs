//! Finds what an index still has of particular objects, without going through all of it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::{Contents, Offset, OwnedExtent, Sealed, State};
use siltlog_reader::{PartitionExtent, ReadError, read_contents};

use crate::baseline::unless_damaged;
use crate::index_diff::{PARALLEL_PARTITIONS, partition_ids};
use crate::{CompactError, Compactor, PartitionId};

/// The offsets for which some sealed segments were written. An extent that points into one of them can lie nowhere
/// else, since a record's offset never changes.
#[derive(Default)]
pub(crate) struct Placements {
    segments: BTreeSet<Object>,
    offsets: BTreeMap<PartitionId, Vec<Range<Offset>>>,
}

/// How many segments are looked up at once.
pub(crate) const PARALLEL_SEGMENTS: usize = 8;

impl Placements {
    fn extend(&mut self, other: Self) {
        self.segments.extend(other.segments);
        other.offsets.into_iter().for_each(|(id, offsets)| self.offsets.entry(id).or_default().extend(offsets));
    }
}

impl Compactor {
    /// Finds the extents of `state` that point into these sealed segments. It walks the whole index only if a table of
    /// contents or a page cannot be read, and then leaves out what is below such a page.
    pub(crate) async fn extents_of<'a>(
        &self,
        state: &'a State,
        segments: BTreeMap<Object, Arc<Sealed>>,
    ) -> Result<Vec<PartitionExtent<'a>>, CompactError> {
        let look_up = async {
            let read = |(object, sealed)| self.placements(object, sealed);
            let mut reads = futures_util::stream::iter(segments.clone()).map(read).buffered(PARALLEL_SEGMENTS);
            let mut placements = Placements::default();
            while let Some(more) = reads.try_next().await? {
                placements.extend(more);
            }
            self.extents_at(state, &placements).await
        };
        match unless_damaged(look_up.await)? {
            Some(extents) => Ok(extents),
            None => Ok(self.extents_in(state, |object| segments.contains_key(&object)).await.0),
        }
    }

    /// Reads a sealed segment's table of contents, and checks that it lists every batch.
    pub(crate) async fn checked_contents(&self, segment: Object, sealed: &Sealed) -> Result<Contents, ReadError> {
        let key = segment.key();
        let contents = read_contents(self.manifest.store(), &key, sealed.size_bytes).await?;
        // If the table left an extent out, the segment could be deleted while that extent was live.
        let listed_bytes = contents.extents.iter().map(|owned| owned.extent.batch_bytes).fold(0, u64::saturating_add);
        if listed_bytes != sealed.batch_bytes {
            return Err(ReadError::Damaged { key, why: "its table of contents disagrees with the index".into() });
        }
        Ok(contents)
    }

    /// Reads a sealed segment's placements from its table of contents.
    pub(crate) async fn placements(&self, segment: Object, sealed: Arc<Sealed>) -> Result<Placements, ReadError> {
        let contents = self.checked_contents(segment, &sealed).await?;
        let mut offsets = BTreeMap::<PartitionId, Vec<_>>::new();
        for OwnedExtent { topic, partition, extent, .. } in contents.extents {
            let end_offset = Offset(extent.base_offset.saturating_add_unsigned(extent.offset_count));
            offsets.entry((topic, partition)).or_default().push(extent.base_offset()..end_offset);
        }
        Ok(Placements { segments: [segment].into(), offsets })
    }

    /// Finds the extents of `state` that point into the segments. Their ordinals are good only for telling which of
    /// them are neighbours.
    pub(crate) async fn extents_at<'a>(
        &self,
        state: &'a State,
        placements: &Placements,
    ) -> Result<Vec<PartitionExtent<'a>>, ReadError> {
        let look_up = |partition_id| self.partition_extents_at(state, partition_id, placements);
        let partition_ids = Vec::from_iter(placements.offsets.keys().copied());
        futures_util::stream::iter(partition_ids).map(look_up).buffered(PARALLEL_PARTITIONS).try_concat().await
    }

    async fn partition_extents_at<'a>(
        &self,
        state: &'a State,
        partition_id: PartitionId,
        placements: &Placements,
    ) -> Result<Vec<PartitionExtent<'a>>, ReadError> {
        let (topic, partition_index) = (state.any_topic(partition_id.0), partition_id.1);
        let Some((topic, partition)) = topic.zip(topic.and_then(|topic| topic.partition(partition_index))) else {
            return Ok(Vec::new());
        };
        let mut ranges = placements.offsets[&partition_id].clone();
        ranges.sort_unstable_by_key(|range| range.start);
        let (mut walk, mut ranges) = (self.reader.walk(partition, ranges[0].start), &ranges[..]);
        let (mut found, mut ordinal) = (Vec::new(), 0);
        while let Some(extent) = walk.next() {
            ranges = &ranges[ranges.iter().take_while(|range| range.end <= extent.offsets.start).count()..];
            let Some(next_range) = ranges.first() else { break };
            if extent.is_page() && next_range.start < extent.offsets.end {
                walk.enter(&extent).await?;
                continue;
            }
            if placements.segments.contains(&Object::of(&extent.block)) {
                found.push(PartitionExtent { topic, partition_index, partition, ordinal, extent });
            }
            ordinal += 1;
        }
        Ok(found)
    }

    /// Finds which of `pages` the state refers to. The lowest lists are nearly all of the index, and it reads none of
    /// them, since they point at no page.
    pub(crate) async fn referenced_pages(
        &self,
        state: &State,
        pages: &BTreeSet<Object>,
    ) -> Result<BTreeSet<Object>, ReadError> {
        let found = Mutex::new(BTreeSet::new());
        let search = |partition_id| self.find_pages(state, partition_id, pages, &found);
        let searches = futures_util::stream::iter(partition_ids(state)).map(search);
        searches.buffer_unordered(PARALLEL_PARTITIONS).try_collect::<()>().await?;
        Ok(found.into_inner())
    }

    async fn find_pages(
        &self,
        state: &State,
        (topic, index): PartitionId,
        pages: &BTreeSet<Object>,
        found: &Mutex<BTreeSet<Object>>,
    ) -> Result<(), ReadError> {
        let partition = state.any_partition(topic, index).expect("it was listed from this state");
        let mut walk = self.reader.walk(partition, Offset::ZERO);
        while let Some(extent) = walk.next().filter(|_| found.lock().len() < pages.len()) {
            found.lock().extend(pages.get(&Object::of(&extent.block)));
            if extent.height > 2 {
                walk.enter(&extent).await?;
            }
        }
        Ok(())
    }
}
