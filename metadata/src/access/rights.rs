//! The one check of what a caller may do, for every door and for what is relayed.

use std::net::{IpAddr, Ipv4Addr};

use prost::Message;
use serde::Serialize;

use super::{ANY, Access, Acl, AclOperation, Names, Resource, ResourceType, User};
use crate::State;

#[derive(Debug, Clone, PartialEq)]
pub struct Principal {
    /// `None` at a node without logins, where anyone may do anything.
    pub login: Option<Login>,
    pub address: IpAddr,
}

/// Who has logged in. Tags are part of the format.
#[derive(Clone, PartialEq, Serialize, Message)]
pub struct Login {
    #[prost(string, tag = "1")]
    pub user: String,
    /// The user's.
    #[prost(uint64, tag = "2")]
    pub since: u64,
}

/// What a caller may do, as of one state.
#[derive(Debug, Clone)]
pub struct Authorizer(Option<Limited>);

#[derive(Debug, Clone)]
struct Limited {
    user: String,
    address: IpAddr,
    /// Empty for a user who has been deleted, so that not even the ACLs for anyone count.
    access: Access,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Denied {
    pub kind: ResourceType,
    /// The caller's.
    pub address: IpAddr,
    message: String,
}

impl Login {
    pub fn of(user: &User) -> Self {
        Self { user: user.name.clone(), since: user.since }
    }

    /// `None` once the user has been deleted, even if another has the name now.
    pub fn find<'a>(&self, state: &'a State) -> Option<&'a User> {
        state.access.user(&self.user).filter(|user| user.since == self.since)
    }
}

impl Principal {
    /// One that was stored, or passed on by another node.
    pub fn recall(login: Option<Login>, host: &str) -> Self {
        Self { login, address: host.parse().unwrap_or(Ipv4Addr::UNSPECIFIED.into()) }
    }

    pub fn authorizer(&self, state: &State) -> Authorizer {
        Authorizer(self.login.as_ref().and_then(|login| {
            let access = match login.find(state) {
                Some(user) if user.is_admin => return None,
                Some(_) => state.access.clone(),
                None => Access::default(),
            };
            Some(Limited { user: login.user.clone(), address: self.address, access })
        }))
    }
}

impl Authorizer {
    /// Those of a command, which holds the keys to the bucket.
    pub const UNLIMITED: Self = Self(None);

    pub fn is_unlimited(&self) -> bool {
        self.0.is_none()
    }

    /// Some ACL must allow it, and none deny it.
    pub fn may(&self, operation: AclOperation, resource: Resource<'_>) -> bool {
        let (kind, name) = resource.parts();
        self.0.as_ref().is_none_or(|limited| limited.may(operation, kind, name, false))
    }

    pub fn check(&self, operation: AclOperation, resource: Resource<'_>) -> Result<(), Denied> {
        match self.0.as_ref().filter(|_| !self.may(operation, resource)) {
            None => Ok(()),
            Some(Limited { user, address, .. }) => {
                let message = format!("user {user:?} lacks the right {} on {resource}", operation.name());
                Err(Denied { kind: resource.parts().0, address: *address, message })
            }
        }
    }

    /// The right on the cluster covers every topic.
    pub fn check_create(&self, topic: &str) -> Result<(), Denied> {
        let on_topic = self.check(AclOperation::Create, Resource::Topic(topic));
        if self.may(AclOperation::Create, Resource::Cluster) { Ok(()) } else { on_topic }
    }

    /// Whether there could be a resource of this kind for which it is allowed.
    pub fn may_on_some(&self, operation: AclOperation, kind: ResourceType) -> bool {
        let Some(limited) = &self.0 else { return true };
        let acls = [&limited.user, ANY].into_iter().flat_map(|user| limited.access.acls_of(user));
        let mut allowances = acls.filter(|acl| acl.kind() == kind && !acl.denies);
        allowances.any(|acl| limited.may(operation, kind, &acl.name, acl.is_prefixed))
    }

    /// Kafka's field of authorized operations.
    pub fn bits(&self, resource: Resource<'_>) -> i32 {
        let allowed = resource.parts().0.operations().iter().filter(|operation| self.may(**operation, resource));
        allowed.fold(0, |bits, operation| bits | 1 << *operation as i32)
    }
}

impl Limited {
    /// With `is_prefix`, on some longer name that begins like this.
    fn may(&self, operation: AclOperation, kind: ResourceType, name: &str, is_prefix: bool) -> bool {
        let (mut is_allowed, mut is_denied) = (false, false);
        let mut heed = |acls: &Vec<Acl>| {
            for acl in acls.iter().filter(|acl| acl.governs(operation, self.address)) {
                *(if acl.denies { &mut is_denied } else { &mut is_allowed }) = true;
            }
        };
        for user in [&self.user, ANY] {
            if let Some(literal) = self.access.names(user, kind as i32, false) {
                [literal.get(name).filter(|_| !is_prefix), literal.get(ANY)].into_iter().flatten().for_each(&mut heed);
            }
            if let Some(prefixed) = self.access.names(user, kind as i32, true) {
                prefixes(prefixed, name).for_each(&mut heed);
            }
        }
        is_allowed && !is_denied
    }
}

/// Those whose names begin `name`, in a few look-ups however many there are.
fn prefixes<'a>(names: &'a Names, mut name: &'a str) -> impl Iterator<Item = &'a Vec<Acl>> {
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
