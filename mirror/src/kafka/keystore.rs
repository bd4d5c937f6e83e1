//! Reads the certificates and private keys of a PEM, JKS or PKCS12 file.

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64_simd::STANDARD;
use bytes::Buf;

use super::pkcs12;

/// What a trust store or a key store holds, in DER.
#[derive(Default)]
pub(super) struct KeyStore {
    pub certificates: Vec<Vec<u8>>,
    pub keys: Vec<Vec<u8>>,
}

#[derive(Clone, Copy)]
pub(super) struct Passwords<'a> {
    pub store: Option<&'a str>,
    /// Private keys are skipped if this is `None`.
    pub key: Option<&'a str>,
}

const JKS_MAGIC: [u8; 4] = [0xfe, 0xed, 0xfe, 0xed];
const SHA1_BYTES: usize = 20;
pub(super) const WRONG_PASSWORD: &str = "the password is wrong or missing, or the file is damaged";
pub(super) const WRONG_KEY_PASSWORD: &str = "its key is encrypted, and ssl.key.password is wrong or missing";

impl KeyStore {
    pub fn parse(bytes: &[u8], passwords: Passwords) -> Result<Self> {
        let text = String::from_utf8_lossy(bytes);
        if bytes.starts_with(&JKS_MAGIC) {
            Self::from_jks(bytes, passwords)
        } else if text.contains("-----BEGIN ") {
            Self::from_pem(&text, passwords.key)
        } else if bytes.starts_with(&[0x30]) {
            pkcs12::parse(bytes, passwords)
        } else {
            bail!("it is not in PEM, JKS or PKCS12 format")
        }
    }

    /// PEM in a property has lost its line breaks, so the usual parsers, which go by lines, cannot read it.
    pub fn from_pem(text: &str, key_password: Option<&str>) -> Result<Self> {
        let mut store = Self::default();
        for section in text.split("-----BEGIN ").skip(1) {
            let (label, rest) = section.split_once("-----").context("its PEM is cut short")?;
            let (body, _) = rest.split_once("-----END ").context("its PEM is cut short")?;
            let der = || {
                let base64 = String::from_iter(body.split_whitespace());
                STANDARD.decode_to_vec(base64).ok().context("its PEM is damaged, or encrypted other than by PKCS #8")
            };
            match (label, key_password) {
                ("CERTIFICATE", _) => store.certificates.push(der()?),
                ("ENCRYPTED PRIVATE KEY", Some(password)) => store.keys.push(pkcs12::decrypt_key(&der()?, password)?),
                (_, Some(_)) if label.ends_with("PRIVATE KEY") => store.keys.push(der()?),
                _ => {}
            }
        }
        Ok(store)
    }

    fn from_jks(bytes: &[u8], passwords: Passwords) -> Result<Self> {
        let (body, checksum) = bytes.split_last_chunk::<SHA1_BYTES>().context("it is cut short")?;
        // Certificates are not encrypted, and Java too reads them unchecked when it has no password.
        if let Some(password) = passwords.store {
            ensure!(sha1(&[&utf16(password), b"Mighty Aphrodite", body]) == checksum, WRONG_PASSWORD);
        }
        let mut store = Self::from_jks_entries(body).context("it is cut short or damaged")?;
        store.keys = match passwords.key {
            Some(password) => {
                let keys = store.keys.iter().map(|key| decrypt_jks_key(key, password));
                keys.collect::<Option<_>>().context(WRONG_KEY_PASSWORD)?
            }
            None => Vec::new(),
        };
        Ok(store)
    }

    /// Returns the entries, with the keys still encrypted.
    fn from_jks_entries(mut rest: &[u8]) -> Option<Self> {
        fn sized<'a>(rest: &mut &'a [u8], length_bytes: usize) -> Option<&'a [u8]> {
            let length = rest.try_get_uint(length_bytes).ok()?;
            rest.split_off(..length as usize)
        }
        let mut store = Self::default();
        let (_magic, version) = (rest.try_get_u32().ok()?, rest.try_get_u32().ok()?);
        for _ in 0..rest.try_get_u32().ok().filter(|_| version == 2)? {
            let (tag, _alias, _created_ms) = (rest.try_get_u32().ok()?, sized(&mut rest, 2)?, rest.try_get_u64().ok()?);
            let certificate_count = match tag {
                1 => {
                    store.keys.push(sized(&mut rest, 4)?.to_vec());
                    rest.try_get_u32().ok()?
                }
                2 => 1,
                _ => return None,
            };
            for _ in 0..certificate_count {
                let (_kind, der) = (sized(&mut rest, 2)?, sized(&mut rest, 4)?);
                store.certificates.push(der.to_vec());
            }
        }
        Some(store)
    }
}

/// JKS stores a salt, the key masked with a chain of SHA-1 digests, and a checksum.
fn decrypt_jks_key(der: &[u8], password: &str) -> Option<Vec<u8>> {
    let ((_algorithm, protected), password) = (pkcs12::split_encrypted_key(der).ok()?, utf16(password));
    let (salt, rest) = protected.split_first_chunk::<SHA1_BYTES>()?;
    let (masked, checksum) = rest.split_last_chunk::<SHA1_BYTES>()?;
    let mask = std::iter::successors(Some(salt.to_vec()), |last| Some(sha1(&[&password, last]))).skip(1).flatten();
    let key = Vec::from_iter(masked.iter().zip(mask).map(|(a, b)| a ^ b));
    (sha1(&[&password, &key]) == checksum).then_some(key)
}

fn sha1(parts: &[&[u8]]) -> Vec<u8> {
    digest(&SHA1_FOR_LEGACY_USE_ONLY, &parts.concat()).as_ref().to_vec()
}

fn utf16(password: &str) -> Vec<u8> {
    password.encode_utf16().flat_map(u16::to_be_bytes).collect()
}
