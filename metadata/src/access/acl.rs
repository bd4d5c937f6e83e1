//! ACLs, in Kafka's model.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;

use super::{Acl, AclOperation, ResourceType};

/// As a user, a host or a literal name, this matches every one.
pub const ANY: &str = "*";
/// The name of the only resource of type `Cluster`.
pub const CLUSTER_NAME: &str = "kafka-cluster";

/// Something that an operation is done to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resource<'a> {
    Topic(&'a str),
    Group(&'a str),
    Cluster,
    TransactionalId(&'a str),
    Subject(&'a str),
}

impl Acl {
    /// Whether `text` is valid as the host of an ACL.
    pub fn is_host(text: &str) -> bool {
        text == ANY || network(text).is_some()
    }

    pub(super) fn is_valid(&self) -> bool {
        let is_known = ResourceType::try_from(self.kind).is_ok() && AclOperation::try_from(self.operation).is_ok();
        is_known && !self.name.is_empty() && Self::is_host(&self.host)
    }

    /// Whether the ACL allows or denies this operation from this address, on a resource that it names.
    pub(super) fn applies_to(&self, operation: AclOperation, address: IpAddr) -> bool {
        use AclOperation::*;
        let is_implied = matches!(
            (self.operation(), operation),
            (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
        );
        // A serializer reads a subject's schemas as well as registering them, and settings are seen with the subject.
        let is_implied = is_implied
            || (self.kind() == ResourceType::Subject
                && matches!((self.operation(), operation), (Write, Read) | (AlterConfigs, Describe)));
        ([All, operation].contains(&self.operation()) || (is_implied && !self.denies))
            && (self.host == ANY || network(&self.host).is_some_and(|network| network.contains(&address)))
    }
}

/// Parses a network, or a single address as a network of one.
fn network(host: &str) -> Option<IpNet> {
    host.parse().ok().or_else(|| Some(host.parse::<IpAddr>().ok()?.to_canonical().into()))
}

impl ResourceType {
    pub fn name(self) -> &'static str {
        match self {
            Self::Topic => "topic",
            Self::Group => "group",
            Self::Cluster => "cluster",
            Self::TransactionalId => "transactional-id",
            Self::Subject => "subject",
        }
    }

    /// The operations that mean something for this type of resource.
    pub fn operations(self) -> &'static [AclOperation] {
        use AclOperation::*;
        match self {
            Self::Topic => &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs],
            Self::Group => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            Self::Cluster => &[Create, Alter, Describe, ClusterAction, DescribeConfigs, AlterConfigs, IdempotentWrite],
            Self::TransactionalId => &[Write, Describe],
            Self::Subject => &[Read, Write, Delete, Describe, AlterConfigs],
        }
    }
}

impl AclOperation {
    pub fn name(self) -> &'static str {
        match self {
            Self::All => "all",
            Self::Read => "read",
            Self::Write => "write",
            Self::Create => "create",
            Self::Delete => "delete",
            Self::Alter => "alter",
            Self::Describe => "describe",
            Self::ClusterAction => "cluster-action",
            Self::DescribeConfigs => "describe-configs",
            Self::AlterConfigs => "alter-configs",
            Self::IdempotentWrite => "idempotent-write",
        }
    }
}

impl<'a> Resource<'a> {
    pub fn type_and_name(self) -> (ResourceType, &'a str) {
        match self {
            Self::Topic(name) => (ResourceType::Topic, name),
            Self::Group(name) => (ResourceType::Group, name),
            Self::Cluster => (ResourceType::Cluster, CLUSTER_NAME),
            Self::TransactionalId(id) => (ResourceType::TransactionalId, id),
            Self::Subject(name) => (ResourceType::Subject, name),
        }
    }
}

impl fmt::Display for Resource<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.type_and_name() {
            (ResourceType::Cluster, _) => out.write_str("the cluster"),
            // The name is cut short because an error may repeat it for each partition of a request.
            (kind, name) => {
                let quoted = format!("{:?}", &name[..name.floor_char_boundary(256)]);
                write!(out, "{} {quoted:.258}", kind.name())
            }
        }
    }
}
