//! What a compactor remembers between rounds, to spare itself reads and not to trip twice over one fault. Nothing that
//! it does is less safe for having forgotten.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::{Extent, FormatLevel, Partition, StorageClass, TopicConfig};
use siltlog_reader::{BlockKey, Dated, ReadError};
use tokio::time::Instant;

use crate::full::Shortage;
use crate::{CompactError, Compactor, Part};

#[derive(Default)]
pub(crate) struct Notes {
    /// When the notes were begun.
    pub since: Option<Instant>,
    /// Whether the bucket has been listed since then, for orphans and for dead bytes.
    pub has_surveyed: bool,
    /// Something was left for another round, which must begin at the head.
    pub needs_round: bool,
    /// Times in the future have outlasted an attempt to bring them back at this format level.
    pub cannot_clamp_at: Option<FormatLevel>,
    /// The compactor is freeing space in a full store, so what is dead gets no grace.
    pub is_full: bool,
    /// Set when the store is full and nothing more could be freed.
    pub shortage: Option<Shortage>,
    /// Objects that could not be read. A rival may just have replaced and deleted them.
    suspects: BTreeSet<String>,
    /// Suspects from before the state was last confirmed. If that state leads to one again, it is damaged.
    accused: BTreeSet<String>,
    damaged: BTreeSet<Object>,
    pub refused_classes: BTreeSet<StorageClass>,
    pub problems: BTreeSet<String>,
    /// Partitions whose dirty ratio need not be worked out before a time, while their settings stay the same. Key
    /// compaction stays away altogether from those that rest for ever, which are damaged.
    pub resting: BTreeMap<Part, (Arc<TopicConfig>, i64)>,
    /// For each partition with a limit in bytes: that limit, the bytes produced, and the start that they called for.
    pub sized: BTreeMap<Part, (u64, u64, i64)>,
    first_batches: BTreeMap<(Part, Edge), (i64, BlockKey, Option<Dated>)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Edge {
    Start,
    Dirty,
}

const LIFETIME: Duration = Duration::from_secs(3600);

impl Notes {
    /// Starts afresh now and then, so that whatever has been mended or left behind meanwhile is seen.
    pub fn expire(&mut self) {
        if self.since.is_none_or(|since| since.elapsed() >= LIFETIME) {
            *self = Self { since: Some(Instant::now()), ..Self::default() };
        }
    }

    pub fn confirmed_head(&mut self) {
        self.accused.append(&mut self.suspects);
    }
}

impl Compactor {
    /// Notes an object that could not be read, so that the round can go on without it. Returns whether it is known to
    /// be damaged. Any other error ends the round.
    pub(crate) fn blame(&self, error: ReadError) -> Result<bool, CompactError> {
        let ReadError::Damaged { key, .. } = &error else { return Err(error.into()) };
        let mut notes = self.notes.lock();
        let is_certain = notes.accused.contains(key);
        if is_certain {
            notes.damaged.extend(Object::parse(key));
            notes.problems.insert(error.to_string());
        } else {
            notes.suspects.insert(key.clone());
            notes.needs_round = true;
        }
        Ok(is_certain)
    }

    pub(crate) fn is_damaged(&self, extent: &Extent) -> bool {
        self.notes.lock().damaged.contains(&Object::of(&extent.block))
    }

    /// The batch that holds `offset` or follows it.
    pub(crate) async fn first_batch(
        &self,
        (part, edge): (Part, Edge),
        partition: &Partition,
        offset: i64,
    ) -> Result<Option<Dated>, ReadError> {
        let Some(extent) = partition.extents_from(offset).next() else { return Ok(None) };
        let block = BlockKey::from(&*extent.block);
        let known = self.notes.lock().first_batches.get(&(part, edge)).copied();
        if let Some((_, _, first)) = known.filter(|known| (known.0, known.1) == (offset, block)) {
            return Ok(first);
        }
        let first = self.reader.first_batch_since(partition, offset, i64::MIN).await?;
        // The time of a batch that a wrong clock has dated changes as more is known of it.
        if !self.is_future(extent.written_ms) {
            self.notes.lock().first_batches.insert((part, edge), (offset, block, first));
        }
        Ok(first)
    }
}
