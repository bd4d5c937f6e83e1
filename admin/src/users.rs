//! Adding, changing and deleting users.

use serde::Serialize;
use siltlog_metadata::Refusal;
use siltlog_metadata::access::{ANY, Access, AccessChange, Mechanism, Pepper, User, UserChange, Verifier};

use crate::{Admin, AdminError, ExecutionMode};

/// A change to a user. What it does not name stays as it is.
#[derive(Debug, Default, Clone)]
pub struct UserEdit {
    /// `Some(true)` if the user must already exist, and `Some(false)` if the user must not.
    pub exists: Option<bool>,
    pub is_admin: Option<bool>,
    /// New verifiers. If one replaces an existing verifier, the password has changed, so all the user's old verifiers
    /// are deleted.
    pub verifiers: Vec<Verifier>,
    /// The mechanisms whose verifiers are deleted.
    pub dropped: Vec<Mechanism>,
}

/// A user as `siltlog user list` shows it. The field names are part of the product's interface.
#[derive(Debug, Serialize)]
pub struct UserReport {
    pub name: String,
    pub admin: bool,
    pub mechanisms: Vec<&'static str>,
    /// The number of ACLs that name the user.
    pub acls: usize,
}

const MAX_NAME_BYTES: usize = 255;
pub const MAX_PASSWORD_BYTES: usize = 1024;

impl Admin {
    pub async fn edit_user(&self, name: &str, edit: UserEdit) -> Result<(), AdminError> {
        check_user_name(name)?;
        let UserEdit { exists, is_admin, verifiers, dropped } = edit;
        let pepper = Pepper { bytes: [(); 2].map(|()| self.manifest.host().random().to_be_bytes()).concat() };
        let dropped = dropped.into_iter().map(i32::from).collect();
        let change = UserChange { name: name.into(), exists, is_admin, verifiers, dropped, pepper };
        self.change_access(name, AccessChange::User(change)).await
    }

    /// Deletes a user, together with the ACLs that name the user.
    pub async fn delete_user(&self, name: &str) -> Result<(), AdminError> {
        self.change_access(name, AccessChange::DeleteUser(name.into())).await
    }

    /// Commits a change to users or ACLs. `user` is the name that its errors give.
    pub(crate) async fn change_access(&self, user: &str, change: AccessChange) -> Result<(), AdminError> {
        let to_error = |refusal| match refusal {
            Refusal::NoSuchUser => AdminError::NoSuchUser(user.to_owned()),
            Refusal::UserExists => AdminError::UserExists(user.to_owned()),
            Refusal::AccessFull => AdminError::AccessFull,
            Refusal::NeedsUpgrade => AdminError::NeedsUpgrade,
            Refusal::Invalid => AdminError::InvalidAccess("the user or the ACL is not valid"),
            _ => AdminError::outcome_unknown(),
        };
        self.run(&*self.manifest.sync().await?, change.into(), ExecutionMode::Commit, to_error).await
    }
}

impl UserReport {
    pub fn new(access: &Access, user: &User) -> Self {
        Self {
            name: user.name.clone(),
            admin: user.is_admin,
            mechanisms: user.verifiers_by_mechanism().map(|verifier| verifier.mechanism().name()).collect(),
            acls: access.acls_of(&user.name).count(),
        }
    }
}

/// Checks a user's name. A colon is refused because HTTP's Basic login has no way to send one in a name.
pub fn check_user_name(name: &str) -> Result<(), AdminError> {
    Err(AdminError::InvalidAccess(match name {
        _ if !(1..=MAX_NAME_BYTES).contains(&name.len()) => "a user's name must be from 1 to 255 bytes long",
        _ if name.starts_with("User:") => "give the user's name without Kafka's `User:`",
        _ if name.contains(|c: char| c == ':' || c.is_control()) => "a user's name has no colon or control character",
        ANY => "* stands for every user, and cannot be the name of one",
        _ => return Ok(()),
    }))
}

/// Checks that a password is one line of UTF-8, because SASL's PLAIN has no way to send anything else.
pub fn check_password(password: &[u8]) -> Result<(), AdminError> {
    Err(AdminError::InvalidAccess(match str::from_utf8(password) {
        _ if !(1..=MAX_PASSWORD_BYTES).contains(&password.len()) => "a password must be from 1 to 1,024 bytes long",
        Ok(text) if !text.contains(char::is_control) => return Ok(()),
        _ => "a password must be one line of UTF-8, with no control character",
    }))
}
