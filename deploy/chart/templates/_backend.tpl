{{/* Takes (list $ "component" port): the Service of a pod that only gateways may reach. */}}
{{- define "arrestor.backend" -}}
{{- $ := first . -}}
{{- $this := initial . -}}
apiVersion: v1
kind: Service
metadata: {{- include "arrestor.metadata" $this | nindent 2 }}
spec:
  selector: {{- include "arrestor.selector" $this | nindent 4 }}
  ports:
    - port: {{ last . }}
{{- if $.Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "arrestor.metadata" $this | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "arrestor.selector" $this | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: {{ last . }} }]
      from:
        - podSelector:
            matchLabels: {{- include "arrestor.selector" (list $ "gateway") | nindent 14 }}
{{- end }}
{{- end }}
