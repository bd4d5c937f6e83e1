//! Authenticates requests with HTTP Basic logins, and authorizes what their principals ask for.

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
use siltlog_metadata::tables::Table;
use siltlog_records::decode::SchemaCatalog;

use super::connection::Connection;
use super::problem::{Code, Problem};
use super::{HttpServer, within_sync_timeout};

/// The principal behind a request. A handler takes it as an extractor, and asks it for each permission that it needs.
#[derive(Clone)]
pub(super) struct AuthContext {
    server: Arc<HttpServer>,
    principal: Principal,
}

/// The paths that need no login, because probes cannot log in.
pub(super) const OPEN_PATHS: [&str; 2] = ["/healthz", "/readyz"];
/// The longest `Authorization` header that is read. It is enough for the longest name and password.
const MAX_HEADER_BYTES: usize = 2048;

/// Middleware that checks a request's login if the node needs one, and attaches its [`Principal`].
pub(super) async fn log_in(
    State(server): State<Arc<HttpServer>>,
    Extension(connection): Extension<Arc<Connection>>,
    mut request: Request,
    next: Next,
) -> Result<Response, Problem> {
    if !OPEN_PATHS.contains(&request.uri().path()) {
        let login = match server.frontend.authenticator.needs_login() {
            true => Some(authenticate(&server, &connection, request.headers()).await?),
            false => None,
        };
        connection.has_logged_in.store(true, Relaxed);
        request.extensions_mut().insert(Principal { login, address: connection.address });
    }
    Ok(next.run(request).await)
}

async fn authenticate(server: &HttpServer, connection: &Connection, headers: &HeaderMap) -> Result<Login, Problem> {
    let login = basic_login(headers);
    let (user, password) =
        login.ok_or_else(|| Code::LoginNeeded.because("log in with Basic, as curl's --user does"))?;
    Ok(server.frontend.authenticator.check_password(connection.address, &user, password.as_bytes()).await?)
}

/// The rest of the `Authorization` header, if that begins with `scheme`.
pub(super) fn authorization<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a str> {
    let given = headers.get(header::AUTHORIZATION).filter(|given| given.len() <= MAX_HEADER_BYTES)?;
    let (given_scheme, rest) = given.to_str().ok()?.split_once(' ')?;
    given_scheme.eq_ignore_ascii_case(scheme).then(|| rest.trim())
}

/// The user's name and the password of a Basic login.
pub(super) fn basic_login(headers: &HeaderMap) -> Option<(String, String)> {
    let decoded = STANDARD.decode_to_vec(authorization(headers, "basic")?).ok()?;
    let (user, password) = str::from_utf8(&decoded).ok()?.split_once(':')?;
    Some((user.to_owned(), password.to_owned()))
}

impl FromRequestParts<Arc<HttpServer>> for AuthContext {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<HttpServer>) -> Result<Self, Problem> {
        let principal = parts.extensions.get().cloned().ok_or_else(|| Code::LoginNeeded.because("log in"))?;
        Ok(Self { server: server.clone(), principal })
    }
}

impl AuthContext {
    pub async fn check(&self, operation: AclOperation, on: Resource<'_>) -> Result<(), Problem> {
        self.require(|authorizer| authorizer.check(operation, on)).await
    }

    pub async fn check_create(&self, topic: &str) -> Result<(), Problem> {
        self.require(|authorizer| authorizer.check_create(topic)).await
    }

    /// Fails unless `check` passes. A denial is confirmed against the head, because the permission may just have been
    /// granted.
    async fn require(&self, check: impl Fn(&Authorizer) -> Result<(), Denied>) -> Result<(), Problem> {
        let authorizer = self.server.node.authorizer(&self.principal, |authorizer| check(authorizer).is_ok());
        Ok(check(&within_sync_timeout(authorizer).await?)?)
    }

    /// Finds a table on which the principal may do `operation`. A table that they may not describe is reported missing,
    /// because a denial would name its topic. `head` must be confirmed to be the head.
    pub fn find_table<'a>(
        &self,
        head: &'a siltlog_metadata::State,
        name: &str,
        operation: AclOperation,
    ) -> Result<&'a Table, Problem> {
        let authorizer = self.authorizer_in(head);
        let table =
            head.table(name).filter(|table| authorizer.check_table(AclOperation::Describe, head, table).is_ok());
        let which = if authorizer.is_unlimited() { "" } else { " that you may see" };
        let table = table.ok_or_else(|| Code::NoSuchTable.because(format!("there is no table {name:?}{which}")))?;
        authorizer.check_table(operation, head, table)?;
        Ok(table)
    }

    /// The principal's permissions in `state`.
    pub fn authorizer_in(&self, state: &siltlog_metadata::State) -> Authorizer {
        self.principal.authorizer(state)
    }

    /// The schemas with which this request decodes records. Those that the principal may not read are left out, or a
    /// record that was made to name one would show its fields.
    pub fn schema_catalog(&self) -> SchemaCatalog {
        let (manifest, auth) = (self.server.node.manifest.clone(), self.clone());
        SchemaCatalog::of_state_where(
            move || manifest.snapshot(),
            move |state, id| auth.authorizer_in(state).may_read_schema(state.schemas(), id),
        )
    }

    /// The user's name, or `None` at a node without logins.
    pub fn name(&self) -> Option<&str> {
        self.principal.login.as_ref().map(|login| login.user.as_str())
    }

    /// The principal's permissions in this node's latest state, which may be stale. A handler that filters a listing
    /// with them reads the head first.
    pub fn authorizer(&self) -> Authorizer {
        self.principal.authorizer(&self.server.node.manifest.snapshot())
    }
}
