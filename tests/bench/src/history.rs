//! Builds a long history quickly, by running the real writer and compactor in this process.

use std::collections::BTreeMap;
use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::StdRng;
use siltlog_manifest::state::{Request, TopicRef};
use siltlog_manifest::{Manifest, ManifestOptions, TopicId};
use siltlog_store::{Access, Host, Store};
use siltlog_writer::{Incoming, Writer, WriterOptions};
use tokio::runtime::Runtime;

use crate::records::keyless_batch;

pub const TOPIC: &str = "history";

const VALUE_BYTES: usize = 16;
const MEMORY_BYTES: usize = 256 << 20;

/// Leaves [`TOPIC`] with `extents_each` sealed extents, of one record, in each partition.
pub fn build(bucket: &siltlog_rig::Store, partitions: u32, extents_each: u32) {
    Runtime::new().expect("start a runtime").block_on(async {
        let store = Store::over(bucket.s3_client(), Host::system());
        let manifest = Manifest::open(store, ManifestOptions::new(Access::Create)).await.expect("create the store");
        let topic = TopicId::random(manifest.host());
        let create = Request::CreateTopic { topic, name: TOPIC.into(), partitions, config: BTreeMap::new() };
        manifest.submit(create).await.expect("create the topic");

        let options = WriterOptions { flush_interval: Duration::ZERO, memory_bytes: MEMORY_BYTES, witness: None };
        let (writer, mut rng) = (Writer::start(manifest.clone(), options), StdRng::seed_from_u64(1));
        for _ in 0..extents_each {
            append_to_each(&writer, topic, partitions, &mut rng).await;
        }
        manifest.close().await;
    });
}

async fn append_to_each(writer: &Writer, topic: TopicId, partitions: u32, rng: &mut StdRng) {
    let batch = keyless_batch(1, VALUE_BYTES, rng);
    let memory = writer.budget().take(batch.len() * partitions as usize).await;
    let incoming = |partition| Incoming { topic: TopicRef::Id(topic), partition, batch: batch.clone() };
    let receipt = writer.stream().append((0..partitions).map(incoming).collect(), memory).await;
    for outcome in receipt.outcomes(std::future::pending::<()>()).await {
        outcome.expect("append a batch");
    }
}
