//! Makes uncompressed batches, as a producer without idempotence would.

use bytes::Bytes;
use rand::RngCore;
use siltlog_segment::{BatchBuilder, Codec, Record};
use siltlog_store::Host;

pub fn now_ms() -> i64 {
    Host::system().now_ms()
}

/// A record for each of `keys`, with a value that does not compress.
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

/// Records of this moment, with values that do not compress.
pub fn keyless_batch(records: usize, value_bytes: usize, rng: &mut impl RngCore) -> Bytes {
    random_batch(std::iter::repeat_n(None, records), value_bytes, now_ms(), rng)
}
