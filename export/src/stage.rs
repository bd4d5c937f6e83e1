//! Reads what a run is to export, and stages its files. Nothing that readers see changes here.

use std::collections::BTreeMap;
use std::sync::Arc;

use siltlog_metadata::{Extent, Offset, State, Topic, TopicRef};
use siltlog_reader::{OffsetSpec, Progress, ReadError, TimeQuery};

use crate::coverage::{ALL_TIMES, Area};
use crate::destination::Attempt;
use crate::evolve::{self, ColumnPlan, SchemaEvolution};
use crate::history::{self, LogHistory};
use crate::latest::LatestSearch;
use crate::ledger::{Ledger, TableContents};
use crate::plan::{ExportPlan, check_table_records_remain};
use crate::run::ExportRun;
use crate::scan::{PartitionScope, ScanMode, TopicScanner};
use crate::table::{Field, Period, RowDecoding, TableLayout, ValueMode};
use crate::write::{TableWriter, WrittenFiles};
use crate::{DriftPolicy, ExportError, ExportSummary, Gap, LatestOrder, RewriteCause, RewriteNotice, analysis, latest};

impl ExportRun<'_> {
    /// Stages the files for `plan`, and turns `ledger`, which has the destination's contents, into this run's ledger.
    /// Returns whether that is worth committing.
    pub async fn stage(
        &self,
        state: Arc<State>,
        mut plan: ExportPlan,
        ledger: &mut Ledger,
        attempt: &Attempt,
        summary: &mut ExportSummary,
    ) -> Result<bool, ExportError> {
        let mut scanner = self.scanner(state, &plan);
        (self.on_progress)(Progress::Began { job: "reading the index", total_bytes: None });
        cover_vacant_times(&scanner, &plan.requested, &mut plan.contents).await?;
        let history = history::check(&scanner, &self.destination, ledger, &plan.contents.exported).await?;
        skip_ruled_out(&scanner, &mut plan.scope).await?;

        let is_idle = match self.options.latest_per_key {
            true => self.is_table_current(ledger, &plan.contents)?,
            false => plan.scope.is_empty() && ledger.contents.fields.is_none(),
        };
        if !is_idle {
            let is_small = self.cache_if_small(&mut scanner, &plan.scope).await?;
            let decoding = match self.options.latest_per_key {
                true => self.narrow_to_latest(&scanner, &mut plan, &ledger.contents, summary).await?,
                false => self.decoding(),
            };
            let scope = Arc::from(std::mem::take(&mut plan.scope));
            let mut columns =
                self.choose_columns(&scanner, &scope, is_small, &decoding, ledger, &mut plan.contents).await?;
            summary.warnings.append(&mut columns.warnings);
            self.check_names(&ledger.origin.layout, &ledger.contents, &columns.fields, summary)?;
            let rewrite = self.announce_rewrite(&ledger.contents, &columns);
            if self.options.dry_run {
                summary.record_dry_run(&rewrite);
                ledger.contents.fields = Some(columns.fields);
                return Ok(false);
            }

            let ColumnPlan { fields, rows, rewrites, .. } = columns;
            let table = self.table_writer(&ledger.origin, attempt, fields.clone(), decoding.clone())?;
            let written = self.write_files(&scanner, &table, &scope, rows, &ledger.contents, &mut plan).await?;
            summary.warnings.extend(decoding.completion.iter().flat_map(|completion| completion.warnings()));
            let had_columns = ledger.contents.fields.is_some();
            let keeps_columns = self.options.values == ValueMode::Raw
                || (had_columns && self.options.drift == DriftPolicy::KeepColumns);
            summary.kept_columns = keeps_columns && !scope.is_empty();
            plan.contents.fields = (had_columns || !written.files.is_empty()).then_some(fields);
            ledger.files = summary.record_written(written);
            ledger.rewrites = rewrites.into_iter().map(|(key, _)| key).collect();
            ledger.is_replacement = self.options.latest_per_key;
        }
        summary.gaps = plan.gaps;
        let has_changed = plan.contents != ledger.contents || !ledger.files.is_empty() || !ledger.rewrites.is_empty();
        (ledger.contents, ledger.history) = (plan.contents, history);
        Ok(has_changed)
    }

    fn scanner(&self, state: Arc<State>, plan: &ExportPlan) -> TopicScanner<'_> {
        let scanner = TopicScanner::new(self.manifest, self.topic, state, self.limits, self.on_progress);
        TopicScanner { latest_sources: plan.contents.sources.clone(), ..scanner }
    }

    /// Returns whether `scope` fits in the row buffers. If it does, and more than one pass will read it, the scanner
    /// gets a cache that holds all of it.
    async fn cache_if_small(
        &self,
        scanner: &mut TopicScanner<'_>,
        scope: &[PartitionScope],
    ) -> Result<bool, ExportError> {
        let size_bytes = scanner.measure(scope, ScanMode::All).await?;
        if self.options.values != ValueMode::Raw || self.options.latest_per_key {
            scanner.cache_if_small(size_bytes);
        }
        Ok(size_bytes <= self.limits.row_buffer_bytes as u64)
    }

    /// Describes the rewrite of earlier files that `columns` needs, and tells the caller of it unless it has no files.
    fn announce_rewrite(&self, before: &TableContents, columns: &ColumnPlan) -> RewriteNotice {
        let cause = RewriteCause::Columns(evolve::changes(before.fields(), &columns.fields));
        let rewrite = RewriteNotice::new(&columns.rewrites, cause);
        if rewrite.files > 0 {
            (self.on_rewrite)(&rewrite);
        }
        rewrite
    }

    /// Makes the pass that writes. Offsets that retention removes meanwhile fail the run, or are added to the plan's
    /// gaps where that is allowed.
    async fn write_files(
        &self,
        scanner: &TopicScanner<'_>,
        table: &Arc<TableWriter>,
        scope: &Arc<[PartitionScope]>,
        row_counts: BTreeMap<Period, u64>,
        before: &TableContents,
        plan: &mut ExportPlan,
    ) -> Result<WrittenFiles, ExportError> {
        let mut on_gap = |gap: Gap, has_begun: bool| {
            // On a first run, a gap before any of its partition's rows only makes the export start later.
            let is_harmless = !has_begun && before.exported.is_empty();
            if !is_harmless && !self.options.allow_gaps {
                return Err(ExportError::Gaps(vec![gap]));
            }
            plan.contents.exported[gap.partition as usize].add(&Area { offsets: gap.offsets(), times_ms: ALL_TIMES });
            plan.gaps.push(gap);
            Ok(())
        };
        let written = table.write(scanner, scope, &mut on_gap, row_counts, &self.options.temp_dir).await?;
        if written.files.is_empty() && self.options.latest_per_key {
            return table.write_empty().await;
        }
        Ok(written)
    }

    /// Whether making the table of latest values again would give the table that is already there.
    fn is_table_current(&self, last: &Ledger, after: &TableContents) -> Result<bool, ExportError> {
        let before = &last.contents;
        // A table of format 1 has no history, and format 2's rules may give it other columns.
        let is_format_1 = before.fields.is_some() && last.history == LogHistory::default();
        let is_same =
            (&after.sources, after.order, &self.options.pins) == (&before.sources, before.order, &before.pins);
        self.decoding().check_registry(&before.declared)?;
        Ok(!self.decoding().finds_missing_schema(&before.declared)? && is_same && !is_format_1 && !before.is_outdated)
    }

    /// Whether `fields` already has every pinned field, with its pinned type.
    fn has_pins(&self, fields: &[Field]) -> bool {
        self.options.pins.add_to(fields.to_vec()).is_ok_and(|with| with == fields)
    }

    /// Narrows the plan's scope to the latest record of each key, and records what the new table is made from. Returns
    /// how those records are to be decoded.
    async fn narrow_to_latest(
        &self,
        scanner: &TopicScanner<'_>,
        plan: &mut ExportPlan,
        before: &TableContents,
        summary: &mut ExportSummary,
    ) -> Result<RowDecoding, ExportError> {
        let (options, order) = (self.options, plan.contents.order);
        summary.order = order;
        if scanner.is_compacted()? && order == LatestOrder::Time {
            let warning = "key compaction keeps each key's highest offset, so records with later times may be gone";
            summary.warnings.push(warning.into());
        }
        let catalog = self.decoding().catalog;
        let search = LatestSearch { scanner, requested: &plan.requested, order, catalog, temp_dir: &options.temp_dir };
        let (counts, decoding) = search.narrow(&mut plan.scope).await?;
        summary.warnings.extend(counts.warnings);
        (summary.keyless_records, summary.keys_out_of_order) = (counts.keyless_records, counts.keys_out_of_order);
        let skips_offsets = matches!(options.from, OffsetSpec::Offset(offset) if offset > Offset::ZERO);
        if decoding.completion.is_some() && (skips_offsets || options.partition.is_some() && plan.requested.len() > 1) {
            let warning = "a TRUNCATE or a newer change of a row may be among the events that -p or --from leaves out";
            summary.warnings.push(warning.into());
        }
        plan.contents.pins = options.pins.clone();
        plan.contents.has_moved_values = decoding.completion.as_ref().is_some_and(|rows| rows.has_moved_values());
        plan.contents.is_outdated = false;
        plan.contents.first_rows = latest::first_rows(&plan.scope);
        // This is checked only now, since retention may have removed records during that pass.
        plan.gaps.extend(check_table_records_remain(scanner.topic_in(&scanner.state.borrow())?, before, options)?);
        Ok(decoding)
    }

    /// Chooses the run's columns, and counts its rows where that is worth a pass. Raw values need no analysis.
    async fn choose_columns(
        &self,
        scanner: &TopicScanner<'_>,
        scope: &Arc<[PartitionScope]>,
        is_small: bool,
        decoding: &RowDecoding,
        ledger: &Ledger,
        after: &mut TableContents,
    ) -> Result<ColumnPlan, ExportError> {
        let (options, layout, empty) = (self.options, &ledger.origin.layout, TableContents::default());
        let last = ledger.contents.fields();
        if options.values == ValueMode::Raw && !is_small {
            return Ok(ColumnPlan {
                rows: analysis::analyze_log(scanner, scope, layout.partitioning, None).await?,
                ..ColumnPlan::default()
            });
        }
        // An empty table keeps the last table's columns, so that queries which name them still work.
        if options.values == ValueMode::Raw || (options.latest_per_key && scope.is_empty() && self.has_pins(last)) {
            return Ok(ColumnPlan { fields: last.to_vec(), ..ColumnPlan::default() });
        }
        let before = if options.latest_per_key { &empty } else { &ledger.contents };
        SchemaEvolution { scanner, destination: &self.destination, options, layout, decoding, before }
            .choose(scope, after)
            .await
    }

    /// Warns of fields whose columns have other names, and refuses a new column that a folder above the destination
    /// would hide. In both cases a query that names the field would not get it.
    fn check_names(
        &self,
        layout: &TableLayout,
        before: &TableContents,
        fields: &[Field],
        summary: &mut ExportSummary,
    ) -> Result<(), ExportError> {
        let is_new =
            |field: &&Field| before.fields().iter().all(|old| (&old.name, &old.column) != (&field.name, &field.column));
        for Field { name, column, .. } in fields.iter().filter(|field| field.name != field.column).filter(is_new) {
            summary.warnings.push(format!("the field {name:?} is in the column {column:?}, since its name is taken"));
        }
        for folder in &self.options.outer_folders {
            let name = folder.split('=').next().unwrap_or_default().to_lowercase();
            let has_column = |fields: &[Field]| {
                let mut columns = fields.iter().map(|field| field.column.clone()).chain(layout.reserved_names());
                columns.any(|column| column.to_lowercase() == name)
            };
            let why = format!(
                "the destination lies under the folder {folder:?}, whose value DuckDB shows in place of the column {name:?}"
            );
            match (has_column(fields), before.fields.as_deref().is_some_and(has_column)) {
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

/// Marks the times from `--until` on as exported, at the offsets that have no record with such a time. Retention can
/// then remove those offsets without making a later run, with a later `--until`, report a gap.
async fn cover_vacant_times(
    scanner: &TopicScanner<'_>,
    requested: &[Area],
    contents: &mut TableContents,
) -> Result<(), ExportError> {
    let bounded = (0..).zip(requested).filter(|(_, area)| !area.is_empty() && area.times_ms.end < i64::MAX);
    let later = |area: &Area| Area { offsets: area.offsets.clone(), times_ms: area.times_ms.end..i64::MAX };
    let mut scope: Vec<_> = bounded.map(|(index, area)| PartitionScope::new(index, [later(area)])).collect();
    let find = async |state: &State, topic: &Topic, wanted: &PartitionScope| {
        let query = TimeQuery::Committed(wanted.areas[0].times_ms.start);
        scanner.reader.find_by_time(state, &TopicRef::Id(topic.id), wanted.partition, query).await
    };
    for (found, wanted) in scanner.query_index(&scope, find).await?.into_iter().zip(&mut scope) {
        let vacant = wanted.areas[0].limit_offsets(Offset::ZERO..found.map_or(Offset::MAX, |found| found.offset));
        contents.exported[wanted.partition as usize].add(&vacant);
    }
    Ok(())
}

/// Moves the start of each partition's scope to the first extent that may have a wanted record.
async fn skip_ruled_out(scanner: &TopicScanner<'_>, scope: &mut Vec<PartitionScope>) -> Result<(), ExportError> {
    let find = async |_: &State, topic: &Topic, wanted: &PartitionScope| {
        let partition = topic.partition(wanted.partition).ok_or(ReadError::NoSuchPartition)?;
        // If retention has moved the partition's start since the plan, the scope stays, so that the pass that writes
        // reports the gap.
        if partition.start_offset() > wanted.start_offset() {
            return Ok(Offset::ZERO);
        }
        let mut walk = scanner.reader.walk(partition, wanted.start_offset());
        Ok(walk
            .next_where(0, |extent: &Extent| wanted.may_match_extent(extent))
            .await?
            .map_or(Offset::MAX, |leaf| leaf.offsets.start))
    };
    for (from_offset, wanted) in scanner.query_index(scope, find).await?.into_iter().zip(&mut *scope) {
        let later = PartitionScope::new(
            wanted.partition,
            wanted.areas.iter().map(|area| area.limit_offsets(from_offset..Offset::MAX)),
        );
        wanted.areas = later.areas;
    }
    scope.retain(|wanted| !wanted.areas.is_empty());
    Ok(())
}
