//! Turns every error into an HTTP status and an RFC 9457 problem document.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use siltlog_admin::tables::TableAdminError;
use siltlog_admin::{AdminError, PreviewError};
use siltlog_metadata::TopicRef;
use siltlog_metadata::access::Denied;
use siltlog_reader::ReadError;
use siltlog_tables::TableError;
use siltlog_writer::AppendError;
use utoipa::ToSchema;

use crate::auth::LoginError;

pub(super) const MEDIA_TYPE: &str = "application/problem+json";

/// Why a request failed. With every code but `outcome_unknown`, the request changed nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Code {
    Malformed,
    LoginNeeded,
    Denied,
    ForeignHost,
    ForeignOrigin,
    NotAWriter,
    NoSuchRoute,
    NoSuchTopic,
    NoSuchPartition,
    NoSuchGroup,
    NoSuchTable,
    MethodNotAllowed,
    TooSlow,
    TopicExists,
    TableExists,
    GroupActive,
    Conflict,
    Changed,
    TooLarge,
    UnsupportedEncoding,
    OutOfRange,
    Invalid,
    KeyReused,
    StoreFull,
    Overloaded,
    Damaged,
    Unavailable,
    OutcomeUnknown,
}

/// An error, as an RFC 9457 problem document.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub(super) struct Problem {
    /// It is always `about:blank`. Programs should go by `code`.
    #[serde(rename = "type")]
    kind: &'static str,
    title: &'static str,
    status: u16,
    pub code: Code,
    pub detail: String,
    /// The index of the request's record that is at fault, counted from 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    record: Option<u32>,
    /// Which of a tail's partitions is at fault.
    #[serde(skip_serializing_if = "Option::is_none")]
    partition: Option<u32>,
    /// With `out_of_range`, the least offset that can be asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    start_offset: Option<i64>,
    /// With `out_of_range`, the greatest offset that can be asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    end_offset: Option<i64>,
}

/// A longer detail loses its middle. An error may quote what the client sent, which can be of any size.
const MAX_DETAIL_BYTES: usize = 1000;

impl Code {
    /// A problem with this code and `detail`.
    pub fn because(self, detail: impl ToString) -> Problem {
        let (status, mut detail) = (self.status(), detail.to_string());
        if detail.len() > MAX_DETAIL_BYTES {
            let cut = detail.floor_char_boundary(MAX_DETAIL_BYTES / 2);
            detail.replace_range(cut..detail.floor_char_boundary(detail.len() - MAX_DETAIL_BYTES / 2), "…");
        }
        Problem {
            kind: "about:blank",
            title: status.canonical_reason().unwrap_or_default(),
            status: status.as_u16(),
            code: self,
            detail,
            record: None,
            partition: None,
            start_offset: None,
            end_offset: None,
        }
    }

    pub fn status(self) -> StatusCode {
        match self {
            Self::Malformed => StatusCode::BAD_REQUEST,
            Self::LoginNeeded => StatusCode::UNAUTHORIZED,
            Self::Denied | Self::ForeignHost | Self::ForeignOrigin | Self::NotAWriter => StatusCode::FORBIDDEN,
            Self::NoSuchRoute | Self::NoSuchTopic | Self::NoSuchPartition | Self::NoSuchGroup | Self::NoSuchTable => {
                StatusCode::NOT_FOUND
            }
            Self::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
            Self::TooSlow => StatusCode::REQUEST_TIMEOUT,
            Self::TopicExists
            | Self::TableExists
            | Self::GroupActive
            | Self::Conflict
            | Self::Changed
            | Self::StoreFull => StatusCode::CONFLICT,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::UnsupportedEncoding => StatusCode::UNSUPPORTED_MEDIA_TYPE,
            Self::OutOfRange => StatusCode::RANGE_NOT_SATISFIABLE,
            Self::Invalid | Self::KeyReused => StatusCode::UNPROCESSABLE_ENTITY,
            Self::Overloaded => StatusCode::TOO_MANY_REQUESTS,
            Self::Damaged => StatusCode::INTERNAL_SERVER_ERROR,
            Self::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            // This is not 503, because client libraries retry that by themselves and could make the change twice.
            Self::OutcomeUnknown => StatusCode::GATEWAY_TIMEOUT,
        }
    }
}

impl Problem {
    pub fn no_such_topic(name: &str) -> Self {
        ReadError::NoSuchTopic(TopicRef::Name(name.into())).into()
    }

    /// Names the partition that the problem is about.
    pub fn of_partition(self, index: u32) -> Self {
        Self { partition: Some(index), detail: format!("partition {index}: {}", self.detail), ..self }
    }

