//! The server's side of SASL: PLAIN (RFC 4616) and SCRAM (RFC 5802, with no channel binding).

use std::net::IpAddr;
use std::sync::Arc;

use base64_simd::STANDARD;
use siltlog_admin::scram;
use siltlog_metadata::access::{Login, Mechanism, Verifier};
use tokio::time::Instant;

use super::LoginError::{self, Malformed};
use super::throttle::Attempt;
use super::{Authenticator, audit};

/// What is expected of the client next.
pub(crate) enum Exchange {
    Plain,
    Greeting(Mechanism),
    /// With what to say if it fails.
    Proof(Challenge, LoginError),
}

pub(crate) struct Challenge {
    user: String,
    verifier: Verifier,
    /// The start of the client's first message, which its last repeats.
    header: String,
    nonce: String,
    /// The rest of that message, and our answer.
    conversation: String,
}

pub(crate) enum Progress {
    Awaits(Exchange),
    Done(Login),
}

pub(crate) const MECHANISMS: [&str; 3] = ["SCRAM-SHA-256", "SCRAM-SHA-512", "PLAIN"];
const AS_ANOTHER: LoginError = Malformed("a user cannot log in as another");

impl Exchange {
    pub fn begin(name: &str) -> Option<Self> {
        let scram = Mechanism::ALL.into_iter().find(|mechanism| mechanism.name() == name);
        scram.map(Self::Greeting).or((name == "PLAIN").then_some(Self::Plain))
    }

    /// Also returns what to send back.
    pub async fn step(
        self,
        gate: &Arc<Authenticator>,
        from: IpAddr,
        client_id: &str,
        token: &[u8],
    ) -> Result<(Progress, String), LoginError> {
        let (began_at, text) = (Instant::now(), str::from_utf8(token).map_err(|_| Malformed("it is not UTF-8"))?);
        match self {
            Self::Plain => match Vec::from_iter(text.split('\0'))[..] {
                [acts_as, user, _] if !["", user].contains(&acts_as) => Err(AS_ANOTHER),
                [_, user, password] => {
                    Ok((Progress::Done(gate.check_password(from, user, password.as_bytes()).await?), String::new()))
                }
                _ => Err(Malformed("it does not have PLAIN's three parts")),
            },
            Self::Greeting(mechanism) => {
                let failure = gate.confirm(gate.manifest.arrival(), began_at).await;
                let (head, nonce) = (gate.manifest.snapshot(), format!("{:032x}", gate.manifest.host().random()));
                let (challenge, answer) = Challenge::new(text, &nonce, |user| {
                    let verifier = head.access().user(user).and_then(|user| user.verifier(mechanism));
                    verifier.cloned().unwrap_or(scram::decoy_verifier(mechanism, user, head.access().pepper()))
                })?;
                Ok((Progress::Awaits(Self::Proof(challenge, failure)), answer))
            }
            Self::Proof(challenge, failure) => {
                let (answer, state) = (challenge.judge(text)?, gate.manifest.snapshot());
                let user =
                    state.access().user(&challenge.user).filter(|user| user.verifiers.contains(&challenge.verifier));
                let (name, mechanism) = (&challenge.user, challenge.verifier.mechanism());
                if state.access().user(name).is_some_and(|user| user.verifier(mechanism).is_none()) {
                    audit::warn(format!("{name:?} tried {}, and has no verifier for it", mechanism.name()));
                }
                let login = user.filter(|_| answer.is_some()).map(Login::of);
                let verdict = gate.judge(from, name, Attempt::Scram { client_id }, login.ok_or(failure), began_at);
                let login = verdict.tell().await?;
                Ok((Progress::Done(login), answer.unwrap_or_default()))
            }
        }
    }
}

impl Challenge {
    fn new(first: &str, our_nonce: &str, find: impl Fn(&str) -> Verifier) -> Result<(Self, String), LoginError> {
        let [binding, acts_as, user, their_nonce, ref extensions @ ..] = Vec::from_iter(first.split(','))[..] else {
            return Err(Malformed("it is not SCRAM's first message"));
        };
        let named = user.strip_prefix("n=").zip(their_nonce.strip_prefix("r="));
        let (user, their_nonce) = named.ok_or(Malformed("it lacks a user's name or a nonce"))?;
        if !["n", "y"].contains(&binding) {
            return Err(Malformed("channel binding is not supported"));
        } else if !acts_as.is_empty() && acts_as.strip_prefix("a=") != Some(user) {
            return Err(AS_ANOTHER);
        } else if extensions.contains(&"tokenauth=true") {
            return Err(Malformed("delegation tokens are not supported"));
        }
        let (user, header) = (user.replace("=2C", ",").replace("=3D", "="), format!("{binding},{acts_as},"));
        let (verifier, nonce) = (find(&user), format!("{their_nonce}{our_nonce}"));
        let answer = format!("r={nonce},s={},i={}", STANDARD.encode_to_string(&verifier.salt), verifier.iterations);
        let conversation = format!("{},{answer}", &first[header.len()..]);
        Ok((Self { user, verifier, header, nonce, conversation }, answer))
    }

    /// Our last message, if the proof holds.
    fn judge(&self, last: &str) -> Result<Option<String>, LoginError> {
        let (said, proof) = last.rsplit_once(",p=").ok_or(Malformed("it has no proof"))?;
        let proof = STANDARD.decode_to_vec(proof).map_err(|_| Malformed("its proof is not base64"))?;
        let mut parts = said.split(',');
        let has_header = parts.next() == Some(&format!("c={}", STANDARD.encode_to_string(&self.header)));
        // librdkafka before 2.6.1 sends its own part of the nonce twice.
        if !has_header || !parts.next().is_some_and(|part| part.starts_with("r=") && part.ends_with(&self.nonce)) {
            return Err(Malformed("it does not repeat the header and the nonce"));
        }
        let signature = scram::verify_proof(&self.verifier, format!("{},{said}", self.conversation).as_bytes(), &proof);
        Ok(signature.map(|signature| format!("v={}", STANDARD.encode_to_string(signature))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values are those of RFC 7677, section 3.
    #[test]
    fn the_standards_example_is_answered_as_it_shows() {
        let (salt, mechanism) = (STANDARD.decode_to_vec("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap(), Mechanism::Sha256);
        let verifier = scram::verifier_from_salted(
            mechanism,
            4096,
            &salt,
            &scram::salted_password(mechanism, 4096, &salt, b"pencil"),
        );
        let ours = "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
        let (challenge, _) = Challenge::new("n,,n=user,r=rOprNGfwEbeRWgbNEkqO", ours, |_| verifier.clone()).unwrap();
        let last = format!("c=biws,r=rOprNGfwEbeRWgbNEkqO{ours},p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=");
        assert_eq!(challenge.judge(&last), Ok(Some("v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=".into())));
        assert_eq!(challenge.judge(&last.replace("dHz", "eHz")), Ok(None));
        assert!(challenge.judge(&last.replace("k0,", "k1,")).is_err());
    }
}
