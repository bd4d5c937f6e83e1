//! Chooses the leaves that can hold a key. The key indexes of many segments are asked at once, and then their footers
//! are read at once, so a long history does not cost a round trip for each segment.

use futures_util::future::try_join_all;
use siltlog_metadata::{Extent, Partition};

use super::step::{ChosenLeaves, MAX_LEAVES};
use super::{Direction, StepRequest};
use crate::{KeyLookup, ReadError, Reader};

/// One step asks about at most this many extents.
pub(super) const MAX_EXTENTS: usize = 128;

impl Reader {
    /// Chooses the next leaves of the step's range that can hold the key. It makes progress even if it finds none.
    pub(super) async fn choose_leaves_by_key(
        &self,
        partition: &Partition,
        step: &StepRequest,
        key: &KeyLookup,
    ) -> Result<ChosenLeaves, ReadError> {
        let (extents, is_last) = self.next_extents(partition, step).await?;
        let mut passed = extents.last().filter(|_| !is_last).map(|extent| extent.offsets.clone());
        let candidates = try_join_all(extents.iter().map(|extent| self.candidates(key, extent))).await?;
        let mut extents = Vec::from_iter(extents.iter().zip(&candidates));
        extents.retain(|(extent, candidates)| candidates.may_be_in(extent));
        if extents.len() > MAX_LEAVES {
            extents.truncate(MAX_LEAVES);
            passed = extents.last().map(|(extent, _)| extent.offsets.clone());
        }
        let lists = extents.iter().map(|(extent, candidates)| self.candidate_leaves(key, extent, candidates));
        let (mut leaves, mut size_bytes) = (Vec::<Extent>::new(), 0);
        for mut list in try_join_all(lists).await? {
            if step.direction == Direction::Backward {
                list.reverse();
            }
            for leaf in list.into_iter().filter(|leaf| step.may_be_in(leaf)) {
                if let Some(last) = leaves.last().filter(|_| size_bytes >= step.max_bytes || leaves.len() == MAX_LEAVES)
                {
                    return Ok(ChosenLeaves { passed: Some(last.offsets.clone()), leaves });
                }
                size_bytes += leaves.push_mut(leaf).bytes.len();
            }
        }
        Ok(ChosenLeaves { leaves, passed })
    }

    /// The next extents of the range that are not pages, and whether they are its last.
    async fn next_extents(&self, partition: &Partition, step: &StepRequest) -> Result<(Vec<Extent>, bool), ReadError> {
        let mut walk = step.walk(self, partition);
        let (mut extents, mut unindexed_bytes) = (Vec::new(), 0);
        while extents.is_empty() || (extents.len() < MAX_EXTENTS && unindexed_bytes < step.max_bytes as u64) {
            let Some(extent) = walk.next().filter(|extent| !step.ends_before(extent)) else {
                return Ok((extents, true));
            };
            if !step.may_be_in(&extent) {
                continue;
            }
            if extent.is_page() {
                walk.enter(&extent).await?;
                continue;
            }
            if extent.sealed().is_none_or(|sealed| sealed.key_index.is_none()) {
                unindexed_bytes += extent.totals.batch_bytes;
            }
            extents.push(extent);
        }
        Ok((extents, false))
    }
}
