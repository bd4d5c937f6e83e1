//! Multipart uploads, for objects that are too large to hold in memory.
//!
//! S3 keeps, and bills for, the parts of an upload that was never finished, and no listing of objects shows them. So a
//! note, which is a small object that holds the upload's id, stays in the bucket for as long as the upload has parts.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{MultipartUpload, PutMultipartOptions, PutPayload};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use crate::store::{UNKNOWN_SIZE_BYTES, UPLOAD_TIMEOUT, attributes, none_if_missing, size_bytes};
use crate::{Grant, RequestKind, RequestUsage, Store, StoreError};

/// The folder in which a log's store keeps the notes of its uploads. The note for `key` is `uploads/key`.
pub const UPLOADS: &str = "uploads";
/// S3's minimum size for every part but the last.
pub const MIN_PART_BYTES: usize = 5 << 20;

/// A multipart upload in progress. The object is invisible until the upload is finished. If the upload is dropped
/// instead, the collector removes what it leaves.
pub struct Upload {
    store: Store,
    key: String,
    /// The key of the note.
    note: String,
    /// The object copies records that are already in the store, so it may use half of a directory's reserve. A table's
    /// file may not, because it frees no space afterwards.
    is_copy: bool,
    size_bytes: u64,
    method: UploadMethod,
    /// The parts that are on their way.
    sending: JoinSet<Result<(), StoreError>>,
}

/// How the parts reach the store.
enum UploadMethod {
    /// Parts are sent to S3 under the upload's id, so each request can be retried.
    S3 { parts: Arc<dyn MultipartStore>, id: String, count: usize, sent: Arc<Mutex<BTreeMap<usize, PartId>>> },
    /// Parts go through object_store, which on a directory writes a staging file. A request cannot be retried.
    Staged(Box<dyn MultipartUpload>),
}

impl Store {
    /// Begins a multipart upload to `key`, which must never be given other bytes. Its note goes in the folder `notes`.
    pub async fn begin_upload(
        &self,
        notes: &str,
        key: &str,
        class: Option<&'static str>,
    ) -> Result<Upload, StoreError> {
        let (path, note) = (Path::from(key), format!("{notes}/{key}"));
        let options = || PutMultipartOptions { attributes: attributes(class), ..PutMultipartOptions::default() };
        let method = match &self.0.s3 {
            Some(s3) => {
                let parts: Arc<dyn MultipartStore> = s3.objects.clone();
                let create = || parts.create_multipart_opts(&path, options());
                let id = self.request_with_retries(RequestKind::Put, key, 0, UPLOAD_TIMEOUT, create).await?;
                self.upload(&note, &[id.clone().into()]).await?;
                UploadMethod::S3 { parts, id, count: 0, sent: Arc::default() }
            }
            None => {
                let create = || self.0.objects.put_multipart_opts(&path, options());
                UploadMethod::Staged(self.request_with_retries(RequestKind::Put, key, 0, UPLOAD_TIMEOUT, create).await?)
            }
        };
        let (store, is_copy) = (self.clone(), notes == UPLOADS);
        Ok(Upload { store, key: key.to_owned(), note, is_copy, size_bytes: 0, method, sending: JoinSet::new() })
    }

    /// Aborts an unfinished upload of `key`, which discards its parts, and then deletes its note.
    pub async fn abandon_upload(&self, notes: &str, key: &str) -> Result<(), StoreError> {
        let note = format!("{notes}/{key}");
        if let (Some(s3), Some(id)) = (&self.0.s3, self.get(&note).await?) {
            let (path, id) = (Path::from(key), String::from_utf8_lossy(&id).into_owned());
            let abort = || async { none_if_missing(s3.objects.abort_multipart(&path, &id).await) };
            self.request_with_retries(RequestKind::Delete, key, 0, UPLOAD_TIMEOUT, abort).await?;
        }
        self.delete(&[note]).await
    }
}

impl Upload {
    /// Sends the next part in the background, and holds `memory` until it has gone. Fails if an earlier part has
    /// failed.
    pub fn send_part(&mut self, body: Vec<Bytes>, memory: Grant) -> Result<(), StoreError> {
        let request = self.part_request(body);
        self.sending.spawn(request.inspect(|_| drop(memory)));
        while let Some(sent) = self.sending.try_join_next() {
            sent.expect("sending a part does not panic")?;
        }
        Ok(())
    }

    /// Gives the part the next number, and returns the request that sends it.
    fn part_request(&mut self, body: Vec<Bytes>) -> BoxFuture<'static, Result<(), StoreError>> {
        let (store, key, size_bytes) = (self.store.clone(), self.key.clone(), size_bytes(&body));
        let payload = PutPayload::from_iter(body);
        let bytes_sent = RequestUsage { bytes: size_bytes, ..RequestUsage::default() };
        self.size_bytes += size_bytes;
        match &mut self.method {
            UploadMethod::S3 { parts, id, count, sent } => {
                let (parts, id, index, sent) = (parts.clone(), id.clone(), *count, sent.clone());
                *count += 1;
                async move {
                    let path = Path::from(key.as_str());
                    let put = || {
                        store.count(RequestKind::Put, bytes_sent);
                        parts.put_part(&path, &id, index, payload.clone())
                    };
                    let part =
                        store.request_with_retries(RequestKind::Put, &key, size_bytes, UPLOAD_TIMEOUT, put).await?;
                    sent.lock().insert(index, part);
                    Ok(())
                }
                .boxed()
            }
            UploadMethod::Staged(upload) => {
                store.count(RequestKind::Put, bytes_sent);
                let (put, is_copy) = (upload.put_part(payload), self.is_copy);
                async move {
                    if is_copy { store.make_room_for_copy(size_bytes) } else { store.check_room(size_bytes) }?;
                    store.attempt(RequestKind::Put, &key, UNKNOWN_SIZE_BYTES, 0, put).await
                }
                .boxed()
            }
        }
    }

    /// Sends the last part, which may be small or empty, waits for all the parts, and makes the object visible.
    pub async fn finish(mut self, last_part: Vec<Bytes>) -> Result<(), StoreError> {
        if size_bytes(&last_part) > 0 {
            let request = self.part_request(last_part);
            self.sending.spawn(request);
        }
        while let Some(sent) = self.sending.join_next().await {
            sent.expect("sending a part does not panic")?;
        }
        let Self { store, key, note, size_bytes, method, .. } = self;
        match method {
            UploadMethod::S3 { parts, id, count, sent } => {
                let sent: Vec<PartId> = sent.lock().values().cloned().collect();
                assert_eq!(sent.len(), count, "about to finish an upload that lacks a part");
                let path = Path::from(key.as_str());
                let complete = || parts.complete_multipart(&path, &id, sent.clone());
                // If the reply to a completion is lost, the retry finds no such upload, so the object's existence
                // decides.
                if let Err(error) =
                    store.request_with_retries(RequestKind::Put, &key, size_bytes, UPLOAD_TIMEOUT, complete).await
                    && !store.exists(&key).await?
                {
                    return Err(error);
                }
                store.delete(&[note]).await
            }
            UploadMethod::Staged(mut upload) => {
                store.attempt(RequestKind::Put, &key, size_bytes, 3, upload.complete()).await.map(drop)
            }
        }
    }
}
