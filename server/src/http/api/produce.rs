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
use sha2::{Digest, Sha256};
use siltlog_admin::check_topic_name;
use siltlog_admin::record::{BadField, RecordForm};
use siltlog_admin::when::{TimeUnit, timestamp_ms};
use siltlog_metadata::access::{AclOperation, Resource};
use siltlog_metadata::{FirstOffset, IdempotencyKey, IdempotencyRecord, State, Topic, TopicConfig};
use siltlog_segment::{Header, Record};
use siltlog_store::Grant;
use siltlog_writer::{AppendError, AtomicAppend, Dated, Packing, check_record, partition_of};
use tokio::time::{Instant, sleep_until, timeout_at};
use utoipa::{IntoParams, ToSchema};

use super::{Shared, TopicPath, lacks_partition};
use crate::http::answer::ResponsePermit;
use crate::http::login::AuthContext;
use crate::http::problem::{Code, Problem};
use crate::http::{Door, answer, body, forms, room};
use crate::metrics::Volume;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ProduceQuery {
    /// Store them only in the topic that has this `id`. If it has been deleted, no topic is created, and a newer one of
    /// its name gets nothing.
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
    /// In the order of the records.
    offsets: Vec<Landing>,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes what is written piece by piece")]
struct Landing {
    partition: u32,
    offset: i64,
}

/// A request that has arrived whole.
struct Parcel {
    text: String,
    /// Its idempotency key, and the digest of the text.
    key: Option<(Vec<u8>, u64)>,
    /// Chooses the one partition of its records that have no key.
    turn: u32,
    /// The id of the only topic that may take it.
    topic_id: Option<String>,
}

enum Prepared {
    New { partitions: Vec<u32>, whole: AtomicAppend, ticket: Option<IdempotencyKey> },
    Repeat(IdempotencyRecord),
}

struct Stored {
    /// Each record's.
    partitions: Vec<u32>,
    starts: Vec<FirstOffset>,
    /// `None` if an earlier request stored them.
    volume: Option<Volume>,
    berth: ResponsePermit,
}

const MAX_BODY_BYTES: usize = 64 << 20;
const MAX_KEY_BYTES: usize = 255;
/// From when the body has come. Shorter than the 29 s of the least patient gateways.
const PATIENCE: Duration = Duration::from_secs(25);
/// About, as JSON.
const LANDING_BYTES: usize = 40;
/// Each after the first follows the deletion of the topic.
const ATTEMPTS: usize = 4;

/// Store records
///
/// They are all checked before any is stored, and then land in one commit, across partitions too. A missing topic is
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
    door: Shared,
    visitor: AuthContext,
    Path(TopicPath { topic }): Path<TopicPath>,
    Query(ProduceQuery { topic_id }): Query<ProduceQuery>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Problem> {
    let (mut began_at, made_ms) = (Instant::now(), door.now_ms());
    let stored = async {
        visitor.check(AclOperation::Write, Resource::Topic(&topic)).await?;
        door.check_writer()?;
        check_topic_name(&topic)?;
        let key = idempotency_key(&headers)?;
        let body::Text { text, lodging } = body::read(&door, &headers, body, MAX_BODY_BYTES).await?;
        began_at = Instant::now();
        let memory = take_memory(&door, &text).await?;
        drop(lodging);
        let (turn, hashed_bytes) = (door.node.manifest.host().random() as u32, key.as_ref().map_or(0, |_| text.len()));
        let parcel = door.work(hashed_bytes, move || Parcel::new(text, key, turn, topic_id)).await;
        store(&door, &visitor, &topic, Arc::new(parcel), made_ms, began_at + PATIENCE, memory).await
    };
    let stored = stored.await;
    let volume = stored.as_ref().ok().and_then(|stored| stored.volume);
    door.node.meters.http.produced(began_at, volume.unwrap_or_default(), stored.is_ok());
    let stored = stored?;
    let mut response = answer::json(vec![door.work(stored.partitions.len() * 4, move || stored.into_json()).await]);
    if volume.is_none() {
        response.headers_mut().insert("idempotent-replayed", HeaderValue::from_static("true"));
    }
    Ok(response)
}

fn idempotency_key(headers: &HeaderMap) -> Result<Option<Vec<u8>>, Problem> {
    match Vec::from_iter(headers.get_all("idempotency-key").iter().map(HeaderValue::as_bytes))[..] {
        [] => Ok(None),
        [key] if (1..=MAX_KEY_BYTES).contains(&key.len()) => Ok(Some(key.to_vec())),
        _ => Err(Code::Invalid.because(format!("give one Idempotency-Key, of 1 to {MAX_KEY_BYTES} bytes"))),
    }
}

/// For the batches, and for the text, which is kept in case the topic turns out to have changed.
async fn take_memory(door: &Door, text: &str) -> Result<Grant, Problem> {
    room(door.node.writer.budget().take(2 * text.len() + 1024)).await
}

async fn store(
    door: &Door,
    visitor: &AuthContext,
    name: &str,
    parcel: Arc<Parcel>,
    made_ms: i64,
    deadline: Instant,
    memory: Grant,
) -> Result<Stored, Problem> {
    let mut memory = Some(memory);
    for _ in 0..ATTEMPTS {
        let late = |_| Code::Unavailable.because("the store is too slow to answer; no record was stored");
        let (partitions, whole, ticket) =
            match timeout_at(deadline, prepare(door, visitor, name, &parcel)).await.map_err(late)?? {
                Prepared::New { partitions, whole, ticket } => (partitions, whole, ticket),
                Prepared::Repeat(stub) => return replay(door, &parcel, stub).await,
            };
        let volume = Some(Volume { records: partitions.len() as u64, size_bytes: whole.size_bytes() as u64 });
        let berth = door.leaving.reserve(partitions.len() * LANDING_BYTES).await?;
        let memory = match memory.take() {
            Some(memory) => memory,
            None => take_memory(door, &parcel.text).await?,
        };
        // The body may have taken any time to come.
        visitor.check(AclOperation::Write, Resource::Topic(name)).await?;
        let dated = ticket.map(|ticket| Dated { ticket, made_ms });
        match door.node.writer.append_whole(whole, dated, memory, sleep_until(deadline)).await {
            Ok(starts) => return Ok(Stored { partitions, starts, volume, berth }),
            Err(error @ AppendError::OldRepeat) => {
                drop(berth);
                let stub =
                    ticket.and_then(|ticket| door.node.manifest.snapshot().idempotency_record(ticket.id).cloned());
                return replay(door, &parcel, stub.ok_or(error)?).await;
            }
            Err(AppendError::NoSuchTopic(_)) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Err(Code::Changed.because("the topic keeps being deleted; nothing was stored"))
}

/// Only new records go ahead on what this node happens to know: their commit confirms it. For all else the topic may
/// just have been made, changed or replaced, or another writer have taken the ticket.
async fn prepare(door: &Door, visitor: &AuthContext, name: &str, parcel: &Arc<Parcel>) -> Result<Prepared, Problem> {
    match prepare_at(door, &door.node.manifest.snapshot(), name, parcel).await {
        Ok(new @ Prepared::New { .. }) => return Ok(new),
        Err(problem) if problem.code == Code::Malformed => return Err(problem),
        _ => {}
    }
    let mut head = door.head().await?;
    if head.topic_named(name).is_none() && parcel.topic_id.is_none() {
        head = create(door, visitor, name, parcel).await?;
    }
    prepare_at(door, &head, name, parcel).await
}

async fn prepare_at(door: &Door, state: &State, name: &str, parcel: &Arc<Parcel>) -> Result<Prepared, Problem> {
    let topic = state.topic_named(name).ok_or_else(|| Problem::no_such_topic(name))?.clone();
    if let Some(id) = parcel.topic_id.as_ref().filter(|id| **id != topic.id.to_string()) {
        return Err(
            Code::NoSuchTopic.because(format!("the topic that is now called {name:?} does not have the id {id}"))
        );
    }
    let ticket = parcel.ticket(&topic);
    if let Some(stub) = ticket.and_then(|ticket| state.idempotency_record(ticket.id)) {
        return Ok(Prepared::Repeat(stub.clone()));
    }
    let (packed, now_ms) = (parcel.clone(), door.now_ms());
    let pack = move || {
        let (partitions, packing) = packed.pack(&topic.config, topic.partition_count(), now_ms)?;
        Ok(Prepared::New { partitions, whole: AtomicAppend::new(&topic, packing.finish().collect(), now_ms)?, ticket })
    };
    door.work(parcel.text.len(), pack).await
}

/// Records that the new topic would refuse leave none behind.
async fn create(door: &Door, visitor: &AuthContext, name: &str, parcel: &Arc<Parcel>) -> Result<Arc<State>, Problem> {
    if !door.options.auto_create {
        return Err(Problem::no_such_topic(name));
    }
    visitor.check_create(name).await?;
    let (packed, count, now_ms) = (parcel.clone(), door.node.admin.defaults().partitions, door.now_ms());
    door.work(parcel.text.len(), move || packed.pack(&TopicConfig::new(BTreeMap::new()), count, now_ms).map(drop))
        .await?;
    Ok(door.node.admin.ensure(name).await?)
}

/// The outcome of the earlier request with the same key.
async fn replay(
    door: &Door,
    parcel: &Arc<Parcel>,
    IdempotencyRecord { key: ticket, starts, .. }: IdempotencyRecord,
) -> Result<Stored, Problem> {
    if parcel.key.as_ref().is_none_or(|(_, digest)| *digest != ticket.digest) {
        return Err(Code::KeyReused.because("this Idempotency-Key has been used in this topic with another body"));
    }
    let repeated = parcel.clone();
    let aim = move || {
        let mut partitions = Vec::new();
        forms::each(&repeated.text, |form| {
            partitions.push(repeated.aim(form.partition, form.key()?.as_deref(), ticket.partitions)?);
            Ok(())
        })
        .map(|()| partitions)
    };
    let partitions = door.work(parcel.text.len(), aim).await?;
    let berth = door.leaving.reserve(partitions.len() * LANDING_BYTES).await?;
    Ok(Stored { partitions, starts, volume: None, berth })
}

impl Parcel {
    /// With a key, where each record goes must follow from the request alone.
    fn new(text: String, key: Option<Vec<u8>>, turn: u32, topic_id: Option<String>) -> Self {
        let turn = key.as_ref().map_or(turn, |key| hash(&[key]) as u32);
        Self { key: key.map(|key| (key, hash(&[text.as_bytes()]) as u64)), text, turn, topic_id }
    }

    fn ticket(&self, topic: &Topic) -> Option<IdempotencyKey> {
        let (key, digest) = self.key.as_ref()?;
        let id = hash(&[&u128::from(topic.id).to_be_bytes(), key]).into();
        Some(IdempotencyKey { id, digest: *digest, partitions: topic.partition_count() })
    }

    fn aim(&self, named: Option<u32>, key: Option<&[u8]>, count: u32) -> Result<u32, Problem> {
        match named {
            Some(index) if index >= count => Err(Code::Invalid.because(lacks_partition(index, count))),
            Some(index) => Ok(index),
            None => Ok(key.map_or(self.turn % count, |key| partition_of(key, count))),
        }
    }

    /// Checks every record. Also returns each one's partition.
    fn pack(&self, config: &TopicConfig, count: u32, now_ms: i64) -> Result<(Vec<u32>, Packing), Problem> {
        let (mut partitions, mut packing) = (Vec::new(), Packing::default());
        forms::each(&self.text, |form: RecordForm<'_>| {
            let (key, value, headers) = (form.key()?, form.value()?, form.headers()?);
            let time_ms = form.timestamp.map(|time| timestamp_ms(time, Some(TimeUnit::Ms))).transpose()?;
            let headers = headers.iter().map(|(key, value)| Header { key, value: value.as_deref() }).collect();
            let record = Record {
                timestamp_ms: time_ms.unwrap_or(now_ms),
                key: key.as_deref(),
                value: value.as_deref(),
                headers,
            };
            check_record(config, &record, now_ms)?;
            let partition = self.aim(form.partition, record.key, count)?;
            partitions.push(partition);
            Ok(packing.push(config, partition, &record)?)
        })?;
        Ok((partitions, packing))
    }
}

impl Stored {
    fn into_json(self) -> Bytes {
        let mut next = BTreeMap::from_iter(self.starts.iter().map(|start| (start.partition, start.offset)));
        let mut json = br#"{"offsets":["#.to_vec();
        for (index, partition) in self.partitions.iter().enumerate() {
            let (offset, comma) = (next.entry(*partition).or_default(), if index == 0 { "" } else { "," });
            write!(json, r#"{comma}{{"partition":{partition},"offset":{offset}}}"#).expect("memory takes any write");
            *offset += 1;
        }
        json.extend(b"]}");
        self.berth.fill(json)
    }
}

impl From<BadField> for Problem {
    fn from(error: BadField) -> Self {
        Code::Invalid.because(error)
    }
}

/// The first half of a SHA-256. Stubs in the store depend on it.
fn hash(parts: &[&[u8]]) -> u128 {
    let digest = parts.iter().fold(Sha256::new(), Digest::chain_update).finalize();
    digest[..16].iter().fold(0, |bits, byte| bits << 8 | u128::from(*byte))
}
