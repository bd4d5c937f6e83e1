//! Makes a new store from a point.
//!
//! A marker comes first, and keeps the location from opening or getting a new log. The objects follow. The location
//! becomes a store at one instant, when its first checkpoint is created.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use futures_util::StreamExt;
use siltlog_manifest::chain::Chain;
use siltlog_manifest::chain::keys::{self, BACKUP_MARKER, Object, RESTORE_MARKER};
use siltlog_metadata::tables::Table;
use siltlog_metadata::{BlockLocation, ClusterId, Offset, State, StorageClass};
use siltlog_store::{Store, StoreErrorKind};

use crate::catalog::create_or_read;
use crate::copy::{Copier, abandon_uploads, for_each_object};
use crate::marker::{Claim, claim};
use crate::references::{ReferencedObject, referenced_objects};
use crate::{Backup, BackupError, CopyOptions, Point};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RestoreMode {
    Finish,
    /// The objects are copied and the restore is left unfinished, so that a later one has only the rest to copy.
    Prepare,
}

/// What a restore has done.
#[derive(Debug, Default, Clone)]
pub struct RestoreReport {
    /// The id of the new cluster, unless the restore was only prepared.
    pub cluster: Option<ClusterId>,
    pub copied_objects: u64,
    pub copied_bytes: u64,
    /// The point's tables, each with whether it may have had rows whose records the log no longer has.
    pub tables: Vec<(Table, bool)>,
}

impl Backup {
    /// Restores `point` to a location that is empty, or that has an unfinished restore of any point of this cluster.
    pub async fn restore(
        &self,
        point: &Point,
        (to, mode): (&Store, RestoreMode),
        options: &CopyOptions,
    ) -> Result<RestoreReport, BackupError> {
        let (contents, chain) = (self.read_point(point).await?, Chain::new(to.clone()));
        let tables = contents.state.tables().map(|table| (table.clone(), has_outlived_records(&contents.state, table)));
        let mut report = RestoreReport { tables: tables.collect(), ..RestoreReport::default() };
        claim_for_restore(to, point.cluster).await?;
        if !to.list(keys::CHECKPOINTS, "").await?.is_empty() {
            report.cluster = finish(&chain, point).await?;
            return Ok(report);
        }
        let mut present = BTreeMap::new();
        for folder in [keys::SEGMENTS, keys::PAGES] {
            let listed = to.list_objects(folder).await?.into_iter();
            present.extend(listed.filter_map(|listed| Some((Object::parse(&listed.key)?, listed.size_bytes))));
        }
        let manifest = self.manifest(&contents);
        let mut objects = referenced_objects(&manifest, &contents.state, options).await?;
        let needed =
            BTreeSet::from_iter(objects.iter().flat_map(|referenced| restored_objects(referenced).into_keys()));
        objects.retain(|referenced| {
            let is_absent =
                |(object, bytes): (Object, Range<u64>)| present.get(&object) < Some(&(bytes.end - bytes.start));
            restored_objects(referenced).into_iter().any(is_absent)
        });
        options.begin("restoring", Some(objects.iter().map(ReferencedObject::least_bytes).sum()));
        let copier = Copier::new(manifest.store(), options);
        let mut outcomes = for_each_object(objects.len(), |at| restore_object(&copier, &objects[at], to));
        while let Some((_, outcome)) = outcomes.next().await {
            report.copied_bytes += outcome?;
            report.copied_objects += 1;
        }
        if mode == RestoreMode::Prepare {
            return Ok(report);
        }
        // A restore that was killed may not have synced the folders of its last objects.
        for object in needed.first().into_iter().chain(needed.last()) {
            to.ensure_durable(&object.key()).await?;
        }
        // The collector takes an object from an epoch after its own as a sign of a lost manifest, and stops.
        let latest_epoch = present.keys().filter_map(|object| object.epoch()).max().unwrap_or_default();
        let (host, key) = (to.host(), keys::checkpoint(0));
        let state = contents.state.as_new_cluster(ClusterId::from_random(host.random()), latest_epoch, host.now_ms());
        let checkpoint = chain.encode_state(state).await;
        to.upload(&keys::retired(0), &[]).await?;
        // Another restore may have finished first, so long ago that its checkpoint has been collected.
        if create_or_read(to, &key, &checkpoint).await? == checkpoint && !chain.is_retired(1).await? {
            let unneeded = present.into_keys().filter(|object| !needed.contains(object));
            to.delete(&Vec::from_iter(unneeded.map(Object::key))).await?;
        }
        report.cluster = finish(&chain, point).await?;
        Ok(report)
    }
}

