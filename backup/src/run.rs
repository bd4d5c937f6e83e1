//! One run of `siltlog backup`, which adds a point.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::StreamExt;
use siltlog_manifest::Manifest;
use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::backups::FinishedBackup;
use siltlog_metadata::{FormatLevel, State};
use siltlog_store::Backoff;

use crate::copy::{Copier, for_each_object};
use crate::pin::Pin;
use crate::references::{ReferencedObject, referenced_objects};
use crate::{Backup, BackupError, Catalog, CopyKey, CopyOptions, KeepPolicy, Point, PointContents, StoredCopy, keys};

/// Backs one store up to one destination.
pub struct BackupRun {
    source: Manifest,
    backup: Backup,
    options: BackupOptions,
    pin: Option<Pin>,
}

pub struct BackupOptions {
    /// The URL under which the store lists the destination. With `None` nothing is written to the store, and so there
    /// is no pin. The same holds for a store at format level 1.
    pub listed_as: Option<String>,
    pub keep: KeepPolicy,
    pub copy: CopyOptions,
}

/// What a run has done.
#[derive(Debug, Default, Clone)]
pub struct BackupReport {
    pub point: Point,
    pub copied_objects: u64,
    pub copied_bytes: u64,
    pub kept_points: u64,
    pub dropped_points: u64,
    /// How many points have been written again, without erased records.
    pub rewritten_points: u64,
    /// Names each older point from which damage has kept erased records from being removed.
    pub unerased_points: Vec<String>,
    pub deleted_bytes: u64,
    /// What has gone wrong without making the new point less whole.
    pub warnings: Vec<String>,
}

/// How often a run begins again, because a compactor has deleted an object or another run has committed a catalog.
const MAX_ATTEMPTS: u32 = 50;

impl BackupRun {
    pub fn new(source: Manifest, backup: Backup, options: BackupOptions) -> Self {
        let listed_as = options.listed_as.clone().filter(|_| source.snapshot().format_level() >= FormatLevel::SECOND);
        Self { pin: listed_as.map(|url| Pin::new(source.clone(), url)), source, backup, options }
    }

    /// Adds a point that has everything which was acknowledged before this call, and drops those that are not kept.
    pub async fn run(&self) -> Result<BackupReport, BackupError> {
        self.backup.claim(self.source.cluster_id()).await?;
        let mut report = BackupReport::default();
        let Some(pin) = &self.pin else { return self.add_point(&mut report).await.map(|_| report) };
        if let Err(why) = pin.set().await {
            tracing::warn!("the backup goes on without a pin, and so may have to copy some records twice: {why}");
        }
        let outcome = tokio::select! {
            biased;
            outcome = self.add_point(&mut report) => outcome,
            never = pin.renew_forever() => match never {},
        };
        // The store takes a recorded backup to be free of erased records.
        let finished = outcome.as_ref().ok().copied().filter(|_| report.unerased_points.is_empty());
        if let Err(why) = pin.end(finished).await {
            report.warnings.push(format!("the store has not recorded this backup: {why}"));
        }
        outcome.map(|_| report)
    }

    /// Removes the pin of a run whose future has been dropped, so that collection need not wait for it to expire.
    pub async fn release_pin(&self) {
        if let Some(pin) = &self.pin
            && let Err(why) = pin.end(None).await
        {
            tracing::debug!("the backup's pin is left to expire: {why}");
        }
    }

    async fn add_point(&self, report: &mut BackupReport) -> Result<FinishedBackup, BackupError> {
        let (mut backoff, mut suspects) = (Backoff::default(), BTreeSet::new());
        while backoff.attempts() < MAX_ATTEMPTS {
            let base = self.backup.catalog().await?;
            match self.attempt(&base, &mut suspects, report).await {
                Ok(Some((catalog, finished))) => {
                    self.options.copy.begin("deleting old copies", None);
                    match self.backup.sweep(&catalog).await {
                        Ok(freed_bytes) => report.deleted_bytes = freed_bytes,
                        // The store must not record the backup as free of erased records while old copies have them.
                        Err(error) if catalog.points.iter().any(|point| point.erasures > 0) => return Err(error),
                        Err(error) => report.warnings.push(format!("old copies are left for the next run: {error}")),
                    }
                    return Ok(finished);
                }
                Ok(None) => {}
                // A run that has committed first discards this one's unfinished uploads.
                Err(_) if self.backup.newest_catalog_number().await? > Some(base.number) => {}
                Err(error) => return Err(error),
            }
            backoff.pause(self.source.host()).await;
        }
        Err(BackupError::Conflict)
    }

