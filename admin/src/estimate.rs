//! What a steady load would cost a month on S3, worked out from how writers, readers and the compactor use a bucket.
//!
//! The benchmark holds these sums against counted requests, so a change in any of those habits shows there.

use std::time::Duration;

use serde::Serialize;
use siltlog_manifest::MAX_INLINE_BYTES;

use crate::ClassComparison;
use crate::prices::GIB;

/// Records that come evenly, to nodes with default settings but for the flush interval.
#[derive(Debug, Clone, Copy)]
pub struct Load {
    /// As producers send them, to all writers together.
    pub bytes_per_second: f64,
    pub record_bytes: f64,
    pub retention: Duration,
    pub flush_interval: Duration,
    pub writers: u32,
    /// Nodes that are no writers, and together serve live consumers of everything.
    pub readers: u32,
    /// The size of sealed records over their size as they were sent.
    pub stored_ratio: f64,
    /// How often in a month all that is retained is read from the bucket.
    pub replays: f64,
    /// The class of sealed records, unless it is STANDARD.
    pub storage_class: Option<ClassComparison>,
}

/// In dollars.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Tariff {
    pub gib_month: f64,
    /// PUT and LIST.
    pub thousand_writes: f64,
    /// GET and HEAD.
    pub thousand_reads: f64,
}

/// The field names are part of the product's interface.
#[derive(Debug, Serialize)]
pub struct Estimate {
    /// Once retention is reached.
    pub stored_bytes: u64,
    /// With what a storage class bills for objects that go before its minimum time.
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
    pub prices: Tariff,
}

#[derive(Debug, Serialize)]
pub struct RequestCost {
    pub purpose: &'static str,
    pub writes_per_second: f64,
    pub reads_per_second: f64,
    pub dollars_per_month: f64,
}

/// With three replicas in three zones, on disks that are full to the last byte.
#[derive(Debug, Serialize)]
pub struct KafkaCost {
    pub stored_bytes: u64,
    pub storage_dollars_per_month: f64,
    pub replication_dollars_per_month: f64,
    pub dollars_per_month: f64,
}

/// The objects that writers make in a second.
struct Fresh {
    commits: f64,
    /// Those commits that have records riding in them, and the bytes of the records.
    ridden: Objects,
    segments: Objects,
}

#[derive(Default, Clone, Copy)]
struct Objects {
    count: f64,
    bytes: f64,
}

const MIB: f64 = (1 << 20) as f64;
const MONTH_SECONDS: f64 = 730.0 * 3600.0;

// S3 Standard's mean times, which limit how many commits can follow one another.
const PUT_SECONDS: f64 = 0.063;
const PUT_SECONDS_PER_MIB: f64 = 0.021;
/// The HEAD after a commit, and the moment that producers get to answer.
const TURN_SECONDS: f64 = 0.015;

const FULL_SEGMENT_BYTES: f64 = 8.0 * MIB;
const FULL_COMMIT_BYTES: f64 = 8.0 * MIB;
const OWN_RIDE_BYTES: f64 = MAX_INLINE_BYTES as f64;
const FORWARDED_RIDE_BYTES: f64 = OWN_RIDE_BYTES / 8.0;
/// The most that is read with one GET.
const STRETCH_BYTES: f64 = 4.0 * MIB;
const PASS_SECONDS: f64 = 54.0;
const GRACE_SECONDS: f64 = 600.0;
/// Its share of the default `--memory`, beside other roles.
const COMPACTOR_BYTES: f64 = 244.0 * MIB;
const SEAL_WINDOW_BYTES: f64 = COMPACTOR_BYTES / 4.0;
const PART_BYTES: f64 = COMPACTOR_BYTES / 24.0;
const CLOSED_SEGMENT_BYTES: f64 = 48.0 * MIB;
const KEYS_PER_LIST: f64 = 1000.0;
/// Pages come one after another. Past this, collections grow further apart.
const MAX_LISTS_PER_SECOND: f64 = 30.0;

const KAFKA_REPLICAS: f64 = 3.0;
// AWS's in us-east-1, for a GiB: gp3 disks for a month, and traffic between zones, which is billed at both ends.
const DISK_DOLLARS: f64 = 0.08;
const CROSS_ZONE_DOLLARS: f64 = 0.02;

impl Tariff {
    // S3 Standard's in us-east-1.
    pub const THOUSAND_WRITES: f64 = 0.005;
    pub const THOUSAND_READS: f64 = 0.0004;
}

