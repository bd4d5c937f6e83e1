//! `siltlog inspect`: prints the store's state, or one of its objects, as JSON.

use anyhow::{Context, Result};
use siltlog_admin::{StoreReport, inspect_object};
use siltlog_reader::Reader;
use siltlog_store::Access;

use crate::store::{MEMORY_BYTES, StoreArgs};
use crate::terminal;

/// Show the writers, the sequencer and the head of the manifest, or any of its objects, as JSON
#[derive(clap::Args)]
#[command(after_help = "Examples:
  siltlog inspect
  siltlog inspect manifest/checkpoints
  siltlog inspect manifest/commits/0000000000/0000000001")]
pub struct Args {
    /// A commit, checkpoint, marker, page or sealed segment to decode, or a prefix to list
    key: Option<String>,
    /// The output is JSON either way
    #[arg(long)]
    json: bool,
}

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let Some(key) = args.key else {
        let manifest = store.manifest(Access::Read).await?;
        let reader = Reader::new(manifest.clone(), MEMORY_BYTES, None);
        return terminal::print_json(&StoreReport::new(manifest.store(), &reader, &manifest.snapshot()).await);
    };
    let store = store.open(Access::Read).await?;
    // A path or URL that was completed by a shell, or copied from a listing of the bucket, has the store in front.
    let key = key.rfind("/manifest/").max(key.rfind("/segments/")).map_or(&key[..], |at| &key[at + 1..]);
    let missing = || {
        format!(
            "there is no manifest object at or under {key:?} in {}; list them with `siltlog inspect manifest`",
            store.url()
        )
    };
    terminal::print_json(&inspect_object(&store, key).await?.with_context(missing)?)
}
