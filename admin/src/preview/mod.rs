//! Works out which records an operation would remove, without performing it. The commands, the HTTP API and the console
//! all show these previews.
//!
//! Invariant: the records that a preview counts are exactly those that are gone once the operation has been performed
//! and a compactor has done all that is due. That includes bringing tables up to date: a table holds records back only
//! until its next commit, so a preview that left them out would understate what is lost.

mod compaction;
mod report;
mod settings;
mod start;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use siltlog_metadata::access::AclOperation::Describe;
use siltlog_metadata::access::{Authorizer, Resource};
use siltlog_metadata::transactions::TransactionMetadata;
use siltlog_metadata::{Offset, State, Topic, TopicConfig, TopicId, TopicRef};
use siltlog_reader::{ReadError, Reader};
use tokio::time::Instant;

use self::compaction::{CountLimits, KEY_BYTES};
use self::report::PartitionPreview;
pub use self::report::{GroupImpact, PartitionImpact, Preview, RemovedRecords, TableImpact};
pub use self::settings::StricterSetting;
pub use self::start::SOON_MS;
use self::start::{PartitionView, Retention};
use crate::{Admin, AdminError, AdminOperation, ExecutionMode, GroupChange, check_trimmable, retry_if_collected};

/// Why an operation could not be previewed.
#[derive(Debug, thiserror::Error)]
pub enum PreviewError {
    /// Performing the operation would fail in the same way.
    #[error(transparent)]
    Refused(#[from] AdminError),
    /// The records could not be read. The operation may still be performed, and may even be the way to get rid of
    /// damaged records.
    #[error(transparent)]
    Unreadable(#[from] ReadError),
}

const PARALLEL_PARTITIONS: usize = 16;
/// How long a preview spends counting what key compaction removes. Proxies and browsers give up on a request not long
/// after.
const COUNT_TIMEOUT: Duration = Duration::from_secs(20);

impl Admin {
    /// Previews `operation` against the head. The preview leaves out the groups and topics that `authorizer` does not
    /// allow describing, and says that it has.
    pub async fn preview(
        &self,
        reader: &Reader,
        operation: &AdminOperation,
        authorizer: &Authorizer,
    ) -> Result<Preview, PreviewError> {
        self.manifest.sync().await.map_err(AdminError::from)?;
        let preview = |state: Arc<State>| async move {
            match self.preview_in(reader, &state, operation, authorizer).await {
                Err(PreviewError::Unreadable(error)) => Err(error),
                outcome => Ok(outcome.map(|preview| preview.visible_to(authorizer))),
            }
        };
        retry_if_collected(&self.manifest, preview).await?
    }

    async fn preview_in(
        &self,
        reader: &Reader,
        state: &State,
        operation: &AdminOperation,
        authorizer: &Authorizer,
    ) -> Result<Preview, PreviewError> {
        let find = |id: TopicId, may_be_deleted: bool| {
            let topic = if may_be_deleted { state.any_topic(id) } else { state.topic(id) };
            topic.ok_or(AdminError::NoSuchTopic(TopicRef::Id(id)))
        };
        match operation {
            AdminOperation::AlterTopic { topic, change } => {
                let config = self.alter_topic(&TopicRef::Id(*topic), change, ExecutionMode::DryRun).await?;
                Ok(self.preview_settings(reader, state, find(*topic, false)?, &config).await?)
            }
            AdminOperation::TrimTopic { topic, cuts } => {
                let topic = find(*topic, false)?;
                check_trimmable(topic)?;
                self.preview_trim(reader, state, topic, cuts).await
            }
            AdminOperation::DeleteTopic { topic, purge } => {
                let views = PartitionView::all(reader, state, find(*topic, *purge)?);
                let mut preview = sum(in_parallel(&views, |view| view.deleted(*purge)).await?);
                for table in state.tables_of(*topic) {
                    preview.tables.entry(table.definition.name.clone()).or_default();
                }
                Ok(Preview { needs_confirmation: preview.offsets > 0, ..preview })
            }
            AdminOperation::EraseKeys(plan) => {
                self.erase(reader, plan, ExecutionMode::DryRun).await?;
                Ok(plan.preview.clone())
            }
            AdminOperation::ChangeGroup { group, change } => {
                self.preview_group(reader, state, group, change, authorizer).await
            }
            AdminOperation::AbortTransaction(transaction) => Ok(preview_abort(state, transaction)),
        }
    }

    /// Counts all that retention removes under `config`, and what key compaction removes because of the change.
    async fn preview_settings(
        &self,
        reader: &Reader,
        state: &State,
        topic: &Topic,
        config: &TopicConfig,
    ) -> Result<Preview, ReadError> {
        let retention = Retention { config, holds: &state.holds(topic.id), now_ms: self.manifest.host().now_ms() };
        let views = PartitionView::all(reader, state, topic);
        let mut partitions = in_parallel(&views, |view| async move {
            let mut preview = view.retained(retention).await?;
            view.add_soon_lost(&mut preview, retention).await.map(|()| preview)
        })
        .await?;

        let mut stricter_settings = settings::stricter_retention(&topic.config, config);
        let stricter_compaction = settings::stricter_compaction(&topic.config, config);
        let is_stricter = !stricter_compaction.is_empty() && topic.retained_bytes() > 0;
        let deadline = Instant::now() + COUNT_TIMEOUT;
        for (view, preview) in views.into_iter().zip(&mut partitions) {
            if is_stricter {
                self.count_compacted(view, preview, retention, deadline).await?;
            } else {
                self.count_compacted_if_unblocked(view, preview, retention, deadline).await?;
            }
        }
        if is_stricter {
            stricter_settings.extend(stricter_compaction);
        }
        Ok(Preview { needs_confirmation: !stricter_settings.is_empty(), stricter_settings, ..sum(partitions) })
    }

    async fn preview_trim(
        &self,
        reader: &Reader,
        state: &State,
        topic: &Topic,
        cuts: &[(u32, Offset)],
    ) -> Result<Preview, PreviewError> {
        let now_ms = self.manifest.host().now_ms();
        let retention = Retention { config: &topic.config, holds: &state.holds(topic.id), now_ms };
        let check = |&(index, offset): &(u32, Offset)| {
            let partition = topic.partition(index).ok_or(AdminError::NoSuchPartition)?;
            let view = PartitionView { reader, state, topic, index, partition };
            (Offset::ZERO..=partition.end_offset())
                .contains(&offset)
                .then_some((view, offset))
                .ok_or(AdminError::OffsetOutOfRange)
        };
        let cuts: Vec<_> = cuts.iter().map(check).collect::<Result<_, _>>()?;
        let deadline = Instant::now() + COUNT_TIMEOUT;
        let partitions = in_parallel(&cuts, |(view, offset)| async move {
            let mut partition = view.trimmed_then_retained(offset, retention).await?;
            self.count_compacted_if_unblocked(view, &mut partition, retention, deadline).await?;
            Ok(partition)
        });
        let preview = sum(partitions.await?);
        Ok(Preview { needs_confirmation: preview.offsets > 0, ..preview })
    }

    /// Counts what the group skips, and what retention removes in the partitions where the change lets it remove more
    /// or where the group loses records. What retention would remove anyway, at no loss to this group, is left out.
    async fn preview_group(
        &self,
        reader: &Reader,
        before: &State,
        name: &str,
        change: &GroupChange,
        authorizer: &Authorizer,
    ) -> Result<Preview, PreviewError> {
        let (now_ms, deadline) = (self.manifest.host().now_ms(), Instant::now() + COUNT_TIMEOUT);
        let after = &change.apply_to(before, name, now_ms)?;
        let groups = [before, after].map(|state| state.group(name));
        let is_affected = |topic: &&Topic| {
            change.affects_topic(topic.id)
                && groups.iter().flatten().any(|group| group.positions_in(topic.id).next().is_some())
        };
        let mut preview = Preview::default();
        for topic in Vec::from_iter(after.all_topics().filter(is_affected)) {
            let holds = [before, after].map(|state| state.holds(topic.id));
            let [old, new] = holds.each_ref().map(|holds| Retention { config: &topic.config, holds, now_ms });
            // A hold makes the whole of a partition with no commit count as unread, and a release ends that. So a
            // release's losses are counted in the state before it.
            let unread_state = if matches!(change, GroupChange::Release) { before } else { after };
            let views = PartitionView::all(reader, unread_state, topic);
            let partitions = in_parallel(&views, |view| async move {
                let mut partition = view.retained(new).await?;
                let removes_more = partition.impact.removed.records > 0
                    && partition.impact.new_start_offset > view.retained_start(old).await?;
                if !removes_more && partition.group(name).lost_records == 0 {
                    partition = view.unchanged();
                }
                view.add_soon_lost(&mut partition, new).await?;
                self.count_compacted_if_unblocked(view, &mut partition, new, deadline).await?;
                partition.groups.retain(|group, _| removes_more || group == name);
                view.add_skipped(&mut partition, name, groups[0]).await?;
                Ok((removes_more || partition.group(name).skipped_records > 0, partition))
            });
            let is_visible = authorizer.may(Describe, Resource::Topic(&topic.name));
            for (is_a_loss, partition) in partitions.await? {
                preview.needs_confirmation |= is_a_loss;
                if is_visible {
                    preview.add(partition);
                } else {
                    preview.has_hidden_topics |= is_a_loss;
                }
            }
        }
        Ok(preview)
    }

    /// Calls [`Self::count_compacted`] if the records that `preview` removes have kept key compaction from older ones.
    async fn count_compacted_if_unblocked(
        &self,
        view: PartitionView<'_>,
        preview: &mut PartitionPreview,
        retention: Retention<'_>,
        deadline: Instant,
    ) -> Result<(), ReadError> {
        if view.unblocks_compaction(preview, retention).await? {
            self.count_compacted(view, preview, retention, deadline).await?;
        }
        Ok(())
    }

    /// Adds to `preview` what key compaction removes from the partition, as far as it can be counted by `deadline`.
    async fn count_compacted(
        &self,
        view: PartitionView<'_>,
        preview: &mut PartitionPreview,
        retention: Retention<'_>,
        deadline: Instant,
    ) -> Result<(), ReadError> {
        // Only one count runs at a time, which keeps the keys within their share of the memory.
        let _lock = self.compaction_count_lock.lock().await;
        let limits = CountLimits { deadline, max_keys: view.reader.memory_bytes() / 4 / KEY_BYTES };
        view.add_compacted(preview, retention, self.manifest.host(), limits).await
    }
}

impl Preview {
    /// What a compactor would remove from the topic as it is now, and what holds keep it from removing.
    pub async fn of_retention(reader: &Reader, state: &State, topic: &Topic, now_ms: i64) -> Result<Self, ReadError> {
        let retention = Retention { config: &topic.config, holds: &state.holds(topic.id), now_ms };
        in_parallel(&PartitionView::all(reader, state, topic), |view| view.retained(retention)).await.map(sum)
    }
}

/// Counts the records of the open transaction. It reads none of them, because consumers are waiting while a transaction
/// hangs.
fn preview_abort(state: &State, transaction: &TransactionMetadata) -> Preview {
    let partitions = transaction.partitions().filter_map(|topic_partition| {
        let topic = state.topic(topic_partition.topic)?;
        let partition = topic.partition(topic_partition.partition)?;
        let records = partition.open_transaction(transaction.status.producer.producer_id)?.records;
        let mut preview = PartitionPreview::new(topic, topic_partition.partition, partition);
        preview.impact.removed = RemovedRecords { records, aborted_records: records, ..RemovedRecords::default() };
        Some(preview)
    });
    Preview { needs_confirmation: true, ..sum(partitions.collect()) }
}

async fn in_parallel<Item: Copy, Output, Work: Future<Output = Result<Output, ReadError>>>(
    items: &[Item],
    work: impl Fn(Item) -> Work,
) -> Result<Vec<Output>, ReadError> {
    let futures = Vec::from_iter(items.iter().copied().map(work));
    futures_util::stream::iter(futures).buffered(PARALLEL_PARTITIONS).try_collect().await
}

fn sum(partitions: Vec<PartitionPreview>) -> Preview {
    let mut preview = Preview::default();
    partitions.into_iter().for_each(|partition| preview.add(partition));
    preview
}
