//! The route that follows a topic as server-sent events. An event's id says where every partition stands, so a client
//! can resume at any node.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Query};
use axum::http::{HeaderMap, HeaderValue, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde::Deserialize;
use siltlog_metadata::access::AclOperation::Read;
use siltlog_metadata::access::Resource;
use siltlog_metadata::{Offset, Topic, TopicId};
use siltlog_reader::{Fetched, OffsetSpec, RecordSink, RoundOutcome};
use siltlog_records::follow::TopicFollower;
use siltlog_records::record::JsonBuffer;
use siltlog_records::{Cursor, Filter, RecordSelector};
use siltlog_segment::Record;
use tokio::time::{Instant, timeout_at};
use utoipa::IntoParams;

use super::fetch::{BodyChunk, FETCH_BYTES};
use super::{ServerState, TopicPath, choose_partitions, find_topic, removed};
use crate::http::HttpServer;
use crate::http::auth::AuthContext;
use crate::http::problem::{Code, Problem};
use crate::http::response::to_json;
use crate::source::FetchSource;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct TailQuery {
    /// `end` (the default), `start`, an offset, a time in ISO 8601, or a span back from now such as `-2h`. A time
    /// selects exactly the records whose timestamps are at or after it.
    #[param(example = "start")]
    from: Option<String>,
    /// Read only this partition.
    #[param(maximum = 2147483647)]
    partition: Option<u32>,
    /// Return only records with this key.
    key: Option<String>,
    /// Return only records that have this text in their key, their value or a header, even if it is spelled there with
    /// JSON's escapes. Case matters.
    text: Option<String>,
    /// Whether a `key` or `text` such as `ff 00 41` also matches those bytes in a binary field.
    hex: Option<bool>,
    /// Whether a key or a value that has a schema also comes decoded, as `key_decoded` or `value_decoded`. `key` and
    /// `text` match the decoded forms in any case.
    decode: Option<bool>,
    /// End after this many records.
    #[param(minimum = 1, maximum = 2147483647)]
    limit: Option<u32>,
    /// End once there has been nothing to read for this long, such as `30s`. By default, the stream never ends.
    #[param(example = "0s")]
    wait: Option<String>,
}

/// The state of one client's stream.
struct Tail {
    server: Arc<HttpServer>,
    auth: AuthContext,
    source: FetchSource,
    topic: TopicId,
    follower: TopicFollower,
    /// It holds no events between calls of [`Self::next`].
    events: EventSink,
    /// The stream ends once nothing has been read for this long.
    wait: Duration,
    last_read_at: Instant,
    last_sent_at: Instant,
    /// Whether records have been sent since the client was last told that it has caught up.
    is_behind: bool,
}

/// Writes matching records as events, and keeps the cursor that serves as their id.
#[derive(Clone)]
struct EventSink {
    topic: Arc<str>,
    selector: RecordSelector,
    cursor: Cursor,
    records_left: usize,
    /// The events that have not been sent. The last is left open, so that [`Self::take_events`] can add an id or a
    /// comment to it.
    text: JsonBuffer,
}

/// With more partitions than this, an id would dwarf its record, so only the last of the events that are sent together
/// has one.
const MAX_PARTITIONS_PER_EVENT: usize = 128;
/// An id for more partitions than this might not fit in a request's headers.
const MAX_PARTITIONS: usize = 20_000;
/// How long one fetch waits for records, and so how often the tail looks for new partitions.
const FETCH_WAIT: Duration = Duration::from_secs(1);
/// An idle stream sends an id this often, because proxies close a connection that is silent for long.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);
const MAX_WAIT: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// Follow a topic
///
/// Each committed record is the data of one event, and each partition's come in order. Events carry ids; with
/// `Last-Event-ID`, the stream goes on after that event and `from` is ignored. A failure after the stream has begun
/// ends it with an event named `problem`. If some partitions no longer have the place `from`, an event named `removed`
/// lists them first, as a search does. The comment `caught up` marks each point at which nothing more was there to
/// send.
#[utoipa::path(
    get, path = "/v1/topics/{topic}/tail", tag = "records",
    params(TopicPath, TailQuery, ("Last-Event-ID" = Option<String>, Header, nullable = false)),
    responses(
        (status = 200, description = "Server-sent events.", content_type = "text/event-stream"),
        (status = 404, description = "There is no such topic or partition."),
        (status = 409, description = "The id is of other partitions, or of an earlier topic of this name."),
        (status = 416, description = "An offset is outside `start_offset` to `end_offset`."),
        (status = 422, description = "A parameter has a value that it cannot have."),
    ),
)]
pub(super) async fn tail(
    server: ServerState,
    auth: AuthContext,
    Path(TopicPath { topic }): Path<TopicPath>,
    Query(query): Query<TailQuery>,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    auth.check(Read, Resource::Topic(&topic)).await?;
    let from = query.from.map_or(Ok(OffsetSpec::End), |text| super::place("from", &text))?;
    let wait = query.wait.map_or(Ok(MAX_WAIT), |text| super::wait(&text, MAX_WAIT))?;
    let records_left = query.limit.map_or(Ok(usize::MAX), |limit| super::limit(Some(limit), 1, i32::MAX as u32))?;
    let head = server.head().await?;
    let topic = find_topic(&head, &topic)?;
    let partitions = choose_partitions(topic, query.partition)?;
    if partitions.len() > MAX_PARTITIONS {
        return Err(Code::Invalid.because(format!("a tail covers at most {MAX_PARTITIONS} partitions; name one")));
    }
    let last_id = headers.get("last-event-id").filter(|id| !id.is_empty());
    let (cursor, removed) = match last_id {
        Some(id) => (parse_event_id(id, topic, &partitions)?, Vec::new()),
        None => {
            TopicFollower::first_cursor(&server.node.reader, &head, topic, partitions, from, server.now_ms()).await?
        }
    };
    let follower = TopicFollower::resume(&server.node.reader, topic, &cursor, query.partition.is_none());
    let follower = follower.map_err(|(partition, error)| Problem::from(error).of_partition(partition))?;

    // The stream opens with an id, so that a client that is cut off before its first record misses none.
    let mut first = format!("retry: 1000\nid: {cursor}\n\n").into_bytes();
    if !removed.is_empty() {
        first.extend([b"event: removed\ndata: ", &removed::to_json_array(removed)[..], b"\n\n"].concat());
    }
    let filter = Filter::new(query.key, query.text.as_deref(), query.hex.unwrap_or_default());
    let selector = RecordSelector::new(filter, auth.schema_catalog(), query.decode.unwrap_or_default());
    let tail = Tail {
        server: server.0,
        auth,
        source: FetchSource::default(),
        topic: topic.id,
        follower,
        events: EventSink { topic: topic.name.clone(), selector, cursor, records_left, text: JsonBuffer::default() },
        wait,
        last_read_at: Instant::now(),
        last_sent_at: Instant::now(),
        // The last connection may have broken just before the client was to be told that it had caught up.
        is_behind: last_id.is_some(),
    };
    let rest = futures_util::stream::unfold(Some(tail), |tail| async move {
        let mut tail = tail?;
        match tail.next().await {
            Ok(events) => Some((events?, Some(tail))),
            Err(problem) => Some(([b"event: problem\ndata: ", &to_json(&problem)[..], b"\n\n"].concat().into(), None)),
        }
    });
    let events = futures_util::stream::iter([BodyChunk::from(first)]).chain(rest);
    let events = events.flat_map(|events| futures_util::stream::iter(events.pieces));
    let body = Body::from_stream(events.map(Ok::<_, Infallible>));
    Ok(([(header::CONTENT_TYPE.as_str(), "text/event-stream"), ("x-accel-buffering", "no")], body).into_response())
}

