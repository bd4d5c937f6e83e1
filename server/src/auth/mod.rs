//! Logins and TLS, which the Kafka, HTTP and peer listeners share.
//!
//! Invariant: until a login has succeeded, neither what a client is told nor how long that takes reveals whether the
//! user exists.

pub(crate) mod audit;
mod authenticator;
pub(crate) mod sasl;
mod throttle;
mod tls;
mod token;

pub use self::authenticator::Authenticator;
pub(crate) use self::authenticator::{LOGIN_TIMEOUT, LoginError};
pub use self::tls::Tls;
pub(crate) use self::tls::{PROVIDER, Socket};
pub(crate) use self::token::TOKEN_LIFETIME;
