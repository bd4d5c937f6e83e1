//! SCRAM's arithmetic (RFC 5802). As in Kafka, a password is its UTF-8 bytes, with no normalising.

use std::num::NonZeroU32;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::{digest, hmac, pbkdf2};
use siltlog_metadata::access::{Mechanism, Pepper, Verifier};
use siltlog_store::Host;

/// What Kafka's tools choose, so that their users, ours and those who do not exist all look alike before a login.
const ITERATIONS: u32 = 4096;

/// One for each mechanism.
pub fn verifiers(password: &[u8], host: &Host) -> Vec<Verifier> {
    let make = |mechanism| {
        let salt = salt_from(host.random());
        from_salted(mechanism, ITERATIONS, &salt, &salted(mechanism, ITERATIONS, &salt, password))
    };
    Mechanism::ALL.map(make).into()
}

pub fn from_salted(mechanism: Mechanism, iterations: u32, salt: &[u8], salted: &[u8]) -> Verifier {
    Verifier {
        mechanism: mechanism.into(),
        iterations,
        salt: salt.to_vec(),
        stored_key: hash(mechanism, &sign(mechanism, salted, b"Client Key")),
        server_key: sign(mechanism, salted, b"Server Key"),
    }
}

/// For a user who has none. No password matches it, and it is the same at every node and every time.
pub fn decoy(mechanism: Mechanism, user: &str, pepper: Option<&Pepper>) -> Verifier {
    let drawn = sign(mechanism, pepper.map_or(&[], |pepper| &pepper.bytes), user.as_bytes());
    let salt = salt_from(drawn.iter().fold(0, |bits, byte| bits << 8 | u128::from(*byte)));
    Verifier { mechanism: mechanism.into(), iterations: ITERATIONS, salt, ..Verifier::default() }
}

/// It takes some milliseconds.
pub fn matches(verifier: &Verifier, password: &[u8]) -> bool {
    let (mechanism, Verifier { iterations, salt, .. }) = (verifier.mechanism(), verifier);
    let given = from_salted(mechanism, *iterations, salt, &salted(mechanism, *iterations, salt, password));
    verify_slices_are_equal(&given.stored_key, &verifier.stored_key).is_ok()
}

/// The server's signature of the conversation, if the client's proof holds.
pub fn countersign(verifier: &Verifier, conversation: &[u8], proof: &[u8]) -> Option<Vec<u8>> {
    let mechanism = verifier.mechanism();
    let signature = sign(mechanism, &verifier.stored_key, conversation);
    let client_key = Vec::from_iter(proof.iter().zip(&signature).map(|(a, b)| a ^ b));
    let holds = verify_slices_are_equal(&hash(mechanism, &client_key), &verifier.stored_key).is_ok();
    (holds && proof.len() == signature.len()).then(|| sign(mechanism, &verifier.server_key, conversation))
}

pub fn salted(mechanism: Mechanism, iterations: u32, salt: &[u8], password: &[u8]) -> Vec<u8> {
    let algorithm = match mechanism {
        Mechanism::Sha256 => pbkdf2::PBKDF2_HMAC_SHA256,
        Mechanism::Sha512 => pbkdf2::PBKDF2_HMAC_SHA512,
    };
    let mut salted = vec![0; key_bytes(mechanism)];
    pbkdf2::derive(algorithm, NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN), salt, password, &mut salted);
    salted
}

pub fn key_bytes(mechanism: Mechanism) -> usize {
    algorithm(mechanism).digest_algorithm().output_len()
}

pub fn sign(mechanism: Mechanism, key: &[u8], message: &[u8]) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(algorithm(mechanism), key), message).as_ref().to_vec()
}

fn hash(mechanism: Mechanism, bytes: &[u8]) -> Vec<u8> {
    digest::digest(algorithm(mechanism).digest_algorithm(), bytes).as_ref().to_vec()
}

fn algorithm(mechanism: Mechanism) -> hmac::Algorithm {
    match mechanism {
        Mechanism::Sha256 => hmac::HMAC_SHA256,
        Mechanism::Sha512 => hmac::HMAC_SHA512,
    }
}

/// As Java's client writes one: a number of about this size, in base 36.
fn salt_from(bits: u128) -> Vec<u8> {
    let digits = std::iter::successors(Some(bits / 2), |rest| Some(rest / 36)).take(25);
    let digits = digits.filter_map(|rest| char::from_digit((rest % 36) as u32, 36));
    (bits % 2 == 1).then_some('1').into_iter().chain(digits).map(|digit| digit as u8).collect()
}
