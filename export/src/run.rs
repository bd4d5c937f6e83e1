//! One try at a run, from reading the destination's ledger to publishing the files.

use std::sync::Arc;

use siltlog_manifest::state::{Extent, State, Topic, TopicRef};
use siltlog_manifest::{Manifest, TopicId};
use siltlog_reader::{Progress, ReadError, Reader, TimeQuery};

use crate::census::Census;
use crate::coverage::{ALL_TIMES, Area};
use crate::destination::{Attempt, Destination};
use crate::ledger::{Contents, FORMAT, Ledger, Origin};
use crate::plan::{Plan, check_outlived};
use crate::scan::{Pass, Source, Wanted};
use crate::shape::Shape;
use crate::table::{Encoder, Field, Values, count_columns};
use crate::write::{Outlet, Written};
use crate::{ExportError, Gap, Options, Summary, latest};

pub(crate) struct Run<'a> {
    pub manifest: &'a Manifest,
    pub topic: TopicId,
    pub destination: Destination,
    pub options: &'a Options,
    pub shape: Shape,
    pub tell: &'a dyn Fn(Progress),
}

/// A rival that has staged nothing for this long is taken for dead. If it is not, it only has to start again.
const ABANDONED_MS: i64 = 60 * 60 * 1000;

impl Run<'_> {
    pub async fn attempt(&self, summary: &mut Summary) -> Result<(), ExportError> {
        let mut head = self.destination.head().await?;
        // After the ledger, so that no rival's run can have gone beyond this state.
        let state = self.manifest.sync().await?;
        let topic = state.topic(self.topic).ok_or(ReadError::NoSuchTopic(TopicRef::Id(self.topic)))?;
        let origin = self.origin(topic);
        if let Some(conflict) = head.as_ref().and_then(|head| head.origin.conflict_with(&origin)) {
            return Err(self.destination.refusal(conflict));
        }
        if let Some(head) = head.as_mut().filter(|head| !head.is_published) {
            self.publish(head).await?;
            summary.finished_files += head.files.len() as u64;
        }
        let (last_run, before) = head.map_or((0, Contents::default()), |head| (head.run, head.contents));
        let staged_ms = self.destination.tidy(last_run).await?;
        let host = self.manifest.host();
        let attempt = Attempt { run: last_run + 1, id: format!("{:016x}", host.random() as u64) };
        // The ledger keeps what a relative time has meant, so a wrong clock would stay with the destination for good.
        let now = self.destination.now();
        let plan = Plan::new(topic, self.options, &before, now.stamp_ms)?;
        let settled = self.settled_fields(&before)?;
        let mut ledger = Ledger {
            format: FORMAT,
            run: attempt.run,
            attempt: attempt.id.clone(),
            origin,
            contents: before,
            files: Vec::new(),
            is_replacement: false,
            is_published: false,
        };
        // Runs that are killed time after time must not fill the disk.
        if staged_ms.is_some_and(|staged_ms| now.removal_ms.saturating_sub(staged_ms) > ABANDONED_MS) {
            self.commit(&mut ledger, &attempt).await?;
            return Err(ExportError::Outrun);
        }

        let mut added = Summary { finished_files: summary.finished_files, ..Summary::default() };
        let (contents, written) =
            match self.stage(state.clone(), plan, &ledger.contents, settled, &attempt, &mut added).await {
                Ok(staged) => staged,
                Err(error) => {
                    self.discard(&attempt).await;
                    return Err(self.unless_outrun(error, last_run).await);
                }
            };
        // Taking the number is what makes it safe to delete what a killed run staged for it.
        if contents != ledger.contents || written.is_some() || staged_ms.is_some() {
            ledger.is_replacement = self.options.latest_per_key && written.is_some();
            let written = written.unwrap_or_default();
            added.note(&written);
            (ledger.contents, ledger.files) = (contents, written.files);
            self.commit(&mut ledger, &attempt).await?;
        }
        added.columns = ledger.contents.fields.as_deref().map_or(0, count_columns) as u64;
        added.replaced = ledger.is_replacement && last_run > 0;
        *summary = added;
        Ok(())
    }

    fn origin(&self, topic: &Topic) -> Origin {
        let Options { latest_per_key, values, partition, .. } = *self.options;
        let (cluster, topic_id) = (self.manifest.cluster().to_string(), topic.id.to_string());
        let partition = partition.filter(|_| latest_per_key);
        Origin { cluster, topic_id, topic: topic.name.to_string(), latest_per_key, partition, values }
    }

    /// The columns that are given before any record is read.
    fn settled_fields(&self, before: &Contents) -> Result<Vec<Field>, ExportError> {
        let Options { pins, latest_per_key, add_columns, .. } = self.options;
        let existing = before.fields.as_ref().filter(|_| !latest_per_key);
        let fields = pins.add_to(existing.cloned().unwrap_or_default());
        let fields = fields
            .map_err(|error| self.destination.refusal(format_args!("an export that --schema does not fit: {error}")))?;
        if !add_columns && existing.is_some_and(|existing| *existing != fields) {
            let advice =
                "--schema names fields that the destination has no columns for; pass --add-columns to add them";
            return Err(ExportError::Refused(advice.into()));
        }
        Ok(fields)
    }

    /// Returns what the destination holds if this is committed, and the files unless there was nothing to do.
    async fn stage(
        &self,
        state: Arc<State>,
        plan: Plan,
        before: &Contents,
        mut fields: Vec<Field>,
        attempt: &Attempt,
        summary: &mut Summary,
    ) -> Result<(Contents, Option<Written>), ExportError> {
        let (Plan { asked, mut scope, mut gaps, mut contents }, options) = (plan, self.options);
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
        skip_ruled_out(&source, &mut scope).await?;
        let has_pins = |fields: &Vec<Field>| options.pins.add_to(fields.clone()).is_ok_and(|with| with == *fields);
        let is_idle = match options.latest_per_key {
            true => contents.sources == before.sources && before.fields.as_ref().is_none_or(has_pins),
            false => scope.is_empty(),
        };
        if is_idle {
            summary.gaps = gaps;
            return Ok((contents, None));
        }

        let is_small = source.measure(&scope, Pass::Records).await? <= self.shape.piles_bytes as u64;
        let finds_fields =
            options.values != Values::Raw && (before.fields.is_none() || options.add_columns || options.latest_per_key);
        summary.kept_columns = !finds_fields;
        if is_small && (finds_fields || options.latest_per_key) {
            // Half of a reader's memory is its cache, and the rest goes unused here.
            source.reader =
                Reader::new(self.manifest.clone(), self.shape.reader_bytes + 2 * self.shape.piles_bytes, None);
        }
        if options.latest_per_key {
            summary.keyless_records = latest::narrow(&source, &asked, &mut scope, &options.temp_dir).await?;
            contents.first_rows = latest::first_rows(&scope);
            // Only now, since retention may have come during that pass.
            gaps.extend(check_outlived(source.topic_in(&source.state.borrow())?, before, options)?);
            // Queries of the last table must still find their columns in an empty one.
            if let Some(last) = before.fields.as_ref().filter(|last| scope.is_empty() && has_pins(last)) {
                fields.clone_from(last);
            }
        }
        let (scope, mut census) = (Arc::from(scope), Census::default());
        if finds_fields || !is_small {
            census = Census::take(&source, &scope, finds_fields).await?;
            fields = census.survey.fields(fields);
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
        let encoder = Encoder::new(options.values, fields.clone())?;
        let outlet = Arc::new(Outlet::new(self.destination.clone(), attempt.clone(), encoder, self.shape));
        let mut written = outlet.write(&source, &scope, &mut on_gap, census.rows, &options.temp_dir).await?;
        summary.gaps = gaps;
        if written.files.is_empty() {
            if !options.latest_per_key {
                return Ok((contents, None));
            }
            written = outlet.write_empty().await?;
        }
        contents.fields = Some(fields);
        Ok((contents, Some(written)))
    }

    async fn commit(&self, ledger: &mut Ledger, attempt: &Attempt) -> Result<(), ExportError> {
        // After any other error the ledger may be there, and its files must stay.
        if let Err(error) = self.destination.commit(ledger).await {
            if matches!(error, ExportError::Outrun) {
                self.discard(attempt).await;
            }
            return Err(error);
        }
        self.publish(ledger).await?;
        self.destination.tidy(ledger.run).await?;
        Ok(())
    }

    async fn publish(&self, ledger: &mut Ledger) -> Result<(), ExportError> {
        (self.tell)(Progress::Began { job: "putting the files in place", total_bytes: None });
        match self.destination.publish(ledger).await {
            Ok(()) => Ok(()),
            Err(error) => Err(self.unless_outrun(error, ledger.run).await),
        }
    }

    async fn discard(&self, attempt: &Attempt) {
        if let Err(error) = self.destination.discard(attempt).await {
            tracing::debug!("the next run will clean up after this one: {error}");
        }
    }

    /// A rival that has made a later run deletes what we were working on.
    async fn unless_outrun(&self, error: ExportError, run: u64) -> ExportError {
        let may_be_outrun = matches!(error, ExportError::Destination(_) | ExportError::Refused(_));
        if may_be_outrun && self.destination.last_run().await.is_ok_and(|last| last > run) {
            ExportError::Outrun
        } else {
            error
        }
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
