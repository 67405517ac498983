{{- if eq .Values.tls.mode "generate" }}
{{- $services := dict "flightdeck" "flightdeck-internal" "gateway" "gateway-peers" }}
{{- $data := dict }}
{{- range $component, $_ := $services }}
{{- $name := include "arrestor.name" (list $ (print $component "-tls")) }}
{{- $_ := set $data $component (lookup "v1" "Secret" $.Release.Namespace $name).data }}
{{- end }}

{{- /* The authority's key is not stored, so both certificates are made anew if either is missing. */}}
{{- if not (and $data.flightdeck $data.gateway) }}
{{- $days := int .Values.tls.validityDays }}
{{- $authority := genCA "Arrestor internal authority" $days }}
{{- range $component, $service := $services }}
{{- $made := genSignedCert $component nil (list (include "arrestor.host" (list $ $service))) $days $authority }}
{{- $_ := set $data $component (dict "tls.crt" (b64enc $made.Cert) "tls.key" (b64enc $made.Key) "ca.crt" (b64enc $authority.Cert)) }}
{{- end }}
{{- end }}

{{- range $component, $files := $data }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "arrestor.metadata" (list $ (print $component "-tls")) | nindent 2 }}
type: kubernetes.io/tls
data: {{- toYaml $files | nindent 2 }}
{{- end }}
{{- end }}
