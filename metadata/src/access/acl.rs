//! ACLs, in Kafka's model and with its numbers. Tags are part of the format.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use prost::{Enumeration, Message};
use serde::Serialize;

/// As a user, a host or a literal name, it stands for every one.
pub const ANY: &str = "*";
/// The name of the one resource of its kind.
pub const CLUSTER_NAME: &str = "kafka-cluster";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Message)]
pub struct Acl {
    #[prost(string, tag = "1")]
    pub user: String,
    #[prost(enumeration = "ResourceType", tag = "2")]
    pub kind: i32,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(bool, tag = "4")]
    pub is_prefixed: bool,
    #[prost(enumeration = "AclOperation", tag = "5")]
    pub operation: i32,
    #[prost(bool, tag = "6")]
    pub denies: bool,
    /// An address, or a block of them such as `10.0.0.0/8`.
    #[prost(string, tag = "7")]
    pub host: String,
}

#[derive(Clone, PartialEq, Serialize, Message)]
#[serde(transparent)]
pub struct Acls {
    #[prost(message, repeated, tag = "1")]
    pub acls: Vec<Acl>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Enumeration)]
pub enum ResourceType {
    Topic = 2,
    Group = 3,
    Cluster = 4,
    TransactionalId = 5,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Enumeration)]
pub enum AclOperation {
    All = 2,
    Read = 3,
    Write = 4,
    Create = 5,
    Delete = 6,
    Alter = 7,
    Describe = 8,
    ClusterAction = 9,
    DescribeConfigs = 10,
    AlterConfigs = 11,
    IdempotentWrite = 12,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resource<'a> {
    Topic(&'a str),
    Group(&'a str),
    Cluster,
    TransactionalId(&'a str),
}

impl Acl {
    pub fn is_host(text: &str) -> bool {
        text == ANY || block(text).is_some()
    }

    pub(super) fn is_sound(&self) -> bool {
        let is_known = ResourceType::try_from(self.kind).is_ok() && AclOperation::try_from(self.operation).is_ok();
        is_known && !self.name.is_empty() && Self::is_host(&self.host)
    }

    /// Whether it has a say on a resource that it names.
    pub(super) fn governs(&self, operation: AclOperation, address: IpAddr) -> bool {
        use AclOperation::*;
        let is_implied = matches!(
            (self.operation(), operation),
            (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
        );
        ([All, operation].contains(&self.operation()) || (is_implied && !self.denies))
            && (self.host == ANY || block(&self.host).is_some_and(|block| block.contains(&address)))
    }
}

fn block(host: &str) -> Option<IpNet> {
    host.parse().ok().or_else(|| Some(host.parse::<IpAddr>().ok()?.to_canonical().into()))
}

impl ResourceType {
    pub fn name(self) -> &'static str {
        match self {
            Self::Topic => "topic",
            Self::Group => "group",
            Self::Cluster => "cluster",
            Self::TransactionalId => "transactional-id",
        }
    }

    /// Those that mean something for it.
    pub fn operations(self) -> &'static [AclOperation] {
        use AclOperation::*;
        match self {
            Self::Topic => &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs],
            Self::Group => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            Self::Cluster => &[Create, Alter, Describe, ClusterAction, DescribeConfigs, AlterConfigs, IdempotentWrite],
            Self::TransactionalId => &[Write, Describe],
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
    pub fn parts(self) -> (ResourceType, &'a str) {
        match self {
            Self::Topic(name) => (ResourceType::Topic, name),
            Self::Group(name) => (ResourceType::Group, name),
            Self::Cluster => (ResourceType::Cluster, CLUSTER_NAME),
            Self::TransactionalId(id) => (ResourceType::TransactionalId, id),
        }
    }
}

impl fmt::Display for Resource<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.parts() {
            (ResourceType::Cluster, _) => out.write_str("the cluster"),
            // An error may be repeated for each partition of a request.
            (kind, name) => {
                let quoted = format!("{:?}", &name[..name.floor_char_boundary(256)]);
                write!(out, "{} {quoted:.258}", kind.name())
            }
        }
    }
}
