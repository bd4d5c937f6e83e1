//! Simulated processes. Each is either a real node, as `siltlog serve` runs it, or a one-off command.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use siltlog_admin::TopicDefaults;
use siltlog_compactor::{CompactError, Compactor, CompactorOptions, SizeTargets};
use siltlog_groups::GroupOptions;
use siltlog_manifest::{Manifest, ManifestError, ManifestOptions};
use siltlog_metadata::{NodeId, NodeInfo};
use siltlog_node::{Node, NodeOptions};
use siltlog_reader::Reader;
use siltlog_store::{Access, Store};
use siltlog_tables::{SyncOptions, TableSizes, TableSyncer};
use siltlog_writer::{Writer, WriterOptions};
use tokio_util::sync::CancellationToken;

use crate::bucket::{Corruption, FaultyBucket};
use crate::clients::{consumer, producer, transactional};
use crate::executor::Pid;
use crate::network::FaultyNetwork;
use crate::upgrade;
use crate::world::World;

/// The roles of a node, as `--roles` gives them.
#[derive(Debug, Clone, Copy)]
pub struct Roles {
    pub writes: bool,
    pub reads: bool,
    pub compacts: bool,
}

/// A handle to a simulated process. Work that uses its parts belongs in a task of `pid`, so that it is paused and
/// killed with the process.
#[derive(Clone)]
pub struct Process {
    pub pid: Pid,
    pub manifest: Manifest,
    pub writer: Writer,
    pub reader: Reader,
    pub corruption: Arc<Corruption>,
    /// A one-off command has no node.
    node: Option<Node>,
    sigterm: CancellationToken,
}

/// A draining node is killed after this long, so that the checks after the fault phase need not wait for it.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
const MEMORY_BYTES: usize = 64 << 20;

/// With these sizes a few dozen records fill segments, tiers and pages.
const TINY_SIZES: SizeTargets = SizeTargets {
    segment_bytes: 20_000,
    finished_segment_bytes: 4000,
    exclusive_bytes: 3000,
    small_segment_bytes: 1000,
    block_bytes: 1000,
    merge_count: 3,
    min_extents_to_page: 2,
    list_extents: 4,
    max_keys: 5,
};

/// With these sizes a backfill takes several commits, and a run has merges, sweeps, retired volumes and
/// changes of owner.
const TINY_TABLE_SIZES: TableSizes = TableSizes {
    step_bytes: 1 << 10,
    finished_file_bytes: 6000,
    tiny_file_bytes: 3000,
    volume_versions: 2,
    takeover: Duration::from_secs(1),
    idle_interval: Duration::from_secs(5),
    sweep_interval: Duration::from_secs(2),
    limits: None,
};

/// Opens the store for process `pid`, in which this must run. Returns `None` if faults prevented that.
async fn open(
    world: &Arc<World>,
    pid: Pid,
    node_index: Option<usize>,
    access: Access,
) -> Option<(Manifest, Arc<Corruption>)> {
    let host = world.clocks.host(world).with_spawner(Arc::new(move |task| pid.spawn(task)));
    let (is_read_only, corruption) = (access == Access::Read, Arc::<Corruption>::default());
    let bucket = FaultyBucket { world: world.clone(), pid, node_index, is_read_only, corruption: corruption.clone() };
    let (store, config) = (Store::from_object_store(Arc::new(bucket), host), &world.config);
    if config.hedges {
        store.enable_hedging();
    }
    let (volume_commits, inline_bytes) = (config.volume_commits, config.inline_bytes);
    let options = ManifestOptions { volume_commits, inline_bytes, ..ManifestOptions::new(access) };
    let manifest = match Manifest::open(store, options).await {
        Ok(manifest) => manifest,
        Err(_) if corruption.of_commits.load(SeqCst) => return None,
        Err(ManifestError::Store(_)) => return None,
        Err(error)
            if ["injected", "no answer", "cannot test"].iter().any(|cause| error.to_string().contains(cause)) =>
        {
            return None;
        }
        Err(error) => panic!("a process cannot open the store: {error}"),
    };
    pid.spawn(check_states(world.clone(), manifest.clone(), corruption.clone()));
    Some((manifest, corruption))
}

/// Checks every state that a process shows against the true chain.
async fn check_states(world: Arc<World>, manifest: Manifest, corruption: Arc<Corruption>) {
    let mut states = manifest.subscribe();
    let checking = async {
        loop {
            world.chain.lock().assert_contains(&states.borrow_and_update());
            states.changed().await.unwrap();
        }
    };
    tokio::select! {
        biased;
        error = manifest.failed() => assert!(corruption.of_commits.load(SeqCst), "a process has stopped: {error}"),
        () = checking => {}
    }
}

fn node_options(world: &Arc<World>, node_index: usize, manifest: &Manifest) -> NodeOptions {
    let (roles, flush_interval) = (world.config.node_roles[node_index], world.config.flush_interval);
    let (initial_delay, session_timeout) = (Duration::from_millis(300), Duration::from_secs(6));
    NodeOptions {
        me: NodeInfo {
            id: NodeId::announcing(upgrade::draw_level(world), manifest.host().random()),
            peer_address: node_index.to_string(),
            is_writer: roles.writes,
            is_reader: roles.reads,
            ..NodeInfo::default()
        },
        is_compactor: roles.compacts,
        network: Arc::new(FaultyNetwork { world: world.clone(), from: node_index }),
        flush_interval,
        writer_bytes: MEMORY_BYTES,
        reader_bytes: MEMORY_BYTES,
        forwarded_bytes: if world.chance(0.2) { 2000 } else { MEMORY_BYTES },
        disk_cache: None,
        topic_defaults: TopicDefaults::default(),
        groups: GroupOptions {
            initial_rebalance_delay: initial_delay,
            session_timeout,
            ..GroupOptions::new(flush_interval)
        },
    }
}

