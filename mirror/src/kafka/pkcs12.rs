//! Reads PKCS12 files (RFC 7292) and encrypted private keys that use PBES2 with AES (RFC 8018), as Java has written
//! them since 8u301 and 11.0.12, and OpenSSL since 3.0.
//!
//! The file's MAC is not checked. Its password lies beside it, so the MAC would prove nothing, and a wrong password
//! already fails to decrypt.

use std::num::NonZeroU32;

use anyhow::{Context, Result, bail};
use aws_lc_rs::cipher::{self, DecryptionContext, PaddedBlockDecryptingKey, UnboundCipherKey};
use aws_lc_rs::pbkdf2;
use yasna::{ASN1Result, Tag};

use super::keystore::{KeyStore, Passwords, WRONG_KEY_PASSWORD, WRONG_PASSWORD};

const DATA: &str = "1.2.840.113549.1.7.1";
const ENCRYPTED_DATA: &str = "1.2.840.113549.1.7.6";
const KEY_BAG: &str = "1.2.840.113549.1.12.10.1.1";
const ENCRYPTED_KEY_BAG: &str = "1.2.840.113549.1.12.10.1.2";
const CERTIFICATE_BAG: &str = "1.2.840.113549.1.12.10.1.3";
const PBES2: &str = "1.2.840.113549.1.5.13";
const PBKDF2: &str = "1.2.840.113549.1.5.12";
const MAX_ITERATIONS: u32 = 10_000_000;
const MALFORMED: &str = "it is not in PEM, JKS or PKCS12 format, or is damaged";
const OLD_CIPHER: &str = "it is not encrypted with AES and PBKDF2; write it again with a current `keytool \
    -importkeystore`, or convert it to PEM with `openssl pkcs12 -legacy -nodes`";

pub(super) fn parse(bytes: &[u8], passwords: Passwords) -> Result<KeyStore> {
    let [_version, content] = fields(bytes)?;
    let mut store = KeyStore::default();
    for section in sequence(&octets(&typed(&content)?.1)?)? {
        let bags = match typed(&section)? {
            (kind, content) if kind == DATA => octets(&content)?,
            (kind, content) if kind == ENCRYPTED_DATA => {
                let [_version, info] = fields(&content)?;
                let [_kind, algorithm, encrypted] = fields(&info)?;
                let read = |reader: yasna::BERReader| reader.read_tagged_implicit(Tag::context(0), |r| r.read_bytes());
                let encrypted = checked(yasna::parse_ber(&encrypted, read))?;
                decrypt(&algorithm, encrypted, passwords.store.unwrap_or_default())?.context(WRONG_PASSWORD)?
            }
            _ => bail!(MALFORMED),
        };
        for bag in sequence(&bags)? {
            let (kind, value) = typed(&bag)?;
            match (kind.as_str(), passwords.key) {
                (CERTIFICATE_BAG, _) => store.certificates.push(octets(&typed(&value)?.1)?),
                (KEY_BAG, Some(_)) => store.keys.push(value),
                (ENCRYPTED_KEY_BAG, Some(password)) => store.keys.push(decrypt_key(&value, password)?),
                _ => {}
            }
        }
    }
    Ok(store)
}

/// Decrypts a PKCS #8 `EncryptedPrivateKeyInfo`.
pub(super) fn decrypt_key(der: &[u8], password: &str) -> Result<Vec<u8>> {
    let (algorithm, encrypted) = split_encrypted_key(der)?;
    decrypt(&algorithm, encrypted, password)?.context(WRONG_KEY_PASSWORD)
}

/// Returns the algorithm and the encrypted bytes of an `EncryptedPrivateKeyInfo`.
pub(super) fn split_encrypted_key(der: &[u8]) -> Result<(Vec<u8>, Vec<u8>)> {
    let [algorithm, encrypted] = fields(der)?;
    Ok((algorithm, octets(&encrypted)?))
}

