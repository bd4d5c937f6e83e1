//! Searches a topic for the records of some keys, and makes the request that erases them.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use serde::Serialize;
use siltlog_metadata::erasures::{
    EraseKeys, ErasedKeyHash, MAX_HASHES_PER_ERASURE, MAX_RANGES_PER_ERASURE, PartitionRange,
};
use siltlog_metadata::{Offset, Partition, Request, State, Topic, TopicId, TopicRef};
use siltlog_reader::{KeyLookup, KeySearch, Progress, ReadError, Reader, UnsearchedRange};
use siltlog_records::KeySet;
use siltlog_records::decode::SchemaCatalog;
use siltlog_segment::{BatchError, PlacedBatch};
use utoipa::ToSchema;

use super::KeysToErase;
use super::ranges::coarsen;
use crate::{Admin, AdminError, ExecutionMode, PartitionImpact, Preview, PreviewError, RemovedRecords};

/// An erasure whose search has been made.
#[derive(Clone)]
pub struct ErasurePlan {
    request: EraseKeys,
    keys: Arc<KeySet>,
    catalog: SchemaCatalog,
    pub(crate) preview: Preview,
}

/// The keys are left out, so that no log can show them.
impl std::fmt::Debug for ErasurePlan {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("ErasurePlan").field("preview", &self.preview).finish_non_exhaustive()
    }
}

/// What an erasure does besides removing the records that its preview counts, and what it leaves.
#[derive(Debug, Default, Clone, Serialize, ToSchema)]
pub struct ErasureImpact {
    /// How many keys were given.
    pub keys: u64,
    /// The positions, from 1, of the keys that match no record in the log. They are erased all the same, because a
    /// table, an export or a backup may have them.
    pub unmatched_keys: Vec<u64>,
    /// The topic's tables, which lose the keys' rows.
    pub tables: Vec<String>,
    /// The ids of deleted topics of the same name. Nothing is erased from them.
    pub deleted_topics: Vec<String>,
    /// The tables of earlier topics of the same name. Nothing is erased from them.
    pub earlier_tables: Vec<String>,
    /// The topic is a mirror, or was until it was promoted. Nothing is erased from its source, and records that are
    /// copied from there later are not erased either.
    pub has_mirror_source: bool,
    /// Offsets that damage kept the search from reading. Their records are not counted, and a key that is given as JSON
    /// may be missed there, so repair the damage and erase the keys again.
    pub unsearched: Vec<UnsearchedOffsets>,
}

/// Offsets that could not be searched.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct UnsearchedOffsets {
    pub partition: u32,
    pub from_offset: i64,
    pub until_offset: i64,
    pub cause: String,
}

/// What the search has found in a leaf, or in a whole partition.
#[derive(Default)]
struct Matches {
    removed: RemovedRecords,
    /// One range for each leaf, from its first match to its last.
    ranges: Vec<Range<Offset>>,
    /// The indexes of the given keys that have matched.
    keys: BTreeSet<usize>,
    /// The hashes of the matching keys as they are stored, which is all that readers compare.
    hashes: BTreeSet<ErasedKeyHash>,
}

const PARALLEL_PARTITIONS: usize = 4;

