{{- range $component, $privatePort := dict "flightdeck" "internal" "gateway" "cluster" }}
{{- $this := list $ $component }}
{{- $own := get $.Values $component }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "arrestor.metadata" $this | nindent 2 }}
  annotations: {{- toYaml $own.service.annotations | nindent 4 }}
spec:
  type: {{ $own.service.type }}
  {{- with $own.service.ipFamilyPolicy }}
  ipFamilyPolicy: {{ . }}
  {{- end }}
  selector: {{- include "arrestor.selector" $this | nindent 4 }}
  ports:
    - { name: http, port: {{ $own.service.port }}, targetPort: http }

{{- if $own.ingress.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "arrestor.metadata" $this | nindent 2 }}
  annotations: {{- toYaml $own.ingress.annotations | nindent 4 }}
spec:
  {{- with $own.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $own.ingress.tlsSecret }}
  tls:
    - { hosts: [{{ quote $own.ingress.host }}], secretName: {{ quote . }} }
  {{- end }}
  rules:
    - host: {{ quote $own.ingress.host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "arrestor.name" $this }}
                port: { name: http }
{{- end }}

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
    - ports: [{ port: http }]
      {{- with $own.allowFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    - ports: [{ port: {{ $privatePort }} }]
      from:
        - podSelector:
            matchLabels: {{- include "arrestor.selector" (list $ "gateway") | nindent 14 }}
{{- end }}
{{- end }}
