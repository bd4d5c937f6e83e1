//! Opens an export's destination, unless it lies where it would harm the store or mislead readers.

use std::path::Path;

use anyhow::{Context, Result, bail};
use siltlog_export::{Destination, ExportOptions, LEDGER_FOLDER, LockedDirectory};
use siltlog_metadata::State;
use siltlog_store::{Access, Host, Location};

use crate::store::StoreArgs;
use crate::terminal::note;

/// Opens `to`, and creates it unless this is a dry run. For a table of latest values a directory is also locked, so
/// that the table can be replaced atomically.
pub async fn open(store: &StoreArgs, state: &State, to: &Location, options: &ExportOptions) -> Result<Destination> {
    let open = async |access| store.open_at(to, Host::system(), access).await.context("cannot use --to");
    let real = to.resolved();
    if let Some(outer) = enclosing_export(&real) {
        bail!(
            "{to} lies inside the export at {}, whose readers would mix the two; choose another --to",
            outer.display()
        );
    }
    for definition in state.all_tables().map(|table| &table.definition) {
        let Some(Ok(table)) = definition.location.as_deref().map(str::parse::<Location>) else { continue };
        if table.contains(&real) || real.contains(&table) {
            bail!("{to} overlaps the table {:?} at {table}; choose another --to", definition.name);
        }
    }
    if store.store.resolved().contains(&real) {
        let why =
            format!("{to} lies inside the store, where copies of the store take it along and its upkeep may delete it");
        match open(Access::Read).await {
            Ok(existing) if !existing.list(LEDGER_FOLDER, "").await?.is_empty() => {
                note(format_args!("warning: {why}; move it"))
            }
            _ => bail!("{why}; choose another --to"),
        }
    }
    if options.latest_per_key && real.contains(&store.store.resolved()) {
        bail!("the store lies inside {to}, which is replaced as a whole; choose another --to");
    }
    if options.dry_run {
        let existing = open(Access::Read).await.with_context(|| format!("--dry-run needs an export at {to}"))?;
        return Ok(Destination::new(existing, None));
    }
    let mut opened = open(Access::Create).await?;
    let mut directory = None;
    if let (Location::Directory(path), true) = (real, options.latest_per_key) {
        let lock = move || LockedDirectory::lock(&path, || note("waiting for another export to this destination"));
        match tokio::task::spawn_blocking(lock).await? {
            Ok(locked) => directory = Some(locked),
            Err(error) => {
                note(format_args!("warning: cannot lock {to}, so its table is replaced file by file: {error}"))
            }
        }
        // The directory is opened again, since the first time another export may have had its copy under this name.
        opened = open(Access::Create).await?;
    }
    Ok(Destination::new(opened, directory))
}

/// Returns the folders named like `region=eu` in the destination's path, both as it was given and with links resolved.
pub fn outer_folders(to: &Location) -> Vec<String> {
    let paths = [to.to_string(), to.resolved().to_string()];
    let mut folders = Vec::from_iter(paths.iter().flat_map(|path| path.split('/')).filter(|name| name.contains('=')));
    folders.sort_unstable();
    folders.dedup();
    folders.into_iter().map(Into::into).collect()
}

/// Returns the folder of another export that `to` lies inside. Only directories are checked, since on S3 the
/// credentials may reach no higher than the destination.
fn enclosing_export(to: &Location) -> Option<&Path> {
    let Location::Directory(path) = to else { return None };
    path.ancestors().skip(1).find(|folder| folder.join(LEDGER_FOLDER).is_dir())
}