impl Admin {
    /// Searches the topic once for all the keys. A key matches as it does in `consume --key`, with the schemas of
    /// `catalog`.
    pub async fn plan_erasure(
        &self,
        reader: &Reader,
        topic: TopicId,
        KeysToErase(keys): &KeysToErase,
        catalog: SchemaCatalog,
        on_progress: &(dyn Fn(Progress) + Sync),
    ) -> Result<ErasurePlan, PreviewError> {
        let state = self.manifest.sync().await.map_err(AdminError::from)?;
        let topic = state.topic(topic).ok_or(AdminError::NoSuchTopic(TopicRef::Id(topic)))?;
        let key_set = Arc::new(KeySet::new(keys, catalog.clone()));
        let mut hashes = BTreeSet::from_iter(key_set.texts().map(|key| ErasedKeyHash::of(topic.id, key)));
        let mut request = EraseKeys {
            topic: topic.id,
            key_hashes: ErasedKeyHash::pack(hashes.iter().copied()),
            keys: keys.len() as u64,
            searched_offsets: topic.partitions().map(|(_, partition)| partition.end_offset().0).collect(),
            has_other_registry: !catalog.is_built_in(),
            ..EraseKeys::default()
        };
        // A store that would refuse the erasure says so before the search, which may be long.
        self.submit_erasure(&state, &request, ExecutionMode::DryRun).await?;

        let lookup = key_set.lookup().expect("there is at least one key");
        on_progress(Progress::Began { job: "searching", total_bytes: Some(topic.retained_bytes()) });
        let searches = topic.partitions().map(|(index, partition)| {
            let all = Offset::ZERO..partition.end_offset();
            search(reader, (topic.id, index), partition, all, key_set.clone(), &lookup, on_progress)
        });
        let mut searches = futures_util::stream::iter(Vec::from_iter(searches)).buffered(PARALLEL_PARTITIONS);
        let (mut preview, mut impact) = (Preview::default(), ErasureImpact::new(&state, topic));
        let mut matched = BTreeSet::new();
        for (index, partition) in topic.partitions() {
            let (found, unsearched) = searches.try_next().await?.expect("each partition has a search");
            // Damaged offsets count as holding the keys. So their records stay hidden if the object is put back, and
            // the erasure is not finished until the compactor has read them.
            let ranges = found.ranges.iter().chain(unsearched.iter().map(|(offsets, _)| offsets));
            request.ranges.extend(ranges.filter(|offsets| !offsets.is_empty()).map(|offsets| PartitionRange {
                partition: index,
                from_offset: offsets.start.0,
                until_offset: offsets.end.0,
            }));
            impact.unsearched.extend(unsearched.into_iter().map(|(offsets, error)| UnsearchedOffsets {
                partition: index,
                from_offset: offsets.start.0,
                until_offset: offsets.end.0,
                cause: error.to_string(),
            }));
            matched.extend(found.keys);
            hashes.extend(found.hashes);
            if found.removed.records > 0 {
                preview.removed += found.removed;
                let unchanged = PartitionImpact::unchanged(topic, index, partition);
                preview.partitions.push(PartitionImpact { removed: found.removed, ..unchanged });
            }
        }
        // A key whose schema could not be fetched has matched nothing, although it may be one of those to erase.
        if let Some(failure) = catalog.failure() {
            return Err(AdminError::Unavailable(failure.to_string()).into());
        }
        if hashes.len() > MAX_HASHES_PER_ERASURE {
            let why = format!(
                "the keys are stored in {} forms, and one erasure takes at most {MAX_HASHES_PER_ERASURE}; divide them \
                 among several",
                hashes.len()
            );
            return Err(AdminError::InvalidErasure(why).into());
        }
        (request.key_hashes, request.records) = (ErasedKeyHash::pack(hashes), preview.removed.records);
        coarsen(&mut request, MAX_RANGES_PER_ERASURE);
        impact.keys = request.keys;
        impact.unmatched_keys = (0..keys.len()).filter(|at| !matched.contains(at)).map(|at| at as u64 + 1).collect();
        let preview = Preview { needs_confirmation: true, erasure: Some(impact), ..preview };
        Ok(ErasurePlan { request, keys: key_set.clone(), catalog, preview })
    }

    /// Commits the erasure. It also covers the records that the keys have had since the search.
    pub(crate) async fn erase(
        &self,
        reader: &Reader,
        plan: &ErasurePlan,
        mode: ExecutionMode,
    ) -> Result<(), AdminError> {
        self.submit_erasure(&*self.manifest.sync().await?, &plan.request, mode).await?;
        if mode == ExecutionMode::DryRun {
            return Ok(());
        }
        self.erase_late_forms(reader, plan).await.map_err(|error| {
            AdminError::OutcomeUnknown(format!(
                "the newest records may not be erased, so erase the keys again: {error}"
            ))
        })
    }