    /// Tries to commit the catalog after `base`, with a point for the head of the store. Returns `None` if it must be
    /// tried again. Its copies are then found again, unless another run has committed.
    async fn attempt(
        &self,
        base: &Catalog,
        suspects: &mut BTreeSet<String>,
        report: &mut BackupReport,
    ) -> Result<Option<(Catalog, FinishedBackup)>, BackupError> {
        let host = self.backup.store.host();
        let mut points = self.points_that_exist(base).await?;
        let time_ms = host.now_ms();
        let state = self.source.sync().await?;
        self.check_follows(&state, base)?;
        let (mut damage, mut objects) = (Vec::new(), Vec::new());
        let copies = match referenced_objects(&self.source, &state, &self.options.copy).await {
            Ok(found) => {
                objects = found;
                self.copy_missing(&objects, (base, &points), &mut damage, report).await?
            }
            Err(error @ BackupError::Damaged { .. }) => {
                damage.push(error);
                BTreeMap::new()
            }
            Err(error) => return Err(error),
        };
        if !damage.is_empty() {
            return certain_damage(damage, suspects);
        }
        let contents = PointContents { state: State::clone(&state), copies };
        let point = self.backup.write_point(base, (base.next_generation(), time_ms), &contents).await?;
        points.push(point);
        let kept = self.options.keep.choose(&points, host.now());
        let kept = self.backup.erase((base, kept), &contents, &self.options.copy, report).await?;
        if let Some(rewritten) = kept.last().filter(|rewritten| rewritten.id != point.id) {
            let damage = self.check_originals(objects, rewritten).await?;
            if !damage.is_empty() {
                return certain_damage(damage, suspects);
            }
        }
        let Some(catalog) = self.backup.commit(base, kept).await? else { return Ok(None) };
        report.point = *catalog.points.last().expect("the new point is always kept");
        report.kept_points = catalog.points.len() as u64;
        report.dropped_points = base.points.len() as u64 + 1 - report.kept_points;
        Ok(Some((catalog, FinishedBackup { next_slot: state.next_slot(), time_ms })))
    }

    /// Returns the damage in those of the store's objects of which an erasure has left `point` no copy. Their copies
    /// are about to be deleted, and a damaged object can be put back only from those.
    async fn check_originals(
        &self,
        mut objects: Vec<ReferencedObject>,
        point: &Point,
    ) -> Result<Vec<BackupError>, BackupError> {
        let copies = self.backup.read_copies(point).await?;
        objects.retain(|referenced| !copies.contains_key(&referenced.object));
        self.options.copy.begin("checking", Some(objects.iter().map(ReferencedObject::least_bytes).sum()));
        let copier = Copier::new(self.source.store(), &self.options.copy);
        let outcomes = for_each_object(objects.len(), |at| copier.check(&objects[at]));
        Ok(outcomes.collect::<Vec<_>>().await.into_iter().filter_map(|(_, outcome)| outcome.err()).collect())
    }

    /// Fails if the store is an old or a diverged copy of the one that was backed up, whose points would push the real
    /// ones out.
    fn check_follows(&self, state: &State, base: &Catalog) -> Result<(), BackupError> {
        match base.points.last() {
            Some(point) if state.has_commit(point.last_slot, point.last_commit) == Some(false) => {
                Err(BackupError::Refused(format!(
                    "the backup at {} has commits that this store lacks, so the store is a copy or has lost them; back \
                     up to a new or empty place",
                    self.backup.store.url()
                )))
            }
            _ => Ok(()),
        }
    }

    /// The points of `base`, less those whose state or list has been deleted, which can never be restored.
    async fn points_that_exist(&self, base: &Catalog) -> Result<Vec<Point>, BackupError> {
        let listed = self.backup.store.list(keys::POINTS, "").await?;
        let mut points = Vec::new();
        for point in &base.points {
            let mut exists = true;
            for key in point.keys().iter().filter(|key| listed.binary_search(key).is_err()) {
                exists &= self.backup.store.exists(key).await?;
            }
            match exists {
                true => points.push(*point),
                false => tracing::warn!("point {} is dropped, because a part of it has been deleted", point.number),
            }
        }
        Ok(points)
    }

