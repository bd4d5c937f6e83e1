//! Processes that share one faulty bucket.

use std::collections::BTreeMap;
use std::time::Duration;

use siltlog_metadata::{
    BatchInfo, BlockInfo, CreateTopic, Epoch, Offset, ProducerEpoch, ProducerSequence, Refusal, Request, SegmentId,
    SegmentInfo, TopicId,
};
use siltlog_store::faulty::{Bucket, Client, Fault};
use siltlog_store::{Access, RequestKind};
use tokio::time::sleep;

use crate::chain::keys;
use crate::{MAX_INLINE_BYTES, Manifest, ManifestError, ManifestOptions, OrderingGroup, PendingOutcome};

pub const VOLUME_COMMITS: u64 = 5;
const LARGE_BYTES: usize = MAX_INLINE_BYTES + 1;
/// How long a process is paused. It is shorter than a request's deadline, so no request times out.
pub const PAUSE: Duration = Duration::from_secs(8);

/// A manifest, and the client through which faults are injected into its requests.
pub struct Process {
    pub client: Client,
    pub manifest: Manifest,
}

fn topic() -> TopicId {
    1.into()
}

pub async fn open(client: &Client, access: Access) -> Result<Manifest, ManifestError> {
    Manifest::open(
        client.store.clone(),
        ManifestOptions { volume_commits: VOLUME_COMMITS, ..ManifestOptions::new(access) },
    )
    .await
}

/// Opens the store, and creates the topic if it is not there yet.
pub async fn start(bucket: &Bucket, seed: u64) -> Process {
    let client = bucket.client(seed);
    let manifest = open(&client, Access::Create).await.unwrap();
    if manifest.snapshot().topic(topic()).is_none() {
        let create = Request::CreateTopic(CreateTopic {
            topic: topic(),
            name: "t".into(),
            partitions: 1,
            config: BTreeMap::new(),
        });
        manifest.submit(create).await.unwrap();
    }
    Process { client, manifest }
}

pub async fn two_processes() -> (Bucket, Process, Process) {
    let bucket = Bucket::default();
    let (a, b) = (start(&bucket, 1).await, start(&bucket, 2).await);
    (bucket, a, b)
}

impl Process {
    /// Appends one record, whose bytes begin with `label`.
    pub fn send_as(
        &self,
        label: u16,
        size_bytes: usize,
        sequence: Option<i32>,
        groups: Vec<OrderingGroup>,
    ) -> PendingOutcome {
        let mut body = vec![0; size_bytes];
        body[..2].copy_from_slice(&label.to_be_bytes());
        let sequence = sequence.map(|first| ProducerSequence {
            producer_id: 7,
            producer_epoch: ProducerEpoch::ZERO,
            first_sequence: first,
            must_start_at_zero: false,
            transaction: None,
        });
        let size_bytes = size_bytes as u32;
        let batch = BatchInfo {
            topic: topic(),
            partition: 0,
            size_bytes,
            record_count: 1,
            min_timestamp_ms: 0,
            max_timestamp_ms: 0,
            ..BatchInfo::with_sequence(sequence)
        };
        let blocks = vec![BlockInfo { crc32c: 0, batches: vec![batch] }];
        self.manifest.append(
            SegmentInfo {
                id: SegmentId::from_random(self.manifest.host().random()),
                blocks,
                keyed_appends: Vec::new(),
            },
            vec![body.into()],
            groups,
        )
    }

    pub fn send(&self, label: u16) -> PendingOutcome {
        self.send_as(label, 2, None, Vec::new())
    }

    /// Appends a record that is too large to be inlined.
    pub fn send_large(&self, label: u16) -> PendingOutcome {
        self.send_as(label, LARGE_BYTES, None, Vec::new())
    }

    pub fn requests(&self, kind: RequestKind) -> u64 {
        self.client.store.meter().usage(kind).requests
    }

    /// Holds up every request, as if the process had been stopped just before it.
    pub fn pause(&self) {
        self.client.inject(|_, _| Some(Fault::Delay(PAUSE)));
    }

    /// Ends a pause, late enough that the write which it held up is answered before any read.
    pub async fn resume(&self) {
        sleep(PAUSE / 2).await;
        self.client.heal();
    }

    /// Commits something other than records until `volume` has begun and the one before has its checkpoint.
    pub async fn advance_to(&self, volume: u64) {
        while self.manifest.snapshot().next_slot().volume < volume {
            self.manifest.submit(Request::RaiseFloor(0)).await.unwrap();
        }
        self.manifest.finish_background_writes().await;
    }

    pub async fn raise_floor(&self) {
        self.manifest.submit(Request::AdvanceEpoch(())).await.unwrap();
        self.manifest.submit(Request::RaiseFloor(self.manifest.snapshot().epoch().0)).await.unwrap();
    }

    /// Collects as a compactor must: markers in order, then whatever nothing refers to.
    pub async fn collect(&self) {
        let store = &self.client.store;
        let checkpoints = store.list(keys::CHECKPOINTS, "").await.unwrap();
        let newest = checkpoints.last().and_then(|key| keys::parse_checkpoint(key)).unwrap_or(0);
        for volume in 0..newest {
            store.upload(&keys::retired(volume), &[]).await.unwrap();
        }
        let state = self.manifest.sync().await.unwrap();
        let kept: Vec<_> = state
            .topic(topic())
            .unwrap()
            .partition(0)
            .unwrap()
            .extents_from(Offset::ZERO)
            .map(|extent| keys::block(&extent.block).0)
            .collect();
        let mut dead = store.list("", "").await.unwrap();
        dead.retain(|key| {
            let is_old = (keys::checkpoint(0)..keys::checkpoint(newest)).contains(key)
                || (keys::volume(0)..keys::volume(newest)).contains(key)
                || (keys::segment(Epoch::ZERO, 0.into())..keys::segment(state.floor(), 0.into())).contains(key);
            is_old && !kept.contains(key)
        });
        store.delete(&dead).await.unwrap();
    }
}

/// Waits for the offset of an appended record.
pub async fn offset(pending: PendingOutcome) -> Result<i64, Refusal> {
    let outcome = pending.await.unwrap().batches[0];
    outcome.refusal().map_or(Ok(outcome.base_offset), Err)
}

/// The labels of the records, as a process that has nothing but the bucket finds them.
pub async fn replay(bucket: &Bucket) -> Vec<u16> {
    let client = bucket.client(99);
    let state = open(&client, Access::Read).await.unwrap().snapshot();
    let mut labels = Vec::new();
    for extent in state.topic(topic()).unwrap().partition(0).unwrap().extents_from(Offset::ZERO) {
        let (key, range) = keys::block(&extent.block);
        let bytes = client.store.get_range(&key, range).await.unwrap().unwrap_or_else(|| panic!("{key} is gone"));
        labels.push(u16::from_be_bytes([bytes[0], bytes[1]]));
    }
    labels
}

/// The error that a new process gets when it opens the store.
pub async fn open_error(bucket: &Bucket) -> String {
    open(&bucket.client(99), Access::Read).await.err().expect("it opened").to_string()
}
