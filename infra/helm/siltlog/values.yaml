# Required: s3://bucket/prefix, prepared by `siltlog init`.
store: ""

s3:
  region: us-east-1
  # The URL of an S3-compatible store. Leave it empty for AWS.
  endpoint: ""
  # Lets pods ask the machine's instance metadata service for credentials.
  instanceCredentials: false

image:
  # Required: the repository to which you have pushed the image built from infra/Dockerfile.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Requires clients to log in. Without it, whoever reaches a pod can read and delete everything.
auth: true
# The name of a Secret of type kubernetes.io/tls. Setting it turns TLS on at every port.
tlsSecret: ""
# The name of a Secret whose key `secret` authenticates the nodes to each other. By default the chart generates one and
# keeps it through upgrades. Supply your own if manifests are rendered without access to the cluster, as in Argo CD.
peerSecret: ""
clusterDomain: cluster.local
# Host names by which HTTP clients reach the nodes, in addition to the Services' names.
httpHosts: []

writer:
  replicas: 2
  # Siltlog's --memory. Keep the pod's memory limit 25% above it.
  memory: 1GiB
  resources:
    requests: { cpu: "1", memory: 1280Mi }
    limits: { memory: 1280Mi }
  cache:
    size: 1GiB
    # The cache's volume source, such as `ephemeral` with a storage class of local SSDs. The default is an emptyDir.
    volume: {}
  maxUnavailable: 1
  serviceAnnotations: {}
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Not needed where the service account has an IAM role.
  credentialsSecret: ""
  # Annotations for the role's service account, such as eks.amazonaws.com/role-arn.
  serviceAccountAnnotations: {}
  # Extra environment variables, such as SILTLOG_FLUSH_INTERVAL: 250ms.
  env: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

reader:
  replicas: 2
  memory: 1GiB
  resources:
    requests: { cpu: "1", memory: 1280Mi, ephemeral-storage: 11Gi }
    limits: { memory: 1280Mi }
  cache:
    size: 10GiB
    volume: {}
  maxUnavailable: 1
  serviceAnnotations: {}
  credentialsSecret: ""
  serviceAccountAnnotations: {}
  env: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

compactor:
  # A CronJob runs `siltlog compact` on a schedule. A Deployment runs compactors all the time, and they share the work.
  kind: CronJob
  # For a Deployment. Set it to null if an autoscaler chooses the number.
  replicas: 1
  # For a CronJob.
  schedule: "*/5 * * * *"
  # This stops the compactor. It does not stop a Job that is already running.
  suspend: false
  gcGrace: 10m
  # A CronJob's run is killed after this long, because one that hangs would keep all later runs from starting. A killed
  # run loses only the work that it had in progress.
  deadlineSeconds: 3600
  memory: 1GiB
  # The limit leaves room for the program, its allocator and the manifest's state, which `memory` does not cover.
  resources:
    requests: { cpu: "1", memory: 1280Mi }
    limits: { memory: 2560Mi }
  credentialsSecret: ""
  serviceAccountAnnotations: {}
  env: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Keeps copying topics from a Kafka cluster, in one more pod. That pod is a compactor too, and takes its service
# account, memory, resources, placement and `suspend` from `compactor`.
mirror:
  # The source's bootstrap servers, such as kafka-1:9092,kafka-2:9092. Setting it turns the mirror on.
  from: ""
  # Topics' names, or regular expressions for whole names. The default is all but internal topics.
  topics: []
  exclude: []
  # Topic settings that the copies get in place of the source's, such as retention.ms: -1.
  config: {}
  # How often new records are fetched and stored. The default is 1s.
  interval: ""
  # Copies the offsets of consumer groups.
  groups: true
  # Goes on past records that the source removed before they were copied, and leaves a gap.
  acceptLoss: false
  # A Secret whose key client.properties is a Java client's properties file. All its keys appear under /run/source/, so
  # it can hold a trust store and a key store too.
  clientConfigSecret: ""

# Creates a PodMonitor for the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}
  # With auth: a Secret with the `username` and `password` of a user who may describe the cluster, topics and groups.
  loginSecret: ""
  # With TLS: the endpoint's tlsConfig, with the certificate authority and a serverName that the certificate covers.
  tlsConfig: {}
