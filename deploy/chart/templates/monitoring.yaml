{{- if .Values.monitoring.serviceMonitor.enabled }}
{{- range $component := list "flightdeck" "gateway" }}
{{- $this := list $ $component }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "arrestor.metadata" $this | nindent 2 }}
    {{- with $.Values.monitoring.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "arrestor.selector" $this | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ $.Values.monitoring.serviceMonitor.interval }}
      authorization:
        credentials: { name: {{ include "arrestor.keysSecret" $ }}, key: ARRESTOR_METRICS_TOKEN }
      # The alert rules and the dashboard know these two job names.
      relabelings:
        - { action: replace, targetLabel: job, replacement: arrestor-{{ $component }} }
        - { action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name] }
{{- end }}
{{- end }}

{{- if .Values.monitoring.rules.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "arrestor.metadata" (list . "alerts") | nindent 2 }}
    {{- with .Values.monitoring.rules.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "arrestor.metadata" (list . "dashboard") | nindent 2 }}
    {{- with .Values.monitoring.dashboard.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
data:
  arrestor.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
