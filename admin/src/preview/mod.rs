//! Works out what an operation would take, without doing it. The commands, the API and the console all show this.
//!
//! Invariant: the records that a preview counts are those that are gone once the operation has been performed and a
//! compactor has done all that is due.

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
use siltlog_metadata::{State, Topic, TopicConfig, TopicId, TopicRef};
use siltlog_reader::{ReadError, Reader};
use tokio::time::Instant;

use self::compaction::{CountLimits, KEY_BYTES};
use self::report::PartitionPreview;
pub use self::report::{GroupImpact, PartitionImpact, Preview, RemovedRecords};
pub use self::settings::StricterSetting;
pub use self::start::SOON_MS;
use self::start::{PartitionView, Retention};
use crate::{Admin, AdminError, AdminOperation, GroupChange, Mode, check_trimmable, with_steady_index};

#[derive(Debug, thiserror::Error)]
pub enum PreviewError {
    /// Performing the operation would fail in the same way.
    #[error(transparent)]
    Refused(#[from] AdminError),
    /// The operation may still be performed, and may be how damaged records are to go.
    #[error(transparent)]
    Unreadable(#[from] ReadError),
}

const PARALLEL_PARTITIONS: usize = 16;
/// How long key compaction's removals are counted. Proxies and browsers give up on a request not long after.
const COUNT_TIMEOUT: Duration = Duration::from_secs(20);

impl Admin {
    /// It leaves out the groups and the topics that `rights` do not allow to be seen, and says so.
    pub async fn preview(
        &self,
        reader: &Reader,
        operation: &AdminOperation,
        rights: &Authorizer,
    ) -> Result<Preview, PreviewError> {
        self.manifest.sync().await.map_err(AdminError::from)?;
        let preview = |state: Arc<State>| async move {
            match self.preview_in(reader, &state, operation, rights).await {
                Err(PreviewError::Unreadable(error)) => Err(error),
                outcome => Ok(outcome.map(|preview| preview.seen_with(rights))),
            }
        };
        with_steady_index(&self.manifest, preview).await?
    }

    async fn preview_in(
        &self,
        reader: &Reader,
        state: &State,
        operation: &AdminOperation,
        rights: &Authorizer,
    ) -> Result<Preview, PreviewError> {
        let find = |id: TopicId, may_be_deleted: bool| {
            let topic = if may_be_deleted { state.any_topic(id) } else { state.topic(id) };
            topic.ok_or(AdminError::NoSuchTopic(TopicRef::Id(id)))
        };
        match operation {
            AdminOperation::AlterTopic { topic, change } => {
                let config = self.alter(&TopicRef::Id(*topic), change, Mode::Rehearse).await?;
                Ok(self.preview_settings(reader, state, find(*topic, false)?, &config).await?)
            }
            AdminOperation::TrimTopic { topic, cuts } => {
                let topic = find(*topic, false)?;
                check_trimmable(topic)?;
                self.preview_trim(reader, state, topic, cuts).await
            }
            AdminOperation::DeleteTopic { topic, purge } => {
                let views = PartitionView::all(reader, state, find(*topic, *purge)?);
                let preview = sum(in_parallel(&views, |view| view.trimmed(view.partition.end_offset())).await?);
                Ok(Preview { needs_confirmation: preview.offsets > 0, ..preview })
            }
            AdminOperation::ChangeGroup { group, change } => {
                self.preview_group(reader, state, group, change, rights).await
            }
            AdminOperation::AbortTransaction(transactor) => Ok(preview_abort(state, transactor)),
        }
    }

    /// Counts all that retention takes under `config`, and what key compaction removes because of it.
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
        cuts: &[(u32, i64)],
    ) -> Result<Preview, PreviewError> {
        let now_ms = self.manifest.host().now_ms();
        let retention = Retention { config: &topic.config, holds: &state.holds(topic.id), now_ms };
        let check = |&(index, offset): &(u32, i64)| {
            let partition = topic.partition(index).ok_or(AdminError::NoSuchPartition)?;
            let view = PartitionView { reader, state, topic, index, partition };
            (0..=partition.end_offset()).contains(&offset).then_some((view, offset)).ok_or(AdminError::OffsetOutOfRange)
        };
        let cuts: Vec<_> = cuts.iter().map(check).collect::<Result<_, _>>()?;
        let deadline = Instant::now() + COUNT_TIMEOUT;
        let partitions = in_parallel(&cuts, |(view, offset)| async move {
            let mut one = view.trimmed_then_retained(offset, retention).await?;
            self.count_compacted_if_unblocked(view, &mut one, retention, deadline).await?;
            Ok(one)
        });
        let preview = sum(partitions.await?);
        Ok(Preview { needs_confirmation: preview.offsets > 0, ..preview })
    }

    /// Counts what the group passes over, and what retention takes where the change lets it take more or the group loses
    /// records. What retention would take anyway, and from nobody concerned, is left out.
    async fn preview_group(
        &self,
        reader: &Reader,
        before: &State,
        name: &str,
        change: &GroupChange,
        rights: &Authorizer,
    ) -> Result<Preview, PreviewError> {
        let (now_ms, deadline) = (self.manifest.host().now_ms(), Instant::now() + COUNT_TIMEOUT);
        let after = &change.rehearse(before, name, now_ms)?;
        let groups = [before, after].map(|state| state.group(name));
        let is_concerned = |topic: &&Topic| {
            change.concerns(topic.id) && groups.iter().flatten().any(|one| one.positions_in(topic.id).next().is_some())
        };
        let mut preview = Preview::default();
        for topic in Vec::from_iter(after.all_topics().filter(is_concerned)) {
            let holds = [before, after].map(|state| state.holds(topic.id));
            let [old, new] = holds.each_ref().map(|holds| Retention { config: &topic.config, holds, now_ms });
            // A hold makes a group wait for the whole of a partition with no commit, and its release takes that away.
            let asked = if matches!(change, GroupChange::Release) { before } else { after };
            let views = PartitionView::all(reader, asked, topic);
            let partitions = in_parallel(&views, |view| async move {
                let mut one = view.retained(new).await?;
                let takes_more =
                    one.impact.removed.records > 0 && one.impact.new_start_offset > view.retained_start(old).await?;
                if !takes_more && one.group(name).lost_records == 0 {
                    one = view.unchanged();
                }
                view.add_soon_lost(&mut one, new).await?;
                self.count_compacted_if_unblocked(view, &mut one, new, deadline).await?;
                one.groups.retain(|group, _| takes_more || group == name);
                view.add_skipped(&mut one, name, groups[0]).await?;
                Ok((takes_more || one.group(name).skipped_records > 0, one))
            });
            let is_visible = rights.may(Describe, Resource::Topic(&topic.name));
            for (is_a_loss, one) in partitions.await? {
                preview.needs_confirmation |= is_a_loss;
                if is_visible {
                    preview.add(one);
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
        // One count at a time keeps the keys within their share of the memory.
        let _turn = self.compaction_count.lock().await;
        let limits = CountLimits { deadline, max_keys: view.reader.memory_bytes() / 4 / KEY_BYTES };
        view.add_compacted(preview, retention, self.manifest.host(), limits).await
    }
}

impl Preview {
    /// What a compactor would take from the topic as it is, and what holds keep from it.
    pub async fn of_retention(reader: &Reader, state: &State, topic: &Topic, now_ms: i64) -> Result<Self, ReadError> {
        let retention = Retention { config: &topic.config, holds: &state.holds(topic.id), now_ms };
        in_parallel(&PartitionView::all(reader, state, topic), |view| view.retained(retention)).await.map(sum)
    }
}

/// It reads no records, because consumers wait while a transaction hangs.
fn preview_abort(state: &State, transactor: &TransactionMetadata) -> Preview {
    let partitions = transactor.partitions().filter_map(|part| {
        let topic = state.topic(part.topic)?;
        let partition = topic.partition(part.partition)?;
        let records = partition.open_transaction(transactor.status.producer.producer_id)?.records;
        let mut preview = PartitionPreview::new(topic, part.partition, partition);
        preview.impact.removed = RemovedRecords { records, aborted_records: records, ..RemovedRecords::default() };
        Some(preview)
    });
    Preview { needs_confirmation: true, ..sum(partitions.collect()) }
}

async fn in_parallel<Item: Copy, Output, Work: Future<Output = Result<Output, ReadError>>>(
    items: &[Item],
    work: impl Fn(Item) -> Work,
) -> Result<Vec<Output>, ReadError> {
    let works = Vec::from_iter(items.iter().copied().map(work));
    futures_util::stream::iter(works).buffered(PARALLEL_PARTITIONS).try_collect().await
}

fn sum(partitions: Vec<PartitionPreview>) -> Preview {
    let mut preview = Preview::default();
    partitions.into_iter().for_each(|one| preview.add(one));
    preview
}
