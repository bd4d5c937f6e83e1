//! Logins and TLS, for every door.
//!
//! Invariant: until a login has succeeded, nothing that a caller is told, or the time that it takes, says whether the
//! user exists.

pub(crate) mod audit;
pub(crate) mod sasl;
mod throttle;
mod tls;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_admin::scram;
use siltlog_manifest::{Arrival, Manifest};
use siltlog_metadata::State;
use siltlog_metadata::access::{Login, Mechanism, Principal, Verifier};
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{Instant, sleep_until, timeout_at};

use self::throttle::{Attempt, Throttle};
pub use self::tls::Tls;
pub(crate) use self::tls::{PROVIDER, Socket};

/// Checks logins.
pub struct Authenticator {
    manifest: Manifest,
    needs_login: bool,
    throttle: Throttle,
    /// Each user's last good password, as a digest with its verifier. HTTP brings a password with every request.
    known: Mutex<HashMap<String, Vec<u8>>>,
    /// Turns at salting a password, so that strangers cannot take every core.
    salting: Semaphore,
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
    #[error("too many logins from this address, or for this user from it, have failed lately")]
    Throttled,
    #[error("the login cannot be checked, since the store does not answer")]
    Unconfirmed,
    #[error("the login is malformed: {0}")]
    Malformed(&'static str),
}

/// It has been logged and counted, and may be told from `due_at` on.
struct Verdict {
    outcome: Result<Login, LoginError>,
    due_at: Instant,
}

/// For a stranger to get through TLS and the login.
pub(crate) const LOGIN_TIMEOUT: Duration = Duration::from_secs(15);
/// A slow store must not keep out those who are already known.
const HEAD_TIMEOUT: Duration = Duration::from_secs(2);
/// Longer than any verdict takes.
const FAILURE_DELAY: Duration = Duration::from_millis(250);

impl Authenticator {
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
        let (salting, throttle) = (Semaphore::new(cores.div_ceil(2)), Throttle::new(manifest.host()));
        Self { manifest, needs_login, throttle, known: Mutex::default(), salting, changes, counts: Mutex::default() }
    }

    pub(crate) fn needs_login(&self) -> bool {
        self.needs_login
    }

    pub(crate) fn logins(&self) -> Logins {
        *self.counts.lock()
    }

    /// Resolves once the caller's user has been deleted.
    pub(crate) async fn revoked(&self, caller: &Principal) {
        let Some(login) = &caller.login else { return std::future::pending().await };
        let _ = self.changes.subscribe().wait_for(|()| login.find(&self.manifest.snapshot()).is_none()).await;
    }

    /// For SASL's PLAIN and HTTP's Basic.
    ///
    /// A known password is answered sooner than a wrong one. So an address has one checked at a time, and to the end even
    /// if its caller hangs up; otherwise guesses would cost nothing.
    pub(crate) async fn check_password(
        self: &Arc<Self>,
        from: IpAddr,
        name: &str,
        password: &[u8],
    ) -> Result<Login, LoginError> {
        let (began_at, arrival) = (Instant::now(), self.manifest.arrival());
        let has_failed =
            || self.throttle.has_failed(from, &password_verifier(&self.manifest.snapshot(), name), password);
        if has_failed() {
            // It may have become the user's password since.
            let failure = self.confirm(arrival, began_at).await;
            if has_failed() {
                // In the queue, so that being answered outside it does not tell a guesser what others have tried.
                drop(self.throttle.queue(from).await);
                return self.judge(from, name, Attempt::RepeatedPassword, Err(failure), began_at).tell().await;
            }
        }
        let place = self.throttle.queue(from).await;
        let verdict = if self.throttle.is_shut(from, name) {
            drop(place);
            self.turn_away(from, began_at)
        } else if let Some(login) = self.recall(name, password) {
            drop(place);
            self.judge(from, name, Attempt::Password, Ok(login), began_at)
        } else {
            let (gate, name, password) = (self.clone(), name.to_owned(), password.to_vec());
            let (sender, verdict) = oneshot::channel();
            self.manifest.host().spawn(async move {
                let _ = sender.send(gate.check_unknown_password(from, &name, password, arrival, began_at).await);
                drop(place);
            });
            verdict.await.map_err(|_| LoginError::Unconfirmed)?
        };
        verdict.tell().await
    }

    async fn check_unknown_password(
        &self,
        from: IpAddr,
        name: &str,
        password: Vec<u8>,
        arrival: Arrival,
        began_at: Instant,
    ) -> Verdict {
        let failure = self.confirm(arrival, began_at).await;
        let state = self.manifest.snapshot();
        let verifier = password_verifier(&state, name);
        // A program's threads all send the same password, and this one may have waited behind another.
        if self.throttle.has_failed(from, &verifier, &password) {
            return self.judge(from, name, Attempt::RepeatedPassword, Err(failure), began_at);
        }
        let outcome = self.salt(&state, name, verifier.clone(), password.clone()).await.ok_or(failure);
        let verdict = self.judge(from, name, Attempt::Password, outcome, began_at);
        // A guess that has cost nothing, because it was not judged, must not be answered for nothing later.
        if verdict.outcome.as_ref().is_err_and(|error| *error != LoginError::Throttled) {
            self.throttle.note_failed(from, &verifier, &password);
        }
        verdict
    }

    fn recall(&self, name: &str, password: &[u8]) -> Option<Login> {
        let state = self.manifest.snapshot();
        let user = state.access().user(name)?;
        let given = digest(user.verifiers.first()?, password);
        (self.known.lock().get(name) == Some(&given)).then(|| Login::of(user))
    }

