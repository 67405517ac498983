global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [/monitoring/alerts.yaml]

scrape_configs:
  - job_name: arrestor-gateway
    authorization: { credentials_file: /secrets/token }
    static_configs:
      - targets: ["gateway-1:8080", "gateway-2:8080", "gateway-3:8080"]
  - job_name: arrestor-flightdeck
    authorization: { credentials_file: /secrets/token }
    static_configs:
      - targets: ["flightdeck:8090"]
