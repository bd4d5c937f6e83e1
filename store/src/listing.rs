//! Lists objects. On S3 each page is a request with its own retries, so an error does not start a long listing again.

use std::ops::ControlFlow;

use futures_util::TryStreamExt;
use object_store::path::Path;

use crate::s3::S3;
use crate::store::{KEYS_PER_REQUEST, READ_TIMEOUT, UNKNOWN_SIZE_BYTES, UPLOAD_TIMEOUT};
use crate::{RequestKind, RequestUsage, Store, StoreError};

/// One object in a listing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ListedObject {
    pub key: String,
    pub size_bytes: u64,
    /// When the object was last modified, by the store's clock.
    pub modified_ms: i64,
    pub e_tag: Option<String>,
}

/// A full listing gets the deadline of a request this large, since one request may pass over millions of files or
/// delete markers.
const FULL_LISTING_SIZE_BYTES: u64 = 1 << 30;

impl Store {
    /// The keys under `prefix` that sort after `after`, in order. A listing is not a snapshot.
    pub async fn list(&self, prefix: &str, after: &str) -> Result<Vec<String>, StoreError> {
        Ok(self.list_sorted(prefix, after, UNKNOWN_SIZE_BYTES).await?.into_iter().map(|object| object.key).collect())
    }

    /// All the objects under `prefix`, in order, however many there are.
    pub async fn list_objects(&self, prefix: &str) -> Result<Vec<ListedObject>, StoreError> {
        self.list_objects_after(prefix, "").await
    }

    /// Like [`Self::list_objects`], for the keys that sort after `after`.
    pub async fn list_objects_after(&self, prefix: &str, after: &str) -> Result<Vec<ListedObject>, StoreError> {
        self.list_sorted(prefix, after, FULL_LISTING_SIZE_BYTES).await
    }

    /// Calls `visit` with every object, in no particular order. On S3 it holds only one page of the listing at a time.
    pub async fn for_each_object(&self, mut visit: impl FnMut(ListedObject)) -> Result<(), StoreError> {
        let Some(s3) = &self.0.s3 else {
            return self.list_at_once("", "", FULL_LISTING_SIZE_BYTES).await.map(|all| all.into_iter().for_each(visit));
        };
        let take = |page: Vec<ListedObject>| {
            page.into_iter().for_each(&mut visit);
            ControlFlow::Continue(())
        };
        self.list_pages(s3, "", "", FULL_LISTING_SIZE_BYTES, take).await
    }

    /// Returns any one key that `is_wanted` accepts. It stops at the first match, however many objects there are.
    pub async fn find_key(&self, is_wanted: impl Fn(&str) -> bool) -> Result<Option<String>, StoreError> {
        if let Some(s3) = &self.0.s3 {
            let mut found = None;
            let take = |page: Vec<ListedObject>| {
                found = page.into_iter().map(|object| object.key).find(|key| is_wanted(key));
                if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            };
            self.list_pages(s3, "", "", UNKNOWN_SIZE_BYTES, take).await?;
            return Ok(found);
        }
        let find = || async {
            let keys = self.0.objects.list(None).map_ok(|object| String::from(object.location));
            keys.try_filter(|key| std::future::ready(is_wanted(key))).try_next().await
        };
        self.request_with_retries(RequestKind::List, "/", UNKNOWN_SIZE_BYTES, READ_TIMEOUT, find).await
    }

    /// Lists into memory and sorts by key. `size_bytes` only sets the deadline of each request.
    async fn list_sorted(&self, prefix: &str, after: &str, size_bytes: u64) -> Result<Vec<ListedObject>, StoreError> {
        let mut all = match &self.0.s3 {
            Some(s3) => {
                let mut all = Vec::new();
                let take = |page| {
                    all.extend(page);
                    ControlFlow::Continue(())
                };
                self.list_pages(s3, prefix, after, size_bytes, take).await?;
                all
            }
            None => self.list_at_once(prefix, after, size_bytes).await?,
        };
        all.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        Ok(all)
    }

    /// Calls `take` with each page, until the listing ends or `take` breaks.
    async fn list_pages(
        &self,
        s3: &S3,
        prefix: &str,
        after: &str,
        size_bytes: u64,
        mut take: impl FnMut(Vec<ListedObject>) -> ControlFlow<()>,
    ) -> Result<(), StoreError> {
        let mut token = None::<String>;
        loop {
            // A later page is retried for longer, because giving up on it would throw away all the earlier ones.
            let retry_timeout = if token.is_some() { UPLOAD_TIMEOUT } else { READ_TIMEOUT };
            let list = || s3.list_page(prefix, after, token.as_deref());
            let page = self.request_with_retries(RequestKind::List, prefix, size_bytes, retry_timeout, list).await?;
            if take(page.objects).is_break() || page.token.is_none() {
                return Ok(());
            }
            token = page.token;
        }
    }

    /// Lists through object_store, for a store that is not S3. An error restarts the whole listing.
    async fn list_at_once(&self, prefix: &str, after: &str, size_bytes: u64) -> Result<Vec<ListedObject>, StoreError> {
        let list = || {
            let prefix = Path::from(prefix);
            let listing = match after {
                "" => self.0.objects.list(Some(&prefix)),
                after => self.0.objects.list_with_offset(Some(&prefix), &Path::from(after)),
            };
            let listed = listing.map_ok(|object| ListedObject {
                key: object.location.into(),
                size_bytes: object.size,
                modified_ms: object.last_modified.timestamp_millis(),
                e_tag: object.e_tag,
            });
            listed.try_collect::<Vec<_>>()
        };
        let all = self.request_with_retries(RequestKind::List, prefix, size_bytes, READ_TIMEOUT, list).await?;
        self.count(
            RequestKind::List,
            RequestUsage { requests: (all.len() / KEYS_PER_REQUEST) as u64, ..RequestUsage::default() },
        );
        Ok(all)
    }
}
