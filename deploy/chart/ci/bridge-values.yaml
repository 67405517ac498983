# A stdio MCP server behind `arrestor bridge`. For a release named arrestor, the fleet file has:
#
#   mcp-servers:
#     - id: files
#       url: http://arrestor-bridge-files:8070/mcp
#       headers: { Authorization: "Bearer ${BRIDGE_TOKEN_FILES}" }
bridges:
  files:
    # This downloads the server at its first call. For production, build an image that has it.
    image: node:22-bookworm-slim
    command: [npx, --yes, "@modelcontextprotocol/server-filesystem", /tmp]
    maxSessions: 8
    resources:
      requests: { cpu: 100m, memory: 256Mi }
      limits: { memory: 1Gi }
