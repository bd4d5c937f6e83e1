//! Describing and altering users' SCRAM credentials.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures_util::future::join_all;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse, DescribeClientQuotasRequest,
    DescribeClientQuotasResponse, DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse,
};
use siltlog_admin::{AdminError, UserEdit, scram};
use siltlog_metadata::access::AclOperation::Describe;
use siltlog_metadata::access::{Denied, Mechanism, Resource, Verifier};

use crate::kafka::codes::{self, Failure};
use crate::kafka::context::RequestContext;
use crate::kafka::convert::{repeated, text};
use crate::kafka::rights::Head;

const MAX_SALT_BYTES: usize = 256;

pub(in crate::kafka) async fn describe_credentials(
    _: &RequestContext,
    request: DescribeUserScramCredentialsRequest,
    head: Head,
) -> Result<DescribeUserScramCredentialsResponse> {
    let head = head.authorize_admin(Describe, Resource::Cluster);
    let requested = Vec::from_iter(request.users.iter().flatten().map(|user| user.name.as_str()));
    let (duplicates, mut names) = (repeated(requested.iter().copied()), BTreeSet::from_iter(requested));
    if let (true, Ok(state)) = (names.is_empty(), &head) {
        names = state.access().users().map(|user| user.name.as_str()).collect();
    }
    let results = names.into_iter().map(|name| {
        let user = head.as_ref().map_err(Failure::clone).and_then(|state| match duplicates.contains(name) {
            true => Err(Failure::new(Code::DuplicateResource, "the request names the user twice")),
            false => Ok(state.access().user(name).ok_or_else(|| AdminError::NoSuchUser(name.into()))?),
        });
        let (code, message) = codes::code_and_message(&user);
        let infos = user.iter().flat_map(|user| user.verifiers_by_mechanism()).map(|verifier| {
            CredentialInfo::default()
                .with_mechanism(verifier.mechanism as i8)
                .with_iterations(verifier.iterations as i32)
        });
        let result = DescribeUserScramCredentialsResult::default().with_user(text(name)).with_error_code(code);
        result.with_error_message(message).with_credential_infos(infos.collect())
    });
    let (code, message) = codes::code_and_message(&head);
    let response = DescribeUserScramCredentialsResponse::default().with_error_code(code).with_error_message(message);
    Ok(response.with_results(results.collect()))
}

fn mechanism(number: i8) -> Result<Mechanism, Failure> {
    let unknown =
        |_| Failure::new(Code::UnsupportedSaslMechanism, "the mechanisms are SCRAM-SHA-256 and SCRAM-SHA-512");
    Mechanism::try_from(i32::from(number)).map_err(unknown)
}

/// Checks a credential that the client has salted, and derives the verifier to store from it.
fn verifier(upsertion: &ScramCredentialUpsertion) -> Result<Verifier, Failure> {
    let (mechanism, iterations) = (mechanism(upsertion.mechanism)?, upsertion.iterations as u32);
    let why = match () {
        () if !Verifier::ITERATIONS.contains(&iterations) => "the iterations must be from 4096 to 16384",
        () if !(1..=MAX_SALT_BYTES).contains(&upsertion.salt.len()) => "the salt must be from 1 to 256 bytes long",
        () if upsertion.salted_password.len() != scram::key_bytes(mechanism) => {
            "the salted password has the wrong size"
        }
        () => {
            return Ok(scram::verifier_from_salted(mechanism, iterations, &upsertion.salt, &upsertion.salted_password));
        }
    };
    Err(Failure::new(Code::UnacceptableCredential, why))
}

/// Each user's changes are made together or not at all.
pub(in crate::kafka) async fn alter_credentials(
    context: &RequestContext,
    request: AlterUserScramCredentialsRequest,
    allowed: Result<(), Denied>,
) -> Result<AlterUserScramCredentialsResponse> {
    let allowed = allowed.map_err(Failure::from);
    let deletions = request.deletions.iter().map(|deletion| (&deletion.name, deletion.mechanism, None));
    let upsertions = request.upsertions.iter().map(|upsertion| (&upsertion.name, upsertion.mechanism, Some(upsertion)));
    let (mut edits, mut seen) = (BTreeMap::new(), BTreeSet::new());
    for (name, number, upsertion) in deletions.chain(upsertions) {
        let so_far = edits.remove(name).unwrap_or_else(|| allowed.clone().map(|()| UserEdit::default()));
        let edit = so_far.and_then(|mut edit: UserEdit| {
            match upsertion {
                _ if !seen.insert((name, number)) => {
                    return Err(Failure::new(Code::DuplicateResource, "the request alters a credential twice"));
                }
                Some(upsertion) => edit.verifiers.push(verifier(upsertion)?),
                None => edit.dropped.push(mechanism(number)?),
            }
            Ok(edit)
        });
        edits.insert(name, edit);
    }
    let mut alterations = Vec::new();
    for (name, edit) in edits {
        alterations.push(async move {
            let altering = async {
                let edit = edit?;
                warn_of_other_password(context, name, &edit);
                context.node().admin.edit_user(name, edit).await.map_err(|error| match error {
                    AdminError::InvalidAccess(why) => Failure::new(Code::UnacceptableCredential, why),
                    AdminError::NoSuchUser(_) => {
                        Failure::new(Code::ResourceNotFound, "the user has no such credential")
                    }
                    error => error.into(),
                })
            };
            let (code, message) = codes::code_and_message(&altering.await);
            let result = AlterUserScramCredentialsResult::default().with_user(name.clone());
            result.with_error_code(code).with_error_message(message)
        });
    }
    Ok(AlterUserScramCredentialsResponse::default().with_results(join_all(alterations).await))
}

/// Warns if an edit gives a user a second mechanism and keeps the first. The old password may then still work, and the
/// verifiers do not show whether the two passwords are the same.
fn warn_of_other_password(context: &RequestContext, name: &str, edit: &UserEdit) {
    let state = context.node().manifest.snapshot();
    if let ([existing], [new], []) =
        (state.access().user(name).map_or(&[][..], |user| &user.verifiers), &edit.verifiers[..], &edit.dropped[..])
        && existing.mechanism != new.mechanism
    {
        let (existing, new) = (existing.mechanism().name(), new.mechanism().name());
        tracing::warn!("{name:?} is given a password for {new}, and keeps the one for {existing}");
    }
}

/// Answers that there are no quotas. It is served because Kafka's tool asks for a user's quotas before it shows the
/// credentials.
pub(in crate::kafka) async fn describe_client_quotas(
    _: &RequestContext,
    _: DescribeClientQuotasRequest,
    allowed: Result<(), Denied>,
) -> Result<DescribeClientQuotasResponse> {
    let allowed = allowed.map_err(Failure::from);
    let (code, message) = codes::code_and_message(&allowed);
    let response = DescribeClientQuotasResponse::default().with_error_code(code).with_error_message(message);
    Ok(response.with_entries(allowed.ok().map(|()| Vec::new())))
}
