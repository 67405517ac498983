{{- range $component, $kind := dict "flightdeck" "Deployment" "gateway" "StatefulSet" }}
{{- $this := list $ $component }}
{{- $own := get $.Values $component }}

{{- if $own.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "arrestor.metadata" $this | nindent 2 }}
spec:
  maxUnavailable: {{ $own.disruptionBudget.maxUnavailable }}
  # Flightdeck is unready while Postgres is down, which should not block the draining of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "arrestor.selector" $this | nindent 6 }}
{{- end }}

{{- if $own.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "arrestor.metadata" $this | nindent 2 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: {{ $kind }}, name: {{ include "arrestor.name" $this }} }
  minReplicas: {{ $own.autoscaling.minReplicas }}
  maxReplicas: {{ $own.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: {{ $own.autoscaling.targetCPUUtilizationPercentage }} }
  # One at a time, so that a gateway has handed over its vote before the next one goes.
  behavior:
    scaleDown:
      policies:
        - { type: Pods, value: 1, periodSeconds: 60 }
{{- end }}
{{- end }}