    /// Makes sure that the backup has a copy of each object. It goes on past those that are missing or damaged in the
    /// store, and adds their errors to `damage`.
    async fn copy_missing(
        &self,
        objects: &[ReferencedObject],
        (base, points): (&Catalog, &[Point]),
        damage: &mut Vec<BackupError>,
        report: &mut BackupReport,
    ) -> Result<BTreeMap<Object, StoredCopy>, BackupError> {
        let (store, generation) = (&self.backup.store, base.next_generation());
        let shared = self.copies_to_share(objects, points).await?;
        let listed = store.list_objects(keys::OBJECTS).await?;
        let (mut copies, mut missing, mut left_in) = (BTreeMap::new(), Vec::new(), BTreeMap::new());
        for referenced in objects {
            // A shared copy that has been lost is written to its old key, which makes the older points whole again.
            let shared = shared.get(&referenced.copy_key());
            let key = shared.map_or_else(|| referenced.copy_key().in_generation(generation), |copy| copy.key.clone());
            let found = listed.binary_search_by(|object| object.key.cmp(&key)).ok().map(|at| listed[at].size_bytes);
            let is_whole = |size_bytes: &u64| match shared {
                Some(copy) => *size_bytes == copy.size_bytes,
                None => *size_bytes >= referenced.least_bytes(),
            };
            match found.filter(is_whole) {
                Some(size_bytes) => {
                    let folder = key.rsplit_once('/').filter(|_| shared.is_none()).map(|(folder, _)| folder.to_owned());
                    left_in.extend(folder.map(|folder| (folder, key.clone())));
                    copies.insert(referenced.object, StoredCopy { key, size_bytes });
                }
                None => missing.push((referenced, key)),
            }
        }
        // A run that was killed may not have synced the folders of its last copies.
        for key in left_in.values() {
            store.ensure_durable(key).await?;
        }
        self.options.copy.begin("copying", Some(missing.iter().map(|(referenced, _)| referenced.least_bytes()).sum()));
        let copier = Copier::new(self.source.store(), &self.options.copy);
        let mut outcomes =
            for_each_object(missing.len(), |at| copier.copy(missing[at].0, (store, &missing[at].1), None));
        while let Some((at, outcome)) = outcomes.next().await {
            match outcome {
                Ok(size_bytes) => {
                    report.copied_objects += 1;
                    report.copied_bytes += size_bytes;
                    copies.insert(missing[at].0.object, StoredCopy { key: missing[at].1.clone(), size_bytes });
                }
                Err(error @ BackupError::Damaged { .. }) => damage.push(error),
                Err(error) => return Err(error),
            }
        }
        Ok(copies)
    }

    /// The copies of `objects` that the newest readable point has. An older point has no more of them, since an object
    /// that has left the state never comes back.
    async fn copies_to_share(
        &self,
        objects: &[ReferencedObject],
        points: &[Point],
    ) -> Result<BTreeMap<CopyKey, StoredCopy>, BackupError> {
        for point in points.iter().rev() {
            let mut copies = match self.backup.read_copies(point).await {
                Err(BackupError::Damaged { .. }) => continue,
                read => read?,
            };
            let shared = objects.iter().filter_map(|referenced| copies.remove(&referenced.object));
            return Ok(shared.filter_map(|copy| Some((CopyKey::parse(&copy.key)?.1, copy))).collect());
        }
        Ok(BTreeMap::new())
    }
}

/// Ends an attempt that has met damage. A compactor may have replaced the object, so it counts as damaged only if it
/// is among the `suspects` of an earlier attempt.
fn certain_damage<T>(damage: Vec<BackupError>, suspects: &mut BTreeSet<String>) -> Result<Option<T>, BackupError> {
    let is_certain = |error: &BackupError| match error {
        BackupError::Damaged { key, .. } => !suspects.insert(key.clone()),
        _ => true,
    };
    damage.into_iter().find(is_certain).map_or(Ok(None), Err)
}