impl Estimate {
    pub fn new(load: Load, prices: Tariff) -> Self {
        let fresh = load.fresh();
        let retained_bytes = load.bytes_per_second * load.stored_ratio * load.retention.as_secs_f64();
        // Fresh objects wait for a pass, and then for one to two graces.
        let stored_bytes = retained_bytes + load.bytes_per_second * (PASS_SECONDS + 1.5 * GRACE_SECONDS);
        let rates = [
            ("ingest", load.ingest(&fresh)),
            ("compactor", load.upkeep(&fresh, retained_bytes)),
            ("readers", (0.0, load.tailing(&fresh))),
            ("replays", (0.0, load.replays * retained_bytes / STRETCH_BYTES / MONTH_SECONDS)),
        ];
        let requests = Vec::from(rates.map(|(purpose, (writes_per_second, reads_per_second))| {
            let thousandths = writes_per_second * prices.thousand_writes + reads_per_second * prices.thousand_reads;
            let dollars_per_month = thousandths / 1000.0 * MONTH_SECONDS;
            RequestCost { purpose, writes_per_second, reads_per_second, dollars_per_month }
        }));
        let sum = |figure: fn(&RequestCost) -> f64| requests.iter().map(figure).sum::<f64>();
        let (class_price, retrieval_price) = load
            .storage_class
            .map_or((prices.gib_month, 0.0), |class| (class.dollars_per_gib_month, class.retrieval_dollars_per_gib));
        let storage_dollars_per_month =
            (retained_bytes * class_price + (stored_bytes - retained_bytes) * prices.gib_month) / GIB;
        let retrieval_dollars_per_month = load.replays * retained_bytes / GIB * retrieval_price;
        Self {
            stored_bytes: stored_bytes as u64,
            storage_dollars_per_month,
            retrieval_dollars_per_month,
            storage_class: load.storage_class,
            writes_per_second: sum(|one| one.writes_per_second),
            reads_per_second: sum(|one| one.reads_per_second),
            request_dollars_per_month: sum(|one| one.dollars_per_month),
            dollars_per_month: storage_dollars_per_month
                + retrieval_dollars_per_month
                + sum(|one| one.dollars_per_month),
            kafka: KafkaCost::new(&load),
            requests,
            prices,
        }
    }

    /// The shortest of the usual flush intervals that takes a fifth off this estimate of `load`, and the monthly dollars
    /// with it. Each is tried, because a longer interval is not always cheaper.
    pub fn cheaper_flush_interval(&self, load: Load) -> Option<(Duration, f64)> {
        let usual = [250, 500, 1000].map(Duration::from_millis);
        let longer = usual.into_iter().filter(|interval| *interval > load.flush_interval);
        let bill = |flush_interval| Self::new(Load { flush_interval, ..load }, self.prices).dollars_per_month;
        longer.map(|interval| (interval, bill(interval))).find(|(_, dollars)| *dollars < 0.8 * self.dollars_per_month)
    }
}

impl Load {
    fn fresh(&self) -> Fresh {
        let (rate, writers) = (self.bytes_per_second, f64::from(self.writers));
        let (interval, records) = (self.flush_interval.as_secs_f64(), rate / self.record_bytes);
        // A commit that carries records takes longer, and more of them gather meanwhile.
        let period = |riding_rate: f64| {
            let busy_share = (PUT_SECONDS_PER_MIB * riding_rate / MIB).min(0.99);
            interval.max((PUT_SECONDS + TURN_SECONDS) / (1.0 - busy_share)).max(1.0 / records)
        };
        let each = rate / writers;
        let flush_bytes = |riding_rate| (each * period(riding_rate)).max(self.record_bytes);
        let all_ride = flush_bytes(rate) <= FORWARDED_RIDE_BYTES && rate * period(rate) <= FULL_COMMIT_BYTES;
        let riders = match (all_ride, flush_bytes(each) <= OWN_RIDE_BYTES) {
            (true, _) => writers,
            (false, true) => 1.0,
            (false, false) => 0.0,
        };
        let uploads_each = (1.0 / interval).min(each / self.record_bytes).min(each / self.ride_bytes(riders));
        let segments = (writers - riders) * uploads_each.max(each / FULL_SEGMENT_BYTES.max(self.record_bytes));
        let commits = match riders == 0.0 && self.writers == 1 {
            true => segments.min(1.0 / PUT_SECONDS),
            false => 1.0 / period(each * riders),
        };
        Fresh {
            commits,
            ridden: Objects { count: if riders > 0.0 { commits } else { 0.0 }, bytes: each * riders },
            segments: Objects { count: segments, bytes: each * (writers - riders) },
        }
    }

