//! Answers a client's requests until it has logged in. They are few, small, and answered one at a time.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::{
    ApiKey, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use siltlog_metadata::Slot;
use siltlog_metadata::access::Principal;
use siltlog_segment::Rope;
use tokio::io::{AsyncRead, AsyncWrite};

use super::client::Client;
use super::context::RequestContext;
use super::convert::text;
use super::dispatch::Request;
use super::frame;
use crate::auth::LoginError;
use crate::auth::sasl::{MECHANISMS, SaslExchange, SaslProgress};
use crate::stall;

/// What a client's SaslHandshake request has settled.
struct Handshake {
    exchange: SaslExchange,
    /// Whether SASL's messages come inside SaslAuthenticate requests. After version 0 of the handshake they come as raw
    /// frames, and then nothing can tell the client why its login failed.
    is_wrapped: bool,
    client_id: String,
}

/// A client may have to ask twice for the versions before its handshake.
const MAX_REQUESTS_BEFORE_HANDSHAKE: usize = 4;

/// Runs the SASL handshake and exchange, and returns whether the client has logged in. If it has not, the connection
/// must be closed.
pub(super) async fn log_in(
    client: &Arc<Client>,
    input: &mut (impl AsyncRead + Unpin),
    output: &mut (impl AsyncWrite + Unpin),
) -> Result<bool> {
    let Some(handshake) = handshake(client, input, output).await? else { return Ok(false) };
    let Handshake { mut exchange, is_wrapped, client_id } = handshake;
    let frontend = &client.server.frontend;
    loop {
        let Some(bytes) = frame::read_before_login(input, frontend).await? else { return Ok(false) };
        let (token, context) = if is_wrapped { unwrap_token(client, bytes)? } else { (bytes, None) };
        let response = SaslAuthenticateResponse::default().with_error_message(None);
        let (progress, answer) = match exchange.step(&frontend.authenticator, client.host(), &client_id, &token).await {
            Ok(step) => step,
            // These errors may pass, so they are not reported. Clients give up for good after a failed login, but
            // try again after a closed connection.
            Err(LoginError::Throttled | LoginError::Unconfirmed) => return Ok(false),
            Err(error) => {
                if let Some(context) = context {
                    let response = response.with_error_code(Code::SaslAuthenticationFailed.code());
                    let reply = context.reply(response.with_error_message(Some(text(&error.to_string()))))?;
                    stall::write(output, reply.frame, None).await?;
                }
                return if error == LoginError::Wrong { Ok(false) } else { Err(error.into()) };
            }
        };
        let frame = match context {
            Some(context) => context.reply(response.with_auth_bytes(answer.into()))?.frame,
            None => frame_raw_token(answer.into()),
        };
        stall::write(output, frame, None).await?;
        match progress {
            SaslProgress::Continue(next) => exchange = next,
            SaslProgress::Done(login) => {
                return Ok(client.principal.set(Principal { login: Some(login), address: client.host() }).is_ok());
            }
        }
    }
}

/// Answers ApiVersions requests until SaslHandshake comes, and then that. Returns `None` if the client has left.
async fn handshake(
    client: &Arc<Client>,
    input: &mut (impl AsyncRead + Unpin),
    output: &mut (impl AsyncWrite + Unpin),
) -> Result<Option<Handshake>> {
    for _ in 0..MAX_REQUESTS_BEFORE_HANDSHAKE {
        let Some(bytes) = frame::read_before_login(input, &client.server.frontend).await? else { return Ok(None) };
        let request = Request::parse(client.clone(), bytes, Slot::default())?;
        match request.context.key {
            ApiKey::ApiVersions => stall::write(output, request.answer().await?.frame, None).await?,
            ApiKey::SaslHandshake => {
                let mut context = request.context;
                let exchange = SaslExchange::begin(&context.decode::<SaslHandshakeRequest>()?.mechanism);
                let code = if exchange.is_some() { 0 } else { Code::UnsupportedSaslMechanism.code() };
                let response = SaslHandshakeResponse::default().with_mechanisms(MECHANISMS.map(Into::into).into());
                stall::write(output, context.reply(response.with_error_code(code))?.frame, None).await?;
                let unknown = || format!("its sasl.mechanism is none of {}", MECHANISMS.join(", "));
                let (is_wrapped, client_id) = (context.version > 0, context.client_id.to_string());
                return Ok(Some(Handshake { exchange: exchange.with_context(unknown)?, is_wrapped, client_id }));
            }
            key => {
                bail!("it sent {key:?} without logging in; its security.protocol must be SASL_SSL or SASL_PLAINTEXT")
            }
        }
    }
    Err(anyhow!("it keeps asking for the versions, and does not log in"))
}

/// Returns the SASL message in a SaslAuthenticate request, and the context for its response.
fn unwrap_token(client: &Arc<Client>, frame: Bytes) -> Result<(Bytes, Option<RequestContext>)> {
    let mut context = Request::parse(client.clone(), frame, Slot::default())?.context;
    if context.key != ApiKey::SaslAuthenticate {
        bail!("it sent {:?} in the middle of its login", context.key);
    }
    Ok((context.decode::<SaslAuthenticateRequest>()?.auth_bytes, Some(context)))
}

fn frame_raw_token(token: Bytes) -> Rope {
    let mut frame = Rope::default();
    frame.push_slice(&(token.len() as u32).to_be_bytes());
    frame.push_slice(&token);
    frame
}
