output "store" {
  description = "The store's URL, to pass as --store."
  value       = trimsuffix("s3://${aws_s3_bucket.log.bucket}/${var.prefix}", "/")
}

output "role_arns" {
  description = "The ARNs of the reader, writer and compactor roles."
  value       = { for name, role in aws_iam_role.role : name => role.arn }
}

output "policies" {
  description = "The roles' policies as JSON, for operators and other principals, and the analyst's policy for query engines."
  value       = merge(local.policies, { analyst = local.analyst_policy })
}
