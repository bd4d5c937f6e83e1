//! The manifest as JSON, for operators.

use serde::Serialize;
use serde_json::{Value, json};
use siltlog_manifest::chain::{Chain, keys};
use siltlog_manifest::state::State;
use siltlog_manifest::{ClusterId, CommitId, ManifestError, Slot};
use siltlog_store::Store;

#[derive(Debug, Serialize)]
pub struct StoreReport {
    pub store: String,
    pub cluster_id: Option<ClusterId>,
    pub head: Head,
    pub epoch: u64,
    pub floor: u64,
    pub sessions: usize,
    pub topics: usize,
    pub deleted_topics: usize,
    pub partitions: u64,
    pub extents: u64,
    pub stored_bytes: u64,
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
    pub fn new(store: &Store, state: &State) -> Self {
        let next_slot = state.next_slot();
        let key = match next_slot.index.checked_sub(1) {
            Some(index) => keys::commit(Slot { index, ..next_slot }),
            None => keys::checkpoint(next_slot.volume.saturating_sub(1)),
        };
        Self {
            store: store.url().to_owned(),
            cluster_id: state.cluster(),
            head: Head { key, id: state.last_commit(), time_ms: state.last_commit_ms(), next_slot },
            epoch: state.epoch(),
            floor: state.floor(),
            sessions: state.session_count(),
            topics: state.topics().count(),
            deleted_topics: state.deleted_topics().count(),
            partitions: state.topics().map(|topic| u64::from(topic.partition_count())).sum(),
            extents: state.extent_count(),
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
            link.map(|link| json!({ "key": key, "records_position": link.records_position, "commit": link.commit }))
        );
    }
    if let Some(volume) = keys::parse_checkpoint(key) {
        return Ok(chain
            .read_checkpoint(volume)
            .await?
            .map(|checkpoint| json!({ "key": key, "checkpoint": checkpoint })));
    }
    if let Some(volume) = keys::parse_retired(key) {
        return Ok(chain.is_retired(volume).await?.then(|| json!({ "key": key, "retired": { "volume": volume } })));
    }
    if key.strip_prefix(keys::SEGMENTS).is_some_and(|rest| rest.starts_with('/')) {
        return Err(ManifestError::Unusable(
            "a segment holds only record batches; read them with `siltlog consume`".into(),
        ));
    }
    let listed = store.list(key, "").await?;
    Ok((!listed.is_empty()).then(|| json!({ "prefix": key, "keys": listed })))
}
