//! Basic logins, and the rights of whoever is behind a request.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::Extension;
use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use axum::middleware::Next;
use axum::response::Response;
use base64_simd::STANDARD;
use siltlog_metadata::access::{AclOperation, Authorizer, Denied, Login, Principal, Resource};

use super::Door;
use super::connection::Connection;
use super::problem::{Code, Problem};
use crate::auth::LoginError;

#[derive(Clone)]
pub(super) struct AuthContext {
    door: Arc<Door>,
    caller: Principal,
}

/// For probes, which have no login.
pub(super) const OPEN_PATHS: [&str; 2] = ["/healthz", "/readyz"];
/// Enough for the longest name and password.
const MAX_HEADER_BYTES: usize = 2048;

pub(super) async fn log_in(
    State(door): State<Arc<Door>>,
    Extension(connection): Extension<Arc<Connection>>,
    mut request: Request,
    next: Next,
) -> Result<Response, Problem> {
    if !OPEN_PATHS.contains(&request.uri().path()) {
        let login = match door.node.authenticator.needs_login() {
            true => Some(check(&door, &connection, request.headers()).await?),
            false => None,
        };
        connection.is_known.store(true, Relaxed);
        request.extensions_mut().insert(Principal { login, address: connection.address });
    }
    Ok(next.run(request).await)
}

async fn check(door: &Door, connection: &Connection, headers: &HeaderMap) -> Result<Login, Problem> {
    let given = headers.get(header::AUTHORIZATION).filter(|given| given.len() <= MAX_HEADER_BYTES);
    let decoded = given.and_then(|given| {
        let (scheme, encoded) = given.to_str().ok()?.split_once(' ')?;
        STANDARD.decode_to_vec(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))
    });
    let pair = decoded.as_deref().and_then(|decoded| str::from_utf8(decoded).ok()?.split_once(':'));
    let (user, password) = pair.ok_or_else(|| Code::LoginNeeded.because("log in with Basic, as curl's --user does"))?;
    door.node.authenticator.check_password(connection.address, user, password.as_bytes()).await.map_err(|error| {
        match error {
            LoginError::Throttled => Code::Overloaded.because(error),
            LoginError::Unconfirmed => Code::Unavailable.because(error),
            _ => Code::LoginNeeded.because(error),
        }
    })
}

impl FromRequestParts<Arc<Door>> for AuthContext {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, door: &Arc<Door>) -> Result<Self, Problem> {
        let caller = parts.extensions.get().cloned().ok_or_else(|| Code::LoginNeeded.because("log in"))?;
        Ok(Self { door: door.clone(), caller })
    }
}

impl AuthContext {
    pub async fn check(&self, operation: AclOperation, on: Resource<'_>) -> Result<(), Problem> {
        self.require(|rights| rights.check(operation, on)).await
    }

    pub async fn check_create(&self, topic: &str) -> Result<(), Problem> {
        self.require(|rights| rights.check_create(topic)).await
    }

    /// A denial comes from the head, since the right may just have been granted.
    async fn require(&self, check: impl Fn(&Authorizer) -> Result<(), Denied>) -> Result<(), Problem> {
        if check(&self.rights()).is_ok() {
            return Ok(());
        }
        Ok(check(&self.caller.authorizer(&*self.door.head().await?))?)
    }

    pub fn name(&self) -> Option<&str> {
        self.caller.login.as_ref().map(|login| login.user.as_str())
    }

    /// As far as this node knows. They narrow a listing, which follows a read of the head.
    pub fn rights(&self) -> Authorizer {
        self.caller.authorizer(&self.door.node.manifest.snapshot())
    }
}
