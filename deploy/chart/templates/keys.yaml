{{- if not .Values.keys.existingSecret }}
{{- $name := include "arrestor.keysSecret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- if and (not $kept) (lookup "apps/v1" "Deployment" .Release.Namespace (include "arrestor.name" (list . "flightdeck"))) }}
{{- fail (printf "the Secret %s is gone, and new keys could not read the database: restore it, or set keys.existingSecret" $name) }}
{{- end }}

{{- /*
Helm has no function for a public key, but a certificate holds one. In DER, the seed is the last 32 of the
private key's 48 bytes, and the public key is the 32 bytes after the fixed header of an Ed25519
SubjectPublicKeyInfo (RFC 8410).
*/}}
{{- $private := genPrivateKey "ed25519" }}
{{- $certificate := (genCAWithKey "arrestor" 1 $private).Cert }}
{{- $armour := "-----[A-Z ]+-----|\\s" }}
{{- $seed := regexReplaceAll $armour $private "" | b64dec | substr 16 48 }}
{{- $public := regexReplaceAll $armour $certificate "" | b64dec | splitn (b64dec "MCowBQYDK2VwAyEA") 2 }}

{{- $new := dict
  "ARRESTOR_SIGNING_KEY" (b64enc $seed)
  "ARRESTOR_VERIFY_KEY" (substr 0 32 $public._1 | b64enc)
  "ARRESTOR_MASTER_KEY" (randBytes 32)
  "ARRESTOR_FLEET_TOKEN" (print "arf_" (randAlphaNum 43))
  "ARRESTOR_OWNER_TOKEN" (print "aro_" (randAlphaNum 43))
  "ARRESTOR_METRICS_TOKEN" (randAlphaNum 43)
  "REDIS_PASSWORD" (randAlphaNum 43)
}}
{{- range $bridge, $_ := .Values.bridges }}
{{- $_ := set $new (include "arrestor.bridgeTokenKey" $bridge) (randAlphaNum 43) }}
{{- end }}
{{- if ne (hasKey $kept "ARRESTOR_SIGNING_KEY") (hasKey $kept "ARRESTOR_VERIFY_KEY") }}
{{- fail (printf "the Secret %s has only one of ARRESTOR_SIGNING_KEY and ARRESTOR_VERIFY_KEY, which are a pair" $name) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "arrestor.metadata" (list . "keys") | nindent 2 }}
  annotations:
    # The database outlives the release, and is unusable without the master key.
    helm.sh/resource-policy: keep
data:
  {{- range $key := concat (keys $kept) (keys $new) | uniq | sortAlpha }}
  {{ $key }}: {{ get $kept $key | default (get $new $key | b64enc) | quote }}
  {{- end }}
{{- end }}
