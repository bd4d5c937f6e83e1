//! The uniform assignor: assignments that are as even as the subscriptions allow, with few partitions moved.
//!
//! Members keep what they had, and unassigned partitions go to the members with the fewest. Then partitions move from
//! the most loaded members to the least, until no member has one that a member with two fewer could take.

use std::collections::{BTreeMap, BTreeSet};

use siltlog_metadata::TopicIdPartition;

use super::GroupSpec;

/// The partitions of all topics that have the same subscribers, among whom they can move freely.
struct PartitionSet<'a> {
    subscribers: &'a [usize],
    /// Each subscriber's partitions. They are given away from the end, so those that have moved already go first.
    assigned: Vec<Vec<TopicIdPartition>>,
    unassigned: Vec<TopicIdPartition>,
}

pub(super) fn assign(spec: &GroupSpec<'_>) -> Vec<Vec<TopicIdPartition>> {
    let mut owners = BTreeMap::new();
    for (member, partitions) in spec.previous.iter().enumerate() {
        owners.extend(partitions.iter().map(|partition| (*partition, member)));
    }
    let (mut sets, mut loads) = (BTreeMap::<&[usize], PartitionSet<'_>>::new(), vec![0; spec.previous.len()]);
    for (&topic, subscribed) in &spec.topics {
        let subscribers = &subscribed.subscribers[..];
        let empty =
            || PartitionSet { subscribers, assigned: vec![Vec::new(); subscribers.len()], unassigned: Vec::new() };
        let set = sets.entry(subscribers).or_insert_with(empty);
        for partition in (0..subscribed.partition_count).map(|index| TopicIdPartition { topic, partition: index }) {
            match owners.get(&partition).and_then(|owner| subscribers.binary_search(owner).ok()) {
                Some(index) => {
                    set.assigned[index].push(partition);
                    loads[subscribers[index]] += 1;
                }
                None => set.unassigned.push(partition),
            }
        }
    }
    let mut sets: Vec<_> = sets.into_values().collect();
    // The topics with the fewest subscribers are assigned first, since they leave the least choice.
    sets.sort_by_key(|set| set.subscribers.len());
    for set in &mut sets {
        // In this order, what a member gives up is spread over its topics.
        set.assigned
            .iter_mut()
            .for_each(|partitions| partitions.sort_by_key(|partition| (partition.partition, partition.topic)));
        set.assign_unassigned(&mut loads);
    }
    while sets.iter_mut().map(|set| set.balance(&mut loads)).sum::<usize>() > 0 {}

    let mut assignments = vec![Vec::new(); loads.len()];
    for set in sets {
        set.subscribers
            .iter()
            .zip(set.assigned)
            .for_each(|(member, partitions)| assignments[*member].extend(partitions));
    }
    assignments.iter_mut().for_each(|assignment| assignment.sort());
    assignments
}

impl PartitionSet<'_> {
    /// Each subscriber's number of partitions and its index in `subscribers`, least loaded first.
    fn by_load(&self, loads: &[usize]) -> BTreeSet<(usize, usize)> {
        self.subscribers.iter().enumerate().map(|(index, member)| (loads[*member], index)).collect()
    }

    /// Gives each unassigned partition to the subscriber with the fewest.
    fn assign_unassigned(&mut self, loads: &mut [usize]) {
        let mut receivers = self.by_load(loads);
        for partition in std::mem::take(&mut self.unassigned) {
            let (load, index) = receivers.pop_first().expect("a topic has a subscriber");
            self.assigned[index].push(partition);
            loads[self.subscribers[index]] += 1;
            receivers.insert((load + 1, index));
        }
    }

    /// Moves partitions from the most loaded subscribers to the least, and returns how many moved. Each move lowers the
    /// sum of the loads' squares, so repeating this comes to an end.
    fn balance(&mut self, loads: &mut [usize]) -> usize {
        let mut receivers = self.by_load(loads);
        let mut donors: BTreeSet<_> =
            receivers.iter().copied().filter(|(_, index)| !self.assigned[*index].is_empty()).collect();
        let mut moves = 0;
        while let Some((&donor, &receiver)) =
            donors.last().zip(receivers.first()).filter(|(donor, receiver)| donor.0 > receiver.0 + 1)
        {
            let partition = self.assigned[donor.1].pop().expect("a donor has a partition");
            self.assigned[receiver.1].push(partition);
            for ((old, index), new) in [(donor, donor.0 - 1), (receiver, receiver.0 + 1)] {
                loads[self.subscribers[index]] = new;
                receivers.remove(&(old, index));
                receivers.insert((new, index));
                donors.remove(&(old, index));
                donors.extend((!self.assigned[index].is_empty()).then_some((new, index)));
            }
            moves += 1;
        }
        moves
    }
}
