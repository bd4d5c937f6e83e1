//! Slows the guessing of passwords, over any number of connections. Each failure puts its address in debt of some time,
//! and more of it for the user that it named. A verdict, right or wrong, waits until the debt is small.
//!
//! Clients that keep trying an old password must not run up that debt. A password that is sent as it is can be recognised
//! when it comes again, and is no new guess. A SCRAM proof differs every time, so there the answer to a repeated failure
//! is held back, which slows a client that waits for it.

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

pub(super) struct Throttle {
    salt: u128,
    /// When each debt is paid. Keys that collide share one, so a crowd of strangers takes no more memory.
    paid_at: Mutex<Vec<Instant>>,
    queues: Vec<Arc<tokio::sync::Mutex<()>>>,
    /// Keyed digests of the passwords that have failed, each with its address and the verifier that it failed against.
    wrong_passwords: Mutex<HashSet<Vec<u8>>>,
    /// By the slot of an address, user and client id: when its SCRAM login last failed, and how often it has lately.
    failed_clients: Mutex<HashMap<usize, (Instant, usize)>>,
}

/// What kind of login is to be judged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Attempt<'a> {
    Password,
    /// One that has failed before, from the same address and against the same verifier.
    RepeatedPassword,
    Scram {
        client_id: &'a str,
    },
}

const SLOTS: usize = 1 << 16;
const QUEUES: usize = 256;
/// For an address, and for a user at an address.
const COSTS: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(1)];
/// Up to this debt nobody waits.
const FREE: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(15)];
/// Above this debt a SCRAM client that has failed lately is not judged, so any number of them leave room for others.
const FREE_AFTER_FAILURE: [Duration; 2] = [Duration::from_secs(4), Duration::from_secs(12)];
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// How long the answers to a SCRAM client's failures in a row are held back. The last stays within a login's time limit.
const HOLDS: [Duration; 4] = [Duration::ZERO, Duration::from_secs(1), Duration::from_secs(4), Duration::from_secs(10)];
const FAILURE_MEMORY: Duration = Duration::from_secs(60);

impl Throttle {
    pub fn new(host: &Host) -> Self {
        Self {
            salt: host.random(),
            paid_at: Mutex::default(),
            queues: (0..QUEUES).map(|_| Arc::default()).collect(),
            wrong_passwords: Mutex::default(),
            failed_clients: Mutex::default(),
        }
    }

    /// Waits until no other caller from there holds one of these.
    pub async fn queue(&self, from: IpAddr) -> OwnedMutexGuard<()> {
        self.queues[self.slot(from, &[]) % QUEUES].clone().lock_owned().await
    }

    pub fn is_shut(&self, from: IpAddr, user: &str) -> bool {
        self.turn(from, user, Attempt::Password, true).is_none()
    }

    /// When the verdict may be given; `None` if it must not be given at all. Which of the two it is never depends on
    /// `is_good`.
    pub fn turn(&self, from: IpAddr, user: &str, attempt: Attempt<'_>, is_good: bool) -> Option<Instant> {
        let slots = [self.slot(from, &[]), self.slot(from, &[user])];
        let (mut paid_at, mut failed_clients, now) = (self.paid_at.lock(), self.failed_clients.lock(), Instant::now());
        let debts = slots.map(|slot| paid_at.get(slot).map_or(Duration::ZERO, |at| *at - now));
        let over = |free: [Duration; 2]| debts[0].saturating_sub(free[0]).max(debts[1].saturating_sub(free[1]));
        let client = match attempt {
            Attempt::Scram { client_id } => Some(self.slot(from, &[user, client_id])),
            Attempt::Password | Attempt::RepeatedPassword => None,
        };
        let failed = client.and_then(|client| failed_clients.get(&client));
        let failures = failed.filter(|(at, _)| now < *at + FAILURE_MEMORY).map_or(0, |(_, count)| *count);
        let mut wait = over(FREE);
        if wait > LONGEST_WAIT || (failures > 0 && !over(FREE_AFTER_FAILURE).is_zero()) {
            // Otherwise those that are turned away would be forgotten, and all come back as newcomers.
            if let Some(client) = client.filter(|_| failures > 0) {
                failed_clients.insert(client, (now, failures));
            }
            return None;
        }
        if !is_good && attempt != Attempt::RepeatedPassword {
            paid_at.resize(SLOTS, now);
            slots.into_iter().zip(COSTS).for_each(|(slot, cost)| paid_at[slot] = paid_at[slot].max(now) + cost);
            if let Some(client) = client {
                failed_clients.insert(client, (now, (failures + 1).min(HOLDS.len() - 1)));
                // The debt slows down a program too that takes a new client id for each try.
                wait = wait.max(debts[1].clamp(HOLDS[failures], HOLDS[HOLDS.len() - 1]));
            }
        }
        Some(now + wait)
    }

