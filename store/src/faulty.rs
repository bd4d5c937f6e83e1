//! An in-memory bucket whose requests take virtual time and fail as a test says.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use parking_lot::Mutex;

use crate::{Host, RequestKind, Store};

/// What the test's processes share.
#[derive(Default, Clone)]
pub struct Bucket(Arc<InMemory>);

/// One process's way to the bucket.
pub struct Client {
    pub store: Store,
    script: Script,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// An error; nothing happens.
    Refuse,
    /// The request takes effect, then gives an error.
    LoseReply,
    /// "Already exists", though nothing was written and nothing need be there.
    Conflict,
    /// A PUT gives an error at once, and takes effect this much later.
    LandLate(Duration),
    /// The request is held up this long before it takes effect.
    Delay(Duration),
    IgnoreCondition,
}

type Rule = Box<dyn FnMut(RequestKind, &str) -> Option<Fault> + Send>;
type Script = Arc<Mutex<Rule>>;

/// The date on a test's hosts when they start.
pub const START_MS: i64 = 1_800_000_000_000;
const LATENCY: Duration = Duration::from_millis(5);

impl Bucket {
    /// A new process, with its own randomness and a clock that follows the runtime's.
    pub fn client(&self, seed: u64) -> Client {
        let started = tokio::time::Instant::now();
        self.client_on(Host::simulated(seed, move || START_MS + started.elapsed().as_millis() as i64))
    }

    pub fn client_on(&self, host: Host) -> Client {
        let script: Script = Arc::new(Mutex::new(Box::new(|_, _| None)));
        let link = Link { objects: self.0.clone(), script: script.clone() };
        Client { store: Store::over(Arc::new(link), host), script }
    }

    /// The storage class that an object was written in, if any was named.
    pub async fn class_of(&self, key: &str) -> Option<String> {
        let object = self.0.get(&Path::from(key)).await.ok()?;
        object.attributes.get(&object_store::Attribute::StorageClass).map(|class| class.to_string())
    }
}

impl Client {
    /// From now on, `rule` decides the fate of each request, by kind and key.
    pub fn inject(&self, rule: impl FnMut(RequestKind, &str) -> Option<Fault> + Send + 'static) {
        *self.script.lock() = Box::new(rule);
    }

    /// Applies `fault` to the next request of `kind` whose key starts with `prefix`.
    pub fn inject_once(&self, kind: RequestKind, prefix: &'static str, fault: Fault) {
        let mut fault = Some(fault);
        self.inject(move |seen, key| fault.take_if(|_| seen == kind && key.starts_with(prefix)));
    }

    pub fn heal(&self) {
        self.inject(|_, _| None);
    }
}

#[derive(Clone)]
struct Link {
    objects: Arc<InMemory>,
    script: Script,
}

fn injected() -> object_store::Error {
    object_store::Error::Generic { store: "faulty", source: "injected fault".into() }
}

impl Link {
    fn fault(&self, kind: RequestKind, path: &Path) -> Option<Fault> {
        (self.script.lock())(kind, path.as_ref())
    }

    async fn pass<T>(fault: Option<Fault>, request: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::time::sleep(if let Some(Fault::Delay(delay)) = fault { delay } else { LATENCY }).await;
        let answer = match fault {
            Some(Fault::Refuse) => Err(injected()),
            Some(Fault::LoseReply) => request.await.and(Err(injected())),
            Some(Fault::Conflict) => {
                Err(object_store::Error::AlreadyExists { path: String::new(), source: "409".into() })
            }
            _ => request.await,
        };
        tokio::time::sleep(LATENCY).await;
        answer
    }
}

#[async_trait::async_trait]
impl ObjectStore for Link {
    async fn put_opts(&self, path: &Path, payload: PutPayload, mut options: PutOptions) -> Result<PutResult> {
        let fault = self.fault(RequestKind::Put, path);
        if fault == Some(Fault::IgnoreCondition) {
            options.mode = PutMode::Overwrite;
        }
        let (objects, path) = (self.objects.clone(), path.clone());
        let put = async move { objects.put_opts(&path, payload, options).await };
        if let Some(Fault::LandLate(delay)) = fault {
            tokio::spawn(Self::pass(Some(Fault::Delay(delay)), put));
            return Err(injected());
        }
        Self::pass(fault, put).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let kind = if options.head { RequestKind::Head } else { RequestKind::Get };
        Self::pass(self.fault(kind, path), self.objects.get_opts(path, options)).await
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (link, prefix) = (self.clone(), prefix.cloned().unwrap_or_default());
        let listing = async move {
            let all = async { link.objects.list(Some(&prefix)).try_collect::<Vec<_>>().await };
            let all = Self::pass(link.fault(RequestKind::List, &prefix), all).await;
            // Backwards, since no store promises an order.
            all.map(|all| stream::iter(all.into_iter().rev().map(Ok)))
        };
        stream::once(listing).try_flatten().boxed()
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let link = self.clone();
        let delete = move |path: Path| {
            let link = link.clone();
            async move {
                Self::pass(link.fault(RequestKind::Delete, &path), link.objects.delete(&path)).await.map(|()| path)
            }
        };
        paths.map_ok(delete).try_buffered(1000).boxed()
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.objects.put_multipart_opts(path, options).await
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.objects.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        Self::pass(self.fault(RequestKind::Put, to), self.objects.copy_opts(from, to, options)).await
    }
}

impl std::fmt::Debug for Link {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("memory")
    }
}

impl std::fmt::Display for Link {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, out)
    }
}

/// The seeds for a simulation: `usual`, unless `SILTLOG_SEEDS=500..900` names others.
pub fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("SILTLOG_SEEDS") else { return usual };
    let seeds = text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    seeds.expect("SILTLOG_SEEDS reads like 500..900")
}
