//! Checks the APIs for consumer groups and their offsets. Each check has its own group, named after its topic.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::*;

use super::ApiSweep;
use crate::groups::{GroupMember, commit, heartbeat, join, sync};
use crate::wire::{name, text};

impl ApiSweep {
    pub(super) fn check_offsets(&mut self, key: ApiKey, topic: &str) {
        let (group, version) = (GroupId(text(topic)), self.version);
        let mut first = commit(topic, None, topic, 7);
        first.topics[0].partitions[0].committed_leader_epoch = 0;
        self.wire.call(&first, 9);
        let expected = match key {
            ApiKey::OffsetCommit => {
                assert_eq!(self.call(commit(topic, None, topic, 8)).topics[0].partitions[0].error_code, 0);
                8
            }
            ApiKey::OffsetFetch if version < 8 => {
                let requested = offset_fetch_request::OffsetFetchRequestTopic::default().with_name(name(topic));
                let request = OffsetFetchRequest::default().with_group_id(group);
                let found = self.call(request.with_topics(Some(vec![requested.with_partition_indexes(vec![0, 1])])));
                let found = found.topics[0]
                    .partitions
                    .iter()
                    .map(|partition| (partition.committed_offset, partition.metadata.clone()));
                assert_eq!(Vec::from_iter(found), [(7, Some(text("m"))), (-1, Some(text("")))]);
                7
            }
            ApiKey::OffsetFetch => {
                let requested = offset_fetch_request::OffsetFetchRequestTopics::default().with_name(name(topic));
                let all =
                    offset_fetch_request::OffsetFetchRequestGroup::default().with_group_id(group).with_topics(None);
                let none = all
                    .clone()
                    .with_group_id(text("none").into())
                    .with_topics(Some(vec![requested.with_partition_indexes(vec![0])]));
                let found = self.call(OffsetFetchRequest::default().with_groups(vec![all, none])).groups;
                let found = found.iter().map(|group| &group.topics[0].partitions[0]);
                assert_eq!(
                    Vec::from_iter(
                        found.map(|partition| (partition.committed_offset, partition.committed_leader_epoch))
                    ),
                    [(7, 0), (-1, -1)]
                );
                7
            }
            ApiKey::OffsetDelete => {
                let to_delete = offset_delete_request::OffsetDeleteRequestTopic::default().with_name(name(topic));
                let request = OffsetDeleteRequest::default().with_group_id(group);
                let deleted = self.call(request.with_topics(vec![to_delete.with_partitions(vec![Default::default()])]));
                assert_eq!((deleted.error_code, deleted.topics[0].partitions[0].error_code), (0, 0));
                -1
            }
            _ => {
                let deleted =
                    self.call(DeleteGroupsRequest::default().with_groups_names(vec![group, text("none").into()]));
                assert_eq!(
                    Vec::from_iter(deleted.results.iter().map(|result| result.error_code)),
                    [0, Code::GroupIdNotFound.code()]
                );
                -1
            }
        };
        assert_eq!(self.wire.committed(topic, topic), expected);
    }

    /// The group's member is static, to check that old versions still work although they have no field for an instance
    /// id.
    pub(super) fn check_classic_group(&mut self, key: ApiKey, topic: &str) {
        let (group, version, instance) = (GroupId(text(topic)), self.version, Some(text("instance")));
        let joined = self.wire.call(&join(topic, &text("")).with_group_instance_id(instance.clone()), 9);
        let member_identity = GroupMember(joined.member_id, joined.generation_id);
        if key == ApiKey::SyncGroup {
            return assert_eq!(self.call(sync(topic, &member_identity)).assignment, "task");
        }
        self.wire.call(&sync(topic, &member_identity), 5);
        match key {
            ApiKey::JoinGroup => {
                let request =
                    join(topic, &member_identity.0).with_rebalance_timeout_ms(if version > 0 { 600_000 } else { -1 });
                let again = self.call(request);
                assert_eq!(
                    (again.generation_id, &again.leader, &again.members[0].metadata[..]),
                    (member_identity.1 + 1, &member_identity.0, &b"wish"[..])
                );
                assert_eq!(
                    self.call(join(topic, &text("nobody")).with_rebalance_timeout_ms(-1)).error_code,
                    Code::UnknownMemberId.code()
                );
            }
            ApiKey::Heartbeat => assert_eq!(self.call(heartbeat(topic, &member_identity)).error_code, 0),
            ApiKey::LeaveGroup => {
                let request = LeaveGroupRequest::default().with_group_id(group);
                let leaver = leave_group_request::MemberIdentity::default().with_group_instance_id(instance);
                let request = if version < 3 {
                    request.with_member_id(member_identity.0.clone())
                } else {
                    request.with_members(vec![leaver])
                };
                assert_eq!(self.call(request).error_code, 0);
                assert_eq!(
                    self.wire.call(&heartbeat(topic, &member_identity), 4).error_code,
                    Code::UnknownMemberId.code()
                );
            }
            ApiKey::ListGroups => {
                let filter = |since, word| Vec::from_iter((version >= since).then(|| text(word)));
                let request = ListGroupsRequest::default()
                    .with_states_filter(filter(4, "stable"))
                    .with_types_filter(filter(5, "Classic"));
                let listed = self.call(request).groups;
                assert!(listed.iter().any(|entry| entry.group_id == group && entry.protocol_type == text("opaque")));
                assert!(version < 4 || listed.iter().all(|entry| entry.group_state == text("Stable")));
            }
            _ => {
                let found =
                    self.call(DescribeGroupsRequest::default().with_groups(vec![group, text("none").into()])).groups;
                assert_eq!(
                    (&*found[0].group_state, &found[0].members[0].member_assignment[..]),
                    ("Stable", &b"task"[..])
                );
                assert_eq!((&*found[1].group_state, found[1].error_code != 0), ("Dead", version >= 6));
            }
        }
    }

    pub(super) fn check_consumer_group(&mut self, key: ApiKey, topic: &str, id: uuid::Uuid) {
        let request =
            ConsumerGroupHeartbeatRequest::default().with_group_id(text(topic).into()).with_member_id(text("m"));
        let first =
            request.clone().with_rebalance_timeout_ms(600_000).with_subscribed_topic_names(Some(vec![name(topic)]));
        let joined = self.wire.call(&first.with_topic_partitions(Some(Vec::new())), 1);
        assert_eq!(joined.assignment.unwrap().topic_partitions[0].partitions, [0, 1, 2]);
        if key == ApiKey::ConsumerGroupHeartbeat {
            let owned = consumer_group_heartbeat_request::TopicPartitions::default()
                .with_topic_id(id)
                .with_partitions(vec![0, 1, 2]);
            let next = request.with_member_epoch(joined.member_epoch).with_topic_partitions(Some(vec![owned]));
            let response = self.call(next.with_subscribed_topic_names(Some(vec![name("none")])));
            assert_eq!((response.error_code, response.assignment.unwrap().topic_partitions.len()), (0, 0));
        } else {
            let found =
                self.call(ConsumerGroupDescribeRequest::default().with_group_ids(vec![text(topic).into()])).groups;
            assert_eq!(
                (&*found[0].group_state, &found[0].members[0].assignment.topic_partitions[0].topic_name),
                ("Stable", &name(topic))
            );
        }
    }
}
