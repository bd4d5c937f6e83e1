output "store" {
  description = "For --store."
  value       = trimsuffix("s3://${aws_s3_bucket.log.bucket}/${var.prefix}", "/")
}

output "role_arns" {
  description = "Of the reader, the writer and the compactor."
  value       = { for name, role in aws_iam_role.role : name => role.arn }
}

output "policies" {
  description = "The roles' policies as JSON, for operators and other principals."
  value       = local.policies
}
