variable "bucket" {
  description = "The name of the bucket to create."
  type        = string
}

variable "prefix" {
  description = "The key prefix of the log in the bucket, with no slash at either end. It may be empty."
  type        = string
  default     = "log"

  validation {
    condition     = can(regex("^([A-Za-z0-9._=-]+(/[A-Za-z0-9._=-]+)*)?$", var.prefix))
    error_message = "The prefix must be names of letters, digits, '.', '_', '=' and '-', with single slashes between them."
  }
}

variable "name" {
  description = "The prefix of the IAM roles' names."
  type        = string
  default     = "siltlog"
}

variable "keep_deleted_days" {
  description = "How many days the bucket keeps, and bills for, deleted or overwritten objects. With 0, versioning is not enabled."
  type        = number
  default     = 0

  validation {
    condition     = var.keep_deleted_days >= 0 && floor(var.keep_deleted_days) == var.keep_deleted_days
    error_message = "It must be a whole number of days, or 0."
  }
}

variable "vpc" {
  description = "The VPC in which to create a gateway endpoint for S3. An endpoint is free, whereas a NAT gateway bills every byte. Leave it null if the VPC already has one."
  type        = object({ id = string, route_table_ids = list(string) })
  default     = null
}

variable "eks" {
  description = "Lets the Helm chart's service accounts, NAME-writer and so on, assume the roles."
  type        = object({ oidc_provider_arn = string, namespace = string, name = optional(string, "siltlog") })
  default     = null
}

variable "trusted_services" {
  description = "The services that may assume the roles, such as ecs-tasks.amazonaws.com, or pods.eks.amazonaws.com for EKS Pod Identity. EC2 also needs an instance profile for each."
  type        = list(string)
  default     = []
}

variable "tags" {
  description = "The tags to put on the bucket, the roles and the VPC endpoint."
  type        = map(string)
  default     = {}
}
