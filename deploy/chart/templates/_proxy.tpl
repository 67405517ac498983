{{/* The proxy variables, or nothing if there is no proxy. */}}
{{- define "arrestor.proxyEnv" -}}
{{- /* An upgrade with --reuse-values may lack any of these values. */}}
{{- $proxy := .Values.proxy | default dict }}
{{- $variables := list }}
{{- range $scheme := list "http" "https" }}
{{- $name := print (upper $scheme) "_PROXY" }}
{{- $key := dig (print $scheme "Key") "url" $proxy }}
{{- if get $proxy $scheme }}
{{- $variables = append $variables (dict "name" $name "value" (get $proxy $scheme)) }}
{{- else if and $proxy.secretName $key }}
{{- $source := dict "secretKeyRef" (dict "name" $proxy.secretName "key" $key) }}
{{- $variables = append $variables (dict "name" $name "valueFrom" $source) }}
{{- end }}
{{- end }}
{{- if $variables }}
{{- $direct := concat (include "arrestor.clusterHosts" . | fromJsonArray) ($proxy.noProxy | default list) }}
{{- range append $variables (dict "name" "NO_PROXY" "value" (join "," $direct)) }}
- {{ toJson . }}
{{- /* A bridge's server may read only the lower case, as curl does for http_proxy. */}}
- { name: {{ lower .name }}, value: "$({{ .name }})" }
{{- end }}
{{- end }}
{{- end }}

{{/* The names that only this cluster can resolve, as a JSON list. */}}
{{- define "arrestor.clusterHosts" -}}
{{- $hosts := list "localhost" "127.0.0.1" "::1" ".svc" ".cluster.local" "kubernetes.default" }}
{{- $components := list "flightdeck" "gateway" }}
{{- range $name, $_ := .Values.bridges }}
{{- $components = append $components (print "bridge-" $name) }}
{{- end }}
{{- /* Not the whole namespace, whose name may also be a top-level domain, such as dev or ai. */}}
{{- range $components }}
{{- $service := include "arrestor.name" (list $ .) }}
{{- $hosts = concat $hosts (list $service (print $service "." $.Release.Namespace)) }}
{{- end }}
{{- toJson $hosts }}
{{- end }}
