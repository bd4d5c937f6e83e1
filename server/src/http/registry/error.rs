//! Turns every error into one of Confluent's error codes, whose first three digits are the HTTP status.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use siltlog_admin::AdminError;
use siltlog_admin::schemas::SchemaError;
use siltlog_metadata::access::Denied;

use crate::http::problem::{Code, Problem};

/// The body of an error.
#[derive(Debug, Clone, Serialize)]
pub(super) struct RegistryError {
    error_code: u32,
    message: String,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum ErrorCode {
    Malformed = 400,
    NoSuchRoute = 404,
    MethodNotAllowed = 405,
    /// The request has a member or a parameter that we do not implement, or lacks one that it needs.
    Unprocessable = 422,
    Forbidden = 40301,
    NoSuchSubject = 40401,
    NoSuchVersion = 40402,
    NoSuchSchema = 40403,
    SubjectDeleted = 40404,
    SubjectNotDeleted = 40405,
    VersionDeleted = 40406,
    VersionNotDeleted = 40407,
    NoOwnLevel = 40408,
    NoOwnMode = 40409,
    Incompatible = 40901,
    InvalidSchema = 42201,
    InvalidVersion = 42202,
    InvalidLevel = 42203,
    InvalidMode = 42204,
    NotPermitted = 42205,
    Referenced = 42206,
    IdMismatch = 42207,
    InvalidSubject = 42208,
    TooLarge = 42209,
    StoreError = 50001,
    /// The change may or may not have been made.
    Timeout = 50002,
}

/// A longer message loses its end. An error may quote what the client sent, which can be of any size.
const MAX_MESSAGE_BYTES: usize = 16 << 10;

impl ErrorCode {
    pub fn because(self, message: impl ToString) -> RegistryError {
        let mut message = message.to_string();
        if message.len() > MAX_MESSAGE_BYTES {
            message.replace_range(message.floor_char_boundary(MAX_MESSAGE_BYTES).., "…");
        }
        RegistryError { error_code: self as u32, message }
    }
}

impl RegistryError {
    pub fn no_such_route() -> Self {
        ErrorCode::NoSuchRoute.because("this registry has no such route; a / in a subject's name is written %2F")
    }
}

impl IntoResponse for RegistryError {
    fn into_response(self) -> Response {
        let status = if self.error_code < 1000 { self.error_code } else { self.error_code / 100 };
        (StatusCode::from_u16(status as u16).expect("every code begins with a status"), Json(self)).into_response()
    }
}

impl From<SchemaError> for RegistryError {
    fn from(error: SchemaError) -> Self {
        let code = match &error {
            SchemaError::NoSuchSubject(_) => ErrorCode::NoSuchSubject,
            SchemaError::NoSuchVersion(..) => ErrorCode::NoSuchVersion,
            SchemaError::NoSuchSchema(_) => ErrorCode::NoSuchSchema,
            SchemaError::SubjectDeleted(_) => ErrorCode::SubjectDeleted,
            SchemaError::SubjectNotDeleted(_) => ErrorCode::SubjectNotDeleted,
            SchemaError::VersionDeleted(..) => ErrorCode::VersionDeleted,
            SchemaError::VersionNotDeleted(..) => ErrorCode::VersionNotDeleted,
            SchemaError::Incompatible(_) => ErrorCode::Incompatible,
            SchemaError::InvalidSchema(_) => ErrorCode::InvalidSchema,
            SchemaError::InvalidSubject(_) => ErrorCode::InvalidSubject,
            SchemaError::TooLarge => ErrorCode::TooLarge,
            SchemaError::WrongMode { .. }
            | SchemaError::SubjectsExist
            | SchemaError::Conflict(_)
            | SchemaError::Full
            | SchemaError::Admin(AdminError::NeedsUpgrade) => ErrorCode::NotPermitted,
            SchemaError::Referenced(_) => ErrorCode::Referenced,
            SchemaError::IdMismatch(_) => ErrorCode::IdMismatch,
            SchemaError::Denied(denied) => return denied.clone().into(),
            SchemaError::Admin(AdminError::OutcomeUnknown(_)) => ErrorCode::Timeout,
            SchemaError::Contended | SchemaError::Admin(_) => ErrorCode::StoreError,
        };
        code.because(error)
    }
}

impl From<Denied> for RegistryError {
    fn from(denied: Denied) -> Self {
        Problem::from(denied).into()
    }
}

impl From<Problem> for RegistryError {
    fn from(problem: Problem) -> Self {
        let code = match problem.code {
            Code::Denied | Code::ForeignHost | Code::ForeignOrigin | Code::NotAWriter => ErrorCode::Forbidden,
            Code::TooLarge => ErrorCode::TooLarge,
            Code::Unavailable | Code::Damaged => ErrorCode::StoreError,
            other => return Self { error_code: other.status().as_u16().into(), message: problem.detail },
        };
        code.because(problem.detail)
    }
}
