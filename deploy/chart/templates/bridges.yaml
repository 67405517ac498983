{{- range $name, $bridge := .Values.bridges }}
{{- $this := list $ (print "bridge-" $name) }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "arrestor.metadata" $this | nindent 2 }}
spec:
  # A transport session is a process in one pod.
  replicas: 1
  selector:
    matchLabels: {{- include "arrestor.selector" $this | nindent 6 }}
  template:
    metadata:
      labels: {{- include "arrestor.labels" $this | nindent 8 }}
    spec:
      {{- include "arrestor.pod" $ | nindent 6 }}
      initContainers:
        - name: copy-arrestor
          image: {{ include "arrestor.image" $ | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: [cp, /usr/local/bin/arrestor, /opt/arrestor/arrestor]
          securityContext: {{- toYaml $.Values.securityContext | nindent 12 }}
          resources: {{- toYaml ($bridge.resources | default dict) | nindent 12 }}
          volumeMounts:
            - { name: arrestor, mountPath: /opt/arrestor }
      containers:
        - name: bridge
          image: {{ quote $bridge.image }}
          command: [/opt/arrestor/arrestor, bridge, "--"]
          args: {{- toYaml $bridge.command | nindent 12 }}
          env:
            - { name: ARRESTOR_LISTEN, value: "[::]:8070" }
            - { name: ARRESTOR_MAX_SESSIONS, value: {{ $bridge.maxSessions | default 16 | quote }} }
            - { name: ARRESTOR_LOG_FORMAT, value: {{ $.Values.log.format }} }
            - name: ARRESTOR_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ include "arrestor.keysSecret" $ }}
                  key: {{ include "arrestor.bridgeTokenKey" $name }}
            # The only directory that the server can write to.
            - { name: HOME, value: /tmp }
            {{- if $bridge.useProxy }}
            {{- include "arrestor.proxyEnv" $ | indent 12 }}
            {{- end }}
            {{- with $bridge.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - { name: http, containerPort: 8070 }
          readinessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          securityContext: {{- toYaml $.Values.securityContext | nindent 12 }}
          resources: {{- toYaml ($bridge.resources | default dict) | nindent 12 }}
          volumeMounts:
            - { name: arrestor, mountPath: /opt/arrestor, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: arrestor, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
{{ include "arrestor.backend" (append $this 8070) }}
{{- end }}
