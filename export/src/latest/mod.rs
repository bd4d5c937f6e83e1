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

pub use self::columns::{AddedColumn, SourceTables};
pub use self::completion::RowCompletion;
pub use self::key_hash::{ErasureHashes, KeyHash, KeyHasher, KeySchemas};
use self::keys::KeyCollector;
pub use self::keys::{KeyFindings, KeyReading};
pub use self::sort::{KeyEntry, KeySorter, MergedKeys};
pub use self::truncates::{EventPlace, Truncates};
pub use self::unavailable::{LargeValues, WantedValue, WantedValues};
use crate::ExportError;
use crate::coverage::Area;
use crate::scan::{PartitionScope, ScanMode, TopicScanner};
use crate::table::{LongCounts, RowDecoding};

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
pub struct LatestSearch<'a> {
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
    pub(crate) async fn narrow(
        &self,
        scope: &mut Vec<PartitionScope>,
    ) -> Result<(KeyCounts, RowDecoding), ExportError> {
        let mut decoding = RowDecoding { catalog: self.catalog.clone(), completion: None };
        if scope.is_empty() {
            return Ok((KeyCounts::default(), decoding));
        }
        let (host, limits, order) = (self.scanner.manifest.host(), self.scanner.limits, self.order);
        let (with_superseding, longs, truncates) =
            (self.with_superseding(scope), LongCounts::default(), Truncates::default());
        let (sorter, mut findings, reading) =
            self.read_keys(&with_superseding, host.random(), longs, &truncates).await?;
        let (mut latest_offsets, keys_out_of_order) =
            host.offload(move || sorter.latest_offsets(order, limits.latest_offsets_bytes)).await?;
        scope.iter_mut().for_each(|wanted| wanted.only_offsets = latest_offsets.remove(&wanted.partition));
        scope.retain(|wanted| wanted.only_offsets.is_some());

        if findings.has_events {
            let mut large_values = LargeValues::default();
            if findings.has_unavailable_values {
                let (wanted, history) = (self.wanted_values(scope, &reading).await?, self.whole_history());
                self.trace_values(wanted, &reading, [&history; 2], &mut large_values).await?;
            }
            let (newest_columns, mut source_tables) = (findings.columns.newest(), SourceTables::default());
            source_tables.add(std::mem::take(&mut findings.columns));
            decoding.completion = Some(Arc::new(RowCompletion::new(newest_columns, source_tables, large_values)));
        }
        let mut warnings = findings.key_schemas.warnings();
        warnings.extend(findings.placeholder_warning().filter(|_| self.catalog.is_some()));
        if self.scanner.is_compacted()? {
            warnings.extend(findings.key_schemas.compaction_warnings());
        }
        Ok((KeyCounts { keyless_records: findings.keyless_count, keys_out_of_order, warnings }, decoding))
    }

    /// Reads the keys of `scope` into a sorter. `longs` and `truncates` are what earlier records have shown, and the
    /// findings include those truncates. Also returns how the keys were read.
    pub async fn read_keys(
        &self,
        scope: &Arc<[PartitionScope]>,
        seed: u128,
        mut longs: LongCounts,
        truncates: &Truncates,
    ) -> Result<(KeySorter, KeyFindings, KeyReading), ExportError> {
        let mut reading =
            KeyReading { topic: self.scanner.topic, seed, catalog: self.catalog.clone(), has_plain_keys: false };
        let (mut sorter, mut findings) = self.collect(scope, &reading, truncates.clone()).await?;
        // Only all the records show that some keys were decoded by chance, or that a TRUNCATE in another partition
        // deletes a row.
        let first_longs = findings.key_schemas.longs;
        longs.merge(first_longs);
        reading.has_plain_keys = longs.has_mistakes();
        if reading.has_plain_keys || findings.truncates != *truncates {
            drop(sorter);
            (sorter, findings) = self.collect(scope, &reading, findings.truncates).await?;
            findings.key_schemas.longs = first_longs;
        }
        RowDecoding { catalog: self.catalog.clone(), completion: None }.check()?;
        Ok((sorter, findings, reading))
    }

    /// Every partition's records up to the end of the requested range.
    fn whole_history(&self) -> Arc<[PartitionScope]> {
        let up_to = |(partition, area): (u32, &Area)| {
            let area = Area { offsets: Offset::ZERO..area.offsets.end, times_ms: i64::MIN..area.times_ms.end };
            (!area.is_empty()).then(|| PartitionScope::new(partition, [area]))
        };
        (0..).zip(self.requested).filter_map(up_to).collect()
    }

    /// Adds the records from before `--from` that can supersede those in `scope`. One with an earlier time supersedes
    /// those at lower offsets, and one at a lower offset supersedes those with earlier times in other partitions.
    fn with_superseding(&self, scope: &[PartitionScope]) -> Arc<[PartitionScope]> {
        let extend = |(partition, area): (u32, &Area)| {
            let from_offset = match area.times_ms.start {
                i64::MIN => Offset::ZERO,
                _ => scope[scope.binary_search_by_key(&partition, |wanted| wanted.partition).ok()?].start_offset(),
            };
            let area = Area { offsets: from_offset..area.offsets.end, times_ms: i64::MIN..area.times_ms.end };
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
        let mut findings = KeyFindings { truncates: truncates.clone(), ..KeyFindings::default() };
        let (requested, truncates) = (Arc::<[Area]>::from(self.requested), Arc::new(truncates));
        let (reading, order) = (reading.clone(), self.order);
        let new_collector = move || KeyCollector::new(&reading, order, requested.clone(), truncates.clone());
        let mut sorter = Some(KeySorter::new(self.scanner.limits.key_sort_bytes, self.temp_dir));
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
    pub fn arrange(self, [offset, timestamp_ms]: [i64; 2]) -> [i64; 2] {
        if self == Self::Offset { [offset, timestamp_ms] } else { [timestamp_ms, offset] }
    }
}
