{{/* The prefix of every resource's name. It is truncated so that the CronJob's name stays within 52 characters. */}}
{{- define "siltlog.name" -}}
{{ contains "siltlog" .Release.Name | ternary .Release.Name (printf "%s-siltlog" .Release.Name) | trunc 42 | trimSuffix "-" }}
{{- end }}

{{- define "siltlog.selector" -}}
app.kubernetes.io/name: siltlog
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The labels that select one role's pods. Takes (list $ ROLE). */}}
{{- define "siltlog.labels" -}}
{{- $root := first . -}}
{{ include "siltlog.selector" $root }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* A resource's name, namespace and labels. Takes (list $ SUFFIX). */}}
{{- define "siltlog.metadata" -}}
{{- $root := first . -}}
name: {{ include "siltlog.name" $root }}-{{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "siltlog.labels" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* The part of the pod spec that all roles share. Takes (list $ ROLE). */}}
{{- define "siltlog.pod" -}}
{{- $root := first . -}}
{{- $roleValues := get $root.Values (last .) -}}
serviceAccountName: {{ include "siltlog.name" $root }}-{{ last . }}
automountServiceAccountToken: false
# Service links would add environment variables that begin with SILTLOG_, like Siltlog's own settings.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: { type: RuntimeDefault }
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
nodeSelector: {{ toJson $roleValues.nodeSelector }}
tolerations: {{ toJson $roleValues.tolerations }}
affinity: {{ toJson $roleValues.affinity }}
{{- end }}

{{/* The part of the container spec that all roles share. Takes (list $ ROLE VARIABLES). The role's `env` overrides
every other variable. */}}
{{- define "siltlog.container" -}}
{{- $values := (first .).Values -}}
{{- $roleValues := get $values (index . 1) -}}
{{- $env := dict "SILTLOG_STORE" (required "set store to s3://bucket/prefix" $values.store) "SILTLOG_LOG_FORMAT" "json" "AWS_REGION" $values.s3.region -}}
{{- /* The variable is specific to S3, because AWS_ENDPOINT_URL would send STS requests to that endpoint too. */ -}}
{{- with $values.s3.endpoint }}{{ $_ := set $env "AWS_ENDPOINT_URL_S3" . }}{{ end -}}
{{- if $values.s3.instanceCredentials }}{{ $_ := set $env "SILTLOG_INSTANCE_CREDENTIALS" "true" }}{{ end -}}
{{- range $name, $value := last . }}{{ $_ := set $env $name $value }}{{ end -}}
{{- range $name, $value := $roleValues.env }}{{ $_ := set $env $name $value }}{{ end -}}
name: siltlog
image: "{{ required "set image.repository to where you have pushed the image" $values.image.repository }}:{{ $values.image.tag | default (first .).Chart.AppVersion }}"
imagePullPolicy: {{ $values.image.pullPolicy }}
resources: {{ toJson $roleValues.resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
terminationMessagePolicy: FallbackToLogsOnError
{{- with $roleValues.credentialsSecret }}
envFrom:
  - secretRef: { name: {{ quote . }} }
{{- end }}
env:
  - name: POD_IP
    valueFrom: { fieldRef: { fieldPath: status.podIP } }
  - name: POD_NAME
    valueFrom: { fieldRef: { fieldPath: metadata.name } }
  {{- range $name, $value := $env }}
  - name: {{ quote $name }}
    {{- /* Helm would write a large number from a file of values as 1e+06. */}}
    value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
  {{- end }}
{{- end }}

{{/* The variables that make a node a mirror, as a JSON object. Takes the values of `mirror`. */}}
{{- define "siltlog.mirrorVariables" -}}
{{- $settings := list -}}
{{- range $name, $value := .config }}
{{- $settings = append $settings (printf "%s=%s" $name (kindIs "string" $value | ternary $value (toJson $value))) }}
{{- end -}}
{{- $all := dict
  "FROM" .from
  "TOPIC" (join " " .topics)
  "EXCLUDE" (join " " .exclude)
  "CONFIG" (join " " $settings)
  "INTERVAL" .interval
  "NO_GROUPS" (not .groups)
  "ACCEPT_LOSS" .acceptLoss
  "CLIENT_CONFIG" (empty .clientConfigSecret | ternary "" "/run/source/client.properties") -}}
{{- $env := dict -}}
{{- range $name, $value := $all }}
{{- if $value }}{{ $_ := set $env (print "SILTLOG_MIRROR_" $name) $value }}{{ end }}
{{- end -}}
{{ toJson $env }}
{{- end }}
