//! Slows the guessing of passwords, over any number of connections. Each failure puts its address in debt of some time,
//! and more of it for the user that it named. A verdict waits until the debt is small.

use std::hash::{BuildHasher, DefaultHasher};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_store::Host;
use tokio::sync::OwnedMutexGuard;
use tokio::time::Instant;

pub(super) struct Throttle {
    salt: u128,
    /// When each debt is paid. Keys that collide share one, so a crowd of strangers takes no more memory.
    paid_at: Mutex<Vec<Instant>>,
    queues: Vec<Arc<tokio::sync::Mutex<()>>>,
}

const SLOTS: usize = 1 << 16;
const QUEUES: usize = 256;
/// For an address, and for a user at an address.
const COSTS: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(1)];
const FREE: Duration = Duration::from_secs(5);
const LONGEST_WAIT: Duration = Duration::from_secs(5);

impl Throttle {
    pub fn new(host: &Host) -> Self {
        Self { salt: host.random(), paid_at: Mutex::default(), queues: (0..QUEUES).map(|_| Arc::default()).collect() }
    }

    /// Waits until no other caller from there holds one of these.
    pub async fn queue(&self, from: IpAddr) -> OwnedMutexGuard<()> {
        self.queues[self.slot(from, None) % QUEUES].clone().lock_owned().await
    }

    pub fn is_shut(&self, from: IpAddr, user: &str) -> bool {
        self.turn(from, user, true).is_none()
    }

    /// When the verdict may be given; `None` if it must not be given at all.
    pub fn turn(&self, from: IpAddr, user: &str, is_good: bool) -> Option<Instant> {
        let slots = [None, Some(user)].map(|user| self.slot(from, user));
        let (mut paid_at, now) = (self.paid_at.lock(), Instant::now());
        let debt = slots.iter().filter_map(|slot| paid_at.get(*slot)).max().map_or(Duration::ZERO, |at| *at - now);
        let wait = Some(debt.saturating_sub(FREE)).filter(|wait| *wait <= LONGEST_WAIT)?;
        if !is_good {
            paid_at.resize(SLOTS, now);
            slots.into_iter().zip(COSTS).for_each(|(slot, cost)| paid_at[slot] = paid_at[slot].max(now) + cost);
        }
        Some(now + wait)
    }

    fn slot(&self, from: IpAddr, user: Option<&str>) -> usize {
        // One machine usually has a whole /64.
        let network = if let IpAddr::V6(address) = from { Some(address.to_bits() >> 64) } else { None };
        let key = (network, from.is_ipv4().then_some(from), user);
        std::hash::BuildHasherDefault::<DefaultHasher>::new().hash_one((self.salt, key)) as usize % SLOTS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn guesses_are_judged_at_a_steady_pace_and_others_are_not_held_up() {
        let (here, there) = ("2001:db8::1".parse().unwrap(), "10.0.0.2".parse().unwrap());
        for (is_spraying, most) in [(false, 71), (true, 1401)] {
            let (throttle, mut judged) = (Throttle::new(&Host::simulated(1, || 0)), 0);
            for attempt in 0..6000u128 {
                let user = if is_spraying { attempt.to_string() } else { "ann".into() };
                let from = IpAddr::V6((0x2001_0db8 << 96 | attempt).into());
                judged += usize::from(throttle.turn(from, &user, false).is_some());
                tokio::time::advance(Duration::from_millis(10)).await;
            }
            assert!((most - 5..=most).contains(&judged), "{judged}");
            assert_eq!(throttle.turn(there, "ann", true), Some(Instant::now()));
            assert_eq!(throttle.turn(here, "bob", true) == Some(Instant::now()), !is_spraying);
            tokio::time::advance(FREE + LONGEST_WAIT).await;
            assert_eq!(throttle.turn(here, "ann", true), Some(Instant::now()));
        }
    }
}
