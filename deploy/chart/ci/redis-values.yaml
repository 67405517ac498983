# A larger fleet, with its shared state in the chart's own Redis.
gateway:
  replicas: 12
redis:
  enabled: true
