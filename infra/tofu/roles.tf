# These are the same policies that `siltlog init` prints, and a test checks that they stay the same.

data "aws_partition" "current" {}

locals {
  bucket_arn = "arn:${data.aws_partition.current.partition}:s3:::${var.bucket}"
  root_arn   = trimsuffix("${local.bucket_arn}/${var.prefix}", "/")

  written_by_all = ["manifest/commits", "manifest/checkpoints", "manifest/inbox", "segments", "probe"]
  deleted_by_all = ["manifest/inbox", "probe"]
  changes = {
    reader = []
    writer = [
      { name = "Write", action = "s3:PutObject", folders = local.written_by_all },
      { name = "Delete", action = "s3:DeleteObject", folders = local.deleted_by_all },
    ]
    compactor = [
      {
        name    = "Write"
        action  = "s3:PutObject"
        folders = concat(local.written_by_all, ["manifest/pages", "manifest/retired", "manifest/spares", "uploads", "tables"])
      },
      {
        name   = "Delete"
        action = "s3:DeleteObject"
        folders = concat(local.deleted_by_all, [
          "manifest/commits", "manifest/checkpoints", "segments", "manifest/pages", "manifest/spares", "uploads", "tables",
        ])
      },
      { name = "Abort", action = "s3:AbortMultipartUpload", folders = ["segments", "manifest/pages", "tables"] },
    ]
  }

  policies = { for role, changes in local.changes : role => jsonencode({
    Version = "2012-10-17"
    Statement = concat(
      [
        { Sid = "List", Effect = "Allow", Action = ["s3:ListBucket"], Resource = [local.bucket_arn] },
        { Sid = "Read", Effect = "Allow", Action = ["s3:GetObject"], Resource = ["${local.root_arn}/*"] },
      ],
      # A bucket's policy may deny uploads that do not name its encryption.
      [for action in ["s3:GetEncryptionConfiguration"] : {
        Sid      = "Encryption"
        Effect   = "Allow"
        Action   = [action]
        Resource = [local.bucket_arn]
      } if role != "reader"],
      [for change in changes : {
        Sid      = change.name
        Effect   = "Allow"
        Action   = [change.action]
        Resource = [for folder in change.folders : "${local.root_arn}/${folder}/*"]
      }],
      # Without a table's `retired` marker, a paused compactor could commit a version that nobody reads.
      [for markers in ["tables/*/retired/??????????"] : {
        Sid      = "KeepMarkers"
        Effect   = "Deny"
        Action   = ["s3:DeleteObject"]
        Resource = ["${local.root_arn}/${markers}"]
      } if role == "compactor"],
    )
  }) }

  # Query engines run under roles of their own, so the analyst has a policy here and no role.
  analyst_policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      { Sid = "List", Effect = "Allow", Action = ["s3:ListBucket"], Resource = [local.bucket_arn] },
      { Sid = "Read", Effect = "Allow", Action = ["s3:GetObject"], Resource = ["${local.root_arn}/tables/*"] },
    ]
  })

  clusters = [for eks in [var.eks] : merge(eks, { issuer = split(":oidc-provider/", eks.oidc_provider_arn)[1] }) if eks != null]
}

resource "aws_iam_role" "role" {
  for_each = local.changes
  name     = "${var.name}-${each.key}"
  tags     = var.tags

  assume_role_policy = jsonencode({
    Version = "2012-10-17"
    Statement = concat(
      [for service in var.trusted_services : {
        Effect = "Allow"
        # EKS Pod Identity tags each session, and is refused without the second action.
        Action    = ["sts:AssumeRole", "sts:TagSession"]
        Principal = { Service = service }
      }],
      [for eks in local.clusters : {
        Effect    = "Allow"
        Action    = "sts:AssumeRoleWithWebIdentity"
        Principal = { Federated = eks.oidc_provider_arn }
        Condition = {
          StringEquals = {
            "${eks.issuer}:aud" = "sts.amazonaws.com"
            "${eks.issuer}:sub" = "system:serviceaccount:${eks.namespace}:${eks.name}-${each.key}"
          }
        }
      }],
    )
  })

  lifecycle {
    precondition {
      condition     = var.eks != null || length(var.trusted_services) > 0
      error_message = "Nobody could assume the roles: set eks or trusted_services."
    }
  }
}

resource "aws_iam_role_policy" "role" {
  for_each = local.changes
  name     = "siltlog"
  role     = aws_iam_role.role[each.key].name
  policy   = local.policies[each.key]
}
