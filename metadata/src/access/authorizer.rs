//! The one check of what a principal may do. Every listener uses it, and so do forwarded requests.

use std::net::{IpAddr, Ipv4Addr};

use super::{ANY, Access, Acl, AclOperation, AclsByName, Login, Resource, ResourceType, User};
use crate::SchemaId;
use crate::State;
use crate::schemas::Schemas;
use crate::tables::Table;

/// Who a request is from.
#[derive(Debug, Clone, PartialEq)]
pub struct Principal {
    /// It is `None` at a node without logins, where anyone may do anything.
    pub login: Option<Login>,
    pub address: IpAddr,
}

/// Says what one principal may do, as of one state.
#[derive(Debug, Clone)]
pub struct Authorizer(Option<RestrictedUser>);

/// A user who is subject to ACLs.
#[derive(Debug, Clone)]
struct RestrictedUser {
    user: String,
    address: IpAddr,
    /// It is empty for a user who has been deleted, so that not even the ACLs for everyone count.
    access: Access,
}

/// The principal may not do what was asked.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Denied {
    pub kind: ResourceType,
    /// The address that the request came from.
    pub address: IpAddr,
    message: String,
}

impl Login {
    pub fn of(user: &User) -> Self {
        Self { user: user.name.clone(), since: user.since }
    }

    /// The user who logged in; `None` once they have been deleted, even if another user has the name now.
    pub fn find<'a>(&self, state: &'a State) -> Option<&'a User> {
        state.access.user(&self.user).filter(|user| user.since == self.since)
    }
}

impl Principal {
    /// Rebuilds a principal that was stored, or that another node has passed on.
    pub fn from_stored(login: Option<Login>, host: &str) -> Self {
        Self { login, address: host.parse().unwrap_or(Ipv4Addr::UNSPECIFIED.into()) }
    }

    pub fn authorizer(&self, state: &State) -> Authorizer {
        Authorizer(self.login.as_ref().and_then(|login| {
            let access = match login.find(state) {
                Some(user) if user.is_admin => return None,
                Some(_) => state.access.clone(),
                None => Access::default(),
            };
            Some(RestrictedUser { user: login.user.clone(), address: self.address, access })
        }))
    }
}

impl Authorizer {
    /// Allows everything. A command uses this, since it holds the keys to the bucket anyway.
    pub const UNLIMITED: Self = Self(None);

    pub fn is_unlimited(&self) -> bool {
        self.0.is_none()
    }

    /// Whether the principal may read any subject that has the schema.
    pub fn may_read_schema(&self, schemas: &Schemas, id: SchemaId) -> bool {
        schemas.uses(id).any(|found| self.may(AclOperation::Read, Resource::Subject(found.subject)))
    }

    /// Whether some ACL allows the operation and none denies it.
    pub fn may(&self, operation: AclOperation, resource: Resource<'_>) -> bool {
        let (kind, name) = resource.type_and_name();
        self.0.as_ref().is_none_or(|restricted| restricted.may(operation, kind, name, false))
    }

    /// Like [`Self::may`], with an error that says what is missing.
    pub fn check(&self, operation: AclOperation, resource: Resource<'_>) -> Result<(), Denied> {
        match self.0.as_ref().filter(|_| !self.may(operation, resource)) {
            None => Ok(()),
            Some(RestrictedUser { user, address, .. }) => {
                let message = format!("user {user:?} lacks the right {} on {resource}", operation.name());
                Err(Denied { kind: resource.type_and_name().0, address: *address, message })
            }
        }
    }

    /// Checks the permission to create a topic. That permission on the cluster covers every topic.
    pub fn check_create(&self, topic: &str) -> Result<(), Denied> {
        let on_topic = self.check(AclOperation::Create, Resource::Topic(topic));
        if self.may(AclOperation::Create, Resource::Cluster) { Ok(()) } else { on_topic }
    }

    /// Checks an operation on a table, which has the ACLs of its topic's name, or of its last name once it is deleted.
    /// If another topic has had that name since, the name's ACLs may be meant for other people. The operation must then
    /// be allowed on every topic too.
    pub fn check_table(&self, operation: AclOperation, state: &State, table: &Table) -> Result<(), Denied> {
        let (id, name) = (table.definition.topic, table.topic_name.as_str());
        self.check(operation, Resource::Topic(name))?;
        let is_name_reused = || {
            state.topic(id).is_none()
                && state.topic_named(name).or_else(|| state.last_deleted(name)).is_some_and(|topic| topic.id != id)
        };
        if !self.is_unlimited() && is_name_reused() { self.check(operation, Resource::Topic(ANY)) } else { Ok(()) }
    }

    /// Whether there could be a resource of this kind on which the operation is allowed.
    pub fn may_on_some(&self, operation: AclOperation, kind: ResourceType) -> bool {
        let Some(restricted) = &self.0 else { return true };
        let acls = [&restricted.user, ANY].into_iter().flat_map(|user| restricted.access.acls_of(user));
        let mut allowances = acls.filter(|acl| acl.kind() == kind && !acl.denies);
        allowances.any(|acl| restricted.may(operation, kind, &acl.name, acl.is_prefixed))
    }

    /// The allowed operations, as the bits of Kafka's `authorized_operations` field.
    pub fn bits(&self, resource: Resource<'_>) -> i32 {
        let allowed =
            resource.type_and_name().0.operations().iter().filter(|operation| self.may(**operation, resource));
        allowed.fold(0, |bits, operation| bits | 1 << *operation as i32)
    }
}

impl RestrictedUser {
    /// With `is_prefix`, asks about some longer name that begins with `name`.
    fn may(&self, operation: AclOperation, kind: ResourceType, name: &str, is_prefix: bool) -> bool {
        let (mut is_allowed, mut is_denied) = (false, false);
        let mut consider = |acls: &Vec<Acl>| {
            for acl in acls.iter().filter(|acl| acl.applies_to(operation, self.address)) {
                *(if acl.denies { &mut is_denied } else { &mut is_allowed }) = true;
            }
        };
        for user in [&self.user, ANY] {
            if let Some(literal) = self.access.names(user, kind as i32, false) {
                [literal.get(name).filter(|_| !is_prefix), literal.get(ANY)]
                    .into_iter()
                    .flatten()
                    .for_each(&mut consider);
            }
            if let Some(prefixed) = self.access.names(user, kind as i32, true) {
                prefixes(prefixed, name).for_each(&mut consider);
            }
        }
        is_allowed && !is_denied
    }
}

/// The ACLs whose names are prefixes of `name`. It takes a few look-ups, however many ACLs there are.
fn prefixes<'a>(names: &'a AclsByName, mut name: &'a str) -> impl Iterator<Item = &'a Vec<Acl>> {
    std::iter::from_fn(move || {
        loop {
            let (nearest, acls) = names.get_prev(name)?;
            let shared = nearest.bytes().zip(name.bytes()).take_while(|(a, b)| a == b).count();
            name = &name[..name.floor_char_boundary(shared.min(nearest.len() - 1))];
            if shared == nearest.len() {
                return Some(acls);
            }
        }
    })
}
