//! Who may log in, and what each may do.

mod acl;
mod rights;
mod user;

use std::collections::BTreeMap;
use std::sync::Arc;

use imbl::OrdMap;
use prost::{Message, Oneof};
use serde::Serialize;

pub use self::acl::{ANY, Acl, AclOperation, Acls, CLUSTER_NAME, Resource, ResourceType};
pub use self::rights::{Authorizer, Denied, Login, Principal};
pub use self::user::{Mechanism, Pepper, User, Verifier};
use super::apply::{known, require};
use super::fact::Fact;
use super::{Contradiction, Refusal, State};

pub const MAX_USERS: usize = 10_000;
pub const MAX_ACLS: usize = 100_000;

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Access {
    users: OrdMap<Arc<str>, Arc<User>>,
    /// By user, kind of resource and whether they are prefixed; then by the resource's name, and sorted.
    acls: OrdMap<Arc<str>, OrdMap<(i32, bool), Names>>,
    acl_count: usize,
    pepper: Option<Pepper>,
    revision: u64,
}

type Names = OrdMap<Arc<str>, Vec<Acl>>;

#[derive(Clone, PartialEq, Serialize, Message)]
pub(super) struct StoredAccess {
    #[prost(message, repeated, tag = "1")]
    users: Vec<User>,
    #[prost(message, repeated, tag = "2")]
    acls: Vec<Acl>,
    #[prost(message, optional, tag = "3")]
    pepper: Option<Pepper>,
    #[prost(uint64, tag = "4")]
    revision: u64,
}

/// Tags are part of the format.
#[derive(Clone, PartialEq, Message)]
pub struct AccessRequest {
    #[prost(oneof = "Change", tags = "1, 2, 3, 4")]
    pub change: Option<Change>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Change {
    #[prost(message, tag = "1")]
    User(UserChange),
    /// With all of the user's ACLs.
    #[prost(string, tag = "2")]
    DeleteUser(String),
    #[prost(message, tag = "3")]
    AddAcls(Acls),
    #[prost(message, tag = "4")]
    RemoveAcls(Acls),
}

/// A user who is left with no verifier is deleted, and their ACLs stay, as in Kafka.
#[derive(Clone, PartialEq, Message)]
pub struct UserChange {
    #[prost(string, tag = "1")]
    pub name: String,
    /// Whether the user must exist, or must not.
    #[prost(bool, optional, tag = "2")]
    pub exists: Option<bool>,
    #[prost(bool, optional, tag = "3")]
    pub is_admin: Option<bool>,
    /// If one of these replaces a verifier, the user is left with only these.
    #[prost(message, repeated, tag = "4")]
    pub verifiers: Vec<Verifier>,
    /// The user must have a verifier for each of these.
    #[prost(enumeration = "Mechanism", repeated, tag = "5")]
    pub dropped: Vec<i32>,
    /// In case the store has none yet.
    #[prost(message, required, tag = "6")]
    pub pepper: Pepper,
}

impl State {
    pub fn access(&self) -> &Access {
        &self.access
    }

    pub(super) fn access_effects(&self, request: &AccessRequest) -> Result<Vec<Fact>, Refusal> {
        if !request.is_sound() {
            return Err(Refusal::Invalid);
        }
        let access = &self.access;
        let unless_empty = |acls: Vec<Acl>| Some(Acls { acls }).filter(|acls| !acls.acls.is_empty());
        let choose = |Acls { acls }: &Acls, is_held: bool| {
            let mut acls = Vec::from_iter(acls.iter().filter(|acl| access.has(acl) == is_held).cloned());
            acls.sort();
            acls.dedup();
            acls
        };
        Ok(match &request.change {
            None => Vec::new(),
            Some(Change::User(change)) => self.change_user(change)?,
            Some(Change::DeleteUser(name)) => {
                access.user(name).ok_or(Refusal::NoSuchUser)?;
                let acls = unless_empty(access.acls_of(name).cloned().collect()).map(Fact::AclsRemoved);
                acls.into_iter().chain([Fact::UserDeleted(name.clone())]).collect()
            }
            Some(Change::AddAcls(acls)) => match choose(acls, false) {
                new if access.acl_count + new.len() > MAX_ACLS => return Err(Refusal::AccessFull),
                new => Vec::from_iter(unless_empty(new).map(Fact::AclsAdded)),
            },
            Some(Change::RemoveAcls(acls)) => Vec::from_iter(unless_empty(choose(acls, true)).map(Fact::AclsRemoved)),
        })
    }

