//! Measures the store alone, with plain requests through object_store, as a baseline for Siltlog's rates.

use std::time::Instant;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use object_store::path::Path;
use rand::rngs::StdRng;
use rand::{RngCore, SeedableRng};
use siltlog_rig::Store;
use tokio::runtime::Runtime;

use crate::deployment::SEGMENTS;

const PUT_BYTES: usize = 8 << 20;

/// The bytes that were read or written, and how long that took.
pub struct Transfer {
    pub bytes: u64,
    pub seconds: f64,
}

/// Reads the segments from start to end in ranges, and stops early after `max_gets` requests.
pub fn get_ranges(store: &Store, range_bytes: u64, in_flight: usize, max_gets: usize) -> Transfer {
    let ranges = store.sizes(SEGMENTS).into_iter().flat_map(|(key, size)| {
        let starts = (0..size).step_by(range_bytes as usize);
        starts.map(move |start| (Path::from(key.as_str()), start..size.min(start + range_bytes)))
    });
    let client = store.s3_client();
    let get = |(key, range)| {
        let client = client.clone();
        async move { client.get_range(&key, range).await.expect("read a range").len() as u64 }
    };
    transfer(ranges.take(max_gets).map(get), in_flight)
}

/// Writes objects of 8 MiB.
pub fn put_objects(store: &Store, mebibytes: u64, in_flight: usize) -> Transfer {
    let mut body = vec![0; PUT_BYTES];
    StdRng::seed_from_u64(1).fill_bytes(&mut body);
    let (client, body) = (store.s3_client(), Bytes::from(body));
    let put = |number| {
        let (client, body, key) = (client.clone(), body.clone(), Path::from(format!("raw/{mebibytes}-{number}")));
        async move { client.put(&key, body.into()).await.map(|_| PUT_BYTES as u64).expect("write an object") }
    };
    transfer((0..(mebibytes << 20).div_ceil(PUT_BYTES as u64)).map(put), in_flight)
}

fn transfer(requests: impl Iterator<Item: Future<Output = u64> + Send + 'static>, in_flight: usize) -> Transfer {
    let runtime = Runtime::new().expect("start a runtime");
    let sizes = stream::iter(requests).map(tokio::spawn).buffer_unordered(in_flight);
    let start = Instant::now();
    let bytes = runtime.block_on(sizes.try_fold(0, async |sum, size| Ok(sum + size))).expect("every request ends");
    Transfer { bytes, seconds: start.elapsed().as_secs_f64() }
}
