//! Takes one turn on a table: at most one commit each of erasure, of new records and of upkeep, and then a report to
//! the log.

mod commit;
mod erase;
mod files;
mod ingest;
mod lifecycle;
mod plan;

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Duration;

use siltlog_export::erasure::ErasureMark;
use siltlog_export::table::RowDecoding;
use siltlog_metadata::tables::{ReportTable, Table, TableDefinition, TableProgress};
use siltlog_metadata::{Offset, Request, State, TableId};
use siltlog_records::decode::SchemaCatalog;
use siltlog_store::{Access, Host};
use tokio::time::Instant;

pub(crate) use self::commit::Draft;
pub(crate) use self::erase::has_pending_erasure;
pub(crate) use self::files::RewriteJob;
use crate::contents::TableContents;
use crate::identity::{TableIdentity, is_kept_by_another_store, open_location};
use crate::lanes::Lane;
use crate::storage::TableVersion;
use crate::upsert::UpsertCache;
use crate::{SyncSummary, TableError, TableStore, TableSyncer};

/// What a process keeps of a table from one turn to the next. All of it can be read again from the table.
#[derive(Default)]
pub(crate) struct TableCache {
    store: Option<TableStore>,
    /// The newest version that the process knows of.
    pub current: Option<Arc<CurrentVersion>>,
    /// The version that the log's state had before `current` was last seen to be the newest.
    reported_version: u64,
    /// The log has been seen to have the records that `current` was made from.
    pub is_verified: bool,
    /// When the table was last swept, and at which version.
    last_sweep: Option<(Instant, u64)>,
    /// The last erasure after which this process has swept the table.
    swept_erasure: ErasureMark,
    /// Another sweep is due even if no version follows, since a process that lost the race against an erasure may still
    /// have been writing files.
    sweeps_again: bool,
    /// A larger step has run out of memory. This holds until the table has caught up.
    max_step_offsets: Option<u64>,
    pub upsert: UpsertCache,
    pub summary: SyncSummary,
    /// The warnings that the table had when the process first read it.
    pub first_warnings: Option<Vec<String>>,
}

/// One version of a table, with its properties parsed.
pub(crate) struct CurrentVersion {
    pub version: TableVersion,
    pub identity: TableIdentity,
    pub contents: TableContents,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct TurnPlan {
    pub reads_records: bool,
}

#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct TurnOutcome {
    /// The turn left records that were too many for one commit.
    pub has_backlog: bool,
    /// The turn did some upkeep, and more may be due.
    pub has_upkeep: bool,
}

/// One turn, and what it works from.
pub(crate) struct Turn<'a> {
    pub syncer: &'a TableSyncer,
    pub cache: &'a mut TableCache,
    pub lane: Lane<'a>,
    pub store: TableStore,
    /// The log's state from after the table's newest version was found, which no version can therefore be ahead of.
    pub state: Arc<State>,
    pub table: Table,
    catalog: OnceCell<SchemaCatalog>,
    /// At most about how many offsets the step that was last planned has.
    step_offsets: u64,
}

const REPORT_TIMEOUT: Duration = Duration::from_secs(60);

impl TableCache {
    pub fn offsets(&self) -> &[Offset] {
        self.current.as_ref().map_or(&[], |current| &current.contents.offsets)
    }
}

impl TableSyncer {
    /// Takes a turn. It fails with [`TableError::LostRace`] if it has been overtaken, and should be taken again.
    pub(crate) async fn take_turn(
        &self,
        id: TableId,
        cache: &mut TableCache,
        plan: TurnPlan,
    ) -> Result<TurnOutcome, TableError> {
        let mut outcome = Err(TableError::NeedsLargeLane);
        if self.options.is_node {
            outcome = self.take_turn_in(self.lanes.small().await, id, cache, plan).await;
        }
        if let Err(TableError::NeedsLargeLane) = outcome {
            outcome = self.take_turn_in(self.lanes.large().await, id, cache, plan).await;
        }
        let outcome = outcome?;
        let state = self.manifest.snapshot();
        let problem = state.any_table(id).and_then(|table| replaced_topic(&state, table));
        self.report_progress(id, cache, problem).await?;
        Ok(outcome)
    }

