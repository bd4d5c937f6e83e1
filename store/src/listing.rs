//! Lists objects. On S3 each page is a request with its own retries, so an error does not start a long listing again.

use futures_util::TryStreamExt;
use object_store::path::Path;

use crate::s3::S3;
use crate::store::{KEYS_PER_REQUEST, READ_PATIENCE, UNKNOWN_SIZE_BYTES, UPLOAD_PATIENCE};
use crate::{RequestKind, Store, StoreError, Usage};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Listed {
    pub key: String,
    pub size_bytes: u64,
    /// By the store's clock.
    pub modified_ms: i64,
    pub e_tag: Option<String>,
}

/// Sets the deadline of an inventory, which may pass over millions of files or delete markers in one request.
const INVENTORY_SIZE_BYTES: u64 = 1 << 30;

impl Store {
    /// The keys under `prefix` that sort after `after`, in order. A listing is not a snapshot.
    pub async fn list(&self, prefix: &str, after: &str) -> Result<Vec<String>, StoreError> {
        Ok(self.listing(prefix, after, UNKNOWN_SIZE_BYTES).await?.into_iter().map(|object| object.key).collect())
    }

    /// All the objects under `prefix`, in order, however many there are.
    pub async fn inventory(&self, prefix: &str) -> Result<Vec<Listed>, StoreError> {
        self.inventory_after(prefix, "").await
    }

    /// As [`Self::inventory`], for the keys that sort after `after`.
    pub async fn inventory_after(&self, prefix: &str, after: &str) -> Result<Vec<Listed>, StoreError> {
        self.listing(prefix, after, INVENTORY_SIZE_BYTES).await
    }

    /// Some key that `is_wanted` accepts. It stops at the first, however many objects there are.
    pub async fn find_key(&self, is_wanted: impl Fn(&str) -> bool) -> Result<Option<String>, StoreError> {
        if let Some(s3) = &self.0.s3 {
            let listed = self.list_pages(s3, "", "", UNKNOWN_SIZE_BYTES, &is_wanted).await?;
            return Ok(listed.into_iter().map(|object| object.key).find(|key| is_wanted(key)));
        }
        let find = || async {
            let keys = self.0.objects.list(None).map_ok(|object| String::from(object.location));
            keys.try_filter(|key| std::future::ready(is_wanted(key))).try_next().await
        };
        self.persist(RequestKind::List, "/", UNKNOWN_SIZE_BYTES, READ_PATIENCE, find).await
    }

    async fn listing(&self, prefix: &str, after: &str, size_bytes: u64) -> Result<Vec<Listed>, StoreError> {
        let mut all = match &self.0.s3 {
            Some(s3) => self.list_pages(s3, prefix, after, size_bytes, &never).await?,
            None => self.list_at_once(prefix, after, size_bytes).await?,
        };
        all.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        Ok(all)
    }

    /// Reads pages to the end, or up to the first that has a key which `is_enough` accepts.
    async fn list_pages(
        &self,
        s3: &S3,
        prefix: &str,
        after: &str,
        size_bytes: u64,
        is_enough: &impl Fn(&str) -> bool,
    ) -> Result<Vec<Listed>, StoreError> {
        let (mut all, mut token) = (Vec::new(), None::<String>);
        loop {
            // Giving up on a later page would throw away all the earlier ones.
            let patience = if token.is_some() { UPLOAD_PATIENCE } else { READ_PATIENCE };
            let list = || s3.list_page(prefix, after, token.as_deref());
            let page = self.persist(RequestKind::List, prefix, size_bytes, patience, list).await?;
            let is_done = page.token.is_none() || page.objects.iter().any(|object| is_enough(&object.key));
            all.extend(page.objects);
            if is_done {
                return Ok(all);
            }
            token = page.token;
        }
    }

    async fn list_at_once(&self, prefix: &str, after: &str, size_bytes: u64) -> Result<Vec<Listed>, StoreError> {
        let list = || {
            let prefix = Path::from(prefix);
            let listing = match after {
                "" => self.0.objects.list(Some(&prefix)),
                after => self.0.objects.list_with_offset(Some(&prefix), &Path::from(after)),
            };
            let listed = listing.map_ok(|object| Listed {
                key: object.location.into(),
                size_bytes: object.size,
                modified_ms: object.last_modified.timestamp_millis(),
                e_tag: object.e_tag,
            });
            listed.try_collect::<Vec<_>>()
        };
        let all = self.persist(RequestKind::List, prefix, size_bytes, READ_PATIENCE, list).await?;
        self.count(RequestKind::List, Usage { requests: (all.len() / KEYS_PER_REQUEST) as u64, ..Usage::default() });
        Ok(all)
    }
}

fn never(_: &str) -> bool {
    false
}
