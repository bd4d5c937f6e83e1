//! Checks the APIs for logins, users, ACLs and quotas. Each check has its own user, named after its topic.

use bytes::Bytes;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::*;
use siltlog_metadata::access::{AclOperation, ResourceType};

use super::ApiSweep;
use crate::wire::text;

/// Returns an ACL that allows `user` the operation on a literal resource name, from any host.
pub fn acl(user: &str, kind: ResourceType, name: &str, operation: AclOperation) -> AclCreation {
    AclCreation::default()
        .with_principal(text(&format!("User:{user}")))
        .with_resource_type(kind as i8)
        .with_resource_name(text(name))
        .with_resource_pattern_type(3)
        .with_host(text("*"))
        .with_operation(operation as i8)
        .with_permission_type(3)
}

impl ApiSweep {
    /// Checks that a node without logins answers the ACL APIs with SECURITY_DISABLED.
    pub(super) fn check_disabled_acls(&mut self, key: ApiKey, user: &str) {
        let code = match key {
            ApiKey::DescribeAcls => self.call(DescribeAclsRequest::default()).error_code,
            ApiKey::CreateAcls => {
                let grant = acl(user, ResourceType::Topic, "x", AclOperation::Read);
                self.call(CreateAclsRequest::default().with_creations(vec![grant])).results[0].error_code
            }
            _ => {
                let request = DeleteAclsRequest::default().with_filters(vec![Default::default()]);
                self.call(request).filter_results[0].error_code
            }
        };
        assert_eq!(code, Code::SecurityDisabled.code());
    }

    pub(super) fn check_access(&mut self, key: ApiKey, user: &str) {
        let grant = |name| {
            CreateAclsRequest::default().with_creations(vec![acl(user, ResourceType::Topic, name, AclOperation::Read)])
        };
        self.wire.call(&grant("*"), 3);
        let credential = |mechanism, size| {
            let credential = ScramCredentialUpsertion::default().with_name(text(user)).with_mechanism(mechanism);
            credential.with_iterations(5000).with_salt("salt".into()).with_salted_password(Bytes::from(vec![1; size]))
        };
        self.wire.call(&AlterUserScramCredentialsRequest::default().with_upsertions(vec![credential(1, 32)]), 0);
        let principal = Some(text(&format!("User:{user}")));
        let describe_acls =
            DescribeAclsRequest::default().with_resource_type_filter(2).with_resource_name_filter(Some(text("x")));
        let describe_acls =
            describe_acls.with_pattern_type_filter(2).with_principal_filter(principal.clone()).with_host_filter(None);
        let describe_acls = describe_acls.with_operation(1).with_permission_type(1);
        let user_name = describe_user_scram_credentials_request::UserName::default().with_name(text(user));
        let describe = DescribeUserScramCredentialsRequest::default().with_users(Some(vec![user_name]));
        match key {
            ApiKey::SaslHandshake => {
                let again = self.call(SaslHandshakeRequest::default().with_mechanism(text("PLAIN")));
                assert_eq!(again.error_code, Code::IllegalSaslState.code());
            }
            ApiKey::SaslAuthenticate => {
                assert_eq!(self.call(SaslAuthenticateRequest::default()).error_code, Code::IllegalSaslState.code());
            }
            ApiKey::DescribeAcls => assert_eq!(self.call(describe_acls).resources[0].resource_name, text("*")),
            ApiKey::CreateAcls => {
                let mut request = grant("x");
                request.creations.push(request.creations[0].clone().with_principal(text("Group:x")));
                let codes = Vec::from_iter(self.call(request).results.iter().map(|result| result.error_code));
                assert_eq!(
                    (codes, self.wire.call(&describe_acls, 3).resources.len()),
                    (vec![0, Code::InvalidRequest.code()], 2)
                );
            }
            ApiKey::DeleteAcls => {
                let filter = delete_acls_request::DeleteAclsFilter::default().with_principal_filter(principal);
                let filter =
                    filter.with_resource_type_filter(1).with_resource_name_filter(None).with_pattern_type_filter(1);
                let filter = filter.with_host_filter(None).with_operation(3).with_permission_type(3);
                let deleted = self.call(DeleteAclsRequest::default().with_filters(vec![filter])).filter_results;
                assert_eq!((deleted[0].matching_acls.len(), self.wire.call(&describe_acls, 3).resources.len()), (1, 0));
            }
            ApiKey::DescribeUserScramCredentials => {
                assert_eq!(self.call(describe).results[0].credential_infos[0].iterations, 5000)
            }
            ApiKey::AlterUserScramCredentials => {
                let old = ScramCredentialDeletion::default().with_name(text(user)).with_mechanism(1);
                let swap = AlterUserScramCredentialsRequest::default().with_deletions(vec![old]);
                let short = self.call(swap.clone().with_upsertions(vec![credential(2, 32)]));
                assert_eq!(short.results[0].error_code, Code::UnacceptableCredential.code());
                assert_eq!(self.call(swap.with_upsertions(vec![credential(2, 64)])).results[0].error_code, 0);
                let left = self.wire.call(&describe, 0).results.remove(0).credential_infos;
                assert_eq!(Vec::from_iter(left.iter().map(|info| info.mechanism)), [2]);
            }
            _ => {
                let of_user = describe_client_quotas_request::ComponentData::default().with_entity_type(text("user"));
                let quotas = self.call(DescribeClientQuotasRequest::default().with_components(vec![of_user]));
                assert_eq!((quotas.error_code, quotas.entries), (0, Some(Vec::new())));
            }
        }
    }
}
