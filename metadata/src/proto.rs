//! The types that build.rs generates from `proto/`, with one module for each file, and the functions that those files
//! name in `json_with`. Each feature re-exports its own types.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Serialize, Serializer};

pub use self::generated::siltlog::*;

#[allow(clippy::large_enum_variant)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/proto.rs"));
    include!(concat!(env!("OUT_DIR"), "/accessors.rs"));
}

fn base64<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&STANDARD.encode(bytes))
}

fn is_nonzero<S: Serializer>(number: &i32, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bool(*number != 0)
}

fn refusal_name<S: Serializer>(code: &Option<i32>, serializer: S) -> Result<S::Ok, S::Error> {
    code.map(outcome::Refusal::from_code).serialize(serializer)
}
