//! Logins and TLS, for every door.
//!
//! Invariant: until a login has succeeded, nothing that a caller is told, or the time that it takes, says whether the
//! user exists.

pub(crate) mod sasl;
mod throttle;
mod tls;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_admin::scram;
use siltlog_manifest::Manifest;
use siltlog_manifest::state::State;
use siltlog_manifest::state::access::{Caller, Denied, Login, Mechanism, Operation, Resource, Rights, User, Verifier};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep_until, timeout};

use self::throttle::Throttle;
pub use self::tls::Tls;
pub(crate) use self::tls::{Socket, binding, connect};

/// Checks logins, and gives the rights of those who are in.
pub struct Gate {
    manifest: Manifest,
    needs_login: bool,
    throttle: Throttle,
    /// Each user's last good password, as a digest with its verifier. HTTP brings a password with every request.
    known: Mutex<HashMap<String, Vec<u8>>>,
    /// Turns at salting a password, so that strangers cannot take every core.
    salting: Arc<Semaphore>,
    /// Woken by a change of users or ACLs, and not by every commit.
    changes: watch::Sender<()>,
    counts: Mutex<Logins>,
}

#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Logins {
    pub failed: u64,
    /// Not judged, after too many that failed.
    pub throttled: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(crate) enum LoginError {
    #[error("the user's name or the password is wrong")]
    Wrong,
    #[error("too many logins from this address have failed lately")]
    Throttled,
    #[error("the login is malformed: {0}")]
    Malformed(&'static str),
}

/// For a stranger to get through TLS and the login.
pub(crate) const LOGIN_PATIENCE: Duration = Duration::from_secs(15);
/// A slow store must not keep out those who are already known.
const HEAD_PATIENCE: Duration = Duration::from_secs(2);
/// Longer than any verdict takes.
const FAILURE_DELAY: Duration = Duration::from_millis(250);

impl Gate {
    pub fn start(manifest: Manifest, needs_login: bool) -> Self {
        let (changes, mut states) = (watch::Sender::new(()), manifest.subscribe());
        let (sender, mut revision) = (changes.clone(), manifest.snapshot().access().revision());
        if needs_login {
            manifest.host().spawn(async move {
                while let Ok(state) = states.wait_for(|state| state.access().revision() != revision).await {
                    revision = state.access().revision();
                    sender.send_replace(());
                }
            });
        }
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let (salting, throttle) = (Arc::new(Semaphore::new(cores.div_ceil(2))), Throttle::new(manifest.host()));
        Self { manifest, needs_login, throttle, known: Mutex::default(), salting, changes, counts: Mutex::default() }
    }

    pub(crate) fn needs_login(&self) -> bool {
        self.needs_login
    }

    pub(crate) fn logins(&self) -> Logins {
        *self.counts.lock()
    }

    /// If what this node knows does not give enough, the bucket is asked: a right may just have been granted.
    pub(crate) async fn rights(&self, caller: &Caller, is_enough: impl FnOnce(&Rights) -> bool) -> Rights {
        match caller.rights(&self.manifest.snapshot()) {
            rights if rights.is_unlimited() || is_enough(&rights) => rights,
            _ => caller.rights(&*self.head().await),
        }
    }

    pub(crate) async fn check(&self, caller: &Caller, operation: Operation, on: Resource<'_>) -> Result<(), Denied> {
        self.rights(caller, |rights| rights.may(operation, on)).await.check(operation, on)
    }

    /// Resolves once the caller's user has been deleted.
    pub(crate) async fn revoked(&self, caller: &Caller) {
        let Some(login) = &caller.login else { return std::future::pending().await };
        let _ = self.changes.subscribe().wait_for(|()| login.find(&self.manifest.snapshot()).is_none()).await;
    }

    /// For SASL's PLAIN and HTTP's Basic.
    pub(crate) async fn check_password(&self, from: IpAddr, name: &str, password: &[u8]) -> Result<Login, LoginError> {
        let began_at = Instant::now();
        let digest = |verifier: &Verifier| scram::sign(Mechanism::Sha256, &verifier.server_key, password);
        let is_known = |user: &&User| self.known.lock().get(name) == user.verifiers.first().map(digest).as_ref();
        if self.throttle.is_shut(from, name) {
            return self.turn_away(began_at).await;
        }
        let mut login = self.manifest.snapshot().access().user(name).filter(is_known).map(Login::of);
        if login.is_none() {
            let head = self.head().await;
            let user = head.access().user(name);
            let decoy = || scram::decoy(Mechanism::Sha256, name, head.access().pepper());
            let verifier = user.and_then(|user| user.verifiers.first().cloned()).unwrap_or_else(decoy);
            let (turn, tried, given) =
                (self.salting.clone().acquire_owned().await, verifier.clone(), password.to_vec());
            if self.manifest.host().offload(move || (scram::matches(&tried, &given), turn).0).await {
                login = user.map(Login::of);
                let mut known = self.known.lock();
                known.retain(|name, _| head.access().user(name).is_some());
                known.insert(name.to_owned(), digest(&verifier));
            }
        }
        self.pronounce(from, name, login, began_at).await
    }

    /// Gives a verdict in its turn. A good one waits too, or a guesser would need only to see that it was kept waiting.
    async fn pronounce(
        &self,
        from: IpAddr,
        name: &str,
        login: Option<Login>,
        began_at: Instant,
    ) -> Result<Login, LoginError> {
        let Some(mut turn) = self.throttle.turn(from, name, login.is_some()) else {
            return self.turn_away(began_at).await;
        };
        if login.is_none() {
            self.counts.lock().failed += 1;
            turn = turn.max(began_at + FAILURE_DELAY);
            // A name that is nobody's may be a password in the wrong field.
            match self.manifest.snapshot().access().user(name) {
                Some(_) => tracing::warn!("a login from {from} failed: the password of {name:?} was wrong"),
                None => tracing::warn!("a login from {from} failed: it named no user that exists"),
            }
        }
        if turn > Instant::now() {
            sleep_until(turn).await;
        }
        login.ok_or(LoginError::Wrong)
    }

    async fn turn_away(&self, began_at: Instant) -> Result<Login, LoginError> {
        self.counts.lock().throttled += 1;
        sleep_until(began_at + FAILURE_DELAY).await;
        Err(LoginError::Throttled)
    }

    async fn head(&self) -> Arc<State> {
        let _ = timeout(HEAD_PATIENCE, self.manifest.sync()).await;
        self.manifest.snapshot()
    }
}
