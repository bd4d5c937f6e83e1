//! Groups: the requests that a thousand groups cause when they are idle, and when they all commit offsets beside
//! producers.

use std::time::{Duration, Instant};

use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

use crate::cluster::{Cluster, Layout, TOPIC, latency};
use crate::connection::{Connection, str_bytes, topic_name};
use crate::options::Options;
use crate::report::{Bound, Section, cell, median};
use crate::requests::Requests;
use crate::rounds::{alternate, in_threads};

const GROUPS: usize = 1000;
/// Java's heartbeats are 3 or 5 s apart, and its commits 5 s.
const INTERVAL: Duration = Duration::from_secs(3);

/// Whether the committed offsets change, and whether orders are produced meanwhile.
#[derive(Debug, Clone, Copy, PartialEq)]
enum GroupLoad {
    Idle,
    Moving,
    MovingBesideOrders,
}

/// A group's only member, with its own connection.
pub struct Member {
    connection: Connection,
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
    /// Joins group `number`. Even-numbered groups use the classic protocol, and the others that of KIP-848.
    pub fn join(address: &str, number: usize) -> Self {
        let (mut connection, group) = (Connection::connect(address), GroupId(str_bytes(&format!("group-{number}"))));
        let is_classic = number.is_multiple_of(2);
        let (id, generation) = if is_classic {
            let request =
                JoinGroupRequest::default().with_group_id(group.clone()).with_protocol_type(str_bytes("bench"));
            let protocols = vec![JoinGroupRequestProtocol::default().with_name(str_bytes("none"))];
            let joined = connection.call(&request.with_session_timeout_ms(45_000).with_protocols(protocols), 3);
            let sync =
                SyncGroupRequest::default().with_group_id(group.clone()).with_generation_id(joined.generation_id);
            assert_eq!(connection.call(&sync.with_member_id(joined.member_id.clone()), 3).error_code, 0);
            (joined.member_id, joined.generation_id)
        } else {
            let request =
                ConsumerGroupHeartbeatRequest::default().with_group_id(group.clone()).with_member_id(str_bytes("m"));
            let request =
                request.with_rebalance_timeout_ms(300_000).with_subscribed_topic_names(Some(vec![topic_name(TOPIC)]));
            (str_bytes("m"), connection.call(&request.with_topic_partitions(Some(Vec::new())), 1).member_epoch)
        };
        Self { connection, group, id, generation, is_classic }
    }

    pub fn heartbeat(&mut self) {
        let (group, id) = (self.group.clone(), self.id.clone());
        let code = if self.is_classic {
            let request = HeartbeatRequest::default().with_group_id(group).with_member_id(id);
            self.connection.call(&request.with_generation_id(self.generation), 4).error_code
        } else {
            let request = ConsumerGroupHeartbeatRequest::default().with_group_id(group).with_member_id(id);
            self.connection.call(&request.with_member_epoch(self.generation), 1).error_code
        };
        assert_eq!(code, 0);
    }

    pub fn commit(&mut self, offset: i64) {
        let partitions = vec![OffsetCommitRequestPartition::default().with_committed_offset(offset)];
        let request = OffsetCommitRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_generation_id_or_member_epoch(self.generation)
            .with_topics(vec![
                OffsetCommitRequestTopic::default().with_name(topic_name(TOPIC)).with_partitions(partitions),
            ]);
        assert_eq!(self.connection.call(&request, 9).topics[0].partitions[0].error_code, 0);
    }

    /// Sends a heartbeat and an offset commit at every interval. Returns how long each commit took, in milliseconds.
    fn heartbeat_and_commit(&mut self, load: GroupLoad, from: Instant, until: Instant) -> Vec<f64> {
        let schedule = (0..).map(|number| (number, from + INTERVAL * number)).take_while(|(_, due)| *due < until);
        let step = |(number, due): (u32, Instant)| {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            self.heartbeat();
            let began = Instant::now();
            self.commit(if load == GroupLoad::Idle { 0 } else { i64::from(number) + 1 });
            began.elapsed().as_secs_f64() * 1000.0
        };
        schedule.map(step).collect()
    }
}

pub fn run(options: &Options, section: &Section) {
    let seconds = options.seconds.unwrap_or(15);
    let loads = [GroupLoad::Idle, GroupLoad::Moving, GroupLoad::MovingBesideOrders];
    let results = alternate(options.rounds, &loads, |load, round| run_once(options, load, round, seconds));
    let median_of =
        |index: usize, figure: &dyn Fn(&Sample) -> Option<f64>| median(results[index].1.iter().filter_map(figure));
    let puts = |index| median_of(index, &|sample| Some(sample.requests.puts as f64 / f64::from(seconds)));
    let others = |index| {
        median_of(index, &|sample| Some((sample.requests.all - sample.requests.puts) as f64 / f64::from(seconds)))
    };
    let max_puts = results[0].1.iter().map(|sample| sample.requests.puts as f64 / f64::from(seconds)).reduce(f64::max);
    let requests = [
        [
            section.target("PUTs for idle groups, in the worst round", Bound::AtMost(0.0), max_puts, 1),
            section.target("Reads a second for idle groups", Bound::AtMost(4.0), others(0), 1),
        ],
        [cell(puts(1), 1), cell(others(1), 1)],
        [section.target("PUTs a second for orders and commits", Bound::AtMost(12.0), puts(2), 1), cell(others(2), 1)],
    ];
    let row = |(index, [puts, reads]): (usize, [String; 2])| {
        let [commit, acknowledged] =
            [median_of(index, &|sample| sample.commit_ms), median_of(index, &|sample| sample.acknowledged_ms)];
        let label = ["Unchanged", "Moving", "Moving, beside orders"][index];
        [label.to_owned(), puts, reads, cell(commit, 0), cell(acknowledged, 0)]
    };
    let headings = ["Offsets", "PUTs a second", "Reads a second", "Commit p50, ms", "Orders' ack p50, ms"];
    section.table(headings, requests.into_iter().enumerate().map(row));
}

fn run_once(options: &Options, load: GroupLoad, round: u32, seconds: u32) -> Sample {
    let cluster = Cluster::start(options, Layout { writers: 1, partitions: 24, readers: 0 }, round);
    let address = cluster.writers[0].address();
    let mut members: Vec<_> = in_threads(0..GROUPS, |number| {
        // The members connect one after another, because together they would overflow the listener's backlog.
        std::thread::sleep(Duration::from_millis(2 * number as u64));
        let mut member = Member::join(address, number);
        member.commit(0);
        member
    });
    let producer = (load == GroupLoad::MovingBesideOrders).then(|| cluster.begin_orders(options, seconds));
    cluster.store.proxy().clear();
    let (from, window) = (Instant::now(), Duration::from_secs(seconds.into()));
    let commits_ms = in_threads(members.iter_mut().zip(0..), |(member, number)| {
        member.heartbeat_and_commit(load, from + INTERVAL * number / GROUPS as u32, from + window)
    });
    let requests = Requests::counted_by(cluster.store.proxy());
    let acknowledged_ms = producer.map(|mut producer| latency(&mut producer).p50_ms);
    eprintln!("{} PUTs", requests.puts);
    Sample { requests, commit_ms: median(commits_ms.into_iter().flatten()), acknowledged_ms }
}
