variable "bucket" {
  description = "The name of the bucket to create."
  type        = string
}

variable "prefix" {
  description = "Where the log lies in the bucket, with no slash at either end. It may be empty."
  type        = string
  default     = "log"

  validation {
    condition     = can(regex("^([A-Za-z0-9._=-]+(/[A-Za-z0-9._=-]+)*)?$", var.prefix))
    error_message = "The prefix must be names of letters, digits, '.', '_', '=' and '-', with single slashes between them."
  }
}

variable "name" {
  description = "Begins the names of the IAM roles."
  type        = string
  default     = "siltlog"
}

variable "keep_deleted_days" {
  description = "How long the bucket keeps, and bills for, what has been deleted or overwritten. With 0 it has no versions."
  type        = number
  default     = 0

  validation {
    condition     = var.keep_deleted_days >= 0 && floor(var.keep_deleted_days) == var.keep_deleted_days
    error_message = "It must be a whole number of days, or 0."
  }
}

variable "vpc" {
  description = "Gets a gateway endpoint for S3, which is free; a NAT gateway bills every byte. Null if the VPC has one."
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
  description = "For every resource."
  type        = map(string)
  default     = {}
}
