use std::error::Error;
use std::io::ErrorKind;

use crate::RequestKind;

/// A request failed. If it was a write, it may still have taken effect, or take effect later.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{} {key} failed: {cause}{}", kind.name(), trouble.advice(*kind))]
pub struct StoreError {
    pub kind: RequestKind,
    pub key: String,
    pub trouble: StoreErrorKind,
    pub cause: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StoreErrorKind {
    /// May pass by itself.
    Passing,
    /// As `Passing`; a retry gets longer, in case the link is merely slow.
    TimedOut,
    /// As `Passing`; the store is there and asks for another try, as S3 does while it scales.
    Busy,
    Denied,
    /// As `Denied`, on a directory.
    NoPermission,
    /// The credentials have run out.
    Expired,
    /// A HEAD has been refused, and the answer to one has no body to say why.
    Unexplained,
    NoBucket,
    /// The directory has been moved, deleted or unmounted.
    Moved,
    NoCredentials,
    Full,
    /// The store has no such storage class.
    NoSuchClass,
    /// An upload in parts has been finished or abandoned.
    NoSuchUpload,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("cannot use {url:?}: {why}; give a directory, or s3://bucket/prefix")]
    BadUrl { url: String, why: &'static str },
    #[error("there is no Siltlog store at {0}; check --store, or create one with `siltlog init` or `siltlog serve`")]
    NoStore(String),
    #[error("cannot open {url}: {cause}")]
    Unusable { url: String, cause: String },
}

/// What object_store puts before the status and the body of a refusal.
pub(crate) const STATUS_PREFIX: &str = "Server returned non-2xx status code: ";
const BUSY_STATUSES: [&str; 5] = ["429 ", "500 ", "502 ", "503 ", "504 "];

impl StoreErrorKind {
    pub fn may_pass(self) -> bool {
        matches!(self, Self::Passing | Self::TimedOut | Self::Busy)
    }

    fn advice(self, kind: RequestKind) -> &'static str {
        match self {
            Self::Passing
            | Self::TimedOut
            | Self::Busy
            | Self::Unexplained
            | Self::NoCredentials
            | Self::NoSuchUpload => "",
            Self::NoSuchClass => "; change the topic's siltlog.storage.class",
            Self::Denied if kind == RequestKind::Put => {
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

impl StoreError {
    pub(crate) fn new(kind: RequestKind, key: &str, error: &object_store::Error) -> Self {
        let cause = describe(error);
        let io_kind = chain(error).find_map(|error| error.downcast_ref::<std::io::Error>()).map(std::io::Error::kind);
        let trouble = match (error, io_kind) {
            _ if is_missing_bucket(error) => StoreErrorKind::NoBucket,
            (object_store::Error::Generic { store: crate::s3::credentials::SOURCE, .. }, _) => {
                StoreErrorKind::NoCredentials
            }
            _ if ["ExpiredToken", "TokenRefreshRequired"].iter().any(|code| cause.contains(code)) => {
                StoreErrorKind::Expired
            }
            _ if kind == RequestKind::Head && cause.contains("400 Bad Request") => StoreErrorKind::Unexplained,
            (object_store::Error::PermissionDenied { .. } | object_store::Error::Unauthenticated { .. }, _) => {
                StoreErrorKind::Denied
            }
            (_, Some(ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem)) => StoreErrorKind::NoPermission,
            _ if cause.contains("InvalidStorageClass") => StoreErrorKind::NoSuchClass,
            _ if cause.contains("NoSuchUpload") => StoreErrorKind::NoSuchUpload,
            // A failed listing keeps its status only in its text, and a bulk delete refuses key by key.
            _ if cause.contains("403 Forbidden") || cause.contains("(code: AccessDenied)") => StoreErrorKind::Denied,
            _ if cause.contains("InvalidToken") => StoreErrorKind::Denied,
            _ if BUSY_STATUSES.iter().any(|status| cause.starts_with(status)) || cause.contains("SlowDown") => {
                StoreErrorKind::Busy
            }
            (_, Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded)) => StoreErrorKind::Full,
            _ => StoreErrorKind::Passing,
        };
        Self { kind, key: key.to_owned(), trouble, cause }
    }
}

/// object_store reports a missing bucket as it does a missing object.
pub(crate) fn is_missing_bucket(error: &object_store::Error) -> bool {
    error.to_string().contains("<Code>NoSuchBucket</Code>")
}

/// The error with its causes on one line, each said once.
pub fn describe(error: &(dyn Error + 'static)) -> String {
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
