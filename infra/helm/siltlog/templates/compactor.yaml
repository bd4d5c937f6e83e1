{{- $roleValues := .Values.compactor }}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "siltlog.metadata" (list $ "compactor") | nindent 2 }}
spec:
  schedule: {{ quote $roleValues.schedule }}
  suspend: {{ $roleValues.suspend }}
  # Two compactors at once would be safe, but would do the same work twice.
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 600
  jobTemplate:
    spec:
      activeDeadlineSeconds: {{ int $roleValues.deadlineSeconds }}
      backoffLimit: 0
      template:
        metadata:
          labels:
            {{- include "siltlog.labels" (list $ "compactor") | nindent 12 }}
          annotations: {{ toJson $roleValues.podAnnotations }}
        spec:
          {{- include "siltlog.pod" (list $ "compactor") | nindent 10 }}
          restartPolicy: Never
          # This keeps the command from being process 1. It has no handler for SIGTERM, so as process 1 it would ignore
          # that signal.
          shareProcessNamespace: true
          containers:
            - {{- include "siltlog.container" (list $ "compactor" dict) | nindent 14 }}
              args: [compact, --gc-grace, {{ quote $roleValues.gcGrace }}, --memory, {{ quote $roleValues.memory }}]
              volumeMounts:
                - { name: tmp, mountPath: /tmp }
          # A table spills what does not fit in memory to /tmp, and the root file system is read-only.
          volumes:
            - { name: tmp, emptyDir: {} }
