//! One try at a run, from reading the destination's ledger to committing the next.

use siltlog_manifest::Manifest;
use siltlog_metadata::{Topic, TopicId, TopicRef};
use siltlog_reader::{Progress, ReadError};

use crate::destination::{Attempt, Destination};
use crate::ledger::{FORMAT, Ledger, Origin};
use crate::plan::Plan;
use crate::shape::Shape;
use crate::table::{Layout, count_columns};
use crate::{ExportError, Options, Rewrite, Summary};

pub(crate) struct Run<'a> {
    pub manifest: &'a Manifest,
    pub topic: TopicId,
    pub destination: Destination,
    pub options: &'a Options,
    pub shape: Shape,
    pub tell: &'a dyn Fn(Progress),
    pub announce: &'a dyn Fn(&Rewrite),
}

/// A rival that has staged nothing for this long is taken for dead. If it is not, it only has to start again.
const ABANDONED_MS: i64 = 60 * 60 * 1000;

impl Run<'_> {
    /// If it fails, `summary` has only what it did to finish an interrupted run.
    pub async fn attempt(&self, summary: &mut Summary) -> Result<(), ExportError> {
        let mut head = self.destination.head().await?;
        // After the ledger, so that no rival's run can have gone beyond this state.
        let state = self.manifest.sync().await?;
        let topic = state.topic(self.topic).ok_or(ReadError::NoSuchTopic(TopicRef::Id(self.topic)))?;
        let origin = self.origin(topic, head.as_ref());
        if let Some(conflict) = head.as_ref().and_then(|head| head.origin.conflict_with(&origin)) {
            return Err(self.destination.refusal(conflict));
        }
        if let Some(head) = head.as_mut().filter(|head| !head.is_published) {
            self.finish(head, summary).await?;
            if self.options.dry_run {
                return Ok(());
            }
        }
        let is_format_1 = head.as_ref().is_some_and(|head| head.format < FORMAT);
        let (last_run, before, history) = head.map(|head| (head.run, head.contents, head.history)).unwrap_or_default();
        let staged_ms = if self.options.dry_run { None } else { self.destination.tidy(last_run).await? };
        let attempt = self.new_attempt(last_run + 1);
        // The ledger keeps what a relative time has meant, so a wrong clock would stay with the destination for good.
        let now = self.destination.host().now();
        let plan = Plan::new(topic, self.options, &before, now.stamp_ms)?;
        let mut ledger = Ledger {
            format: FORMAT,
            run: attempt.run,
            attempt: attempt.id.clone(),
            origin,
            contents: before,
            history,
            files: Vec::new(),
            rewrites: Vec::new(),
            is_replacement: false,
            is_published: false,
        };
        // Runs that are killed time after time must not fill the disk.
        if staged_ms.is_some_and(|staged_ms| now.removal_ms.saturating_sub(staged_ms) > ABANDONED_MS) {
            self.commit(&mut ledger, &attempt, summary).await?;
            return Err(ExportError::Outrun);
        }

        let mut added = summary.clone();
        let has_changed = match self.stage(state.clone(), plan, &mut ledger, &attempt, &mut added).await {
            Ok(has_changed) => has_changed,
            Err(error) => {
                self.discard(&attempt).await;
                return Err(self.unless_outrun(error, last_run).await);
            }
        };
        // Taking the number is what makes it safe to delete what a killed run staged for it.
        if (has_changed || staged_ms.is_some() || is_format_1) && !self.options.dry_run {
            self.commit(&mut ledger, &attempt, &mut added).await?;
        }
        added.columns = count_columns(ledger.contents.fields()) as u64;
        added.replaced = ledger.is_replacement && last_run > 0;
        *summary = added;
        Ok(())
    }

    pub fn new_attempt(&self, run: u64) -> Attempt {
        Attempt { run, id: format!("{:016x}", self.manifest.host().random() as u64) }
    }

    fn origin(&self, topic: &Topic, head: Option<&Ledger>) -> Origin {
        let Options { latest_per_key, values, partition, partitioning, ref prefix, .. } = *self.options;
        let (cluster, topic_id) = (self.manifest.cluster().to_string(), topic.id.to_string());
        let partition = partition.filter(|_| latest_per_key);
        let own = head.map(|head| head.origin.layout.clone()).unwrap_or_default();
        let layout = Layout {
            partitioning: partitioning.unwrap_or(own.partitioning),
            prefix: prefix.clone().unwrap_or(own.prefix),
        };
        Origin { cluster, topic_id, topic: topic.name.to_string(), latest_per_key, partition, values, layout }
    }
}
