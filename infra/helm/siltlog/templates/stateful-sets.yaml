{{- $name := include "siltlog.name" . }}
{{- $domain := printf "%s.svc.%s" .Release.Namespace .Values.clusterDomain }}
{{- $scheme := empty .Values.tlsSecret | ternary "HTTP" "HTTPS" }}
{{- range $role := list "writer" "reader" }}
{{- $roleValues := get $.Values $role }}
{{- $service := printf "%s-%s" $name $role }}
{{- $hosts := list $service (printf "%s.%s" $service $.Release.Namespace) (printf "%s.%s.svc" $service $.Release.Namespace) (printf "%s.%s" $service $domain) }}
{{- $env := dict
  "SILTLOG_ROLES" $role
  "SILTLOG_KAFKA_LISTEN" "0.0.0.0:9092"
  "SILTLOG_HTTP_LISTEN" "0.0.0.0:8080"
  "SILTLOG_HTTP_HOSTS" (concat $hosts $.Values.httpHosts | join ",")
  "SILTLOG_ADVERTISE" (printf "$(POD_NAME).%s-nodes.%s" $name $domain)
  "SILTLOG_PEER_LISTEN" "$(POD_IP):9099"
  "SILTLOG_PEER_SECRET_FILE" "/run/peer/secret"
  "SILTLOG_MEMORY" $roleValues.memory
  "SILTLOG_CACHE_DIR" "/var/cache/siltlog"
  "SILTLOG_CACHE_SIZE" $roleValues.cache.size
  ($.Values.auth | ternary "SILTLOG_AUTH" "SILTLOG_ALLOW_ANONYMOUS") "true" }}
{{- if $.Values.tlsSecret }}
{{- $_ := merge $env (dict "SILTLOG_TLS_CERT" "/run/tls/tls.crt" "SILTLOG_TLS_KEY" "/run/tls/tls.key") }}
{{- end }}
---
apiVersion: apps/v1
# A StatefulSet's pod keeps its name when it is replaced. Many clients never go back to their bootstrap address, and
# would be stranded by a rollout that changed every address they know.
kind: StatefulSet
metadata:
  {{- include "siltlog.metadata" (list $ $role) | nindent 2 }}
spec:
  {{- if not (kindIs "invalid" $roleValues.replicas) }}
  replicas: {{ $roleValues.replicas }}
  {{- end }}
  serviceName: {{ $name }}-nodes
  # Nodes start in any order. A rollout still replaces one at a time.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "siltlog.labels" (list $ $role) | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "siltlog.labels" (list $ $role) | nindent 8 }}
        siltlog/node: "true"
      annotations: {{ toJson $roleValues.podAnnotations }}
    spec:
      {{- include "siltlog.pod" (list $ $role) | nindent 6 }}
      # This covers the preStop sleep below, and then up to 20 s to answer the requests in flight.
      terminationGracePeriodSeconds: 35
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "siltlog.labels" (list $ $role) | nindent 14 }}
        {{- end }}
      containers:
        - {{- include "siltlog.container" (list $ $role $env) | nindent 10 }}
          args: [serve]
          ports:
            - { name: kafka, containerPort: 9092 }
            - { name: http, containerPort: 8080 }
            - { name: peer, containerPort: 9099 }
          # A rollout goes on only once the new pod has read the store.
          startupProbe:
            httpGet: { path: /readyz, port: http, scheme: {{ $scheme }} }
            timeoutSeconds: 5
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /healthz, port: http, scheme: {{ $scheme }} }
            timeoutSeconds: 5
            failureThreshold: 6
          # This does not use /readyz, or an outage of the store would empty the Services, and nobody could reach the
          # cached records.
          readinessProbe:
            httpGet: { path: /healthz, port: http, scheme: {{ $scheme }} }
            timeoutSeconds: 5
          lifecycle:
            # The node keeps serving until the Service has stopped sending it new connections.
            preStop:
              exec: { command: [sleep, "5"] }
          volumeMounts:
            - { name: cache, mountPath: /var/cache/siltlog }
            - { name: peer, mountPath: /run/peer, readOnly: true }
            {{- if $.Values.tlsSecret }}
            - { name: tls, mountPath: /run/tls, readOnly: true }
            {{- end }}
      volumes:
        - name: cache
          {{- $roleValues.cache.volume | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        - name: peer
          secret: { secretName: {{ $.Values.peerSecret | default (printf "%s-peer" $name) | quote }} }
        {{- with $.Values.tlsSecret }}
        - name: tls
          secret: { secretName: {{ quote . }} }
        {{- end }}
{{- end }}
