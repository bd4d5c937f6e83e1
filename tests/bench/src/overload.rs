//! Overload: a node's memory when 1,000 connections ask for far more than a slow store can take or give.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::{FetchResponse, ProduceResponse};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use siltlog_rig::Store;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;

use crate::connection::{self, Connection, FETCH_VERSION, MAX_WAIT_MS, PRODUCE_VERSION, TopicBatches};
use crate::deployment::Deployment;
use crate::options::Options;
use crate::records::{BULK_RECORDS, BULK_VALUE_BYTES, fill_topic, keyless_batch};
use crate::report::{Bound, MIB, Section, cell, count, median};
use crate::rounds::{alternate, sync_disk};
use crate::testbed::PARTITIONS;

const HISTORY: &str = "history";
const FLOOD: &str = "flood";
const MEMORY_MIB: [u32; 2] = [256, 1024];
/// The number of connections of each kind: producers of large batches, producers of small ones, and consumers.
const CONNECTIONS: [u64; 3] = [400, 300, 300];
/// This makes requests just under the size from which the server reserves memory before it reads them.
const SMALL_VALUE_BYTES: usize = 2500;
const IN_FLIGHT: usize = 5;
const SLOWNESS: u32 = 5;

#[derive(Default)]
struct Counters {
    acknowledged_bytes: AtomicU64,
    fetched_bytes: AtomicU64,
    lost_connections: AtomicU64,
}

struct Sample {
    peak_rss_mib: f64,
    counters: Arc<Counters>,
}

pub fn run(options: &Options, section: &Section) {
    let seconds = options.seconds.unwrap_or(20);
    let results = alternate(options.rounds, &MEMORY_MIB, |mib, round| run_once(options, mib, seconds, round));
    let row = |(memory_mib, samples): &(u32, Vec<Sample>)| {
        let median_of = |figure: fn(&Counters) -> &AtomicU64| {
            median(samples.iter().map(|sample| figure(&sample.counters).load(Relaxed) as f64))
        };
        let rate = |figure| cell(median_of(figure).map(|bytes| bytes / MIB / f64::from(seconds)), 0);
        let peak_mib = samples.iter().map(|sample| sample.peak_rss_mib).reduce(f64::max);
        let (what, max) = (format!("Peak RSS within --memory {memory_mib}MiB"), 1.25 * f64::from(*memory_mib));
        [
            count(*memory_mib),
            section.target(&what, Bound::AtMost(max), peak_mib, 0),
            rate(|counters| &counters.acknowledged_bytes),
            rate(|counters| &counters.fetched_bytes),
            cell(median_of(|counters| &counters.lost_connections), 0),
        ]
    };
    let headings = [
        "`--memory`, MiB",
        "Peak RSS of all rounds, MiB",
        "Acknowledged, MiB/s",
        "Fetched, MiB/s",
        "Connections closed",
    ];
    section.table(headings, results.iter().map(row));
}

fn run_once(options: &Options, memory_mib: u32, seconds: u32, round: u32) -> Sample {
    let deployment = Deployment::new(options, Store::proxied());
    let mut node = deployment.serve();
    let end_offset = fill_topic(&mut Connection::connect(node.address()), HISTORY, PARTITIONS, options.replay_mib)
        / u64::from(PARTITIONS);
    node.terminate();
    deployment.compact_all();
    deployment.siltlog.create_topic(FLOOD, PARTITIONS);
    let node = deployment.serve_with(&["--memory", &format!("{memory_mib}MiB"), "--compact-interval", "5s"]);
    deployment.store.proxy().model_slow_s3(round.into(), SLOWNESS);
    sync_disk();

    let mut rng = StdRng::seed_from_u64(1);
    let [large, small] = [(1, BULK_RECORDS, BULK_VALUE_BYTES), (PARTITIONS, 1, SMALL_VALUE_BYTES)].map(
        |(partitions, records, value_bytes)| {
            let batches = (0..partitions).map(|_| keyless_batch(records, value_bytes, &mut rng)).collect();
            Bytes::from(connection::frame(
                &connection::produce_request(vec![TopicBatches { topic: FLOOD, batches }]),
                PRODUCE_VERSION,
            ))
        },
    );
    let (runtime, counters) = (Runtime::new().expect("start a runtime"), Arc::new(Counters::default()));
    for (frame, connections) in [Some(large), Some(small), None].into_iter().zip(CONNECTIONS) {
        for number in 0..connections {
            let (address, frame, counters) = (node.address().to_owned(), frame.clone(), counters.clone());
            runtime.spawn(async move {
                let mut rng = StdRng::seed_from_u64(number);
                while let Ok(socket) = TcpStream::connect(&address).await {
                    let _ = match &frame {
                        Some(frame) => produce(socket, frame, &counters).await,
                        None => consume(socket, end_offset as i64, &mut rng, &counters).await,
                    };
                    counters.lost_connections.fetch_add(1, Relaxed);
                }
            });
        }
    }
    std::thread::sleep(Duration::from_secs(seconds.into()));
    let peak_rss_mib = node.usage().peak_rss_bytes as f64 / MIB;
    drop(runtime);
    eprintln!("{peak_rss_mib:.0} MiB");
    Sample { peak_rss_mib, counters }
}

async fn produce(mut socket: TcpStream, frame: &[u8], counters: &Counters) -> io::Result<()> {
    let ((mut input, mut output), window) = (socket.split(), Semaphore::new(IN_FLIGHT));
    let sending = async {
        while let Ok(permit) = window.acquire().await {
            permit.forget();
            output.write_all(frame).await?;
        }
        Ok(())
    };
    let receiving = async {
        loop {
            let response: ProduceResponse = connection::decode(receive(&mut input).await?, PRODUCE_VERSION);
            if response.responses[0].partition_responses.iter().all(|partition| partition.error_code == 0) {
                counters.acknowledged_bytes.fetch_add(frame.len() as u64, Relaxed);
            }
            window.add_permits(1);
        }
    };
    tokio::select! {
        ended = sending => ended,
        ended = receiving => ended,
    }
}

/// Every fetch asks for all partitions, each from a random offset.
async fn consume(mut socket: TcpStream, end_offset: i64, rng: &mut StdRng, counters: &Counters) -> io::Result<()> {
    loop {
        let first = rng.random_range(0..PARTITIONS);
        let position = |step| (HISTORY, (first + step) % PARTITIONS, rng.random_range(0..end_offset));
        let request = connection::fetch_request(&Vec::from_iter((0..PARTITIONS).map(position)), MAX_WAIT_MS);
        socket.write_all(&connection::frame(&request, FETCH_VERSION)).await?;
        let response: FetchResponse = connection::decode(receive(&mut socket).await?, FETCH_VERSION);
        let records = response.responses.iter().flat_map(|topic| &topic.partitions).flat_map(|part| &part.records);
        counters.fetched_bytes.fetch_add(records.map(|bytes| bytes.len() as u64).sum(), Relaxed);
    }
}

async fn receive(socket: &mut (impl AsyncRead + Unpin)) -> io::Result<Bytes> {
    let mut frame = vec![0; socket.read_u32().await? as usize];
    socket.read_exact(&mut frame).await?;
    Ok(frame.into())
}
