# A whole fleet on one machine, with demo upstreams. docs/deploy.md has a tour.
#
#   docker compose up --build --wait
#   COMPOSE_PROFILES=redis,monitoring docker compose up --build --wait
#
# Secrets are generated at the first start, into a volume for each kind of holder.
name: arrestor

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-arrestor: &arrestor
  <<: *confined
  # The `secrets` service builds it.
  image: arrestor:local
  pull_policy: never
  entrypoint: [bash, /compose/start.sh]

x-scripts: &scripts ./deploy/compose:/compose:ro

x-server-environment: &server-environment
  # The internal channels never leave this machine's container network.
  ARRESTOR_INSECURE_PLAINTEXT: "true"
  # Taken from your shell, if set there.
  ARRESTOR_LOG:
  ARRESTOR_LOG_FORMAT:
  OTEL_EXPORTER_OTLP_ENDPOINT:
  HTTP_PROXY:
  HTTPS_PROXY:
  http_proxy:
  https_proxy:
  # No proxy can reach the demo.
  NO_PROXY: demo,${NO_PROXY:-${no_proxy:-}}

x-gateway-environment: &gateway-environment
  <<: *server-environment
  ARRESTOR_LISTEN: 0.0.0.0:8080
  ARRESTOR_FLIGHTDECK: http://flightdeck:8443
  ARRESTOR_DATA_DIR: /var/lib/arrestor/gateway
  ARRESTOR_CLUSTER_LISTEN: 0.0.0.0:7946
  ARRESTOR_CLUSTER_PEERS: gateway-1:7946,gateway-2:7946,gateway-3:7946
  # With the redis profile, start.sh replaces the peers with Redis.
  PROFILES: ${COMPOSE_PROFILES:-}

x-healthcheck: &healthcheck
  interval: 3s
  start_period: 60s

x-gateway: &gateway
  <<: *arrestor
  command: [gateway]
  # 20 s for calls in flight, 4 s to leave the cluster and 5 s to ship the spool.
  stop_grace_period: 35s
  healthcheck:
    <<: *healthcheck
    test: [CMD, bash, /compose/probe.sh, 127.0.0.1, "8080", /readyz]
  depends_on:
    flightdeck: { condition: service_healthy }

