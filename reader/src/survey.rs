//! Goes through everything that a state refers to, reading pages but no segment.

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use siltlog_metadata::{Extent, Partition, State, Topic};

use crate::{ReadError, Reader};

/// An extent, and whose it is.
#[derive(Clone)]
pub struct Held<'a> {
    pub topic: &'a Topic,
    pub index: u32,
    pub partition: &'a Partition,
    /// How many extents, other than pages, come before it in the partition.
    pub ordinal: u64,
    pub extent: Extent,
}

/// A page whose list could not be read. Whatever is in it has not been shown.
pub type Unreadable<'a> = (Held<'a>, ReadError);

const PARALLEL_PARTITIONS: usize = 32;

impl Reader {
    /// Shows `visit` every page, and every extent in the state or in a page, deleted topics' too. Each partition's come
    /// in order.
    pub async fn survey<'a>(&self, state: &'a State, visit: impl FnMut(&Held<'a>)) -> Vec<Unreadable<'a>> {
        let visit = Mutex::new(visit);
        let (mut walks, mut unreadable) = (FuturesUnordered::new(), Vec::new());
        for topic in state.all_topics() {
            for (index, partition) in topic.partitions() {
                if walks.len() == PARALLEL_PARTITIONS {
                    unreadable.extend(walks.next().await.into_iter().flatten());
                }
                walks.push(self.survey_partition(topic, index, partition, &visit));
            }
        }
        unreadable.extend(walks.concat().await);
        unreadable
    }

    async fn survey_partition<'a>(
        &self,
        topic: &'a Topic,
        index: u32,
        partition: &'a Partition,
        visit: &Mutex<impl FnMut(&Held<'a>)>,
    ) -> Vec<Unreadable<'a>> {
        let (mut walk, mut ordinal, mut unreadable) = (self.walk(partition, 0), 0, Vec::new());
        while let Some(extent) = walk.next() {
            let held = Held { topic, index, partition, ordinal, extent };
            visit.lock()(&held);
            if !held.extent.is_page() {
                ordinal += 1;
            } else if let Err(error) = walk.enter(&held.extent).await {
                ordinal += 1;
                unreadable.push((held, error));
            }
        }
        unreadable
    }
}
