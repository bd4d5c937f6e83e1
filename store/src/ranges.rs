//! Reads several ranges of one object with one request, each straight into a buffer of its own.
//!
//! Slices of one answer would keep all of it alive, and cutting it up afterwards would copy every byte again.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{GetOptions, GetResultPayload, ObjectMeta, ObjectStoreExt};

use crate::error::describe_error;
use crate::store::{READ_TIMEOUT, none_if_missing};
use crate::{RequestKind, RequestUsage, Store, StoreError};

/// The bytes of one requested range, and their checksum.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RangeBytes {
    pub bytes: Bytes,
    pub checksum: u32,
}

/// Distinguishes an object from another that has replaced it under the same key.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ObjectVersion {
    pub size_bytes: u64,
    pub e_tag: Option<String>,
}

/// The checksum function. It is applied to each range as soon as that is complete, while it is still in the processor's
/// cache.
type Checksum = fn(&[u8]) -> u32;

impl Store {
    /// Reads as much of `range` as the object has. Returns `None` if there is no object.
    pub async fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>, StoreError> {
        Ok(self.get_range_and_version(key, range).await?.map(|(bytes, _)| bytes))
    }

    /// Like [`Self::get_range`], and also returns the version, for an object that others may replace between two reads.
    pub async fn get_range_and_version(
        &self,
        key: &str,
        range: Range<u64>,
    ) -> Result<Option<(Bytes, ObjectVersion)>, StoreError> {
        let found = self.get_ranges_and_version(key, &[range], |_| 0).await?;
        Ok(found.map(|(mut results, version)| (results.remove(0).bytes, version)))
    }

    /// Like [`Self::get_range`], for one or more ranges that are in order and do not overlap.
    pub async fn get_ranges(
        &self,
        key: &str,
        ranges: &[Range<u64>],
        checksum: Checksum,
    ) -> Result<Option<Vec<RangeBytes>>, StoreError> {
        Ok(self.get_ranges_and_version(key, ranges, checksum).await?.map(|(results, _)| results))
    }

    async fn get_ranges_and_version(
        &self,
        key: &str,
        ranges: &[Range<u64>],
        checksum: Checksum,
    ) -> Result<Option<(Vec<RangeBytes>, ObjectVersion)>, StoreError> {
        assert!(ranges.is_sorted_by(|range, next| range.end <= next.start), "the ranges of a read overlap");
        let key = &*self.stored_key(key);
        let span = ranges[0].start..ranges[ranges.len() - 1].end;
        let get = || async {
            match self.read_ranges(key, span.clone(), ranges, checksum).await {
                // A range that starts past the end gives a generic error. A HEAD shows whether the object is just
                // short, which must not be reported as an outage.
                Err(error @ object_store::Error::Generic { .. }) if is_about_range(&error) => {
                    self.count(RequestKind::Head, RequestUsage { requests: 1, ..RequestUsage::default() });
                    match self.0.objects.head(&Path::from(key)).await {
                        Ok(found) if found.size <= span.start => {
                            Ok(Some((vec![RangeBytes::new(Vec::new(), checksum); ranges.len()], found.into())))
                        }
                        _ => Err(error),
                    }
                }
                answer => answer,
            }
        };
        self.hedged_request_with_retries(RequestKind::Get, key, span.end - span.start, READ_TIMEOUT, get).await
    }

    async fn read_ranges(
        &self,
        key: &str,
        span: Range<u64>,
        ranges: &[Range<u64>],
        checksum: Checksum,
    ) -> object_store::Result<Option<(Vec<RangeBytes>, ObjectVersion)>> {
        let options = GetOptions::new().with_range(Some(span));
        let Some(object) = none_if_missing(self.0.objects.get_opts(&Path::from(key), options).await)? else {
            return Ok(None);
        };
        let sent = object.range;
        let ranges = Vec::from_iter(ranges.iter().map(|range| range.start.min(sent.end)..range.end.min(sent.end)));
        let results = match object.payload {
            GetResultPayload::Stream(body) => split_body(body, sent.start, &ranges, checksum).await?,
            GetResultPayload::File(file, _) => {
                let read = self.host().offload(move || read_file_ranges(file, &ranges, checksum)).await;
                read.map_err(|error| object_store::Error::Generic { store: "directory", source: error.into() })?
            }
        };
        self.count(RequestKind::Get, RequestUsage { bytes: sent.end - sent.start, ..RequestUsage::default() });
        Ok(Some((results, object.meta.into())))
    }
}

