//! The errors of opening a store and of its requests, and the advice that each gives the user.

use std::error::Error;
use std::io::ErrorKind;

use crate::RequestKind;

/// A request failed. If it was a write, it may still have taken effect, or take effect later.
#[derive(Debug, Clone)]
pub struct StoreError {
    pub request: RequestKind,
    pub key: String,
    pub kind: StoreErrorKind,
    pub cause: String,
}

/// Why a request failed. It decides whether the request is retried, and what the user is advised to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StoreErrorKind {
    /// The failure has no more specific kind, and may go away by itself.
    Transient,
    /// There was no answer before the deadline. A retry gets a longer deadline, in case the link is merely slow.
    TimedOut,
    /// The store is reachable and asks for a retry, as S3 does while it scales.
    Busy,
    /// The bucket refuses these credentials, or its policy forbids the request.
    Denied,
    /// The file system's permissions forbid the request, or it is mounted read-only.
    NoPermission,
    /// The credentials have expired.
    Expired,
    /// A HEAD was refused with status 400. The answer to a HEAD has no body to say why.
    HeadRefused,
    NoBucket,
    /// The directory has been moved, deleted or unmounted.
    Moved,
    /// No AWS credentials could be obtained.
    NoCredentials,
    /// The directory's disk or quota is full.
    Full,
    /// The store has no such storage class.
    NoSuchClass,
    /// The multipart upload has already been completed or aborted.
    NoSuchUpload,
}

/// Why a store could not be opened.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("cannot use {url:?}: {why}; give a directory, or s3://bucket/prefix")]
    BadUrl { url: String, why: &'static str },
    #[error("there is no Siltlog store at {0}; check --store, or create one with `siltlog init` or `siltlog serve`")]
    NoStore(String),
    #[error("cannot open {url}: {cause}")]
    Unusable { url: String, cause: String },
}

/// The text that object_store puts before the status and the body of an error response.
pub(crate) const STATUS_PREFIX: &str = "Server returned non-2xx status code: ";
const BUSY_STATUSES: [&str; 5] = ["429 ", "500 ", "502 ", "503 ", "504 "];

impl StoreErrorKind {
    /// Whether the same request may succeed later without anybody's intervention.
    pub fn is_retriable(self) -> bool {
        matches!(self, Self::Transient | Self::TimedOut | Self::Busy)
    }

    /// The text that is appended to the error's message.
    fn advice(self, request: RequestKind) -> &'static str {
        match self {
            Self::Transient
            | Self::TimedOut
            | Self::Busy
            | Self::HeadRefused
            | Self::NoCredentials
            | Self::NoSuchUpload => "",
            Self::NoSuchClass => "; change the topic's siltlog.storage.class",
            Self::Denied if request == RequestKind::Put => {
                "; check the credentials, that they have the policy that `siltlog init` prints, and that any \
                 encryption which the bucket's policy demands is the bucket's default"
            }
            Self::Denied => "; check the credentials, and that they have the policy that `siltlog init` prints",
            Self::Expired => "; the credentials have expired, so renew them",
            Self::NoBucket => {
                "; check its name and AWS_ENDPOINT_URL, or create the bucket with `siltlog init --create-bucket`"
            }
            Self::NoPermission => {
                "; this user must be allowed to read the directory, and to write to it for any change"
            }
            Self::Moved => "; put it back, or restart to use what is there now",
            Self::Full => "; free some space in the store",
        }
    }
}

impl std::fmt::Display for StoreError {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let advice = self.kind.advice(self.request);
        write!(out, "{} {} failed: {}{advice}", self.request.name(), self.key, self.cause)
    }
}

impl Error for StoreError {}

impl StoreError {
    /// Classifies an error from object_store.
    pub(crate) fn new(request: RequestKind, key: &str, error: &object_store::Error) -> Self {
        let cause = describe_error(error);
        let io_kind = chain(error).find_map(|error| error.downcast_ref::<std::io::Error>()).map(std::io::Error::kind);
        let kind = match (error, io_kind) {
            _ if is_missing_bucket(error) => StoreErrorKind::NoBucket,
            (object_store::Error::Generic { store: crate::s3::credentials::SOURCE, .. }, _) => {
                StoreErrorKind::NoCredentials
            }
            _ if ["ExpiredToken", "TokenRefreshRequired"].iter().any(|code| cause.contains(code)) => {
                StoreErrorKind::Expired
            }
            _ if request == RequestKind::Head && cause.contains("400 Bad Request") => StoreErrorKind::HeadRefused,
            (object_store::Error::PermissionDenied { .. } | object_store::Error::Unauthenticated { .. }, _) => {
                StoreErrorKind::Denied
            }
            (_, Some(ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem)) => StoreErrorKind::NoPermission,
            _ if cause.contains("InvalidStorageClass") => StoreErrorKind::NoSuchClass,
            _ if cause.contains("NoSuchUpload") => StoreErrorKind::NoSuchUpload,
            // A failed listing has its status only in its text, and a bulk delete reports a denial for each key.
            _ if cause.contains("403 Forbidden") || cause.contains("(code: AccessDenied)") => StoreErrorKind::Denied,
            _ if cause.contains("InvalidToken") => StoreErrorKind::Denied,
            _ if BUSY_STATUSES.iter().any(|status| cause.starts_with(status)) || cause.contains("SlowDown") => {
                StoreErrorKind::Busy
            }
            (_, Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded)) => StoreErrorKind::Full,
            _ => StoreErrorKind::Transient,
        };
        Self { request, key: key.to_owned(), kind, cause }
    }
}

/// object_store gives the same `NotFound` for a missing bucket as for a missing object, so only the text tells them
/// apart.
pub(crate) fn is_missing_bucket(error: &object_store::Error) -> bool {
    error.to_string().contains("<Code>NoSuchBucket</Code>")
}

/// Formats an error and its causes on one line, without repeating any of them.
pub fn describe_error(error: &(dyn Error + 'static)) -> String {
    let mut text = String::new();
    for part in chain(error).map(|error| error.to_string()) {
        if !text.contains(&part) {
            text = if text.is_empty() { part } else { format!("{text}: {part}") };
        }
    }
    let element = |name: &str| Some(text.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    if let (Some((before, _)), Some(code)) = (text.split_once("<?xml"), element("Code")) {
        text = format!("{before}{code} ({})", element("Message").unwrap_or("no message"));
    }
    // The request's URL and timing add nothing to the server's own words.
    if let Some((_, answer)) = text.split_once(STATUS_PREFIX) {
        text = answer.to_owned();
    }
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn chain<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}
