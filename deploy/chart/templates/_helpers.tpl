{{/* Helpers that concern one component take (list $ "component"). */}}

{{/* Short enough for the longest suffix to fit in a DNS label. */}}
{{- define "arrestor.fullname" -}}
{{- $name := contains "arrestor" .Release.Name | ternary .Release.Name (print .Release.Name "-arrestor") -}}
{{- .Values.fullnameOverride | default $name | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{- define "arrestor.name" -}}
{{ include "arrestor.fullname" (first .) }}-{{ last . }}
{{- end }}

{{- define "arrestor.host" -}}
{{ include "arrestor.name" . }}.{{ (first .).Release.Namespace }}.svc
{{- end }}

{{/* Empty if the component has neither a public URL nor an Ingress. */}}
{{- define "arrestor.publicUrl" -}}
{{- $own := get (first .).Values (last .) -}}
{{- if $own.publicUrl -}}
{{ $own.publicUrl }}
{{- else if $own.ingress.enabled -}}
{{ empty $own.ingress.tlsSecret | ternary "http" "https" }}://{{ $own.ingress.host }}
{{- end -}}
{{- end }}

{{/* Where agents call: the gateways' public URL, or else their Service. */}}
{{- define "arrestor.gatewayUrl" -}}
{{- $gateway := list . "gateway" -}}
{{- $inCluster := printf "http://%s:%v" (include "arrestor.host" $gateway) .Values.gateway.service.port -}}
{{ include "arrestor.publicUrl" $gateway | default $inCluster }}
{{- end }}

{{- define "arrestor.selector" -}}
app.kubernetes.io/name: arrestor
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "arrestor.labels" -}}
{{- $ := first . -}}
{{ include "arrestor.selector" . }}
app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $.Release.Service }}
helm.sh/chart: {{ $.Chart.Name }}-{{ $.Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "arrestor.metadata" -}}
name: {{ include "arrestor.name" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "arrestor.labels" . | nindent 2 }}
{{- end }}

{{- define "arrestor.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "arrestor.keysSecret" -}}
{{ .Values.keys.existingSecret | default (include "arrestor.name" (list . "keys")) }}
{{- end }}

{{/* Takes (list $ "NAME"): the variable of that name, from the entry of that name. */}}
{{- define "arrestor.key" -}}
- name: {{ last . }}
  valueFrom:
    secretKeyRef: { name: {{ include "arrestor.keysSecret" (first .) }}, key: {{ last . }} }
{{- end }}

{{- define "arrestor.bridgeTokenKey" -}}
BRIDGE_TOKEN_{{ . | upper | replace "-" "_" }}
{{- end }}

{{/* What every pod has. */}}
{{- define "arrestor.pod" -}}
serviceAccountName: {{ include "arrestor.fullname" . }}
automountServiceAccountToken: false
# Kubernetes would turn Services named arrestor-* into ARRESTOR_* variables.
enableServiceLinks: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The rest is what Flightdeck and the gateways have in common. */}}

{{- define "arrestor.scheduling" -}}
{{- $ := first . -}}
{{- $component := last . -}}
topologySpreadConstraints:
  {{- range $.Values.topologySpread.keys }}
  - topologyKey: {{ . }}
    maxSkew: 1
    whenUnsatisfiable: {{ $.Values.topologySpread.whenUnsatisfiable }}
    labelSelector:
      matchLabels: {{- include "arrestor.selector" (list $ $component) | nindent 8 }}
  {{- end }}
{{- range $field, $value := pick (get $.Values $component) "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- if $value }}
{{ $field }}: {{- toYaml $value | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{- define "arrestor.server" -}}
{{- $ := first . -}}
image: {{ include "arrestor.image" $ | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
args: [{{ last . }}]
securityContext: {{- toYaml $.Values.securityContext | nindent 2 }}
resources: {{- toYaml (get $.Values (last .)).resources | nindent 2 }}
# Five minutes, for a migration or a full spool.
startupProbe:
  httpGet: { path: /healthz, port: http }
  periodSeconds: 2
  failureThreshold: 150
livenessProbe:
  httpGet: { path: /healthz, port: http }
  timeoutSeconds: 5
readinessProbe:
  {{- if eq (last .) "flightdeck" }}
  # A replica whose database is only busy or read-only stays in reach, or gateways would see an outage.
  httpGet: { path: "/readyz?tolerant", port: http }
  timeoutSeconds: 5
  {{- else }}
  httpGet: { path: /readyz, port: http }
  timeoutSeconds: 3
  {{- end }}
  periodSeconds: 5
# Serves on until load balancers have heard that the pod is going.
lifecycle:
  preStop:
    sleep: { seconds: 5 }
{{- end }}

{{- define "arrestor.env" -}}
{{- $ := first . -}}
{{- $own := get $.Values (last .) -}}
{{ include "arrestor.key" (list $ "ARRESTOR_FLEET_TOKEN") }}
- name: ARRESTOR_METRICS_TOKEN
  valueFrom:
    secretKeyRef:
      name: {{ include "arrestor.keysSecret" $ }}
      key: ARRESTOR_METRICS_TOKEN
      optional: {{ not $.Values.monitoring.serviceMonitor.enabled }}
{{- with include "arrestor.publicUrl" . }}
- { name: ARRESTOR_PUBLIC_URL, value: {{ quote . }} }
{{- end }}
{{- if eq $.Values.tls.mode "mesh" }}
- { name: ARRESTOR_INSECURE_PLAINTEXT, value: "true" }
{{- else }}
- { name: ARRESTOR_TLS_CERT, value: /etc/arrestor/tls/tls.crt }
- { name: ARRESTOR_TLS_KEY, value: /etc/arrestor/tls/tls.key }
- { name: ARRESTOR_TLS_CA, value: /etc/arrestor/tls/ca.crt }
{{- end }}
{{- if $.Values.trustConfigMap }}
- { name: ARRESTOR_UPSTREAM_CA, value: /etc/arrestor/trust/ca.crt }
{{- end }}
- { name: ARRESTOR_LOG_FORMAT, value: {{ $.Values.log.format }} }
{{- with $.Values.log.filter }}
- { name: ARRESTOR_LOG, value: {{ quote . }} }
{{- end }}
{{- with $.Values.tracing.endpoint }}
- { name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }} }
{{- end }}
{{- include "arrestor.proxyEnv" $ }}
{{- with $own.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "arrestor.certificateMounts" -}}
{{- if ne .Values.tls.mode "mesh" }}
- { name: tls, mountPath: /etc/arrestor/tls, readOnly: true }
{{- end }}
{{- if .Values.trustConfigMap }}
- { name: trust, mountPath: /etc/arrestor/trust, readOnly: true }
{{- end }}
{{- end }}

{{- define "arrestor.certificateVolumes" -}}
{{- $ := first . -}}
{{- if eq $.Values.tls.mode "generate" }}
- name: tls
  secret: { secretName: {{ include "arrestor.name" . }}-tls }
{{- else if eq $.Values.tls.mode "existing" }}
- name: tls
  secret: { secretName: {{ get $.Values.tls (print (last .) "Secret") | quote }} }
{{- end }}
{{- with $.Values.trustConfigMap }}
- name: trust
  configMap: { name: {{ quote . }} }
{{- end }}
{{- end }}
