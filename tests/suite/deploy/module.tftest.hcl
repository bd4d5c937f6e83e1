# Run by tofu.rs, which writes printed.json and analyst.json: the policies that `siltlog init` prints for this store.

mock_provider "aws" {
  mock_data "aws_partition" {
    defaults = { partition = "aws" }
  }
  mock_data "aws_region" {
    defaults = { region = "eu-west-1" }
  }
}

variables {
  bucket = "bucket"
  prefix = "logs/main"
}

run "on_eks" {
  command = plan

  variables {
    vpc               = { id = "vpc-1", route_table_ids = ["rtb-1"] }
    eks               = { oidc_provider_arn = "arn:aws:iam::123456789012:oidc-provider/issuer/id/1", namespace = "data" }
    keep_deleted_days = 3
  }

  assert {
    condition     = { for role, one in aws_iam_role_policy.role : role => jsondecode(one.policy) } == jsondecode(file("printed.json"))
    error_message = "The policies are not those that init prints."
  }
  assert {
    condition     = jsondecode(output.policies.analyst) == jsondecode(file("analyst.json"))
    error_message = "The analyst's policy is not the one that init prints."
  }
  assert {
    condition     = jsondecode(aws_iam_role.role["reader"].assume_role_policy).Statement[0].Condition.StringEquals["issuer/id/1:sub"] == "system:serviceaccount:data:siltlog-reader"
    error_message = "The role does not trust the chart's service account."
  }
  assert {
    condition     = aws_vpc_endpoint.s3[0].service_name == "com.amazonaws.eu-west-1.s3" && output.store == "s3://bucket/logs/main"
    error_message = "The endpoint or the store is wrong."
  }
  assert {
    condition     = aws_s3_bucket_lifecycle_configuration.log.rule[0].noncurrent_version_expiration[0].noncurrent_days == 3
    error_message = "Deleted objects are not kept as asked."
  }
}

run "at_the_top_of_the_bucket" {
  command = plan

  variables {
    prefix           = ""
    trusted_services = ["pods.eks.amazonaws.com"]
  }

  assert {
    condition     = contains(jsondecode(aws_iam_role.role["writer"].assume_role_policy).Statement[0].Action, "sts:TagSession")
    error_message = "EKS Pod Identity could not assume the role."
  }
  assert {
    condition     = jsondecode(output.policies.reader).Statement[1].Resource[0] == "arn:aws:s3:::bucket/*"
    error_message = "An empty prefix has left a slash."
  }
  assert {
    condition     = length(aws_vpc_endpoint.s3) + length(aws_s3_bucket_versioning.log) == 0
    error_message = "There is more than was asked for."
  }
}

run "trusting_nobody" {
  command         = plan
  expect_failures = [aws_iam_role.role]
}
