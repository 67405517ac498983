{{- if and .Values.redis.enabled (not .Values.redis.secretName) }}
{{- $this := list . "redis" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "arrestor.metadata" $this | nindent 2 }}
spec:
  replicas: 1
  # Two at once would each hold a part of the state.
  strategy: { type: Recreate }
  selector:
    matchLabels: {{- include "arrestor.selector" $this | nindent 6 }}
  template:
    metadata:
      # Without the chart's version, so that an upgrade does not empty it.
      labels: {{- include "arrestor.selector" $this | nindent 8 }}
    spec:
      {{- include "arrestor.pod" . | nindent 6 }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          command: [redis-server]
          # The dash makes the IPv6 address optional.
          args: [
            --bind, 0.0.0.0, "-::*",
            --requirepass, $(REDIS_PASSWORD),
            --save, "",
            --maxmemory, {{ .Values.redis.maxMemory }},
            --maxmemory-policy, allkeys-lru,
          ]
          env: {{- include "arrestor.key" (list . "REDIS_PASSWORD") | nindent 12 }}
          ports:
            - { name: redis, containerPort: 6379 }
          readinessProbe:
            tcpSocket: { port: redis }
            periodSeconds: 5
          livenessProbe:
            tcpSocket: { port: redis }
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          resources: {{- toYaml .Values.redis.resources | nindent 12 }}
---
{{ include "arrestor.backend" (append $this 6379) }}
{{- end }}
