//! Drives a mirror in rounds. Each round fetches the next records while those of the last round are being written.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_compactor::{Compactor, CompactorOptions};
use siltlog_manifest::Manifest;
use siltlog_metadata::mirrors::MirrorProblem;
use siltlog_metadata::{FormatLevel, TopicId, TopicIdPartition};
use tokio::time::{Instant, sleep_until};

use crate::cursor::Cursor;
use crate::problem::Problem;
use crate::retry::Retry;
use crate::run::Run;
use crate::settings::check_given;
use crate::topics::TopicPlan;
use crate::{MirrorError, MirrorOptions, MirrorReport, Source};

/// Copies topics from one source.
pub struct Mirror {
    pub(crate) manifest: Manifest,
    pub(crate) source: Arc<dyn Source>,
    pub(crate) options: Arc<MirrorOptions>,
    /// It only writes segments here, and runs no job.
    pub(crate) compactor: Compactor,
    pub(crate) report: Mutex<MirrorReport>,
}

/// What one call of [`Mirror::run`] knows. None of it outlives the call, and none of it is needed to resume.
#[derive(Default)]
pub(crate) struct Work {
    /// The chosen topics, by name.
    pub topics: BTreeMap<Arc<str>, TopicPlan>,
    pub cursors: BTreeMap<TopicIdPartition, Cursor>,
    /// The topics that have been given this process's address and settings.
    pub updated: BTreeSet<TopicId>,
    pub has_checked_patterns: bool,
    /// What this process last told the state about each topic's problem.
    pub recorded: BTreeMap<TopicId, Option<MirrorProblem>>,
}

/// How soon something that has failed is looked at again.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
const TOPIC_RETRY_INTERVAL: Duration = Duration::from_secs(1);

impl Mirror {
    /// Checks the options and the store's format level. It does no I/O.
    pub fn new(manifest: Manifest, source: Arc<dyn Source>, options: MirrorOptions) -> Result<Self, MirrorError> {
        let options = Arc::new(MirrorOptions { config: check_given(&options.config)?, ..options });
        if manifest.snapshot().format_level() < FormatLevel::SECOND {
            return Err(MirrorError::NeedsUpgrade);
        }
        let compactor = Compactor::new(manifest.clone(), CompactorOptions::new(options.memory_bytes, Duration::MAX));
        Ok(Self { manifest, source, options, compactor, report: Mutex::default() })
    }

    /// Copies up to the source's present end and returns the last report, or follows the source for good. The future is
    /// `Send`, and may be dropped at any moment.
    pub async fn run(&self) -> Result<MirrorReport, MirrorError> {
        tokio::select! {
            biased;
            error = self.manifest.failed() => Err(error.into()),
            copied = self.copy() => copied.map(|()| self.report()),
        }
    }

    /// How far [`Self::run`] has come. It may be called from another task.
    pub fn report(&self) -> MirrorReport {
        self.report.lock().clone()
    }

    async fn copy(&self) -> Result<(), MirrorError> {
        let (mut work, mut unwritten) = (Work::default(), Vec::new());
        self.refresh(&mut work).await?;
        let mut refreshed_at = Instant::now();
        loop {
            let began_at = Instant::now();
            let due = work.take_due_cursors(self.options.follows);
            let ((cursors, has_more), written) = tokio::join!(biased; self.gather(due), self.append(unwritten));
            written?;
            // Another mirror may have copied a moment ago what seems to be lost.
            if cursors.iter().any(|cursor| cursor.problem.is_some()) {
                let mut retry = Retry::new(self);
                while let Err(error) = self.manifest.sync().await {
                    retry.pause(error.into()).await?;
                }
            }
            work.cursors.extend(cursors.into_iter().map(|cursor| (cursor.id, cursor)));
            unwritten = self.take_runs(&mut work);
            // A final problem closes its topic, and the records that were fetched before it may be nowhere else.
            if !has_more || !work.diverged_topics().is_empty() {
                self.append(std::mem::take(&mut unwritten)).await?;
                self.take_runs(&mut work);
            }
            let mut retry = Retry::new(self);
            while let Err(error) = self.record_problems(&mut work).await {
                retry.pause(error).await?;
            }
            drop(retry);
            self.publish(&work);
            if !self.options.follows && unwritten.is_empty() && work.is_done() {
                self.catch_up_behind(&work).await?;
                self.publish(&work);
                return Ok(());
            }
            if !has_more {
                sleep_until(began_at + if self.options.follows { self.options.flush_interval } else { RETRY_INTERVAL })
                    .await;
            }
            let interval = self.options.refresh_interval;
            if refreshed_at.elapsed() >= if work.is_retrying() { interval.min(TOPIC_RETRY_INTERVAL) } else { interval }
            {
                self.refresh(&mut work).await?;
                self.catch_up_behind(&work).await?;
                refreshed_at = Instant::now();
            }
        }
    }

