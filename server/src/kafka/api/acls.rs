//! Describing, creating and deleting ACLs.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;

use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::delete_acls_response::{DeleteAclsFilterResult, DeleteAclsMatchingAcl};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse, DescribeAclsRequest,
    DescribeAclsResponse,
};
use kafka_protocol::protocol::StrBytes;
use siltlog_admin::check_acl;
use siltlog_metadata::State;

use siltlog_metadata::access::{ANY, Acl, AclOperation, Denied, MAX_ACLS, ResourceType};

use crate::kafka::codes::{self, Failure};
use crate::kafka::context::RequestContext;
use crate::kafka::convert::text;
use crate::kafka::rights::check_acls_enabled;

/// In a filter, this value matches any type of resource or of pattern, any operation and any permission.
const FILTER_ANY: i8 = 1;
/// This type of pattern makes a filter match every ACL that applies to its name, including prefixes and wildcards.
const PATTERN_MATCH: i8 = 2;
const PATTERN_LITERAL: i8 = 3;
const PATTERN_PREFIXED: i8 = 4;
const PERMISSION_DENY: i8 = 2;
const PERMISSION_ALLOW: i8 = 3;
const PRINCIPAL_TYPE: &str = "User:";
/// The most filters in one request, since each is compared with every ACL.
const MAX_FILTERS: usize = 1000;

/// Kafka has no subjects, and its clients fail on a whole response that names a type of resource that they do not know.
fn is_known_to_kafka(kind: i32) -> bool {
    ResourceType::try_from(kind).is_ok_and(|kind| kind != ResourceType::Subject)
}

fn pattern_type(acl: &Acl) -> i8 {
    if acl.is_prefixed { PATTERN_PREFIXED } else { PATTERN_LITERAL }
}

fn permission(acl: &Acl) -> i8 {
    if acl.denies { PERMISSION_DENY } else { PERMISSION_ALLOW }
}

fn principal(acl: &Acl) -> StrBytes {
    text(&format!("{PRINCIPAL_TYPE}{}", acl.user))
}

fn matching_acls<'a>(state: &'a State, filter: &DeleteAclsFilter) -> Result<Vec<&'a Acl>, Failure> {
    let DeleteAclsFilter { resource_type_filter: kind, pattern_type_filter: pattern, .. } = *filter;
    if [kind, pattern, filter.operation, filter.permission_type].iter().any(|number| *number < FILTER_ANY) {
        return Err(Failure::invalid_request("the filter has a type, an operation or a permission that is unknown"));
    }
    let accepts = |requested: i8, actual: i8| [FILTER_ANY, actual].contains(&requested);
    let has_name = |acl: &Acl, name: &str| match (pattern, acl.is_prefixed) {
        (PATTERN_MATCH, true) => name.starts_with(&acl.name),
        (PATTERN_MATCH, false) => [name, ANY].contains(&&*acl.name),
        _ => name == acl.name,
    };
    let matches = |acl: &&Acl| {
        accepts(kind, acl.kind as i8)
            && (pattern == PATTERN_MATCH || accepts(pattern, pattern_type(acl)))
            && accepts(filter.operation, acl.operation as i8)
            && accepts(filter.permission_type, permission(acl))
            && filter.resource_name_filter.as_deref().is_none_or(|name| has_name(acl, name))
            && filter
                .principal_filter
                .as_deref()
                .is_none_or(|principal| principal.strip_prefix(PRINCIPAL_TYPE) == Some(&acl.user))
            && filter.host_filter.as_deref().is_none_or(|host| host == acl.host)
    };
    Ok(state.access().acls().filter(|acl| is_known_to_kafka(acl.kind)).filter(matches).collect())
}

pub(in crate::kafka) async fn describe_acls(
    _: &RequestContext,
    request: DescribeAclsRequest,
    head: Result<Arc<State>, Failure>,
) -> Result<DescribeAclsResponse> {
    let filter = DeleteAclsFilter::default()
        .with_resource_type_filter(request.resource_type_filter)
        .with_resource_name_filter(request.resource_name_filter)
        .with_pattern_type_filter(request.pattern_type_filter)
        .with_principal_filter(request.principal_filter)
        .with_host_filter(request.host_filter)
        .with_operation(request.operation)
        .with_permission_type(request.permission_type);

    let found = head.as_ref().map_err(Failure::clone).and_then(|state| matching_acls(state, &filter));
    let (code, message) = codes::code_and_message(&found);
    let mut resources = BTreeMap::<_, Vec<_>>::new();
    for acl in found.unwrap_or_default() {
        let description = AclDescription::default().with_principal(principal(acl)).with_host(text(&acl.host));
        let description = description.with_operation(acl.operation as i8).with_permission_type(permission(acl));
        resources.entry((acl.kind as i8, &acl.name, pattern_type(acl))).or_default().push(description);
    }
    let resources = resources.into_iter().map(|((kind, name, pattern), acls)| {
        let resource = DescribeAclsResource::default().with_resource_type(kind).with_resource_name(text(name));
        resource.with_pattern_type(pattern).with_acls(acls)
    });
    let response = DescribeAclsResponse::default().with_error_code(code).with_error_message(message);
    Ok(response.with_resources(resources.collect()))
}

