//! One process's connection to the store. It has the faults that S3 has, and a few that S3 should not have.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use siltlog_manifest::chain::{StoredCommit, keys};
use siltlog_metadata::tables::TABLES_FOLDER;
use siltlog_metadata::{Commit, FormatLevel};
use siltlog_store::StoreClock;

use crate::executor::{OUTSIDE, Pid};
use crate::nemesis;
use crate::world::World;

/// An `ObjectStore` over the world's objects. It injects faults, and shows the `TrueChain` every write that takes
/// effect.
#[derive(Clone)]
pub struct FaultyBucket {
    pub world: Arc<World>,
    pub pid: Pid,
    /// The node's index in `RunConfig::node_roles`, or `None` for a command.
    pub node_index: Option<usize>,
    /// Only a read-only process is given corrupt data, because for such a process the right outcome is clear: an error.
    pub is_read_only: bool,
    pub corruption: Arc<Corruption>,
}

/// The kinds of corrupt data that a process has been given. The errors that they cause are not failures of the run.
#[derive(Default)]
pub struct Corruption {
    pub of_records: AtomicBool,
    pub of_commits: AtomicBool,
}

fn injected_error() -> Error {
    Error::Generic { store: "simulated", source: "injected fault".into() }
}

fn expect_ready<T>(request: impl Future<Output = T>) -> T {
    request.now_or_never().expect("memory never waits")
}

impl FaultyBucket {
    /// Waits for the time that a request, or its response, spends on the network.
    async fn network_delay(&self) {
        let world = &self.world;
        world
            .sleep_ms(if world.should_inject(world.config.stall_rate) {
                200..12_000
            } else {
                1..world.config.latency_ms
            })
            .await;
    }

    fn is_refused(&self) -> bool {
        let has_outage =
            self.node_index.is_some_and(|node_index| self.world.store_outages.lock().contains(&node_index));
        has_outage || self.world.should_inject(self.world.config.error_rate)
    }

    async fn read<T>(&self, kind: &str, path: &Path, read: impl FnOnce() -> Result<T>) -> Result<T> {
        self.network_delay().await;
        let response = if self.is_refused() { Err(injected_error()) } else { read() };
        self.world.trace((self.node_index, kind, path.as_ref(), response.is_ok()));
        self.network_delay().await;
        response
    }

    async fn write<T: Send + 'static>(
        &self,
        kind: &'static str,
        path: &Path,
        write: impl FnOnce(&World) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        assert!(!self.is_read_only, "a reader tried to {kind} {path}");
        let (world, config, bucket, path) = (&self.world, &self.world.config, self.clone(), path.clone());
        let is_checkpoint = kind == "PUT" && path.as_ref().starts_with(keys::CHECKPOINTS);
        if self.is_refused() || (is_checkpoint && config.refuses_checkpoints && world.faults_enabled()) {
            self.network_delay().await;
            return Err(injected_error());
        }
        let is_late = world.should_inject(config.late_write_rate);
        let landing = async move {
            bucket.world.sleep_ms(if is_late { 0..8000 } else { 0..1 }).await;
            bucket.network_delay().await;
            let response = write(&bucket.world);
            bucket.world.trace((bucket.node_index, kind, path.as_ref(), response.is_ok()));
            response
        };
        self.maybe_pause_or_kill();
        // Either the request has left the machine, and lands whatever becomes of its sender, or it is paused and killed
        // with the sender.
        let response = match is_late || world.chance(0.5) {
            true => {
                let landed = OUTSIDE.run(landing);
                if is_late { Err(injected_error()) } else { landed.await.unwrap() }
            }
            false => landing.await,
        };
        self.network_delay().await;
        if world.should_inject(config.lost_response_rate) { Err(injected_error()) } else { response }
    }

    fn maybe_pause_or_kill(&self) {
        if self.world.should_inject(self.world.config.pause_at_write_rate) {
            nemesis::pause(&self.world, self.pid);
        } else if self.world.should_inject(self.world.config.kill_at_write_rate) {
            self.world.trace((self.node_index, "dies"));
            self.pid.kill();
        }
    }

    /// Flips a bit in a response that carries records, or fills an empty slot with a commit that has the wrong parent.
    fn corrupt(&self, path: &Path, response: Result<GetResult>) -> Result<GetResult> {
        let (found, bytes) = match (response, keys::parse_commit(path.as_ref())) {
            (Ok(found), _) if found.range.start > 0 || path.as_ref().starts_with(keys::SEGMENTS) => {
                let (meta, range) = (found.meta.clone(), found.range.clone());
                let mut bytes = expect_ready(found.bytes())?.to_vec();
                let position = self.world.draw(0..bytes.len());
                bytes[position] ^= 1;
                self.corruption.of_records.store(true, SeqCst);
                ((meta, range), Bytes::from(bytes))
            }
            (Err(Error::NotFound { .. }), Some(slot)) if self.world.chance(0.1) => {
                let commit = Commit { id: 1.into(), parent: 2.into(), slot, ..Commit::default() };
                let bytes = StoredCommit::encode(commit, FormatLevel::FIRST).envelope;
                self.corruption.of_commits.store(true, SeqCst);
                let size = bytes.len() as u64;
                let last_modified = Default::default();
                (
                    (ObjectMeta { location: path.clone(), last_modified, size, e_tag: None, version: None }, 0..size),
                    bytes,
                )
            }
            (response, _) => return response,
        };
        let payload = GetResultPayload::Stream(stream::iter([Ok(bytes)]).boxed());
        let (attributes, extensions) = Default::default();
        Ok(GetResult { payload, meta: found.0, range: found.1, attributes, extensions })
    }
}

#[async_trait::async_trait]
impl ObjectStore for FaultyBucket {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        if options.mode == PutMode::Create && self.world.should_inject(self.world.config.conflict_rate) {
            self.network_delay().await;
            return Err(Error::AlreadyExists { path: path.to_string(), source: "409".into() });
        }
        if path.as_ref().ends_with(".metadata.json")
            && self.world.should_inject(self.world.config.pause_at_version_rate)
        {
            nemesis::pause(&self.world, self.pid);
        }
        let (key, bytes, pid) = (path.clone(), Bytes::from(payload), self.pid);
        let put = move |world: &World| {
            let response = expect_ready(world.objects.put_opts(&key, bytes.clone().into(), options));
            response.inspect(|_| {
                let (mut chain, now_ms) = (world.chain.lock(), world.clocks.now_ms().expect("it has a clock"));
                chain.tables.iter_mut().for_each(|tables| tables.on_put(key.as_ref(), &bytes, pid, now_ms));
                chain.on_put(key.as_ref(), &bytes);
            })
        };
        self.write("PUT", path, put).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let corrupts =
            self.is_read_only && !options.head && self.world.should_inject(self.world.config.corrupt_read_rate);
        let get = || expect_ready(self.world.objects.get_opts(path, options));
        self.read("GET", path, || if corrupts { self.corrupt(path, get()) } else { get() }).await
    }

    /// Lists in random order. An object that is created or deleted during the listing may or may not be in it.
    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (bucket, prefix) = (self.clone(), prefix.cloned().unwrap_or_default());
        let listing = async move {
            let world = &bucket.world;
            let list_now = || {
                let listed = world.objects.list(Some(&prefix)).map_ok(|object| (object.location.clone(), object));
                expect_ready(listed.try_collect::<BTreeMap<_, _>>())
            };
            let mut listed_before = bucket.read("LIST", &prefix, list_now).await?;
            let mut listed: Vec<_> = list_now()?
                .into_values()
                .filter(|object| listed_before.remove(&object.location).is_some() || world.chance(0.5))
                .collect();
            listed.extend(listed_before.into_values().filter(|_| world.chance(0.5)));
            world.shuffle(&mut listed);
            // A table's sweep looks at the ages of files, and the objects in memory are dated by the real clock.
            if let Some(tables) = &world.chain.lock().tables {
                for object in listed.iter_mut().filter(|object| object.location.as_ref().starts_with(TABLES_FOLDER)) {
                    let since_epoch = Duration::from_millis(tables.modified_ms[object.location.as_ref()] as u64);
                    object.last_modified = (UNIX_EPOCH + since_epoch).into();
                }
            }
            Ok::<_, Error>(stream::iter(listed.into_iter().map(Ok)))
        };
        stream::once(listing).try_flatten().boxed()
    }

    /// Deletes in one request, which may fail after it has deleted only some of the objects.
    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let bucket = self.clone();
        let deleting = async move {
            let mut paths: Vec<Path> = paths.try_collect().await?;
            bucket.world.shuffle(&mut paths);
            let (first_path, is_partial) = (paths[0].clone(), bucket.is_refused());
            paths.truncate(if is_partial { paths.len() / 2 } else { paths.len() });
            let delete = move |world: &World| {
                for path in &paths {
                    world.chain.lock().on_delete(path.as_ref());
                    // A wrong clock can make a pin look expired, which only costs the backup some work.
                    if world.config.has_store_clock && !world.config.all_clocks_jump {
                        world.chain.lock().assert_unpinned(path.as_ref(), world.clocks.true_ms());
                    }
                    expect_ready(world.objects.delete(path))?;
                }
                if is_partial { Err(injected_error()) } else { Ok(stream::iter(paths.into_iter().map(Ok))) }
            };
            bucket.write("DELETE", &first_path, delete).await
        };
        stream::once(deleting).try_flatten().boxed()
    }

    async fn put_multipart_opts(&self, _: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        panic!("no simulated object is large enough to go in parts")
    }

    async fn list_with_delimiter(&self, _: Option<&Path>) -> Result<ListResult> {
        panic!("the log never lists folders")
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        panic!("the log never copies")
    }
}

impl std::fmt::Debug for FaultyBucket {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("simulated")
    }
}

impl std::fmt::Display for FaultyBucket {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, out)
    }
}
