//! The page job: moves the extents of finished segments out of the state into lists, and full lists into lists of
//! lists. This keeps the state from growing with history.

use std::time::Duration;

use siltlog_metadata::{Extent, Offset, Topic};
use tokio::time::Instant;

use crate::segment_writer::ExtentEdit;
use crate::swap::Swap;
use crate::{CompactError, Compactor, PassMode, Progress};

/// About how many bytes an extent takes in a list.
const LIST_ENTRY_BYTES: usize = 100;
/// The size at which a page is ended, which also bounds the commit that names it.
const MAX_PAGE_BYTES: u64 = 32 << 20;
/// Paging waits no longer than this for the other compactors to be idle.
const MAX_DEFERRAL: Duration = Duration::from_secs(300);

impl Compactor {
    /// A background pass leaves paging to the compactor that finishes last. Otherwise each would write a page of its
    /// own, and the others' swaps would have to write that page again.
    pub(crate) fn is_time_to_page(&self, mode: PassMode) -> bool {
        let defers =
            matches!(mode, PassMode::Background { .. }) && !self.rival_claims(&self.manifest.snapshot()).is_empty();
        let since = &mut self.hints.lock().paging_deferred_since;
        *since = Some(since.unwrap_or_else(Instant::now)).filter(|since| defers && since.elapsed() < MAX_DEFERRAL);
        since.is_none()
    }

    /// Pages every run of extents that is long enough. All partitions share one page, so the requests do not grow with
    /// their number.
    pub(crate) async fn page(&self) -> Result<(), CompactError> {
        loop {
            let (state, mut swap, mut paged) = (self.manifest.snapshot(), Swap::new(self), 0);
            let partitions = state.all_topics().flat_map(|topic| topic.partitions().map(move |entry| (topic, entry)));
            for (topic, (index, partition)) in partitions {
                let extents: Vec<Extent> = partition.extents().collect();
                let extents: Vec<&Extent> = extents.iter().collect();
                for (height, run) in self.foldable_runs(topic, &extents) {
                    if paged == 0 {
                        self.report_progress(Progress::Began { job: "paging", total_bytes: None });
                    }
                    match self.fold(&mut swap, run, height, partition.start_offset()).await {
                        Ok(new) => {
                            paged += run.iter().filter(|extent| extent.height < height).count() as u64;
                            let old = run.iter().copied().cloned().collect();
                            swap.add(ExtentEdit { partition_id: (topic.id, index), old, new });
                        }
                        Err(CompactError::Read(error)) => drop(self.note_unreadable(error)?),
                        Err(error) => return Err(error),
                    }
                }
                if swap.pages.size_bytes() >= MAX_PAGE_BYTES {
                    break;
                }
            }
            let is_done = paged == 0 || !swap.commit().await?.is_empty();
            self.summary.lock().paged_extents += paged;
            if is_done {
                return Ok(());
            }
        }
    }

    /// The runs of extents that are long enough to be folded into lists, with the height of those lists. Only the
    /// lowest height that has any such run is returned.
    fn foldable_runs<'a>(&self, topic: &Topic, extents: &'a [&'a Extent]) -> Vec<(u8, &'a [&'a Extent])> {
        let (size_targets, now_ms) = (&self.options.size_targets, self.now_ms());
        let is_finished = |extent: &Extent| {
            extent.is_page()
                || extent.sealed().is_some_and(|sealed| !size_targets.is_mergeable(sealed, &topic.config, now_ms))
        };
        let has_room =
            |extent: &Extent| extent.is_page() && extent.bytes.len() < size_targets.list_extents * LIST_ENTRY_BYTES / 2;
        let top = extents.iter().map(|extent| extent.height).max().unwrap_or(0).max(1);
        let runs_at_height = |height: u8| {
            let joins = |extent: &Extent| extent.height < height || (extent.height == height && has_room(extent));
            let runs = extents.split(|extent| !is_finished(extent) || !joins(extent)).map(|run| {
                // A list at the end that is still filling is left out, so that it stays in the state where it can be
                // filled further.
                let is_full = |extent: &&Extent| {
                    height == 2 || extent.height == height || (extent.height + 1 == height && !has_room(extent))
                };
                &run[..run.iter().rposition(is_full).map_or(0, |last| last + 1)]
            });
            runs.filter(|run| run.len() >= size_targets.min_extents_to_page)
                .map(|run| (height, run))
                .collect::<Vec<_>>()
        };
        (2..=top + 1).map(runs_at_height).find(|runs| !runs.is_empty()).unwrap_or_default()
    }

    /// Writes the run as lists of `height`, and returns their extents. Lists of that height which are in the run are
    /// opened, and filled further.
    async fn fold(
        &self,
        swap: &mut Swap<'_>,
        run: &[&Extent],
        height: u8,
        start_offset: Offset,
    ) -> Result<Vec<Extent>, CompactError> {
        let mut children = Vec::new();
        for &extent in run {
            if extent.height == height {
                children.extend_from_slice(&self.reader.children(extent).await?);
            } else {
                children.push(extent.clone());
            }
        }
        children.retain(|child| child.offsets.end > start_offset);
        let mut lists = Vec::new();
        for chunk in children.chunks_mut(self.options.size_targets.list_extents) {
            lists.push(swap.pages.list(chunk, height).await?);
        }
        Ok(lists)
    }
}
