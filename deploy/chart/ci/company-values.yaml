# A dual-stack cluster whose only way out is a proxy that asks for a password.
proxy:
  secretName: company-proxy
  noProxy: [.corp.example.com, 10.0.0.0/8]
# The authority of a proxy that inspects TLS, or of the company's own servers.
trustConfigMap: company-authorities

flightdeck:
  oidc:
    issuer: https://login.example.com
    clientId: arrestor
    secretName: arrestor-oidc
    groupsClaim: groups,roles
  service:
    ipFamilyPolicy: PreferDualStack

gateway:
  service:
    ipFamilyPolicy: PreferDualStack

bridges:
  files:
    image: node:22-bookworm-slim
    command: [npx, --yes, "@modelcontextprotocol/server-filesystem", /tmp]
    # For npx to download the server.
    useProxy: true
