//! The folder that an export goes to, and the steps that add each record to it once.
//!
//! A run writes its files under staged names, which no reader takes for data. It then commits, by creating the next
//! ledger with put-if-absent, and only then renames them. Whoever comes next finishes the renaming, and deletes what
//! was staged for a number that has been taken. No ledger is ever deleted: that would let a paused run take its number.

mod keys;
mod publish;
mod stored;
mod swap;

use std::hash::Hasher;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use serde::Deserialize;
use siltlog_store::{Backoff, Created, Host, Store, StoreError, StoreErrorKind, Upload};
use siphasher::sip::SipHasher13;

pub use self::keys::LEDGERS;
pub(crate) use self::keys::{Attempt, run_of_file};
use self::keys::{
    NOTES, PUBLISHED, STAGED, is_data, is_hidden, ledger_key, run_of_ledger, run_of_published, staged_key,
};
pub(crate) use self::stored::{StoredFile, StoredGroup};
pub use self::swap::LockedDirectory;
use crate::ExportError;
use crate::ledger::{FORMAT, Ledger};
use crate::table::{Field, Partitioning};

#[derive(Clone)]
pub struct Destination {
    store: Store,
    /// With this, a table of latest values is replaced at once.
    directory: Option<Arc<LockedDirectory>>,
}

const COMMIT_TRIES: u32 = 40;
const PARALLEL_FOOTERS: usize = 16;

impl Destination {
    pub fn new(store: Store, directory: Option<LockedDirectory>) -> Self {
        Self { store, directory: directory.map(Arc::new) }
    }

    pub(crate) fn host(&self) -> &Host {
        self.store.host()
    }

    pub(crate) fn refusal(&self, what: impl std::fmt::Display) -> ExportError {
        ExportError::Refused(format!("{} holds {what}; nothing was changed, so choose another --to", self.store.url()))
    }

    /// The newest ledger. If there is none, there must be nothing else either.
    pub(crate) async fn head(&self) -> Result<Option<Ledger>, ExportError> {
        let mut seen_run = None;
        loop {
            let run = self.last_run().await?;
            let stranger = match run {
                0 => self.store.find_key(|key| !is_hidden(key)).await?,
                _ => match self.ledger(run).await? {
                    Some(ledger) => return Ok(Some(ledger)),
                    None => Some(ledger_key(run)),
                },
            };
            let Some(key) = stranger else { return Ok(None) };
            // A rival may have committed since the listing.
            if seen_run.replace(run) == Some(run) {
                return Err(match run {
                    0 => self.refusal(format_args!("files that are no Siltlog export, such as {key:?}")),
                    _ => self.refusal(format_args!(
                        "an export whose newest ledger, {key}, is empty and has no copy under {PUBLISHED}/"
                    )),
                });
            }
        }
    }

    /// The JSON is read first, since it is emptied only once the published copy is there.
    async fn ledger(&self, run: u64) -> Result<Option<Ledger>, ExportError> {
        let json = self.store.get(&ledger_key(run)).await?.filter(|bytes| !bytes.is_empty());
        let key = self.store.list(PUBLISHED, "").await?.into_iter().find(|key| run_of_published(key) == Some(run));
        if let Some(key) = key
            && let Some(file) = self.open(&key).await?
        {
            let ledger = self.decode(run, Ledger::json_in(file.metadata()))?;
            return Ok(Some(Ledger { is_published: json.is_none(), ..ledger }));
        }
        json.map(|json| self.decode(run, &json)).transpose()
    }

    pub(crate) async fn last_run(&self) -> Result<u64, StoreError> {
        Ok(self.store.list(LEDGERS, "").await?.iter().filter_map(|key| run_of_ledger(key)).max().unwrap_or(0))
    }

