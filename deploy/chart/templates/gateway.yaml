{{- $this := list . "gateway" }}
{{- $peers := list . "gateway-peers" }}
{{- $own := .Values.gateway }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "arrestor.metadata" $this | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  serviceName: {{ include "arrestor.name" $peers }}
  # Gateways start together. Updates still go one at a time.
  podManagementPolicy: Parallel
  # A volume may hold audit events that exist nowhere else.
  persistentVolumeClaimRetentionPolicy: { whenDeleted: Retain, whenScaled: Retain }
  selector:
    matchLabels: {{- include "arrestor.selector" $this | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "arrestor.labels" $this | fromYaml) $own.podLabels | toYaml | nindent 8 }}
      annotations: {{- toYaml $own.podAnnotations | nindent 8 }}
    spec:
      {{- include "arrestor.pod" . | nindent 6 }}
      {{- include "arrestor.scheduling" $this | nindent 6 }}
      # 5 s of preStop, 20 s for calls in flight, 4 s to leave the cluster and 5 s to ship the spool.
      terminationGracePeriodSeconds: 45
      containers:
        - name: gateway
          {{- include "arrestor.server" $this | nindent 10 }}
          ports:
            - { name: http, containerPort: 8080 }
            - { name: cluster, containerPort: 7946 }
          env:
            - name: ARRESTOR_NAME
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
            - { name: ARRESTOR_LISTEN, value: "[::]:8080" }
            - name: ARRESTOR_FLIGHTDECK
              value: {{ eq .Values.tls.mode "mesh" | ternary "http" "https" }}://{{ include "arrestor.host" (list . "flightdeck-internal") }}:8443
            - { name: ARRESTOR_DATA_DIR, value: /var/lib/arrestor/gateway }
            - { name: ARRESTOR_SPOOL_SIZE, value: {{ quote $own.spoolSize }} }
            - { name: ARRESTOR_MAX_HELD_SIZE, value: {{ quote $own.maxHeldSize }} }
            {{- /* An upgrade with --reuse-values may have neither of these. */}}
            {{- with $own.maxBufferedSize }}
            - { name: ARRESTOR_MAX_BUFFERED_SIZE, value: {{ quote . }} }
            {{- end }}
            {{- with $own.maxConnections }}
            - { name: ARRESTOR_MAX_CONNECTIONS, value: {{ int . | quote }} }
            {{- end }}
            {{- include "arrestor.key" (list . "ARRESTOR_VERIFY_KEY") | nindent 12 }}
            {{- if not .Values.redis.enabled }}
            - { name: ARRESTOR_CLUSTER_LISTEN, value: "[::]:7946" }
            - { name: ARRESTOR_CLUSTER_PEERS, value: "{{ include "arrestor.host" $peers }}:7946" }
            {{- else if .Values.redis.secretName }}
            - name: ARRESTOR_REDIS_URL
              valueFrom:
                secretKeyRef: { name: {{ quote .Values.redis.secretName }}, key: {{ quote .Values.redis.secretKey }} }
            {{- else }}
            {{- include "arrestor.key" (list . "REDIS_PASSWORD") | nindent 12 }}
            - name: ARRESTOR_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@{{ include "arrestor.host" (list . "redis") }}:6379
            {{- end }}
            {{- include "arrestor.env" $this | nindent 12 }}
          volumeMounts:
            - { name: data, mountPath: /var/lib/arrestor }
            {{- include "arrestor.certificateMounts" . | indent 12 }}
      volumes: {{- include "arrestor.certificateVolumes" $this | default " []" | indent 8 }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $own.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ $own.persistence.size }} }
---
apiVersion: v1
kind: Service
metadata: {{- include "arrestor.metadata" $peers | nindent 2 }}
spec:
  clusterIP: None
  # A gateway joins the cluster before it is ready.
  publishNotReadyAddresses: true
  selector: {{- include "arrestor.selector" $this | nindent 4 }}
  ports:
    - { name: cluster, port: 7946, targetPort: cluster }