    pub fn has_failed(&self, from: IpAddr, verifier: &Verifier, password: &[u8]) -> bool {
        self.wrong_passwords.lock().contains(&self.digest(from, verifier, password))
    }

    pub fn note_failed(&self, from: IpAddr, verifier: &Verifier, password: &[u8]) {
        let mut wrong_passwords = self.wrong_passwords.lock();
        if wrong_passwords.len() >= SLOTS {
            wrong_passwords.clear();
        }
        wrong_passwords.insert(self.digest(from, verifier, password));
    }

    fn digest(&self, from: IpAddr, verifier: &Verifier, password: &[u8]) -> Vec<u8> {
        let address = self.slot(from, &[]).to_be_bytes();
        let key = [&self.salt.to_be_bytes()[..], &address, &verifier.stored_key, &verifier.salt].concat();
        scram::sign(Mechanism::Sha256, &key, password)
    }

    fn slot(&self, from: IpAddr, names: &[&str]) -> usize {
        // One machine usually has a whole /64.
        let network = if let IpAddr::V6(address) = from { Some(address.to_bits() >> 64) } else { None };
        let key = (network, from.is_ipv4().then_some(from), names);
        std::hash::BuildHasherDefault::<DefaultHasher>::new().hash_one((self.salt, key)) as usize % SLOTS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn guesses_are_judged_at_a_steady_pace_and_others_are_not_held_up() {
        let (here, there) = ("2001:db8::1".parse().unwrap(), "10.0.0.2".parse().unwrap());
        for (is_spraying, most) in [(false, 81), (true, 1401)] {
            let (throttle, mut judged) = (Throttle::new(&Host::simulated(1, || 0)), 0);
            for attempt in 0..6000u128 {
                let user = if is_spraying { attempt.to_string() } else { "ann".into() };
                let from = IpAddr::V6((0x2001_0db8 << 96 | attempt).into());
                judged += usize::from(throttle.turn(from, &user, Attempt::Password, false).is_some());
                tokio::time::advance(Duration::from_millis(10)).await;
            }
            assert!((most - 5..=most).contains(&judged), "{judged}");
            assert_eq!(throttle.turn(there, "ann", Attempt::Password, true), Some(Instant::now()));
            assert_eq!(throttle.turn(here, "bob", Attempt::Password, true) == Some(Instant::now()), !is_spraying);
            tokio::time::advance(FREE[1] + LONGEST_WAIT).await;
            assert_eq!(throttle.turn(here, "ann", Attempt::Password, true), Some(Instant::now()));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_guesser_by_scram_gains_nothing_by_hanging_up_or_by_changing_its_client_id() {
        let from = IpAddr::from([10, 0, 0, 1]);
        for client_ids in [1, 6000] {
            let (throttle, mut judged) = (Throttle::new(&Host::simulated(1, || 0)), 0);
            for attempt in 0..6000 {
                let client_id = &(attempt % client_ids).to_string();
                judged += usize::from(throttle.turn(from, "ann", Attempt::Scram { client_id }, false).is_some());
                tokio::time::advance(Duration::from_millis(10)).await;
            }
            assert!(judged <= 81, "{judged}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn scram_clients_that_keep_failing_hold_up_no_right_login() {
        let (from, stale) = (IpAddr::from([10, 0, 0, 1]), Attempt::Scram { client_id: "rdkafka" });
        let others = [Attempt::Password, Attempt::Scram { client_id: "another" }];
        // A few leave room even for a client that cannot be told from them.
        for (count, right) in [(3, &[stale, others[0], others[1]][..]), (10, &[stale]), (1000, &others)] {
            let throttle = Throttle::new(&Host::simulated(1, || 0));
            let mut answered_at = vec![Instant::now(); count];
            for _ in 0..3000 {
                let now = Instant::now();
                for at in answered_at.iter_mut().filter(|at| **at <= now) {
                    *at = throttle.turn(from, "ann", stale, false).unwrap_or(now).max(now + Duration::from_millis(250));
                }
                for attempt in right {
                    assert_eq!(throttle.turn(from, "ann", *attempt, true), Some(now), "{attempt:?} beside {count}");
                }
                tokio::time::advance(Duration::from_millis(50)).await;
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn nor_do_those_that_take_a_new_client_id_each_time() {
        let (from, throttle) = (IpAddr::from([10, 0, 0, 1]), Throttle::new(&Host::simulated(1, || 0)));
        let mut answered_at = [Instant::now(); 8];
        for step in 0..3000 {
            let now = Instant::now();
            for (client, at) in answered_at.iter_mut().enumerate().filter(|(_, at)| **at <= now) {
                let client_id = &format!("consumer-{client}-{step}");
                *at = throttle.turn(from, "ann", Attempt::Scram { client_id }, false).unwrap();
            }
            assert_eq!(throttle.turn(from, "ann", Attempt::Password, true), Some(now));
            tokio::time::advance(Duration::from_millis(50)).await;
        }
    }
}
