# Objects are named after the release, with "-arrestor" added unless its name has that word.
fullnameOverride: ""

image:
  # Build deploy/Dockerfile and push it to your registry.
  repository: arrestor
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

database:
  # A Secret of yours that holds postgres://USER:PASSWORD@HOST/DATABASE. The chart runs no Postgres.
  secretName: arrestor-database
  secretKey: url
  # For each Flightdeck replica.
  connections: 10
  # Stores the audit as the first release does, so that a rollback to it stays possible. See docs/upgrades.md.
  keepFirstFormat: false

keys:
  # A Secret of yours with the lines of `arrestor keygen`, and those listed in docs/deploy.md.
  # Empty means that the chart generates them at the first install, and keeps them. That needs Helm's
  # `lookup`, so bring your own if you deploy with `helm template` or Argo CD.
  existingSecret: ""

# TLS from gateways to Flightdeck, and between gateways.
tls:
  # generate: the chart makes an authority and two certificates once, and keeps the certificates.
  # existing: you bring the two Secrets below, each with tls.crt, tls.key and ca.crt.
  # mesh:     plain text, for a service mesh that encrypts it.
  mode: generate
  validityDays: 3650
  # For the name FULLNAME-flightdeck-internal.NAMESPACE.svc.
  flightdeckSecret: ""
  # For the name FULLNAME-gateway-peers.NAMESPACE.svc.
  gatewaySecret: ""

# A ConfigMap of yours whose ca.crt holds further authorities for upstreams, issuers and webhooks. It is
# mounted as /etc/arrestor/trust/ca.crt, which the database URL may name as its sslrootcert.
trustConfigMap: ""

# The proxy through which Flightdeck and the gateways reach upstreams, issuers, webhooks and the collector.
proxy:
  # For http:// and for https:// targets, such as http://proxy.example.com:3128. Neither may hold a password.
  http: ""
  https: ""
  # Instead of those two, a Secret of yours that holds http://USER:PASSWORD@HOST:PORT, percent-encoded.
  secretName: ""
  # Its entry for each kind of target. Empty means no proxy for that kind.
  httpKey: url
  httpsKey: url
  # Names, .suffixes, addresses and ranges to reach directly. The chart adds .svc, .cluster.local,
  # kubernetes.default and its own Services.
  noProxy: []

# Install-wide settings, as in docs/configuration.md. They become Flightdeck's --config file.
config: {}
#  gateway:
#    agentic:
#      loop-detection:
#        auto-kill: true

log:
  # json or text.
  format: json
  # A `tracing` filter, such as warn,arrestor=debug. Empty means the default.
  filter: ""

tracing:
  # An OTLP collector's HTTP address, such as http://collector.monitoring:4318. Further OTEL_* variables
  # go in extraEnv.
  endpoint: ""

flightdeck:
  replicas: 2
  # Where people reach the console and the admin API, for approval links and sign-in.
  # Empty means the Ingress's host, if there is one.
  publicUrl: ""
  # Single sign-on. Map groups to roles in config.oidc.roles.
  oidc:
    issuer: ""
    clientId: ""
    # The claims that hold a person's groups, separated by commas. Empty means `groups`.
    groupsClaim: ""
    # A Secret of yours that holds the client secret.
    secretName: ""
    secretKey: client-secret
  service:
    type: ClusterIP
    port: 8090
    # PreferDualStack gives it an address in both families. Empty means the cluster's first family.
    ipFamilyPolicy: ""
    annotations: {}
  # Set the controller to take bodies of 32 MiB, for price lists.
  ingress:
    enabled: false
    className: ""
    host: ""
    # The Secret with the host's certificate.
    tlsSecret: ""
    annotations: {}
  # When enabled, it replaces `replicas`.
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 4
    targetCPUUtilizationPercentage: 70
  disruptionBudget:
    enabled: true
    maxUnavailable: 1
  resources:
    requests: { cpu: 250m, memory: 128Mi }
    limits: { memory: 512Mi }
  # Who may reach the console, the admin API and /metrics, as NetworkPolicy peers. Empty means anyone.
  allowFrom: []
  extraEnv: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

