//! Checks logins against the users in the state, and decides when each client may be told the result.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_admin::scram;
use siltlog_manifest::{Manifest, PollMark};
use siltlog_metadata::State;
use siltlog_metadata::access::{Login, Mechanism, Principal, Verifier};
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::throttle::{Attempt, Throttle};
use super::{audit, token};

/// Checks the logins of all of a node's listeners, so that they share one throttle.
pub struct Authenticator {
    pub(super) manifest: Manifest,
    needs_login: bool,
    throttle: Throttle,
    /// A digest of each user's last good password, keyed with the user's verifier. HTTP brings a password with every
    /// request, and salting it each time would be slow.
    good_passwords: Mutex<HashMap<String, Vec<u8>>>,
    /// Limits the passwords that are being salted at once, so that clients who have not logged in cannot take every
    /// core.
    hashing_permits: Semaphore,
    /// Signals each change of users or ACLs, so that open connections are not woken by every commit.
    access_changes: watch::Sender<()>,
    counts: Mutex<LoginCounts>,
}

/// The logins that have not succeeded since the node started.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct LoginCounts {
    pub failed: u64,
    /// The logins that were refused, right or wrong, because too many had failed before them.
    pub throttled: u64,
}

/// Why a login did not succeed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(crate) enum LoginError {
    #[error("the user's name or the password is wrong")]
    Wrong,
    #[error("the token is missing, wrong or expired, or its user's password has changed")]
    WrongToken,
    #[error("too many logins from this address, or for this user from it, have failed recently")]
    Throttled,
    #[error("the login cannot be checked, since the store does not answer")]
    Unconfirmed,
    #[error("the login is malformed: {0}")]
    Malformed(&'static str),
}

/// The outcome of a login, which has been logged and counted. The client must not learn it before `deliver_at`.
pub(super) struct LoginResult {
    outcome: Result<Login, LoginError>,
    deliver_at: Instant,
}

/// How long a new connection may take to get through the TLS handshake and the login.
pub(crate) const LOGIN_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a login waits for the head. A slow store must not keep out the users that this node already knows.
const HEAD_TIMEOUT: Duration = Duration::from_secs(2);
/// No failure is reported sooner than this. It is longer than any check takes, so the delay says nothing about the
/// user.
const FAILURE_DELAY: Duration = Duration::from_millis(250);

impl Authenticator {
    /// `needs_login` is true if the node runs with `--auth`.
    pub fn start(manifest: Manifest, needs_login: bool) -> Self {
        let (access_changes, mut states) = (watch::Sender::new(()), manifest.subscribe());
        let (sender, mut revision) = (access_changes.clone(), manifest.snapshot().access().revision());
        if needs_login {
            manifest.host().spawn(async move {
                while let Ok(state) = states.wait_for(|state| state.access().revision() != revision).await {
                    revision = state.access().revision();
                    sender.send_replace(());
                }
            });
        }
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let (hashing_permits, throttle) = (Semaphore::new(cores.div_ceil(2)), Throttle::new(manifest.host()));
        Self {
            manifest,
            needs_login,
            throttle,
            good_passwords: Mutex::default(),
            hashing_permits,
            access_changes,
            counts: Mutex::default(),
        }
    }

    pub(crate) fn needs_login(&self) -> bool {
        self.needs_login
    }

    pub(crate) fn login_counts(&self) -> LoginCounts {
        *self.counts.lock()
    }

    /// Resolves once the principal's user has been deleted. It never resolves for an anonymous principal.
    pub(crate) async fn revoked(&self, principal: &Principal) {
        let Some(login) = &principal.login else { return std::future::pending().await };
        let _ = self.access_changes.subscribe().wait_for(|()| login.find(&self.manifest.snapshot()).is_none()).await;
    }