impl Process {
    pub fn node(&self) -> &Node {
        self.node.as_ref().expect("the process is a node")
    }

    pub fn me(&self) -> &Arc<NodeInfo> {
        &self.node().me
    }

    /// Starts the node with this index, and restarts it whenever it has ended.
    pub async fn supervise(world: Arc<World>, node_index: usize) {
        loop {
            let pid = Pid::fresh();
            let _ = pid.run(Self::serve(world.clone(), pid, node_index)).await;
            pid.kill();
            let ended = world.nodes.lock().remove(&node_index);
            drop(ended);
            world.sleep_ms(if world.faults_enabled() { 0..5000 } else { 0..100 }).await;
        }
    }

    /// Runs a node, with a producer and consumers inside its process, until it is terminated or the store's format
    /// level passes its own.
    async fn serve(world: Arc<World>, pid: Pid, node_index: usize) {
        let roles = world.config.node_roles[node_index];
        let access = if roles.writes || roles.compacts { Access::Create } else { Access::Read };
        let Some((manifest, corruption)) = open(&world, pid, Some(node_index), access).await else { return };
        let (node, joined) = Node::start(manifest.clone(), node_options(&world, node_index, &manifest));
        let (writer, reader, sigterm) = (node.writer.clone(), node.reader.clone(), CancellationToken::new());
        let process = Self { pid, manifest, writer, reader, corruption, node: Some(node.clone()), sigterm };
        world.trace((node_index, "serves", node.me.id.to_string()));
        world.nodes.lock().insert(node_index, process.clone());
        let serving = async {
            joined.await;
            if roles.writes && !world.config.has_tables && !world.config.has_mirror {
                pid.spawn(producer::run_plain(world.clone(), process.clone(), usize::MAX));
            }
            if (roles.writes || roles.reads) && !world.config.has_tables && !world.config.has_mirror {
                pid.spawn(consumer::tail(world.clone(), process.clone()));
                pid.spawn(transactional::tail(world.clone(), process.clone()));
            }
            let interval = Duration::from_millis(world.draw(500..3000));
            node.run(|_| process.compactor(world.config.gc_grace), || process.table_syncer(), interval).await
        };
        tokio::select! {
            biased;
            () = upgrade::until_unsupported(&node.manifest, node.me.id.format_level()) => return,
            () = process.sigterm.cancelled() => {}
            _ = serving => {}
        }
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, node.drain(async {})).await;
    }

    /// Registers a client's connection, which a draining node waits for until the result is dropped. Returns `None` if
    /// the node has begun to drain, and so starts no more requests.
    pub fn connect(&self) -> Option<impl Sized + use<>> {
        let shutdown = self.node.as_ref().map(|node| node.shutdown.clone()).unwrap_or_default();
        (!shutdown.has_begun()).then(|| shutdown.register_connection())
    }

    pub fn compactor(&self, gc_grace: Duration) -> Compactor {
        Compactor::new(
            self.manifest.clone(),
            CompactorOptions { size_targets: TINY_SIZES, ..CompactorOptions::new(MEMORY_BYTES, gc_grace) },
        )
    }

    pub fn table_syncer(&self) -> TableSyncer {
        let mut options = if self.node.is_some() {
            SyncOptions::for_node(MEMORY_BYTES)
        } else {
            SyncOptions::for_command(MEMORY_BYTES)
        };
        // The number of cores is fixed, or a seed would do something else on each machine.
        (options.sizes, options.cores) = (TINY_TABLE_SIZES, 2);
        TableSyncer::new(self.manifest.clone(), options)
    }

    /// Does what `siltlog compact` does, and asserts that it meets no damage.
    pub async fn compact(&self, gc_grace: Duration) -> Result<(), CompactError> {
        let problems = self.compactor(gc_grace).run_once().await?.problems;
        assert!(problems.is_empty(), "a compactor has met damage: {problems:?}");
        Ok(())
    }

    /// Makes a node drain and exit, as SIGTERM does.
    pub fn terminate(&self) {
        self.sigterm.cancel();
    }
}

/// Runs `work` in a new process, as a one-off command. Returns `None` if the process could not open the store, or was
/// killed.
pub async fn run_one_off<T: 'static>(
    world: &Arc<World>,
    access: Access,
    work: impl AsyncFnOnce(Process) -> T + 'static,
) -> Option<T> {
    let (pid, world) = (Pid::fresh(), world.clone());
    let exit = pid.run(async move {
        let (manifest, corruption) = open(&world, pid, None, access).await?;
        let writer = Writer::start(manifest.clone(), WriterOptions::new(world.config.flush_interval, MEMORY_BYTES));
        let (reader, sigterm) = (Reader::new(manifest.clone(), MEMORY_BYTES, None), CancellationToken::new());
        let result =
            work(Process { pid, manifest: manifest.clone(), writer, reader, corruption, node: None, sigterm }).await;
        manifest.finish_background_writes().await;
        Some(result)
    });
    let result = exit.await.ok().flatten();
    pid.kill();
    result
}
