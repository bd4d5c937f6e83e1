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

/// An in-memory bucket, shared by all the simulated processes of a test.
#[derive(Default, Clone)]
pub struct Bucket(Arc<InMemory>);

/// One process's access to the bucket, with faults of its own.
pub struct Client {
    pub store: Store,
    current_rule: SharedRule,
}

/// What goes wrong with one request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// The request gives an error and has no effect.
    Refuse,
    /// The request takes effect, then gives an error.
    LoseReply,
    /// The request answers "already exists", although nothing was written and the key may not exist.
    Conflict,
    /// A PUT gives an error at once, and takes effect this much later.
    LandLate(Duration),
    /// The request is held up this long before it takes effect.
    Delay(Duration),
    /// A put-if-absent overwrites an existing object.
    IgnoreCondition,
}

type FaultRule = Box<dyn FnMut(RequestKind, &str) -> Option<Fault> + Send>;
type SharedRule = Arc<Mutex<FaultRule>>;

/// The date at which a test's hosts start.
pub const START_MS: i64 = 1_800_000_000_000;
const LATENCY: Duration = Duration::from_millis(5);

impl Bucket {
    /// Makes a client for a new process, with its own randomness and a clock that follows the runtime's.
    pub fn client(&self, seed: u64) -> Client {
        let started = tokio::time::Instant::now();
        self.client_on(Host::simulated(seed, move || START_MS + started.elapsed().as_millis() as i64))
    }

    /// Like [`Self::client`], on a host that the test supplies.
    pub fn client_on(&self, host: Host) -> Client {
        let current_rule: SharedRule = Arc::new(Mutex::new(Box::new(|_, _| None)));
        let faulty = FaultyStore { objects: self.0.clone(), current_rule: current_rule.clone() };
        Client { store: Store::from_object_store(Arc::new(faulty), host), current_rule }
    }

    /// The storage class that an object was written in, if any was named.
    pub async fn class_of(&self, key: &str) -> Option<String> {
        let object = self.0.get(&Path::from(key)).await.ok()?;
        object.attributes.get(&object_store::Attribute::StorageClass).map(|class| class.to_string())
    }
}

impl Client {
    /// From now on, `rule` chooses each request's fault, if any, from its kind and key.
    pub fn inject(&self, rule: impl FnMut(RequestKind, &str) -> Option<Fault> + Send + 'static) {
        *self.current_rule.lock() = Box::new(rule);
    }

    /// Applies `fault` to the next request of `kind` whose key starts with `prefix`.
    pub fn inject_once(&self, kind: RequestKind, prefix: &'static str, fault: Fault) {
        let mut fault = Some(fault);
        self.inject(move |seen, key| fault.take_if(|_| seen == kind && key.starts_with(prefix)));
    }

    /// Stops injecting faults.
    pub fn heal(&self) {
        self.inject(|_, _| None);
    }
}

/// Forwards one client's requests to the shared objects, applying its faults.
#[derive(Clone)]
struct FaultyStore {
    objects: Arc<InMemory>,
    current_rule: SharedRule,
}

fn injected_error() -> object_store::Error {
    object_store::Error::Generic { store: "faulty", source: "injected fault".into() }
}

impl FaultyStore {
    fn fault(&self, kind: RequestKind, path: &Path) -> Option<Fault> {
        (self.current_rule.lock())(kind, path.as_ref())
    }

    /// Runs `request` with the usual latency and with `fault`.
    async fn run_with_fault<T>(fault: Option<Fault>, request: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::time::sleep(if let Some(Fault::Delay(delay)) = fault { delay } else { LATENCY }).await;
        let answer = match fault {
            Some(Fault::Refuse) => Err(injected_error()),
            Some(Fault::LoseReply) => request.await.and(Err(injected_error())),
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
impl ObjectStore for FaultyStore {
    async fn put_opts(&self, path: &Path, payload: PutPayload, mut options: PutOptions) -> Result<PutResult> {
        let fault = self.fault(RequestKind::Put, path);
        if fault == Some(Fault::IgnoreCondition) {
            options.mode = PutMode::Overwrite;
        }
        let (objects, path) = (self.objects.clone(), path.clone());
        let put = async move { objects.put_opts(&path, payload, options).await };
        if let Some(Fault::LandLate(delay)) = fault {
            tokio::spawn(Self::run_with_fault(Some(Fault::Delay(delay)), put));
            return Err(injected_error());
        }
        Self::run_with_fault(fault, put).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let kind = if options.head { RequestKind::Head } else { RequestKind::Get };
        Self::run_with_fault(self.fault(kind, path), self.objects.get_opts(path, options)).await
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (faulty, prefix) = (self.clone(), prefix.cloned().unwrap_or_default());
        let listing = async move {
            let all = async { faulty.objects.list(Some(&prefix)).try_collect::<Vec<_>>().await };
            let all = Self::run_with_fault(faulty.fault(RequestKind::List, &prefix), all).await;
            // The listing is reversed, because no store promises an order and callers must not rely on one.
            all.map(|all| stream::iter(all.into_iter().rev().map(Ok)))
        };
        stream::once(listing).try_flatten().boxed()
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let faulty = self.clone();
        let delete = move |path: Path| {
            let faulty = faulty.clone();
            async move {
                Self::run_with_fault(faulty.fault(RequestKind::Delete, &path), faulty.objects.delete(&path))
                    .await
                    .map(|()| path)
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
        Self::run_with_fault(self.fault(RequestKind::Put, to), self.objects.copy_opts(from, to, options)).await
    }
}

impl std::fmt::Debug for FaultyStore {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("memory")
    }
}

impl std::fmt::Display for FaultyStore {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, out)
    }
}

/// The seeds that a seeded test runs: `usual`, unless a variable such as `SILTLOG_SEEDS=500..900` names others.
pub fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("SILTLOG_SEEDS") else { return usual };
    let seeds = text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    seeds.expect("SILTLOG_SEEDS reads like 500..900")
}
