//! Slows the guessing of passwords, over any number of connections.
//!
//! Each failure adds some time to two debts: a little to its address's, and more to that of the user at that address.
//! Debts are paid off as time passes. The result of a login, right or wrong, is held back until both debts are small.
//!
//! Clients that keep trying an old password must not run up those debts. A password that is sent as it is can be
//! recognised when it comes again, and is no new guess. A SCRAM proof differs every time, so there the answer to a
//! repeated failure is delayed, which slows a client that waits for it.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, DefaultHasher};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_admin::scram;
use siltlog_metadata::access::{Mechanism, Verifier};
use siltlog_store::Host;
use tokio::sync::OwnedMutexGuard;
use tokio::time::Instant;

/// The debts and recent failures of all clients.
pub(super) struct Throttle {
    /// A random key for the hashes, so that nobody can choose which addresses or names collide.
    salt: u128,
    /// When each debt will be paid off. Keys that collide share an entry, so the table does not grow with the number of
    /// clients. It is empty until the first failure.
    paid_at: Mutex<Vec<Instant>>,
    address_locks: Vec<Arc<tokio::sync::Mutex<()>>>,
    /// Keyed digests of the passwords that have failed, each with its address and the verifier that it failed against.
    wrong_passwords: Mutex<HashSet<Vec<u8>>>,
    /// When each SCRAM client last failed, and how often it has failed recently. The key is the table index of its
    /// address, user and client id.
    failed_clients: Mutex<HashMap<usize, (Instant, usize)>>,
}

/// The kinds of login, as far as the throttle treats them differently.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Attempt<'a> {
    Password,
    /// A password that has failed before, from the same address and against the same verifier.
    RepeatedPassword,
    Scram {
        client_id: &'a str,
    },
}

const TABLE_SIZE: usize = 1 << 16;
const ADDRESS_LOCKS: usize = 256;
/// What a failure adds to the debt of its address, and to that of the user at that address. The next two constants have
/// the same order.
const FAILURE_COSTS: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(1)];
/// No login is delayed while the debts are within these.
const FREE_DEBT: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(15)];
/// Above these debts, a SCRAM client that has failed recently is refused. So any number of such clients leave room for
/// others.
const FREE_DEBT_AFTER_FAILURE: [Duration; 2] = [Duration::from_secs(4), Duration::from_secs(12)];
/// A login that would have to wait longer than this is refused.
const MAX_WAIT: Duration = Duration::from_secs(5);
/// The delays for a SCRAM client's successive failures. The longest is still within a login's timeout.
const SCRAM_DELAYS: [Duration; 4] =
    [Duration::ZERO, Duration::from_secs(1), Duration::from_secs(4), Duration::from_secs(10)];
/// How long a SCRAM client's failure counts as recent.
const FAILURE_MEMORY: Duration = Duration::from_secs(60);

impl Throttle {
    pub fn new(host: &Host) -> Self {
        Self {
            salt: host.random(),
            paid_at: Mutex::default(),
            address_locks: (0..ADDRESS_LOCKS).map(|_| Arc::default()).collect(),
            wrong_passwords: Mutex::default(),
            failed_clients: Mutex::default(),
        }
    }

    /// Takes the lock that lets an address have one password checked at a time. Addresses may share a lock.
    pub async fn lock_address(&self, from: IpAddr) -> OwnedMutexGuard<()> {
        self.address_locks[self.index_of(from, &[]) % ADDRESS_LOCKS].clone().lock_owned().await
    }

    /// Whether a password for `user` from this address would be refused, right or wrong. It adds no debt.
    pub fn is_blocked(&self, from: IpAddr, user: &str) -> bool {
        self.admit(from, user, Attempt::Password, true).is_none()
    }

    /// Records an attempt, and returns when the client may be told its result. Returns `None` if the client must not be
    /// told at all. Whether it returns `None` never depends on `is_good`.
    pub fn admit(&self, from: IpAddr, user: &str, attempt: Attempt<'_>, is_good: bool) -> Option<Instant> {
        let indexes = [self.index_of(from, &[]), self.index_of(from, &[user])];
        let (mut paid_at, mut failed_clients, now) = (self.paid_at.lock(), self.failed_clients.lock(), Instant::now());
        let debts = indexes.map(|index| paid_at.get(index).map_or(Duration::ZERO, |at| *at - now));
        let excess = |free: [Duration; 2]| debts[0].saturating_sub(free[0]).max(debts[1].saturating_sub(free[1]));
        let client = match attempt {
            Attempt::Scram { client_id } => Some(self.index_of(from, &[user, client_id])),
            Attempt::Password | Attempt::RepeatedPassword => None,
        };
        let failed = client.and_then(|client| failed_clients.get(&client));
        let failures = failed.filter(|(at, _)| now < *at + FAILURE_MEMORY).map_or(0, |(_, count)| *count);
        let mut wait = excess(FREE_DEBT);
        if wait > MAX_WAIT || (failures > 0 && !excess(FREE_DEBT_AFTER_FAILURE).is_zero()) {
            // The failure is kept recent, or the refused clients would be forgotten and all come back as new ones.
            if let Some(client) = client.filter(|_| failures > 0) {
                failed_clients.insert(client, (now, failures));
            }
            return None;
        }
        if !is_good && attempt != Attempt::RepeatedPassword {
            paid_at.resize(TABLE_SIZE, now);
            indexes
                .into_iter()
                .zip(FAILURE_COSTS)
                .for_each(|(index, cost)| paid_at[index] = paid_at[index].max(now) + cost);
            if let Some(client) = client {
                failed_clients.insert(client, (now, (failures + 1).min(SCRAM_DELAYS.len() - 1)));
                // The delay grows with the debt too, which slows a program that takes a new client id for each try.
                wait = wait.max(debts[1].clamp(SCRAM_DELAYS[failures], SCRAM_DELAYS[SCRAM_DELAYS.len() - 1]));
            }
        }
        Some(now + wait)
    }

