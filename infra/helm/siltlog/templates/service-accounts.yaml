{{- range $role := list "writer" "reader" "compactor" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "siltlog.metadata" (list $ $role) | nindent 2 }}
  annotations: {{ toJson (get $.Values $role).serviceAccountAnnotations }}
{{- end }}
