apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "arrestor.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "arrestor.labels" (list . "identity") | nindent 4 }}
  annotations: {{- toYaml .Values.serviceAccount.annotations | nindent 4 }}
automountServiceAccountToken: false
