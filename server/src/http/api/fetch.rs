//! The route that reads a page of one partition's records.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, Query};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::FutureExt;
use serde::Deserialize;
use siltlog_metadata::Offset;
use siltlog_metadata::access::AclOperation::Read;
use siltlog_metadata::access::Resource;
use siltlog_reader::{
    Fetch, Fetched, OffsetSpec, PartitionCursor, RangeReader, ReadError, RecordSink, RoundOutcome, ScanGrant, TimeRange,
};
use siltlog_records::follow::can_read_from_snapshot;
use siltlog_records::record::JsonBuffer;
use siltlog_segment::Record;
use tokio::time::{Instant, timeout_at};
use utoipa::{IntoParams, ToSchema};

use super::{ServerState, choose_partitions, find_topic};
use crate::http::HttpServer;
use crate::http::auth::AuthContext;
use crate::http::connection::Connection;
use crate::http::problem::Problem;

#[derive(Deserialize, IntoParams)]
pub(super) struct PartitionPath {
    #[param(example = "orders", min_length = 1)]
    topic: String,
    #[param(example = 0, maximum = 2147483647)]
    partition: u32,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct FetchQuery {
    /// `start` (the default), `end`, an offset, a time in ISO 8601, or a span back from now such as `-2h`.
    #[param(example = "start")]
    from: Option<String>,
    /// The most records to return. A response also ends after about 8 MiB.
    #[param(minimum = 1, maximum = 100000, default = 1000)]
    limit: Option<u32>,
    /// How long to wait if there is no record yet, such as `500ms` or `30s`; at most a minute.
    #[param(example = "0s")]
    wait: Option<String>,
}

/// A page of one partition's records.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes what is written piece by piece")]
#[schema(as = Page)]
struct FetchResponse {
    records: Vec<RecordSchema>,
    /// The offset to pass as `from` for the next page.
    next_offset: i64,
    start_offset: i64,
    end_offset: i64,
}

/// A stored record. Bytes that are not UTF-8 come under a `_base64` name instead, and a null field is distinct from an
/// empty one.
#[derive(ToSchema)]
#[schema(as = Record)]
#[expect(dead_code, reason = "it describes what is written piece by piece")]
pub(super) struct RecordSchema {
    topic: String,
    partition: u32,
    offset: i64,
    /// Milliseconds since 1970, or -1 for none.
    timestamp: i64,
    #[serde(flatten)]
    pair: KeyValueSchema,
    headers: Vec<KeyValueSchema>,
    key_decoded: Option<DecodedSchema>,
    value_decoded: Option<DecodedSchema>,
}

/// A key or a value that names a schema. A search or a tail gives it if `decode` is true.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes what is written piece by piece")]
#[schema(as = Decoded)]
struct DecodedSchema {
    /// Its JSON form. That is given as text, so that no parser rounds its numbers on the way.
    json: Option<String>,
    /// It is null for Kafka Connect's JSON, which carries its own schema.
    schema_id: Option<i32>,
    schema_name: Option<String>,
    /// Why it could not be decoded. The other fields are then absent.
    error: Option<String>,
}

/// The key and the value of a record or of a header.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes what is written piece by piece")]
#[schema(as = Pair)]
struct KeyValueSchema {
    key: Option<String>,
    key_base64: Option<String>,
    value: Option<String>,
    value_base64: Option<String>,
}

/// Writes the records of one fetch as JSON, until the page has as many records or bytes as it may.
struct PageSink {
    topic: Arc<str>,
    json: JsonBuffer,
    /// Whether the page already has a record, so that the next one needs a comma before it.
    needs_comma: bool,
    count: usize,
    max_count: usize,
    max_bytes: usize,
}

/// A part of a response body, which holds its memory until the socket has taken it.
pub(super) struct BodyChunk {
    size_bytes: usize,
    pub pieces: Box<dyn Iterator<Item = Bytes> + Send>,
}

const PAGE_BYTES: usize = 8 << 20;
pub(super) const FETCH_BYTES: usize = 1 << 20;
/// The most fetches for one page. A long run of aborted records fills no page, and must still end one.
const MAX_FETCHES: usize = 64;
const MAX_WAIT: Duration = Duration::from_secs(60);

/// Read a partition
///
/// Answers with committed records, in order. With `wait`, it answers as soon as there is one.
#[utoipa::path(
    get, path = "/v1/topics/{topic}/partitions/{partition}/records", tag = "records", params(PartitionPath, FetchQuery),
    responses(
        (status = 200, description = "The records, if there are any.", body = FetchResponse),
        (status = 404, description = "There is no such topic or partition."),
        (status = 416, description = "The offset is outside `start_offset` to `end_offset`."),
        (status = 422, description = "A parameter has a value that it cannot have."),
    ),
)]
pub(super) async fn fetch(
    server: ServerState,
    auth: AuthContext,
    Extension(connection): Extension<Arc<Connection>>,
    Path(PartitionPath { topic, partition }): Path<PartitionPath>,
    Query(query): Query<FetchQuery>,
) -> Result<Response, Problem> {
    auth.check(Read, Resource::Topic(&topic)).await?;
    let from = query.from.map_or(Ok(OffsetSpec::Start), |text| super::place("from", &text))?;
    let mut records_left = super::limit(query.limit, 1000, 100_000)?;
    let wait = query.wait.map_or(Ok(Duration::ZERO), |text| super::wait(&text, MAX_WAIT))?;
    let (deadline, node, snapshot) = (Instant::now() + wait, &server.node, server.node.manifest.snapshot());
    // A request that waits is answered as soon as it has one record.
    let needed = if wait.is_zero() { records_left as i64 } else { 1 };
    let known = snapshot.topic_named(&topic).and_then(|topic| topic.partition(partition));
    let is_snapshot_enough = known.is_some_and(|partition| can_read_from_snapshot(partition, from, needed));
    let state = if is_snapshot_enough { snapshot } else { server.head().await? };
    let topic = find_topic(&state, &topic)?;
    choose_partitions(topic, Some(partition))?;
    let mut offset = node.reader.offset_of(&state, topic, partition, from, server.now_ms()).await?;
    let name = topic.name.clone();
    // A time only says where to begin and filters no record, because the next request goes on from an offset.
    let mut range = RangeReader::new(
        &node.reader,
        topic.id,
        TimeRange::default(),
        vec![PartitionCursor::unbounded(partition, offset)],
    );
    drop(state);

    let mut source = connection.source.lock().await;
    let (mut chunks, mut size_bytes, mut bounds) = (Vec::new(), 0, (Offset::ZERO, Offset::ZERO));
    for _ in 0..MAX_FETCHES {
        let may_wait = || Instant::now() < deadline && !server.stop.is_cancelled();
        let fetch = Fetch { min_bytes: usize::from(size_bytes == 0 && may_wait()), ..range.next_fetch(FETCH_BYTES) };
        let give_up = async { drop(timeout_at(deadline, server.stop.cancelled()).await) };
        let Fetched { partitions, memory: _blocks, .. } =
            source.fetch(&server.frontend, &server.frontend.metrics.http, &fetch, give_up).await;
        let mut stable_offset = Offset::ZERO;
        if let Ok(fetched) = &partitions[0] {
            (stable_offset, bounds) = (fetched.stable_offset, (fetched.start_offset, fetched.end_offset));
        }
        let (topic, max_bytes) = (name.clone(), PAGE_BYTES - size_bytes);
        let sink = PageSink {
            topic,
            json: JsonBuffer::default(),
            needs_comma: size_bytes > 0,
            count: 0,
            max_count: records_left,
            max_bytes,
        };
        let RoundOutcome { sink: PageSink { json, count, .. }, memory, failure, .. } =
            range.read(&fetch, partitions, sink).await;
        match failure {
            None => {}
            // The records before a failure are served. The next request then starts at the failure, and reports it.
            Some(_) if size_bytes > 0 => break,
            Some((_, ReadError::NoSuchTopic(_))) => return Err(Problem::no_such_topic(&name)),
            Some((_, error)) => return Err(error.into()),
        }
        let next_offset = range.cursors()[0].next_offset;
        // A page that already holds memory ends here rather than wait for more.
        let chunk = BodyChunk::new(&server, json, memory);
        let chunk = if size_bytes == 0 { Some(chunk.await) } else { chunk.now_or_never() };
        let Some(chunk) = chunk.transpose()? else { break };
        (offset, records_left, size_bytes) = (next_offset, records_left - count, size_bytes + chunk.size_bytes);
        chunks.push(chunk);
        if records_left == 0 || size_bytes >= PAGE_BYTES || (offset >= stable_offset && (size_bytes > 0 || !may_wait()))
        {
            break;
        }
    }
    // The permission may have been revoked while the request waited.
    auth.check(Read, Resource::Topic(&name)).await?;
    let fields = format!(r#""next_offset":{offset},"start_offset":{},"end_offset":{}"#, bounds.0, bounds.1);
    Ok(page(chunks, fields.as_bytes()))
}

/// A response that is a JSON object with these `records`, followed by the other `fields`.
pub(super) fn page(mut records: Vec<BodyChunk>, fields: &[u8]) -> Response {
    records.insert(0, BodyChunk::from(br#"{"records":["#.to_vec()));
    records.push(BodyChunk::from([b"],", fields, b"}"].concat()));
    let length = records.iter().map(|chunk| chunk.size_bytes).sum::<usize>().to_string();
    let pieces = records.into_iter().flat_map(|chunk| chunk.pieces).map(Ok::<_, Infallible>);
    let body = Body::from_stream(futures_util::stream::iter(pieces));
    ([(header::CONTENT_TYPE, "application/json"), (header::CONTENT_LENGTH, &length)], body).into_response()
}

impl BodyChunk {
    /// Moves `json` from the `memory` under which it was written to the budget for responses, and waits for room there.
    pub async fn new(server: &HttpServer, json: JsonBuffer, memory: Option<ScanGrant>) -> Result<Self, Problem> {
        let (size_bytes, (bytes, escapes)) = (json.sent_bytes(), json.into_parts());
        let mut bytes = server.responses.admit(bytes).await?;
        if let Some(memory) = memory {
            bytes = memory.release_with(bytes);
        }
        let pieces: Box<dyn Iterator<Item = Bytes> + Send> = match escapes.is_empty() {
            true => Box::new(std::iter::once(bytes)),
            false => Box::new(escapes.apply(bytes).map(Bytes::from)),
        };
        Ok(Self { size_bytes, pieces })
    }
}

/// This is for bytes that are too few to count against a budget.
impl From<Vec<u8>> for BodyChunk {
    fn from(bytes: Vec<u8>) -> Self {
        Self { size_bytes: bytes.len(), pieces: Box::new(std::iter::once(bytes.into())) }
    }
}

impl RecordSink for PageSink {
    fn take(&mut self, partition: u32, offset: Offset, record: &Record<'_>) {
        if std::mem::replace(&mut self.needs_comma, true) {
            self.json.push(b",");
        }
        self.json.push_record(&self.topic, partition, offset, record);
        self.count += 1;
    }

    fn is_full(&self) -> bool {
        self.count == self.max_count || self.json.sent_bytes() >= self.max_bytes
    }

    fn output_bytes(&self) -> usize {
        self.json.sent_bytes()
    }
}
