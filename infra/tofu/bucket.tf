resource "aws_s3_bucket" "log" {
  bucket = var.bucket
  tags   = var.tags

  lifecycle {
    prevent_destroy = true
  }
}

resource "aws_s3_bucket_public_access_block" "log" {
  bucket                  = aws_s3_bucket.log.id
  block_public_acls       = true
  block_public_policy     = true
  ignore_public_acls      = true
  restrict_public_buckets = true
}

resource "aws_s3_bucket_policy" "log" {
  bucket = aws_s3_bucket_public_access_block.log.bucket
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Sid       = "OnlyTls"
      Effect    = "Deny"
      Principal = "*"
      Action    = "s3:*"
      Resource  = [local.bucket_arn, "${local.bucket_arn}/*"]
      Condition = { Bool = { "aws:SecureTransport" = "false" } }
    }]
  })
}

resource "aws_s3_bucket_versioning" "log" {
  count  = var.keep_deleted_days > 0 ? 1 : 0
  bucket = aws_s3_bucket.log.id

  versioning_configuration {
    status = "Enabled"
  }
}

# No rule may expire or archive current objects. Siltlog itself deletes the objects that it no longer needs.
resource "aws_s3_bucket_lifecycle_configuration" "log" {
  bucket = aws_s3_bucket.log.id

  rule {
    id     = "siltlog-leftovers"
    status = "Enabled"

    filter {
      prefix = ""
    }

    abort_incomplete_multipart_upload {
      days_after_initiation = 7
    }

    # This applies even when keep_deleted_days is 0, to remove the versions that an earlier setting left behind.
    noncurrent_version_expiration {
      noncurrent_days = max(var.keep_deleted_days, 1)
    }

    expiration {
      expired_object_delete_marker = true
    }
  }
}

data "aws_region" "current" {}

resource "aws_vpc_endpoint" "s3" {
  count             = var.vpc == null ? 0 : 1
  vpc_id            = var.vpc.id
  route_table_ids   = var.vpc.route_table_ids
  service_name      = "com.amazonaws.${data.aws_region.current.region}.s3"
  vpc_endpoint_type = "Gateway"
  tags              = var.tags
}
