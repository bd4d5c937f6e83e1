//! `siltlog table`: creates, lists, describes, syncs, alters, rebuilds and deletes Iceberg tables.

mod change;
mod create;
mod show;
mod sync;

use anyhow::{Result, anyhow};
use siltlog_admin::tables::TableAdminError;
use siltlog_admin::{Admin, AdminError};
use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_reader::Reader;
use siltlog_store::{Access, Host};
use siltlog_tables::SyncOptions;

pub use self::sync::{SyncOutcome, sync_all, sync_options};
use crate::parquet_flags::ResourceArgs;
use crate::store::{StoreArgs, admin};
use crate::terminal::BadUsage;

#[derive(clap::Subcommand)]
pub enum Command {
    Create(Box<create::Args>),
    /// List the tables, with their sizes and their lag
    List {
        #[arg(long)]
        json: bool,
    },
    Describe(show::DescribeArgs),
    Sync(sync::Args),
    Alter(change::AlterArgs),
    Rebuild(change::RebuildArgs),
    Delete(change::DeleteArgs),
}

/// The memory of the reader that counts lag. It is small, since it comes on top of `--memory`.
const READER_MEMORY_BYTES: usize = 32 << 20;

pub async fn run(store: &StoreArgs, command: Command) -> Result<()> {
    let outcome = match command {
        Command::Create(args) => create::run(store, *args).await,
        Command::List { json } => show::list(store, json).await,
        Command::Describe(args) => show::describe(store, args).await,
        Command::Sync(args) => sync::run(store, args).await,
        Command::Alter(args) => change::alter(store, args).await,
        Command::Rebuild(args) => change::rebuild(store, args).await,
        Command::Delete(args) => change::delete(store, args).await,
    };
    outcome.map_err(with_help)
}

impl Command {
    /// Whether the allocator must be told to give freed memory back at once.
    pub fn is_memory_tight(&self) -> bool {
        let resources = match self {
            Self::Create(args) => Some(&args.resources),
            Self::Sync(args) => Some(&args.resources),
            Self::Rebuild(args) => Some(&args.resources),
            _ => None,
        };
        resources.is_some_and(ResourceArgs::is_memory_tight)
    }
}

/// The open store that the subcommands work on.
struct OpenStore {
    manifest: Manifest,
    admin: Admin,
    reader: Reader,
}

impl OpenStore {
    async fn new(store: &StoreArgs, access: Access) -> Result<Self> {
        Ok(Self::of(store, store.manifest(access).await?))
    }

    /// Opens the store with the threads that a sync needs.
    async fn for_sync(store: &StoreArgs, options: &SyncOptions) -> Result<Self> {
        let log = store.open_on(Host::system().with_threads(options.threads())?, Access::Write).await?;
        // A sync that finds nothing to do must write nothing, not even a probe.
        let options = ManifestOptions { defers_probe: true, ..ManifestOptions::new(Access::Write) };
        Ok(Self::of(store, Manifest::open(log, options).await?))
    }

    fn of(store: &StoreArgs, manifest: Manifest) -> Self {
        let admin = admin(&manifest).with_instance_credentials(store.instance_credentials);
        Self { admin, reader: Reader::new(manifest.clone(), READER_MEMORY_BYTES, None), manifest }
    }

    /// Waits for the writes that the command has begun, whatever its `outcome`.
    async fn close<T>(&self, outcome: Result<T>) -> Result<T> {
        self.manifest.finish_background_writes().await;
        tracing::info!("requests to the store: {}", self.manifest.store().meter());
        outcome
    }
}

/// Adds what the operator can do about the error.
fn with_help(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref() {
        Some(TableAdminError::Invalid(why)) => BadUsage(why.clone()).into(),
        Some(TableAdminError::NoSuchTable(_)) => anyhow!("{error}; see `siltlog table list`"),
        Some(TableAdminError::TableExists(_)) => anyhow!("{error}; give the new one another name with --name"),
        Some(TableAdminError::Admin(AdminError::NoSuchTopic(_))) => anyhow!("{error}; see `siltlog topic list`"),
        _ => error,
    }
}
