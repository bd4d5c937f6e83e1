//! Failover: how long writes wait when the sequencer, one of three writers on the S3 model, goes away.

use std::time::Instant;

use siltlog_segment::{BatchBuilder, Codec, Record};

use crate::cluster::{Cluster, Layout, TOPIC, latency};
use crate::connection::Connection;
use crate::options::Options;
use crate::report::{Bound, Section, cell, median};
use crate::rounds::alternate;

#[derive(Debug, Clone, Copy)]
enum Signal {
    Sigterm,
    Sigkill,
    /// The sequencer is paused. As when its machine vanishes, none of its connections closes.
    Sigstop,
}

const ORDERS_SECONDS: u32 = 8;

pub fn run(options: &Options, section: &Section) {
    let signals = [Signal::Sigterm, Signal::Sigkill, Signal::Sigstop];
    let results = alternate(options.rounds, &signals, |signal, round| run_once(options, signal, round));
    let rows = results.iter().map(|(signal, seconds)| {
        let (name, worst) = (format!("{signal:?}").to_uppercase(), seconds.iter().copied().reduce(f64::max));
        let worst = section.target(&format!("Seconds until writes resume after {name}"), Bound::AtMost(5.0), worst, 2);
        [name, cell(median(seconds.iter().copied()), 2), worst]
    });
    section.table(["Signal", "Median, s", "Worst, s"], rows);
}

fn run_once(options: &Options, signal: Signal, round: u32) -> f64 {
    let mut cluster = Cluster::start(options, Layout { writers: 3, partitions: 24, readers: 0 }, round);
    let sequencer = cluster.siltlog.sequencer().expect("there is a sequencer");
    assert_eq!(sequencer, cluster.writers[0].address());
    let seconds = match signal {
        Signal::Sigterm | Signal::Sigkill => {
            let mut producer = cluster.begin_orders(options, ORDERS_SECONDS);
            match signal {
                Signal::Sigterm => assert!(cluster.writers[0].terminate().success()),
                _ => cluster.writers[0].kill(),
            }
            latency(&mut producer).max_ms / 1000.0
        }
        // A client's requests to the paused node would wait for the client's own timeout, so this measures a write to
        // another node.
        Signal::Sigstop => {
            let mut connection = Connection::connect(cluster.writers[1].address());
            let mut builder = BatchBuilder::default();
            builder.push(&Record { value: Some(b"order"), ..Record::default() });
            let batch = builder.finish(Codec::None, None);
            connection.append(TOPIC, [batch.clone()]);
            let start = Instant::now();
            cluster.writers[0].pause_during(|| connection.append(TOPIC, [batch]));
            start.elapsed().as_secs_f64()
        }
    };
    eprintln!("{seconds:.2} s");
    seconds
}
