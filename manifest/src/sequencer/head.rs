use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_metadata::fact::Fact;
use siltlog_metadata::wire::ForwardedSubmission;
use siltlog_metadata::{NodeId, Request, State};
use siltlog_store::{Host, StoreError};
use tokio::sync::{oneshot, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::guests::Guests;
use super::inbox::Letter;
use super::peers::{Peers, Standing};
use super::queue::{Cargo, Queue, Reply, Upload};
use super::rhythm::Rhythm;
use super::riders::Riders;
use super::route::{Outlook, Route};
use super::{Commits, Pending};
use crate::ManifestError;
use crate::chain::{Chain, Link};

/// The newest confirmed state, and the submissions that wait on it. The follower, the feed and the committer move it on.
pub(super) struct Head {
    pub chain: Chain,
    pub state: watch::Sender<Arc<State>>,
    /// Held while `state` changes, so that each commit's outcomes are passed on exactly once. No other lock is held
    /// when this one is taken.
    pub queue: Mutex<Queue>,
    pub guests: Mutex<Guests>,
    pub riders: Mutex<Riders>,
    pub rhythm: Mutex<Rhythm>,
    pub commits: Mutex<Commits>,
    pub letters: Mutex<Vec<Letter>>,
    /// Set when the process becomes a server.
    pub peers: OnceLock<Arc<Peers>>,
    /// Wakes the committer and the courier.
    pub stirred: watch::Sender<()>,
    /// Whether the committer could take a new submission at once.
    pub is_free: watch::Sender<bool>,
    pub failure: watch::Sender<Option<ManifestError>>,
    /// Writes that should end before the process does.
    pub chores: TaskTracker,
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
/// How often the route is worked out again while time alone can change it.
const ROUTE_TICK: Duration = Duration::from_millis(200);

impl Head {
    pub fn new(chain: Chain, state: State) -> Arc<Self> {
        Arc::new(Self {
            queue: Mutex::new(Queue::new(chain.store().host().clone())),
            chain,
            state: watch::Sender::new(Arc::new(state)),
            guests: Mutex::default(),
            riders: Mutex::default(),
            rhythm: Mutex::new(Rhythm::new()),
            commits: Mutex::default(),
            letters: Mutex::default(),
            peers: OnceLock::new(),
            stirred: watch::Sender::new(()),
            is_free: watch::Sender::new(true),
            failure: watch::Sender::new(None),
            chores: TaskTracker::new(),
            stop: CancellationToken::new(),
            trouble: Mutex::new(None),
        })
    }

    pub fn snapshot(&self) -> Arc<State> {
        self.state.borrow().clone()
    }

    pub fn host(&self) -> &Host {
        self.chain.store().host()
    }

    pub fn stir(&self) {
        self.stirred.send_replace(());
    }

    /// Waits until there may be something new to do.
    pub async fn rest(&self, stirred: &mut watch::Receiver<()>) {
        let sequencer = self.snapshot().sequencer().map(|sequencer| sequencer.id);
        let standing = self.peers.get().zip(sequencer).map(|(peers, id)| peers.contacts.lock().standing(id));
        if standing.is_some_and(|standing| standing != Standing::Answers) || !self.queue.lock().is_empty() {
            let _ = tokio::time::timeout(ROUTE_TICK, stirred.changed()).await;
        } else {
            let _ = stirred.changed().await;
        }
    }

    pub fn is_leaving(&self) -> bool {
        self.peers.get().is_some_and(|peers| peers.is_leaving())
    }

    pub fn is_sequencer(&self, state: &State) -> bool {
        self.peers.get().zip(state.sequencer()).is_some_and(|(peers, sequencer)| peers.me.id == sequencer.id)
    }

    pub fn route(&self, state: &State) -> Route {
        let Some(peers) = self.peers.get() else { return Route::Race };
        let waited = self.queue.lock().waited();
        let (standing, answered_at) = state.sequencer().map_or((Standing::Gone, None), |sequencer| {
            let contacts = peers.contacts.lock();
            (contacts.standing(sequencer.id), contacts.answered_at(sequencer.id))
        });
        let rhythm = self.rhythm.lock();
        // A node that restarts after a kill has no reason to watch its predecessor first.
        let quiet_since = rhythm.sequencer_committed_at.or((standing != Standing::Gone).then_some(peers.joined_at));
        let outlook = Outlook {
            me: &peers.me,
            is_leaving: peers.is_leaving(),
            standing,
            was_in_touch: answered_at >= rhythm.sequencer_changed_at,
            quiet: quiet_since.map_or(Duration::MAX, |at| at.elapsed()),
            spacing: rhythm.spacing,
            waited,
        };
        outlook.route(state)
    }

    /// Gives `work` up if `sequencer` loses the role.
    pub async fn unless_deposed<T>(&self, sequencer: NodeId, work: impl Future<Output = T>) -> Option<T> {
        let mut states = self.state.subscribe();
        let deposed =
            async { drop(states.wait_for(|state| state.sequencer().is_none_or(|now| now.id != sequencer)).await) };
        tokio::select! {
            biased;
            () = deposed => None,
            done = work => Some(done),
        }
    }

    pub fn submit(self: &Arc<Self>, request: Request) -> Pending {
        self.enqueue(request, Cargo::default())
    }

    pub fn enqueue(self: &Arc<Self>, request: Request, cargo: Cargo) -> Pending {
        let (reply, outcome) = oneshot::channel();
        self.enqueue_all(Some((request, cargo, reply)));
        Pending(outcome)
    }

    /// Queues the riders, with `own`. They go behind a segment, so as to wait for its upload and share its commit.
    pub fn enqueue_all(self: &Arc<Self>, mut own: Option<(Request, Cargo, Reply)>) {
        let mut queue = self.queue.lock();
        let (segment, spacing) = (own.take_if(|own| matches!(own.0, Request::Append(_))), self.rhythm.lock().spacing);
        let riders = self.riders.lock().board(spacing, segment.is_some());
        let riders = riders.into_iter().map(|(request, reply)| (request, Cargo::default(), reply));
        for (request, cargo, reply) in segment.into_iter().chain(riders).chain(own) {
            self.rhythm.lock().hurry_for(&request);
            if let Some(upload) = queue.push(&self.snapshot(), request, cargo, reply) {
                self.upload(upload);
            }
        }
        if self.is_leaving() {
            self.rhythm.lock().hurry();
        }
        self.is_free.send_replace(queue.is_stopped());
        self.stir();
    }

    /// Takes other processes' submissions, if we are the sequencer and have room.
    pub fn admit(&self, parcel: Vec<ForwardedSubmission>) -> bool {
        let state = self.snapshot();
        let Some(peers) = self.peers.get().filter(|_| self.is_sequencer(&state)) else { return false };
        self.rhythm.lock().guest_at = Some(Instant::now());
        parcel.iter().for_each(|handed| self.rhythm.lock().hurry_for(&handed.submission.request));
        let is_taken = self.guests.lock().admit(parcel, &state, peers.guest_bytes);
        self.stir();
        is_taken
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
        // A repair closes the volume with an empty commit when it cannot read an earlier one, which we still know.
        if news.last().is_some_and(|last| last.commit.closes_volume && last.commit.facts.is_empty())
            && !queue.is_stopped()
        {
            self.write_checkpoint(&state);
        }
        self.observe(news, &state);
        self.carry_on(&mut queue, &old, &state);
        drop((queue, old));
        Ok(())
    }

    fn observe(&self, news: &[Link], state: &State) {
        let Some(peers) = self.peers.get() else { return };
        if peers.me.is_writer {
            let mut backlog = peers.backlog.lock();
            news.iter().for_each(|link| backlog.push(link));
        }
        let Some(sequencer) = state.sequencer() else { return };
        if news.iter().any(|link| link.commit.committer == Some(sequencer.id)) {
            let mut rhythm = self.rhythm.lock();
            rhythm.sequencer_committed_at = Some(Instant::now());
            if sequencer.id == peers.me.id {
                rhythm.set_beat();
            }
        }
    }

    /// Goes straight to a checkpoint's state, past commits that can no longer be read.
    pub fn skip_to(self: &Arc<Self>, state: State) {
        let mut queue = self.queue.lock();
        if state.next_slot() > self.snapshot().next_slot() {
            let state = Arc::new(state);
            let old = self.state.send_replace(state.clone());
            queue.skipped_to(&state);
            self.peers.get().inspect(|peers| *peers.backlog.lock() = Default::default());
            self.carry_on(&mut queue, &old, &state);
        }
    }

    fn carry_on(self: &Arc<Self>, queue: &mut Queue, old: &State, state: &State) {
        queue.renew(state).into_iter().for_each(|upload| self.upload(upload));
        self.guests.lock().prune(state);
        if let Some(peers) = self.peers.get().filter(|_| old.sequencer() != state.sequencer()) {
            *self.guests.lock() = Guests::default();
            let (mut rhythm, now) = (self.rhythm.lock(), Some(Instant::now()));
            (rhythm.sequencer_changed_at, rhythm.sequencer_committed_at) = (now, now);
            rhythm.spacing = peers.flush_interval;
            match state.sequencer() {
                Some(sequencer) if sequencer.id == peers.me.id => tracing::info!("this node is now the sequencer"),
                Some(sequencer) => tracing::info!("the sequencer is now the node at {}", sequencer.peer_address),
                None => {}
            }
        }
        self.stir();
    }

    fn upload(self: &Arc<Self>, upload: Upload) {
        let head = self.clone();
        self.spawn(async move {
            let outcome = head.chain.store().upload(&upload.key, &upload.body).await;
            let outcome = outcome.inspect_err(|error| head.report(error)).map_err(|error| error.to_string());
            head.queue.lock().uploaded(&upload, outcome);
            head.stir();
        });
    }

    /// A checkpoint only shortens start-up, so a failure to write one stops nothing.
    pub fn write_checkpoint(&self, state: &State) {
        let (chain, state) = (self.chain.clone(), state.clone());
        self.spawn(self.chores.track_future(async move {
            if let Err(error) = chain.write_checkpoint(state).await {
                tracing::warn!("a checkpoint was not written, so start-up reads more commits: {error}");
            }
        }));
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let stop = self.stop.clone();
        self.host().spawn(async move { _ = stop.run_until_cancelled_owned(task).await });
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
