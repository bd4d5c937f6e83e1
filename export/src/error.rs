//! The ways in which an export fails, and the gaps in the log that it reports.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;

use parquet::errors::ParquetError;
use serde::Serialize;
use siltlog_manifest::ManifestError;
use siltlog_metadata::Offset;
use siltlog_reader::ReadError;
use siltlog_store::StoreError;

use crate::coverage::Area;

/// Why an export failed. After any of these errors, the destination still has every record that it had, exactly once.
#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Manifest(#[from] ManifestError),
    /// A request to the destination failed. The run may have been committed; if so, the next run finishes it.
    #[error("at the destination, {0}")]
    Destination(#[from] StoreError),
    /// The destination holds something that this export cannot add to.
    #[error("{0}")]
    Refused(String),
    #[error(
        "retention or a trim removed records that this export may lack: {}. Nothing was added; pass --allow-gaps to go \
         on without them",
        GapList(.0)
    )]
    Gaps(Vec<Gap>),
    #[error(
        "retention or a trim removed records that the table at the destination has rows from: {}. A new table may lack \
         those keys, so this one was kept; pass --allow-gaps to replace it",
        GapList(.0)
    )]
    TableRecordsRemoved(Vec<Gap>),
    #[error(
        "key compaction has passed --until in partition {partition}, so the state at that point is gone. Leave --until \
         out, or give {earliest} or later; a topic's min.compaction.lag.ms keeps its recent history"
    )]
    CompactedPastUntil { partition: u32, earliest: String },
    #[error(
        "the topic's history is not the one that was exported: offset {offset} of partition {partition} has been \
         written again. If the store was restored from a backup, it gives out the same offsets twice. Nothing was added; \
         choose another --to"
    )]
    HistoryDiverged { partition: u32, offset: Offset },
    /// Key compaction passed the point that was being read. The run starts again from a newer state.
    #[error("key compaction kept passing the point that was being read; give the compactor a longer --gc-grace")]
    OvertakenByCompaction,
    /// Another export committed the same run number first. The run starts again from that export's ledger.
    #[error("other exports to this destination kept finishing first")]
    LostRace,
    /// Another export replaced a file while it was being read. The run starts again, or goes on to the next file.
    #[error("other exports to this destination kept replacing the files that this one was reading")]
    FileReplaced,
    /// An exported file cannot be decoded.
    #[error("cannot read its rows: {0}")]
    Decode(ParquetError),
    #[error("cannot read {key} at the destination: {cause}. Put a whole copy in its place, or move it away")]
    Unreadable { key: String, cause: ParquetError },
    #[error("the offsets of the latest records take more than an eighth of --memory; give it more")]
    TooManyKeys,
    #[error("too many rows lack a large value that Debezium did not send, for a quarter of --memory; give it more")]
    TooManyIncompleteRows,
    #[error("cannot read schemas from the registry: {0}. No record was left undecoded because of that; run again")]
    Registry(String),
    #[error(
        "the registry's schema {id} is not the schema {id} that the destination's rows were decoded with. Nothing was \
         changed; pass the same --registry as before, or choose another --to"
    )]
    OtherRegistry { id: i32 },
    #[error("cannot use a temporary file in {}: {error}; choose another folder with --temp-dir", folder.display())]
    TempFile { folder: PathBuf, error: std::io::Error },
    #[error("cannot encode Parquet: {0}")]
    Parquet(#[from] ParquetError),
}

impl ExportError {
    /// Names the file in an error that came from decoding it. Any other error is returned unchanged.
    pub(crate) fn in_file(self, key: &str) -> Self {
        match self {
            Self::Decode(cause) => Self::Unreadable { key: key.to_owned(), cause },
            other => other,
        }
    }
}

/// Offsets that have left the log, and may have had records that belong in the export.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Gap {
    pub partition: u32,
    pub from_offset: Offset,
    /// The first offset after the gap.
    pub until_offset: Offset,
}

/// Formats a list of gaps for a message.
pub struct GapList<'a>(pub &'a [Gap]);

impl Gap {
    /// Returns the parts of `removed` that overlap any of `areas`, which are sorted by offset.
    pub(crate) fn all_in(partition: u32, areas: &[Area], removed: Range<Offset>) -> Vec<Self> {
        let mut gaps = Vec::<Self>::new();
        for offsets in
            areas.iter().map(|area| area.limit_offsets(removed.clone()).offsets).filter(|offsets| !offsets.is_empty())
        {
            match gaps.last_mut().filter(|last| last.until_offset >= offsets.start) {
                Some(last) => last.until_offset = offsets.end,
                None => gaps.push(Self { partition, from_offset: offsets.start, until_offset: offsets.end }),
            }
        }
        gaps
    }

    pub fn offsets(&self) -> Range<Offset> {
        self.from_offset..self.until_offset
    }
}

impl fmt::Display for GapList<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(at, Gap { partition, from_offset, until_offset })| {
            let separator = if at == 0 { "" } else { ", " };
            write!(out, "{separator}partition {partition} offsets {from_offset} to {}", *until_offset - 1)
        })
    }
}
