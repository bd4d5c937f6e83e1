//! The pass before the one that writes. It finds the fields, so that every file has the same columns, and counts each
//! date's rows, so that its file can be ended as soon as the last has come.

use std::collections::BTreeMap;
use std::sync::Arc;

use siltlog_manifest::state::Extent;
use siltlog_segment::Record;

use crate::ExportError;
use crate::scan::{Pass, Piece, Source, Wanted};
use crate::table::{Day, Parser, Survey};

#[derive(Default)]
pub(crate) struct Census {
    /// Records may leave the log before they are written, but no more can come.
    pub rows: BTreeMap<Day, u64>,
    pub survey: Survey,
}

struct Count {
    census: Census,
    /// If fields are wanted.
    parser: Option<Parser>,
}

impl Census {
    pub async fn take(source: &Source<'_>, scope: &Arc<[Wanted]>, finds_fields: bool) -> Result<Self, ExportError> {
        let mut census = Self::default();
        let job = if finds_fields { ("finding the columns", Pass::Records) } else { ("counting", Pass::Uncounted) };
        if !finds_fields {
            let add = |rows: &mut BTreeMap<Day, u64>, wanted: &Wanted, extent: &Extent| {
                wanted.sole_day(extent).inspect(|day| *rows.entry(*day).or_default() += extent.totals.records);
            };
            let counted = source.fold_index(scope, |wanted, extent| wanted.sole_day(extent).is_some(), add).await?;
            counted.into_iter().for_each(|rows| census.add_rows(rows));
        }
        let blank = move || Count { census: Self::default(), parser: finds_fields.then(Parser::default) };
        let take = async |count: Count| {
            census.add_rows(count.census.rows);
            census.survey.merge(count.census.survey);
            Ok(())
        };
        source.scan(job, scope, &mut |_, _| Ok(()), blank, take).await?;
        Ok(census)
    }

    fn add_rows(&mut self, rows: BTreeMap<Day, u64>) {
        rows.into_iter().for_each(|(day, count)| *self.rows.entry(day).or_default() += count);
    }
}

impl Piece for Count {
    fn add(&mut self, _: u32, _: i64, record: &Record<'_>) {
        *self.census.rows.entry(Day::of(record.timestamp_ms)).or_default() += 1;
        if let Some(value) = self.parser.as_mut().zip(record.value).and_then(|(parser, value)| parser.parse(value)) {
            self.census.survey.add(value);
        }
    }
}
