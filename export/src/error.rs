use std::fmt;
use std::ops::Range;
use std::path::PathBuf;

use parquet::errors::ParquetError;
use serde::Serialize;
use siltlog_manifest::ManifestError;
use siltlog_reader::ReadError;
use siltlog_store::StoreError;

use crate::coverage::Area;

/// After any of these, the destination has every record that it had, once.
#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Manifest(#[from] ManifestError),
    /// The run may have been committed; if so, the next one finishes it.
    #[error("at the destination, {0}")]
    Destination(#[from] StoreError),
    /// The destination holds something that this export cannot add to.
    #[error("{0}")]
    Refused(String),
    #[error(
        "retention or a trim removed records that this export may lack: {}. Nothing was added; pass --allow-gaps to go \
         on without them",
        Gaps(.0)
    )]
    Gaps(Vec<Gap>),
    #[error(
        "retention or a trim removed records that the table at the destination has rows from: {}. A new table may lack \
         those keys, so this one was kept; pass --allow-gaps to replace it",
        Gaps(.0)
    )]
    Outlived(Vec<Gap>),
    #[error(
        "key compaction has passed --until in partition {partition}, so the state at that point is gone. Leave --until \
         out, or give {earliest} or later; a topic's min.compaction.lag.ms keeps its recent history"
    )]
    Compacted { partition: u32, earliest: String },
    #[error(
        "the topic's history is not the one that was exported: offset {offset} of partition {partition} has been \
         written again. If the store was restored from a backup, it gives out the same offsets twice. Nothing was added; \
         choose another --to"
    )]
    OtherHistory { partition: u32, offset: i64 },
    /// Start again from a newer point.
    #[error("key compaction kept passing the point that was being read; give the compactor a longer --gc-grace")]
    Passed,
    /// Start again from the other run's end.
    #[error("other exports to this destination kept finishing first")]
    Outrun,
    /// Start again, or go on to the next file.
    #[error("other exports to this destination kept replacing the files that this one was reading")]
    Replaced,
    #[error("cannot read its rows: {0}")]
    Rows(ParquetError),
    #[error("cannot read {key} at the destination: {cause}. Put a whole copy in its place, or move it away")]
    Unreadable { key: String, cause: ParquetError },
    #[error("the offsets of the latest records take more than an eighth of --memory; give it more")]
    TooManyKeys,
    #[error("cannot use a temporary file in {}: {error}; choose another folder with --temp-dir", folder.display())]
    Scratch { folder: PathBuf, error: std::io::Error },
    #[error("cannot encode Parquet: {0}")]
    Parquet(#[from] ParquetError),
}

impl ExportError {
    pub(crate) fn in_file(self, key: &str) -> Self {
        match self {
            Self::Rows(cause) => Self::Unreadable { key: key.to_owned(), cause },
            other => other,
        }
    }
}

/// Offsets that have left the log, and may have had records that belong in the export.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Gap {
    pub partition: u32,
    pub from_offset: i64,
    /// Exclusive.
    pub until_offset: i64,
}

/// A list of gaps, as a message shows it.
pub struct Gaps<'a>(pub &'a [Gap]);

impl Gap {
    /// The parts of `removed` that any of `areas`, which are in order, has.
    pub(crate) fn all_in(partition: u32, areas: &[Area], removed: Range<i64>) -> Vec<Self> {
        let mut gaps = Vec::<Self>::new();
        for offsets in areas.iter().map(|area| area.within(removed.clone()).offsets).filter(|one| !one.is_empty()) {
            match gaps.last_mut().filter(|last| last.until_offset >= offsets.start) {
                Some(last) => last.until_offset = offsets.end,
                None => gaps.push(Self { partition, from_offset: offsets.start, until_offset: offsets.end }),
            }
        }
        gaps
    }

    pub(crate) fn offsets(&self) -> Range<i64> {
        self.from_offset..self.until_offset
    }
}

impl fmt::Display for Gaps<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(at, Gap { partition, from_offset, until_offset })| {
            let separator = if at == 0 { "" } else { ", " };
            write!(out, "{separator}partition {partition} offsets {from_offset} to {}", until_offset - 1)
        })
    }
}
