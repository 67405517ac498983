# The chart generates nothing, so it renders the same each time, as Argo CD and `helm template` need.
keys:
  existingSecret: my-keys
tls:
  mode: existing
  flightdeckSecret: my-flightdeck-tls
  gatewaySecret: my-gateway-tls
redis:
  enabled: true
  secretName: my-redis
trustConfigMap: my-authorities
