//! Groups: what a thousand of them ask of the store when they are idle, and when they all commit beside producers.

use std::time::{Duration, Instant};

use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

use crate::cluster::{Cluster, Layout, TOPIC, latency};
use crate::options::Options;
use crate::report::{Bound, Section, cell, median};
use crate::requests::Requests;
use crate::rounds::{alternate, in_threads};
use crate::wire::{Wire, name, text};

const GROUPS: usize = 1000;
/// Java's heartbeats are 3 or 5 s apart, and its commits 5 s.
const INTERVAL: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Load {
    Idle,
    Moving,
    MovingBesideOrders,
}

/// A group's only member, with its own connection.
pub struct Member {
    wire: Wire,
    group: GroupId,
    id: StrBytes,
    generation: i32,
    is_classic: bool,
}

struct Sample {
    requests: Requests,
    commit_ms: Option<f64>,
    acknowledged_ms: Option<f64>,
}

impl Member {
    pub fn join(address: &str, number: usize) -> Self {
        let (mut wire, group) = (Wire::connect(address), GroupId(text(&format!("group-{number}"))));
        let is_classic = number.is_multiple_of(2);
        let (id, generation) = if is_classic {
            let request = JoinGroupRequest::default().with_group_id(group.clone()).with_protocol_type(text("bench"));
            let protocols = vec![JoinGroupRequestProtocol::default().with_name(text("none"))];
            let joined = wire.call(&request.with_session_timeout_ms(45_000).with_protocols(protocols), 3);
            let sync =
                SyncGroupRequest::default().with_group_id(group.clone()).with_generation_id(joined.generation_id);
            assert_eq!(wire.call(&sync.with_member_id(joined.member_id.clone()), 3).error_code, 0);
            (joined.member_id, joined.generation_id)
        } else {
            let request =
                ConsumerGroupHeartbeatRequest::default().with_group_id(group.clone()).with_member_id(text("m"));
            let request =
                request.with_rebalance_timeout_ms(300_000).with_subscribed_topic_names(Some(vec![name(TOPIC)]));
            (text("m"), wire.call(&request.with_topic_partitions(Some(Vec::new())), 1).member_epoch)
        };
        Self { wire, group, id, generation, is_classic }
    }

    pub fn heartbeat(&mut self) {
        let (group, id) = (self.group.clone(), self.id.clone());
        let code = if self.is_classic {
            let request = HeartbeatRequest::default().with_group_id(group).with_member_id(id);
            self.wire.call(&request.with_generation_id(self.generation), 4).error_code
        } else {
            let request = ConsumerGroupHeartbeatRequest::default().with_group_id(group).with_member_id(id);
            self.wire.call(&request.with_member_epoch(self.generation), 1).error_code
        };
        assert_eq!(code, 0);
    }

    pub fn commit(&mut self, offset: i64) {
        let partitions = vec![OffsetCommitRequestPartition::default().with_committed_offset(offset)];
        let request = OffsetCommitRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_generation_id_or_member_epoch(self.generation)
            .with_topics(vec![OffsetCommitRequestTopic::default().with_name(name(TOPIC)).with_partitions(partitions)]);
        assert_eq!(self.wire.call(&request, 9).topics[0].partitions[0].error_code, 0);
    }

    /// Returns how long each commit took, in milliseconds.
    fn live(&mut self, load: Load, from: Instant, until: Instant) -> Vec<f64> {
        let turns = (0..).map(|turn| (turn, from + INTERVAL * turn)).take_while(|(_, at)| *at < until);
        let act = |(turn, at): (u32, Instant)| {
            std::thread::sleep(at.saturating_duration_since(Instant::now()));
            self.heartbeat();
            let began = Instant::now();
            self.commit(if load == Load::Idle { 0 } else { i64::from(turn) + 1 });
            began.elapsed().as_secs_f64() * 1000.0
        };
        turns.map(act).collect()
    }
}

pub fn run(options: &Options, section: &Section) {
    let seconds = options.seconds.unwrap_or(15);
    let loads = [Load::Idle, Load::Moving, Load::MovingBesideOrders];
    let results = alternate(options.rounds, &loads, |load, round| run_once(options, load, round, seconds));
    let on = |at: usize, figure: &dyn Fn(&Sample) -> Option<f64>| median(results[at].1.iter().filter_map(figure));
    let puts = |at| on(at, &|sample| Some(sample.requests.puts as f64 / f64::from(seconds)));
    let others = |at| on(at, &|sample| Some((sample.requests.all - sample.requests.puts) as f64 / f64::from(seconds)));
    let most_puts = results[0].1.iter().map(|one| one.requests.puts as f64 / f64::from(seconds)).reduce(f64::max);
    let requests = [
        [
            section.target("PUTs for idle groups, in the worst round", Bound::AtMost(0.0), most_puts, 1),
            section.target("Reads a second for idle groups", Bound::AtMost(4.0), others(0), 1),
        ],
        [cell(puts(1), 1), cell(others(1), 1)],
        [section.target("PUTs a second for orders and commits", Bound::AtMost(12.0), puts(2), 1), cell(others(2), 1)],
    ];
    let row = |(at, [puts, reads]): (usize, [String; 2])| {
        let [commit, acknowledged] = [on(at, &|one| one.commit_ms), on(at, &|one| one.acknowledged_ms)];
        let label = ["Unchanged", "Moving", "Moving, beside orders"][at];
        [label.to_owned(), puts, reads, cell(commit, 0), cell(acknowledged, 0)]
    };
    let headings = ["Offsets", "PUTs a second", "Reads a second", "Commit p50, ms", "Orders' ack p50, ms"];
    section.table(headings, requests.into_iter().enumerate().map(row));
}

fn run_once(options: &Options, load: Load, round: u32, seconds: u32) -> Sample {
    let cluster = Cluster::start(options, Layout { writers: 1, partitions: 24, readers: 0 }, round);
    let address = cluster.writers[0].address();
    let mut members: Vec<_> = in_threads(0..GROUPS, |number| {
        // Apart, or they would overflow the listener's queue.
        std::thread::sleep(Duration::from_millis(2 * number as u64));
        let mut member = Member::join(address, number);
        member.commit(0);
        member
    });
    let producer = (load == Load::MovingBesideOrders).then(|| cluster.begin_orders(options, seconds));
    cluster.store.proxy().clear();
    let (from, window) = (Instant::now(), Duration::from_secs(seconds.into()));
    let commits_ms = in_threads(members.iter_mut().zip(0..), |(member, number)| {
        member.live(load, from + INTERVAL * number / GROUPS as u32, from + window)
    });
    let requests = Requests::counted_by(cluster.store.proxy());
    let acknowledged_ms = producer.map(|mut producer| latency(&mut producer).p50_ms);
    eprintln!("{} PUTs", requests.puts);
    Sample { requests, commit_ms: median(commits_ms.into_iter().flatten()), acknowledged_ms }
}
