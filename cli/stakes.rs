//! Tells an operator what a step means for the groups that have not read everything.

use anyhow::Result;
use siltlog_admin::Outlook;
use siltlog_manifest::state::{State, Topic, TopicConfig};
use siltlog_reader::{ReadError, Reader};

use crate::terminal::{count, note, note_table, plain};
use crate::values::show_span;

/// Hardly enough to bring a stopped consumer back.
const SOON_MS: i64 = 10 * 60 * 1000;

/// Shows which groups would lose what. Damage is no reason to refuse a step, which may be how it is to go.
pub fn show(outlook: &Result<Outlook, ReadError>) {
    match outlook {
        Ok(outlook) if outlook.groups.is_empty() => {}
        Ok(outlook) => {
            let rows = outlook.groups.iter().map(|(group, stake)| {
                format!("{}\t{}\t{}\t{}", plain(group), stake.partitions, stake.lost_records, stake.held_records)
            });
            note("these groups have not read all that goes:");
            note_table(["GROUP\tPARTITIONS\tRECORDS LOST\tRECORDS HELD".to_owned()].into_iter().chain(rows));
        }
        Err(error) => note(format_args!("warning: cannot tell what groups would lose: {error}")),
    }
}

/// Names the groups that would lose more under `config` in the next minutes than `now` says.
pub async fn show_soon(
    reader: &Reader,
    state: &State,
    topic: &Topic,
    config: &TopicConfig,
    now: &Outlook,
    now_ms: i64,
) {
    let Ok(soon) = Outlook::of_retention(reader, state, topic, config, now_ms + SOON_MS).await else { return };
    for (group, stake) in soon.groups {
        let more = stake.lost_records.saturating_sub(now.groups.get(&group).map_or(0, |stake| stake.lost_records));
        if more > 0 {
            let (group, more, span) = (plain(&group), count(more, "record"), show_span(SOON_MS as f64 / 1000.0));
            note(format_args!("warning: unless it reads on, group {group} will lose {more} within the next {span}"));
        }
    }
}
