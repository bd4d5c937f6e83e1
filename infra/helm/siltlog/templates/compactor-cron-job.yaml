{{- $roleValues := .Values.compactor }}
{{- if ne (toString $roleValues.kind) "Deployment" }}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "siltlog.metadata" (list $ "compactor") | nindent 2 }}
spec:
  schedule: {{ quote $roleValues.schedule }}
  suspend: {{ $roleValues.suspend }}
  # Runs may overlap safely, but while the store is slow or down they would pile up.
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
{{- end }}
