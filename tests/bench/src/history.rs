//! Builds a long history or a large backlog quickly, by running the real writer and compactor in this process.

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
const BACKLOG_VALUE_BYTES: usize = 100;
const MEMORY_BYTES: usize = 1 << 30;
const COMPACT_INTERVAL: Duration = Duration::from_millis(5);
const SEAL_TIMEOUT: Duration = Duration::from_secs(300);

/// Leaves [`TOPIC`] with `extents_each` sealed extents, of one record, in each partition.
pub fn build(bucket: &siltlog_rig::Store, partitions: u32, extents_each: u32) {
    Runtime::new().expect("start a runtime").block_on(async {
        let mut producer = Producer::create(bucket, partitions).await;
        let manifest = producer.manifest.clone();
        let background = compactor(&manifest, Duration::from_secs(3600));
        tokio::select! {
            () = background.run_forever(COMPACT_INTERVAL) => unreachable!("the compactor runs until it is dropped"),
            () = producer.append_sealed_rounds(extents_each) => {}
        }
        let summary = compactor(&manifest, Duration::ZERO).run_once().await.expect("finish compacting");
        assert!(summary.problems.is_empty(), "{summary:?}");
        manifest.finish_background_writes().await;
    });
}

/// Leaves [`TOPIC`] with `extents_each` fresh extents in each partition. Three quarters of them are in a checkpoint,
/// and the others in the commits after it.
pub fn build_backlog(bucket: &siltlog_rig::Store, partitions: u32, extents_each: u32) {
    Runtime::new().expect("start a runtime").block_on(async {
        let mut producer = Producer::create(bucket, partitions).await;
        for round in 0..extents_each {
            if round == extents_each / 4 * 3 {
                producer.manifest.submit(Request::AdvanceEpoch(())).await.expect("close the volume");
            }
            producer.append_round(BACKLOG_VALUE_BYTES).await;
        }
        producer.manifest.finish_background_writes().await;
    });
}

/// Returns a compactor for which every segment counts as full, as most of a year's would be. So it merges none, and
/// each round's extents remain.
fn compactor(manifest: &Manifest, gc_grace: Duration) -> Compactor {
    let size_targets = SizeTargets { finished_segment_bytes: 0, ..SizeTargets::default() };
    Compactor::new(manifest.clone(), CompactorOptions { size_targets, ..CompactorOptions::new(MEMORY_BYTES, gc_grace) })
}

/// Writes to every partition of [`TOPIC`] in a new store.
struct Producer {
    manifest: Manifest,
    writer: Writer,
    topic: TopicId,
    partitions: u32,
    rng: StdRng,
}

impl Producer {
    async fn create(bucket: &siltlog_rig::Store, partitions: u32) -> Self {
        let store = Store::from_object_store(bucket.s3_client(), Host::system());
        let manifest = Manifest::open(store, ManifestOptions::new(Access::Create)).await.expect("create the store");
        let topic = TopicId::from_random(manifest.host().random());
        let create =
            Request::CreateTopic(CreateTopic { topic, name: TOPIC.into(), partitions, config: BTreeMap::new() });
        manifest.submit(create).await.expect("create the topic");
        let writer = Writer::start(manifest.clone(), WriterOptions::new(Duration::ZERO, MEMORY_BYTES));
        Self { manifest, writer, topic, partitions, rng: StdRng::seed_from_u64(1) }
    }

    /// Gives every partition a batch of one record.
    async fn append_round(&mut self, value_bytes: usize) {
        let (batch, topic) = (keyless_batch(1, value_bytes, &mut self.rng), self.topic);
        let memory = self.writer.budget().take(batch.len() * self.partitions as usize).await;
        let incoming = |partition| IncomingBatch { topic: TopicRef::Id(topic), partition, batch: batch.clone() };
        let receipt = self.writer.stream().append((0..self.partitions).map(incoming).collect(), memory).await;
        for outcome in receipt.outcomes(std::future::pending::<()>()).await {
            outcome.expect("append a batch");
        }
    }

    /// Waits after each round until it is sealed.
    async fn append_sealed_rounds(&mut self, rounds: u32) {
        let mut states = self.manifest.subscribe();
        for _ in 0..rounds {
            self.append_round(VALUE_BYTES).await;
            self.manifest.sync().await.expect("read the head");
            let sealed = timeout(SEAL_TIMEOUT, states.wait_for(|state| state.fresh_count() == 0)).await;
            drop(sealed.expect("a round is sealed in time").expect("the manifest is open"));
        }
    }
}