/// Returns `None` if the password is wrong, which shows in that the result is not a padded sequence.
fn decrypt(algorithm: &[u8], mut bytes: Vec<u8>, password: &str) -> Result<Option<Vec<u8>>> {
    let parameters_of = |algorithm: &[u8], expected: &str| match fields(algorithm)? {
        [id, parameters] if oid(&id)? == expected => sequence(&parameters),
        _ => bail!(OLD_CIPHER),
    };
    let [derivation, encryption] = &parameters_of(algorithm, PBES2)?[..] else { bail!(MALFORMED) };
    let [cipher_id, iv] = fields(encryption)?;
    let (cipher, key_bytes) = match oid(&cipher_id)?.as_str() {
        "2.16.840.1.101.3.4.1.2" => (&cipher::AES_128, 16),
        "2.16.840.1.101.3.4.1.22" => (&cipher::AES_192, 24),
        "2.16.840.1.101.3.4.1.42" => (&cipher::AES_256, 32),
        _ => bail!(OLD_CIPHER),
    };
    let [salt, iterations, optional @ ..] = &parameters_of(derivation, PBKDF2)?[..] else { bail!(MALFORMED) };
    // The optional fields are the key's length, which the cipher implies, and then the hash function.
    let hash = match optional.last().and_then(|last| fields(last).ok()).map(|[id]| oid(&id)).transpose()?.as_deref() {
        None | Some("1.2.840.113549.2.7") => pbkdf2::PBKDF2_HMAC_SHA1,
        Some("1.2.840.113549.2.9") => pbkdf2::PBKDF2_HMAC_SHA256,
        Some("1.2.840.113549.2.10") => pbkdf2::PBKDF2_HMAC_SHA384,
        Some("1.2.840.113549.2.11") => pbkdf2::PBKDF2_HMAC_SHA512,
        Some(_) => bail!(OLD_CIPHER),
    };
    let iterations = checked(yasna::parse_ber(iterations, |reader| reader.read_u32()))?;
    let iterations = NonZeroU32::new(iterations).filter(|count| count.get() <= MAX_ITERATIONS).context(MALFORMED)?;
    let mut key = vec![0; key_bytes];
    pbkdf2::derive(hash, iterations, &octets(salt)?, password.as_bytes(), &mut key);

    let iv: [u8; 16] = octets(&iv)?.try_into().ok().context(MALFORMED)?;
    let key =
        UnboundCipherKey::new(cipher, &key).and_then(PaddedBlockDecryptingKey::cbc_pkcs7).ok().context(MALFORMED)?;
    let plain = key.decrypt(&mut bytes, DecryptionContext::Iv128(iv.into())).ok();
    Ok(plain.filter(|plain| sequence(plain).is_ok()).map(|plain| plain.to_vec()))
}

/// Splits a sequence that begins with an identifier and a value of that type, as sections, bags and certificates do.
fn typed(der: &[u8]) -> Result<(String, Vec<u8>)> {
    let [id, tagged] = fields(der)?;
    let value = yasna::parse_ber(&tagged, |reader| reader.read_tagged(Tag::context(0), |reader| reader.read_der()));
    Ok((oid(&id)?, checked(value)?))
}

/// The first `N` elements of a sequence.
fn fields<const N: usize>(der: &[u8]) -> Result<[Vec<u8>; N]> {
    Vec::from_iter(sequence(der)?.into_iter().take(N)).try_into().ok().context(MALFORMED)
}

fn sequence(der: &[u8]) -> Result<Vec<Vec<u8>>> {
    checked(yasna::parse_ber(der, |reader| reader.collect_sequence_of(|reader| reader.read_der())))
}

fn octets(der: &[u8]) -> Result<Vec<u8>> {
    checked(yasna::parse_ber(der, |reader| reader.read_bytes()))
}

fn oid(der: &[u8]) -> Result<String> {
    Ok(checked(yasna::parse_ber(der, |reader| reader.read_oid()))?.to_string())
}

fn checked<T>(parsed: ASN1Result<T>) -> Result<T> {
    parsed.ok().context(MALFORMED)
}
