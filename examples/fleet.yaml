# A whole fleet file. docs/configuration.md describes every field and setting.
#
#   export TRIAGE_KEY=$(openssl rand -hex 24) PRICING_KEY=$(openssl rand -hex 24)
#   export HOOK_SECRET=whsec_$(openssl rand -base64 32)
#   export CRM_TOKEN=... OPENAI_API_KEY=...
#   arrestor apply -f examples/fleet.yaml --dry-run
#
# `apply` fills in the variables on your machine, so the file itself holds no secret.

workspaces:
  - id: acme

    settings:
      # Recommended: two calls are the same only if their arguments are too, so that an agent
      # may look up five different records in a row.
      agentic.loop-detection.match: progress
      # Recommended: the rules also apply to an agent's own shell and functions.
      local-tools.mode: enforce
      # Recommended: an agent that names no session gets one for each conversation.
      session.when-missing: conversation
      # Recommended: a kill also ends running model streams and cancels running tool calls.
      kill.interrupts-streams: true
      # Pause a caller once three of its sessions have looped within an hour, or a tool keeps failing for it.
      agentic.loop-detection.pause-key-after: 3
      # These tools always wait for a person.
      approval.required-tools: ["delete_*"]
      # Answer "pending, call again" before a client's own timeout ends the wait.
      approval.max-hold-seconds: 50
      # Under a cap in dollars, a model without a price is refused.
      budget.session-usd: 5
      budget.daily-usd: 200
      # Record what the content rules find. Redact or block once you have seen that.
      pii.action: log
      guardrail.action: log

    # What callers send as their bearer token. It never goes upstream.
    keys:
      - name: triage
        secret: "${TRIAGE_KEY}"
        budget: { daily-usd: 50, calls-per-minute: 300 } # across all its sessions
      - name: pricing
        secret: "${PRICING_KEY}"
        agent: pricing # the agent below makes its own calls with this key

    # Callers can also send a token from an identity provider. See docs/callers.md.
    # issuers:
    #   - id: corp # its callers are named corp:EMAIL
    #     issuer: https://login.example.com
    #     audience: https://gateway.example.com
    #     name-claim: email
    #     require: { groups: agents }

    # Each is served at /mcp/{id}, and all together at /mcp.
    mcp-servers:
      - id: crm
        url: http://127.0.0.1:9001/mcp
        headers:
          Authorization: "Bearer ${CRM_TOKEN}"
      - id: files # a stdio server behind `arrestor bridge`
        url: http://127.0.0.1:8070/mcp
      # Flightdeck renews this one's token once an admin has connected it. See docs/upstream-auth.md.
      # - id: billing
      #   url: https://mcp.example.com/mcp
      #   auth: { type: oauth }

    # Served under /v1. The first provider whose `models` match gets the call.
    providers:
      - id: openai
        api: openai # or anthropic, or gemini
        url: https://api.openai.com/v1
        api-key: "${OPENAI_API_KEY}"
        models: ["gpt-*"]
        prices: # dollars per million tokens; these are made up, so enter your provider's
          "gpt-*": { input: 2.5, output: 10, cache-read: 1.25 }

    # Each is served at /a2a/{id}.
    agents:
      - id: pricing
        url: http://127.0.0.1:9002/

    # The first rule that matches decides, and a call that matches none is allowed.
    policies:
      - id: big-refunds
        tools: [payment_refund]
        when: args.amount > 500 # a refund without an amount is denied: rules fail closed
        action: require-approval
        message: Refunds over 500 need a second pair of eyes
        # approvers: ["user:alice@example.com", "group:finance"] # only they may decide
        # quorum: 2 # and two of them must agree
      - id: no-recursive-delete
        planes: [local] # the tools that an agent runs itself
        when: command.matches(r'\brm\s+(-\S+\s+)*(-[a-zA-Z]*[rR]|--recursive)')
        action: deny
        message: Folders are not deleted by agents

    # A request for approval carries an approve link and a deny link.
    webhooks:
      - id: ops
        url: https://hooks.example.com/arrestor
        secret: "${HOOK_SECRET}"
        events: ["*_APPROVAL_REQUESTED", "*_LOOP_DETECTED", "BUDGET_*", API_KEY_PAUSED]
        # show-arguments: [amount] # what a request for approval shows of the call
