# Runs MinIO, two writers, two readers and a compactor, for clients on this machine:
#
#   docker compose --file infra/compose.yaml up --build
#
# The cluster's keys are public and it has no logins, so its ports are published only on loopback. Nodes advertise the
# name localhost, because a node that advertises a loopback IP address is hidden from clients that connect through a
# port mapping.
name: siltlog

x-store: &store
  SILTLOG_STORE: s3://siltlog/log
  AWS_ENDPOINT_URL_S3: http://minio:9000
  AWS_ACCESS_KEY_ID: minioadmin
  AWS_SECRET_ACCESS_KEY: minioadmin

x-server: &server
  <<: *store
  SILTLOG_ALLOW_ANONYMOUS: "true"
  SILTLOG_HTTP_LISTEN: 0.0.0.0:8080
  SILTLOG_MEMORY: 512MiB
  SILTLOG_PEER_SECRET_FILE: /run/peer-secret

x-node: &node
  <<: *server
  SILTLOG_KAFKA_LISTEN: 0.0.0.0:9092
  SILTLOG_PEER_LISTEN: 0.0.0.0:9099
  SILTLOG_CACHE_SIZE: 1GiB

x-siltlog: &siltlog
  image: siltlog
  pull_policy: never
  command: [serve]
  configs:
    - { source: peer-secret, target: /run/peer-secret }
  depends_on:
    init: { condition: service_completed_successfully }
  restart: unless-stopped
  # A stopping node takes up to 20 s to answer the requests that are in flight.
  stop_grace_period: 30s

services:
  minio:
    image: ${MINIO_IMAGE:-quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z}
    command: [server, /data]
    environment:
      MINIO_ROOT_USER: minioadmin
      MINIO_ROOT_PASSWORD: minioadmin
      MINIO_UPDATE: "off"
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 2s
      retries: 30
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["minio:/data"]
    restart: unless-stopped

  init:
    image: siltlog
    pull_policy: build
    build: { context: .., dockerfile: infra/Dockerfile }
    command: [init, --create-bucket]
    environment: *store
    depends_on:
      minio: { condition: service_healthy }

  writer-1:
    <<: *siltlog
    environment:
      <<: *node
      SILTLOG_ROLES: writer
      SILTLOG_ADVERTISE: localhost:9092
      SILTLOG_PEER_ADVERTISE: writer-1:9099
    ports: ["127.0.0.1:9092:9092", "127.0.0.1:8080:8080"]

  writer-2:
    <<: *siltlog
    environment:
      <<: *node
      SILTLOG_ROLES: writer
      SILTLOG_ADVERTISE: localhost:9093
      SILTLOG_PEER_ADVERTISE: writer-2:9099
    ports: ["127.0.0.1:9093:9092", "127.0.0.1:8081:8080"]

  reader-1:
    <<: *siltlog
    environment:
      <<: *node
      SILTLOG_ROLES: reader
      SILTLOG_ADVERTISE: localhost:9192
      SILTLOG_PEER_ADVERTISE: reader-1:9099
    ports: ["127.0.0.1:9192:9092", "127.0.0.1:8082:8080"]

  reader-2:
    <<: *siltlog
    environment:
      <<: *node
      SILTLOG_ROLES: reader
      SILTLOG_ADVERTISE: localhost:9193
      SILTLOG_PEER_ADVERTISE: reader-2:9099
    ports: ["127.0.0.1:9193:9092", "127.0.0.1:8083:8080"]

  compactor:
    <<: *siltlog
    environment:
      <<: *server
      SILTLOG_ROLES: compactor
    ports: ["127.0.0.1:8084:8080"]

configs:
  peer-secret:
    content: ${PEER_SECRET:-a secret for one desk only}

volumes:
  minio:
