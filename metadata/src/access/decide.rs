//! Decides requests about users and ACLs.

use std::collections::BTreeMap;

use super::{Access, AccessChange, AccessRequest, Acl, Acls, MAX_ACLS, MAX_USERS, User, UserChange, Verifier};
use crate::{Fact, Refusal, State};

pub(crate) fn decide(state: &State, request: &AccessRequest) -> Result<Vec<Fact>, Refusal> {
    if !request.is_valid() {
        return Err(Refusal::Invalid);
    }
    let access = &state.access;
    let unless_empty = |acls: Vec<Acl>| Some(Acls { acls }).filter(|acls| !acls.acls.is_empty());
    let distinct = |Acls { acls }: &Acls, is_held: bool| {
        let mut acls = Vec::from_iter(acls.iter().filter(|acl| access.has(acl) == is_held).cloned());
        acls.sort();
        acls.dedup();
        acls
    };
    Ok(match &request.change {
        None => Vec::new(),
        Some(AccessChange::User(change)) => decide_user_change(access, change)?,
        Some(AccessChange::DeleteUser(name)) => {
            access.user(name).ok_or(Refusal::NoSuchUser)?;
            let acls = unless_empty(access.acls_of(name).cloned().collect()).map(Fact::AclsRemoved);
            acls.into_iter().chain([Fact::UserDeleted(name.clone())]).collect()
        }
        Some(AccessChange::AddAcls(acls)) => match distinct(acls, false) {
            new if access.acl_count + new.len() > MAX_ACLS => return Err(Refusal::AccessFull),
            new => Vec::from_iter(unless_empty(new).map(Fact::AclsAdded)),
        },
        Some(AccessChange::RemoveAcls(acls)) => {
            Vec::from_iter(unless_empty(distinct(acls, true)).map(Fact::AclsRemoved))
        }
    })
}

fn decide_user_change(access: &Access, change: &UserChange) -> Result<Vec<Fact>, Refusal> {
    let old = access.user(&change.name);
    let mut user = match (old, change.exists) {
        (Some(_), Some(false)) => return Err(Refusal::UserExists),
        (Some(old), _) => old.clone(),
        (None, Some(true)) => return Err(Refusal::NoSuchUser),
        (None, _) => User { name: change.name.clone(), since: access.revision, ..User::default() },
    };
    for mechanism in &change.dropped {
        let index = user.verifiers.iter().position(|verifier| verifier.mechanism == *mechanism);
        user.verifiers.remove(index.ok_or(Refusal::NoSuchUser)?);
    }
    // Replacing a verifier changes the password, and the other mechanism's verifier would keep the old password
    // working. Adding a verifier removes nothing, so that both can be set in two steps.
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
        None if access.users.len() >= MAX_USERS => Err(Refusal::AccessFull),
        _ => {
            let pepper = access.pepper.is_none().then(|| Fact::PepperChosen(change.pepper.clone()));
            Ok(pepper.into_iter().chain([Fact::UserChanged(user)]).collect())
        }
    }
}

impl AccessRequest {
    /// Whether the facts that the request would give could be applied.
    fn is_valid(&self) -> bool {
        match &self.change {
            None => false,
            Some(AccessChange::User(change)) => change.verifiers.iter().all(Verifier::is_valid),
            Some(AccessChange::AddAcls(Acls { acls })) => acls.iter().all(Acl::is_valid),
            Some(AccessChange::DeleteUser(_) | AccessChange::RemoveAcls(_)) => true,
        }
    }
}
