//! Moves many objects at once.

use std::collections::BTreeSet;

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use object_store::path::Path;

use crate::directory::Directory;
use crate::store::{UPLOAD_TIMEOUT, none_if_missing};
use crate::{RequestKind, RequestUsage, Store, StoreError};

const PARALLEL_REQUESTS: usize = 32;
/// The size of a copied object is unknown, so the copy gets the deadline of an upload this large.
const ASSUMED_COPY_BYTES: u64 = 512 << 20;

impl Store {
    /// Moves the object at each first key to its second key, which must never be given other bytes. On S3 a move is a
    /// copy and a delete, so a failure may leave an object under both keys. The call is safe to repeat. It returns the
    /// first keys of the objects that exist under neither key.
    pub async fn rename_all(&self, moves: Vec<(String, String)>) -> Result<Vec<String>, StoreError> {
        if self.is_directory() {
            return self.rename_files(moves).await;
        }
        let copy = async |(from, to): (String, String)| {
            let (from_path, to_path) = (Path::from(from.as_str()), Path::from(to.as_str()));
            let copy = || async {
                let is_copied = none_if_missing(self.0.objects.copy(&from_path, &to_path).await)?.is_some();
                // S3 sends its 200 before it copies, and a copy that then fails may end with an empty body. A HEAD
                // therefore confirms the copy.
                self.count(RequestKind::Head, RequestUsage { requests: 1, ..RequestUsage::default() });
                match none_if_missing(self.0.objects.head(&to_path).await)? {
                    None if is_copied => {
                        let source = "the store answered a copy with success, and made none".into();
                        Err(object_store::Error::Generic { store: "S3", source })
                    }
                    copy => Ok(copy.is_some()),
                }
            };
            let is_in_place =
                self.request_with_retries(RequestKind::Put, &to, ASSUMED_COPY_BYTES, UPLOAD_TIMEOUT, copy).await?;
            Ok::<_, StoreError>((from, is_in_place))
        };
        let copies: Vec<_> = stream::iter(moves).map(copy).buffer_unordered(PARALLEL_REQUESTS).try_collect().await?;
        let sources = |wanted: bool| {
            Vec::from_iter(
                copies.iter().filter(|(_, is_in_place)| *is_in_place == wanted).map(|(from, _)| from.clone()),
            )
        };
        self.delete(&sources(true)).await?;
        Ok(sources(false))
    }

    /// Moves files in a directory. object_store would sync up to four folders for each file. Here each folder is synced
    /// once, even if another process moved the file.
    async fn rename_files(&self, moves: Vec<(String, String)>) -> Result<Vec<String>, StoreError> {
        // The keys are escaped as in any other request, so `..` in a key is only a name.
        let moves = moves.into_iter().map(|(from, to)| [from, to].map(|key| String::from(Path::from(key))));
        let moves: Vec<_> = moves.collect();
        let ancestors = |key: &String| Vec::from_iter(key.match_indices('/').map(|(at, _)| key[..at].to_owned()));
        let folders: BTreeSet<_> = moves.iter().flatten().flat_map(ancestors).chain([String::new()]).collect();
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
