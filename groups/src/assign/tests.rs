//! What the assignors and the patterns promise.

use std::collections::BTreeSet;

use rand::prelude::*;

use super::*;

/// Runs an assignor. `topics` has each topic's partition count and subscribers.
fn assign(
    assignor: &str,
    topics: &[(u32, Vec<usize>)],
    previous: &[Vec<TopicIdPartition>],
) -> Vec<Vec<TopicIdPartition>> {
    let subscribed = |((partition_count, subscribers), id): (&(u32, Vec<usize>), u128)| {
        (id.into(), SubscribedTopic { partition_count: *partition_count, subscribers: subscribers.clone() })
    };
    let previous = previous.iter().map(Vec::as_slice).collect();
    GroupSpec { topics: topics.iter().zip(0..).map(subscribed).collect(), previous }.assign(assignor)
}

#[test]
fn range_gives_a_member_the_same_partitions_of_topics_that_are_alike() {
    let assignments = assign("range", &[(5, vec![0, 1]), (5, vec![0, 1]), (1, vec![1, 2])], &vec![Vec::new(); 3]);
    let partitions = Vec::from_iter(
        assignments.iter().map(|assignment| Vec::from_iter(assignment.iter().map(|partition| partition.partition))),
    );
    assert_eq!(partitions, [vec![0, 1, 2, 0, 1, 2], vec![3, 4, 3, 4, 0], vec![]]);
}

#[test]
fn uniform_moves_only_what_a_newcomer_takes_or_a_leaver_had() {
    let mut assignments = Vec::new();
    for count in (1..=30).chain((1..30).rev()) {
        let previous = Vec::from_iter((0..count).map(|member| assignments.get(member).cloned().unwrap_or_default()));
        let has_grown = count > assignments.len();
        assignments =
            assign("uniform", &[37, 50, 13].map(|partitions| (partitions, Vec::from_iter(0..count))), &previous);
        assert!(
            assignments.iter().all(|assignment| (100 / count..=100usize.div_ceil(count)).contains(&assignment.len()))
        );
        for (old, new) in previous.iter().zip(&assignments).filter(|(old, _)| !old.is_empty()) {
            let (less, more) = if has_grown { (new, old) } else { (old, new) };
            assert!(less.iter().all(|partition| more.contains(partition)), "with {count} members");
        }
    }
}

#[test]
fn uniform_gives_each_partition_to_one_subscriber_and_leaves_no_move_that_would_even_things() {
    for seed in 0..300 {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut assignments = vec![Vec::new(); rng.random_range(1..8)];
        for _ in 0..3 {
            let mut topics = Vec::new();
            for _ in 0..rng.random_range(1..6) {
                let subscribers = Vec::from_iter((0..assignments.len()).filter(|_| rng.random()));
                topics.push((rng.random_range(1..20), if subscribers.is_empty() { vec![0] } else { subscribers }));
            }
            assignments = assign("uniform", &topics, &assignments);
            let all = Vec::from_iter(assignments.iter().flatten());
            let count = topics.iter().map(|topic| topic.0 as usize).sum();
            assert_eq!((all.len(), BTreeSet::from_iter(all).len()), (count, count), "seed {seed}");
            for (member, partition) in assignments
                .iter()
                .enumerate()
                .flat_map(|(member, assignment)| assignment.iter().map(move |partition| (member, partition)))
            {
                let (partition_count, subscribers) = &topics[u128::from(partition.topic) as usize];
                assert!(partition.partition < *partition_count && subscribers.contains(&member), "seed {seed}");
                assert!(
                    subscribers.iter().all(|other| assignments[*other].len() + 1 >= assignments[member].len()),
                    "seed {seed}"
                );
            }
            assert_eq!(assign("uniform", &topics, &assignments), assignments, "seed {seed}");
        }
    }
}

#[test]
fn what_re2_takes_for_a_literal_is_one() {
    let cases = [
        (r"[\w-.]+1", "a-b.c1", "a/1"),
        (r"[[:digit:]-x]{2,3}", "1-x", "1y"),
        (r"d1|{|a{,2}", "d1", "aa"),
        (r"[][a]b[^]b]", "]ba", "abb"),
        (r"[a&&b~~]\x{61}", "aa", "ca"),
        (r"\Q[a.\E[a-c\-]", "[a.-", "[ab-"),
    ];
    for (pattern, matched, other) in cases {
        let regex = super::compile(pattern).unwrap();
        assert!(regex.is_match(matched) && !regex.is_match(other), "{pattern}");
    }
    assert!([r"a\", "[a", "é{2", r"\é"].map(super::compile).map(|regex| regex.is_ok()) == [false, false, true, false]);
}
