//! Shows the manifest and its objects as JSON, for `siltlog inspect`.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};
use siltlog_manifest::ManifestError;
use siltlog_manifest::chain::{Chain, keys};
use siltlog_metadata::{ClusterId, CommitId, Epoch, FormatLevel, NodeId, Slot, State};
use siltlog_reader::{ReadError, Reader, read_contents};
use siltlog_store::Store;

/// A summary of a store's state at the head of its chain.
#[derive(Debug, Serialize)]
pub struct StoreReport {
    pub store: String,
    pub cluster_id: Option<ClusterId>,
    pub format_level: FormatLevel,
    pub head: ChainHead,
    /// The id of the writer that is the sequencer, if one is.
    pub sequencer: Option<NodeId>,
    pub writers: Vec<WriterReport>,
    pub epoch: Epoch,
    pub floor: Epoch,
    pub sessions: usize,
    pub topics: usize,
    pub deleted_topics: usize,
    pub partitions: u64,
    /// The name of each table, with the name of its topic.
    pub tables: BTreeMap<String, String>,
    pub groups: usize,
    /// The number of idempotent producers, each counted once for every partition that it has written to.
    pub producers: u64,
    pub users: usize,
    pub acls: usize,
    /// The number of versions of all subjects, including soft-deleted ones.
    pub schema_versions: usize,
    pub schema_bytes: usize,
    /// The number of extents, including those that are listed in pages.
    pub extents: u64,
    pub extents_in_memory: u64,
    pub unsealed_extents: u64,
    pub stored_bytes: u64,
}

/// A writer that the chain lists. A writer that has died stays listed until a sequencer notices.
#[derive(Debug, Serialize)]
pub struct WriterReport {
    pub id: NodeId,
    pub broker_id: i32,
    pub kafka_address: String,
    pub peer_address: String,
    pub is_sequencer: bool,
    /// The highest format level that the writer can read.
    pub format_level: FormatLevel,
}

/// The last commit of the chain.
#[derive(Debug, Serialize)]
pub struct ChainHead {
    /// The object that holds the last commit, or the checkpoint that ends with it.
    pub key: String,
    pub id: CommitId,
    pub time_ms: i64,
    pub next_slot: Slot,
}

impl StoreReport {
    pub async fn new(store: &Store, reader: &Reader, state: &State) -> Self {
        let mut extents = 0;
        for (_, error) in reader.visit_extents(state, |entry| extents += u64::from(!entry.extent.is_page())).await {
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
            head: ChainHead { key, id: state.last_commit(), time_ms: state.last_commit_ms(), next_slot },
            epoch: state.epoch(),
            floor: state.floor(),
            sessions: state.session_count(),
            topics: state.topics().count(),
            deleted_topics: state.deleted_topics().count(),
            partitions: state.topics().map(|topic| u64::from(topic.partition_count())).sum(),
            tables: state.tables().map(|table| (table.definition.name.clone(), table.topic_name.clone())).collect(),
            groups: state.groups().count(),
            producers: state.producer_count(),
            users: state.access().users().count(),
            acls: state.access().acls().count(),
            schema_versions: state.schemas().version_count(),
            schema_bytes: state.schemas().size_bytes(),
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
        let stored = chain.read_commit(slot).await?;
        return Ok(stored.map(
            |stored| json!({ "key": key, "records_position": stored.records_position(), "commit": stored.commit }),
        ));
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
