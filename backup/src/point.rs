//! Reads and writes what a point consists of: a state, and the list of the copies that the state refers to.

use std::collections::BTreeMap;

use siltlog_manifest::Manifest;
use siltlog_manifest::chain::keys::Object;
use siltlog_manifest::chain::{Chain, envelope};
use siltlog_metadata::{FormatLevel, State};
use siltlog_store::Store;

use crate::{Backup, BackupError, Catalog, CopyKey, Point, keys};

/// A state, and a copy of each object that it refers to.
#[derive(Clone)]
pub struct PointContents {
    pub state: State,
    pub copies: BTreeMap<Object, StoredCopy>,
}

/// Where in a backup the copy of one object lies.
#[derive(Clone, PartialEq, prost::Message)]
pub struct StoredCopy {
    /// The key that [`CopyKey::in_generation`] gives.
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(uint64, tag = "2")]
    pub size_bytes: u64,
}

#[derive(prost::Message)]
struct CopyList {
    #[prost(message, repeated, tag = "1")]
    copies: Vec<StoredCopy>,
}

const MAGIC: [u8; 4] = *b"SLBO";

impl Backup {
    pub async fn read_point(&self, point: &Point) -> Result<PointContents, BackupError> {
        let [key, _] = point.keys();
        let state = Chain::new(self.store.clone()).read_any_state(&key).await;
        let state = state.map_err(|error| BackupError::of_envelope(&self.store, error))?;
        let state = state.ok_or_else(|| BackupError::missing(&self.store, &key))?;
        if state.last_commit() != point.last_commit {
            return Err(BackupError::damaged(&self.store, &key, "it is a copy of another point's state"));
        }
        Ok(PointContents { state, copies: self.read_copies(point).await? })
    }

    /// Reads a point's list of copies, and not its state.
    pub async fn read_copies(&self, point: &Point) -> Result<BTreeMap<Object, StoredCopy>, BackupError> {
        let [_, key] = point.keys();
        let bytes = self.store.get(&key).await?.ok_or_else(|| BackupError::missing(&self.store, &key))?;
        let list: CopyList =
            envelope::decode(&key, MAGIC, &bytes).map_err(|error| BackupError::of_envelope(&self.store, error))?;
        let entry = |copy: StoredCopy| Some((CopyKey::parse(&copy.key)?.1.object, copy));
        let copies = list.copies.into_iter().map(entry).collect::<Option<_>>();
        copies.ok_or_else(|| BackupError::damaged(&self.store, &key, "it lists a key that is not a copy's"))
    }

    /// Stores a point for the catalog after `base`. It counts only once it has been [committed](Self::commit). To
    /// replace a point, give that one's number and time.
    pub async fn write_point(
        &self,
        base: &Catalog,
        (number, time_ms): (u64, i64),
        PointContents { state, copies }: &PointContents,
    ) -> Result<Point, BackupError> {
        let partitions = state.topics().flat_map(|topic| topic.partitions());
        let point = Point {
            number,
            time_ms,
            generation: base.next_generation(),
            id: self.store.host().random() as u64,
            cluster: state.cluster().expect("a state that is backed up has a cluster"),
            last_slot: state.last_slot(),
            last_commit: state.last_commit(),
            records: partitions.map(|(_, partition)| partition.record_count()).sum(),
            objects: copies.len() as u64,
            size_bytes: copies.values().map(|copy| copy.size_bytes).sum(),
            erasures: 0,
        };
        let [state_key, list_key] = point.keys();
        let list = CopyList { copies: copies.values().cloned().collect() };
        self.store.upload(&list_key, &[envelope::encode(MAGIC, FormatLevel::FIRST.0, &list)]).await?;
        Chain::new(self.store.clone()).write_state(&state_key, state.clone()).await?;
        Ok(point)
    }

    /// A handle that reads the point's objects by the keys that they have in a store.
    pub fn view(&self, contents: &PointContents) -> Store {
        let copies = contents.copies.clone();
        self.store.reading_from(move |key| match Object::parse(key).and_then(|object| copies.get(&object)) {
            Some(copy) => copy.key.clone(),
            None => format!("{}/{key}", keys::OBJECTS),
        })
    }

    /// A manifest that always has the point's state. A `Reader` on it reads the point's records from the backup.
    pub fn manifest(&self, contents: &PointContents) -> Manifest {
        Manifest::frozen(self.view(contents), contents.state.clone())
    }
}
