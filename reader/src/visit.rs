//! Visits every extent that a state refers to. It reads pages, but no segment.

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use siltlog_metadata::{Extent, Offset, Partition, State, Topic};

use crate::{ReadError, Reader};

/// An extent, with the topic and partition that it belongs to.
#[derive(Clone)]
pub struct PartitionExtent<'a> {
    pub topic: &'a Topic,
    pub partition_index: u32,
    pub partition: &'a Partition,
    /// How many extents, other than pages, come before it in the partition.
    pub ordinal: u64,
    pub extent: Extent,
}

/// A page whose extent list could not be read. The extents in it have not been visited.
pub type UnreadablePage<'a> = (PartitionExtent<'a>, ReadError);

const PARALLEL_PARTITIONS: usize = 32;

impl Reader {
    /// Calls `visit` with every page, and every extent in the state or in a page, including those of deleted topics.
    /// Each partition's extents come in order. Returns the pages that could not be read.
    pub async fn visit_extents<'a>(
        &self,
        state: &'a State,
        visit: impl FnMut(&PartitionExtent<'a>),
    ) -> Vec<UnreadablePage<'a>> {
        let visit = Mutex::new(visit);
        let (mut walks, mut unreadable) = (FuturesUnordered::new(), Vec::new());
        for topic in state.all_topics() {
            for (index, partition) in topic.partitions() {
                if walks.len() == PARALLEL_PARTITIONS {
                    unreadable.extend(walks.next().await.into_iter().flatten());
                }
                walks.push(self.visit_partition_extents(topic, index, partition, &visit));
            }
        }
        unreadable.extend(walks.concat().await);
        unreadable
    }

    async fn visit_partition_extents<'a>(
        &self,
        topic: &'a Topic,
        index: u32,
        partition: &'a Partition,
        visit: &Mutex<impl FnMut(&PartitionExtent<'a>)>,
    ) -> Vec<UnreadablePage<'a>> {
        let (mut walk, mut ordinal, mut unreadable) = (self.walk(partition, Offset::ZERO), 0, Vec::new());
        while let Some(extent) = walk.next() {
            let entry = PartitionExtent { topic, partition_index: index, partition, ordinal, extent };
            visit.lock()(&entry);
            if !entry.extent.is_page() {
                ordinal += 1;
            } else if let Err(error) = walk.enter(&entry.extent).await {
                ordinal += 1;
                unreadable.push((entry, error));
            }
        }
        unreadable
    }
}