    /// No segment that is uploaded is smaller.
    fn ride_bytes(&self, riders: f64) -> f64 {
        if riders == 0.0 && self.writers == 1 { OWN_RIDE_BYTES } else { FORWARDED_RIDE_BYTES }
    }

    /// Like the next, it gives writes and reads a second.
    fn ingest(&self, fresh: &Fresh) -> (f64, f64) {
        // A sequencer that commits twice in two seconds lists the inbox.
        let listings = 0.5 * (2.0 * fresh.commits - 1.0).clamp(0.0, 1.0);
        // The first commit that comes more than a second after the last audit brings another, of two reads.
        // After a pause it has three.
        let audits = if fresh.commits < 1.0 { 3.0 * fresh.commits } else { 2.0 / (1.0 + 0.5 / fresh.commits) };
        // Each commit is read back, or those of ten seconds are listed if that costs less.
        let (listings, audits) =
            if fresh.commits > 1.2 { (listings + 0.1, audits) } else { (listings, audits + fresh.commits) };
        (
            fresh.commits + fresh.segments.count + listings,
            fresh.commits + audits + f64::from(self.writers) * fresh.polls(),
        )
    }

    fn upkeep(&self, fresh: &Fresh, retained_bytes: f64) -> (f64, f64) {
        let rate = self.bytes_per_second;
        // Less than a MiB waits for more, up to ten passes.
        let seal_seconds = (MIB / rate).clamp(PASS_SECONDS, 10.0 * PASS_SECONDS);
        let jobs = (rate * seal_seconds / SEAL_WINDOW_BYTES).ceil() / seal_seconds;
        let segment_bytes = rate * self.stored_ratio / jobs;
        // An upload in parts also has a beginning, a note and an end.
        let puts = |size_bytes: f64| if size_bytes < PART_BYTES { 1.0 } else { (size_bytes / PART_BYTES).ceil() + 3.0 };
        // Each job ends in a commit. What is sealed small is merged about once.
        let merged_rate = if segment_bytes < CLOSED_SEGMENT_BYTES { rate * self.stored_ratio } else { 0.0 };
        let writes = jobs * (puts(segment_bytes) + 1.0) + merged_rate / PART_BYTES;
        let reads = fresh.gets() + jobs + merged_rate / STRETCH_BYTES;
        // A collection lists the bucket, and takes a few commits, a checkpoint and a marker.
        let objects = retained_bytes / segment_bytes.max(CLOSED_SEGMENT_BYTES)
            + 2.0 * GRACE_SECONDS * (fresh.commits + fresh.segments.count);
        (writes + ((objects / KEYS_PER_LIST + 10.0) / GRACE_SECONDS).min(MAX_LISTS_PER_SECOND), reads)
    }

    /// Every block holds a little of each reader's partitions, so each reads them all.
    fn tailing(&self, fresh: &Fresh) -> f64 {
        f64::from(self.readers) * (fresh.gets() + fresh.polls())
    }
}

impl Fresh {
    /// To read all the records once.
    fn gets(&self) -> f64 {
        let gets =
            |Objects { count, bytes }| if count > 0.0 { count * (bytes / count / STRETCH_BYTES).ceil() } else { 0.0 };
        gets(self.ridden) + gets(self.segments)
    }

    /// A node looks at the bucket 1.25 s after it has heard of a commit and then each second, with two reads.
    fn polls(&self) -> f64 {
        // On average 0.75 s of each wait is too short for that.
        if self.commits < 0.8 { 2.0 * (1.0 - 0.75 * self.commits) } else { 0.0 }
    }
}

impl KafkaCost {
    fn new(load: &Load) -> Self {
        let stored_bytes = KAFKA_REPLICAS * load.bytes_per_second * load.retention.as_secs_f64();
        let storage_dollars_per_month = stored_bytes / GIB * DISK_DOLLARS;
        let copied_bytes = (KAFKA_REPLICAS - 1.0) * load.bytes_per_second * MONTH_SECONDS;
        let replication_dollars_per_month = copied_bytes / GIB * CROSS_ZONE_DOLLARS;
        Self {
            stored_bytes: stored_bytes as u64,
            storage_dollars_per_month,
            replication_dollars_per_month,
            dollars_per_month: storage_dollars_per_month + replication_dollars_per_month,
        }
    }
}