    fn change_user(&self, change: &UserChange) -> Result<Vec<Fact>, Refusal> {
        let old = self.access.user(&change.name);
        let mut user = match (old, change.exists) {
            (Some(_), Some(false)) => return Err(Refusal::UserExists),
            (Some(old), _) => old.clone(),
            (None, Some(true)) => return Err(Refusal::NoSuchUser),
            (None, _) => User { name: change.name.clone(), since: self.access.revision, ..User::default() },
        };
        for mechanism in &change.dropped {
            let place = user.verifiers.iter().position(|verifier| verifier.mechanism == *mechanism);
            user.verifiers.remove(place.ok_or(Refusal::NoSuchUser)?);
        }
        // Replacing a verifier changes the password, and the other mechanism's would keep the old one working. Adding one
        // takes nothing away, so that both can be set in two steps.
        let is_replaced = |held: &Verifier| change.verifiers.iter().any(|new| new.mechanism == held.mechanism);
        if user.verifiers.iter().any(is_replaced) {
            user.verifiers.clear();
        }
        let given = BTreeMap::from_iter(change.verifiers.iter().map(|new| (new.mechanism, new.clone())));
        user.verifiers = given.into_values().chain(user.verifiers).collect();
        user.is_admin = change.is_admin.unwrap_or(user.is_admin);
        match old {
            _ if user.verifiers.is_empty() => Ok(Vec::from_iter(old.map(|_| Fact::UserDeleted(user.name)))),
            Some(old) if *old == user => Ok(Vec::new()),
            None if self.access.users.len() >= MAX_USERS => Err(Refusal::AccessFull),
            _ => {
                let pepper = self.access.pepper.is_none().then(|| Fact::PepperChosen(change.pepper.clone()));
                Ok(pepper.into_iter().chain([Fact::UserChanged(user)]).collect())
            }
        }
    }
}

impl Access {
    /// Changes whenever a user or an ACL does.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn user(&self, name: &str) -> Option<&User> {
        self.users.get(name).map(Arc::as_ref)
    }

    /// By name.
    pub fn users(&self) -> impl Iterator<Item = &User> {
        self.users.values().map(Arc::as_ref)
    }

    /// There is one once there has been a user.
    pub fn pepper(&self) -> Option<&Pepper> {
        self.pepper.as_ref()
    }

    /// By user.
    pub fn acls(&self) -> impl Iterator<Item = &Acl> {
        self.acls.keys().flat_map(|user| self.acls_of(user))
    }

    /// Those that name this very user, and so not those for anyone.
    pub fn acls_of(&self, user: &str) -> impl Iterator<Item = &Acl> + use<'_> {
        self.acls.get(user).into_iter().flat_map(OrdMap::values).flat_map(OrdMap::values).flatten()
    }

    /// Its users and its ACLs.
    pub(super) fn entry_count(&self) -> u64 {
        (self.users.len() + self.acl_count) as u64
    }

    fn names(&self, user: &str, kind: i32, is_prefixed: bool) -> Option<&Names> {
        self.acls.get(user)?.get(&(kind, is_prefixed))
    }

    fn has(&self, acl: &Acl) -> bool {
        let held = self.names(&acl.user, acl.kind, acl.is_prefixed).and_then(|names| names.get(&*acl.name));
        held.is_some_and(|held| held.binary_search(acl).is_ok())
    }

    pub(super) fn choose_pepper(&mut self, pepper: &Pepper) -> Result<(), Contradiction> {
        require(self.pepper.replace(pepper.clone()).is_none(), "it chooses the pepper again")
    }

    pub(super) fn put_user(&mut self, user: &User) -> Result<(), Contradiction> {
        user.verifiers.iter().try_for_each(|verifier| known::<Mechanism>(verifier.mechanism))?;
        require(user.verifiers.iter().all(Verifier::is_sound), "it has a verifier that cannot be used")?;
        self.users.insert(user.name.as_str().into(), Arc::new(user.clone()));
        self.revision = self.revision.wrapping_add(1);
        Ok(())
    }

    pub(super) fn delete_user(&mut self, name: &str) -> Result<(), Contradiction> {
        self.revision = self.revision.wrapping_add(1);
        require(self.users.remove(name).is_some(), "it deletes a user who does not exist")
    }

    pub(super) fn add_acls(&mut self, acls: &[Acl]) -> Result<(), Contradiction> {
        self.revision = self.revision.wrapping_add(1);
        acls.iter().try_for_each(|acl| {
            known::<ResourceType>(acl.kind).and(known::<AclOperation>(acl.operation))?;
            require(acl.is_sound(), "it has an ACL that cannot be read")?;
            let kinds = self.acls.entry(acl.user.as_str().into()).or_default();
            let held =
                kinds.entry((acl.kind, acl.is_prefixed)).or_default().entry(acl.name.as_str().into()).or_default();
            let place = held.binary_search(acl).err().ok_or(Contradiction("it adds an ACL twice"))?;
            held.insert(place, acl.clone());
            self.acl_count += 1;
            Ok(())
        })
    }

    pub(super) fn remove_acls(&mut self, acls: &[Acl]) -> Result<(), Contradiction> {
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

    pub(super) fn store(&self) -> StoredAccess {
        let (users, acls) = (self.users().cloned().collect(), self.acls().cloned().collect());
        StoredAccess { users, acls, pepper: self.pepper.clone(), revision: self.revision }
    }

    pub(super) fn restore(stored: StoredAccess) -> Result<Self, Contradiction> {
        let mut access = Self::default();
        stored.users.iter().try_for_each(|user| access.put_user(user))?;
        access.add_acls(&stored.acls)?;
        Ok(Self { pepper: stored.pepper, revision: stored.revision, ..access })
    }
}

impl AccessRequest {
    /// Whether its facts could be applied.
    fn is_sound(&self) -> bool {
        match &self.change {
            None => false,
            Some(Change::User(change)) => change.verifiers.iter().all(Verifier::is_sound),
            Some(Change::AddAcls(Acls { acls })) => acls.iter().all(Acl::is_sound),
            Some(Change::DeleteUser(_) | Change::RemoveAcls(_)) => true,
        }
    }
}

impl From<Change> for super::Request {
    fn from(change: Change) -> Self {
        Self::Access(AccessRequest { change: Some(change) })
    }
}