    async fn refresh(&self, work: &mut Work) -> Result<(), MirrorError> {
        let mut retry = Retry::new(self);
        while let Err(error) = self.refresh_topics(work).await {
            retry.pause(error).await?;
        }
        drop(retry);
        self.publish(work);
        Ok(())
    }

    /// The groups move first, or they would seem to lose records that they have read at the source.
    async fn catch_up_behind(&self, work: &Work) -> Result<(), MirrorError> {
        let mut retry = Retry::new(self);
        while let Err(error) = self.copy_groups(work).await {
            retry.pause(error).await?;
        }
        while let Err(error) = self.follow_starts(work).await {
            retry.pause(error).await?;
        }
        Ok(())
    }

    /// Takes what the cursors have fetched, and drops the cursors of topics that take no more.
    fn take_runs(&self, work: &mut Work) -> Vec<Run> {
        let state = self.manifest.snapshot();
        let is_open = |topic| {
            state.topic(topic).and(state.mirror(topic)).is_some_and(|it| it.promoted_ms.is_none() && !it.has_diverged())
        };
        work.cursors.retain(|id, _| is_open(id.topic));
        for plan in work.topics.values_mut() {
            // The topic has been deleted here, and the next refresh makes a new copy.
            if plan.fetched_topic().is_some_and(|topic| state.topic(topic).is_none()) {
                *plan =
                    TopicPlan::Retry { since: Instant::now(), why: "its copy has been deleted".into(), topic: None };
            }
        }
        work.cursors.values_mut().filter_map(|cursor| cursor.take_run(&state)).collect()
    }
}

impl Work {
    pub fn cursors_of(&self, topic: TopicId) -> impl Iterator<Item = &Cursor> {
        let partitions = TopicIdPartition { topic, partition: 0 }..=TopicIdPartition { topic, partition: u32::MAX };
        self.cursors.range(partitions).map(|(_, cursor)| cursor)
    }

    fn diverged_topics(&self) -> BTreeSet<TopicId> {
        let diverged = self.cursors.values().filter(|cursor| cursor.problem.as_ref().is_some_and(Problem::is_final));
        diverged.map(|cursor| cursor.id.topic).collect()
    }

    fn take_due_cursors(&mut self, follows: bool) -> Vec<Cursor> {
        let (now, diverged) = (Instant::now(), self.diverged_topics());
        let is_due = |cursor: &Cursor| {
            (follows || !cursor.is_done())
                && cursor.retry_at.is_none_or(|retry_at| retry_at <= now)
                && !diverged.contains(&cursor.id.topic)
        };
        self.cursors.extract_if(.., |_, cursor| is_due(cursor)).map(|(_, cursor)| cursor).collect()
    }

    fn is_retrying(&self) -> bool {
        self.topics.values().any(|plan| matches!(plan, TopicPlan::Retry { .. }))
    }

    fn is_done(&self) -> bool {
        !self.is_retrying() && self.cursors.values().all(Cursor::is_done)
    }
}
