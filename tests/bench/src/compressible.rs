//! Compressible: a node's memory while it reads and compacts batches that decompress to far more than it has.

use std::time::Instant;

use bytes::Bytes;
use serde_json::{Value, json};
use siltlog_rig::{Node, Store, wait_until};
use siltlog_segment::{BatchBuilder, Codec, Record};

use crate::connection::{Connection, TopicBatches};
use crate::deployment::Deployment;
use crate::options::Options;
use crate::records::now_ms;
use crate::report::{Bound, MIB, Section, cell};
use crate::rounds::in_threads;

const TOPIC: &str = "compressible";
const PARTITIONS: u32 = 12;
/// The size of each partition's single batch, after decompression.
const BATCH_BYTES: usize = 200 << 20;
const MEMORY_MIB: [u32; 2] = [256, 1024];
const CLIENTS: usize = 8;

/// What the values in the batches are made of.
#[derive(Clone, Copy)]
struct Contents {
    label: &'static str,
    value_bytes: usize,
    filler: u8,
    /// How many records each tail takes.
    tail_records: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Job {
    OneSearch,
    Searches,
    Tails,
    Compactor,
}

const CONTENTS: [Contents; 2] = [
    // A zero takes six bytes in JSON.
    Contents { label: "4 KiB of zeros", value_bytes: 4 << 10, filler: 0, tail_records: 1000 },
    Contents { label: "50 MiB of letters", value_bytes: 50 << 20, filler: b'x', tail_records: 1 },
];
const JOBS: [(Job, &str); 4] = [
    (Job::OneSearch, "One search"),
    (Job::Searches, "Eight searches at once"),
    (Job::Tails, "Eight tails at once"),
    (Job::Compactor, "Sealing and key compaction"),
];

pub fn run(options: &Options, section: &Section) {
    let mut rows = Vec::new();
    for contents in CONTENTS {
        let batch = contents.batch();
        for (job, label) in JOBS {
            let [small, large] = MEMORY_MIB.map(|memory_mib| {
                let what = format!("{label}, values of {}, --memory {memory_mib}MiB", contents.label);
                let (peak_mib, seconds) = measure(options, contents, &batch, job, memory_mib);
                eprintln!("{what}: {peak_mib:.0} MiB, {seconds:.1} s");
                let max = Bound::AtMost(1.25 * f64::from(memory_mib));
                (section.target(&format!("{what}: peak RSS"), max, Some(peak_mib), 0), seconds)
            });
            rows.push([contents.label.to_owned(), label.to_owned(), small.0, large.0, cell(large.1, 1)]);
        }
    }
    section.table(["Values", "Job", "Peak RSS with `--memory 256MiB`, MiB", "With 1 GiB", "Seconds, with 1 GiB"], rows);
}

/// Returns the peak memory in MiB of a node that does nothing but the job, and the seconds that the job took.
fn measure(options: &Options, contents: Contents, batch: &Bytes, job: Job, memory_mib: u32) -> (f64, f64) {
    let deployment = Deployment::new(options, Store::directory());
    let mut node = deployment.serve();
    let mut connection = Connection::connect(node.address());
    let policy = if job == Job::Compactor { "compact" } else { "delete" };
    connection.create_topics(&[TOPIC], PARTITIONS, &[("cleanup.policy", policy), ("max.compaction.lag.ms", "1")]);
    connection.produce([vec![TopicBatches { topic: TOPIC, batches: vec![batch.clone(); PARTITIONS as usize] }]]);
    drop(connection);
    node.terminate();

    let node = deployment.serve_with(&["--memory", &format!("{memory_mib}MiB"), "--compact-interval", "1s"]);
    let start = Instant::now();
    match job {
        Job::OneSearch => {
            search(&node, &json!({"limit": 1000}));
            let mut query = json!({"text": "absent"});
            while let Some(cursor) = search(&node, &query) {
                query["cursor"] = cursor.into();
            }
        }
        Job::Searches => {
            let query = |client: usize| json!({"order": if client.is_multiple_of(2) { "newest" } else { "oldest" }, "limit": 1000});
            in_threads(0..CLIENTS, |client| search(&node, &query(client)));
        }
        // Two of the tails scan the whole topic and match nothing. The others receive records as fast as they can.
        Job::Tails => drop(in_threads(0..CLIENTS, |client| match client {
            0 | 1 => assert_eq!(tail(&node, "text=absent"), 0),
            _ => assert_eq!(tail(&node, &format!("limit={}", contents.tail_records)), contents.tail_records),
        })),
        Job::Compactor => wait_until("each key has one record", || {
            let topic = node.http().get(&format!("/v1/topics/{TOPIC}")).ok();
            topic["partitions"]
                .as_array()
                .expect("a list")
                .iter()
                .all(|partition| partition["records"] == contents.keys())
        }),
    }
    (node.usage().peak_rss_bytes as f64 / MIB, start.elapsed().as_secs_f64())
}

/// Reads one page, and asks again while the node says that it is busy. Returns the page's cursor.
fn search(node: &Node, query: &Value) -> Option<String> {
    loop {
        let response = node.http().post(&format!("/v1/topics/{TOPIC}/search"), query.to_string());
        if response.status != 429 {
            assert_eq!(response.status, 200, "{}", response.body);
            // Only the fields after the records are parsed, because parsing the records would take the cores from the
            // node.
            let fields = response.body.rfind(r#""cursor":"#).map(|at| format!("{{{}", &response.body[at..]));
            let fields: Value = serde_json::from_str(&fields.expect("a cursor")).expect("the page's other fields");
            return fields["cursor"].as_str().map(str::to_owned);
        }
    }
}

/// Tails the topic from its start, and returns how many records came.
fn tail(node: &Node, query: &str) -> usize {
    let events = node.http().events(&format!("/v1/topics/{TOPIC}/tail?from=start&wait=0s&{query}"));
    events.inspect(|event| assert_eq!(event.name, None, "{event:?}")).filter(|event| event.data.is_some()).count()
}

impl Contents {
    /// The number of distinct keys. Each is written twice in every partition.
    fn keys(self) -> usize {
        BATCH_BYTES / self.value_bytes / 2
    }

    fn batch(self) -> Bytes {
        let (mut builder, value) = (BatchBuilder::default(), vec![self.filler; self.value_bytes]);
        // The compactor leaves records alone until they are older than the topic's lag.
        let timestamp_ms = now_ms() - 60_000;
        for index in 0..2 * self.keys() {
            let key = (index / 2).to_string();
            builder.push(&Record { timestamp_ms, key: Some(key.as_bytes()), value: Some(&value), headers: Vec::new() });
        }
        builder.finish(Codec::Zstd, None)
    }
}
