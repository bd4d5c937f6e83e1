//! The order in which a node starts, runs and stops.

use std::sync::Arc;
use std::time::Duration;

use siltlog_admin::{Admin, TopicDefaults};
use siltlog_cluster::{Cluster, ClusterOptions, Network};
use siltlog_compactor::Compactor;
use siltlog_groups::{GroupCoordinator, GroupOptions};
use siltlog_manifest::{Manifest, ManifestError};
use siltlog_metadata::{NodeInfo, State};
use siltlog_reader::{DiskCache, Reader};
use siltlog_records::validate::SchemaValidator;
use siltlog_tables::TableSyncer;
use siltlog_writer::{FreshBlock, Writer, WriterOptions, abort_timed_out_transactions_forever};
use tokio::time::{sleep, timeout};

use crate::node::Node;
use crate::pause::PauseDetector;
use crate::shutdown::Shutdown;

/// Everything that a node is built from, apart from its manifest.
pub struct NodeOptions {
    /// How the other nodes, and through them clients, will know this node.
    pub me: NodeInfo,
    pub is_compactor: bool,
    pub network: Arc<dyn Network>,
    pub flush_interval: Duration,
    /// The memory for records that have been received but not yet acknowledged.
    pub writer_bytes: usize,
    /// The memory for the block cache and for fetches.
    pub reader_bytes: usize,
    /// The memory for other writers' submissions, while this node is the sequencer.
    pub forwarded_bytes: usize,
    pub disk_cache: Option<DiskCache>,
    pub topic_defaults: TopicDefaults,
    pub groups: GroupOptions,
}

/// How long an admin operation may take. It is shorter than the 30 s after which Kafka's admin clients give up.
const ADMIN_TIMEOUT: Duration = Duration::from_secs(25);
/// The longest wait to join the cluster or to leave it. A node works without either, and the others find out by
/// themselves.
const MEMBERSHIP_TIMEOUT: Duration = Duration::from_secs(5);
/// The longest that a stopping node waits for its peers to take an announcement.
const ANNOUNCE_TIMEOUT: Duration = Duration::from_millis(500);
const RELEASE_POLL_INTERVAL: Duration = Duration::from_millis(20);