    /// Checks a password that was sent as it is, by SASL's PLAIN or HTTP's Basic.
    ///
    /// A cached password is answered sooner than a wrong one. So each address has one password checked at a time, and
    /// the check runs to its end even if the client hangs up. Otherwise guesses would cost nothing.
    pub(crate) async fn check_password(
        self: &Arc<Self>,
        from: IpAddr,
        name: &str,
        password: &[u8],
    ) -> Result<Login, LoginError> {
        let (began_at, arrival) = (Instant::now(), self.manifest.poll_mark());
        let has_failed =
            || self.throttle.has_failed(from, &password_verifier(&self.manifest.snapshot(), name), password);
        if has_failed() {
            // The password may have become the user's since it failed, so it is looked up again at the head.
            let failure = self.read_head(arrival, began_at).await;
            if has_failed() {
                // A repeat also waits for the address's lock. A quicker answer would tell a guesser which passwords
                // others have tried.
                drop(self.throttle.lock_address(from).await);
                return self
                    .record_attempt(from, name, Attempt::RepeatedPassword, Err(failure), began_at)
                    .deliver()
                    .await;
            }
        }
        let address_lock = self.throttle.lock_address(from).await;
        let result = if self.throttle.is_blocked(from, name) {
            drop(address_lock);
            self.refuse_throttled(from, began_at)
        } else if let Some(login) = self.check_cached_password(name, password) {
            drop(address_lock);
            self.record_attempt(from, name, Attempt::Password, Ok(login), began_at)
        } else {
            let (authenticator, name, password) = (self.clone(), name.to_owned(), password.to_vec());
            let (sender, result) = oneshot::channel();
            self.manifest.host().spawn(async move {
                let _ =
                    sender.send(authenticator.check_uncached_password(from, &name, password, arrival, began_at).await);
                drop(address_lock);
            });
            result.await.map_err(|_| LoginError::Unconfirmed)?
        };
        result.deliver().await
    }

    /// Makes a token for a login that was checked after the state `before`. Returns `None` if the user has changed
    /// since that state.
    pub(crate) fn issue_token(&self, login: &Login, before: &State) -> Option<String> {
        let user = login.find(before).filter(|user| login.find(&self.manifest.snapshot()) == Some(user))?;
        Some(token::issue(before, user, self.manifest.host().now_ms()))
    }

    /// Checks a bearer token. It cannot be guessed, so failures are not throttled.
    pub(crate) async fn check_token(&self, from: IpAddr, given: &str) -> Result<Login, LoginError> {
        let (began_at, arrival) = (Instant::now(), self.manifest.poll_mark());
        let verify = || token::verify(&self.manifest.snapshot(), given, self.manifest.host().now_ms());
        if let Some(login) = verify() {
            return Ok(login);
        }
        // Another node may have issued it for a user or a password that this node has not seen yet.
        let is_confirmed = self.read_head(arrival, began_at).await == LoginError::Wrong;
        if let Some(login) = verify() {
            return Ok(login);
        }
        self.counts.lock().failed += 1;
        audit::warn(format!("a login from {from} failed: its token was not valid"));
        sleep_until(began_at + FAILURE_DELAY).await;
        Err(if is_confirmed { LoginError::WrongToken } else { LoginError::Unconfirmed })
    }

    /// Checks a password against the user's verifier at the head. The caller holds the address's lock.
    async fn check_uncached_password(
        &self,
        from: IpAddr,
        name: &str,
        password: Vec<u8>,
        arrival: PollMark,
        began_at: Instant,
    ) -> LoginResult {
        let failure = self.read_head(arrival, began_at).await;
        let state = self.manifest.snapshot();
        let verifier = password_verifier(&state, name);
        // A program's threads all send the same password, and this one may have waited behind another.
        if self.throttle.has_failed(from, &verifier, &password) {
            return self.record_attempt(from, name, Attempt::RepeatedPassword, Err(failure), began_at);
        }
        let outcome = self.verify_password(&state, name, verifier.clone(), password.clone()).await.ok_or(failure);
        let result = self.record_attempt(from, name, Attempt::Password, outcome, began_at);
        // A throttled guess has added no debt. If it were remembered, repeating it later would get it answered for
        // free.
        if result.outcome.as_ref().is_err_and(|error| *error != LoginError::Throttled) {
            self.throttle.record_failed(from, &verifier, &password);
        }
        result
    }

    /// Returns the login if `password` is the one that last passed for this user, and the verifier has not changed
    /// since.
    fn check_cached_password(&self, name: &str, password: &[u8]) -> Option<Login> {
        let state = self.manifest.snapshot();
        let user = state.access().user(name)?;
        let given = digest(user.verifiers.first()?, password);
        (self.good_passwords.lock().get(name) == Some(&given)).then(|| Login::of(user))
    }

