//! Objects that are too large to hold in memory, written in parts.
//!
//! S3 keeps, and bills for, the parts of an upload that was never finished, and no listing of objects shows them. So a
//! note with the upload's id lies in the bucket for as long as it has parts.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{MultipartUpload, PutMultipartOptions, PutPayload};
use parking_lot::Mutex;

use crate::store::{UNKNOWN_SIZE_BYTES, UPLOAD_TIMEOUT, attributes, found, size_bytes};
use crate::{RequestKind, Store, StoreError, Usage};

/// The folder in which a log's store keeps its notes. The note for `key` is `uploads/key`.
pub const UPLOADS: &str = "uploads";
/// S3's least size for every part but the last.
pub const MIN_PART_BYTES: usize = 5 << 20;

/// Nothing is visible until it is finished. If it is dropped instead, what it leaves is for the collector.
pub struct Upload {
    store: Store,
    key: String,
    note: String,
    size_bytes: u64,
    way: Way,
}

enum Way {
    /// Each request can be tried again.
    ById {
        parts: Arc<dyn MultipartStore>,
        id: String,
        count: usize,
        sent: Arc<Mutex<BTreeMap<usize, PartId>>>,
    },
    Staged(Box<dyn MultipartUpload>),
}

impl Store {
    /// Begins an object whose key only ever gets these bytes. Its note goes in the folder `notes`.
    pub async fn begin_upload(
        &self,
        notes: &str,
        key: &str,
        class: Option<&'static str>,
    ) -> Result<Upload, StoreError> {
        let (path, note) = (Path::from(key), format!("{notes}/{key}"));
        let options = || PutMultipartOptions { attributes: attributes(class), ..PutMultipartOptions::default() };
        let way = match &self.0.s3 {
            Some(s3) => {
                let parts: Arc<dyn MultipartStore> = s3.objects.clone();
                let create = || parts.create_multipart_opts(&path, options());
                let id = self.persist(RequestKind::Put, key, 0, UPLOAD_TIMEOUT, create).await?;
                self.upload(&note, &[id.clone().into()]).await?;
                Way::ById { parts, id, count: 0, sent: Arc::default() }
            }
            None => {
                let create = || self.0.objects.put_multipart_opts(&path, options());
                Way::Staged(self.persist(RequestKind::Put, key, 0, UPLOAD_TIMEOUT, create).await?)
            }
        };
        Ok(Upload { store: self.clone(), key: key.to_owned(), note, size_bytes: 0, way })
    }

    /// Throws away the parts of an unfinished upload of `key`, and then its note.
    pub async fn abandon_upload(&self, notes: &str, key: &str) -> Result<(), StoreError> {
        let note = format!("{notes}/{key}");
        if let (Some(s3), Some(id)) = (&self.0.s3, self.get(&note).await?) {
            let (path, id) = (Path::from(key), String::from_utf8_lossy(&id).into_owned());
            let abort = || async { found(s3.objects.abort_multipart(&path, &id).await) };
            self.persist(RequestKind::Delete, key, 0, UPLOAD_TIMEOUT, abort).await?;
        }
        self.delete(&[note]).await
    }
}

impl Upload {
    /// Takes the next part. The parts may be awaited in any order, and all must succeed before [`Self::finish`].
    pub fn add(&mut self, body: Vec<Bytes>) -> BoxFuture<'static, Result<(), StoreError>> {
        let (store, key, size_bytes) = (self.store.clone(), self.key.clone(), size_bytes(&body));
        let payload = PutPayload::from_iter(body);
        let bytes_sent = Usage { bytes: size_bytes, ..Usage::default() };
        self.size_bytes += size_bytes;
        match &mut self.way {
            Way::ById { parts, id, count, sent } => {
                let (parts, id, index, sent) = (parts.clone(), id.clone(), *count, sent.clone());
                *count += 1;
                async move {
                    let path = Path::from(key.as_str());
                    let put = || {
                        store.count(RequestKind::Put, bytes_sent);
                        parts.put_part(&path, &id, index, payload.clone())
                    };
                    let part = store.persist(RequestKind::Put, &key, size_bytes, UPLOAD_TIMEOUT, put).await?;
                    sent.lock().insert(index, part);
                    Ok(())
                }
                .boxed()
            }
            Way::Staged(upload) => {
                store.count(RequestKind::Put, bytes_sent);
                let put = upload.put_part(payload);
                async move {
                    store.make_room_for_copy(size_bytes)?;
                    store.attempt(RequestKind::Put, &key, UNKNOWN_SIZE_BYTES, 0, put).await
                }
                .boxed()
            }
        }
    }

    pub async fn finish(self) -> Result<(), StoreError> {
        let Self { store, key, note, size_bytes, way } = self;
        match way {
            Way::ById { parts, id, count, sent } => {
                let sent: Vec<PartId> = sent.lock().values().cloned().collect();
                assert_eq!(sent.len(), count, "about to finish an upload that lacks a part");
                let path = Path::from(key.as_str());
                let complete = || parts.complete_multipart(&path, &id, sent.clone());
                // After a lost reply, the next try finds no such upload.
                if let Err(error) = store.persist(RequestKind::Put, &key, size_bytes, UPLOAD_TIMEOUT, complete).await
                    && !store.exists(&key).await?
                {
                    return Err(error);
                }
                store.delete(&[note]).await
            }
            Way::Staged(mut upload) => {
                store.attempt(RequestKind::Put, &key, size_bytes, 3, upload.complete()).await.map(drop)
            }
        }
    }
}