/// Reads `Last-Event-ID`, which must come from a tail of these partitions of this topic.
fn parse_event_id(id: &HeaderValue, topic: &Topic, partitions: &Range<u32>) -> Result<Cursor, Problem> {
    let cursor = id.to_str().ok().and_then(Cursor::parse);
    let cursor = cursor.ok_or_else(|| Code::Invalid.because("Last-Event-ID is not the id of an event"))?;
    if !cursor.is_for(topic, partitions) {
        return Err(Code::Changed.because("Last-Event-ID is of other partitions, or of an earlier topic of this name"));
    }
    Ok(cursor)
}

impl Tail {
    /// Waits for the next whole events to send. Returns `None` at the end of the stream.
    async fn next(&mut self) -> Result<Option<BodyChunk>, Problem> {
        let server = self.server.clone();
        while !self.events.is_full() && !server.stop.is_cancelled() {
            let key = self.events.selector.key_lookup().filter(|_| self.follower.is_in_sealed_history()).cloned();
            let RoundOutcome { sink, memory, is_caught_up, failure } = match &key {
                Some(key) => {
                    self.prepare_round().await?;
                    self.follower.read_by_key(key, self.events.clone()).await
                }
                None => {
                    let fetch = self.follower.next_fetch(FETCH_BYTES);
                    let deadline = (Instant::now() + FETCH_WAIT).min(self.last_read_at + self.wait);
                    let give_up = async { drop(timeout_at(deadline, server.stop.cancelled()).await) };
                    let Fetched { partitions, memory: _blocks, .. } =
                        self.source.fetch(&server.frontend, &server.frontend.metrics.http, &fetch, give_up).await;
                    self.prepare_round().await?;
                    self.follower.read(&fetch, partitions, self.events.clone()).await
                }
            };
            if let Some((partition, error)) = failure {
                return Err(Problem::from(error).of_partition(partition));
            }
            self.events = sink;
            self.follower.update_cursor(&mut self.events.cursor);
            if memory.is_some() || key.is_some() {
                self.last_read_at = Instant::now();
            } else if self.last_read_at.elapsed() >= self.wait {
                break;
            }
            self.is_behind |= !self.events.text.is_empty();
            let has_caught_up = is_caught_up && std::mem::take(&mut self.is_behind);
            if !self.events.text.is_empty() || has_caught_up || self.last_sent_at.elapsed() >= KEEPALIVE_INTERVAL {
                self.last_sent_at = Instant::now();
                return BodyChunk::new(&server, self.events.take_events(has_caught_up), memory).await.map(Some);
            }
        }
        Ok(None)
    }

