//! Finds damage, says which offsets it affects, and on request mends it or gives those offsets up.

mod chain;
mod copy;
mod mend;
mod objects;
mod rebuild;
mod repair;
mod salvage;

use std::collections::BTreeSet;
use std::ops::Range;

use serde::Serialize;
use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::{Extent, State, TopicId};
use siltlog_reader::{Held, ReadError};

pub use self::chain::verify_chain;
pub use self::copy::{CopyRelation, copy_relation};
pub use self::mend::repair_chain;
pub use self::rebuild::{LostCommit, Rebuild};
use crate::{CompactError, Compactor, Part};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// The index, and that every object which it refers to exists and has its size.
    Shallow,
    /// Every byte of those objects too.
    Deep,
}

/// The field names are part of the product's interface.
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

#[derive(Debug, Clone, Serialize)]
pub struct Damage {
    pub key: String,
    pub problem: String,
    /// What cannot be read because of it.
    pub lost: Vec<Lost>,
    /// Whether it lies only in an index or in dead bytes, so that a repair may lose nothing.
    pub is_repairable: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Lost {
    pub topic: String,
    pub topic_id: TopicId,
    pub partition: u32,
    pub start_offset: i64,
    /// The first offset after those that are lost.
    pub end_offset: i64,
}

#[derive(Debug, Clone)]
struct Finding {
    key: String,
    why: String,
    part: Part,
    extent: Extent,
    /// If not, the extent only shows that the object is in use.
    is_lost: bool,
    is_repairable: bool,
}

impl VerifyReport {
    /// Whether a lost list has taken with it the only word of aborts, some of whose records may be left.
    pub fn has_lost_aborts(&self) -> bool {
        self.findings.iter().any(|one| one.is_lost && one.extent.height > 0 && one.extent.aborts.is_some())
    }
}

impl Finding {
    /// An error that is not damage ends the check.
    fn new(held: &Held<'_>, extent: &Extent, error: ReadError) -> Result<Self, ReadError> {
        let ReadError::Damaged { key, why } = error else { return Err(error) };
        Ok(Self {
            key,
            why,
            part: (held.topic.id, held.index),
            extent: extent.clone(),
            is_lost: true,
            is_repairable: extent.is_page(),
        })
    }
}

impl Compactor {
    /// Checks everything that the head refers to. Needs only read access.
    pub async fn verify(&self, depth: Depth) -> Result<VerifyReport, CompactError> {
        self.verify_some(depth, |_| true).await
    }

    async fn verify_some(
        &self,
        depth: Depth,
        is_wanted: impl Fn(&Object) -> bool,
    ) -> Result<VerifyReport, CompactError> {
        let mut verdict = self.check_objects(&*self.manifest.sync().await?, depth, is_wanted).await?;
        // A compactor may have replaced and deleted objects meanwhile.
        let head = self.manifest.sync().await?;
        let mut confirmed = Vec::new();
        for finding in std::mem::take(&mut verdict.findings) {
            if self.still_holds(&head, &finding).await? {
                confirmed.push(finding);
            }
        }
        confirmed
            .sort_by(|a, b| (&a.key, a.part, a.extent.offsets.start).cmp(&(&b.key, b.part, b.extent.offsets.start)));
        verdict.damage = confirmed.chunk_by(|a, b| a.key == b.key).map(|findings| report(&head, findings)).collect();
        verdict.findings = confirmed;
        Ok(verdict)
    }

    async fn still_holds(&self, head: &State, finding: &Finding) -> Result<bool, CompactError> {
        let (topic, index) = finding.part;
        let Some(partition) = head.any_partition(topic, index) else { return Ok(false) };
        let mut walk = self.reader.walk(partition, finding.extent.offsets.end - 1);
        while let Some(extent) = walk.next() {
            if extent == finding.extent || extent.height <= finding.extent.height {
                return Ok(extent == finding.extent);
            }
            match walk.enter(&extent).await {
                // It was read before, or is new; either way it has been replaced since.
                Err(ReadError::Damaged { .. }) => break,
                entered => entered?,
            }
        }
        Ok(false)
    }
}

/// Of the findings in one object, in order.
fn report(state: &State, findings: &[Finding]) -> Damage {
    let mut ranges: Vec<(Part, Range<i64>)> = Vec::new();
    for Finding { part, extent, .. } in findings.iter().filter(|finding| finding.is_lost) {
        match ranges.last_mut().filter(|(last, offsets)| last == part && offsets.end == extent.offsets.start) {
            Some((_, offsets)) => offsets.end = extent.offsets.end,
            None => ranges.push((*part, extent.offsets.clone())),
        }
    }
    let lost = ranges.into_iter().filter_map(|((topic_id, partition), offsets)| {
        let topic = state.any_topic(topic_id)?;
        let start_offset = offsets.start.max(topic.partition(partition)?.start_offset());
        Some(Lost { topic: topic.name.to_string(), topic_id, partition, start_offset, end_offset: offsets.end })
    });
    let is_repairable = findings.iter().all(|finding| finding.is_repairable);
    let reasons: BTreeSet<&str> = findings.iter().map(|finding| finding.why.as_str()).collect();
    let (key, first) = (findings[0].key.clone(), &findings[0].why);
    let more = if reasons.len() > 1 { format!(", and {} more", reasons.len() - 1) } else { String::new() };
    Damage { problem: format!("{key} is damaged: {first}{more}"), key, lost: lost.collect(), is_repairable }
}
