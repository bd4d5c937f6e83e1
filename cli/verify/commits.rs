//! What `verify` says and does about commits that keep the store from opening.

use anyhow::{Result, bail};
use siltlog_compactor::{ChainRebuild, Damage, LostCommit};
use siltlog_manifest::chain::keys;
use siltlog_store::Store;

use super::Args;
use crate::terminal::{confirm, count, note};
use crate::values::show_time;

/// Works out what giving up the unreadable commits would cost, and adds that to the first one's damage.
pub async fn plan(store: &Store, damage: &mut [Damage]) -> Result<Option<ChainRebuild>> {
    let Some(rebuild) = ChainRebuild::plan(store).await? else { return Ok(None) };
    let is_commit = |damage: &&mut Damage| keys::parse_commit(&damage.key).is_some();
    if let Some(first) = damage.iter_mut().find(is_commit) {
        first.is_repairable = rebuild.is_correctable && rebuild.commits.iter().all(|lost| lost.key != first.key);
        first.lost.clone_from(&rebuild.lost);
    }
    Ok(Some(rebuild))
}

/// Explains what can be done about a store that does not open, or with `--drop-damaged` gives up the unreadable
/// commits. `found` is the phrase that says how much damage there is.
pub async fn resolve(store: &Store, rebuild: Option<ChainRebuild>, found: &str, args: &Args) -> Result<()> {
    let summary = format!("{found}, and the store does not open, so no offset can be read until that is repaired");
    let rebuild = match rebuild {
        Some(rebuild) if !rebuild.commits.is_empty() => rebuild,
        Some(rebuild) if rebuild.is_correctable => {
            bail!("{summary}. A single bit is wrong, which `siltlog verify --repair` corrects with nothing lost")
        }
        _ => bail!("{summary} as it says above"),
    };
    describe(&rebuild);
    if !args.drop_damaged {
        bail!(
            "{summary}. You can:\n  \
             - restore the objects from a backup or an earlier version\n  \
             - if a node has been running since before the damage, keep it running, write a record through it, and have \
             it save what it knows: siltlog verify --repair\n  \
             - give up what is named above, and keep everything else: siltlog verify --drop-damaged"
        );
    }
    confirm(&format!("Give up {}, for good?", count(rebuild.commits.len(), "commit")), args.yes)?;
    let stored = rebuild.store(store).await?;
    let offsets = count(stored.lost.iter().map(|lost| lost.end_offset - lost.start_offset).sum::<i64>(), "offset");
    note(format_args!(
        "the store opens again. It has lost {offsets} that later commits name, and any records at the end of a partition \
         that nothing has touched since, which cannot be counted. Restart any node that is running, and run \
         `siltlog verify --deep`"
    ));
    Ok(())
}

/// Says which commits a rebuild gives up, and what is lost with them.
fn describe(rebuild: &ChainRebuild) {
    for LostCommit { key, after_ms, before_ms } in &rebuild.commits {
        let after = after_ms.map(|time_ms| format!(" after {}", show_time(time_ms))).unwrap_or_default();
        let before = before_ms.map(|time_ms| format!(" before {}", show_time(time_ms))).unwrap_or_default();
        let and = if after.is_empty() || before.is_empty() { "" } else { " and" };
        note(format_args!("{key} cannot be read; it was written{after}{and}{before}"));
    }
    rebuild.notes.iter().for_each(note);
    note(
        "without it, a partition that nothing has touched since may also lack its last records, and give their offsets out \
         again. Any change of settings, holds, groups' offsets, users or ACLs that it made is undone, so check those before \
         you start a node",
    );
}