async fn claim_for_restore(to: &Store, cluster: ClusterId) -> Result<(), BackupError> {
    let why = match claim(to, RESTORE_MARKER, cluster).await? {
        Claim::Granted => return Ok(()),
        Claim::Taken => "has an unfinished restore of another cluster".into(),
        Claim::NotEmpty(_) if to.exists(BACKUP_MARKER).await? => "is a backup".into(),
        Claim::NotEmpty(key) => format!("is not empty: it has {key}"),
    };
    Err(BackupError::Refused(format!("{} {why}; restore to a new or empty --store", to.url())))
}

/// Does what is left once the location is a store, and returns its cluster id. It fails if another point was restored.
async fn finish(chain: &Chain, point: &Point) -> Result<Option<ClusterId>, BackupError> {
    let (store, state) = (chain.store(), chain.read_state(&keys::checkpoint(0), 0).await?);
    if let Some(state) = &state {
        chain.write_state(&keys::spare(0), state.clone()).await?;
    }
    abandon_uploads(store, |key| Object::parse(key).is_some()).await?;
    store.delete(&[RESTORE_MARKER.into()]).await?;
    match state.filter(|state| state.last_commit() == point.last_commit) {
        Some(state) => Ok(state.cluster()),
        None => Err(BackupError::Refused(format!(
            "another restore has already made {} a store; restore to a new or empty --store",
            store.url()
        ))),
    }
}

/// The objects of the new store that are made from `referenced`, each with the bytes of it that are needed. A commit
/// gives a fresh segment for each of its inline segments, since the new store has none of the old commits.
fn restored_objects(referenced: &ReferencedObject) -> BTreeMap<Object, Range<u64>> {
    let mut objects = BTreeMap::<Object, Range<u64>>::new();
    for block in &referenced.blocks {
        let BlockLocation::Commit { position, .. } = block.location else {
            return BTreeMap::from([(referenced.object, 0..referenced.least_bytes())]);
        };
        let segment = Object::Segment { epoch: State::EPOCH_OF_INLINE_SEGMENTS, id: block.segment };
        let bytes = objects.entry(segment).or_insert(position..position);
        bytes.end = bytes.end.max(keys::block_range(block).end);
    }
    objects
}

/// Returns the number of bytes that it has read.
async fn restore_object(copier: &Copier<'_>, referenced: &ReferencedObject, to: &Store) -> Result<u64, BackupError> {
    if !matches!(referenced.object, Object::Commit(_)) {
        return copy_to_store(copier, referenced, to).await;
    }
    let (commit, _memory) = copier.read_whole(referenced).await?;
    for (segment, bytes) in restored_objects(referenced) {
        to.upload(&segment.key(), &[commit.slice(bytes.start as usize..bytes.end as usize)]).await?;
    }
    Ok(commit.len() as u64)
}

/// Copies an object to its own key, in its storage class if the store has that.
pub(crate) async fn copy_to_store(
    copier: &Copier<'_>,
    referenced: &ReferencedObject,
    to: &Store,
) -> Result<u64, BackupError> {
    let class = referenced.sealed().map(|sealed| sealed.class);
    let class = class.filter(|class| *class != StorageClass::Standard && !to.is_directory()).map(StorageClass::name);
    let key = referenced.object.key();
    match copier.copy(referenced, (to, &key), class).await {
        Err(BackupError::Store(error)) if error.kind == StoreErrorKind::NoSuchClass => {
            copier.copy(referenced, (to, &key), None).await
        }
        outcome => outcome,
    }
}

/// Whether a table that is built again from `state` may have fewer rows than it had.
fn has_outlived_records(state: &State, table: &Table) -> bool {
    let Some(topic) = state.any_topic(table.definition.topic) else { return table.progress.rows > 0 };
    table.progress.rows > 0
        && topic.partitions().any(|(_, partition)| {
            // Key compaction removes no record that has the latest value of its key.
            partition.start_offset() > Offset::ZERO
                || (partition.gaps_until() > Offset::ZERO && !table.definition.is_upsert)
        })
}
