//! Finds the latest record of each key, for `--latest-per-key`.
//!
//! Within a partition the [`LatestOrder`] decides which record is the latest. Offsets cannot be compared across
//! partitions, so there the later timestamp wins.
//!
//! If the records are Debezium's change events, the table must equal the database's. So a key is also deleted by a
//! later TRUNCATE (`truncates`), and a row is completed with what its own event lacks (`completion`).

mod columns;
mod completion;
mod key_hash;
mod keys;
mod sort;
mod truncates;
mod unavailable;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use siltlog_metadata::Offset;
use siltlog_records::decode::SchemaCatalog;

pub(crate) use self::completion::RowCompletion;
use self::keys::{KeyCollector, KeyFindings, KeyReading};
use self::sort::KeySorter;
use self::truncates::Truncates;
use crate::ExportError;
use crate::coverage::Area;
use crate::scan::{PartitionScope, ScanMode, TopicScanner};
use crate::table::RowDecoding;

/// What makes one of a key's records the latest in its partition.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LatestOrder {
    /// The highest offset wins, as in key compaction.
    #[default]
    Offset,
    /// The latest timestamp wins, and among equal timestamps the highest offset.
    Time,
}

/// What the user is warned of after the search for the latest records.
#[derive(Default)]
pub(crate) struct KeyCounts {
    pub keyless_records: u64,
    /// How many keys would get another record under the other [`LatestOrder`].
    pub keys_out_of_order: u64,
    pub warnings: Vec<String>,
}

/// One run's search for the latest records.
pub(crate) struct LatestSearch<'a> {
    pub scanner: &'a TopicScanner<'a>,
    /// The requested range of each partition.
    pub requested: &'a [Area],
    pub order: LatestOrder,
    /// It is `None` if keys are compared as bytes, and only a tombstone deletes.
    pub catalog: Option<SchemaCatalog>,
    pub temp_dir: &'a Path,
}

impl LatestSearch<'_> {
    /// Narrows `scope` to the latest record of each key, if that record is requested and does not delete its key. Also
    /// returns how those records are to be decoded.
    pub async fn narrow(&self, scope: &mut Vec<PartitionScope>) -> Result<(KeyCounts, RowDecoding), ExportError> {
        let mut decoding = RowDecoding { catalog: self.catalog.clone(), completion: None };
        if scope.is_empty() {
            return Ok((KeyCounts::default(), decoding));
        }
        let (host, limits, order) = (self.scanner.manifest.host(), self.scanner.limits, self.order);
        let mut reading = KeyReading { seed: host.random(), catalog: self.catalog.clone(), has_plain_keys: false };
        let with_superseding = self.with_superseding(scope);
        let (mut sorter, mut findings) = self.collect(&with_superseding, &reading, Truncates::default()).await?;
        // Only all the records show that some keys were decoded by chance, or that a TRUNCATE in another partition
        // deletes a row.
        reading.has_plain_keys = findings.key_schemas.longs.has_mistakes();
        if reading.has_plain_keys || !findings.truncates.is_empty() {
            drop(sorter);
            (sorter, findings) = self.collect(&with_superseding, &reading, findings.truncates).await?;
        }
        decoding.check()?;
        let (mut latest_offsets, keys_out_of_order) =
            host.offload(move || sorter.latest_offsets(order, limits.latest_offsets_bytes)).await?;
        scope.iter_mut().for_each(|wanted| wanted.only_offsets = latest_offsets.remove(&wanted.partition));
        scope.retain(|wanted| wanted.only_offsets.is_some());

        if findings.has_events {
            let large_values = match findings.has_unavailable_values {
                true => self.find_unavailable(scope, &reading).await?,
                false => Default::default(),
            };
            decoding.completion = Some(Arc::new(RowCompletion::new(findings.columns, large_values)));
        }
        let mut warnings = findings.key_schemas.warnings();
        if findings.has_unresolvable_values && self.catalog.is_some() {
            let warning = "some records have Debezium's placeholder for a large value but not its envelope, so the \
                           placeholder may be in the table. Set REPLICA IDENTITY FULL on the source table";
            warnings.push(warning.into());
        }
        Ok((KeyCounts { keyless_records: findings.keyless_count, keys_out_of_order, warnings }, decoding))
    }

    /// Adds the records from before `--from` that can supersede those in `scope`. One with an earlier time supersedes
    /// those at lower offsets, and one at a lower offset supersedes those with earlier times in other partitions.
    fn with_superseding(&self, scope: &[PartitionScope]) -> Arc<[PartitionScope]> {
        self.extended(|partition, area| match area.times_ms.start {
            i64::MIN => Some(Offset::ZERO),
            _ => Some(scope[scope.binary_search_by_key(&partition, |wanted| wanted.partition).ok()?].start_offset()),
        })
    }

    /// The requested range of each partition, extended back to all times and to the offset that `from_offset` gives.
    fn extended(&self, from_offset: impl Fn(u32, &Area) -> Option<Offset>) -> Arc<[PartitionScope]> {
        let extend = |(partition, area): (u32, &Area)| {
            let offsets = from_offset(partition, area)?..area.offsets.end;
            let area = Area { offsets, times_ms: i64::MIN..area.times_ms.end };
            (!area.is_empty()).then(|| PartitionScope::new(partition, [area]))
        };
        (0..).zip(self.requested).filter_map(extend).collect()
    }

    /// Reads the keys of `scope` into a sorter. A record that one of `truncates` deletes makes no row.
    async fn collect(
        &self,
        scope: &Arc<[PartitionScope]>,
        reading: &KeyReading,
        truncates: Truncates,
    ) -> Result<(KeySorter, KeyFindings), ExportError> {
        let (requested, truncates) = (Arc::<[Area]>::from(self.requested), Arc::new(truncates));
        let (reading, order) = (reading.clone(), self.order);
        let new_collector = move || KeyCollector::new(&reading, order, requested.clone(), truncates.clone());
        let mut sorter = Some(KeySorter::new(self.scanner.limits.key_sort_bytes, self.temp_dir));
        let mut findings = KeyFindings::default();
        let merge = async |keys: KeyCollector| {
            findings.merge(keys.findings);
            let (mut taken, entries) = (sorter.take().expect("it is put back"), keys.entries);
            sorter = Some(self.scanner.manifest.host().offload(move || taken.add(&entries).map(|()| taken)).await?);
            Ok(())
        };
        let pass = ("finding the latest of each key", ScanMode::All);
        self.scanner.scan(pass, scope, &mut |_, _| Ok(()), new_collector, merge).await?;
        Ok((sorter.expect("it is put back"), findings))
    }
}

/// Returns the lowest offset that makes a row, for each partition of a narrowed scope.
pub(crate) fn first_rows(scope: &[PartitionScope]) -> BTreeMap<u32, Offset> {
    scope
        .iter()
        .filter_map(|wanted| Some((wanted.partition, Offset(wanted.only_offsets.as_ref()?.min()? as i64))))
        .collect()
}

impl LatestOrder {
    /// Puts whichever of the offset and the timestamp decides first. Applied to its own result, it gives back the
    /// offset and the timestamp.
    fn arrange(self, [offset, timestamp_ms]: [i64; 2]) -> [i64; 2] {
        if self == Self::Offset { [offset, timestamp_ms] } else { [timestamp_ms, offset] }
    }
}
