//! Reassignments and ACLs, as far as a lone broker without an authorizer has them.

use kafka_protocol::messages::alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic};
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::list_partition_reassignments_request::ListPartitionReassignmentsTopics;
use kafka_protocol::messages::*;
use siltlog_metadata::access::{AclOperation, ResourceType};

use crate::differential::stage::{Played, Stage};
use crate::requests::acl;

/// In an ACL filter, as a type of resource or of pattern, an operation or a permission.
const ANY: i8 = 1;

pub fn reassignments(stage: &mut Stage<'_>) -> Played {
    stage.create(&[("a", 4, &[])])?;
    for version in 0..=1 {
        stage.ask_in(version..=version, |d| {
            let own = Some(vec![d.broker()]);
            let lists = [own.clone(), None, Some(Vec::new()), Some(vec![BrokerId(7)]), own];
            let partitions = lists.into_iter().zip(0..);
            let partitions = Vec::from_iter(
                partitions.map(|(ids, index)| new!(d, ReassignablePartition { partition_index: index, replicas: ids })),
            );
            let topics = ["a", "missing"]
                .map(|name| new!(d, ReassignableTopic { name: d.own(name).into(), partitions: partitions.clone() }));
            new!(d, AlterPartitionReassignmentsRequest { topics: topics.into(), allow_replication_factor_change[1..]: false })
        })?;
    }
    stage.ask(|_| ListPartitionReassignmentsRequest::default())?;
    stage.ask(|d| {
        let topics = ["a", "missing"].map(|name| {
            new!(d, ListPartitionReassignmentsTopics { name: d.own(name).into(), partition_indexes: vec![0, 9] })
        });
        new!(d, ListPartitionReassignmentsRequest { topics: Some(topics.into()) })
    })?;
    stage.settle()
}

pub fn acls_without_an_authorizer(stage: &mut Stage<'_>) -> Played {
    for version in 1..=3 {
        stage.ask_in(version..=version, |_| {
            let request = DescribeAclsRequest::default().with_resource_type_filter(ANY).with_pattern_type_filter(ANY);
            request.with_operation(ANY).with_permission_type(ANY)
        })?;
        stage.ask_in(version..=version, |_| {
            CreateAclsRequest::default().with_creations(vec![acl("ann", ResourceType::Topic, "a", AclOperation::Read)])
        })?;
        stage.ask_in(version..=version, |_| {
            let filter = DeleteAclsFilter::default().with_resource_type_filter(ANY).with_pattern_type_filter(ANY);
            DeleteAclsRequest::default().with_filters(vec![filter.with_operation(ANY).with_permission_type(ANY)])
        })?;
    }
    Ok(())
}
