//! The chain's promise holds under seeded random faults.

use std::time::Duration;

use rand::prelude::*;
use siltlog_metadata::Refusal;
use siltlog_store::RequestKind::Put;
use siltlog_store::faulty::{Bucket, Fault};
use tokio::time::sleep;

use super::harness::{offset, replay, start};

/// Runs three writers under random faults and pauses, beside a collector with no grace at all.
async fn run_with_random_faults(seed: u64) {
    let bucket = Bucket::default();
    let collector = start(&bucket, seed << 8).await;
    let mut writers = Vec::new();
    for writer in 1..=3 {
        let process = start(&bucket, seed << 8 | u64::from(writer)).await;
        let [mut fault_rng, mut rng] =
            [0, 4].map(|stream| StdRng::seed_from_u64(seed << 8 | u64::from(writer + stream)));
        process.client.inject(move |kind, _| {
            let delay = Duration::from_millis(fault_rng.random_range(0..3000));
            let faults =
                [Fault::Refuse, Fault::LoseReply, Fault::Delay(delay), Fault::LandLate(delay), Fault::Conflict];
            faults[..if kind == Put { 5 } else { 3 }]
                .choose(&mut fault_rng)
                .copied()
                .filter(|_| fault_rng.random_bool(0.25))
        });
        writers.push(async move {
            let mut sent = Vec::new();
            for label in writer * 100..writer * 100 + 15 {
                sent.push((label, if rng.random_bool(0.1) { process.send_large(label) } else { process.send(label) }));
                sleep(Duration::from_millis(rng.random_range(0..600))).await;
            }
            let mut outcomes = Vec::new();
            for (label, pending) in sent {
                outcomes.push((label, offset(pending).await));
            }
            outcomes
        });
    }
    let collecting = async {
        for _ in 0..12 {
            sleep(Duration::from_millis(700)).await;
            collector.raise_floor().await;
            collector.collect().await;
        }
    };
    let (outcomes, ()) = tokio::join!(futures_util::future::join_all(writers), collecting);

    let log = replay(&bucket).await;
    for (label, outcome) in outcomes.concat() {
        match outcome {
            Ok(offset) => assert_eq!(log[offset as usize], label, "seed {seed}"),
            Err(refusal) => assert_eq!(refusal, Refusal::OutcomeUnknown, "seed {seed}"),
        }
    }
    for writer in 1..=3 {
        assert!(log.iter().filter(|label| *label / 100 == writer).is_sorted_by(|a, b| a < b), "seed {seed}: {log:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn under_random_faults_every_acknowledged_record_is_at_its_offset_once_and_in_order() {
    for seed in 0..100 {
        tokio::time::timeout(Duration::from_secs(3600), run_with_random_faults(seed))
            .await
            .unwrap_or_else(|_| panic!("seed {seed} is stuck"));
    }
}
