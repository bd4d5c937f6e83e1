//! The folder that an export goes to, and the steps that add each record to it once.
//!
//! A run writes its files under staged names, which no reader takes for data. It then commits, by creating the next
//! ledger with put-if-absent, and only then renames them. Whoever comes next finishes the renaming, and deletes what
//! was staged for a number that has been taken. No ledger is ever deleted: that would let a paused run take its number.

use bytes::Bytes;
use serde::Deserialize;
use siltlog_store::{Backoff, Created, Store, StoreError, Trouble, Upload};

use crate::ExportError;
use crate::ledger::{FORMAT, Ledger};
use crate::table::Day;

#[derive(Clone)]
pub(crate) struct Destination(Store);

/// One try at making a run.
#[derive(Debug, Clone)]
pub(crate) struct Attempt {
    pub run: u64,
    pub id: String,
}

/// Query engines pass over names that begin with `_`.
const OURS: &str = "_siltlog";
/// Every export has this folder.
pub const LEDGERS: &str = "_siltlog/runs";
const STAGED: &str = "_siltlog/staged";
const NOTES: &str = "_siltlog/uploads";
const COMMIT_TRIES: u32 = 40;

impl Attempt {
    pub fn file_key(&self, day: Day, number: u32) -> String {
        format!("date={day}/{}{number:05}.parquet", self.prefix())
    }

    fn prefix(&self) -> String {
        format!("part-{:06}-{}-", self.run, self.id)
    }
}

impl Destination {
    /// The date, held against the destination's own clock.
    pub fn now(&self) -> siltlog_store::Now {
        self.0.host().now()
    }

    pub fn new(store: Store) -> Self {
        Self(store)
    }

    pub fn refusal(&self, what: impl std::fmt::Display) -> ExportError {
        ExportError::Refused(format!("{} holds {what}; nothing was changed, so choose another --to", self.0.url()))
    }

    /// The newest ledger. If there is none, there must be nothing else either.
    pub async fn head(&self) -> Result<Option<Ledger>, ExportError> {
        let mut seen_run = None;
        loop {
            let run = self.last_run().await?;
            let stranger = match run {
                0 => self.0.find_key(|key| !is_hidden(key)).await?,
                _ => match self.0.get(&ledger_key(run)).await?.filter(|bytes| !bytes.is_empty()) {
                    Some(bytes) => return self.decode(run, &bytes).map(Some),
                    None => Some(ledger_key(run)),
                },
            };
            let Some(key) = stranger else { return Ok(None) };
            // A rival may have committed since the listing.
            if seen_run.replace(run) == Some(run) {
                return Err(match run {
                    0 => self.refusal(format_args!("files that are no Siltlog export, such as {key:?}")),
                    _ => self.refusal(format_args!("an export whose newest ledger, {key}, is empty")),
                });
            }
        }
    }