    /// Whether this password has already failed from this address against this verifier.
    pub fn has_failed(&self, from: IpAddr, verifier: &Verifier, password: &[u8]) -> bool {
        self.wrong_passwords.lock().contains(&self.digest(from, verifier, password))
    }

    pub fn record_failed(&self, from: IpAddr, verifier: &Verifier, password: &[u8]) {
        let mut wrong_passwords = self.wrong_passwords.lock();
        if wrong_passwords.len() >= TABLE_SIZE {
            wrong_passwords.clear();
        }
        wrong_passwords.insert(self.digest(from, verifier, password));
    }

    fn digest(&self, from: IpAddr, verifier: &Verifier, password: &[u8]) -> Vec<u8> {
        let address = self.index_of(from, &[]).to_be_bytes();
        let key = [&self.salt.to_be_bytes()[..], &address, &verifier.stored_key, &verifier.salt].concat();
        scram::sign(Mechanism::Sha256, &key, password)
    }

    /// Hashes an address, and any names that go with it, to an index below [`TABLE_SIZE`].
    fn index_of(&self, from: IpAddr, names: &[&str]) -> usize {
        // One machine usually has a whole IPv6 /64, so that counts as one address.
        let network = if let IpAddr::V6(address) = from { Some(address.to_bits() >> 64) } else { None };
        let key = (network, from.is_ipv4().then_some(from), names);
        std::hash::BuildHasherDefault::<DefaultHasher>::new().hash_one((self.salt, key)) as usize % TABLE_SIZE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn guesses_are_admitted_at_a_steady_pace_and_others_are_not_held_up() {
        let (here, there) = ("2001:db8::1".parse().unwrap(), "10.0.0.2".parse().unwrap());
        for (is_spraying, max_admitted) in [(false, 81), (true, 1401)] {
            let (throttle, mut admitted) = (Throttle::new(&Host::simulated(1, || 0)), 0);
            for attempt in 0..6000u128 {
                let user = if is_spraying { attempt.to_string() } else { "ann".into() };
                let from = IpAddr::V6((0x2001_0db8 << 96 | attempt).into());
                admitted += usize::from(throttle.admit(from, &user, Attempt::Password, false).is_some());
                tokio::time::advance(Duration::from_millis(10)).await;
            }
            assert!((max_admitted - 5..=max_admitted).contains(&admitted), "{admitted}");
            assert_eq!(throttle.admit(there, "ann", Attempt::Password, true), Some(Instant::now()));
            assert_eq!(throttle.admit(here, "bob", Attempt::Password, true) == Some(Instant::now()), !is_spraying);
            tokio::time::advance(FREE_DEBT[1] + MAX_WAIT).await;
            assert_eq!(throttle.admit(here, "ann", Attempt::Password, true), Some(Instant::now()));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_guesser_by_scram_gains_nothing_by_hanging_up_or_by_changing_its_client_id() {
        let from = IpAddr::from([10, 0, 0, 1]);
        for client_ids in [1, 6000] {
            let (throttle, mut admitted) = (Throttle::new(&Host::simulated(1, || 0)), 0);
            for attempt in 0..6000 {
                let client_id = &(attempt % client_ids).to_string();
                admitted += usize::from(throttle.admit(from, "ann", Attempt::Scram { client_id }, false).is_some());
                tokio::time::advance(Duration::from_millis(10)).await;
            }
            assert!(admitted <= 81, "{admitted}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn scram_clients_that_keep_failing_hold_up_no_right_login() {
        let (from, stale) = (IpAddr::from([10, 0, 0, 1]), Attempt::Scram { client_id: "rdkafka" });
        let others = [Attempt::Password, Attempt::Scram { client_id: "another" }];
        // A few failing clients leave room even for a client that cannot be told apart from them.
        for (count, right) in [(3, &[stale, others[0], others[1]][..]), (10, &[stale]), (1000, &others)] {
            let throttle = Throttle::new(&Host::simulated(1, || 0));
            let mut answered_at = vec![Instant::now(); count];
            for _ in 0..3000 {
                let now = Instant::now();
                for at in answered_at.iter_mut().filter(|at| **at <= now) {
                    *at =
                        throttle.admit(from, "ann", stale, false).unwrap_or(now).max(now + Duration::from_millis(250));
                }
                for attempt in right {
                    assert_eq!(throttle.admit(from, "ann", *attempt, true), Some(now), "{attempt:?} beside {count}");
                }
                tokio::time::advance(Duration::from_millis(50)).await;
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn failing_scram_clients_with_a_new_client_id_each_time_hold_up_no_right_login() {
        let (from, throttle) = (IpAddr::from([10, 0, 0, 1]), Throttle::new(&Host::simulated(1, || 0)));
        let mut answered_at = [Instant::now(); 8];
        for step in 0..3000 {
            let now = Instant::now();
            for (client, at) in answered_at.iter_mut().enumerate().filter(|(_, at)| **at <= now) {
                let client_id = &format!("consumer-{client}-{step}");
                *at = throttle.admit(from, "ann", Attempt::Scram { client_id }, false).unwrap();
            }
            assert_eq!(throttle.admit(from, "ann", Attempt::Password, true), Some(now));
            tokio::time::advance(Duration::from_millis(50)).await;
        }
    }
}