gateway:
  # Three keep their shared history when one crashes.
  replicas: 3
  # Where agents reach the gateways, for agent cards, MCP clients' sign-in, the Origin check and the
  # console's snippets. Empty means the Ingress's host. Without an Ingress, the snippets name the Service.
  publicUrl: ""
  # Disk for audit events that Flightdeck has not stored yet. Keep it below persistence.size.
  spoolSize: 1GiB
  # The memory limit must cover these three together; docs/operations.md adds them up.
  # Memory for calls that wait for approval.
  maxHeldSize: 512MiB
  # Memory for requests and replies on their way through, at least 32MiB.
  maxBufferedSize: 256MiB
  # Connections from callers.
  maxConnections: 32768
  # Each gateway's volume, for its spool and its last configuration and revocation list. Volumes outlive
  # scaling down and uninstalling. Kubernetes refuses a change to these after the first install.
  persistence:
    size: 2Gi
    # Empty means the cluster's default.
    storageClass: ""
  service:
    type: ClusterIP
    port: 8080
    ipFamilyPolicy: ""
    annotations: {}
  # Set the controller to pass streams unbuffered, to take bodies of 32 MiB, and to wait longer than
  # approval.timeout-seconds. ci/production-values.yaml does that for ingress-nginx.
  ingress:
    enabled: false
    className: ""
    host: ""
    tlsSecret: ""
    annotations: {}
  autoscaling:
    enabled: false
    minReplicas: 3
    maxReplicas: 9
    targetCPUUtilizationPercentage: 70
  disruptionBudget:
    enabled: true
    maxUnavailable: 1
  # No CPU limit: a throttled leader would hold up every gateway's loop checks.
  resources:
    requests: { cpu: 500m, memory: 256Mi }
    limits: { memory: 4Gi }
  # Who may call the gateways and read /metrics, as NetworkPolicy peers. Empty means anyone.
  allowFrom: []
  extraEnv: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# Keeps the gateways' shared state in Redis or Valkey instead of their own Raft group.
redis:
  enabled: false
  # A Secret of yours that holds a redis:// or rediss:// URL, password included.
  # Empty means that the chart runs one Redis pod, in memory, with a password and without TLS.
  secretName: ""
  secretKey: url
  image: redis:8-alpine
  # Keep it below the memory limit.
  maxMemory: 384mb
  resources:
    requests: { cpu: 100m, memory: 128Mi }
    limits: { memory: 512Mi }

# Stdio MCP servers, each behind `arrestor bridge` at http://FULLNAME-bridge-NAME:8070/mcp. The binary is
# copied into the server's image, which needs glibc 2.36 or later. See ci/bridge-values.yaml.
bridges: {}
#  files:
#    image: node:22-bookworm-slim
#    command: [npx, --yes, "@modelcontextprotocol/server-filesystem", /tmp]
#    maxSessions: 16
#    # Gives the server the `proxy` variables, and with them the proxy's password.
#    useProxy: false
#    env: []
#    resources: {}

# The pods of Flightdeck, and those of the gateways, spread over these node labels where they can.
topologySpread:
  keys: [topology.kubernetes.io/zone, kubernetes.io/hostname]
  whenUnsatisfiable: ScheduleAnyway

# Lets only gateways reach Flightdeck's internal port, each other's cluster port, Redis and the bridges.
# Outgoing traffic is not limited.
networkPolicy:
  enabled: true

# These two meet the "restricted" Pod Security Standard, and apply to every pod.
# On OpenShift, set the three ids to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }

serviceAccount:
  annotations: {}

monitoring:
  # These two need the Prometheus Operator. `labels` are those that your Prometheus selects by.
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
  rules:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    labels: { grafana_dashboard: "1" }