    /// Checks that the client may still read the topic, and gives the events' cursor any new partitions.
    async fn prepare_round(&mut self) -> Result<(), Problem> {
        // The topic may have been deleted and restored under another name, to which other ACLs apply.
        let name = self.server.node.manifest.snapshot().topic(self.topic).map(|topic| topic.name.clone());
        self.auth.check(Read, Resource::Topic(&name.unwrap_or(self.events.topic.clone()))).await?;
        self.follower.update_cursor(&mut self.events.cursor);
        Ok(())
    }
}

impl EventSink {
    fn has_id_per_event(&self) -> bool {
        self.cursor.offsets.len() <= MAX_PARTITIONS_PER_EVENT
    }

    fn write_id(&mut self) {
        self.text.push(format!("id: {}\n", self.cursor).as_bytes());
    }

    /// Takes the events that have been written. If there are none it gives an id alone, because the filter may have
    /// skipped many records that a resuming client need not wait for again.
    fn take_events(&mut self, has_caught_up: bool) -> JsonBuffer {
        if self.text.is_empty() || !self.has_id_per_event() {
            self.write_id();
        }
        self.text.push(if has_caught_up { b": caught up\n\n" } else { b"\n" });
        std::mem::take(&mut self.text)
    }
}

impl RecordSink for EventSink {
    fn take(&mut self, partition: u32, offset: Offset, record: &Record<'_>) {
        let Some(shown) = self.selector.select(record) else { return };
        self.cursor.advance_past(partition, offset);
        self.records_left -= 1;
        self.text.push(if self.text.is_empty() { b"data: " } else { b"\ndata: " });
        self.text.push_record(&self.topic, partition, offset, record);
        self.text.add_decoded(&shown);
        self.text.push(b"\n");
        if self.has_id_per_event() {
            self.write_id();
        }
    }

    fn is_full(&self) -> bool {
        self.records_left == 0
    }

    fn output_bytes(&self) -> usize {
        self.text.sent_bytes()
    }
}
