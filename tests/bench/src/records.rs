//! Makes uncompressed batches, as a producer without idempotence would.

use bytes::Bytes;
use rand::rngs::StdRng;
use rand::{RngCore, SeedableRng};
use siltlog_segment::{BatchBuilder, Codec, Record};
use siltlog_store::Host;

use crate::connection::{Connection, TopicBatches};

pub const BULK_VALUE_BYTES: usize = 1024;
/// The number of records in a bulk batch, which brings it just under Kafka's default size limit.
pub const BULK_RECORDS: usize = 960;

pub fn now_ms() -> i64 {
    Host::system().now_ms()
}

/// Builds a batch with a record for each of `keys`, whose values do not compress.
pub fn random_batch(
    keys: impl IntoIterator<Item = Option<String>>,
    value_bytes: usize,
    timestamp_ms: i64,
    rng: &mut impl RngCore,
) -> Bytes {
    let (mut builder, mut value) = (BatchBuilder::default(), vec![0; value_bytes]);
    for key in keys {
        rng.fill_bytes(&mut value);
        let key = key.as_deref().map(str::as_bytes);
        builder.push(&Record { timestamp_ms, key, value: Some(&value), ..Record::default() });
    }
    builder.finish(Codec::None, None)
}

/// Builds a batch of records with no keys, the current time, and values that do not compress.
pub fn keyless_batch(records: usize, value_bytes: usize, rng: &mut impl RngCore) -> Bytes {
    random_batch(std::iter::repeat_n(None, records), value_bytes, now_ms(), rng)
}

/// Creates a topic and fills its partitions evenly with records like those of the bulk workload. Returns how many it
/// stored.
pub fn fill_topic(connection: &mut Connection, topic: &str, partitions: u32, mebibytes: u32) -> u64 {
    connection.create_topics(&[topic], partitions, &[]);
    add_records(connection, topic, partitions, mebibytes)
}

/// Like [`fill_topic`], for a topic that exists.
pub fn add_records(connection: &mut Connection, topic: &str, partitions: u32, mebibytes: u32) -> u64 {
    let requests = ((mebibytes as usize) << 20).div_ceil(partitions as usize * BULK_RECORDS * BULK_VALUE_BYTES);
    let mut rng = StdRng::seed_from_u64(1);
    let mut batches = || (0..partitions).map(|_| keyless_batch(BULK_RECORDS, BULK_VALUE_BYTES, &mut rng)).collect();
    connection.produce((0..requests).map(|_| vec![TopicBatches { topic, batches: batches() }]));
    (requests * BULK_RECORDS) as u64 * u64::from(partitions)
}