    fn decode(&self, run: u64, bytes: &[u8]) -> Result<Ledger, ExportError> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let damaged = |why: &dyn std::fmt::Display| {
            self.refusal(format_args!("an export whose ledger {} is damaged ({why})", ledger_key(run)))
        };
        if serde_json::from_slice::<Versioned>(bytes).map_err(|error| damaged(&error))?.format > FORMAT {
            return Err(ExportError::Refused(format!("{} was written by a newer Siltlog; upgrade", self.store.url())));
        }
        let ledger: Ledger = serde_json::from_slice(bytes).map_err(|error| damaged(&error))?;
        if ledger.run == run { Ok(ledger) } else { Err(damaged(&"it is another run's")) }
    }

    pub(crate) async fn stage(&self, key: &str, body: &[Bytes]) -> Result<(), StoreError> {
        self.store.upload(&staged_key(key), body).await
    }

    pub(crate) async fn stage_in_parts(&self, key: &str) -> Result<Upload, StoreError> {
        self.store.begin_upload(NOTES, &staged_key(key), None).await
    }

    /// After an error of the store, the run may or may not have been committed.
    pub(crate) async fn commit(&self, ledger: &Ledger) -> Result<(), ExportError> {
        let (key, body, mut backoff) = (ledger_key(ledger.run), [ledger.to_json().into()], Backoff::default());
        let mut timeouts = 0;
        loop {
            let answer = self.store.create(&key, &body, timeouts).await;
            if matches!(answer, Ok(Created::Yes)) {
                return Ok(());
            }
            // "Already exists" may be the answer to our own earlier try, or to a conflict that left nothing.
            match self.store.get(&key).await? {
                Some(found) if !found.is_empty() && self.decode(ledger.run, &found)?.attempt == ledger.attempt => {
                    return Ok(self.store.settle(&key).await?);
                }
                // An emptied one may have been ours; but then its files are in place, and the next try adds none again.
                Some(_) => return Err(ExportError::Outrun),
                None => {}
            }
            timeouts += u32::from(answer.as_ref().is_err_and(|error| error.trouble == StoreErrorKind::TimedOut));
            match answer {
                Err(error) if !error.trouble.may_pass() || backoff.attempts() >= COMMIT_TRIES => {
                    return Err(error.into());
                }
                _ if backoff.attempts() >= COMMIT_TRIES => return Err(ExportError::Outrun),
                _ => backoff.pause(self.store.host()).await,
            }
        }
    }

    /// The files of the table, in order.
    pub(crate) async fn data_files(&self, partitioning: Partitioning) -> Result<Vec<String>, StoreError> {
        Ok(self.store.list("", "").await?.into_iter().filter(|key| is_data(key, partitioning)).collect())
    }

    /// Changes when a data file comes, goes, or is replaced by one of another size.
    pub(crate) async fn listing_digest(&self, partitioning: Partitioning) -> Result<u64, StoreError> {
        let mut hasher = SipHasher13::new();
        for file in self.store.inventory("").await?.iter().filter(|file| is_data(&file.key, partitioning)) {
            hasher.write(file.key.as_bytes());
            hasher.write(&file.size_bytes.to_le_bytes());
        }
        Ok(hasher.finish())
    }

    pub(crate) async fn open(&self, key: &str) -> Result<Option<StoredFile>, ExportError> {
        StoredFile::open(&self.store, key).await
    }

    /// Those of `keys` that must be rewritten to have `fields`, with their sizes. `outdated` is in order, and names the
    /// files that must be rewritten even if they have those fields, as long as they are of format 1.
    pub(crate) async fn stale_files(
        &self,
        keys: &[String],
        fields: &[Field],
        outdated: &[String],
    ) -> Result<Vec<(String, u64)>, ExportError> {
        let look = async |key: &String| {
            let Some(file) = self.open(key).await? else { return Ok(None) };
            Ok(file.is_stale(fields, outdated)?.then(|| (key.clone(), file.size_bytes())))
        };
        let found = futures_util::stream::iter(keys).map(look).buffered(PARALLEL_FOOTERS);
        found.try_filter_map(async |stale| Ok(stale)).try_collect().await
    }

    /// Deletes what was staged for runs up to `published`. Returns when anything was last staged for a later one.
    pub(crate) async fn tidy(&self, published: u64) -> Result<Option<i64>, StoreError> {
        self.store.clear_staging(LEDGERS, move |key, _| run_of_ledger(key).is_some_and(|run| run <= published)).await?;
        self.clear(move |key| run_of_file(key).is_some_and(|run| run <= published)).await
    }

    /// For an attempt that has not been committed, and never will be.
    pub(crate) async fn discard(&self, attempt: &Attempt) -> Result<(), StoreError> {
        let prefix = format!("{STAGED}/{}", attempt.prefix());
        self.clear(move |key| key.starts_with(&prefix)).await.map(drop)
    }

    async fn clear(&self, is_dead: impl Fn(&str) -> bool + Clone + Send + 'static) -> Result<Option<i64>, StoreError> {
        let (notes, staged) = tokio::try_join!(self.store.inventory(NOTES), self.store.inventory(STAGED))?;
        let (mut dead, mut newest_ms) = (Vec::new(), None);
        for object in notes.into_iter().chain(staged) {
            let noted = object.key.strip_prefix(NOTES).and_then(|key| key.strip_prefix('/'));
            match noted.unwrap_or(&object.key) {
                key if run_of_file(key).is_none() => {}
                key if !is_dead(key) => newest_ms = newest_ms.max(Some(object.modified_ms)),
                key if noted.is_some() => self.store.abandon_upload(NOTES, key).await?,
                _ => dead.push(object.key),
            }
        }
        self.store.delete(&dead).await?;
        let (half_written, _) = self.store.clear_staging(STAGED, move |key, _| is_dead(key)).await?;
        let is_writing = half_written.iter().any(|key| run_of_file(key).is_some());
        Ok(newest_ms.or(is_writing.then(|| self.store.host().now_ms())))
    }
}
