//! Shares that are as even as the subscriptions allow, with few partitions moved.
//!
//! Members keep what they had, what is left goes to those with least, and then partitions pass from the richer to the
//! poorer until no member has one that a member with two fewer could take.

use std::collections::{BTreeMap, BTreeSet};

use siltlog_metadata::groups::TopicIdPartition;

use super::Problem;

/// The topics that have one set of subscribers, among whom their partitions can move freely.
struct Pool<'a> {
    subscribers: &'a [usize],
    /// For each subscriber. Partitions are passed on from the end, so those that have moved already go first.
    held: Vec<Vec<TopicIdPartition>>,
    free: Vec<TopicIdPartition>,
}

pub(super) fn solve(problem: &Problem<'_>) -> Vec<Vec<TopicIdPartition>> {
    let mut owners = BTreeMap::new();
    for (member, parts) in problem.previous.iter().enumerate() {
        owners.extend(parts.iter().map(|part| (*part, member)));
    }
    let (mut pools, mut loads) = (BTreeMap::<&[usize], Pool<'_>>::new(), vec![0; problem.previous.len()]);
    for (&topic, wanted) in &problem.topics {
        let subscribers = &wanted.subscribers[..];
        let empty = || Pool { subscribers, held: vec![Vec::new(); subscribers.len()], free: Vec::new() };
        let pool = pools.entry(subscribers).or_insert_with(empty);
        for part in (0..wanted.partition_count).map(|partition| TopicIdPartition { topic, partition }) {
            match owners.get(&part).and_then(|owner| subscribers.binary_search(owner).ok()) {
                Some(at) => {
                    pool.held[at].push(part);
                    loads[subscribers[at]] += 1;
                }
                None => pool.free.push(part),
            }
        }
    }
    let mut pools: Vec<_> = pools.into_values().collect();
    // Those with the least choice go first.
    pools.sort_by_key(|pool| pool.subscribers.len());
    for pool in &mut pools {
        // What a member gives up is then spread over its topics.
        pool.held.iter_mut().for_each(|parts| parts.sort_by_key(|part| (part.partition, part.topic)));
        pool.deal(&mut loads);
    }
    while pools.iter_mut().map(|pool| pool.level(&mut loads)).sum::<usize>() > 0 {}

    let mut shares = vec![Vec::new(); loads.len()];
    for pool in pools {
        pool.subscribers.iter().zip(pool.held).for_each(|(member, parts)| shares[*member].extend(parts));
    }
    shares.iter_mut().for_each(|share| share.sort());
    shares
}

impl Pool<'_> {
    fn by_load(&self, loads: &[usize]) -> BTreeSet<(usize, usize)> {
        self.subscribers.iter().enumerate().map(|(at, member)| (loads[*member], at)).collect()
    }

    fn deal(&mut self, loads: &mut [usize]) {
        let mut takers = self.by_load(loads);
        for part in std::mem::take(&mut self.free) {
            let (load, at) = takers.pop_first().expect("a topic has a subscriber");
            self.held[at].push(part);
            loads[self.subscribers[at]] += 1;
            takers.insert((load + 1, at));
        }
    }

    /// Returns how many partitions moved. Each move lowers the sum of the loads' squares, so this comes to an end.
    fn level(&mut self, loads: &mut [usize]) -> usize {
        let mut takers = self.by_load(loads);
        let mut givers: BTreeSet<_> = takers.iter().copied().filter(|(_, at)| !self.held[*at].is_empty()).collect();
        let mut moves = 0;
        while let Some((&giver, &taker)) =
            givers.last().zip(takers.first()).filter(|(giver, taker)| giver.0 > taker.0 + 1)
        {
            let part = self.held[giver.1].pop().expect("a giver has some");
            self.held[taker.1].push(part);
            for ((old, at), new) in [(giver, giver.0 - 1), (taker, taker.0 + 1)] {
                loads[self.subscribers[at]] = new;
                takers.remove(&(old, at));
                takers.insert((new, at));
                givers.remove(&(old, at));
                givers.extend((!self.held[at].is_empty()).then_some((new, at)));
            }
            moves += 1;
        }
        moves
    }
}
