{{- /* The mirror's pod is a compactor that also mirrors. It has its own Deployment, since one mirror is enough. */}}
{{- range $name := list "compactor" "mirror" }}
{{- with $ }}
{{- $roleValues := .Values.compactor }}
{{- $isMirror := eq $name "mirror" }}
{{- $clientConfig := $isMirror | ternary .Values.mirror.clientConfigSecret "" }}
{{- if $isMirror | ternary .Values.mirror.from (eq (toString $roleValues.kind) "Deployment") }}
{{- $scheme := empty .Values.tlsSecret | ternary "HTTP" "HTTPS" }}
{{- $env := dict
  "SILTLOG_ROLES" "compactor"
  "SILTLOG_HTTP_LISTEN" "0.0.0.0:8080"
  "SILTLOG_PEER_SECRET_FILE" "/run/peer/secret"
  "SILTLOG_MEMORY" $roleValues.memory
  "SILTLOG_GC_GRACE" $roleValues.gcGrace
  (.Values.auth | ternary "SILTLOG_AUTH" "SILTLOG_ALLOW_ANONYMOUS") "true" }}
{{- if .Values.tlsSecret }}
{{- $_ := merge $env (dict "SILTLOG_TLS_CERT" "/run/tls/tls.crt" "SILTLOG_TLS_KEY" "/run/tls/tls.key") }}
{{- end }}
{{- if $isMirror }}
{{- $_ := merge $env (include "siltlog.mirrorVariables" .Values.mirror | fromJson) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "siltlog.metadata" (list $ $name) | nindent 2 }}
spec:
  {{- if $roleValues.suspend }}
  replicas: 0
  {{- else if $isMirror }}
  replicas: 1
  {{- else if not (kindIs "invalid" $roleValues.replicas) }}
  replicas: {{ $roleValues.replicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "siltlog.labels" (list $ $name) | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "siltlog.labels" (list $ $name) | nindent 8 }}
        siltlog/node: "true"
      annotations: {{ toJson $roleValues.podAnnotations }}
    spec:
      {{- include "siltlog.pod" (list $ "compactor") | nindent 6 }}
      containers:
        - {{- include "siltlog.container" (list $ "compactor" $env) | nindent 10 }}
          args: [serve]
          ports:
            - { name: http, containerPort: 8080 }
          startupProbe:
            httpGet: { path: /readyz, port: http, scheme: {{ $scheme }} }
            timeoutSeconds: 5
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /healthz, port: http, scheme: {{ $scheme }} }
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            - { name: peer, mountPath: /run/peer, readOnly: true }
            {{- if .Values.tlsSecret }}
            - { name: tls, mountPath: /run/tls, readOnly: true }
            {{- end }}
            {{- if $clientConfig }}
            - { name: source, mountPath: /run/source, readOnly: true }
            {{- end }}
      volumes:
        # A table spills what does not fit in memory to /tmp, and the root file system is read-only.
        - { name: tmp, emptyDir: {} }
        # With the secret, a compactor reports to the other nodes, so that the console lists it and counts its requests.
        - name: peer
          secret: { secretName: {{ .Values.peerSecret | default (printf "%s-peer" (include "siltlog.name" .)) | quote }} }
        {{- with .Values.tlsSecret }}
        - name: tls
          secret: { secretName: {{ quote . }} }
        {{- end }}
        {{- with $clientConfig }}
        - name: source
          secret: { secretName: {{ quote . }} }
        {{- end }}
{{- else if and $isMirror (include "siltlog.mirrorVariables" .Values.mirror | fromJson) }}
{{- fail "the other values of mirror have no effect without mirror.from" }}
{{- end }}
{{- end }}
{{- end }}
