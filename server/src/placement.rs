//! Which node each partition's clients are sent to. Any node can serve any partition; this only shares out the load, and
//! lets each reader cache its own part.

use std::sync::Arc;

use siltlog_metadata::{NodeInfo, TopicId};

/// The servers that a door lists, in order of broker id.
///
/// A reader's door leaves out those that are writers too. Their doors list writers, and a client that asked each in turn
/// would be sent back and forth.
pub(crate) fn fellows(servers: &[Arc<NodeInfo>], are_writers: bool) -> Vec<Arc<NodeInfo>> {
    distinct(servers.iter().filter(|server| server.is_writer == are_writers))
}

/// Those that a writer relays fetches to.
pub(crate) fn readers(servers: &[Arc<NodeInfo>]) -> Vec<Arc<NodeInfo>> {
    let dedicated = fellows(servers, false);
    if dedicated.is_empty() { distinct(servers.iter().filter(|server| server.is_reader)) } else { dedicated }
}

/// Servers behind one advertised address have one id, and the first stands for them all.
fn distinct<'a>(servers: impl Iterator<Item = &'a Arc<NodeInfo>>) -> Vec<Arc<NodeInfo>> {
    let mut servers: Vec<_> = servers.cloned().collect();
    servers.sort_by_key(|server| server.broker_id);
    servers.dedup_by_key(|server| server.broker_id);
    servers
}

/// How well a broker suits a partition. It depends on nothing else, so every node and client has the same order of brokers.
pub(crate) fn score(topic: TopicId, partition: u32, broker_id: i32) -> u64 {
    mix(mix(u128::from(topic) as u64 ^ u64::from(partition)) ^ broker_id as u64)
}

/// For each partition, the place in `brokers` of the writer with the highest score. This is rendezvous hashing.
///
/// Shares are even only on average, but a partition leaves a live writer only for one that has joined with a higher score.
/// Handovers rely on that: they never wait for each other, and a partition comes back to a connection that has carried it
/// only after its other writer has closed, when it needs none.
pub(crate) fn among_writers(topic: TopicId, partition_count: u32, brokers: &[i32]) -> Vec<usize> {
    let best = |partition| (0..brokers.len()).max_by_key(|place| score(topic, partition, brokers[*place]));
    Vec::from_iter((0..partition_count).map(|partition| best(partition).expect("there is a writer")))
}

/// For each partition, the place in `brokers` of the reader that it goes to. Their shares differ by one at most.
///
/// A partition goes to the reader with the highest score that has room, the keenest partitions first. So few move when a
/// reader comes or goes.
pub(crate) fn among_readers(topic: TopicId, partition_count: u32, brokers: &[i32]) -> Vec<usize> {
    let mut places = vec![0; partition_count as usize];
    if brokers.len() < 2 {
        return places;
    }
    let score = |partition: u32, place: usize| score(topic, partition, brokers[place]);
    let mut partitions: Vec<u32> = (0..partition_count).collect();
    partitions.sort_by_cached_key(|partition| (0..brokers.len()).map(|place| !score(*partition, place)).min());
    let (share, mut spare) = (places.len() / brokers.len(), places.len() % brokers.len());
    let mut loads = vec![0; brokers.len()];
    for partition in partitions {
        let open = (0..brokers.len()).filter(|place| loads[*place] < share + usize::from(spare > 0));
        let place = open.max_by_key(|place| score(partition, *place)).expect("there is room for every partition");
        spare -= usize::from(loads[place] == share);
        loads[place] += 1;
        places[partition as usize] = place;
    }
    places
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
