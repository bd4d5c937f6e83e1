//! Builds a long history quickly, by running the real writer and compactor in this process.

use std::collections::BTreeMap;
use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::StdRng;
use siltlog_compactor::{Compactor, CompactorOptions, SizeTargets};
use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_metadata::{CreateTopic, Request, TopicId, TopicRef};
use siltlog_store::{Access, Host, Store};
use siltlog_writer::{IncomingBatch, Writer, WriterOptions};
use tokio::runtime::Runtime;
use tokio::time::timeout;

use crate::records::keyless_batch;

pub const TOPIC: &str = "history";

const VALUE_BYTES: usize = 16;
const MEMORY_BYTES: usize = 1 << 30;
const COMPACT_INTERVAL: Duration = Duration::from_millis(5);
const SEAL_TIMEOUT: Duration = Duration::from_secs(300);

/// Leaves [`TOPIC`] with `extents_each` sealed extents, of one record, in each partition.
pub fn build(bucket: &siltlog_rig::Store, partitions: u32, extents_each: u32) {
    Runtime::new().expect("start a runtime").block_on(async {
        let store = Store::from_object_store(bucket.s3_client(), Host::system());
        let manifest = Manifest::open(store, ManifestOptions::new(Access::Create)).await.expect("create the store");
        let topic = TopicId::from_random(manifest.host().random());
        let create =
            Request::CreateTopic(CreateTopic { topic, name: TOPIC.into(), partitions, config: BTreeMap::new() });
        manifest.submit(create).await.expect("create the topic");

        let options = WriterOptions::new(Duration::ZERO, MEMORY_BYTES);
        let writer = Writer::start(manifest.clone(), options);
        // A one-off pass goes through the whole index, so one for each round would take quadratic time.
        let background = compactor(&manifest, Duration::from_secs(3600));
        tokio::select! {
            () = background.run_forever(COMPACT_INTERVAL) => unreachable!("the compactor runs until it is dropped"),
            () = produce_rounds(&manifest, &writer, topic, partitions, extents_each) => {}
        }
        let summary = compactor(&manifest, Duration::ZERO).run_once().await.expect("finish compacting");
        assert!(summary.problems.is_empty(), "{summary:?}");
        manifest.finish_background_writes().await;
    });
}

/// Returns a compactor for which every segment counts as full, as most of a year's would be. So it merges none, and
/// each round's extents remain.
fn compactor(manifest: &Manifest, gc_grace: Duration) -> Compactor {
    let size_targets = SizeTargets { finished_segment_bytes: 0, ..SizeTargets::default() };
    Compactor::new(manifest.clone(), CompactorOptions { size_targets, ..CompactorOptions::new(MEMORY_BYTES, gc_grace) })
}

/// Each round gives every partition a batch, and waits until they are sealed.
async fn produce_rounds(manifest: &Manifest, writer: &Writer, topic: TopicId, partitions: u32, rounds: u32) {
    let (mut states, mut rng) = (manifest.subscribe(), StdRng::seed_from_u64(1));
    for _ in 0..rounds {
        let batch = keyless_batch(1, VALUE_BYTES, &mut rng);
        let memory = writer.budget().take(batch.len() * partitions as usize).await;
        let incoming = |partition| IncomingBatch { topic: TopicRef::Id(topic), partition, batch: batch.clone() };
        let receipt = writer.stream().append((0..partitions).map(incoming).collect(), memory).await;
        for outcome in receipt.outcomes(std::future::pending::<()>()).await {
            outcome.expect("append a batch");
        }
        manifest.sync().await.expect("read the head");
        let sealed = timeout(SEAL_TIMEOUT, states.wait_for(|state| state.fresh_count() == 0)).await;
        drop(sealed.expect("a round is sealed in time").expect("the manifest is open"));
    }
}
