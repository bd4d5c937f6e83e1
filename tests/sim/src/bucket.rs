//! One process's way to the store, with the faults that S3 has and a few that it should not.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use siltlog_manifest::chain::{StoredCommit, keys};
use siltlog_metadata::{Commit, FormatLevel};

use crate::executor::{OUTSIDE, Pid};
use crate::nemesis;
use crate::world::World;

#[derive(Clone)]
pub struct Bucket {
    pub world: Arc<World>,
    pub pid: Pid,
    /// The server's place in the plan.
    pub place: Option<usize>,
    /// Only a process that writes nothing is lied to: there the right outcome is plain, an error.
    pub is_read_only: bool,
    pub lies: Arc<Lies>,
}

/// What a process has been told that was false.
#[derive(Default)]
pub struct Lies {
    pub about_records: AtomicBool,
    pub about_commits: AtomicBool,
}

fn injected() -> Error {
    Error::Generic { store: "simulated", source: "injected fault".into() }
}

fn at_once<T>(request: impl Future<Output = T>) -> T {
    request.now_or_never().expect("memory never waits")
}

impl Bucket {
    /// Half of a request's time.
    async fn travel(&self) {
        let world = &self.world;
        world.sleep_ms(if world.meets_fault(world.plan.stalls) { 200..12_000 } else { 1..world.plan.latency_ms }).await;
    }

    fn is_refused(&self) -> bool {
        let is_out = self.place.is_some_and(|place| self.world.outages.lock().contains(&place));
        is_out || self.world.meets_fault(self.world.plan.refusals)
    }

    async fn read<T>(&self, kind: &str, path: &Path, read: impl FnOnce() -> Result<T>) -> Result<T> {
        self.travel().await;
        let answer = if self.is_refused() { Err(injected()) } else { read() };
        self.world.note((self.place, kind, path.as_ref(), answer.is_ok()));
        self.travel().await;
        answer
    }

    async fn write<T: Send + 'static>(
        &self,
        kind: &'static str,
        path: &Path,
        write: impl FnOnce(&World) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        assert!(!self.is_read_only, "a reader tried to {kind} {path}");
        let (world, plan, bucket, path) = (&self.world, &self.world.plan, self.clone(), path.clone());
        let is_checkpoint = kind == "PUT" && path.as_ref().starts_with(keys::CHECKPOINTS);
        if self.is_refused() || (is_checkpoint && plan.refuses_checkpoints && world.is_stormy()) {
            self.travel().await;
            return Err(injected());
        }
        let is_late = world.meets_fault(plan.late_writes);
        let landing = async move {
            bucket.world.sleep_ms(if is_late { 0..8000 } else { 0..1 }).await;
            bucket.travel().await;
            let answer = write(&bucket.world);
            bucket.world.note((bucket.place, kind, path.as_ref(), answer.is_ok()));
            answer
        };
        self.tempt_fate();
        // Either it has left the machine, and lands whatever becomes of its sender, or it is held up with the sender.
        let answer = match is_late || world.chance(0.5) {
            true => {
                let landed = OUTSIDE.run(landing);
                if is_late { Err(injected()) } else { landed.await.unwrap() }
            }
            false => landing.await,
        };
        self.travel().await;
        if world.meets_fault(plan.lost_replies) { Err(injected()) } else { answer }
    }

    fn tempt_fate(&self) {
        if self.world.meets_fault(self.world.plan.untimely_pauses) {
            nemesis::pause(&self.world, self.pid);
        } else if self.world.meets_fault(self.world.plan.untimely_deaths) {
            self.world.note((self.place, "dies"));
            self.pid.kill();
        }
    }

    /// Flips a bit of some records, or answers for an empty slot with a commit whose parent is another.
    fn lie(&self, path: &Path, answer: Result<GetResult>) -> Result<GetResult> {
        let (found, bytes) = match (answer, keys::parse_commit(path.as_ref())) {
            (Ok(found), _) if found.range.start > 0 || path.as_ref().starts_with(keys::SEGMENTS) => {
                let (meta, range) = (found.meta.clone(), found.range.clone());
                let mut bytes = at_once(found.bytes())?.to_vec();
                let at = self.world.draw(0..bytes.len());
                bytes[at] ^= 1;
                self.lies.about_records.store(true, SeqCst);
                ((meta, range), Bytes::from(bytes))
            }
            (Err(Error::NotFound { .. }), Some(slot)) if self.world.chance(0.1) => {
                let commit = Commit { id: 1.into(), parent: 2.into(), slot, ..Commit::default() };
                let bytes = StoredCommit::encode(commit, FormatLevel::FIRST).envelope;
                self.lies.about_commits.store(true, SeqCst);
                let size = bytes.len() as u64;
                let last_modified = Default::default();
                (
                    (ObjectMeta { location: path.clone(), last_modified, size, e_tag: None, version: None }, 0..size),
                    bytes,
                )
            }
            (answer, _) => return answer,
        };
        let payload = GetResultPayload::Stream(stream::iter([Ok(bytes)]).boxed());
        let (attributes, extensions) = Default::default();
        Ok(GetResult { payload, meta: found.0, range: found.1, attributes, extensions })
    }
}

