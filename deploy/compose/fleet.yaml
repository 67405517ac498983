# The demo workspace. Every `docker compose up` applies this file.
workspaces:
  - id: demo
    settings:
      agentic.loop-detection.match: progress
      local-tools.mode: enforce
      session.when-missing: conversation
      kill.interrupts-streams: true
      approval.required-tools: payment_refund
    keys:
      - { name: demo, secret: "${DEMO_KEY}" }
    mcp-servers:
      - { id: crm, url: "http://demo:9000/mcp" }
    providers:
      - id: demo
        api: openai
        url: http://demo:9000/v1
        models: [demo-model]
        prices:
          demo-model: { input: 2.5, output: 10 }
    agents:
      - { id: demo-pricing, url: "http://demo:9000/pricing" }
