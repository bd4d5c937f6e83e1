//! Users and ACLs: who may log in, and what each of them may do.

mod acl;
mod authorizer;
mod decide;
mod user;

use std::sync::Arc;

use imbl::OrdMap;

pub use self::acl::{ANY, CLUSTER_NAME, Resource};
pub use self::authorizer::{Authorizer, Denied, Principal};
pub(crate) use self::decide::decide;
use crate::apply::{require, require_known};
use crate::checkpoint::CheckpointSize;
use crate::feature::Feature;
pub use crate::proto::access::access_request::Change as AccessChange;
pub use crate::proto::access::*;
use crate::{Checkpoint, Contradiction, Fact, FormatLevel, Request, State};

pub const MAX_USERS: usize = 10_000;
pub const MAX_ACLS: usize = 100_000;

/// The users' and ACLs' part of the state.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct Access {
    users: OrdMap<Arc<str>, Arc<User>>,
    /// The ACLs by user, and then by the type of resource and whether the name is a prefix.
    acls: OrdMap<Arc<str>, OrdMap<(i32, bool), AclsByName>>,
    acl_count: usize,
    pepper: Option<Pepper>,
    revision: u64,
}

/// ACLs by the name of their resource. Each list is sorted.
type AclsByName = OrdMap<Arc<str>, Vec<Acl>>;

impl State {
    pub fn access(&self) -> &Access {
        &self.access
    }
}

impl Access {
    /// A counter that changes whenever a user or an ACL does.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn user(&self, name: &str) -> Option<&User> {
        self.users.get(name).map(Arc::as_ref)
    }

    /// All users, sorted by name.
    pub fn users(&self) -> impl Iterator<Item = &User> {
        self.users.values().map(Arc::as_ref)
    }

    /// The store has a pepper from the time that its first user is created.
    pub fn pepper(&self) -> Option<&Pepper> {
        self.pepper.as_ref()
    }

    /// All ACLs, sorted by user.
    pub fn acls(&self) -> impl Iterator<Item = &Acl> {
        self.acls.keys().flat_map(|user| self.acls_of(user))
    }

    /// The ACLs that name exactly this user. Those for everyone are not included.
    pub fn acls_of(&self, user: &str) -> impl Iterator<Item = &Acl> + use<'_> {
        self.acls.get(user).into_iter().flat_map(OrdMap::values).flat_map(OrdMap::values).flatten()
    }

    fn names(&self, user: &str, kind: i32, is_prefixed: bool) -> Option<&AclsByName> {
        self.acls.get(user)?.get(&(kind, is_prefixed))
    }

    fn has(&self, acl: &Acl) -> bool {
        let held = self.names(&acl.user, acl.kind, acl.is_prefixed).and_then(|names| names.get(&*acl.name));
        held.is_some_and(|held| held.binary_search(acl).is_ok())
    }

    pub(crate) fn choose_pepper(&mut self, pepper: &Pepper) -> Result<(), Contradiction> {
        require(self.pepper.replace(pepper.clone()).is_none(), "it chooses the pepper again")
    }

    pub(crate) fn put_user(&mut self, user: &User) -> Result<(), Contradiction> {
        user.verifiers.iter().try_for_each(|verifier| require_known::<Mechanism>(verifier.mechanism))?;
        require(user.verifiers.iter().all(Verifier::is_valid), "it has a verifier that cannot be used")?;
        self.users.insert(user.name.as_str().into(), Arc::new(user.clone()));
        self.revision = self.revision.wrapping_add(1);
        Ok(())
    }

    pub(crate) fn delete_user(&mut self, name: &str) -> Result<(), Contradiction> {
        self.revision = self.revision.wrapping_add(1);
        require(self.users.remove(name).is_some(), "it deletes a user who does not exist")
    }

    pub(crate) fn add_acls(&mut self, acls: &[Acl]) -> Result<(), Contradiction> {
        self.revision = self.revision.wrapping_add(1);
        acls.iter().try_for_each(|acl| {
            require_known::<ResourceType>(acl.kind).and(require_known::<AclOperation>(acl.operation))?;
            require(acl.is_valid(), "it has an ACL that cannot be read")?;
            let kinds = self.acls.entry(acl.user.as_str().into()).or_default();
            let held =
                kinds.entry((acl.kind, acl.is_prefixed)).or_default().entry(acl.name.as_str().into()).or_default();
            let index = held.binary_search(acl).err().ok_or(Contradiction("it adds an ACL twice"))?;
            held.insert(index, acl.clone());
            self.acl_count += 1;
            Ok(())
        })
    }

    pub(crate) fn remove_acls(&mut self, acls: &[Acl]) -> Result<(), Contradiction> {
        self.revision = self.revision.wrapping_add(1);
        acls.iter().try_for_each(|acl| self.remove(acl).ok_or(Contradiction("it removes an ACL that does not exist")))
    }

    fn remove(&mut self, acl: &Acl) -> Option<()> {
        let kinds = self.acls.get_mut(&*acl.user)?;
        let names = kinds.get_mut(&(acl.kind, acl.is_prefixed))?;
        let held = names.get_mut(&*acl.name)?;
        held.remove(held.binary_search(acl).ok()?);
        self.acl_count -= 1;
        if held.is_empty() {
            names.remove(&*acl.name);
        }
        if names.is_empty() {
            kinds.remove(&(acl.kind, acl.is_prefixed));
        }
        if kinds.is_empty() {
            self.acls.remove(&*acl.user);
        }
        Some(())
    }
}

impl From<AccessChange> for Request {
    fn from(change: AccessChange) -> Self {
        Self::Access(AccessRequest { change: Some(change) })
    }
}

pub(crate) struct Hooks;

impl Feature for Hooks {
    fn store(&self, state: &State, checkpoint: &mut Checkpoint) {
        let access = &state.access;
        let (users, acls) = (access.users().cloned().collect(), access.acls().cloned().collect());
        checkpoint.access = StoredAccess { users, acls, pepper: access.pepper.clone(), revision: access.revision };
    }

    fn restore(&self, state: &mut State, checkpoint: &mut Checkpoint) -> Result<(), Contradiction> {
        let (access, stored) = (&mut state.access, &mut checkpoint.access);
        stored.users.iter().try_for_each(|user| access.put_user(user))?;
        access.add_acls(&stored.acls)?;
        (access.pepper, access.revision) = (stored.pepper.take(), stored.revision);
        Ok(())
    }

    fn measure(&self, state: &State, size: &mut CheckpointSize) {
        size.large_entries += (state.access.users.len() + state.access.acl_count) as u64;
    }

    fn required_level(&self, request: &Request) -> FormatLevel {
        match request {
            Request::Access(AccessRequest { change: Some(AccessChange::AddAcls(Acls { acls })) })
                if acls.iter().any(|acl| acl.kind() == ResourceType::Subject) =>
            {
                FormatLevel::SECOND
            }
            _ => FormatLevel::FIRST,
        }
    }

    fn check_forwarded(&self, request: &Request) -> Result<(), Contradiction> {
        match request {
            Request::Access(AccessRequest { change: None }) => Err(Contradiction::UNKNOWN_KIND),
            _ => Ok(()),
        }
    }

    fn split_for_salvage(&self, fact: &Fact) -> Option<Vec<Fact>> {
        let Fact::AclsRemoved(Acls { acls }) = fact else { return None };
        Some(acls.iter().map(|acl| Fact::AclsRemoved(Acls { acls: vec![acl.clone()] })).collect())
    }
}
