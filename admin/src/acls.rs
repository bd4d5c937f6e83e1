//! Adding and removing ACLs.

use serde::Serialize;
use siltlog_metadata::access::{ANY, AccessChange, Acl, Acls, CLUSTER_NAME, ResourceType};

use crate::{Admin, AdminError, check_user_name};

/// An ACL as `siltlog acl list` shows it. The field names are part of the product's interface.
#[derive(Debug, Serialize)]
pub struct AclReport {
    pub user: String,
    /// `allow` or `deny`.
    pub permission: &'static str,
    pub operation: &'static str,
    pub resource: &'static str,
    pub name: String,
    /// `literal` or `prefixed`.
    pub pattern: &'static str,
    pub host: String,
}

const MAX_NAME_BYTES: usize = 1024;

impl Admin {
    /// Adds all of `acls` or none of them. Adding an ACL that already exists is not an error.
    pub async fn add_acls(&self, acls: Vec<Acl>) -> Result<(), AdminError> {
        acls.iter().try_for_each(check_acl)?;
        self.change_access("", AccessChange::AddAcls(Acls { acls })).await
    }

    pub async fn remove_acls(&self, acls: Vec<Acl>) -> Result<(), AdminError> {
        self.change_access("", AccessChange::RemoveAcls(Acls { acls })).await
    }
}

impl From<&Acl> for AclReport {
    fn from(acl: &Acl) -> Self {
        Self {
            user: acl.user.clone(),
            permission: if acl.denies { "deny" } else { "allow" },
            operation: acl.operation().name(),
            resource: acl.kind().name(),
            name: acl.name.clone(),
            pattern: if acl.is_prefixed { "prefixed" } else { "literal" },
            host: acl.host.clone(),
        }
    }
}

/// Checks an ACL's user name, resource name and host.
pub fn check_acl(acl: &Acl) -> Result<(), AdminError> {
    if acl.user != ANY {
        check_user_name(&acl.user)?;
    }
    Err(AdminError::InvalidAccess(match acl.kind() {
        _ if !(1..=MAX_NAME_BYTES).contains(&acl.name.len()) => "an ACL's resource must be 1 to 1,024 bytes long",
        _ if !Acl::is_host(&acl.host) => "an ACL's host must be *, an IP address, or a block such as 10.0.0.0/8",
        ResourceType::Cluster if acl.name != CLUSTER_NAME => "the only cluster that an ACL can name is kafka-cluster",
        _ => return Ok(()),
    }))
}
