//! The cryptography of SCRAM (RFC 5802). As in Kafka, a password is its UTF-8 bytes, and is not normalised.

use std::num::NonZeroU32;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::{digest, hmac, pbkdf2};
use siltlog_metadata::access::{Mechanism, Pepper, Verifier};
use siltlog_store::Host;

/// The iteration count that Kafka's tools choose, so that users made by them, users made by us and users who do not
/// exist all look alike before a login.
const ITERATIONS: u32 = 4096;

/// Makes a verifier of `password` for each mechanism, each with a new salt.
pub fn verifiers(password: &[u8], host: &Host) -> Vec<Verifier> {
    let make = |mechanism| {
        let salt = salt_from(host.random());
        verifier_from_salted(mechanism, ITERATIONS, &salt, &salted_password(mechanism, ITERATIONS, &salt, password))
    };
    Mechanism::ALL.map(make).into()
}

/// Makes a verifier from a password that has already been salted, as Kafka's clients send it.
pub fn verifier_from_salted(mechanism: Mechanism, iterations: u32, salt: &[u8], salted: &[u8]) -> Verifier {
    Verifier {
        mechanism: mechanism.into(),
        iterations,
        salt: salt.to_vec(),
        stored_key: hash(mechanism, &sign(mechanism, salted, b"Client Key")),
        server_key: sign(mechanism, salted, b"Server Key"),
    }
}

/// A verifier for a user who has none, so that a login does not reveal which users exist. No password matches it, and
/// it is the same at every node and every time.
pub fn decoy_verifier(mechanism: Mechanism, user: &str, pepper: Option<&Pepper>) -> Verifier {
    let derived = sign(mechanism, pepper.map_or(&[], |pepper| &pepper.bytes), user.as_bytes());
    let salt = salt_from(derived.iter().fold(0, |bits, byte| bits << 8 | u128::from(*byte)));
    Verifier { mechanism: mechanism.into(), iterations: ITERATIONS, salt, ..Verifier::default() }
}

/// Whether `password` is the one that `verifier` was made from. It takes some milliseconds of CPU.
pub fn matches_password(verifier: &Verifier, password: &[u8]) -> bool {
    let (mechanism, Verifier { iterations, salt, .. }) = (verifier.mechanism(), verifier);
    let given =
        verifier_from_salted(mechanism, *iterations, salt, &salted_password(mechanism, *iterations, salt, password));
    verify_slices_are_equal(&given.stored_key, &verifier.stored_key).is_ok()
}

/// Checks the client's proof, and returns the server's signature of `auth_message` if it is valid.
pub fn verify_proof(verifier: &Verifier, auth_message: &[u8], proof: &[u8]) -> Option<Vec<u8>> {
    let mechanism = verifier.mechanism();
    let signature = sign(mechanism, &verifier.stored_key, auth_message);
    let client_key = Vec::from_iter(proof.iter().zip(&signature).map(|(a, b)| a ^ b));
    let is_valid = verify_slices_are_equal(&hash(mechanism, &client_key), &verifier.stored_key).is_ok();
    (is_valid && proof.len() == signature.len()).then(|| sign(mechanism, &verifier.server_key, auth_message))
}

/// The RFC's SaltedPassword.
pub fn salted_password(mechanism: Mechanism, iterations: u32, salt: &[u8], password: &[u8]) -> Vec<u8> {
    let algorithm = match mechanism {
        Mechanism::Sha256 => pbkdf2::PBKDF2_HMAC_SHA256,
        Mechanism::Sha512 => pbkdf2::PBKDF2_HMAC_SHA512,
    };
    let mut salted = vec![0; key_bytes(mechanism)];
    pbkdf2::derive(algorithm, NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN), salt, password, &mut salted);
    salted
}

/// The length of the mechanism's keys and salted passwords.
pub fn key_bytes(mechanism: Mechanism) -> usize {
    algorithm(mechanism).digest_algorithm().output_len()
}

/// The mechanism's HMAC of `message`.
pub fn sign(mechanism: Mechanism, key: &[u8], message: &[u8]) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(algorithm(mechanism), key), message).as_ref().to_vec()
}

/// Whether `signature` is the mechanism's HMAC of `message`. The time that this takes says nothing about either.
pub fn is_signature(mechanism: Mechanism, key: &[u8], message: &[u8], signature: &[u8]) -> bool {
    verify_slices_are_equal(&sign(mechanism, key, message), signature).is_ok()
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

/// Writes a salt as Java's client does: as a number of about this size, in base 36.
fn salt_from(bits: u128) -> Vec<u8> {
    let digits = std::iter::successors(Some(bits / 2), |rest| Some(rest / 36)).take(25);
    let digits = digits.filter_map(|rest| char::from_digit((rest % 36) as u32, 36));
    (bits % 2 == 1).then_some('1').into_iter().chain(digits).map(|digit| digit as u8).collect()
}