    /// Names the record that the problem is about. `index` counts from 0, and `line` from 1.
    pub fn of_record(self, index: usize, line: usize) -> Self {
        let detail = format!("the record at index {index}, which begins on line {line}: {}", self.detail);
        Self { record: Some(index as u32), ..self.code.because(detail) }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let code = self.code;
        if code == Code::Damaged {
            tracing::error!("an HTTP request failed: {}", self.detail);
        }
        let mut response = (code.status(), [(header::CONTENT_TYPE, MEDIA_TYPE)], Json(&self)).into_response();
        // The clients of the registry and of the catalog expect errors in other forms, which are made from this.
        response.extensions_mut().insert(self);
        if matches!(code, Code::Overloaded | Code::Unavailable) {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        if code == Code::LoginNeeded {
            let challenge = HeaderValue::from_static(r#"Basic realm="Siltlog", charset="UTF-8""#);
            response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
        }
        response
    }
}

/// Middleware that turns the rejections of axum's router and extractors into problem documents.
pub(super) async fn rejection_to_problem(response: Response) -> Response {
    let is_problem = response.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind == MEDIA_TYPE);
    if !response.status().is_client_error() || is_problem {
        return response;
    }
    let (parts, body) = response.into_parts();
    let problem = match parts.status {
        StatusCode::NOT_FOUND => Code::NoSuchRoute.because("there is no such route; /openapi.json lists them"),
        StatusCode::METHOD_NOT_ALLOWED => Code::MethodNotAllowed.because("the Allow header lists this route's methods"),
        _ => {
            let text = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
            Code::Malformed.because(String::from_utf8_lossy(&text).replace("Failed to deserialize", "cannot read the"))
        }
    };
    let mut response = problem.into_response();
    response.headers_mut().extend(parts.headers.get(header::ALLOW).map(|allow| (header::ALLOW, allow.clone())));
    response
}

impl From<Denied> for Problem {
    fn from(denied: Denied) -> Self {
        crate::auth::audit::denial(&denied);
        Code::Denied.because(denied)
    }
}

impl From<LoginError> for Problem {
    fn from(error: LoginError) -> Self {
        match error {
            LoginError::Throttled => Code::Overloaded.because(error),
            LoginError::Unconfirmed => Code::Unavailable.because(error),
            _ => Code::LoginNeeded.because(error),
        }
    }
}

impl From<TableError> for Problem {
    fn from(error: TableError) -> Self {
        match error {
            TableError::Damaged { .. } | TableError::Missing { .. } | TableError::NoDirectory(_) => {
                Code::Damaged.because(error)
            }
            TableError::Refused(_) => Code::Invalid.because(error),
            _ => Code::Unavailable.because(error),
        }
    }
}

impl From<ReadError> for Problem {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::NoSuchTopic(_) => Code::NoSuchTopic.because(error),
            ReadError::NoSuchPartition => Code::NoSuchPartition.because(error),
            ReadError::OutOfRange { start_offset, end_offset } => Self {
                start_offset: Some(start_offset.0),
                end_offset: Some(end_offset.0),
                ..Code::OutOfRange.because(error)
            },
            ReadError::Damaged { .. } => Code::Damaged.because(error),
            ReadError::Unavailable(_) => Code::Unavailable.because(error),
        }
    }
}

impl From<AdminError> for Problem {
    fn from(error: AdminError) -> Self {
        let code = match error {
            AdminError::InvalidName { .. }
            | AdminError::InvalidConfig(_)
            | AdminError::InvalidPartitions(_)
            | AdminError::InvalidErasure(_)
            | AdminError::InvalidAccess(_)
            | AdminError::NoSuchUser(_)
            | AdminError::UserExists(_)
            | AdminError::InvalidGroupName
            | AdminError::OffsetOutOfRange
            | AdminError::NeedsUpgrade
            | AdminError::WritersBehind { .. }
            | AdminError::NotTrimmable => Code::Invalid,
            AdminError::NoSuchTopic(_) | AdminError::NoSuchDeletedTopic { .. } => Code::NoSuchTopic,
            AdminError::NoSuchPartition => Code::NoSuchPartition,
            AdminError::NoSuchGroup(_) => Code::NoSuchGroup,
            AdminError::TopicExists(_) => Code::TopicExists,
            AdminError::GroupActive(_) => {
                return Code::GroupActive.because(format!("{error}; stop them first, or use force"));
            }
            AdminError::TooManyTopics
            | AdminError::TooManyGroups
            | AdminError::AccessFull
            | AdminError::ErasuresFull => Code::StoreFull,
            AdminError::NoOpenTransaction(_) | AdminError::Changed => Code::Changed,
            AdminError::Unavailable(_) => Code::Unavailable,
            AdminError::OutcomeUnknown(_) => Code::OutcomeUnknown,
        };
        code.because(error)
    }
}

impl From<TableAdminError> for Problem {
    fn from(error: TableAdminError) -> Self {
        let code = match error {
            TableAdminError::Invalid(_) => Code::Invalid,
            TableAdminError::NoSuchTable(_) => Code::NoSuchTable,
            TableAdminError::TableExists(_) => Code::TableExists,
            TableAdminError::Conflict(_) => Code::Conflict,
            TableAdminError::Unreadable(_) => Code::Unavailable,
            TableAdminError::Admin(error) => return error.into(),
        };
        code.because(error)
    }
}

impl From<PreviewError> for Problem {
    fn from(error: PreviewError) -> Self {
        match error {
            PreviewError::Refused(error) => error.into(),
            PreviewError::Unreadable(error) => error.into(),
        }
    }
}

impl From<AppendError> for Problem {
    fn from(error: AppendError) -> Self {
        let code = match error {
            AppendError::NoSuchTopic(_) => Code::NoSuchTopic,
            AppendError::TooLarge { .. } | AppendError::RecordTooLarge { .. } => Code::TooLarge,
            AppendError::Mirrored => Code::Conflict,
            AppendError::IdempotencyRecordsFull => Code::Overloaded,
            AppendError::NotStored(_) => Code::Unavailable,
            AppendError::OutcomeUnknown(_) | AppendError::AlreadyStored => Code::OutcomeUnknown,
            _ => Code::Invalid,
        };
        code.because(error)
    }
}
