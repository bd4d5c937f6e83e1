//! Finds the rows of erased records in the files of an export or a table.
//!
//! Every file has its records' partitions, offsets and keys, so a row is found even if the log dropped its record long
//! before the erasure. In that case the erasure may know a key that has a schema only by its JSON form.

use std::sync::Arc;

use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};
use siltlog_metadata::erasures::{Erasure, TopicErasures};
use siltlog_metadata::{Offset, State, TopicId};
use siltlog_records::decode::{DecodeError, Decoder, Part, SchemaCatalog, may_be_long};
use siltlog_records::erased::bare_string;
use siltlog_records::json::{Kind, Parser};
use siltlog_store::Host;

use crate::ExportError;
use crate::stored::{StoredFile, StoredRowGroup};
use crate::table::{FieldStats, Row};

/// The last erasure that a copy of a topic has applied. Ledgers and tables store it, so its serialized names must never
/// change.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ErasureMark {
    /// A store that has been restored gives out numbers again, and the time tells two such erasures apart.
    time_ms: i64,
    /// It is 0 if there has been none.
    pub number: u64,
}

/// Tells which rows a topic's erasures cover.
#[derive(Clone)]
pub struct ErasedKeys {
    pub erasures: TopicErasures,
    pub catalog: SchemaCatalog,
    /// If this is set, the erasures after it cover their keys' rows at any offset. That is for a copy which has rows
    /// that a restored log lacks, and whose offsets therefore say nothing.
    pub unbounded_after: Option<ErasureMark>,
}

/// What a search of some files has learned.
#[derive(Default)]
pub struct ErasedRows {
    pub count: u64,
    /// The fields of the erased rows.
    pub field_stats: FieldStats,
    /// How many rows were looked at, and how many of those have a key whose schema is unknown.
    searched: u64,
    undecoded: u64,
}

/// The search of one row group.
#[derive(Default)]
struct GroupSearch {
    erased: RoaringBitmap,
    /// The rows whose keys name a schema, and could not be decoded.
    undecoded: RoaringBitmap,
    /// Those of them whose keys are unlikely to name a schema only by chance.
    with_schemas: RoaringBitmap,
    registry_failure: Option<Arc<str>>,
    field_stats: FieldStats,
}

/// Random binary keys seem to name a schema now and then, so a warning needs more than one key in this many.
const CHANCE_SHARE: u64 = 16;

impl ErasureMark {
    /// The topic's last erasure.
    pub fn latest(state: &State, topic: TopicId) -> Self {
        state.erasures(topic).map(|erasures| Self::of(erasures.last())).unwrap_or_default()
    }

    pub(crate) fn is_in(self, erasures: &TopicErasures) -> bool {
        erasures.get(self.number).map(Self::of) == Some(self)
    }

    fn of(erasure: &Erasure) -> Self {
        Self { time_ms: erasure.time_ms, number: erasure.number }
    }
}

impl ErasedKeys {
    /// Returns the positions of the erased rows in `file`, and what else it has learned.
    pub async fn find(&self, host: &Host, file: &StoredFile) -> Result<(RoaringBitmap, ErasedRows), ExportError> {
        let (mut positions, has_decoded_keys) = (RoaringBitmap::new(), file.has_decoded_keys()?);
        let mut rows = ErasedRows { searched: file.row_count(), ..ErasedRows::default() };
        for index in 0..file.metadata().num_row_groups() {
            let (group, keys) = (file.keys(index).await?, self.clone());
            let mut search = host.offload(move || keys.search_keys(group)).await?;
            if !search.erased.is_empty() || has_decoded_keys && !search.undecoded.is_empty() {
                let (group, keys) = (file.row_group(index).await?, self.clone());
                search = host.offload(move || keys.search_rows(group, search)).await?;
            }
            if let Some(failure) = search.registry_failure.filter(|_| !search.undecoded.is_empty()) {
                return Err(ExportError::Registry(failure.to_string()));
            }
            rows.undecoded += search.undecoded.intersection_len(&search.with_schemas);
            rows.field_stats.merge(search.field_stats);
            positions |= search.erased;
        }
        rows.count = positions.len();
        Ok((positions, rows))
    }

    /// Whether `erasure`, which names a record's key, covers the record.
    pub fn covers(&self, erasure: &Erasure, partition: u32, offset: Offset) -> bool {
        offset < erasure.end_offset(partition) || self.unbounded_after.is_some_and(|at| ErasureMark::of(erasure) > at)
    }

    fn names(&self, row: Row<'_>, key: &[u8]) -> bool {
        self.erasures.last_of_key(key).is_some_and(|erasure| self.covers(erasure, row.partition, row.offset))
    }

    fn names_json(&self, row: Row<'_>, json: &[u8]) -> bool {
        self.names(row, json) || bare_string(json).is_some_and(|text| self.names(row, text.as_bytes()))
    }

    /// This blocks.
    fn search_keys(&self, group: StoredRowGroup) -> Result<GroupSearch, ExportError> {
        let (mut search, mut decoder) = (GroupSearch::default(), Decoder::new(self.catalog.clone()));
        let mut positions = group.first_position()..;
        group.for_each_key(|row| {
            let Some((position, key)) = positions.next().zip(row.record.key) else { return Ok(()) };
            let is_erased = self.names(row, key)
                || match decoder.readable(Part::Key, row.record) {
                    None => false,
                    Some(Ok(decoded)) => self.names_json(row, decoded.json.as_bytes()),
                    Some(Err(error)) => {
                        search.add_undecoded(position, key, error);
                        false
                    }
                };
            search.erased.extend(is_erased.then_some(position));
            Ok(())
        })?;
        Ok(search)
    }

    /// Tries the keys as they were decoded when their rows were written, and reads the erased rows' fields. This
    /// blocks.
    fn search_rows(&self, group: StoredRowGroup, mut search: GroupSearch) -> Result<GroupSearch, ExportError> {
        let (mut positions, mut parser) = (group.first_position().., Parser::default());
        group.for_each(|row| {
            let position = positions.next().expect("the range has no end");
            if row.stored.key.is_some_and(|json| search.undecoded.remove(position) && self.names_json(row, json)) {
                search.erased.insert(position);
            }
            let value = row.record.value.filter(|_| search.erased.contains(position));
            if let Some(object) = value.and_then(|value| parser.parse(value)).filter(|json| json.kind() == Kind::Object)
            {
                search.field_stats.add(row.partition, row.offset, object);
            }
            Ok(())
        })?;
        Ok(search)
    }
}

impl GroupSearch {
    fn add_undecoded(&mut self, position: u32, key: &[u8], error: DecodeError) {
        self.undecoded.insert(position);
        self.with_schemas.extend((!may_be_long(key)).then_some(position));
        if let DecodeError::Unavailable(why) = error {
            self.registry_failure = Some(why);
        }
    }
}

impl ErasedRows {
    pub fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.searched += other.searched;
        self.undecoded += other.undecoded;
        self.field_stats.merge(other.field_stats);
    }

    /// Warns of rows that an erasure by a key's JSON form cannot have found.
    pub fn warning(&self) -> Option<String> {
        (self.undecoded * CHANCE_SHARE > self.searched).then(|| {
            format!(
                "the keys of {} of the rows name a schema but could not be decoded, so an erasure compared them only \
                 as bytes. If the topic no longer had a key's records, erase that key again by its bytes in hex",
                self.undecoded
            )
        })
    }
}
