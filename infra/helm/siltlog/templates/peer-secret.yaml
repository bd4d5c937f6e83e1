{{- if not .Values.peerSecret }}
{{- $present := lookup "v1" "Secret" .Release.Namespace (printf "%s-peer" (include "siltlog.name" .)) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "siltlog.metadata" (list $ "peer") | nindent 2 }}
data:
  secret: {{ dig "data" "secret" (randAlphaNum 43 | b64enc) $present | quote }}
{{- end }}
