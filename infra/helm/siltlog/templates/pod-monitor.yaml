{{- with .Values.podMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "siltlog.metadata" (list $ "nodes") | nindent 2 }}
    {{- with .labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "siltlog.selector" $ | nindent 6 }}
      siltlog/node: "true"
  podMetricsEndpoints:
    - port: http
      {{- if $.Values.tlsSecret }}
      scheme: https
      tlsConfig: {{ toJson .tlsConfig }}
      {{- end }}
      {{- if $.Values.auth }}
      {{- $secret := required "with auth, /metrics needs a login: set podMonitor.loginSecret" .loginSecret }}
      basicAuth:
        username: { name: {{ quote $secret }}, key: username }
        password: { name: {{ quote $secret }}, key: password }
      {{- end }}
{{- end }}
{{- end }}