    async fn take_turn_in(
        &self,
        lane: Lane<'_>,
        id: TableId,
        cache: &mut TableCache,
        plan: TurnPlan,
    ) -> Result<TurnOutcome, TableError> {
        let Some(table) = self.manifest.snapshot().any_table(id).cloned() else { return Ok(TurnOutcome::default()) };
        if table.is_deleted && is_kept_by_another_store(self.manifest.store(), &table.definition) {
            return self.purge(id).await.map(|()| TurnOutcome::default());
        }
        let store = self.location(&table.definition, cache).await?;
        self.refresh(&store, &table, cache).await?;
        let state = self.manifest.sync().await?;
        let Some(table) = state.any_table(id).cloned() else { return Ok(TurnOutcome::default()) };
        let mut turn =
            Turn { syncer: self, cache, lane, store, state, table, catalog: OnceCell::new(), step_offsets: 0 };
        match turn.run(plan).await {
            Err(error @ (TableError::LostRace | TableError::NeedsLargeLane)) => Err(error),
            // A later version's sweep deletes the files that this turn was working with, which explains any error.
            Err(_) if turn.is_overtaken().await => Err(TableError::LostRace),
            outcome => outcome.map_err(|error| files::for_table(error, &turn.table.definition.name)),
        }
    }

    async fn location(&self, definition: &TableDefinition, cache: &mut TableCache) -> Result<TableStore, TableError> {
        if let Some(store) = &cache.store {
            return Ok(store.clone());
        }
        let store = open_location(self.manifest.store(), definition, Access::Create, self.options.instance_credentials);
        Ok(cache.store.insert(store.await?.with_volume_size(self.options.sizes.volume_versions)).clone())
    }

    /// Loads the newest version unless the cache has it.
    async fn refresh(&self, store: &TableStore, table: &Table, cache: &mut TableCache) -> Result<(), TableError> {
        let known = cache.current.as_ref().map(|current| &current.version);
        if let Some(known) = known.filter(|known| known.stored.version >= table.progress.version)
            && !store.has_newer(known).await?
        {
            cache.reported_version = table.progress.version;
            return Ok(());
        }
        let known_version = known.map_or(0, |known| known.stored.version).max(table.progress.version);
        cache.current = match store.newest(known_version).await? {
            None => None,
            Some(stored) => {
                let (identity, contents) = (TableIdentity::of(&stored)?, TableContents::of(&stored)?);
                let version = match store.load(stored.clone(), known.cloned()).await {
                    // None of its files will be kept, so a rebuild or a delete is the way out of damage.
                    Err(TableError::Damaged { .. } | TableError::Missing { .. })
                        if table.is_deleted || identity.generation < table.generation =>
                    {
                        TableVersion::without_files(stored)
                    }
                    loaded => loaded?,
                };
                Some(Arc::new(CurrentVersion { version, identity, contents }))
            }
        };
        let warnings = || cache.current.iter().flat_map(|current| current.contents.warnings()).collect();
        cache.first_warnings.get_or_insert_with(warnings);
        (cache.reported_version, cache.is_verified) = (table.progress.version, false);
        Ok(())
    }

    /// Tells the log how far the table has come, and whether it has a problem, unless the log knows.
    pub(crate) async fn report_progress(
        &self,
        id: TableId,
        cache: &TableCache,
        problem: Option<String>,
    ) -> Result<(), TableError> {
        let Some(table) = self.manifest.snapshot().any_table(id).cloned() else { return Ok(()) };
        // Offsets that the log's own records have not been checked against must not let retention pass.
        let is_current = |identity: &TableIdentity| {
            cache.is_verified && (identity.table, identity.generation) == (id.into(), table.generation)
        };
        let current = cache.current.as_ref().filter(|current| is_current(&current.identity));
        let erased_through = cache.swept_erasure.number.max(table.progress.erased_through);
        let progress = match current {
            Some(current) => Some(current.contents.progress(current.version.stored.version, erased_through)),
            // An erasure is reported even by a table that cannot go on.
            None => (erased_through > table.progress.erased_through)
                .then(|| TableProgress { erased_through, ..table.progress.clone() }),
        };
        if progress.as_ref().is_none_or(|progress| *progress == table.progress) && problem == table.problem {
            return Ok(());
        }
        let (generation, based_on) = (table.generation, cache.reported_version);
        self.submit(Request::ReportTable(ReportTable { table: id, generation, based_on, progress, problem })).await
    }

