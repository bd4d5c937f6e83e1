//! A stranger's requests, until it has logged in. They are few, small, and answered one at a time.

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
use super::convert::text;
use super::dispatch::Request;
use super::frame;
use crate::auth::LoginError;
use crate::auth::sasl::{Exchange, MECHANISMS, Progress};

use crate::stall;

/// A client may have to ask twice for the versions before its handshake.
const MAX_REQUESTS_BEFORE_HANDSHAKE: usize = 4;

/// Returns whether the client is in. If it is not, it has left or has been told why.
pub(super) async fn log_in(
    client: &Arc<Client>,
    input: &mut (impl AsyncRead + Unpin),
    output: &mut (impl AsyncWrite + Unpin),
) -> Result<bool> {
    let Some((mut exchange, is_wrapped, client_id)) = handshake(client, input, output).await? else { return Ok(false) };
    loop {
        let Some(mut token) = frame::read_before_login(input, &client.server.frontend).await? else { return Ok(false) };
        // After version 0 of the handshake, SASL's messages come bare, and nothing can say why a login failed.
        let mut context = is_wrapped
            .then(|| Request::parse(client.clone(), token.clone(), Slot::default()))
            .transpose()?
            .map(|request| request.context);
        if let Some(context) = &mut context {
            if context.key != ApiKey::SaslAuthenticate {
                bail!("it sent {:?} in the middle of its login", context.key);
            }
            token = context.decode::<SaslAuthenticateRequest>()?.auth_bytes;
        }
        let response = SaslAuthenticateResponse::default().with_error_message(None);
        let (progress, answer) =
            match exchange.step(&client.server.frontend.authenticator, client.host(), &client_id, &token).await {
                Ok(step) => step,
                // Clients give up for good on a failed login, and come again after a closed connection.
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
            None => bare(answer.into()),
        };
        stall::write(output, frame, None).await?;
        match progress {
            Progress::Awaits(next) => exchange = next,
            Progress::Done(login) => {
                return Ok(client.principal.set(Principal { login: Some(login), address: client.host() }).is_ok());
            }
        }
    }
}

/// Also returns whether SASL's messages will come inside requests, and the client's id.
async fn handshake(
    client: &Arc<Client>,
    input: &mut (impl AsyncRead + Unpin),
    output: &mut (impl AsyncWrite + Unpin),
) -> Result<Option<(Exchange, bool, String)>> {
    for _ in 0..MAX_REQUESTS_BEFORE_HANDSHAKE {
        let Some(bytes) = frame::read_before_login(input, &client.server.frontend).await? else { return Ok(None) };
        let request = Request::parse(client.clone(), bytes, Slot::default())?;
        match request.context.key {
            ApiKey::ApiVersions => stall::write(output, request.answer().await?.frame, None).await?,
            ApiKey::SaslHandshake => {
                let mut context = request.context;
                let exchange = Exchange::begin(&context.decode::<SaslHandshakeRequest>()?.mechanism);
                let code = if exchange.is_some() { 0 } else { Code::UnsupportedSaslMechanism.code() };
                let response = SaslHandshakeResponse::default().with_mechanisms(MECHANISMS.map(Into::into).into());
                stall::write(output, context.reply(response.with_error_code(code))?.frame, None).await?;
                let unknown = || format!("its sasl.mechanism is none of {}", MECHANISMS.join(", "));
                return Ok(Some((exchange.with_context(unknown)?, context.version > 0, context.client_id.to_string())));
            }
            key => {
                bail!("it sent {key:?} without logging in; its security.protocol must be SASL_SSL or SASL_PLAINTEXT")
            }
        }
    }
    Err(anyhow!("it keeps asking for the versions, and does not log in"))
}

fn bare(token: Bytes) -> Rope {
    let mut frame = Rope::default();
    frame.push_slice(&(token.len() as u32).to_be_bytes());
    frame.push_slice(&token);
    frame
}
