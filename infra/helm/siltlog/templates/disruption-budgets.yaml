{{- range $role := list "writer" "reader" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "siltlog.metadata" (list $ $role) | nindent 2 }}
spec:
  maxUnavailable: {{ (get $.Values $role).maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "siltlog.labels" (list $ $role) | nindent 6 }}
{{- end }}
