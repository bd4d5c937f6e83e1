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
use siltlog_metadata::access::AclOperation::Read;
use siltlog_metadata::access::Resource;
use siltlog_reader::{Fetch, Fetched, Memory, PartitionCursor, Place, RangeReader, ReadError, Round, Sink, Times};
use siltlog_records::follow::can_read_from_snapshot;
use siltlog_records::record::JsonBuffer;
use siltlog_segment::Record;
use tokio::time::{Instant, timeout_at};
use utoipa::{IntoParams, ToSchema};

use super::{Shared, choose_partitions, find_topic};
use crate::http::Door;
use crate::http::connection::Connection;
use crate::http::login::AuthContext;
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
    /// The most records. An answer also ends after about 8 MiB.
    #[param(minimum = 1, maximum = 100000, default = 1000)]
    limit: Option<u32>,
    /// How long to wait if there is no record yet, such as `500ms` or `30s`; at most a minute.
    #[param(example = "0s")]
    wait: Option<String>,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes what is written piece by piece")]
struct Page {
    records: Vec<StoredRecord>,
    /// The `from` that goes on.
    next_offset: i64,
    start_offset: i64,
    end_offset: i64,
}

/// Bytes that are not UTF-8 come under a `_base64` name instead. Null is not empty.
#[derive(ToSchema)]
#[schema(as = Record)]
#[expect(dead_code, reason = "it describes what is written piece by piece")]
pub(super) struct StoredRecord {
    topic: String,
    partition: u32,
    offset: i64,
    /// Milliseconds since 1970, or -1 for none.
    timestamp: i64,
    #[serde(flatten)]
    pair: Pair,
    headers: Vec<Pair>,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes what is written piece by piece")]
struct Pair {
    key: Option<String>,
    key_base64: Option<String>,
    value: Option<String>,
    value_base64: Option<String>,
}

/// Some of a page's records.
struct Piece {
    topic: Arc<str>,
    json: JsonBuffer,
    /// Whether the page has a record before the next one, which then needs a comma.
    has_begun: bool,
    count: usize,
    max_count: usize,
    max_bytes: usize,
}

/// Part of an answer, which holds its memory until the socket has taken it.
pub(super) struct Outgoing {
    size_bytes: usize,
    pub pieces: Box<dyn Iterator<Item = Bytes> + Send>,
}

const PAGE_BYTES: usize = 8 << 20;
pub(super) const FETCH_BYTES: usize = 1 << 20;
/// A long run of aborted records ends a page too.
const MAX_FETCHES: usize = 64;
const MAX_WAIT: Duration = Duration::from_secs(60);

/// Read a partition
///
/// Answers with committed records, in order. With `wait`, it answers as soon as there is one.
#[utoipa::path(
    get, path = "/v1/topics/{topic}/partitions/{partition}/records", tag = "records", params(PartitionPath, FetchQuery),
    responses(
        (status = 200, description = "The records, if there are any.", body = Page),
        (status = 404, description = "There is no such topic or partition."),
        (status = 416, description = "The offset is outside `start_offset` to `end_offset`."),
        (status = 422, description = "A parameter has a value that it cannot have."),
    ),
)]
pub(super) async fn fetch(
    door: Shared,
    visitor: AuthContext,
    Extension(connection): Extension<Arc<Connection>>,
    Path(PartitionPath { topic, partition }): Path<PartitionPath>,
    Query(query): Query<FetchQuery>,
) -> Result<Response, Problem> {
    visitor.check(Read, Resource::Topic(&topic)).await?;
    let from = query.from.map_or(Ok(Place::Start), |text| super::place("from", &text))?;
    let mut left = super::limit(query.limit, 1000, 100_000)?;
    let wait = query.wait.map_or(Ok(Duration::ZERO), |text| super::wait(&text, MAX_WAIT))?;
    let (deadline, node, snapshot) = (Instant::now() + wait, &door.node, door.node.manifest.snapshot());
    // A request that waits is answered as soon as it has one record.
    let needed = if wait.is_zero() { left as i64 } else { 1 };
    let known = snapshot.topic_named(&topic).and_then(|topic| topic.partition(partition));
    let is_snapshot_enough = known.is_some_and(|partition| can_read_from_snapshot(partition, from, needed));
    let state = if is_snapshot_enough { snapshot } else { door.head().await? };
    let topic = find_topic(&state, &topic)?;
    choose_partitions(topic, Some(partition))?;
    let mut offset = node.reader.offset_of(&state, topic, partition, from, door.now_ms()).await?;
    let name = topic.name.clone();
    // A time only says where to begin, since the next request goes on from an offset.
    let mut range =
        RangeReader::new(&node.reader, topic.id, Times::default(), vec![PartitionCursor::endless(partition, offset)]);
    drop(state);

    let mut source = connection.source.lock().await;
    let (mut pieces, mut size_bytes, mut ends) = (Vec::new(), 0, (0, 0));
    for _ in 0..MAX_FETCHES {
        let may_wait = || Instant::now() < deadline && !door.stop.is_cancelled();
        let fetch = Fetch { min_bytes: usize::from(size_bytes == 0 && may_wait()), ..range.next_fetch(FETCH_BYTES) };
        let give_up = async { drop(timeout_at(deadline, door.stop.cancelled()).await) };
        let Fetched { partitions: parts, memory: _blocks, .. } =
            source.fetch(node, &node.meters.http, &fetch, give_up).await;
        let mut stable_offset = 0;
        if let Ok(part) = &parts[0] {
            (stable_offset, ends) = (part.stable_offset, (part.start_offset, part.end_offset));
        }
        let (topic, max_bytes) = (name.clone(), PAGE_BYTES - size_bytes);
        let piece = Piece {
            topic,
            json: JsonBuffer::default(),
            has_begun: size_bytes > 0,
            count: 0,
            max_count: left,
            max_bytes,
        };
        let Round { sink: Piece { json, count, .. }, memory, failure, .. } = range.read(&fetch, parts, piece).await;
        match failure {
            None => {}
            // What comes before a failure is served; the next request then starts at the failure, and reports it.
            Some(_) if size_bytes > 0 => break,
            Some((_, ReadError::NoSuchTopic(_))) => return Err(Problem::no_such_topic(&name)),
            Some((_, error)) => return Err(error.into()),
        }
        let next_offset = range.cursors()[0].next_offset;
        // A page that holds memory ends rather than wait for more.
        let outgoing = Outgoing::new(&door, json, memory);
        let outgoing = if size_bytes == 0 { Some(outgoing.await) } else { outgoing.now_or_never() };
        let Some(outgoing) = outgoing.transpose()? else { break };
        (offset, left, size_bytes) = (next_offset, left - count, size_bytes + outgoing.size_bytes);
        pieces.push(outgoing);
        if left == 0 || size_bytes >= PAGE_BYTES || (offset >= stable_offset && (size_bytes > 0 || !may_wait())) {
            break;
        }
    }
    // The right may have been taken away while it waited.
    visitor.check(Read, Resource::Topic(&name)).await?;
    let fields = format!(r#""next_offset":{offset},"start_offset":{},"end_offset":{}"#, ends.0, ends.1);
    Ok(page(pieces, fields.as_bytes()))
}

/// A JSON object with these `records`, and then the other `fields`.
pub(super) fn page(mut records: Vec<Outgoing>, fields: &[u8]) -> Response {
    records.insert(0, Outgoing::from(br#"{"records":["#.to_vec()));
    records.push(Outgoing::from([b"],", fields, b"}"].concat()));
    let length = records.iter().map(|part| part.size_bytes).sum::<usize>().to_string();
    let pieces = records.into_iter().flat_map(|part| part.pieces).map(Ok::<_, Infallible>);
    let body = Body::from_stream(futures_util::stream::iter(pieces));
    ([(header::CONTENT_TYPE, "application/json"), (header::CONTENT_LENGTH, &length)], body).into_response()
}

impl Outgoing {
    /// Moves `json` from the `memory` under which it was written to the budget for answers, and waits for room there.
    pub async fn new(door: &Door, json: JsonBuffer, memory: Option<Memory>) -> Result<Self, Problem> {
        let (size_bytes, (bytes, escapes)) = (json.sent_bytes(), json.into_parts());
        let mut bytes = door.leaving.lodge(bytes).await?;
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

/// For what is too small to count in a budget.
impl From<Vec<u8>> for Outgoing {
    fn from(bytes: Vec<u8>) -> Self {
        Self { size_bytes: bytes.len(), pieces: Box::new(std::iter::once(bytes.into())) }
    }
}

impl Sink for Piece {
    fn take(&mut self, partition: u32, offset: i64, record: &Record<'_>) {
        if std::mem::replace(&mut self.has_begun, true) {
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
