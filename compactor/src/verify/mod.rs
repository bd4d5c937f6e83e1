//! Finds damage, says which offsets it affects, and on request repairs it or gives those offsets up.
//!
//! For commits and checkpoints, `chain.rs` checks, `chain_repair.rs` repairs without loss, and `rebuild.rs` gives up
//! what cannot be read. For segments and pages, `objects.rs` checks, and `repair.rs` repairs or gives up with the help
//! of `salvage.rs`.

mod chain;
mod chain_repair;
mod copy;
pub(crate) mod key_index;
mod objects;
mod rebuild;
mod repair;
mod salvage;

use std::collections::BTreeSet;
use std::ops::Range;

use serde::Serialize;
use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::{Extent, Offset, State, TopicId};
use siltlog_reader::{PartitionExtent, ReadError};

pub use self::chain::verify_chain;
pub use self::chain_repair::repair_chain;
pub use self::copy::{CopyRelation, copy_relation};
pub use self::rebuild::{ChainRebuild, LostCommit};
use crate::{CompactError, Compactor, PartitionId};

/// How much of the store a verification reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum VerifyDepth {
    /// Checks the index, and that every object which it refers to exists and has the right size.
    Shallow,
    /// Also reads every byte of those objects.
    Deep,
}

/// What a verification has checked and found. The field names are part of the product's interface.
#[derive(Debug, Default, Clone, Serialize)]
pub struct VerifyReport {
    pub objects: u64,
    pub extents: u64,
    pub records: u64,
    pub checked_bytes: u64,
    pub damage: Vec<Damage>,
    #[serde(skip)]
    findings: Vec<Finding>,
}

/// One damaged or missing object.
#[derive(Debug, Clone, Serialize)]
pub struct Damage {
    pub key: String,
    pub problem: String,
    /// The offsets that cannot be read because of it.
    pub lost: Vec<LostRange>,
    /// Whether it lies only in an index or in dead bytes, so that a repair may lose nothing.
    pub is_repairable: bool,
}

/// A range of one partition's offsets that cannot be read.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct LostRange {
    pub topic: String,
    pub topic_id: TopicId,
    pub partition: u32,
    pub start_offset: Offset,
    /// The first offset after those that are lost.
    pub end_offset: Offset,
}

/// One extent that damage affects. A [`Damage`] sums up the findings in one object.
#[derive(Debug, Clone)]
struct Finding {
    key: String,
    why: String,
    partition_id: PartitionId,
    extent: Extent,
    /// Whether the extent cannot be read. If it can, it only shows that the damaged object is in use.
    is_lost: bool,
    is_repairable: bool,
}

impl VerifyReport {
    /// Whether a lost list held the only record of some aborts. Records of those transactions may remain, and would
    /// pass for committed.
    pub fn has_lost_aborts(&self) -> bool {
        self.findings
            .iter()
            .any(|finding| finding.is_lost && finding.extent.height > 0 && finding.extent.aborts.is_some())
    }
}

impl Finding {
    /// Makes a finding of an error that means damage. Any other error is returned, and ends the check.
    fn new(located: &PartitionExtent<'_>, extent: &Extent, error: ReadError) -> Result<Self, ReadError> {
        let ReadError::Damaged { key, why } = error else { return Err(error) };
        Ok(Self {
            key,
            why,
            partition_id: (located.topic.id, located.partition_index),
            extent: extent.clone(),
            is_lost: true,
            is_repairable: extent.is_page(),
        })
    }
}

impl Compactor {
    /// Checks everything that the head refers to. Needs only read access.
    pub async fn verify(&self, depth: VerifyDepth) -> Result<VerifyReport, CompactError> {
        self.verify_where(depth, |_| true).await
    }

    /// Checks the whole index, and the objects that `is_wanted` accepts.
    async fn verify_where(
        &self,
        depth: VerifyDepth,
        is_wanted: impl Fn(&Object) -> bool,
    ) -> Result<VerifyReport, CompactError> {
        let mut report = self.check_objects(&*self.manifest.sync().await?, depth, is_wanted).await?;
        // A compactor may have replaced and deleted objects meanwhile, so each finding is confirmed against the new
        // head.
        let head = self.manifest.sync().await?;
        let mut confirmed = Vec::new();
        for finding in std::mem::take(&mut report.findings) {
            if self.is_still_referenced(&head, &finding).await? {
                confirmed.push(finding);
            }
        }
        confirmed.sort_by(|a, b| {
            (&a.key, a.partition_id, a.extent.offsets.start).cmp(&(&b.key, b.partition_id, b.extent.offsets.start))
        });
        report.damage =
            confirmed.chunk_by(|a, b| a.key == b.key).map(|findings| summarize_damage(&head, findings)).collect();
        report.findings = confirmed;
        Ok(report)
    }

    /// Whether `head` still refers to the finding's extent.
    async fn is_still_referenced(&self, head: &State, finding: &Finding) -> Result<bool, CompactError> {
        let (topic, index) = finding.partition_id;
        let Some(partition) = head.any_partition(topic, index) else { return Ok(false) };
        let mut walk = self.reader.walk(partition, finding.extent.offsets.end - 1);
        while let Some(extent) = walk.next() {
            if extent == finding.extent || extent.height <= finding.extent.height {
                return Ok(extent == finding.extent);
            }
            match walk.enter(&extent).await {
                // This list either was readable before or is new, so the finding's extent has been replaced since.
                Err(ReadError::Damaged { .. }) => break,
                entered => entered?,
            }
        }
        Ok(false)
    }
}

/// Sums up the findings in one object, which must be sorted by partition and offset.
fn summarize_damage(state: &State, findings: &[Finding]) -> Damage {
    let mut ranges: Vec<(PartitionId, Range<Offset>)> = Vec::new();
    for Finding { partition_id, extent, .. } in findings.iter().filter(|finding| finding.is_lost) {
        match ranges.last_mut().filter(|(last, offsets)| last == partition_id && offsets.end == extent.offsets.start) {
            Some((_, offsets)) => offsets.end = extent.offsets.end,
            None => ranges.push((*partition_id, extent.offsets.clone())),
        }
    }
    let lost = ranges.into_iter().filter_map(|((topic_id, partition), offsets)| {
        let topic = state.any_topic(topic_id)?;
        let start_offset = offsets.start.max(topic.partition(partition)?.start_offset());
        Some(LostRange { topic: topic.name.to_string(), topic_id, partition, start_offset, end_offset: offsets.end })
    });
    let is_repairable = findings.iter().all(|finding| finding.is_repairable);
    let reasons: BTreeSet<&str> = findings.iter().map(|finding| finding.why.as_str()).collect();
    let (key, first) = (findings[0].key.clone(), &findings[0].why);
    let more = if reasons.len() > 1 { format!(", and {} more", reasons.len() - 1) } else { String::new() };
    Damage { problem: format!("{key} is damaged: {first}{more}"), key, lost: lost.collect(), is_repairable }
}
