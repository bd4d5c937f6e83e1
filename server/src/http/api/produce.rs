//! `POST /v1/topics/{topic}/records`. The node stores the records; this file reads the body and writes the response.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Query};
use axum::http::{HeaderMap, HeaderValue};
use axum::response::Response;
use bytes::Bytes;
use serde::Deserialize;
use siltlog_admin::check_topic_name;
use siltlog_metadata::State;
use siltlog_metadata::access::{AclOperation, Resource};
use siltlog_node::{AppendClient, AppendRequest, AppendRequestError, RecordSource, RequestKey, StoredRecords};
use siltlog_records::record::{InvalidField, RecordForm};
use siltlog_records::time::{TimeUnit, timestamp_ms};
use siltlog_segment::{Header, Record};
use siltlog_store::Grant;
use tokio::time::Instant;
use utoipa::{IntoParams, ToSchema};

use super::{ServerState, TopicPath, no_such_partition_message};
use crate::http::auth::AuthContext;
use crate::http::problem::{Code, Problem};
use crate::http::response::ResponsePermit;
use crate::http::{HttpServer, body, record_body, response, wait_for_capacity};
use crate::metrics::RecordTotals;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ProduceQuery {
    /// Store the records only in the topic that has this `id`. If that topic has been deleted, none is created, and a
    /// newer topic with the same name gets nothing.
    topic_id: Option<String>,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes what is parsed piece by piece")]
#[serde(untagged)]
enum NewRecords<'a> {
    Many(Vec<RecordForm<'a>>),
    One(RecordForm<'a>),
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes what is written piece by piece")]
struct Produced {
    /// Where each record was stored, in the order of the request.
    offsets: Vec<RecordPosition>,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes what is written piece by piece")]
#[schema(as = Landing)]
struct RecordPosition {
    partition: u32,
    offset: i64,
}

/// The text of a request's body, which holds records in their JSON form.
struct JsonRecords(String);

/// The rights and the limits of one request.
struct HttpClient<'a> {
    server: &'a HttpServer,
    auth: &'a AuthContext,
    body_bytes: usize,
    /// The memory that was taken when the body arrived, until the first attempt uses it.
    memory: Option<Grant>,
}

const MAX_BODY_BYTES: usize = 64 << 20;
const MAX_KEY_BYTES: usize = 255;
/// This counts from when the body has arrived. It is shorter than the 29 s after which some gateways give up.
const TIMEOUT: Duration = Duration::from_secs(25);
/// About what each record's partition and offset take in the response.
const RESPONSE_BYTES_PER_RECORD: usize = 40;

/// Store records
///
/// All records are checked before any is stored, and then land in one commit, across partitions too. A missing topic is
/// created unless the node has `--no-auto-create`. A request has at most 64 MiB and 500,000 records.
#[utoipa::path(
    post, path = "/v1/topics/{topic}/records", tag = "records",
    params(
        TopicPath,
        ProduceQuery,
        (
            "Idempotency-Key" = Option<String>, Header, nullable = false, min_length = 1, max_length = 255,
            description = "For 30 minutes, the same body with the same key is stored once in this topic, at any writer.",
        ),
    ),
    request_body(
        description = "A JSON array of records, or records one after another, as in JSON Lines.",
        content((NewRecords = "application/json"), (RecordForm = "application/x-ndjson")),
    ),
    responses(
        (
            status = 200, description = "The records are in the bucket.", body = Produced,
            headers(("Idempotent-Replayed" = bool, description = "An earlier request with this key stored them.")),
        ),
        (status = 404, description = "There is no such topic and this node creates none, or it has another `topic_id`."),
        (status = 409, description = "The store has as many topics as it can, or the topic keeps changing."),
    ),
)]
pub(super) async fn produce(
    server: ServerState,
    auth: AuthContext,
    Path(TopicPath { topic }): Path<TopicPath>,
    Query(ProduceQuery { topic_id }): Query<ProduceQuery>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Problem> {
    let (mut began_at, arrived_ms) = (Instant::now(), server.now_ms());
    let stored = async {
        auth.check(AclOperation::Write, Resource::Topic(&topic)).await?;
        server.check_writer()?;
        check_topic_name(&topic)?;
        let key = idempotency_key(&headers)?;
        let body::BodyText { text, reservation } = body::read(&server, &headers, body, MAX_BODY_BYTES).await?;
        began_at = Instant::now();
        let mut client = HttpClient { server: &server, auth: &auth, body_bytes: text.len(), memory: None };
        client.memory = Some(client.take_memory().await?);
        drop(reservation);
        let hashed_bytes = key.as_ref().map_or(0, |_| text.len());
        let hash = move || (key.map(|key| RequestKey::new(key, text.as_bytes())), JsonRecords(text));
        let (key, records) = server.offload_if_large(hashed_bytes, hash).await;
        let (auto_create, deadline) = (server.options.auto_create, began_at + TIMEOUT);
        let request = AppendRequest { topic, topic_id, auto_create, records, key, arrived_ms, deadline };
        server.node.append_atomically(request, client).await
    };
    let stored = stored.await;
    let totals = stored.as_ref().ok().and_then(|stored| {
        Some(RecordTotals { records: stored.partitions.len() as u64, size_bytes: stored.stored_bytes? as u64 })
    });
    server.frontend.metrics.http.record_produce(began_at, totals.unwrap_or_default(), stored.is_ok());
    let stored = stored?;
    let mut response =
        response::json(vec![server.offload_if_large(stored.partitions.len() * 4, move || to_json(stored)).await]);
    if totals.is_none() {
        response.headers_mut().insert("idempotent-replayed", HeaderValue::from_static("true"));
    }
    Ok(response)
}

/// Returns the value of the `Idempotency-Key` header, if the request has one.
fn idempotency_key(headers: &HeaderMap) -> Result<Option<Vec<u8>>, Problem> {
    match Vec::from_iter(headers.get_all("idempotency-key").iter().map(HeaderValue::as_bytes))[..] {
        [] => Ok(None),
        [key] if (1..=MAX_KEY_BYTES).contains(&key.len()) => Ok(Some(key.to_vec())),
        _ => Err(Code::Invalid.because(format!("give one Idempotency-Key, of 1 to {MAX_KEY_BYTES} bytes"))),
    }
}

/// Writes the response in the form of [`Produced`], without building a value for each record.
fn to_json(stored: StoredRecords<ResponsePermit>) -> Bytes {
    let mut next_offsets =
        BTreeMap::from_iter(stored.first_offsets.iter().map(|first| (first.partition, first.offset)));
    let mut json = br#"{"offsets":["#.to_vec();
    for (index, partition) in stored.partitions.iter().enumerate() {
        let (offset, comma) = (next_offsets.entry(*partition).or_default(), if index == 0 { "" } else { "," });
        write!(json, r#"{comma}{{"partition":{partition},"offset":{offset}}}"#).expect("memory takes any write");
        *offset += 1;
    }
    json.extend(b"]}");
    stored.response_permit.fill(json)
}

impl RecordSource for JsonRecords {
    type Error = Problem;

    fn for_each(
        &self,
        now_ms: i64,
        mut visit: impl FnMut(Option<u32>, &Record<'_>) -> Result<(), AppendRequestError>,
    ) -> Result<(), Problem> {
        record_body::for_each_record(&self.0, |form: RecordForm<'_>| {
            let (key, value, headers) = (form.key()?, form.value()?, form.headers()?);
            let time_ms = form.timestamp.map(|time| timestamp_ms(time, Some(TimeUnit::Ms))).transpose()?;
            let headers = headers.iter().map(|(key, value)| Header { key, value: value.as_deref() }).collect();
            let timestamp_ms = time_ms.unwrap_or(now_ms);
            Ok(visit(form.partition, &Record { timestamp_ms, key: key.as_deref(), value: value.as_deref(), headers })?)
        })
    }

    fn is_malformed(problem: &Problem) -> bool {
        problem.code == Code::Malformed
    }
}

impl AppendClient<Problem> for HttpClient<'_> {
    type ResponsePermit = ResponsePermit;

    async fn offload<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        self.server.offload_if_large(self.body_bytes, work).await
    }

    async fn head(&self) -> Result<Arc<State>, Problem> {
        self.server.head().await
    }

    /// The memory covers the batches and the text, which is kept in case the topic turns out to have changed.
    async fn take_memory(&mut self) -> Result<Grant, Problem> {
        match self.memory.take() {
            Some(memory) => Ok(memory),
            None => wait_for_capacity(self.server.node.writer.budget().take(2 * self.body_bytes + 1024)).await,
        }
    }

    async fn reserve_response(&self, record_count: usize) -> Result<ResponsePermit, Problem> {
        self.server.responses.reserve(record_count * RESPONSE_BYTES_PER_RECORD).await
    }

    async fn check_write(&self, topic: &str) -> Result<(), Problem> {
        self.auth.check(AclOperation::Write, Resource::Topic(topic)).await
    }

    async fn check_create(&self, topic: &str) -> Result<(), Problem> {
        self.auth.check_create(topic).await
    }
}

impl From<AppendRequestError> for Problem {
    fn from(error: AppendRequestError) -> Self {
        match error {
            AppendRequestError::NoSuchTopic(name) => Self::no_such_topic(&name),
            AppendRequestError::WrongTopicId { topic, id } => {
                Code::NoSuchTopic.because(format!("the topic that is now called {topic:?} does not have the id {id}"))
            }
            AppendRequestError::NoSuchPartition { partition, partition_count } => {
                Code::Invalid.because(no_such_partition_message(partition, partition_count))
            }
            AppendRequestError::KeyReused => {
                Code::KeyReused.because("this Idempotency-Key has been used in this topic with another body")
            }
            AppendRequestError::TopicKeepsChanging => {
                Code::Changed.because("the topic keeps being deleted; nothing was stored")
            }
            AppendRequestError::TimedOut => {
                Code::Unavailable.because("the store is too slow to answer; no record was stored")
            }
            AppendRequestError::CreateTopic(error) => error.into(),
            AppendRequestError::Append(error) => error.into(),
        }
    }
}

impl From<InvalidField> for Problem {
    fn from(error: InvalidField) -> Self {
        Code::Invalid.because(error)
    }
}
