# Required: s3://bucket/prefix, prepared by `siltlog init`.
store: ""

s3:
  region: us-east-1
  # For a store other than AWS's.
  endpoint: ""
  # Lets pods ask the machine's instance metadata service for credentials.
  instanceCredentials: false

image:
  # Required: wherever you have pushed the image of infra/Dockerfile.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Without logins, whoever reaches a pod can read and delete everything.
auth: true
# A Secret of type kubernetes.io/tls. It turns TLS on at every port.
tlsSecret: ""
# A Secret with the key `secret`. By default the chart makes one, and keeps it through upgrades; give your own
# where manifests are rendered without the cluster, as Argo CD does.
peerSecret: ""
clusterDomain: cluster.local
# Names by which HTTP clients reach the nodes, beside those of the Services.
httpHosts: []

writer:
  replicas: 2
  # Siltlog's --memory. Keep the pod's limit a quarter above it.
  memory: 1GiB
  resources:
    requests: { cpu: "1", memory: 1280Mi }
    limits: { memory: 1280Mi }
  cache:
    size: 1GiB
    # Any volume's source, such as `ephemeral` with a class of local SSDs. By default, an emptyDir on the machine's disk.
    volume: {}
  maxUnavailable: 1
  serviceAnnotations: {}
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Not needed where the service account has an IAM role.
  credentialsSecret: ""
  # Such as eks.amazonaws.com/role-arn.
  serviceAccountAnnotations: {}
  # More variables, such as SILTLOG_FLUSH_INTERVAL: 250ms.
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
  schedule: "*/5 * * * *"
  # For the time of a backup. It does not stop a Job that is running, so wait for that.
  suspend: false
  gcGrace: 10m
  # A run that hangs would keep all later ones from starting. One that is killed loses only its present job.
  deadlineSeconds: 3600
  memory: 1GiB
  # The index of what is not yet sealed comes on top of `memory`, and is largest after an outage.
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

# For the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}
  # With auth: a Secret with the `username` and `password` of a user who may describe the cluster, topics and groups.
  loginSecret: ""
  # With TLS: the endpoint's tlsConfig, with the authority and a serverName that the certificate has.
  tlsConfig: {}
