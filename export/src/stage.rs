//! Reads what a run is to export, and stages its files. Nothing that readers see changes here.

use std::sync::Arc;

use siltlog_metadata::{Extent, State, Topic, TopicRef};
use siltlog_reader::{Progress, ReadError, Reader, TimeQuery};

use crate::coverage::{ALL_TIMES, Area};
use crate::destination::Attempt;
use crate::evolve::{self, Chosen, Evolution};
use crate::history::{self, History};
use crate::ledger::{Contents, Ledger};
use crate::plan::{Plan, check_outlived};
use crate::run::Run;
use crate::scan::{Pass, Source, Wanted};
use crate::table::{Field, Layout, Values};
use crate::write::Outlet;
use crate::{Cause, Drift, ExportError, Gap, Order, Rewrite, Summary, census, latest};

impl Run<'_> {
    /// Turns `ledger`, which has the destination's contents, into this run's. Returns whether it is worth committing.
    pub async fn stage(
        &self,
        state: Arc<State>,
        plan: Plan,
        ledger: &mut Ledger,
        attempt: &Attempt,
        summary: &mut Summary,
    ) -> Result<bool, ExportError> {
        let (Plan { asked, mut scope, mut gaps, mut contents }, options) = (plan, self.options);
        let (before, layout) = (&ledger.contents, &ledger.origin.layout);
        let mut source = Source {
            manifest: self.manifest,
            reader: Reader::new(self.manifest.clone(), self.shape.reader_bytes, None),
            shape: self.shape,
            tell: self.tell,
            topic: self.topic,
            state: state.into(),
            intact: contents.sources.clone(),
        };
        (self.tell)(Progress::Began { job: "reading the index", total_bytes: None });
        cover_vacant_times(&source, &asked, &mut contents).await?;
        let (files, seen) = ((&self.destination, layout.partitioning), (&before.exported[..], &ledger.history));
        let history = history::check(&source, files, seen, &contents.exported).await?;
        skip_ruled_out(&source, &mut scope).await?;

        let is_idle = match options.latest_per_key {
            true => self.is_table_current(ledger, &contents),
            false => scope.is_empty() && before.fields.is_none(),
        };
        if !is_idle {
            let is_small = source.measure(&scope, Pass::Records).await? <= self.shape.piles_bytes as u64;
            if is_small && (options.values != Values::Raw || options.latest_per_key) {
                // Half of a reader's memory is its cache, and the rest goes unused here.
                let memory_bytes = self.shape.reader_bytes + 2 * self.shape.piles_bytes;
                source.reader = Reader::new(self.manifest.clone(), memory_bytes, None);
            }
            if options.latest_per_key {
                summary.order = contents.order;
                self.narrow(&source, &asked, &mut scope, summary).await?;
                contents.pins = options.pins.clone();
                contents.first_rows = latest::first_rows(&scope);
                // Only now, since retention may have come during that pass.
                gaps.extend(check_outlived(source.topic_in(&source.state.borrow())?, before, options)?);
            }
            let scope = Arc::from(scope);
            let Chosen { fields, rows, rewrites, warnings } =
                self.choose(&source, &scope, is_small, ledger, &mut contents).await?;
            summary.warnings.extend(warnings);
            self.check_names(layout, before, &fields, summary)?;
            if !rewrites.is_empty() {
                (self.announce)(&Rewrite::new(&rewrites, Cause::Columns(evolve::changes(before.fields(), &fields))));
            }
            if options.dry_run {
                summary.note_due(&rewrites);
                ledger.contents.fields = Some(fields);
                return Ok(false);
            }

            let mut on_gap = |gap: Gap, has_begun: bool| {
                // Where no earlier row comes before it, this is only a later start.
                let is_harmless = !has_begun && before.exported.is_empty();
                if !is_harmless && !options.allow_gaps {
                    return Err(ExportError::Gaps(vec![gap]));
                }
                contents.exported[gap.partition as usize].add(&Area { offsets: gap.offsets(), times_ms: ALL_TIMES });
                gaps.push(gap);
                Ok(())
            };
            let outlet = Arc::new(Outlet::new(self, &ledger.origin, attempt.clone(), fields.clone())?);
            let mut written = outlet.write(&source, &scope, &mut on_gap, rows, &options.temp_dir).await?;
            if written.files.is_empty() && options.latest_per_key {
                written = outlet.write_empty().await?;
            }
            let has_kept =
                options.values == Values::Raw || (before.fields.is_some() && options.drift == Drift::KeepColumns);
            summary.kept_columns = has_kept && !scope.is_empty();
            contents.fields = (before.fields.is_some() || !written.files.is_empty()).then_some(fields);
            ledger.files = summary.note(written);
            ledger.rewrites = rewrites.into_iter().map(|(key, _)| key).collect();
            ledger.is_replacement = options.latest_per_key;
        }
        summary.gaps = gaps;
        let has_changed = contents != ledger.contents || !ledger.files.is_empty() || !ledger.rewrites.is_empty();
        (ledger.contents, ledger.history) = (contents, history);
        Ok(has_changed)
    }

    /// Whether a table of latest values would come out as it is.
    fn is_table_current(&self, last: &Ledger, after: &Contents) -> bool {
        let before = &last.contents;
        // A table of format 1 has no history, and today's rules may give it other columns.
        let is_format_1 = before.fields.is_some() && last.history == History::default();
        (&after.sources, after.order, &self.options.pins) == (&before.sources, before.order, &before.pins)
            && !is_format_1
    }

    fn has_pins(&self, fields: &[Field]) -> bool {
        self.options.pins.add_to(fields.to_vec()).is_ok_and(|with| with == fields)
    }

    async fn narrow(
        &self,
        source: &Source<'_>,
        asked: &[Area],
        scope: &mut Vec<Wanted>,
        summary: &mut Summary,
    ) -> Result<(), ExportError> {
        let state = source.state.borrow().clone();
        let is_compacted = source.topic_in(&state)?.partitions().any(|(_, one)| one.compacted_ms().is_some());
        if is_compacted && summary.order == Order::Time {
            let warning = "key compaction keeps each key's highest offset, so records with later times may be gone";
            summary.warnings.push(warning.into());
        }
        let counts = latest::narrow(source, asked, scope, summary.order, &self.options.temp_dir).await?;
        (summary.keyless_records, summary.keys_out_of_order) = (counts.keyless_records, counts.keys_out_of_order);
        Ok(())
    }

    async fn choose(
        &self,
        source: &Source<'_>,
        scope: &Arc<[Wanted]>,
        is_small: bool,
        ledger: &Ledger,
        after: &mut Contents,
    ) -> Result<Chosen, ExportError> {
        let (options, layout, fresh) = (self.options, &ledger.origin.layout, Contents::default());
        let last = ledger.contents.fields();
        if options.values == Values::Raw && !is_small {
            return Ok(Chosen {
                rows: census::of_log(source, scope, layout.partitioning, None).await?,
                ..Chosen::default()
            });
        }
        // Queries of the last table of latest values must still find their columns in an empty one.
        if options.values == Values::Raw || (options.latest_per_key && scope.is_empty() && self.has_pins(last)) {
            return Ok(Chosen { fields: last.to_vec(), ..Chosen::default() });
        }
        let before = if options.latest_per_key { &fresh } else { &ledger.contents };
        Evolution { source, destination: &self.destination, options, layout, before }.choose(scope, after).await
    }

    /// Makes sure that a query which names a field gets that field.
    fn check_names(
        &self,
        layout: &Layout,
        before: &Contents,
        fields: &[Field],
        summary: &mut Summary,
    ) -> Result<(), ExportError> {
        let is_new =
            |field: &&Field| before.fields().iter().all(|was| (&was.name, &was.column) != (&field.name, &field.column));
        for Field { name, column, .. } in fields.iter().filter(|field| field.name != field.column).filter(is_new) {
            summary.warnings.push(format!("the field {name:?} is in the column {column:?}, since its name is taken"));
        }
        for folder in &self.options.outer_folders {
            let name = folder.split('=').next().unwrap_or_default().to_lowercase();
            let has_it = |fields: &[Field]| {
                let mut columns = fields.iter().map(|field| field.column.clone()).chain(layout.reserved_names());
                columns.any(|column| column.to_lowercase() == name)
            };
            let why = format!(
                "the destination lies under the folder {folder:?}, whose value DuckDB shows in place of the column {name:?}"
            );
            match (has_it(fields), before.fields.as_deref().is_some_and(has_it)) {
                (true, true) => summary.warnings.push(format!("{why}; move the destination, or rename that folder")),
                (true, false) => {
                    let advice = "Nothing was added; choose another --to, and move any earlier files there";
                    return Err(ExportError::Refused(format!("{why}. {advice}")));
                }
                (false, _) => {}
            }
        }
        Ok(())
    }
}

