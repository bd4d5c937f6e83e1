//! Estimates what a steady workload would cost a month on S3, from a model of how writers, readers and the compactor
//! use a bucket.
//!
//! A benchmark compares these figures with counted requests, so it fails if the code's use of the bucket drifts from
//! this model.

mod compactor;

use std::time::Duration;

use serde::Serialize;
use siltlog_manifest::MAX_INLINE_BYTES;

use self::compactor::History;
use crate::ClassComparison;
use crate::prices::GIB;

/// Records that arrive at a steady rate, at nodes whose settings are the defaults except for the flush interval.
#[derive(Debug, Clone, Copy)]
pub struct Workload {
    /// The rate at which producers send bytes to all writers together, after their own compression.
    pub bytes_per_second: f64,
    pub record_bytes: f64,
    pub retention: Duration,
    pub flush_interval: Duration,
    pub writers: u32,
    /// The number of nodes that are not writers, and that together serve live consumers of every partition.
    pub readers: u32,
    /// The size of sealed records divided by their size as they were sent.
    pub stored_ratio: f64,
    /// The same for repacked records, or `None` if the topics are not repacked.
    pub repacked_ratio: Option<f64>,
    /// How many times a month all retained records are read from the bucket.
    pub replays: f64,
    /// The storage class of sealed records, or `None` for STANDARD.
    pub storage_class: Option<ClassComparison>,
}

/// The prices of STANDARD storage and of requests, in dollars.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct UnitPrices {
    pub gib_month: f64,
    /// The price of a thousand PUTs or LISTs.
    pub thousand_writes: f64,
    /// The price of a thousand GETs or HEADs.
    pub thousand_reads: f64,
}

/// The monthly bill for a [`Workload`]. The field names are part of the product's interface.
#[derive(Debug, Serialize)]
pub struct Estimate {
    /// The size of the bucket once the oldest records have reached their retention.
    pub stored_bytes: u64,
    /// The share of the retained records that is repacked. The rest is too new, or repacking is off.
    pub repacked_share: f64,
    /// The fewest compactors that keep up with repacking. The estimate assumes that there are this many.
    pub repacking_compactors: u32,
    /// The cost of storage, including what a storage class bills for objects that are deleted before its minimum time.
    pub storage_dollars_per_month: f64,
    /// What a storage class charges for the replays.
    pub retrieval_dollars_per_month: f64,
    pub storage_class: Option<ClassComparison>,
    pub requests: Vec<RequestCost>,
    pub writes_per_second: f64,
    pub reads_per_second: f64,
    pub request_dollars_per_month: f64,
    pub dollars_per_month: f64,
    pub kafka: KafkaCost,
    pub prices: UnitPrices,
}

/// The rate and the cost of the requests that serve one purpose.
#[derive(Debug, Serialize)]
pub struct RequestCost {
    pub purpose: &'static str,
    pub writes_per_second: f64,
    pub reads_per_second: f64,
    pub dollars_per_month: f64,
}

/// What Kafka would cost for the same workload, with three replicas in three zones on disks that are completely full.
#[derive(Debug, Serialize)]
pub struct KafkaCost {
    pub stored_bytes: u64,
    pub storage_dollars_per_month: f64,
    pub replication_dollars_per_month: f64,
    pub dollars_per_month: f64,
}

/// The objects that the writers create each second.
struct FreshObjects {
    commits: f64,
    /// The commits that have inline segments, and the bytes of those segments.
    inline: ObjectRate,
    /// The segments that are uploaded as objects of their own.
    segments: ObjectRate,
}

/// A number of objects each second, and their bytes each second.
#[derive(Default, Clone, Copy)]
struct ObjectRate {
    count: f64,
    bytes: f64,
}

const MIB: f64 = (1 << 20) as f64;
const MONTH_SECONDS: f64 = 730.0 * 3600.0;

// These are S3 Standard's mean latencies, which limit how many commits can follow one another.
const PUT_SECONDS: f64 = 0.063;
const PUT_SECONDS_PER_MIB: f64 = 0.021;
/// The time between two commits: the HEAD after the first, and the moment that producers get to send their next
/// requests.
const COMMIT_GAP_SECONDS: f64 = 0.015;

