// An OpenID provider on loopback, for sign-in tests. It accepts any login without a password:
// login X gets the subject X, the verified email X@example.com and the groups [X].
//
// The console is a fixed client, which exists if --redirect is given. It finds those claims in the ID token.
// An MCP client registers itself. It gets a refresh token, and a JWT access token with those claims, whose
// audience is the resource that it asked for. --access-token-seconds shortens that token's life.

import { generateKeyPairSync, randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import { parseArgs } from "node:util";
import Provider from "oidc-provider";

const HOST = "127.0.0.1";
const LIFETIME_SECONDS = 3600;
const CLAIMS = { openid: ["sub"], email: ["email", "email_verified"], profile: ["name"], groups: ["groups"] };
const RESOURCE_SCOPE = "mcp";
const SCOPES = [...Object.keys(CLAIMS), "offline_access", RESOURCE_SCOPE];
const LOGIN_PAGE = `<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width">
<title>Test provider</title>
<form method="post">
  <label for="login">Login</label>
  <input id="login" name="login" required>
  <button>Continue</button>
</form>
</html>`;

const { values: args } = parseArgs({
  options: {
    port: { type: "string" },
    redirect: { type: "string" },
    "access-token-seconds": { type: "string", default: String(LIFETIME_SECONDS) },
  },
});
if (!args.port) {
  console.error("usage: oidc_provider.mjs --port PORT [--redirect URL] [--access-token-seconds SECONDS]");
  process.exit(2);
}

function claimsOf(login) {
  return { sub: login, name: login, email: `${login}@example.com`, email_verified: true, groups: [login] };
}

const consoleClient = {
  client_id: "arrestor",
  client_secret: "client-secret",
  redirect_uris: [args.redirect],
  token_endpoint_auth_method: "client_secret_basic",
};

const issuer = `http://${HOST}:${args.port}`;
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
const provider = new Provider(issuer, {
  clients: args.redirect ? [consoleClient] : [],
  // An MCP client runs on a person's machine, where it can keep no secret.
  clientAuthMethods: ["client_secret_basic", "none"],
  responseTypes: ["code"],
  pkce: { required: () => true },
  scopes: SCOPES,
  claims: CLAIMS,
  // Otherwise only the userinfo endpoint gives the scopes' claims.
  conformIdTokenClaims: false,
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  cookies: { keys: [randomUUID()] },
  features: {
    // The library's own pages, for login, logout and errors, load a font from the internet.
    devInteractions: { enabled: false },
    rpInitiatedLogout: { enabled: false },
    registration: { enabled: true },
    resourceIndicators: {
      enabled: true,
      getResourceServerInfo: (_context, resource) => ({
        audience: resource,
        scope: RESOURCE_SCOPE,
        accessTokenFormat: "jwt",
        accessTokenTTL: Number(args["access-token-seconds"]),
      }),
    },
  },
  extraTokenClaims: (_context, token) => claimsOf(token.accountId),
  // By default a client must also ask for offline_access with prompt=consent, which not every MCP client does.
  issueRefreshToken: (_context, client) => client.grantTypeAllowed("refresh_token"),
  renderError(context, { error, error_description }) {
    context.type = "text";
    context.body = `${error}: ${error_description}`;
  },
  ttl: {
    AccessToken: (_context, token) => token.resourceServer?.accessTokenTTL ?? LIFETIME_SECONDS,
    Grant: LIFETIME_SECONDS,
    IdToken: LIFETIME_SECONDS,
    Interaction: LIFETIME_SECONDS,
    RefreshToken: LIFETIME_SECONDS,
    Session: LIFETIME_SECONDS,
  },
  findAccount: (_context, login) => ({ accountId: login, claims: () => claimsOf(login) }),
  // Granting every scope leaves nothing to consent to.
  async loadExistingGrant({ oidc }) {
    const grant = new provider.Grant({ accountId: oidc.account.accountId, clientId: oidc.client.clientId });
    grant.addOIDCScope(SCOPES.join(" "));
    for (const resource of Object.keys(oidc.resourceServers)) {
      grant.addResourceScope(resource, RESOURCE_SCOPE);
    }
    await grant.save();
    return grant;
  },
});

provider.use(async (context, next) => {
  if (!context.path.startsWith("/interaction/")) return next();
  const login = context.method === "POST" && new URLSearchParams(await text(context.req)).get("login");
  if (login) {
    // The login counts as consent too, which the library demands for native clients and for offline_access.
    const result = { login: { accountId: login }, consent: {} };
    context.status = 303;
    context.redirect(await provider.interactionResult(context.req, context.res, result));
  } else {
    context.type = "html";
    context.body = LOGIN_PAGE;
  }
});

createServer(provider.callback()).listen(Number(args.port), HOST, () => console.log(issuer));