/// Marks as exported the times from `--until` on, at the offsets that have no such record. Retention can then take
/// those without a later run, with a later `--until`, having to suspect a loss.
async fn cover_vacant_times(source: &Source<'_>, asked: &[Area], contents: &mut Contents) -> Result<(), ExportError> {
    let bounded = (0..).zip(asked).filter(|(_, area)| !area.is_empty() && area.times_ms.end < i64::MAX);
    let later = |area: &Area| Area { offsets: area.offsets.clone(), times_ms: area.times_ms.end..i64::MAX };
    let mut scope: Vec<_> = bounded.map(|(index, area)| Wanted::new(index, [later(area)])).collect();
    let find = async |state: &State, topic: &Topic, wanted: &Wanted| {
        let query = TimeQuery::Committed(wanted.areas[0].times_ms.start);
        source.reader.find(state, &TopicRef::Id(topic.id), wanted.partition, query).await
    };
    for (found, wanted) in source.ask(&scope, find).await?.into_iter().zip(&mut scope) {
        let vacant = wanted.areas[0].within(0..found.map_or(i64::MAX, |found| found.offset));
        contents.exported[wanted.partition as usize].add(&vacant);
    }
    Ok(())
}

/// Begins each partition at the first extent that may have a wanted record.
async fn skip_ruled_out(source: &Source<'_>, scope: &mut Vec<Wanted>) -> Result<(), ExportError> {
    let find = async |_: &State, topic: &Topic, wanted: &Wanted| {
        let partition = topic.partition(wanted.partition).ok_or(ReadError::NoSuchPartition)?;
        // If retention has come since the plan, the pass that writes must still meet the gap.
        if partition.start_offset() > wanted.start_offset() {
            return Ok(0);
        }
        let mut walk = source.reader.walk(partition, wanted.start_offset());
        Ok(walk
            .next_where(0, |extent: &Extent| wanted.meets(extent))
            .await?
            .map_or(i64::MAX, |leaf| leaf.offsets.start))
    };
    for (from_offset, wanted) in source.ask(scope, find).await?.into_iter().zip(&mut *scope) {
        let later = Wanted::new(wanted.partition, wanted.areas.iter().map(|area| area.within(from_offset..i64::MAX)));
        wanted.areas = later.areas;
    }
    scope.retain(|wanted| !wanted.areas.is_empty());
    Ok(())
}
