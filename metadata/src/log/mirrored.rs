//! Adds a mirror's sealed extents to a partition, at the offsets that they have at the source.

use std::sync::Arc;

use crate::apply::{CommitInfo, require};
use crate::mirrors::MirroredRun;
use crate::{Contradiction, Extent, Marker, Offset, OpenTransaction, Partition};

impl Partition {
    pub(crate) fn append_mirrored(
        &mut self,
        run: &MirroredRun,
        extents: Vec<Extent>,
        commit: CommitInfo,
    ) -> Result<(), Contradiction> {
        const MISFIT: &str = "it leaves a gap or an overlap in a partition's offsets";
        let offsets = run.start_offset.map_or(run.from_offset(), Offset)..run.until_offset();
        require(run.from_offset() == self.end_offset, MISFIT)?;
        require((self.end_offset..=offsets.end).contains(&offsets.start), MISFIT)?;
        require(run.gaps_until().max(run.markers_until()) <= offsets.end, "it names offsets past a partition's end")?;
        require(extents.iter().all(|extent| extent.sealed().is_some()), "it mirrors an extent that is not sealed")?;
        if run.start_offset.is_some() {
            require(self.end_offset == Offset::ZERO, "it starts a partition that has begun")?;
            self.start_offset = offsets.start;
        }
        self.gaps_until = self.gaps_until.max(run.gaps_until());
        require(self.is_covered(offsets.clone(), &extents), MISFIT)?;
        self.produced_bytes += extents.iter().map(|extent| extent.totals.batch_bytes).sum::<u64>();
        self.insert(extents.into_iter());
        self.end_offset = offsets.end;
        self.markers_until = self.markers_until.max(run.markers_until());
        self.longest_abort = self.longest_abort.max(run.longest_abort);
        self.compacted_ms = self.compacted_ms.max(run.compacted_ms);
        self.open.clone_from(&run.open);
        for batch in &run.producer_batches {
            let producer = Arc::make_mut(self.producers.entry(batch.producer_id).or_default());
            producer.remember(*batch);
            (producer.last_write_ms, producer.last_write_volume) = (commit.time_ms, commit.slot.volume);
        }
        Ok(())
    }

    /// Appends a marker that aborts each open transaction which `is_chosen` accepts. It is for a mirrored partition,
    /// whose transactions have no coordinator here.
    pub(crate) fn abort_open_transactions(&mut self, is_chosen: impl FnMut(&OpenTransaction) -> bool, time_ms: i64) {
        for open in self.open.clone().into_iter().filter(is_chosen) {
            let marker = Marker { producer_id: open.producer_id, producer_epoch: 0, commits: false, time_ms };
            self.append_marker(marker, marker.block());
        }
    }
}
