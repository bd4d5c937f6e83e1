//! Takes erased records out of the caches, once the compactor has replaced the blocks that held them.
//!
//! Until then those blocks are still read for their other records. Afterwards the state refers to none of them, and
//! nothing says which they were, because a block may have had such records only among its dead bytes.

use std::sync::Arc;
use std::time::Duration;

use siltlog_manifest::Manifest;
use siltlog_metadata::State;
use siltlog_metadata::erasures::{ErasureStage, TopicErasures};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::cache::BlockCache;

/// Keeps the task that watches erasures alive. The task ends when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct ErasureWatch(watch::Receiver<()>);

/// The state is looked at no more often than this, so a stream of erasures cannot keep the cache empty.
const PAUSE: Duration = Duration::from_secs(2);

impl ErasureWatch {
    /// Starts the task, which empties the memory of `cache` whenever an erasure has been rewritten or collected.
    pub fn start(manifest: &Manifest, cache: BlockCache) -> Self {
        let ((advanced, receiver), mut states) = (watch::channel(()), manifest.subscribe());
        let mut seen = stages_passed(&states.borrow_and_update());
        manifest.host().spawn(async move {
            let follow = async {
                while states.changed().await.is_ok() {
                    let passed = stages_passed(&Arc::clone(&states.borrow_and_update()));
                    if std::mem::replace(&mut seen, passed) != passed {
                        cache.clear_memory();
                        advanced.send_replace(());
                        sleep(PAUSE).await;
                    }
                }
            };
            tokio::select! {
                biased;
                () = advanced.closed() => {}
                () = follow => {}
            }
        });
        Self(receiver)
    }

    /// Resolves once an erasure has been rewritten or collected, since this last resolved.
    pub async fn advanced(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

/// Collection counts too, because a slow read of an older state may have cached a block again since the rewrite.
fn stages_passed(state: &State) -> u64 {
    let passed = |erasures: &TopicErasures| {
        erasures.reached(ErasureStage::Rewritten) + erasures.reached(ErasureStage::Collected)
    };
    state.all_erasures().map(passed).sum()
}
