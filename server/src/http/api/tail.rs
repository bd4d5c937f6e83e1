//! Server-sent events. An event's id says where every partition stands, so a client can resume at any node.

use std::convert::Infallible;
use std::io::Write;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Query};
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::StreamExt;
use serde::Deserialize;
use siltlog_admin::{Bookmark, Filter, record};
use siltlog_manifest::TopicId;
use siltlog_manifest::state::access::Operation::Read;
use siltlog_manifest::state::access::Resource;
use siltlog_manifest::state::{Topic, TopicRef};
use siltlog_reader::{Fetch, Fetched, Isolation, Part, Place, ReadError, Want};
use tokio::time::{Instant, timeout_at};
use utoipa::IntoParams;

use super::fetch::{FETCH_BYTES, unreadable};
use super::{Shared, TopicPath, choose_partitions, find_topic};
use crate::http::answer::to_json;
use crate::http::login::Visitor;
use crate::http::problem::{Code, Problem};
use crate::http::{Door, LIGHT_BYTES};
use crate::source::Source;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct TailQuery {
    /// `end` (the default), `start`, an offset, a time in ISO 8601, or a span back from now such as `-2h`.
    #[param(example = "start")]
    from: Option<String>,
    /// Only this one.
    #[param(maximum = 2147483647)]
    partition: Option<u32>,
    /// Only records with this key.
    key: Option<String>,
    /// Only records that have this in their key, their value or a header. Case matters.
    text: Option<String>,
    /// End after this many records.
    #[param(minimum = 1, maximum = 2147483647)]
    limit: Option<u32>,
    /// End once there has been nothing to read for this long, such as `30s`. By default, never.
    #[param(example = "0s")]
    wait: Option<String>,
}

struct Tail {
    door: Arc<Door>,
    visitor: Visitor,
    source: Source,
    topic: TopicId,
    /// Whether partitions that are added join in.
    is_whole: bool,
    pen: Pen,
    wait: Duration,
    read_at: Instant,
    sent_at: Instant,
    round: usize,
}

/// Writes events, and keeps their place.
#[derive(Clone)]
struct Pen {
    topic: Arc<str>,
    filter: Filter,
    bookmark: Bookmark,
    records_left: usize,
}

/// With more, an id would dwarf its record, so only the last of each run of events has one.
const MAX_PARTITIONS_PER_EVENT: usize = 128;
/// An id for more might not fit a request's headers.
const MAX_PARTITIONS: usize = 20_000;
const RUN_BYTES: usize = 4 << 20;
/// How often it looks for new partitions.
const ROUND: Duration = Duration::from_secs(1);
/// Proxies close a connection that is silent for long.
const HEARTBEAT: Duration = Duration::from_secs(15);
const MAX_WAIT: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// Follow a topic
///
/// Each committed record is the data of one event, and each partition's come in order. Events carry ids; with
/// `Last-Event-ID`, the stream goes on after that event and `from` is ignored. A failure after the stream has begun ends
/// it with an event named `problem`.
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
    door: Shared,
    visitor: Visitor,
    Path(TopicPath { topic }): Path<TopicPath>,
    Query(query): Query<TailQuery>,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    visitor.check(Read, Resource::Topic(&topic)).await?;
    let from = query.from.map_or(Ok(Place::End), |text| super::place("from", &text))?;
    let wait = query.wait.map_or(Ok(MAX_WAIT), |text| super::wait(&text, MAX_WAIT))?;
    let records_left = query.limit.map_or(Ok(usize::MAX), |limit| super::limit(Some(limit), 1, i32::MAX as u32))?;
    let head = door.head().await?;
    let topic = find_topic(&head, &topic)?;
    let partitions = choose_partitions(topic, query.partition)?;
    if partitions.len() > MAX_PARTITIONS {
        return Err(Code::Invalid.because(format!("a tail covers at most {MAX_PARTITIONS} partitions; name one")));
    }
    let bookmark = match (headers.get("last-event-id").filter(|id| !id.is_empty()), from) {
        (Some(id), _) => {
            let bookmark = id.to_str().ok().and_then(Bookmark::parse);
            let bookmark = bookmark.ok_or_else(|| Code::Invalid.because("Last-Event-ID is not the id of an event"))?;
            let foreign =
                || Code::Changed.because("Last-Event-ID is of other partitions, or of an earlier topic of this name");
            Some(bookmark).filter(|bookmark| bookmark.fits(topic, &partitions)).ok_or_else(foreign)?
        }
        (None, Place::Offset(offset)) if partitions.len() == 1 => Bookmark::new(topic, partitions.start, vec![offset]),
        (None, from) => {
            let offsets = door.node.reader.offsets_of(&head, topic, partitions.clone(), from, door.now_ms()).await?;
            Bookmark::new(topic, partitions.start, offsets)
        }
    };
    check_range(topic, &bookmark)?;

    // So a client that is cut off before its first record misses none.
    let first = Bytes::from(format!("retry: 1000\nid: {bookmark}\n\n"));
    let pen = Pen {
        topic: topic.name.clone(),
        filter: Filter::new(query.key, query.text.as_deref()),
        bookmark,
        records_left,
    };
    let (now, is_whole) = (Instant::now(), query.partition.is_none());
    let tail = Tail {
        door: door.0,
        visitor,
        source: Source::default(),
        topic: topic.id,
        is_whole,
        pen,
        wait,
        read_at: now,
        sent_at: now,
        round: 0,
    };
    let rest = futures_util::stream::unfold(Some(tail), |tail| async move {
        let mut tail = tail?;
        match tail.next().await {
            Ok(events) => Some((events?, Some(tail))),
            Err(problem) => Some(([b"event: problem\ndata: ", &to_json(&problem)[..], b"\n\n"].concat().into(), None)),
        }
    });
    let events = futures_util::stream::iter([first]).chain(rest);
    let body = Body::from_stream(events.map(Ok::<_, Infallible>));
    Ok(([(header::CONTENT_TYPE.as_str(), "text/event-stream"), ("x-accel-buffering", "no")], body).into_response())
}