const FULL_SEGMENT_BYTES: f64 = 8.0 * MIB;
const FULL_COMMIT_BYTES: f64 = 8.0 * MIB;
const OWN_INLINE_BYTES: f64 = MAX_INLINE_BYTES as f64;
const FORWARDED_INLINE_BYTES: f64 = OWN_INLINE_BYTES / 8.0;
/// The most that is read with one GET.
const MAX_GET_BYTES: f64 = 4.0 * MIB;

const KAFKA_REPLICAS: f64 = 3.0;
// These are AWS's prices for a GiB in us-east-1: gp3 disks for a month, and traffic between zones, which is billed at
// both ends.
const DISK_DOLLARS: f64 = 0.08;
const CROSS_ZONE_DOLLARS: f64 = 0.02;

impl UnitPrices {
    // These are S3 Standard's prices in us-east-1.
    pub const THOUSAND_WRITES: f64 = 0.005;
    pub const THOUSAND_READS: f64 = 0.0004;
}

impl Estimate {
    pub fn new(workload: Workload, prices: UnitPrices) -> Self {
        let fresh = workload.fresh();
        let history = History::new(&workload);
        let (retained_bytes, stored_bytes) = (history.retained_bytes, history.retained_bytes + history.transient_bytes);
        let rates = [
            ("ingest", workload.ingest_requests(&fresh)),
            ("compactor", history.compactor_requests(&fresh)),
            ("readers", (0.0, workload.reader_gets(&fresh))),
            ("replays", (0.0, workload.replays * retained_bytes / MAX_GET_BYTES / MONTH_SECONDS)),
            ("repacking", history.repacking_requests()),
        ];
        let requests = Vec::from(rates.map(|(purpose, (writes_per_second, reads_per_second))| {
            let thousandths = writes_per_second * prices.thousand_writes + reads_per_second * prices.thousand_reads;
            let dollars_per_month = thousandths / 1000.0 * MONTH_SECONDS;
            RequestCost { purpose, writes_per_second, reads_per_second, dollars_per_month }
        }));
        let sum = |figure: fn(&RequestCost) -> f64| requests.iter().map(figure).sum::<f64>();
        let (class_price, retrieval_price) = workload
            .storage_class
            .map_or((prices.gib_month, 0.0), |class| (class.dollars_per_gib_month, class.retrieval_dollars_per_gib));
        let storage_dollars_per_month =
            (retained_bytes * class_price + (stored_bytes - retained_bytes) * prices.gib_month) / GIB;
        let retrieval_dollars_per_month = workload.replays * retained_bytes / GIB * retrieval_price;
        Self {
            stored_bytes: stored_bytes as u64,
            repacked_share: history.repacked_share,
            repacking_compactors: history.repacking_compactors(),
            storage_dollars_per_month,
            retrieval_dollars_per_month,
            storage_class: workload.storage_class,
            writes_per_second: sum(|cost| cost.writes_per_second),
            reads_per_second: sum(|cost| cost.reads_per_second),
            request_dollars_per_month: sum(|cost| cost.dollars_per_month),
            dollars_per_month: storage_dollars_per_month
                + retrieval_dollars_per_month
                + sum(|cost| cost.dollars_per_month),
            kafka: KafkaCost::new(&workload),
            requests,
            prices,
        }
    }

    /// The shortest of the usual flush intervals that takes a fifth off this estimate of `workload`, and the monthly
    /// dollars with it. Each is tried, because a longer interval is not always cheaper.
    pub fn cheaper_flush_interval(&self, workload: Workload) -> Option<(Duration, f64)> {
        let usual = [250, 500, 1000].map(Duration::from_millis);
        let longer = usual.into_iter().filter(|interval| *interval > workload.flush_interval);
        let bill = |flush_interval| Self::new(Workload { flush_interval, ..workload }, self.prices).dollars_per_month;
        longer.map(|interval| (interval, bill(interval))).find(|(_, dollars)| *dollars < 0.8 * self.dollars_per_month)
    }
}

impl Workload {
    fn fresh(&self) -> FreshObjects {
        let (rate, writers) = (self.bytes_per_second, f64::from(self.writers));
        let (interval, records) = (self.flush_interval.as_secs_f64(), rate / self.record_bytes);
        // A commit that has inline segments takes longer to write, and more records gather meanwhile.
        let period = |inline_rate: f64| {
            let busy_share = (PUT_SECONDS_PER_MIB * inline_rate / MIB).min(0.99);
            interval.max((PUT_SECONDS + COMMIT_GAP_SECONDS) / (1.0 - busy_share)).max(1.0 / records)
        };
        let writer_rate = rate / writers;
        let flush_bytes = |inline_rate| (writer_rate * period(inline_rate)).max(self.record_bytes);
        let are_all_inlined = flush_bytes(rate) <= FORWARDED_INLINE_BYTES && rate * period(rate) <= FULL_COMMIT_BYTES;
        let inlining_writers = match (are_all_inlined, flush_bytes(writer_rate) <= OWN_INLINE_BYTES) {
            (true, _) => writers,
            (false, true) => 1.0,
            (false, false) => 0.0,
        };
        let writer_uploads = (1.0 / interval)
            .min(writer_rate / self.record_bytes)
            .min(writer_rate / self.min_upload_bytes(inlining_writers));
        let segments =
            (writers - inlining_writers) * writer_uploads.max(writer_rate / FULL_SEGMENT_BYTES.max(self.record_bytes));
        let commits = match inlining_writers == 0.0 && self.writers == 1 {
            true => segments.min(1.0 / PUT_SECONDS),
            false => 1.0 / period(writer_rate * inlining_writers),
        };
        FreshObjects {
            commits,
            inline: ObjectRate {
                count: if inlining_writers > 0.0 { commits } else { 0.0 },
                bytes: writer_rate * inlining_writers,
            },
            segments: ObjectRate { count: segments, bytes: writer_rate * (writers - inlining_writers) },
        }
    }

    /// The least size of a segment that is uploaded, since a smaller one is inlined.
    fn min_upload_bytes(&self, inlining_writers: f64) -> f64 {
        if inlining_writers == 0.0 && self.writers == 1 { OWN_INLINE_BYTES } else { FORWARDED_INLINE_BYTES }
    }

    /// The writes and the reads that the writers make each second.
    fn ingest_requests(&self, fresh: &FreshObjects) -> (f64, f64) {
        // A sequencer that commits twice in two seconds lists the inbox.
        let listings = 0.5 * (2.0 * fresh.commits - 1.0).clamp(0.0, 1.0);
        // An audit looks for deleted or overwritten commits. The first commit that comes more than a second after the
        // last audit starts another, which takes two reads, or three after a pause.
        let audits = if fresh.commits < 1.0 { 3.0 * fresh.commits } else { 2.0 / (1.0 + 0.5 / fresh.commits) };
        // The committer also reads each commit back, or lists the commits of ten seconds at once if that costs less.
        let (listings, audits) =
            if fresh.commits > 1.2 { (listings + 0.1, audits) } else { (listings, audits + fresh.commits) };
        (
            fresh.commits + fresh.segments.count + listings,
            fresh.commits + audits + f64::from(self.writers) * fresh.polls(),
        )
    }

    /// The GETs that the readers make each second. Every block holds a little of each reader's partitions, so each
    /// reader reads every block.
    fn reader_gets(&self, fresh: &FreshObjects) -> f64 {
        f64::from(self.readers) * (fresh.gets() + fresh.polls())
    }
}

impl FreshObjects {
    /// The GETs each second that it takes to read all fresh records once.
    fn gets(&self) -> f64 {
        let gets = |ObjectRate { count, bytes }| {
            if count > 0.0 { count * (bytes / count / MAX_GET_BYTES).ceil() } else { 0.0 }
        };
        gets(self.inline) + gets(self.segments)
    }

    /// The reads each second with which one node polls the bucket. It polls 1.25 s after it has heard of a commit and
    /// then each second, with two reads each time.
    fn polls(&self) -> f64 {
        // On average, 0.75 s of each gap between commits passes without a poll.
        if self.commits < 0.8 { 2.0 * (1.0 - 0.75 * self.commits) } else { 0.0 }
    }
}

impl KafkaCost {
    fn new(workload: &Workload) -> Self {
        let stored_bytes = KAFKA_REPLICAS * workload.bytes_per_second * workload.retention.as_secs_f64();
        let storage_dollars_per_month = stored_bytes / GIB * DISK_DOLLARS;
        let copied_bytes = (KAFKA_REPLICAS - 1.0) * workload.bytes_per_second * MONTH_SECONDS;
        let replication_dollars_per_month = copied_bytes / GIB * CROSS_ZONE_DOLLARS;
        Self {
            stored_bytes: stored_bytes as u64,
            storage_dollars_per_month,
            replication_dollars_per_month,
            dollars_per_month: storage_dollars_per_month + replication_dollars_per_month,
        }
    }
}
