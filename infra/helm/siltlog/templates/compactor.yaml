{{- $own := .Values.compactor }}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "siltlog.metadata" (list $ "compactor") | nindent 2 }}
spec:
  schedule: {{ quote $own.schedule }}
  suspend: {{ $own.suspend }}
  # Two at once would be safe, and would do the same work twice.
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 600
  jobTemplate:
    spec:
      activeDeadlineSeconds: {{ int $own.deadlineSeconds }}
      backoffLimit: 0
      template:
        metadata:
          labels:
            {{- include "siltlog.labels" (list $ "compactor") | nindent 12 }}
          annotations: {{ toJson $own.podAnnotations }}
        spec:
          {{- include "siltlog.pod" (list $ "compactor") | nindent 10 }}
          restartPolicy: Never
          # The command has no handler for SIGTERM, which as process 1 it would therefore ignore.
          shareProcessNamespace: true
          containers:
            - {{- include "siltlog.container" (list $ "compactor" dict) | nindent 14 }}
              args: [compact, --gc-grace, {{ quote $own.gcGrace }}, --memory, {{ quote $own.memory }}]
