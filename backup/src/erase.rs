//! Removes erased records from a backup. Every kept point stays, and loses only those records.

use std::sync::Arc;
use std::time::Duration;

use siltlog_compactor::{CompactError, Compactor, CompactorOptions, FrozenEraser, OutputFolders};
use siltlog_manifest::Manifest;
use siltlog_manifest::chain::keys::Object;

use crate::copy::notes_folder;
use crate::references::referenced_objects;
use crate::{Backup, BackupError, BackupReport, Catalog, CopyKey, CopyOptions, Point, PointContents, StoredCopy, keys};

impl Backup {
    /// Returns `points` for the catalog after `base`, with each replaced by one that has no record which the state of
    /// `latest` has erased. `latest` is the last of the points.
    pub(crate) async fn erase(
        &self,
        (base, points): (&Catalog, Vec<Point>),
        latest: &PointContents,
        options: &CopyOptions,
        report: &mut BackupReport,
    ) -> Result<Vec<Point>, BackupError> {
        let erasures = latest.state.erasure_count();
        let mut eraser = FrozenEraser::new(Arc::new(latest.state.clone()), latest.copies.keys().copied());
        let (mut kept, mut rewritten_points, mut problems) = (Vec::new(), 0, Vec::new());
        for point in points {
            if point.erasures == erasures {
                kept.push(point);
                continue;
            }
            match self.erase_point(&mut eraser, (base, &point), options).await {
                Ok(replacement) => {
                    rewritten_points += u64::from(replacement.is_some());
                    kept.push(Point { erasures, ..replacement.unwrap_or(point) });
                }
                // The point may have the only copy of other records, and new points must not wait for its repair.
                Err(error @ BackupError::Damaged { .. }) if point.number < base.next_generation() => {
                    problems.push(format!("point {} may still have erased records, since {error}", point.number));
                    kept.push(point);
                }
                Err(error) => return Err(error),
            }
        }
        (report.rewritten_points, report.unerased_points) = (rewritten_points, problems);
        Ok(kept)
    }

    /// Writes the replacement of a point, unless it needs none.
    async fn erase_point(
        &self,
        eraser: &mut FrozenEraser,
        (base, point): (&Catalog, &Point),
        options: &CopyOptions,
    ) -> Result<Option<Point>, BackupError> {
        let (PointContents { state, copies }, generation) = (self.read_point(point).await?, base.next_generation());
        let (copies, objects) = (Arc::new(copies), keys::objects_of(generation));
        let view = {
            let (copies, objects) = (copies.clone(), objects.clone());
            self.store.reading_from(move |key| match Object::parse(key).and_then(|object| copies.get(&object)) {
                Some(copy) => copy.key.clone(),
                None => format!("{objects}{key}"),
            })
        };
        let manifest = Manifest::frozen(view.clone(), state);
        let mut compactor_options = CompactorOptions::new(options.memory_bytes, Duration::ZERO);
        compactor_options.output = OutputFolders { objects, upload_notes: notes_folder(&self.store) };
        compactor_options.watcher =
            options.watcher.clone().map(|watcher| Box::new(move |progress| watcher(progress)) as _);
        options.begin("erasing", None);
        let edited = Box::pin(eraser.erase(&Compactor::new(manifest.clone(), compactor_options))).await;
        let edited = edited.map_err(|error| match error {
            CompactError::Read(error) => BackupError::of_read(&view, error),
            CompactError::Store(error) => error.into(),
            error => BackupError::Refused(format!("cannot erase records from point {}: {error}", point.number)),
        });
        let Some(state) = edited? else { return Ok(None) };

        let mut contents = PointContents { copies: Default::default(), state };
        for referenced in referenced_objects(&manifest, &contents.state, options).await? {
            let copy = match copies.get(&referenced.object) {
                Some(copy) => copy.clone(),
                None => {
                    let key = CopyKey::of_upload(referenced.object).in_generation(generation);
                    let size_bytes = self.store.size(&key).await?.ok_or(BackupError::Conflict)?;
                    StoredCopy { key, size_bytes }
                }
            };
            contents.copies.insert(referenced.object, copy);
        }
        self.write_point(base, (point.number, point.time_ms), &contents).await.map(Some)
    }
}
