//! The SASL requests of a client that has logged in already. A login never expires, so none has a reason to send them.
//! `login.rs` answers those that come before the login.

use anyhow::Result;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};

use crate::kafka::context::RequestContext;
use crate::kafka::rights::AnyClient;

pub(in crate::kafka) async fn sasl_handshake(
    _: &RequestContext,
    _: SaslHandshakeRequest,
    _: AnyClient,
) -> Result<SaslHandshakeResponse> {
    Ok(SaslHandshakeResponse::default().with_error_code(Code::IllegalSaslState.code()))
}

pub(in crate::kafka) async fn sasl_authenticate(
    _: &RequestContext,
    _: SaslAuthenticateRequest,
    _: AnyClient,
) -> Result<SaslAuthenticateResponse> {
    let response = SaslAuthenticateResponse::default().with_error_code(Code::IllegalSaslState.code());
    Ok(response.with_error_message(Some("this connection has logged in already".into())))
}
