{{- range $role := list "writer" "reader" }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "siltlog.metadata" (list $ $role) | nindent 2 }}
  annotations: {{ toJson (get $.Values $role).serviceAnnotations }}
spec:
  selector:
    {{- include "siltlog.labels" (list $ $role) | nindent 4 }}
  ports:
    - { name: kafka, port: 9092, targetPort: kafka }
    - { name: http, port: 8080, targetPort: http }
{{- end }}
---
# This headless Service gives each pod a DNS name. It includes pods that are not ready, because nodes advertise each
# other before Kubernetes marks them ready.
apiVersion: v1
kind: Service
metadata:
  {{- include "siltlog.metadata" (list $ "nodes") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "siltlog.selector" $ | nindent 4 }}
    siltlog/node: "true"
  ports:
    - { name: kafka, port: 9092, targetPort: kafka }