    /// Searches the records that came between the search and the commit. A key that has a schema may be stored there in
    /// a form that the search did not meet, and readers compare only stored forms. A further erasure takes those.
    async fn erase_late_forms(&self, reader: &Reader, plan: &ErasurePlan) -> Result<(), PreviewError> {
        let (state, id) = (self.manifest.sync().await.map_err(AdminError::from)?, plan.request.topic);
        let Some((topic, erasures)) = state.any_topic(id).zip(state.erasures(id)) else { return Ok(()) };
        let (lookup, erasure) = (plan.keys.lookup().expect("there is at least one key"), erasures.last());
        let mut request =
            EraseKeys { topic: id, searched_offsets: erasure.end_offsets.clone(), ..EraseKeys::default() };
        let mut late = Matches::default();
        for (index, partition) in topic.partitions() {
            let searched = plan.request.searched_offsets.get(index as usize).copied().unwrap_or(0);
            let offsets = Offset(searched)..erasure.end_offset(index);
            if offsets.is_empty() {
                continue;
            }
            let (found, unsearched) =
                search(reader, (id, index), partition, offsets.clone(), plan.keys.clone(), &lookup, &|_| {}).await?;
            if let Some((_, damage)) = unsearched.into_iter().next() {
                return Err(damage.into());
            }
            if !found.ranges.is_empty() {
                request.searched_offsets[index as usize] = offsets.start.0;
            }
            late.add(found);
        }
        if let Some(failure) = plan.catalog.failure() {
            return Err(ReadError::Unavailable(failure.to_string()).into());
        }
        if late.hashes.is_empty() {
            return Ok(());
        }
        (request.keys, request.records) = (late.keys.len() as u64, late.removed.records);
        request.key_hashes = ErasedKeyHash::pack(late.hashes);
        Ok(self.submit_erasure(&state, &request, ExecutionMode::Commit).await?)
    }

    async fn submit_erasure(&self, head: &State, request: &EraseKeys, mode: ExecutionMode) -> Result<(), AdminError> {
        let to_error = |refusal| AdminError::from_topic_refusal(refusal, &TopicRef::Id(request.topic));
        self.run(head, Request::EraseKeys(request.clone()), mode, to_error).await
    }
}

async fn search(
    reader: &Reader,
    (topic, index): (TopicId, u32),
    partition: &Partition,
    offsets: Range<Offset>,
    keys: Arc<KeySet>,
    lookup: &KeyLookup,
    on_progress: &(dyn Fn(Progress) + Sync),
) -> Result<(Matches, Vec<UnsearchedRange>), ReadError> {
    let start_offset = partition.start_offset();
    let examine =
        move |batches: &[PlacedBatch], offsets| Matches::in_leaf(topic, &keys, batches, offsets, start_offset);
    let (search, mut all) = (KeySearch { lookup, examine: Arc::new(examine), on_progress }, Matches::default());
    let unsearched = reader.search_keys((topic, index), partition, offsets, &search, |found| all.add(found)).await?;
    Ok((all, unsearched))
}

impl Matches {
    fn in_leaf(
        topic: TopicId,
        keys: &KeySet,
        batches: &[PlacedBatch],
        offsets: Range<Offset>,
        start_offset: Offset,
    ) -> Result<Self, BatchError> {
        let (mut found, mut matcher) = (Self::default(), keys.matcher());
        for placed in batches {
            placed.for_each(|offset, record| {
                let Some(key) = record.key.filter(|_| offsets.contains(&offset)) else { return };
                let mut matching = matcher.matches(record).peekable();
                if matching.peek().is_none() {
                    return;
                }
                found.hashes.insert(ErasedKeyHash::of(topic, key));
                match found.ranges.last_mut() {
                    Some(range) => range.end = offset + 1,
                    None => found.ranges.push(offset..offset + 1),
                }
                // A trimmed record is not counted. It is in the range, though, since a fetch sends its whole batch.
                if offset >= start_offset {
                    let newest_timestamp = Some(record.timestamp_ms).filter(|ms| *ms >= 0);
                    found.removed += RemovedRecords { records: 1, newest_timestamp, ..RemovedRecords::default() };
                    found.keys.extend(matching);
                }
            })?;
        }
        Ok(found)
    }

    fn add(&mut self, other: Self) {
        self.removed += other.removed;
        self.ranges.extend(other.ranges);
        self.keys.extend(other.keys);
        self.hashes.extend(other.hashes);
    }
}

impl ErasureImpact {
    /// All that follows from the state alone.
    fn new(state: &State, topic: &Topic) -> Self {
        let table_names = |is_own: bool| {
            let named = state.tables().filter(|table| *table.topic_name == *topic.name);
            let tables = named.filter(|table| (table.definition.topic == topic.id) == is_own);
            BTreeSet::from_iter(tables.map(|table| table.definition.name.clone())).into_iter().collect()
        };
        let deleted = state.deleted_topics().filter(|deleted| deleted.name == topic.name);
        Self {
            tables: table_names(true),
            earlier_tables: table_names(false),
            deleted_topics: deleted.map(|deleted| deleted.id.to_string()).collect(),
            has_mirror_source: state.mirror(topic.id).is_some(),
            ..Self::default()
        }
    }
}