impl Node {
    /// Builds a node and starts its background tasks. Answer calls from peers at once, and await the second result
    /// before taking clients: it resolves when the other nodes know of this one, or when that has taken too long.
    pub fn start(manifest: Manifest, options: NodeOptions) -> (Self, impl Future<Output = ()> + use<>) {
        let NodeOptions { me, is_compactor, network, flush_interval, forwarded_bytes, .. } = options;
        let reader = Reader::new(manifest.clone(), options.reader_bytes, options.disk_cache);
        let cluster_options = ClusterOptions { me, network: network.clone(), flush_interval, forwarded_bytes };
        let (cluster, joined) = Cluster::join(manifest.clone(), cluster_options);
        // The reader caches what the writer uploads, so a consumer at the end of the log needs no GET.
        let cache = reader.clone();
        let cache_block = move |block: FreshBlock<'_>| {
            cache.cache_written_block(block.segment, block.position, block.info, block.bytes)
        };
        let schema_validator = SchemaValidator::default();
        let validator = schema_validator.clone();
        let writer_options = WriterOptions {
            schema_check: Some(Arc::new(move |state, topic, batch| validator.check_batch(state, topic, batch))),
            block_observer: Some(Box::new(cache_block)),
            ..WriterOptions::new(flush_interval, options.writer_bytes)
        };
        let node = Self {
            me: cluster.me().clone(),
            is_compactor,
            admin: Admin::new(manifest.clone(), options.topic_defaults, ADMIN_TIMEOUT),
            writer: Writer::start(manifest.clone(), writer_options),
            groups: GroupCoordinator::start(manifest.clone(), cluster.me().id, options.groups),
            shutdown: Shutdown::default(),
            pause_detector: Arc::new(PauseDetector::new(&manifest)),
            producers: Arc::default(),
            statuses: Arc::default(),
            schema_validator,
            manifest,
            cluster,
            reader,
            network,
        };
        let host = node.manifest.host().clone();
        if node.me.is_writer || node.me.is_reader {
            host.spawn(node.pause_detector.clone().run(node.manifest.clone()));
        }
        if node.me.is_writer || is_compactor {
            host.spawn(abort_timed_out_transactions_forever(node.manifest.clone(), node.me.id));
        }
        let reporter = node.clone();
        let joined = async move {
            let _ = timeout(MEMBERSHIP_TIMEOUT, joined).await;
            host.spawn(reporter.report_status_forever());
        };
        (node, joined)
    }

    /// Resolves only if the chain turns out to be corrupt or too new. Until then, a node with that role runs a
    /// compactor every `interval`, and keeps the tables. It does so on the calling task, where its planning holds up no
    /// client. Drop the future to stop both.
    ///
    /// `new_compactor` is told whether the store has tables, with which it must then share its memory. It is called
    /// again whenever that changes, which is safe because a compactor may be stopped at any instant.
    pub async fn run(
        &self,
        new_compactor: impl Fn(bool) -> Compactor,
        new_syncer: impl Fn() -> TableSyncer,
        interval: Duration,
    ) -> ManifestError {
        let has_tables = |state: &State| state.all_tables().next().is_some();
        let upkeep = async {
            let mut states = self.manifest.subscribe();
            loop {
                let had_tables = has_tables(&states.borrow_and_update());
                let compactor = new_compactor(had_tables);
                let keep_tables = async { new_syncer().run_forever().await };
                tokio::select! {
                    biased;
                    Ok(_) = states.wait_for(|state| has_tables(state) != had_tables) => {}
                    () = compactor.run_forever(interval) => unreachable!("the compactor never returns"),
                    () = keep_tables, if had_tables => unreachable!("the syncer never returns"),
                }
            }
        };
        tokio::select! {
            biased;
            error = self.manifest.failed() => error,
            never = upkeep, if self.is_compactor => never,
        }
    }

    /// Lets the clients go, stores what they have sent, and leaves the cluster. `listeners_closed` must resolve once
    /// the front ends have answered their last requests. Returns false if this writer may still be listed in the chain.
    pub async fn drain(&self, listeners_closed: impl Future<Output = ()>) -> bool {
        self.shutdown.begin();
        let closing = self.shutdown.close_connections(&self.writer);
        let announce_closed = || async { _ = timeout(ANNOUNCE_TIMEOUT, self.cluster.announce_closed()).await };
        if self.me.is_writer {
            // A hung peer must not delay the next step, since clients have nowhere to go between the two.
            let leaving = async {
                self.cluster.announce_leaving().await;
                std::future::pending().await
            };
            // A writer stays in Metadata until its clients have their answers, or they would send the same records
            // elsewhere.
            tokio::select! {
                biased;
                () = leaving => {}
                () = closing => {}
            }
            announce_closed().await;
        } else {
            tokio::join!(biased; closing, announce_closed());
        }
        listeners_closed.await;
        self.writer.drain().await;
        let has_left = matches!(timeout(MEMBERSHIP_TIMEOUT, self.cluster.leave()).await, Ok(Ok(())));
        // A compactor that was stopped in a job has asked to release its claims. On a writer, that request has landed
        // before the one to leave.
        let released = async {
            while self.is_compactor && !self.me.is_writer && self.manifest.oldest_submission_wait().is_some() {
                sleep(RELEASE_POLL_INTERVAL).await;
            }
        };
        let _ = timeout(MEMBERSHIP_TIMEOUT, released).await;
        self.manifest.finish_background_writes().await;
        let _ = timeout(ANNOUNCE_TIMEOUT, self.report_stopped()).await;
        has_left
    }
}
