//! Moves many objects at once.

use std::collections::BTreeSet;

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use object_store::path::Path;

use crate::directory::Directory;
use crate::store::{UPLOAD_PATIENCE, found};
use crate::{RequestKind, Store, StoreError};

const PARALLEL_REQUESTS: usize = 32;
/// A copy gets the deadline of an upload this large.
const LARGEST_BYTES: u64 = 512 << 20;

impl Store {
    /// Moves each first key to its second, which only ever gets those bytes. On S3 that is a copy and a delete, so an
    /// object may be left under both. It can be repeated, and returns the first keys of those that are under neither.
    pub async fn rename_all(&self, moves: Vec<(String, String)>) -> Result<Vec<String>, StoreError> {
        if self.is_directory() {
            return self.rename_files(moves).await;
        }
        let rename = async |(from, to): (String, String)| {
            let (from_path, to_path) = (Path::from(from.as_str()), Path::from(to.as_str()));
            let rename = || async { Ok(found(self.0.objects.rename(&from_path, &to_path).await)?.is_some()) };
            let is_moved = self.persist(RequestKind::Put, &to, LARGEST_BYTES, UPLOAD_PATIENCE, rename).await?;
            Ok((!is_moved && !self.exists(&to).await?).then_some(from))
        };
        let lost: Vec<_> = stream::iter(moves).map(rename).buffer_unordered(PARALLEL_REQUESTS).try_collect().await?;
        Ok(lost.into_iter().flatten().collect())
    }

    /// object_store would sync up to four folders for each file. Here each is synced once, whoever did the moving.
    async fn rename_files(&self, moves: Vec<(String, String)>) -> Result<Vec<String>, StoreError> {
        // As in any other request, `..` in a key is only a name.
        let moves = moves.into_iter().map(|(from, to)| [from, to].map(|key| String::from(Path::from(key))));
        let moves: Vec<_> = moves.collect();
        let above = |key: &String| Vec::from_iter(key.match_indices('/').map(|(at, _)| key[..at].to_owned()));
        let folders: BTreeSet<_> = moves.iter().flatten().flat_map(above).chain([String::new()]).collect();
        let rename = async |[from, to]: [String; 2]| {
            let key = to.clone();
            let rename = move |directory: &Directory| Ok((!directory.rename(&from, &to)?).then_some(from));
            self.on_directory(RequestKind::Put, &key, rename).await
        };
        let lost: Vec<_> = stream::iter(moves).map(rename).buffer_unordered(PARALLEL_REQUESTS).try_collect().await?;
        let sync = async |folder: String| {
            self.on_directory(RequestKind::Put, &folder.clone(), move |directory| directory.sync(&folder)).await
        };
        stream::iter(folders).map(sync).buffer_unordered(PARALLEL_REQUESTS).try_collect::<()>().await?;
        Ok(lost.into_iter().flatten().collect())
    }
}
