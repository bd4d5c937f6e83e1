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

use crate::options::Options;
use crate::records::{BULK_RECORDS, BULK_VALUE_BYTES, fill, keyless_batch};
use crate::report::{Bound, MIB, Section, cell, count, median};
use crate::rounds::{alternate, settle_disk};
use crate::server::PARTITIONS;
use crate::subject::Subject;
use crate::wire::{self, FETCH_VERSION, Load, MAX_WAIT_MS, PRODUCE_VERSION, Wire};

const HISTORY: &str = "history";
const FLOOD: &str = "flood";
const MEMORY_MIB: [u32; 2] = [256, 1024];
/// Of each kind: producers of large batches, producers of small ones, and consumers.
const CONNECTIONS: [u64; 3] = [400, 300, 300];
/// Makes requests just under the size from which the server asks for room before it reads them.
const SMALL_VALUE_BYTES: usize = 2500;
const IN_FLIGHT: usize = 5;
const SLOWNESS: u32 = 5;

#[derive(Default)]
struct Tally {
    acknowledged_bytes: AtomicU64,
    fetched_bytes: AtomicU64,
    lost_connections: AtomicU64,
}

struct Sample {
    peak_rss_mib: f64,
    tally: Arc<Tally>,
}

pub fn run(options: &Options, section: &Section) {
    let seconds = options.seconds.unwrap_or(20);
    let results = alternate(options.rounds, &MEMORY_MIB, |mib, round| run_once(options, mib, seconds, round));
    let row = |(memory_mib, samples): &(u32, Vec<Sample>)| {
        let on = |figure: fn(&Tally) -> &AtomicU64| {
            median(samples.iter().map(|one| figure(&one.tally).load(Relaxed) as f64))
        };
        let rate = |figure| cell(on(figure).map(|bytes| bytes / MIB / f64::from(seconds)), 0);
        let peak_mib = samples.iter().map(|sample| sample.peak_rss_mib).reduce(f64::max);
        let (what, most) = (format!("Peak RSS within --memory {memory_mib}MiB"), 1.25 * f64::from(*memory_mib));
        [
            count(*memory_mib),
            section.target(&what, Bound::AtMost(most), peak_mib, 0),
            rate(|tally| &tally.acknowledged_bytes),
            rate(|tally| &tally.fetched_bytes),
            cell(on(|tally| &tally.lost_connections), 0),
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
    let subject = Subject::new(options, Store::proxied());
    let mut node = subject.serve();
    let end_offset =
        fill(&mut Wire::connect(node.address()), HISTORY, PARTITIONS, options.replay_mib) / u64::from(PARTITIONS);
    node.terminate();
    subject.compact_all();
    subject.siltlog.create_topic(FLOOD, PARTITIONS);
    let node = subject.serve_with(&["--memory", &format!("{memory_mib}MiB"), "--compact-interval", "5s"]);
    subject.store.proxy().model_slow_s3(round.into(), SLOWNESS);
    settle_disk();

    let mut rng = StdRng::seed_from_u64(1);
    let [large, small] = [(1, BULK_RECORDS, BULK_VALUE_BYTES), (PARTITIONS, 1, SMALL_VALUE_BYTES)].map(
        |(partitions, records, value_bytes)| {
            let batches = (0..partitions).map(|_| keyless_batch(records, value_bytes, &mut rng)).collect();
            Bytes::from(wire::frame(&wire::produce_request(vec![Load { topic: FLOOD, batches }]), PRODUCE_VERSION))
        },
    );
    let (runtime, tally) = (Runtime::new().expect("start a runtime"), Arc::new(Tally::default()));
    for (frame, connections) in [Some(large), Some(small), None].into_iter().zip(CONNECTIONS) {
        for number in 0..connections {
            let (address, frame, tally) = (node.address().to_owned(), frame.clone(), tally.clone());
            runtime.spawn(async move {
                let mut rng = StdRng::seed_from_u64(number);
                while let Ok(socket) = TcpStream::connect(&address).await {
                    let _ = match &frame {
                        Some(frame) => produce(socket, frame, &tally).await,
                        None => consume(socket, end_offset as i64, &mut rng, &tally).await,
                    };
                    tally.lost_connections.fetch_add(1, Relaxed);
                }
            });
        }
    }
    std::thread::sleep(Duration::from_secs(seconds.into()));
    let peak_rss_mib = node.usage().peak_rss_bytes as f64 / MIB;
    drop(runtime);
    eprintln!("{peak_rss_mib:.0} MiB");
    Sample { peak_rss_mib, tally }
}

async fn produce(mut socket: TcpStream, frame: &[u8], tally: &Tally) -> io::Result<()> {
    let ((mut input, mut output), window) = (socket.split(), Semaphore::new(IN_FLIGHT));
    let sending = async {
        while let Ok(place) = window.acquire().await {
            place.forget();
            output.write_all(frame).await?;
        }
        Ok(())
    };
    let hearing = async {
        loop {
            let answer: ProduceResponse = wire::decode(receive(&mut input).await?, PRODUCE_VERSION);
            if answer.responses[0].partition_responses.iter().all(|partition| partition.error_code == 0) {
                tally.acknowledged_bytes.fetch_add(frame.len() as u64, Relaxed);
            }
            window.add_permits(1);
        }
    };
    tokio::select! {
        ended = sending => ended,
        ended = hearing => ended,
    }
}

/// Every fetch asks for all partitions, each from a random offset.
async fn consume(mut socket: TcpStream, end_offset: i64, rng: &mut StdRng, tally: &Tally) -> io::Result<()> {
    loop {
        let first = rng.random_range(0..PARTITIONS);
        let place = |turn| (HISTORY, (first + turn) % PARTITIONS, rng.random_range(0..end_offset));
        let request = wire::fetch_request(&Vec::from_iter((0..PARTITIONS).map(place)), MAX_WAIT_MS);
        socket.write_all(&wire::frame(&request, FETCH_VERSION)).await?;
        let answer: FetchResponse = wire::decode(receive(&mut socket).await?, FETCH_VERSION);
        let records = answer.responses.iter().flat_map(|topic| &topic.partitions).flat_map(|part| &part.records);
        tally.fetched_bytes.fetch_add(records.map(|bytes| bytes.len() as u64).sum(), Relaxed);
    }
}

async fn receive(socket: &mut (impl AsyncRead + Unpin)) -> io::Result<Bytes> {
    let mut frame = vec![0; socket.read_u32().await? as usize];
    socket.read_exact(&mut frame).await?;
    Ok(frame.into())
}