impl From<ObjectMeta> for ObjectVersion {
    fn from(object: ObjectMeta) -> Self {
        Self { size_bytes: object.size, e_tag: object.e_tag }
    }
}

impl RangeBytes {
    fn new(bytes: Vec<u8>, checksum: Checksum) -> Self {
        Self { checksum: checksum(&bytes), bytes: bytes.into() }
    }
}

/// Whether the error mentions the range. After any other error, a HEAD would only add to the load of a store that is
/// struggling.
fn is_about_range(error: &object_store::Error) -> bool {
    describe_error(error).to_ascii_lowercase().contains("range")
}

fn buffer(range: &Range<u64>) -> Vec<u8> {
    Vec::with_capacity((range.end - range.start) as usize)
}

/// Copies each of `ranges` out of a response. `body` begins at `position` in its object.
async fn split_body(
    body: BoxStream<'static, object_store::Result<Bytes>>,
    mut position: u64,
    ranges: &[Range<u64>],
    checksum: Checksum,
) -> object_store::Result<Vec<RangeBytes>> {
    let (mut results, mut chunk, mut body) = (Vec::with_capacity(ranges.len()), Bytes::new(), body.fuse());
    for range in ranges {
        let mut bytes = buffer(range);
        while position < range.end {
            if chunk.is_empty() {
                let Some(next) = body.try_next().await? else { break };
                chunk = next;
            }
            let part = chunk.split_to(chunk.len().min((range.end - position) as usize));
            bytes.extend_from_slice(&part[part.len().min(range.start.saturating_sub(position) as usize)..]);
            position += part.len() as u64;
        }
        results.push(RangeBytes::new(bytes, checksum));
    }
    // A connection is reused only if its response was read to the end.
    while body.try_next().await?.is_some() {}
    Ok(results)
}

fn read_file_ranges(mut file: File, ranges: &[Range<u64>], checksum: Checksum) -> std::io::Result<Vec<RangeBytes>> {
    let read_range = |range: &Range<u64>| {
        let mut bytes = buffer(range);
        file.seek(SeekFrom::Start(range.start))?;
        (&file).take(range.end - range.start).read_to_end(&mut bytes)?;
        Ok(RangeBytes::new(bytes, checksum))
    };
    ranges.iter().map(read_range).collect()
}

#[cfg(test)]
mod tests {
    use futures_util::stream;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_read_that_the_store_refuses_costs_no_head() {
        let client = crate::faulty::Bucket::default().client(1);
        client.store.upload("k", &["v".into()]).await.unwrap();
        client.inject_once(RequestKind::Get, "", crate::faulty::Fault::Refuse);
        assert_eq!(client.store.get_range("k", 0..1).await.unwrap().unwrap(), "v");
        assert_eq!(client.store.meter().usage(RequestKind::Head).requests, 0);
    }

    #[tokio::test]
    async fn ranges_are_the_same_however_the_body_is_chunked() {
        for chunk_bytes in 1..=10 {
            let chunks = b"2345678901".chunks(chunk_bytes).map(|chunk| Ok(Bytes::from_static(chunk)));
            let length = |bytes: &[u8]| bytes.len() as u32;
            let results =
                split_body(stream::iter(chunks).boxed(), 2, &[2..4, 4..5, 8..8, 9..12], length).await.unwrap();
            assert_eq!(results, ["23", "4", "", "901"].map(|text| RangeBytes::new(text.into(), length)));
        }
    }
}