    /// Salts `password` on another thread. If it matches the verifier, caches it and returns the login.
    async fn verify_password(&self, state: &State, name: &str, verifier: Verifier, password: Vec<u8>) -> Option<Login> {
        let _permit = self.hashing_permits.acquire().await;
        let check = move || scram::matches_password(&verifier, &password).then(|| digest(&verifier, &password));
        let password_digest = self.manifest.host().offload(check).await?;
        let mut good_passwords = self.good_passwords.lock();
        good_passwords.retain(|name, _| state.access().user(name).is_some());
        good_passwords.insert(name.to_owned(), password_digest);
        state.access().user(name).map(Login::of)
    }

    /// Reports an attempt to the throttle, and logs and counts it if it failed. A success is delayed as much as the
    /// throttle asks too, or a guesser would need only to see that it was kept waiting.
    pub(super) fn record_attempt(
        &self,
        from: IpAddr,
        name: &str,
        attempt: Attempt<'_>,
        outcome: Result<Login, LoginError>,
        began_at: Instant,
    ) -> LoginResult {
        let Some(mut deliver_at) = self.throttle.admit(from, name, attempt, outcome.is_ok()) else {
            return self.refuse_throttled(from, began_at);
        };
        if outcome.is_err() {
            self.counts.lock().failed += 1;
            deliver_at = deliver_at.max(began_at + FAILURE_DELAY);
            // A name that is no user's is not logged, because it may be a password in the wrong field.
            let line = match self.manifest.snapshot().access().user(name) {
                _ if matches!(outcome, Err(LoginError::Unconfirmed)) => {
                    format!("a login from {from} failed, but may be new: the store does not answer")
                }
                Some(_) => format!("a login from {from} failed: the password of {name:?} was wrong"),
                None => format!("a login from {from} failed: it named no user that exists"),
            };
            // Nothing limits how often a password is repeated, so those lines go through the audit log's filter.
            if attempt == Attempt::RepeatedPassword { audit::warn(line) } else { tracing::warn!("{line}") }
        }
        LoginResult { outcome, deliver_at }
    }

    fn refuse_throttled(&self, from: IpAddr, began_at: Instant) -> LoginResult {
        audit::warn(format!("logins from {from} are being turned away, right or wrong, after too many that failed"));
        self.counts.lock().throttled += 1;
        LoginResult { outcome: Err(LoginError::Throttled), deliver_at: began_at + FAILURE_DELAY }
    }

    /// Reads the head. Returns the error for a login that then fails: it is wrong for certain only if the head could be
    /// read.
    pub(super) async fn read_head(&self, arrival: PollMark, began_at: Instant) -> LoginError {
        match timeout_at(began_at + HEAD_TIMEOUT, self.manifest.sync_since(arrival)).await {
            Ok(Ok(_)) => LoginError::Wrong,
            _ => LoginError::Unconfirmed,
        }
    }
}

impl LoginResult {
    /// Waits until the client may learn the outcome, and returns it.
    pub async fn deliver(self) -> Result<Login, LoginError> {
        if self.deliver_at > Instant::now() {
            sleep_until(self.deliver_at).await;
        }
        self.outcome
    }
}

/// The verifier that PLAIN and Basic passwords are checked against, which is the one that was set last. A user that
/// does not exist gets a decoy, so that the check takes as long.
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
        let (authenticator, from) = (Arc::new(Authenticator::start(manifest, true)), IpAddr::from([10, 0, 0, 1]));
        let log_in = |password| authenticator.check_password(from, "ann", password);
        try_join_all((0..100).map(|_| log_in(b"right"))).await.unwrap();

        assert_eq!(log_in(b"guess").now_or_never(), None);
        assert_eq!(log_in(b"right").now_or_never(), None, "it waits behind the guess");
        log_in(b"right").await.unwrap();
        assert_eq!(authenticator.login_counts().failed, 1);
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
        let (authenticator, from) = (Arc::new(Authenticator::start(manifest, true)), IpAddr::from([10, 0, 0, 1]));
        authenticator.check_password(from, "ann", b"right").await.unwrap();

        for name in ["ann", "nobody", "ann"] {
            let outcomes = join_all((0..200).map(|_| authenticator.check_password(from, name, b"other"))).await;
            assert!(outcomes.iter().all(|outcome| *outcome == Err(LoginError::Wrong)));
        }
        assert!(matches!(authenticator.check_password(from, "ann", b"right").now_or_never(), Some(Ok(_))));
        admin.edit_user("ann", edit(b"other")).await.unwrap();
        authenticator.check_password(from, "ann", b"other").await.unwrap();
    }
}
