{{- $this := list . "flightdeck" }}
{{- $own := .Values.flightdeck }}
{{- /* As JSON, because toYaml would write a large number with an exponent. */}}
{{- $config := toPrettyJson (.Values.config | default dict) }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "arrestor.metadata" $this | nindent 2 }}
data:
  config.yaml: | {{- $config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "arrestor.metadata" $this | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: {{- include "arrestor.selector" $this | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "arrestor.labels" $this | fromYaml) $own.podLabels | toYaml | nindent 8 }}
      annotations:
        # A running replica only logs bad settings. A new one refuses them, which stops the rollout.
        checksum/config: {{ sha256sum $config }}
        {{- with $own.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "arrestor.pod" . | nindent 6 }}
      {{- include "arrestor.scheduling" $this | nindent 6 }}
      containers:
        - name: flightdeck
          {{- include "arrestor.server" $this | nindent 10 }}
          ports:
            - { name: http, containerPort: 8090 }
            - { name: internal, containerPort: 8443 }
          env:
            - { name: ARRESTOR_LISTEN, value: "[::]:8090" }
            - { name: ARRESTOR_INTERNAL_LISTEN, value: "[::]:8443" }
            - { name: ARRESTOR_CONFIG, value: /etc/arrestor/config/config.yaml }
            - { name: ARRESTOR_GATEWAY_URL, value: {{ include "arrestor.gatewayUrl" . | quote }} }
            - name: ARRESTOR_DATABASE_URL
              valueFrom:
                secretKeyRef:
                  name: {{ quote .Values.database.secretName }}
                  key: {{ quote .Values.database.secretKey }}
            - { name: ARRESTOR_DATABASE_CONNECTIONS, value: {{ quote .Values.database.connections }} }
            {{- if .Values.database.keepFirstFormat }}
            - { name: ARRESTOR_KEEP_FIRST_FORMAT, value: "true" }
            {{- end }}
            {{- include "arrestor.key" (list . "ARRESTOR_SIGNING_KEY") | nindent 12 }}
            {{- include "arrestor.key" (list . "ARRESTOR_MASTER_KEY") | nindent 12 }}
            {{- include "arrestor.key" (list . "ARRESTOR_OWNER_TOKEN") | nindent 12 }}
            {{- if $own.oidc.issuer }}
            - { name: ARRESTOR_OIDC_ISSUER, value: {{ quote $own.oidc.issuer }} }
            - { name: ARRESTOR_OIDC_CLIENT_ID, value: {{ quote $own.oidc.clientId }} }
            {{- with $own.oidc.groupsClaim }}
            - { name: ARRESTOR_OIDC_GROUPS_CLAIM, value: {{ quote . }} }
            {{- end }}
            {{- if $own.oidc.secretName }}
            - name: ARRESTOR_OIDC_CLIENT_SECRET
              valueFrom:
                secretKeyRef: { name: {{ quote $own.oidc.secretName }}, key: {{ quote $own.oidc.secretKey }} }
            {{- end }}
            {{- end }}
            {{- include "arrestor.env" $this | nindent 12 }}
          volumeMounts:
            - { name: config, mountPath: /etc/arrestor/config, readOnly: true }
            {{- include "arrestor.certificateMounts" . | indent 12 }}
      volumes:
        - name: config
          configMap: { name: {{ include "arrestor.name" $this }} }
        {{- include "arrestor.certificateVolumes" $this | indent 8 }}
---
# Apart from the public Service, so that a load balancer on that one does not expose this port.
apiVersion: v1
kind: Service
metadata: {{- include "arrestor.metadata" (list . "flightdeck-internal") | nindent 2 }}
spec:
  selector: {{- include "arrestor.selector" $this | nindent 4 }}
  ports:
    - { name: internal, port: 8443, targetPort: internal }
