//! The manifest as JSON, for operators.

use serde::Serialize;
use serde_json::{Value, json};
use siltlog_manifest::ManifestError;
use siltlog_manifest::chain::{Chain, keys};
use siltlog_metadata::{ClusterId, CommitId, FormatLevel, NodeId, Slot, State};
use siltlog_reader::{ReadError, Reader, read_contents};
use siltlog_store::Store;

#[derive(Debug, Serialize)]
pub struct StoreReport {
    pub store: String,
    pub cluster_id: Option<ClusterId>,
    pub format_level: FormatLevel,
    pub head: Head,
    /// The id of one of the writers.
    pub sequencer: Option<NodeId>,
    pub writers: Vec<WriterReport>,
    pub epoch: u64,
    pub floor: u64,
    pub sessions: usize,
    pub topics: usize,
    pub deleted_topics: usize,
    pub partitions: u64,
    pub groups: usize,
    /// Idempotent ones, each once for every partition that it has written to.
    pub producers: u64,
    pub users: usize,
    pub acls: usize,
    /// Those in pages too.
    pub extents: u64,
    pub extents_in_memory: u64,
    pub unsealed_extents: u64,
    pub stored_bytes: u64,
}

/// One that has died stays listed until a sequencer notices.
#[derive(Debug, Serialize)]
pub struct WriterReport {
    pub id: NodeId,
    pub broker_id: i32,
    pub kafka_address: String,
    pub peer_address: String,
    pub is_sequencer: bool,
    /// The highest that it reads.
    pub format_level: FormatLevel,
}

#[derive(Debug, Serialize)]
pub struct Head {
    /// The object that holds the last commit, or the checkpoint that ends with it.
    pub key: String,
    pub id: CommitId,
    pub time_ms: i64,
    pub next_slot: Slot,
}

impl StoreReport {
    pub async fn new(store: &Store, reader: &Reader, state: &State) -> Self {
        let mut extents = 0;
        for (_, error) in reader.survey(state, |held| extents += u64::from(!held.extent.is_page())).await {
            tracing::warn!("some extents were not counted: {error}");
        }
        let next_slot = state.next_slot();
        let key = match next_slot.index.checked_sub(1) {
            Some(index) => keys::commit(Slot { index, ..next_slot }),
            None => keys::checkpoint(next_slot.volume.saturating_sub(1)),
        };
        let sequencer = state.sequencer().map(|sequencer| sequencer.id);
        let writers = state.writers().map(|writer| WriterReport {
            id: writer.id,
            broker_id: writer.broker_id,
            kafka_address: writer.kafka_address(),
            peer_address: writer.peer_address.clone(),
            is_sequencer: sequencer == Some(writer.id),
            format_level: writer.id.format_level(),
        });
        Self {
            sequencer,
            writers: writers.collect(),
            store: store.url().to_owned(),
            cluster_id: state.cluster(),
            format_level: state.format_level(),
            head: Head { key, id: state.last_commit(), time_ms: state.last_commit_ms(), next_slot },
            epoch: state.epoch(),
            floor: state.floor(),
            sessions: state.session_count(),
            topics: state.topics().count(),
            deleted_topics: state.deleted_topics().count(),
            partitions: state.topics().map(|topic| u64::from(topic.partition_count())).sum(),
            groups: state.groups().count(),
            producers: state.producer_count(),
            users: state.access().users().count(),
            acls: state.access().acls().count(),
            extents,
            extents_in_memory: state.extent_count(),
            unsealed_extents: state.fresh_count(),
            stored_bytes: state.topics().map(|topic| topic.stored_bytes()).sum(),
        }
    }
}

/// Decodes one object, or lists the keys under a prefix. It does not read the chain, so it works on a damaged store.
pub async fn inspect_object(store: &Store, key: &str) -> Result<Option<Value>, ManifestError> {
    let chain = Chain::new(store.clone());
    let key = key.trim_matches('/');
    if let Some(slot) = keys::parse_commit(key) {
        let link = chain.read_commit(slot).await?;
        return Ok(
            link.map(|link| json!({ "key": key, "records_position": link.records_position(), "commit": link.commit }))
        );
    }
    if keys::parse_checkpoint(key).or(keys::parse_spare(key)).is_some() {
        return Ok(chain.read_checkpoint(key).await?.map(|checkpoint| json!({ "key": key, "checkpoint": checkpoint })));
    }
    if let Some(volume) = keys::parse_retired(key) {
        return Ok(chain.is_retired(volume).await?.then(|| json!({ "key": key, "retired": { "volume": volume } })));
    }
    if keys::Object::parse(key).is_some() {
        let Some(size_bytes) = store.size(key).await? else { return Ok(None) };
        return match read_contents(store, key, size_bytes).await {
            Ok(contents) => Ok(Some(json!({ "key": key, "contents": contents }))),
            Err(ReadError::Damaged { why, .. }) => Err(ManifestError::Unusable(format!(
                "{key} is damaged, or is a fresh segment, which holds only record batches: {why}"
            ))),
            Err(error) => Err(ManifestError::Unusable(error.to_string())),
        };
    }
    let listed = store.list(key, "").await?;
    Ok((!listed.is_empty()).then(|| json!({ "prefix": key, "keys": listed })))
}
