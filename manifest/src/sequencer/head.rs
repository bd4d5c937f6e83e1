use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_store::StoreError;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::queue::{Queue, Upload};
use crate::ManifestError;
use crate::chain::{Chain, Link};
use crate::state::State;
use crate::state::fact::Fact;

/// The newest confirmed state, and the submissions that wait on it. The follower and the committer both move it on.
pub(super) struct Head {
    pub chain: Chain,
    pub state: watch::Sender<Arc<State>>,
    /// Held while `state` changes, so that each commit's outcomes are passed on exactly once.
    pub queue: Mutex<Queue>,
    /// Wakes the committer.
    pub work: Notify,
    /// Whether the committer could take a new submission at once.
    pub is_free: watch::Sender<bool>,
    /// When a commit of our own last proved that we were at the head.
    pub last_won: Mutex<Option<Instant>>,
    pub failure: watch::Sender<Option<ManifestError>>,
    pub checkpoints: TaskTracker,
    pub stop: CancellationToken,
    trouble: Mutex<Option<Trouble>>,
}

struct Trouble {
    error: StoreError,
    seen_at: Instant,
    logged_at: Instant,
}

const TROUBLE_LOG_SPACING: Duration = Duration::from_secs(5);
/// After this long an error is no longer offered as the cause of a delay.
const TROUBLE_MEMORY: Duration = Duration::from_secs(60);

impl Head {
    pub fn new(chain: Chain, state: State) -> Arc<Self> {
        Arc::new(Self {
            queue: Mutex::new(Queue::new(chain.store().host().clone())),
            chain,
            state: watch::Sender::new(Arc::new(state)),
            work: Notify::new(),
            is_free: watch::Sender::new(true),
            last_won: Mutex::new(None),
            failure: watch::Sender::new(None),
            checkpoints: TaskTracker::new(),
            stop: CancellationToken::new(),
            trouble: Mutex::new(None),
        })
    }

    pub fn snapshot(&self) -> Arc<State> {
        self.state.borrow().clone()
    }

    /// Makes confirmed commits visible. `after` is the state that they lead to, if the caller has it already.
    pub fn publish(self: &Arc<Self>, links: &[Link], after: Option<Arc<State>>) -> Result<(), ManifestError> {
        let mut queue = self.queue.lock();
        let mut state = self.snapshot();
        let news = &links[links.partition_point(|link| link.commit.slot < state.next_slot())..];
        let Some(first) = news.first() else { return Ok(()) };
        match after.filter(|_| first.commit.parent == state.last_commit()) {
            Some(after) => state = after,
            None => news.iter().try_for_each(|link| link.apply_to(Arc::make_mut(&mut state)))?,
        }
        // The state goes first: whoever hears an outcome must find its effects.
        let old = self.state.send_replace(state.clone());
        for fact in news.iter().flat_map(|link| link.commit.known_facts()) {
            if let Fact::Decided(decided) = fact {
                queue.decided(decided);
            }
        }
        self.carry_on(&mut queue, &state);
        drop((queue, old));
        Ok(())
    }

    /// Goes straight to a checkpoint's state, past commits that can no longer be read.
    pub fn skip_to(self: &Arc<Self>, state: State) {
        let mut queue = self.queue.lock();
        if state.next_slot() > self.snapshot().next_slot() {
            let state = Arc::new(state);
            self.state.send_replace(state.clone());
            queue.skipped_to(&state);
            self.carry_on(&mut queue, &state);
        }
    }

    fn carry_on(self: &Arc<Self>, queue: &mut Queue, state: &State) {
        queue.renew(state).into_iter().for_each(|upload| self.upload(upload));
        self.work.notify_one();
    }

    pub fn upload(self: &Arc<Self>, upload: Upload) {
        let head = self.clone();
        self.spawn(async move {
            let outcome = head.chain.store().upload(&upload.key, &upload.body).await;
            let outcome = outcome.inspect_err(|error| head.report(error)).map_err(|error| error.to_string());
            head.queue.lock().uploaded(&upload, outcome);
            head.work.notify_one();
        });
    }

    /// A checkpoint only shortens start-up, so a failure to write one stops nothing.
    pub fn write_checkpoint(&self, state: &State) {
        let (chain, state) = (self.chain.clone(), state.clone());
        self.spawn(self.checkpoints.track_future(async move {
            if let Err(error) = chain.write_checkpoint(state).await {
                tracing::warn!("a checkpoint was not written, so start-up reads more commits: {error}");
            }
        }));
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(task));
    }

    /// Stops for good: going on past a commit that cannot be read would fork the log.
    pub fn fail(&self, error: ManifestError) {
        self.failure.send_modify(|failure| _ = failure.get_or_insert(error.clone()));
        self.queue.lock().stop(error.to_string());
        self.is_free.send_replace(true);
        self.stop.cancel();
    }

    /// Notes an error that is being ridden out.
    pub fn report(&self, error: &StoreError) {
        let now = Instant::now();
        let mut trouble = self.trouble.lock();
        let logged_lately =
            trouble.as_ref().map(|trouble| trouble.logged_at).filter(|at| now < *at + TROUBLE_LOG_SPACING);
        if logged_lately.is_none() {
            tracing::warn!("{error}");
        }
        *trouble = Some(Trouble { error: error.clone(), seen_at: now, logged_at: logged_lately.unwrap_or(now) });
    }

    pub fn trouble(&self) -> Option<StoreError> {
        let trouble = self.trouble.lock();
        trouble
            .as_ref()
            .filter(|trouble| trouble.seen_at.elapsed() < TROUBLE_MEMORY)
            .map(|trouble| trouble.error.clone())
    }
}
