//! Scripted scenarios for partition reassignments and ACLs, as far as a single broker without an authorizer supports
//! them.

use kafka_protocol::messages::alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic};
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::list_partition_reassignments_request::ListPartitionReassignmentsTopics;
use kafka_protocol::messages::*;
use siltlog_metadata::access::{AclOperation, ResourceType};

use crate::differential::harness::{Harness, ScenarioResult};
use crate::requests::acl;

/// In an ACL filter, this matches any resource type, pattern type, operation or permission.
const ANY: i8 = 1;

pub fn reassignments(harness: &mut Harness<'_>) -> ScenarioResult {
    harness.create_topics(&[("a", 4, &[])])?;
    for version in 0..=1 {
        harness.call_in(version..=version, |g| {
            let own = Some(vec![g.broker()]);
            let lists = [own.clone(), None, Some(Vec::new()), Some(vec![BrokerId(7)]), own];
            let partitions = lists.into_iter().zip(0..);
            let partitions = Vec::from_iter(
                partitions
                    .map(|(ids, index)| message!(g, ReassignablePartition { partition_index: index, replicas: ids })),
            );
            let topics = ["a", "missing"].map(|name| {
                message!(g, ReassignableTopic { name: g.prefixed(name).into(), partitions: partitions.clone() })
            });
            message!(g, AlterPartitionReassignmentsRequest {
                topics: topics.into(),
                allow_replication_factor_change[1..]: false,
            })
        })?;
    }
    harness.call(|_| ListPartitionReassignmentsRequest::default())?;
    harness.call(|g| {
        let topics = ["a", "missing"].map(|name| {
            message!(
                g,
                ListPartitionReassignmentsTopics { name: g.prefixed(name).into(), partition_indexes: vec![0, 9] }
            )
        });
        message!(g, ListPartitionReassignmentsRequest { topics: Some(topics.into()) })
    })?;
    harness.await_topics()
}

pub fn acls_without_an_authorizer(harness: &mut Harness<'_>) -> ScenarioResult {
    for version in 1..=3 {
        harness.call_in(version..=version, |_| {
            let request = DescribeAclsRequest::default().with_resource_type_filter(ANY).with_pattern_type_filter(ANY);
            request.with_operation(ANY).with_permission_type(ANY)
        })?;
        harness.call_in(version..=version, |_| {
            CreateAclsRequest::default().with_creations(vec![acl("ann", ResourceType::Topic, "a", AclOperation::Read)])
        })?;
        harness.call_in(version..=version, |_| {
            let filter = DeleteAclsFilter::default().with_resource_type_filter(ANY).with_pattern_type_filter(ANY);
            DeleteAclsRequest::default().with_filters(vec![filter.with_operation(ANY).with_permission_type(ANY)])
        })?;
    }
    Ok(())
}