fn parse_acl(creation: &AclCreation) -> Result<Acl, Failure> {
    let (kind, operation) = (creation.resource_type.into(), creation.operation.into());
    let user = creation.principal.strip_prefix(PRINCIPAL_TYPE);
    let why = match user {
        None => "a principal must be User:NAME, or User:* for every user",
        _ if !is_known_to_kafka(kind) => "a resource must be a topic, a group, a transactional id or the cluster",
        _ if AclOperation::try_from(operation).is_err() => "the operation is not one that can be granted here",
        _ if ![PATTERN_LITERAL, PATTERN_PREFIXED].contains(&creation.resource_pattern_type) => {
            "a pattern must be literal or prefixed"
        }
        _ if ![PERMISSION_ALLOW, PERMISSION_DENY].contains(&creation.permission_type) => "an ACL must allow or deny",
        Some(user) => {
            let (name, host) = (creation.resource_name.to_string(), creation.host.to_string());
            let (is_prefixed, denies) =
                (creation.resource_pattern_type == PATTERN_PREFIXED, creation.permission_type == PERMISSION_DENY);
            let acl = Acl { user: user.into(), kind, name, is_prefixed, operation, denies, host };
            return Ok(check_acl(&acl).map(|()| acl)?);
        }
    };
    Err(Failure::invalid_request(why))
}

pub(in crate::kafka) async fn create_acls(
    context: &RequestContext,
    request: CreateAclsRequest,
    allowed: Result<(), Denied>,
) -> Result<CreateAclsResponse> {
    let allowed = check_acls_enabled(context).and(allowed.map_err(Failure::from));
    let parsed =
        Vec::from_iter(request.creations.iter().map(|creation| allowed.clone().and_then(|()| parse_acl(creation))));
    let added = match Vec::from_iter(parsed.iter().flatten().cloned()) {
        acls if acls.is_empty() => Ok(()),
        acls => context.node().admin.add_acls(acls).await.map_err(Failure::from),
    };
    let results = parsed.into_iter().map(|acl| {
        let (code, message) = codes::code_and_message(&acl.and_then(|_| added.clone()));
        AclCreationResult::default().with_error_code(code).with_error_message(message)
    });
    Ok(CreateAclsResponse::default().with_results(results.collect()))
}

pub(in crate::kafka) async fn delete_acls(
    context: &RequestContext,
    request: DeleteAclsRequest,
    head: Result<Arc<State>, Failure>,
) -> Result<DeleteAclsResponse> {
    let mut match_count = 0;
    let too_many =
        || Failure::invalid_request(format!("a request has at most {MAX_FILTERS} filters and {MAX_ACLS} matches"));
    let mut found = Vec::new();
    for (index, filter) in request.filters.iter().enumerate() {
        let state = head.as_ref().map_err(Failure::clone);
        let acls =
            state.and_then(|state| if index < MAX_FILTERS { matching_acls(state, filter) } else { Err(too_many()) });
        match_count += acls.as_ref().map_or(0, Vec::len);
        found.push(acls.and_then(|acls| if match_count <= MAX_ACLS { Ok(acls) } else { Err(too_many()) }));
        // Many filters over many ACLs take long enough to hold up other connections.
        tokio::task::yield_now().await;
    }
    let removed = match Vec::from_iter(found.iter().flatten().flatten().map(|acl| Acl::clone(acl))) {
        acls if acls.is_empty() => Ok(()),
        acls => context.node().admin.remove_acls(acls).await.map_err(Failure::from),
    };
    let results = found.into_iter().map(|acls| {
        let acls = acls.and_then(|acls| removed.clone().map(|()| acls));
        let (code, message) = codes::code_and_message(&acls);
        let matching = acls.unwrap_or_default().into_iter().map(|acl| {
            DeleteAclsMatchingAcl::default()
                .with_error_message(None)
                .with_resource_type(acl.kind as i8)
                .with_resource_name(text(&acl.name))
                .with_pattern_type(pattern_type(acl))
                .with_principal(principal(acl))
                .with_host(text(&acl.host))
                .with_operation(acl.operation as i8)
                .with_permission_type(permission(acl))
        });
        let result = DeleteAclsFilterResult::default().with_error_code(code).with_error_message(message);
        result.with_matching_acls(matching.collect())
    });
    Ok(DeleteAclsResponse::default().with_filter_results(results.collect()))
}