fn check_range(topic: &Topic, bookmark: &Bookmark) -> Result<(), Problem> {
    for (index, offset) in bookmark.partitions().zip(&bookmark.offsets) {
        let partition = topic.partition(index).ok_or(ReadError::NoSuchPartition)?;
        let (start_offset, end_offset) = (partition.start_offset(), partition.end_offset());
        if !(start_offset..=end_offset).contains(offset) {
            return Err(Problem::from(ReadError::OutOfRange { start_offset, end_offset }).of_partition(index));
        }
    }
    Ok(())
}

impl Tail {
    /// Some whole events, or `None` at the end.
    async fn next(&mut self) -> Result<Option<Bytes>, Problem> {
        let door = self.door.clone();
        while self.pen.records_left > 0 && !door.stop.is_cancelled() {
            let (fetch, deadline) = (self.next_fetch(), (Instant::now() + ROUND).min(self.read_at + self.wait));
            let give_up = async { drop(timeout_at(deadline, door.stop.cancelled()).await) };
            let Fetched { parts, memory: _memory, .. } =
                self.source.fetch(&door.node, &door.node.meters.http, &fetch, give_up).await;
            // It may have been deleted and restored under another name.
            let name = door.node.manifest.snapshot().topic(self.topic).map(|topic| topic.name.clone());
            self.visitor.check(Read, Resource::Topic(&name.unwrap_or(self.pen.topic.clone()))).await?;
            let mut read = Vec::new();
            for (want, part) in fetch.wants.iter().zip(parts) {
                let part = part.map_err(|error| Problem::from(error).of_partition(want.partition))?;
                read.extend((!part.batches.is_empty()).then_some((want.partition, part)));
            }
            let mut events = Vec::new();
            if !read.is_empty() {
                let mut pen = self.pen.clone();
                (events, self.pen) =
                    door.work(LIGHT_BYTES, move || pen.write(&read).map(|events| (events, pen))).await?;
                self.read_at = Instant::now();
            } else if self.read_at.elapsed() >= self.wait {
                break;
            }
            if events.is_empty() && self.sent_at.elapsed() >= HEARTBEAT {
                // A filter may have passed over much, which a client that resumes need not wait for again.
                events = format!("id: {}\n\n", self.pen.bookmark).into_bytes();
            }
            if !events.is_empty() {
                self.sent_at = Instant::now();
                return door.leaving.lodge(events).await.map(Some);
            }
        }
        Ok(None)
    }

    fn next_fetch(&mut self) -> Fetch {
        let bookmark = &mut self.pen.bookmark;
        if let Some(topic) = self.door.node.manifest.snapshot().topic(self.topic).filter(|_| self.is_whole) {
            bookmark.offsets.resize(bookmark.offsets.len().max(topic.partition_count() as usize), 0);
        }
        let want = |(partition, offset): (u32, &i64)| Want {
            topic: TopicRef::Id(self.topic),
            partition,
            offset: *offset,
            max_bytes: FETCH_BYTES,
        };
        let mut wants = Vec::from_iter(bookmark.partitions().zip(&bookmark.offsets).map(want));
        // Each partition gets its turn at the front, where an oversized batch is let through.
        self.round = (self.round + 1) % wants.len();
        wants.rotate_left(self.round);
        Fetch { wants, max_bytes: FETCH_BYTES, min_bytes: 1, isolation: Isolation::Committed }
    }
}

impl Pen {
    fn write(&mut self, parts: &[(u32, Part)]) -> Result<Vec<u8>, Problem> {
        const WHOLE: &str = "memory takes any write";
        let (mut events, has_ids) = (Vec::new(), self.bookmark.offsets.len() <= MAX_PARTITIONS_PER_EVENT);
        for (partition, part) in parts {
            let at = (partition - self.bookmark.partitions().start) as usize;
            let stopped = part.visit_committed(self.bookmark.offsets[at], |offset, record| {
                if self.records_left == 0 || events.len() >= RUN_BYTES {
                    return ControlFlow::Break(offset);
                }
                if self.filter.takes(record) {
                    (self.bookmark.offsets[at], self.records_left) = (offset + 1, self.records_left - 1);
                    events.extend(b"data: ");
                    record::write(&mut events, &self.topic, *partition, offset, record).expect(WHOLE);
                    if has_ids {
                        write!(events, "\nid: {}", self.bookmark).expect(WHOLE);
                    }
                    events.extend(b"\n\n");
                }
                ControlFlow::Continue(())
            });
            self.bookmark.offsets[at] = stopped.map_err(unreadable)?.unwrap_or(part.next_offset);
        }
        if !has_ids && !events.is_empty() {
            events.pop();
            write!(events, "id: {}\n\n", self.bookmark).expect(WHOLE);
        }
        Ok(events)
    }
}
