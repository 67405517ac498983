"""What Auth0, Okta and Microsoft Entra ID say about a person, and where each of them says it."""

import base64
import hashlib
import uuid
from dataclasses import dataclass, field
from typing import Any

Claims = dict[str, Any]

AUTH0_GROUPS_CLAIM = "https://example.com/groups"
ENTRA_TENANT = "5b1f0c1e-7d0a-4c55-9d0e-3f6a2c8b9e41"
ENTRA_GROUP_LIMIT = 200


@dataclass(frozen=True)
class Account:
    """A person in a provider's directory."""

    email: str
    groups: list[str] = field(default_factory=list)
    is_verified: bool = True
    # What stays the same when the address changes. By default it is the address.
    identity: str = ""
    # These are laid over the vendor's claims, and None removes one.
    id_token: Claims = field(default_factory=dict)
    userinfo: Claims = field(default_factory=dict)

    @property
    def digest(self) -> bytes:
        return hashlib.sha256((self.identity or self.email.lower()).encode()).digest()

    @property
    def name(self) -> str:
        return self.email.partition("@")[0].title()


class Vendor:
    """A provider that follows the standard, and puts everything in the ID token."""

    issuer_path = ""
    authorize_path = "/authorize"
    token_path = "/token"
    keys_path = "/keys"
    userinfo_path = "/userinfo"
    scopes: tuple[str, ...] = ("openid", "email", "profile", "groups")
    refuses_unknown_scopes = True
    # What a key has beside its type, use, id and numbers.
    key_fields: tuple[tuple[str, str], ...] = (("alg", "RS256"),)

    def metadata(self) -> Claims:
        return {
            "response_types_supported": ["code"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": ["RS256"],
            "code_challenge_methods_supported": ["S256"],
            "token_endpoint_auth_methods_supported": ["client_secret_basic", "client_secret_post"],
        }

    def subject(self, account: Account) -> str:
        return account.digest.hex()[:16]

    def id_token(self, account: Account, scopes: list[str]) -> Claims:
        return self.userinfo(account, scopes)

    def userinfo(self, account: Account, scopes: list[str]) -> Claims:
        claims: Claims = {}
        if "email" in scopes:
            claims |= {"email": account.email, "email_verified": account.is_verified}
        if "profile" in scopes:
            claims["name"] = account.name
        if "groups" in scopes:
            claims["groups"] = account.groups
        return claims


class Auth0(Vendor):
    """Its issuer ends in a slash, its times are texts, and groups need a claim with a namespace."""

    issuer_path = "/"
    token_path = "/oauth/token"
    keys_path = "/.well-known/jwks.json"
    scopes = ("openid", "profile", "offline_access", "name", "email", "email_verified", "picture")
    refuses_unknown_scopes = False

    def metadata(self) -> Claims:
        return super().metadata() | {
            "response_types_supported": ["code", "token", "id_token", "code token id_token"],
            "id_token_signing_alg_values_supported": ["HS256", "RS256", "PS256"],
            "code_challenge_methods_supported": ["S256", "plain"],
        }

    def subject(self, account: Account) -> str:
        return f"auth0|{account.digest.hex()[:24]}"

    def userinfo(self, account: Account, scopes: list[str]) -> Claims:
        claims = super().userinfo(account, scopes)
        claims.pop("groups", None)
        claims[AUTH0_GROUPS_CLAIM] = account.groups
        if "profile" in scopes:
            claims |= {"nickname": account.name.lower(), "updated_at": "2026-03-09T08:15:42.117Z"}
        return claims


class Okta(Vendor):
    """Its ID token is thin: only userinfo has the groups, and says whether the address is verified."""

    authorize_path = "/oauth2/v1/authorize"
    token_path = "/oauth2/v1/token"
    keys_path = "/oauth2/v1/keys"
    userinfo_path = "/oauth2/v1/userinfo"
    scopes = ("openid", "email", "profile", "address", "phone", "offline_access", "groups")

    def subject(self, account: Account) -> str:
        return f"00u{account.digest.hex()[:17]}"

    def id_token(self, account: Account, scopes: list[str]) -> Claims:
        full = self.userinfo(account, scopes)
        thin = {name: full[name] for name in ("name", "email", "preferred_username") if name in full}
        return thin | {"ver": 1, "jti": f"ID.{uuid.uuid4().hex}", "amr": ["mfa", "pwd"], "idp": "00o4c1d9"}

    def userinfo(self, account: Account, scopes: list[str]) -> Claims:
        claims = super().userinfo(account, scopes)
        if "profile" in scopes:
            claims |= {"preferred_username": account.email, "locale": "en_US", "updated_at": 1773044142}
        return claims


class Entra(Vendor):
    """Version 2.0, for one tenant, with the optional claim `xms_edov`. It never sends `email_verified`."""

    issuer_path = f"/{ENTRA_TENANT}/v2.0"
    authorize_path = f"/{ENTRA_TENANT}/oauth2/v2.0/authorize"
    token_path = f"/{ENTRA_TENANT}/oauth2/v2.0/token"
    keys_path = f"/{ENTRA_TENANT}/discovery/v2.0/keys"
    userinfo_path = "/oidc/userinfo"
    scopes = ("openid", "profile", "email", "offline_access")
    key_fields = (("cloud_instance_name", "microsoftonline.com"),)

    def metadata(self) -> Claims:
        # It takes PKCE, but does not say so.
        return {
            "response_types_supported": ["code", "id_token", "code id_token", "id_token token"],
            "subject_types_supported": ["pairwise"],
            "id_token_signing_alg_values_supported": ["RS256"],
            "token_endpoint_auth_methods_supported": [
                "client_secret_post",
                "private_key_jwt",
                "client_secret_basic",
            ],
        }

    def subject(self, account: Account) -> str:
        return base64.urlsafe_b64encode(account.digest).decode().rstrip("=")

    def object_id(self, account: Account) -> str:
        """Unlike the subject, this is the same for every application."""
        return str(uuid.UUID(bytes=account.digest[:16]))

    def id_token(self, account: Account, scopes: list[str]) -> Claims:
        claims: Claims = {"ver": "2.0", "tid": ENTRA_TENANT, "uti": uuid.uuid4().hex[:22]}
        if "profile" in scopes:
            claims["oid"] = self.object_id(account)
            claims |= {"name": account.name, "preferred_username": account.email}
        if "email" in scopes:
            claims |= {"email": account.email, "xms_edov": account.is_verified}
        if len(account.groups) > ENTRA_GROUP_LIMIT:
            claims["_claim_names"] = {"groups": "src1"}
            claims["_claim_sources"] = {"src1": {"endpoint": "https://graph.invalid/getMemberObjects"}}
        elif account.groups:
            claims["groups"] = account.groups
        return claims

    def userinfo(self, account: Account, scopes: list[str]) -> Claims:
        return {"name": account.name, "email": account.email}