services:
  secrets:
    <<: *confined
    image: arrestor:local
    build: { context: ., dockerfile: deploy/Dockerfile }
    pull_policy: build
    # New volumes belong to root.
    user: "0"
    network_mode: none
    restart: "no"
    entrypoint: [bash, /compose/secrets.sh]
    volumes:
      - *scripts
      - flightdeck-secrets:/secrets/flightdeck
      - gateway-secrets:/secrets/gateway
      - postgres-secrets:/secrets/postgres
      - redis-secrets:/secrets/redis
      - prometheus-secrets:/secrets/prometheus

  postgres:
    image: postgres:17-alpine
    restart: unless-stopped
    environment:
      POSTGRES_USER: arrestor
      POSTGRES_PASSWORD_FILE: /secrets/password
    networks: [database]
    volumes: ["postgres-secrets:/secrets:ro", "postgres-data:/var/lib/postgresql/data"]
    healthcheck:
      <<: *healthcheck
      # Over TCP, because the server that sets up a new database listens only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, arrestor]
    depends_on:
      secrets: { condition: service_completed_successfully }

  flightdeck:
    <<: *arrestor
    command: [flightdeck]
    environment:
      <<: *server-environment
      ARRESTOR_LISTEN: 0.0.0.0:8090
      ARRESTOR_INTERNAL_LISTEN: 0.0.0.0:8443
      ARRESTOR_PUBLIC_URL: http://127.0.0.1:8090
      # The balancer's published port.
      ARRESTOR_GATEWAY_URL: http://127.0.0.1:8080
      ARRESTOR_CONFIG: /compose/config.yaml
    ports: ["127.0.0.1:8090:8090"]
    networks: [default, database]
    volumes: [*scripts, "flightdeck-secrets:/secrets:ro"]
    stop_grace_period: 15s
    healthcheck:
      <<: *healthcheck
      test: [CMD, bash, /compose/probe.sh, 127.0.0.1, "8090", /readyz]
    depends_on:
      postgres: { condition: service_healthy }

  gateway-1:
    <<: *gateway
    environment: { <<: *gateway-environment, ARRESTOR_NAME: gateway-1 }
    volumes: [*scripts, "gateway-secrets:/secrets:ro", "gateway-1-data:/var/lib/arrestor"]

  gateway-2:
    <<: *gateway
    environment: { <<: *gateway-environment, ARRESTOR_NAME: gateway-2 }
    volumes: [*scripts, "gateway-secrets:/secrets:ro", "gateway-2-data:/var/lib/arrestor"]

  gateway-3:
    <<: *gateway
    environment: { <<: *gateway-environment, ARRESTOR_NAME: gateway-3 }
    volumes: [*scripts, "gateway-secrets:/secrets:ro", "gateway-3-data:/var/lib/arrestor"]

  demo:
    <<: *arrestor
    entrypoint: [arrestor]
    command: [demo]
    environment:
      ARRESTOR_LISTEN: 0.0.0.0:9000
    volumes: [*scripts]
    healthcheck:
      <<: *healthcheck
      test: [CMD, bash, /compose/probe.sh, 127.0.0.1, "9000", /healthz]

  # Applies the demo's fleet file, and ends.
  apply:
    <<: *arrestor
    command: [apply, --file, /compose/fleet.yaml]
    restart: "no"
    environment:
      ARRESTOR_URL: http://flightdeck:8090
      # Docker gives every container the proxy in its own settings.
      NO_PROXY: flightdeck
    volumes: [*scripts, "flightdeck-secrets:/secrets:ro"]
    depends_on:
      demo: { condition: service_healthy }
      gateway-1: { condition: service_healthy }
      gateway-2: { condition: service_healthy }
      gateway-3: { condition: service_healthy }

  balancer:
    <<: *confined
    image: nginx:1.28-alpine
    user: nginx
    entrypoint: [nginx, -e, stderr, -c, /compose/nginx.conf]
    ports: ["127.0.0.1:8080:8080"]
    tmpfs: [/tmp]
    volumes: [*scripts]
    depends_on:
      apply: { condition: service_completed_successfully }
      # nginx resolves names once, so it restarts when Compose replaces a gateway.
      gateway-1: { condition: service_healthy, restart: true }
      gateway-2: { condition: service_healthy, restart: true }
      gateway-3: { condition: service_healthy, restart: true }

  redis:
    <<: *confined
    profiles: [redis]
    image: redis:8-alpine
    user: redis
    entrypoint: [sh, /compose/redis.sh]
    command: [--bind, 0.0.0.0, --save, "", --maxmemory, 384mb, --maxmemory-policy, allkeys-lru]
    environment:
      PROFILES: ${COMPOSE_PROFILES:-}
    volumes: [*scripts, "redis-secrets:/secrets:ro"]
    depends_on:
      secrets: { condition: service_completed_successfully }

  prometheus:
    <<: *confined
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    entrypoint: [prometheus]
    command:
      - --config.file=/compose/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - *scripts
      - ./deploy/chart/files:/monitoring:ro
      - prometheus-secrets:/secrets:ro
      - prometheus-data:/prometheus
    depends_on:
      secrets: { condition: service_completed_successfully }

  grafana:
    <<: *confined
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      # Anyone on this machine may look, and nobody can sign in.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_PATHS_PROVISIONING: /compose/grafana
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /monitoring/dashboard.json
    ports: ["127.0.0.1:3000:3000"]
    tmpfs: [/tmp]
    volumes: [*scripts, "./deploy/chart/files:/monitoring:ro", "grafana-data:/var/lib/grafana"]

networks:
  database: { internal: true }

volumes:
  flightdeck-secrets:
  gateway-secrets:
  postgres-secrets:
  redis-secrets:
  prometheus-secrets:
  postgres-data:
  gateway-1-data:
  gateway-2-data:
  gateway-3-data:
  prometheus-data:
  grafana-data:
