//! Simulated processes, wired as `siltlog serve` and the one-off commands are.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use siltlog_compactor::{CompactError, Compactor, Options, SizeTargets};
use siltlog_groups::{Coordinator, GroupOptions};
use siltlog_manifest::{Manifest, ManifestError, ManifestOptions, Membership};
use siltlog_metadata::{NodeId, NodeInfo};
use siltlog_reader::Reader;
use siltlog_store::{Access, Store};
use siltlog_writer::{FreshBlock, Writer, WriterOptions, abort_overdue_for_ever};

use crate::bucket::{Bucket, Lies};
use crate::clients::{consumer, producer, transactor};
use crate::executor::Pid;
use crate::network::Wires;
use crate::upgrade;
use crate::world::World;

#[derive(Debug, Clone, Copy)]
pub struct Roles {
    pub writes: bool,
    pub reads: bool,
    pub compacts: bool,
}

#[derive(Clone)]
pub struct Node {
    pub pid: Pid,
    pub me: Arc<NodeInfo>,
    pub manifest: Manifest,
    pub writer: Writer,
    pub reader: Reader,
    pub groups: Coordinator,
    pub lies: Arc<Lies>,
}

const MEMORY_BYTES: usize = 64 << 20;

/// A few dozen records fill segments, tiers and pages.
const TINY: SizeTargets = SizeTargets {
    segment_bytes: 20_000,
    closed_bytes: 4000,
    exclusive_bytes: 3000,
    crumb_bytes: 1000,
    block_bytes: 1000,
    merge_count: 3,
    loose_extents: 2,
    list_extents: 4,
    max_keys: 5,
};

impl Node {
    /// Must run in `pid`. `None` if the store was not to be had.
    pub async fn open(world: &Arc<World>, pid: Pid, place: Option<usize>, access: Access) -> Option<Self> {
        let host = world.clocks.host(world).with_spawner(Arc::new(move |task| pid.spawn(task)));
        let (is_read_only, lies) = (access == Access::Read, Arc::<Lies>::default());
        let bucket = Bucket { world: world.clone(), pid, place, is_read_only, lies: lies.clone() };
        let (store, plan) = (Store::over(Arc::new(bucket), host), &world.plan);
        if plan.hedges {
            store.hedge();
        }
        let (volume_commits, ride_bytes) = (plan.volume_commits, plan.ride_bytes);
        let options = ManifestOptions { volume_commits, inline_bytes: ride_bytes, ..ManifestOptions::new(access) };
        let manifest = match Manifest::open(store, options).await {
            Ok(manifest) => manifest,
            Err(_) if lies.about_commits.load(SeqCst) => return None,
            Err(ManifestError::Store(_)) => return None,
            Err(error)
                if ["injected", "no answer", "cannot test"].iter().any(|cause| error.to_string().contains(cause)) =>
            {
                return None;
            }
            Err(error) => panic!("a process cannot open the store: {error}"),
        };
        let roles = place.map(|place| plan.servers[place]);
        let me = Arc::new(NodeInfo {
            id: NodeId::announcing(upgrade::draw_level(world), manifest.host().random()),
            peer_address: place.map(|place| place.to_string()).unwrap_or_default(),
            is_writer: roles.is_some_and(|roles| roles.writes),
            is_reader: roles.is_some_and(|roles| roles.reads),
            ..NodeInfo::default()
        });
        let reader = Reader::new(manifest.clone(), MEMORY_BYTES, None);
        let cache = reader.clone();
        let witness = move |block: FreshBlock<'_>| cache.offer(block.segment, block.position, block.info, block.bytes);
        let options = WriterOptions::new(plan.flush_interval, MEMORY_BYTES);
        let writer =
            Writer::start(manifest.clone(), WriterOptions { block_observer: Some(Box::new(witness)), ..options });
        let (initial_delay, session_timeout) = (Duration::from_millis(300), Duration::from_secs(6));
        let options = GroupOptions { initial_delay, session_timeout, ..GroupOptions::new(plan.flush_interval) };
        let groups = Coordinator::start(manifest.clone(), me.id, options);
        let node = Self { pid, me, manifest, writer, reader, groups, lies };
        pid.spawn(node.clone().watch(world.clone()));
        Some(node)
    }

    /// Starts the server at `place` in the plan, and again whenever it has ended.
    pub async fn supervise(world: Arc<World>, place: usize) {
        loop {
            let pid = Pid::fresh();
            let _ = pid.run(Self::serve(world.clone(), pid, place)).await;
            pid.kill();
            let ended = world.nodes.lock().remove(&place);
            drop(ended);
            world.sleep_ms(if world.is_stormy() { 0..5000 } else { 0..100 }).await;
        }
    }

    async fn serve(world: Arc<World>, pid: Pid, place: usize) {
        let roles = world.plan.servers[place];
        let access = if roles.writes || roles.compacts { Access::Create } else { Access::Read };
        let Some(node) = Self::open(&world, pid, Some(place), access).await else { return };
        world.note((place, "serves", node.me.id.to_string()));
        world.nodes.lock().insert(place, node.clone());
        let joined = node.manifest.join(Membership {
            me: NodeInfo::clone(&node.me),
            network: Arc::new(Wires { world: world.clone(), from: place }),
            flush_interval: world.plan.flush_interval,
            forwarded_bytes: if world.chance(0.2) { 2000 } else { MEMORY_BYTES },
        });
        let _ = tokio::time::timeout(Duration::from_secs(5), joined).await;
        if roles.writes {
            pid.spawn(producer::send_plainly(world.clone(), node.clone(), usize::MAX));
        }
        if roles.writes || roles.reads {
            pid.spawn(consumer::tail(world.clone(), node.clone()));
            pid.spawn(transactor::tail(world.clone(), node.clone()));
        }
        if access != Access::Read {
            pid.spawn(abort_overdue_for_ever(node.manifest.clone(), node.me.id));
        }
        if roles.compacts {
            let (compactor, interval) =
                (node.compactor(world.plan.gc_grace), Duration::from_millis(world.draw(500..3000)));
            pid.spawn(async move { compactor.run_for_ever(interval).await });
        }
        tokio::select! {
            biased;
            _ = node.manifest.failed() => {}
            () = upgrade::outgrown(&node.manifest, node.me.id.format_level()) => {}
        }
    }

    /// Holds every state that the process shows against the true chain.
    async fn watch(self, world: Arc<World>) {
        let mut states = self.manifest.subscribe();
        let watching = async {
            loop {
                world.chain.lock().assert_holds(&states.borrow_and_update());
                states.changed().await.unwrap();
            }
        };
        tokio::select! {
            biased;
            error = self.manifest.failed() => assert!(self.lies.about_commits.load(SeqCst), "a process has stopped: {error}"),
            () = watching => {}
        }
    }

    pub fn compactor(&self, gc_grace: Duration) -> Compactor {
        Compactor::new(self.manifest.clone(), Options { shape: TINY, ..Options::new(MEMORY_BYTES, gc_grace) })
    }

    /// As `siltlog compact`.
    pub async fn compact(&self, gc_grace: Duration) -> Result<(), CompactError> {
        let problems = self.compactor(gc_grace).run_once().await?.problems;
        assert!(problems.is_empty(), "a compactor has met damage: {problems:?}");
        Ok(())
    }

    /// As SIGTERM.
    pub async fn terminate(self) {
        let draining = async {
            self.manifest.announce_closed().await;
            self.writer.drain().await;
            let _ = self.manifest.leave().await;
            self.manifest.close().await;
        };
        let _ = tokio::time::timeout(Duration::from_secs(5), draining).await;
        self.pid.kill();
    }
}

/// Runs `work` in a process of its own. `None` if that could not open the store, or was killed.
pub async fn one_off<T: 'static>(
    world: &Arc<World>,
    access: Access,
    work: impl AsyncFnOnce(Node) -> T + 'static,
) -> Option<T> {
    let (pid, world) = (Pid::fresh(), world.clone());
    let life = pid.run(async move {
        let node = Node::open(&world, pid, None, access).await?;
        let result = work(node.clone()).await;
        node.manifest.close().await;
        Some(result)
    });
    let result = life.await.ok().flatten();
    pid.kill();
    result
}
