//! Bearer tokens for the Iceberg catalog. Nothing is stored: a token is a user's name and an expiry, signed with a key
//! that every node derives from that user's verifiers. So a new password ends it, and so does deleting the user.
//!
//! Anyone who can read the bucket could forge a token. That is why it opens only the catalog, which tells them nothing
//! that the bucket does not.

use std::time::Duration;

use base64_simd::URL_SAFE_NO_PAD;
use siltlog_admin::scram;
use siltlog_metadata::State;
use siltlog_metadata::access::{Login, Mechanism, User};

pub(crate) const TOKEN_LIFETIME: Duration = Duration::from_secs(3600);

const MECHANISM: Mechanism = Mechanism::Sha256;

/// Makes a token for `user`, as `state` has that user.
pub(super) fn issue(state: &State, user: &User, now_ms: i64) -> String {
    let expires_ms = now_ms + TOKEN_LIFETIME.as_millis() as i64;
    let claim = [&expires_ms.to_be_bytes(), user.name.as_bytes()].concat();
    URL_SAFE_NO_PAD.encode_to_string([scram::sign(MECHANISM, &signing_key(state, Some(user)), &claim), claim].concat())
}

/// Returns the login that `token` stands for, unless it is malformed, forged, expired or from an earlier password.
pub(super) fn verify(state: &State, token: &str, now_ms: i64) -> Option<Login> {
    let bytes = URL_SAFE_NO_PAD.decode_to_vec(token).ok()?;
    let (signature, claim) = bytes.split_at_checked(scram::key_bytes(MECHANISM))?;
    let (expires_ms, name) = claim.split_first_chunk()?;
    // A user without a password cannot log in, so no token may stand for them either.
    let user = state.access().user(str::from_utf8(name).ok()?).filter(|user| !user.verifiers.is_empty());
    let is_genuine = scram::is_signature(MECHANISM, &signing_key(state, user), claim, signature);
    user.filter(|_| is_genuine && now_ms < i64::from_be_bytes(*expires_ms)).map(Login::of)
}

/// The store's pepper is part of the key, or a stolen token would let its thief guess the password offline.
fn signing_key(state: &State, user: Option<&User>) -> Vec<u8> {
    let mut key = state.access().pepper().map(|pepper| pepper.bytes.clone()).unwrap_or_default();
    key.extend(user.into_iter().flat_map(User::verifiers_by_mechanism).flat_map(|verifier| &verifier.stored_key));
    key
}

#[cfg(test)]
mod tests {
    use siltlog_admin::{Admin, TopicDefaults, UserEdit};
    use siltlog_manifest::{Manifest, ManifestOptions};
    use siltlog_store::Access;
    use siltlog_store::faulty::Bucket;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_token_lasts_an_hour_and_no_part_of_it_can_be_changed() {
        let store = Bucket::default().client(1).store;
        let manifest = Manifest::open(store, ManifestOptions::new(Access::Create)).await.unwrap();
        let admin = Admin::new(manifest.clone(), TopicDefaults::default(), TOKEN_LIFETIME);
        // The two names differ in one bit.
        for name in ["ann", "ano"] {
            let edit = UserEdit { verifiers: scram::verifiers(b"same", manifest.host()), ..UserEdit::default() };
            admin.edit_user(name, edit).await.unwrap();
        }
        let state = manifest.snapshot();
        let token = issue(&state, state.access().user("ann").unwrap(), 1000);
        assert_eq!(verify(&state, &token, 3_600_999).unwrap().user, "ann");
        assert_eq!(verify(&state, &token, 3_601_000), None);

        let bytes = URL_SAFE_NO_PAD.decode_to_vec(&token).unwrap();
        for at in 0..bytes.len() {
            let mut altered = bytes.clone();
            altered[at] ^= 1;
            for forged in [&altered, &bytes[..at]] {
                assert_eq!(verify(&state, &URL_SAFE_NO_PAD.encode_to_string(forged), 1000), None, "byte {at}");
            }
        }
    }
}