    pub async fn last_run(&self) -> Result<u64, StoreError> {
        Ok(self.0.list(LEDGERS, "").await?.iter().filter_map(|key| run_of_ledger(key)).max().unwrap_or(0))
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
            return Err(ExportError::Refused(format!("{} was written by a newer Siltlog; upgrade", self.0.url())));
        }
        let ledger: Ledger = serde_json::from_slice(bytes).map_err(|error| damaged(&error))?;
        if ledger.run == run { Ok(ledger) } else { Err(damaged(&"it is another run's")) }
    }

    pub async fn stage(&self, key: &str, body: &[Bytes]) -> Result<(), StoreError> {
        self.0.upload(&staged_key(key), body).await
    }

    pub async fn stage_in_parts(&self, key: &str) -> Result<Upload, StoreError> {
        self.0.begin_upload(NOTES, &staged_key(key), None).await
    }

    /// After an error of the store, the run may or may not have been committed.
    pub async fn commit(&self, ledger: &Ledger) -> Result<(), ExportError> {
        let (key, body, mut backoff) = (ledger_key(ledger.run), encode(ledger), Backoff::default());
        let mut timeouts = 0;
        loop {
            let answer = self.0.create(&key, &body, timeouts).await;
            if matches!(answer, Ok(Created::Yes)) {
                return Ok(());
            }
            // "Already exists" may be the answer to our own earlier try, or to a conflict that left nothing.
            match self.0.get(&key).await? {
                Some(found) if !found.is_empty() && self.decode(ledger.run, &found)?.attempt == ledger.attempt => {
                    return Ok(self.0.settle(&key).await?);
                }
                // An emptied one may have been ours; but then its files are in place, and the next try adds none again.
                Some(_) => return Err(ExportError::Outrun),
                None => {}
            }
            timeouts += u32::from(answer.as_ref().is_err_and(|error| error.trouble == Trouble::TimedOut));
            match answer {
                Err(error) if !error.trouble.may_pass() || backoff.attempts() >= COMMIT_TRIES => {
                    return Err(error.into());
                }
                _ if backoff.attempts() >= COMMIT_TRIES => return Err(ExportError::Outrun),
                _ => backoff.pause(self.0.host()).await,
            }
        }
    }

    /// Puts a committed run's files in place. Any number of processes may do this at once, and again.
    pub async fn publish(&self, ledger: &mut Ledger) -> Result<(), ExportError> {
        self.0.settle(&ledger_key(ledger.run)).await?;
        let moves = ledger.files.iter().map(|key| (staged_key(key), key.clone())).collect();
        if let Some(lost) = self.0.rename_all(moves).await?.first() {
            return Err(self.refusal(format_args!("an unfinished export whose file {lost} has been deleted")));
        }
        if ledger.is_replacement {
            let mut replaced = self.0.list("", "").await?;
            replaced.retain(|key| is_data(key) && run_of_file(key).is_some_and(|run| run < ledger.run));
            self.0.delete(&replaced).await?;
            self.0.clear_staging("", |key, _| key.starts_with("date=") && !key.contains('/')).await?;
        }
        if ledger.run > 1 {
            self.0.upload(&ledger_key(ledger.run - 1), &[]).await?;
        }
        ledger.is_published = true;
        Ok(self.0.upload(&ledger_key(ledger.run), &encode(ledger)).await?)
    }

    /// Deletes what was staged for runs up to `published`. Returns when anything was last staged for a later one.
    pub async fn tidy(&self, published: u64) -> Result<Option<i64>, StoreError> {
        self.0.clear_staging(LEDGERS, move |key, _| run_of_ledger(key).is_some_and(|run| run < published)).await?;
        self.clear(move |key| run_of_file(key).is_some_and(|run| run <= published)).await
    }

    /// For an attempt that has not been committed, and never will be.
    pub async fn discard(&self, attempt: &Attempt) -> Result<(), StoreError> {
        let prefix = format!("{STAGED}/{}", attempt.prefix());
        self.clear(move |key| key.starts_with(&prefix)).await.map(drop)
    }

    async fn clear(&self, is_dead: impl Fn(&str) -> bool + Clone + Send + 'static) -> Result<Option<i64>, StoreError> {
        let (notes, staged) = tokio::try_join!(self.0.inventory(NOTES), self.0.inventory(STAGED))?;
        let (mut dead, mut newest_ms) = (Vec::new(), None);
        for object in notes.into_iter().chain(staged) {
            let noted = object.key.strip_prefix(NOTES).and_then(|key| key.strip_prefix('/'));
            match noted.unwrap_or(&object.key) {
                key if run_of_file(key).is_none() => {}
                key if !is_dead(key) => newest_ms = newest_ms.max(Some(object.modified_ms)),
                key if noted.is_some() => self.0.abandon_upload(NOTES, key).await?,
                _ => dead.push(object.key),
            }
        }
        self.0.delete(&dead).await?;
        let (half_written, _) = self.0.clear_staging(STAGED, move |key, _| is_dead(key)).await?;
        let is_writing = half_written.iter().any(|key| run_of_file(key).is_some());
        Ok(newest_ms.or(is_writing.then(|| self.0.host().now_ms())))
    }
}

fn ledger_key(run: u64) -> String {
    format!("{LEDGERS}/{run:010}.json")
}

fn run_of_ledger(key: &str) -> Option<u64> {
    key.strip_prefix(LEDGERS)?
        .strip_prefix('/')?
        .strip_suffix(".json")?
        .parse()
        .ok()
        .filter(|run| ledger_key(*run) == key)
}

fn staged_key(key: &str) -> String {
    format!("{STAGED}/{}", key.rsplit('/').next().unwrap_or(key).trim_end_matches(".parquet"))
}

/// Of a file in place or staged. Other tools' files also begin with `part-`, so the attempt must be there too.
fn run_of_file(key: &str) -> Option<u64> {
    let mut parts = key.rsplit('/').next()?.strip_prefix("part-")?.split('-');
    let (run, attempt) = (parts.next()?, parts.next()?);
    run.parse().ok().filter(|_| attempt.len() == 16 && attempt.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// Whether it has just the form of [`Attempt::file_key`]. A copy that somebody has made beside it has not.
fn is_data(key: &str) -> bool {
    let name = key.strip_prefix("date=").and_then(|key| key.strip_suffix(".parquet")?.split_once("/part-"));
    name.is_some_and(|(date, name)| {
        let number = name.splitn(3, '-').nth(2).unwrap_or_default();
        !date.contains('/') && number.parse::<u32>().is_ok_and(|parsed| format!("{parsed:05}") == number)
    })
}

/// Ours, or what a file manager or a file system leaves in an empty folder.
fn is_hidden(key: &str) -> bool {
    key.split('/')
        .next()
        .is_some_and(|top| top == OURS || top == "lost+found" || top.starts_with('.') || top.is_empty())
}

fn encode(ledger: &Ledger) -> [Bytes; 1] {
    [serde_json::to_vec(ledger).expect("a ledger is plain data").into()]
}
