//! Decides which node the clients of each partition are sent to. Any node can serve any partition, so this only spreads
//! the load, and lets each reader cache its own share of the records.

use std::sync::Arc;

use siltlog_metadata::{NodeInfo, TopicId};

/// The nodes that a writer lists in Metadata if `are_writers`, or else those that a reader lists, in order of broker
/// id.
///
/// A reader leaves out the readers that are writers too. Those list the writers, so a client that asked each node in
/// turn would be sent back and forth.
pub fn brokers(nodes: &[Arc<NodeInfo>], are_writers: bool) -> Vec<Arc<NodeInfo>> {
    distinct(nodes.iter().filter(|node| node.is_writer == are_writers))
}

/// The nodes that a writer relays fetches to: those that only read, or all readers if there are none such.
pub fn readers(nodes: &[Arc<NodeInfo>]) -> Vec<Arc<NodeInfo>> {
    let dedicated = brokers(nodes, false);
    if dedicated.is_empty() { distinct(nodes.iter().filter(|node| node.is_reader)) } else { dedicated }
}

/// Nodes behind one advertised address have one broker id, and the first stands for them all.
fn distinct<'a>(nodes: impl Iterator<Item = &'a Arc<NodeInfo>>) -> Vec<Arc<NodeInfo>> {
    let mut nodes: Vec<_> = nodes.cloned().collect();
    nodes.sort_by_key(|node| node.broker_id);
    nodes.dedup_by_key(|node| node.broker_id);
    nodes
}

/// How well a broker suits a partition. The score depends on nothing else, so every node ranks the brokers alike.
pub fn score(topic: TopicId, partition: u32, broker_id: i32) -> u64 {
    mix(mix(u128::from(topic) as u64 ^ u64::from(partition)) ^ broker_id as u64)
}

/// For each partition, the index in `brokers` of the writer with the highest score. This is rendezvous hashing.
///
/// Shares are even only on average, but a partition leaves a live writer only for one that has joined with a higher
/// score. Handovers rely on that: they never wait for each other, and a partition comes back to a connection that has
/// carried it only after its other writer has closed, when it needs no handover.
pub fn among_writers(topic: TopicId, partition_count: u32, brokers: &[i32]) -> Vec<usize> {
    let best = |partition| (0..brokers.len()).max_by_key(|index| score(topic, partition, brokers[*index]));
    Vec::from_iter((0..partition_count).map(|partition| best(partition).expect("there is a writer")))
}

/// For each partition, the index in `brokers` of the reader that it goes to. The readers' shares differ by one at most.
///
/// A partition goes to the reader with the highest score that still has room, and the partitions with the highest best
/// scores choose first. So few partitions move when a reader joins or leaves.
pub fn among_readers(topic: TopicId, partition_count: u32, brokers: &[i32]) -> Vec<usize> {
    let mut owners = vec![0; partition_count as usize];
    if brokers.len() < 2 {
        return owners;
    }
    let score = |partition: u32, index: usize| score(topic, partition, brokers[index]);
    let mut partitions: Vec<u32> = (0..partition_count).collect();
    partitions.sort_by_cached_key(|partition| (0..brokers.len()).map(|index| !score(*partition, index)).min());
    let (share, mut spare) = (owners.len() / brokers.len(), owners.len() % brokers.len());
    let mut loads = vec![0; brokers.len()];
    for partition in partitions {
        let with_room = (0..brokers.len()).filter(|index| loads[*index] < share + usize::from(spare > 0));
        let owner = with_room.max_by_key(|index| score(partition, *index)).expect("there is room for every partition");
        spare -= usize::from(loads[owner] == share);
        loads[owner] += 1;
        owners[partition as usize] = owner;
    }
    owners
}

/// The finaliser of SplitMix64. Every node and version must agree on it.
fn mix(bits: u64) -> u64 {
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owners(topic: u64, partition_count: u32, brokers: &[i32]) -> Vec<i32> {
        among_readers(u128::from(mix(topic)).into(), partition_count, brokers)
            .into_iter()
            .map(|at| brokers[at])
            .collect()
    }

    #[test]
    fn a_partition_moves_only_to_a_writer_that_joins_and_shares_are_even_on_average() {
        let (brokers, mut loads) = ([0, 700, 1400, 2100], [0; 4]);
        for topic in (0..200).map(|topic| u128::from(mix(topic)).into()) {
            let [before, after] = [&brokers[..3], &brokers].map(|brokers| among_writers(topic, 24, brokers));
            assert!(before.iter().zip(&after).all(|(before, after)| after == before || *after == 3));
            assert_eq!(among_writers(topic, 30, &brokers)[..24], after, "more partitions moved some");
            after.iter().for_each(|place| loads[*place] += 1);
        }
        assert!(loads.iter().all(|load| (1100..1300).contains(load)), "{loads:?}");
    }

    #[test]
    fn shares_are_even_and_few_partitions_move_when_a_reader_joins() {
        for (partition_count, broker_count) in [(1, 3), (5, 8), (24, 2), (24, 7), (100, 3), (2400, 8)] {
            let brokers: Vec<i32> = (0..=broker_count).map(|number| number * 700).collect();
            let mut moved = 0;
            for topic in 0..200 {
                let [before, after] = [&brokers[1..], &brokers].map(|brokers| owners(topic, partition_count, brokers));
                let loads = brokers.iter().map(|id| after.iter().filter(|owner| *owner == id).count());
                assert!(loads.clone().max().unwrap() - loads.min().unwrap() <= 1);
                moved += before.iter().zip(&after).filter(|(before, after)| before != after).count();
            }
            let least = f64::from(200 * partition_count) / brokers.len() as f64;
            assert!(
                moved as f64 <= 2.25 * least,
                "with {partition_count} partitions, {moved} moved where {least} had to"
            );
        }
    }
}