    async fn salt(&self, state: &State, name: &str, verifier: Verifier, password: Vec<u8>) -> Option<Login> {
        let _turn = self.salting.acquire().await;
        let check = move || scram::matches_password(&verifier, &password).then(|| digest(&verifier, &password));
        let good = self.manifest.host().offload(check).await?;
        let mut known = self.known.lock();
        known.retain(|name, _| state.access().user(name).is_some());
        known.insert(name.to_owned(), good);
        state.access().user(name).map(Login::of)
    }

    /// A good one waits for its turn too, or a guesser would need only to see that it was kept waiting.
    fn judge(
        &self,
        from: IpAddr,
        name: &str,
        attempt: Attempt<'_>,
        outcome: Result<Login, LoginError>,
        began_at: Instant,
    ) -> Verdict {
        let Some(mut due_at) = self.throttle.turn(from, name, attempt, outcome.is_ok()) else {
            return self.turn_away(from, began_at);
        };
        if outcome.is_err() {
            self.counts.lock().failed += 1;
            due_at = due_at.max(began_at + FAILURE_DELAY);
            // A name that is nobody's may be a password in the wrong field.
            let line = match self.manifest.snapshot().access().user(name) {
                _ if matches!(outcome, Err(LoginError::Unconfirmed)) => {
                    format!("a login from {from} failed, but may be new: the store does not answer")
                }
                Some(_) => format!("a login from {from} failed: the password of {name:?} was wrong"),
                None => format!("a login from {from} failed: it named no user that exists"),
            };
            // Nothing limits how often a password is repeated.
            if attempt == Attempt::RepeatedPassword { audit::warn(line) } else { tracing::warn!("{line}") }
        }
        Verdict { outcome, due_at }
    }

    fn turn_away(&self, from: IpAddr, began_at: Instant) -> Verdict {
        audit::warn(format!("logins from {from} are being turned away, right or wrong, after too many that failed"));
        self.counts.lock().throttled += 1;
        Verdict { outcome: Err(LoginError::Throttled), due_at: began_at + FAILURE_DELAY }
    }

    /// Reads the head, and gives what a login that fails on the state that follows is to be told.
    async fn confirm(&self, arrival: Arrival, began_at: Instant) -> LoginError {
        match timeout_at(began_at + HEAD_TIMEOUT, self.manifest.sync_since(arrival)).await {
            Ok(Ok(_)) => LoginError::Wrong,
            _ => LoginError::Unconfirmed,
        }
    }
}

impl Verdict {
    async fn tell(self) -> Result<Login, LoginError> {
        if self.due_at > Instant::now() {
            sleep_until(self.due_at).await;
        }
        self.outcome
    }
}

/// The one that PLAIN and Basic go by, which is the one that was set last.
fn password_verifier(state: &State, name: &str) -> Verifier {
    let decoy = || scram::decoy_verifier(Mechanism::Sha256, name, state.access().pepper());
    state.access().user(name).and_then(|user| user.verifiers.first().cloned()).unwrap_or_else(decoy)
}

fn digest(verifier: &Verifier, password: &[u8]) -> Vec<u8> {
    scram::sign(Mechanism::Sha256, &verifier.server_key, password)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use futures_util::future::{join_all, try_join_all};
    use siltlog_admin::{Admin, TopicDefaults, UserEdit};
    use siltlog_manifest::ManifestOptions;
    use siltlog_store::Access;
    use siltlog_store::faulty::Bucket;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_guess_counts_even_if_the_guesser_hangs_up_and_a_crowd_with_the_password_all_get_in() {
        let store = Bucket::default().client(1).store;
        let manifest = Manifest::open(store, ManifestOptions::new(Access::Create)).await.unwrap();
        let ann = UserEdit { verifiers: scram::verifiers(b"right", manifest.host()), ..UserEdit::default() };
        Admin::new(manifest.clone(), TopicDefaults::default(), HEAD_TIMEOUT).edit_user("ann", ann).await.unwrap();
        let (gate, from) = (Arc::new(Authenticator::start(manifest, true)), IpAddr::from([10, 0, 0, 1]));
        let log_in = |password| gate.check_password(from, "ann", password);
        try_join_all((0..100).map(|_| log_in(b"right"))).await.unwrap();

        assert_eq!(log_in(b"guess").now_or_never(), None);
        assert_eq!(log_in(b"right").now_or_never(), None, "it waits behind the guess");
        log_in(b"right").await.unwrap();
        assert_eq!(gate.logins().failed, 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_repeated_password_is_no_new_guess_and_works_once_it_is_right() {
        let (bucket, options) = (Bucket::default(), ManifestOptions::new(Access::Create));
        let elsewhere = Manifest::open(bucket.client(1).store, options).await.unwrap();
        let admin = Admin::new(elsewhere.clone(), TopicDefaults::default(), HEAD_TIMEOUT);
        let edit =
            |password| UserEdit { verifiers: scram::verifiers(password, elsewhere.host()), ..UserEdit::default() };
        admin.edit_user("ann", edit(b"right")).await.unwrap();
        let manifest = Manifest::open(bucket.client(2).store, options).await.unwrap();
        let (gate, from) = (Arc::new(Authenticator::start(manifest, true)), IpAddr::from([10, 0, 0, 1]));
        gate.check_password(from, "ann", b"right").await.unwrap();

        for name in ["ann", "nobody", "ann"] {
            let outcomes = join_all((0..200).map(|_| gate.check_password(from, name, b"other"))).await;
            assert!(outcomes.iter().all(|outcome| *outcome == Err(LoginError::Wrong)));
        }
        assert!(matches!(gate.check_password(from, "ann", b"right").now_or_never(), Some(Ok(_))));
        admin.edit_user("ann", edit(b"other")).await.unwrap();
        gate.check_password(from, "ann", b"other").await.unwrap();
    }
}