    /// A refusal is not an error here, since the next turn goes by the state.
    pub(crate) async fn submit(&self, request: Request) -> Result<(), TableError> {
        self.manifest.submit_within(REPORT_TIMEOUT, request).await?;
        Ok(())
    }
}

impl Turn<'_> {
    async fn run(&mut self, plan: TurnPlan) -> Result<TurnOutcome, TableError> {
        if self.table.is_deleted {
            return self.remove().await.map(|()| TurnOutcome::default());
        }
        let commits = self.cache.summary.commits;
        self.take_possession().await?;
        self.erase().await?;
        // This comes early, or a process that is killed in each attempt would fill the disk. A rebuild does
        // without it, since that must work on a table whose manifests are damaged.
        if self.cache.last_sweep.is_none() && self.current().identity.generation == self.table.generation {
            self.sweep().await?;
        }
        let has_backlog = self.ingest(plan.reads_records).await?;
        // A rebuild applies the erasures too.
        self.finish_erasure().await?;
        let has_upkeep = self.do_upkeep(has_backlog).await?;
        if self.cache.summary.commits == commits {
            self.store.repair_hint(&self.current().version).await?;
        }
        if self.is_sweep_due() && !(has_upkeep || has_backlog && !self.syncer.options.is_node) {
            self.sweep().await?;
        }
        Ok(TurnOutcome { has_backlog, has_upkeep })
    }

    /// The version that the next commit builds on.
    pub fn current(&self) -> Arc<CurrentVersion> {
        self.cache.current.clone().expect("a turn begins by making the first version")
    }

    pub fn host(&self) -> &Host {
        self.syncer.manifest.host()
    }

    /// How this turn decodes records. A schema that it has found to be missing stays so until the next turn, or a merge
    /// could decode rows before the table has columns for them.
    pub fn decoding(&self) -> Result<RowDecoding, TableError> {
        let catalog = match (&self.table.definition.registry, &self.syncer.options.open_registry) {
            _ if let Some(catalog) = self.catalog.get() => catalog.clone(),
            (Some(url), Some(open)) => open(url).map_err(TableError::Refused)?,
            (Some(url), None) => {
                return Err(TableError::Refused(format!("this process cannot read schemas from {url}")));
            }
            (None, _) => {
                let manifest = self.syncer.manifest.clone();
                SchemaCatalog::of_state(move || manifest.snapshot())
            }
        };
        Ok(RowDecoding { catalog: Some(self.catalog.get_or_init(|| catalog).clone()), completion: None })
    }

    async fn is_overtaken(&self) -> bool {
        match &self.cache.current {
            Some(current) => self.store.has_newer(&current.version).await.unwrap_or(false),
            None => self.store.newest(0).await.is_ok_and(|newest| newest.is_some()),
        }
    }
}

/// The problem of a table whose topic has been deleted and created again. People would take it for the new topic's.
pub(crate) fn replaced_topic(state: &State, table: &Table) -> Option<String> {
    let (name, topic) = (&table.definition.name, &table.topic_name);
    let is_replaced =
        !table.is_deleted && state.topic(table.definition.topic).is_none() && state.topic_named(topic).is_some();
    is_replaced.then(|| {
        format!(
            "its topic was deleted, and it does not follow the new topic that is also named {topic:?}. Create a table \
             for that under another name, or run `siltlog table delete {name}` first"
        )
    })
}
