//! Logs the catalog's clients in, with Basic or with a bearer token, and issues those tokens as OAuth 2 does.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::json;
use siltlog_metadata::access::{Login, Principal};

use crate::auth::{LoginError, TOKEN_LIFETIME};
use crate::http::auth::{authorization, basic_login};
use crate::http::connection::Connection;
use crate::http::problem::{Code, Problem};
use crate::http::{HttpServer, body};

/// This route checks a login by itself, since the login may be in the body.
pub(super) const TOKENS_PATH: &str = "/iceberg/v1/oauth/tokens";

/// This is enough for the longest name and password, with every byte escaped.
const MAX_FORM_BYTES: usize = 8 << 10;
const TOKEN_EXCHANGE: &str = "urn:ietf:params:oauth:grant-type:token-exchange";
const ACCESS_TOKEN: &str = "urn:ietf:params:oauth:token-type:access_token";

/// A request for a token. Its `scope` is ignored, because a token has its user's permissions.
#[derive(Deserialize)]
struct TokenForm {
    grant_type: String,
    client_id: Option<String>,
    client_secret: Option<String>,
    subject_token: Option<String>,
}

/// Middleware that checks a request's login if the node needs one, and attaches its [`Principal`].
pub(in crate::http) async fn log_in(
    State(server): State<Arc<HttpServer>>,
    Extension(connection): Extension<Arc<Connection>>,
    mut request: Request,
    next: Next,
) -> Result<Response, Problem> {
    if request.uri().path() != TOKENS_PATH {
        let (authenticator, address) = (&server.frontend.authenticator, connection.address);
        let login = match (authorization(request.headers(), "bearer"), basic_login(request.headers())) {
            _ if !authenticator.needs_login() => None,
            (Some(token), _) => Some(authenticator.check_token(address, token).await?),
            (_, Some((user, password))) => {
                Some(authenticator.check_password(address, &user, password.as_bytes()).await?)
            }
            (None, None) => {
                return Err(Code::LoginNeeded.because(format!("log in with Basic, or with a token from {TOKENS_PATH}")));
            }
        };
        connection.has_logged_in.store(true, Relaxed);
        request.extensions_mut().insert(Principal { login, address });
    }
    Ok(next.run(request).await)
}

/// Gives a token for a user's name and password, or for a token that is still valid.
pub(super) async fn issue_token(
    State(server): State<Arc<HttpServer>>,
    Extension(connection): Extension<Arc<Connection>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Problem> {
    let text = body::read(&server, &headers, body, MAX_FORM_BYTES).await?.text;
    let Ok(form) = serde_urlencoded::from_str::<TokenForm>(&text) else {
        return Ok(refusal(StatusCode::BAD_REQUEST, "invalid_request", "the body must be a form with a grant_type"));
    };
    if !["client_credentials", TOKEN_EXCHANGE].contains(&form.grant_type.as_str()) {
        let why = "the only grants are client_credentials and token exchange";
        return Ok(refusal(StatusCode::BAD_REQUEST, "unsupported_grant_type", why));
    }
    // A node without logins still answers, so that a client with a credential needs no other settings for it.
    let token = match server.frontend.authenticator.needs_login() {
        true => token_for(&server, &connection, &headers, form).await,
        false => Ok("anonymous".to_owned()),
    };
    let token = match token {
        Ok(token) => token,
        Err(error @ (LoginError::Throttled | LoginError::Unconfirmed)) => return Err(error.into()),
        Err(error) => return Ok(refusal(StatusCode::UNAUTHORIZED, "invalid_client", &error.to_string())),
    };
    connection.has_logged_in.store(true, Relaxed);
    let issued = json!({
        "access_token": token,
        "token_type": "bearer",
        "expires_in": TOKEN_LIFETIME.as_secs(),
        "issued_token_type": ACCESS_TOKEN,
    });
    Ok(Json(issued).into_response())
}

async fn token_for(
    server: &HttpServer,
    connection: &Connection,
    headers: &HeaderMap,
    form: TokenForm,
) -> Result<String, LoginError> {
    let (authenticator, from) = (&server.frontend.authenticator, connection.address);
    // The Java client renews a token that has expired by sending it together with its name and password.
    let credential = basic_login(headers).or(form.client_id.zip(form.client_secret));
    let subject = form.subject_token.filter(|_| form.grant_type == TOKEN_EXCHANGE);
    let check = async || -> Result<Login, LoginError> {
        match (&credential, &subject) {
            (Some((user, password)), _) => authenticator.check_password(from, user, password.as_bytes()).await,
            (None, Some(token)) => authenticator.check_token(from, token).await,
            (None, None) => Err(LoginError::Malformed("it needs a user as client_id and a password as client_secret")),
        }
    };
    // If the password changes during the check, a token that was signed afterwards would outlive the old password that
    // earned it. So the token is signed with the user as they were before the check, and is given only if that is still
    // how they are.
    loop {
        let before = server.node.manifest.snapshot();
        if let Some(token) = authenticator.issue_token(&check().await?, &before) {
            return Ok(token);
        }
    }
}

/// An error in OAuth's form, which is not the form of the catalog's other errors.
fn refusal(status: StatusCode, error: &str, description: &str) -> Response {
    (status, Json(json!({"error": error, "error_description": description}))).into_response()
}
