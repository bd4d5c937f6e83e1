apiVersion: v2
name: siltlog
description: A Kafka-compatible log whose only state is a bucket
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