#[async_trait::async_trait]
impl ObjectStore for Bucket {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        if options.mode == PutMode::Create && self.world.meets_fault(self.world.plan.conflicts) {
            self.travel().await;
            return Err(Error::AlreadyExists { path: path.to_string(), source: "409".into() });
        }
        let (key, bytes) = (path.clone(), Bytes::from(payload));
        let put = move |world: &World| {
            let answer = at_once(world.objects.put_opts(&key, bytes.clone().into(), options));
            answer.inspect(|_| world.chain.lock().written(key.as_ref(), &bytes))
        };
        self.write("PUT", path, put).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let lies = self.is_read_only && !options.head && self.world.meets_fault(self.world.plan.lies);
        let get = || at_once(self.world.objects.get_opts(path, options));
        self.read("GET", path, || if lies { self.lie(path, get()) } else { get() }).await
    }

    /// In no order, and an object that comes or goes meanwhile may or may not be in it.
    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (bucket, prefix) = (self.clone(), prefix.cloned().unwrap_or_default());
        let listing = async move {
            let world = &bucket.world;
            let look = || {
                let listed = world.objects.list(Some(&prefix)).map_ok(|object| (object.location.clone(), object));
                at_once(listed.try_collect::<BTreeMap<_, _>>())
            };
            let mut first = bucket.read("LIST", &prefix, look).await?;
            let mut listed: Vec<_> = look()?
                .into_values()
                .filter(|one| first.remove(&one.location).is_some() || world.chance(0.5))
                .collect();
            listed.extend(first.into_values().filter(|_| world.chance(0.5)));
            world.shuffle(&mut listed);
            Ok::<_, Error>(stream::iter(listed.into_iter().map(Ok)))
        };
        stream::once(listing).try_flatten().boxed()
    }

    /// One request, of which any part may take effect.
    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let bucket = self.clone();
        let deleting = async move {
            let mut paths: Vec<Path> = paths.try_collect().await?;
            bucket.world.shuffle(&mut paths);
            let (first, is_partial) = (paths[0].clone(), bucket.is_refused());
            paths.truncate(if is_partial { paths.len() / 2 } else { paths.len() });
            let delete = move |world: &World| {
                for path in &paths {
                    world.chain.lock().deleted(path.as_ref());
                    at_once(world.objects.delete(path))?;
                }
                if is_partial { Err(injected()) } else { Ok(stream::iter(paths.into_iter().map(Ok))) }
            };
            bucket.write("DELETE", &first, delete).await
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

impl std::fmt::Debug for Bucket {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("simulated")
    }
}

impl std::fmt::Display for Bucket {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, out)
    }
}
