// An OpenID provider on loopback, for sign-in tests. It has one client, and accepts any login without a password:
// login X gets the subject X, the verified email X@example.com and the groups [X], all in the ID token.

import { generateKeyPairSync, randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import { parseArgs } from "node:util";
import Provider from "oidc-provider";

const HOST = "127.0.0.1";
const LIFETIME_SECONDS = 3600;
const CLAIMS = { openid: ["sub"], email: ["email", "email_verified"], profile: ["name"], groups: ["groups"] };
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

const { values: args } = parseArgs({ options: { port: { type: "string" }, redirect: { type: "string" } } });
if (!args.port || !args.redirect) {
  console.error("usage: oidc_provider.mjs --port PORT --redirect URL");
  process.exit(2);
}

const issuer = `http://${HOST}:${args.port}`;
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
const provider = new Provider(issuer, {
  clients: [
    {
      client_id: "arrestor",
      client_secret: "client-secret",
      redirect_uris: [args.redirect],
      token_endpoint_auth_method: "client_secret_basic",
    },
  ],
  clientAuthMethods: ["client_secret_basic"],
  responseTypes: ["code"],
  pkce: { required: () => true },
  scopes: Object.keys(CLAIMS),
  claims: CLAIMS,
  // Otherwise only the userinfo endpoint gives the scopes' claims.
  conformIdTokenClaims: false,
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  cookies: { keys: [randomUUID()] },
  // The library's own pages, for login, logout and errors, load a font from the internet.
  features: { devInteractions: { enabled: false }, rpInitiatedLogout: { enabled: false } },
  renderError(context, { error, error_description }) {
    context.type = "text";
    context.body = `${error}: ${error_description}`;
  },
  ttl: Object.fromEntries(
    ["AccessToken", "Grant", "IdToken", "Interaction", "Session"].map((kind) => [kind, LIFETIME_SECONDS]),
  ),
  findAccount: (_context, login) => ({
    accountId: login,
    claims: () => ({
      sub: login,
      name: login,
      email: `${login}@example.com`,
      email_verified: true,
      groups: [login],
    }),
  }),
  // Granting every scope leaves nothing to consent to.
  async loadExistingGrant({ oidc }) {
    const grant = new provider.Grant({ accountId: oidc.account.accountId, clientId: oidc.client.clientId });
    grant.addOIDCScope(Object.keys(CLAIMS).join(" "));
    await grant.save();
    return grant;
  },
});

provider.use(async (context, next) => {
  if (!context.path.startsWith("/interaction/")) return next();
  const login = context.method === "POST" && new URLSearchParams(await text(context.req)).get("login");
  if (login) {
    context.status = 303;
    context.redirect(
      await provider.interactionResult(context.req, context.res, { login: { accountId: login } }),
    );
  } else {
    context.type = "html";
    context.body = LOGIN_PAGE;
  }
});

createServer(provider.callback()).listen(Number(args.port), HOST, () => console.log(issuer));
