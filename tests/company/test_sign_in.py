"""Single sign-on with tokens of each vendor's shape, and the ending of sign-ins."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

import pytest
from compatibility.admin import Admin
from compatibility.postgres import Postgres

from .fleet import Fleet, new_fleet
from .identity_provider import CLIENT_ID, CLIENT_SECRET, new_key
from .people import Person, SignOn, add_token, add_user, last_event
from .vendors import AUTH0_GROUPS_CLAIM, ENTRA_GROUP_LIMIT, Account, Auth0, Claims, Entra, Okta, Vendor

# Entra ID names a group by its object id.
ENTRA_GROUP = "0d6f3b52-91c4-4e0b-a7c8-52e1f09a6b7d"
ROLES = {
    "support": "reviewer:acme",
    "platform": "owner",
    ENTRA_GROUP: "reviewer:acme",
    "Arrestor.Developer": "developer:acme",
}
# A user, whose role is viewer. Nobody else here is a user.
UMA = Account("uma@example.com")
SAM = Account("sam@example.com", groups=["support"])
TOO_MANY_GROUPS = [ENTRA_GROUP, *(f"group-{number}" for number in range(ENTRA_GROUP_LIMIT))]


@pytest.fixture(scope="module")
def fleet(postgres: Postgres) -> Iterator[Fleet]:
    with new_fleet(postgres) as fleet:
        fleet.configure({"oidc.roles": ROLES})
        yield fleet


@pytest.fixture(scope="module", autouse=True)
def standard(fleet: Fleet) -> SignOn:
    sign_on = SignOn.start(fleet, Vendor())
    fleet.apply({"id": "acme"})
    add_user(fleet.owner, UMA.email, "viewer", "acme")
    return sign_on


@pytest.fixture(scope="module")
def auth0(fleet: Fleet) -> SignOn:
    return SignOn.start(fleet, Auth0(), "--oidc-groups-claim", AUTH0_GROUPS_CLAIM)


@pytest.fixture(scope="module")
def okta(fleet: Fleet) -> SignOn:
    return SignOn.start(fleet, Okta())


@pytest.fixture(scope="module")
def entra(fleet: Fleet) -> SignOn:
    return SignOn.start(fleet, Entra())


def sign_ins(owner: Admin, name: str) -> list[Any]:
    return [item for item in owner.items("sign-ins") if item["name"] == name]


def roles_given(sign_on: SignOn, account: Account) -> list[str]:
    """Signs in, and returns the roles that this gives."""
    same_person = sign_ins(sign_on.flightdeck.owner, sign_on.actor(account))
    newest = max(same_person, key=lambda item: item["signedInAt"])
    return sorted(grant["role"] for grant in newest["roles"])


def with_settings(fleet: Fleet, sign_on: SignOn, variables: dict[str, str]) -> SignOn:
    """Another replica for the same provider."""
    usual = {
        "ARRESTOR_OIDC_ISSUER": sign_on.provider.issuer,
        "ARRESTOR_OIDC_CLIENT_ID": CLIENT_ID,
        "ARRESTOR_OIDC_CLIENT_SECRET": CLIENT_SECRET,
    }
    flightdeck = fleet.add_flightdeck(env=usual | variables)
    flightdeck.start()
    return SignOn(flightdeck, sign_on.provider)


class TestAnyProvider:
    @pytest.mark.parametrize(
        "claims",
        [
            {"updated_at": "2026-03-09T08:15:42.117Z"},
            {"email_verified": "true"},
            {"aud": [CLIENT_ID, "https://api.example.com"]},
            {"aud": ["https://api.example.com", CLIENT_ID], "azp": CLIENT_ID},
        ],
        ids=str,
    )
    def test_these_tokens_are_accepted(self, standard: SignOn, claims: Claims) -> None:
        account = replace(UMA, id_token=claims, userinfo={"email_verified": None})
        assert standard.actor(account) == "user:uma@example.com"

    @pytest.mark.parametrize(
        "claims",
        [
            {"aud": [CLIENT_ID, "another-client"], "azp": "another-client"},
            {"azp": "another-client"},
            {"aud": "another-client"},
            {"aud": ["another-client"], "azp": CLIENT_ID},
            {"iss": "https://another.invalid"},
            {"nonce": "of-another-sign-in"},
            {"nonce": None},
            {"exp": 1_700_000_000},
        ],
        ids=str,
    )
    def test_these_tokens_are_refused(self, standard: SignOn, claims: Claims) -> None:
        assert "Single sign-on failed" in standard.refusal(replace(UMA, id_token=claims))

    def test_a_token_needs_a_published_key(self, standard: SignOn, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.setattr(standard.provider, "signing_key", new_key())
        assert "signature" in standard.refusal(UMA).lower()

    @pytest.mark.parametrize("verdict", [False, "false", "", "0", 0, None], ids=repr)
    def test_an_unverified_address_is_no_user(self, standard: SignOn, verdict: object) -> None:
        claims = {"email_verified": verdict}
        assert "Single sign-on failed" in standard.refusal(replace(UMA, id_token=claims, userinfo=claims))

    @pytest.mark.parametrize("claim", ["preferred_username", "upn", "name", "sub"])
    def test_no_other_claim_names_a_user(self, standard: SignOn, claim: str) -> None:
        claims = {claim: UMA.email, "email": None, "email_verified": True}
        account = Account("eve@example.com", id_token=claims, userinfo=claims)
        assert "oidc.roles" in standard.refusal(account)

    def test_a_user_is_found_in_any_letter_case(self, standard: SignOn) -> None:
        assert standard.actor(Account("Uma@Example.COM")) == "user:uma@example.com"

    def test_a_user_gets_no_role_from_groups(self, standard: SignOn) -> None:
        assert roles_given(standard, replace(UMA, groups=["platform", "support"])) == ["viewer"]

    @pytest.mark.parametrize(
        ("claims", "actor"),
        [
            ({"email": UMA.email, "preferred_username": "u"}, "person:uma@example.com (s-1)"),
            ({"preferred_username": "sam.s", "upn": "s@corp"}, "person:sam.s (s-1)"),
            ({"upn": "s@corp", "name": "Sam S"}, "person:s@corp (s-1)"),
            ({"name": "Sam S"}, "person:Sam S (s-1)"),
            ({}, "subject:s-1"),
        ],
    )
    def test_the_audit_names_a_person_without_a_trusted_address(
        self, standard: SignOn, claims: Claims, actor: str
    ) -> None:
        claims = {"sub": "s-1", "email": None, "name": None} | claims
        assert standard.actor(replace(SAM, is_verified=False, id_token=claims, userinfo=claims)) == actor

    def test_a_complete_token_needs_no_userinfo(self, standard: SignOn) -> None:
        standard.provider.requested_paths.clear()
        assert standard.actor(SAM) == "user:sam@example.com"
        assert Vendor.userinfo_path not in standard.provider.requested_paths

    def test_groups_may_come_from_userinfo_alone(self, standard: SignOn) -> None:
        assert roles_given(standard, replace(SAM, id_token={"groups": None})) == ["reviewer"]

    def test_one_group_may_be_a_text(self, standard: SignOn) -> None:
        assert roles_given(standard, replace(SAM, id_token={"groups": "support"})) == ["reviewer"]

    def test_a_user_signs_in_while_userinfo_fails(
        self, standard: SignOn, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        monkeypatch.setattr(standard.provider, "userinfo_status", 429)
        assert standard.actor(replace(UMA, id_token={"groups": None})) == "user:uma@example.com"

    def test_the_providers_own_refusal_is_shown(self, standard: SignOn) -> None:
        assert "not assigned to the app" in standard.refusal(None)

    def test_the_issuer_may_have_a_slash_too_many(self, fleet: Fleet, standard: SignOn) -> None:
        sign_on = with_settings(fleet, standard, {"ARRESTOR_OIDC_ISSUER": standard.provider.issuer + "/"})
        assert sign_on.actor(UMA) == "user:uma@example.com"

    def test_groups_are_read_from_each_listed_claim(self, fleet: Fleet, standard: SignOn) -> None:
        sign_on = with_settings(fleet, standard, {"ARRESTOR_OIDC_GROUPS_CLAIM": "realm_access.roles, teams"})
        nested = Account("kim@example.com", id_token={"realm_access": {"roles": ["support"]}})
        listed_second = Account("lee@example.com", id_token={"teams": ["platform"]})
        assert roles_given(sign_on, nested) == ["reviewer"]
        assert roles_given(sign_on, listed_second) == ["owner"]
        assert "oidc.roles" in sign_on.refusal(SAM)


class TestAuth0:
    def test_a_user_signs_in_with_or_without_the_issuers_slash(self, fleet: Fleet, auth0: SignOn) -> None:
        without_slash = with_settings(fleet, auth0, {"ARRESTOR_OIDC_ISSUER": auth0.provider.origin})
        assert auth0.actor(UMA) == "user:uma@example.com"
        assert without_slash.actor(UMA) == "user:uma@example.com"

    def test_groups_come_from_a_claim_with_a_namespace(self, auth0: SignOn) -> None:
        assert roles_given(auth0, SAM) == ["reviewer"]

    def test_someone_who_signs_up_with_a_users_address_is_not_that_user(self, auth0: SignOn) -> None:
        assert "verified" in auth0.refusal(replace(UMA, identity="a stranger", is_verified=False))


class TestOkta:
    def test_userinfo_verifies_a_users_address(self, okta: SignOn) -> None:
        assert okta.actor(UMA) == "user:uma@example.com"

    def test_userinfo_has_the_groups(self, okta: SignOn) -> None:
        assert okta.actor(SAM) == "user:sam@example.com"
        assert roles_given(okta, SAM) == ["reviewer"]

    def test_an_unverified_address_is_no_user(self, okta: SignOn) -> None:
        assert "verified" in okta.refusal(replace(UMA, is_verified=False))

    @pytest.mark.parametrize("account", [UMA, SAM], ids=["address", "groups"])
    @pytest.mark.parametrize("subject", ["00uSomeoneElse", None])
    def test_userinfo_about_another_subject_is_not_used(
        self, okta: SignOn, account: Account, subject: str | None
    ) -> None:
        assert "Single sign-on failed" in okta.refusal(replace(account, userinfo={"sub": subject}))

    def test_a_verdict_covers_only_the_address_beside_it(self, okta: SignOn) -> None:
        assert okta.actor(replace(SAM, id_token={"email": UMA.email})) == "user:sam@example.com"
        assert "oidc.roles" in okta.refusal(replace(UMA, userinfo={"email": None}))
        verdict_alone = {"email": None, "email_verified": True}
        assert "oidc.roles" in okta.refusal(replace(UMA, is_verified=False, id_token=verdict_alone))

    def test_a_user_does_not_get_a_groups_role_because_userinfo_fails(
        self, okta: SignOn, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        monkeypatch.setattr(okta.provider, "userinfo_status", 503)
        assert "userinfo" in okta.refusal(replace(UMA, id_token={"groups": ["platform"]}))


class TestEntra:
    @pytest.mark.parametrize("verdict", [True, "1", "true"], ids=repr)
    def test_a_verified_domain_makes_a_user(self, entra: SignOn, verdict: object) -> None:
        assert entra.actor(replace(UMA, id_token={"xms_edov": verdict})) == "user:uma@example.com"

    @pytest.mark.parametrize("verdict", [False, "0", "false"], ids=repr)
    def test_a_guest_with_a_users_address_is_not_that_user(self, entra: SignOn, verdict: object) -> None:
        guest = {"xms_edov": verdict, "acct": 1, "idp": "https://sts.invalid/other-tenant/", "upn": UMA.email}
        assert "Single sign-on failed" in entra.refusal(replace(UMA, identity="a guest", id_token=guest))

    def test_the_refusal_names_the_missing_claim_and_userinfo_is_not_asked(self, entra: SignOn) -> None:
        assert "xms_edov" in entra.refusal(replace(UMA, id_token={"xms_edov": None}))
        assert Entra.userinfo_path not in entra.provider.requested_paths

    def test_a_groups_member_without_a_mailbox_is_named_by_their_login(self, entra: SignOn) -> None:
        account = Account("sam@example.com", [ENTRA_GROUP], id_token={"email": None, "xms_edov": None})
        assert entra.actor(account) == f"person:sam@example.com ({Entra().subject(account)})"

    def test_overage_is_explained(self, entra: SignOn) -> None:
        assert "overage" in entra.refusal(replace(SAM, groups=TOO_MANY_GROUPS))
        assert "overage" in entra.refusal(Account(SAM.email, id_token={"hasgroups": True}))

    def test_overage_does_not_stop_a_user(self, entra: SignOn) -> None:
        assert entra.actor(replace(UMA, groups=TOO_MANY_GROUPS)) == "user:uma@example.com"

    def test_app_roles_count_once_their_claim_is_named(self, fleet: Fleet, entra: SignOn) -> None:
        account = Account(SAM.email, id_token={"roles": ["Arrestor.Developer"]})
        assert "--oidc-groups-claim" in entra.refusal(account)

        sign_on = with_settings(fleet, entra, {"ARRESTOR_OIDC_GROUPS_CLAIM": "groups,roles"})
        assert roles_given(sign_on, account) == ["developer"]
        assert roles_given(sign_on, replace(account, groups=TOO_MANY_GROUPS)) == ["developer"]
        assert roles_given(sign_on, replace(account, groups=[ENTRA_GROUP])) == ["developer", "reviewer"]


class TestEndingSignIns:
    def test_an_owner_sees_a_sign_in_and_ends_it_on_every_replica(
        self, fleet: Fleet, standard: SignOn, okta: SignOn
    ) -> None:
        account = Account("ida@example.com", groups=["support"])
        laptop = standard.sign_in(account)
        [listed] = sign_ins(fleet.owner, "user:ida@example.com")
        phone = standard.sign_in(account)
        assert listed["roles"] == [{"role": "reviewer", "workspaceId": "acme"}]
        start, end = (datetime.fromisoformat(listed[name][:19]) for name in ("signedInAt", "expiresAt"))
        assert round((end - start) / timedelta(hours=1)) == 12
        assert laptop.token not in fleet.owner.send("GET", "sign-ins").text
        assert laptop.at(okta.flightdeck).is_signed_in

        fleet.owner.send("DELETE", f"sign-ins/{listed['id']}")
        assert not laptop.is_signed_in
        assert not laptop.at(okta.flightdeck).is_signed_in
        assert laptop.open("/approvals").headers["location"].startswith("/sign-in")
        assert phone.is_signed_in
        event = last_event(fleet.owner, "SIGN_IN_ENDED")
        assert event["actor"] == "owner"
        assert "ida@example.com" in event["summary"]
        assert fleet.owner.attempt("DELETE", f"sign-ins/{listed['id']}").status_code == 404

    def test_all_of_a_persons_sign_ins_end_at_once(self, fleet: Fleet, standard: SignOn) -> None:
        spellings = ["joe@example.com", "Joe@Example.com"]
        browsers = [standard.sign_in(Account(email, groups=["support"])) for email in spellings]
        colleague = standard.sign_in(SAM)

        fleet.owner.send("DELETE", "sign-ins?name=user:JOE@example.com")
        assert [browser.is_signed_in for browser in browsers] == [False, False]
        assert colleague.is_signed_in
        assert "oidc.roles" in standard.refusal(Account("joe@example.com", groups=[]))

    def test_an_address_alone_also_ends_those_in_which_it_is_not_trusted(
        self, fleet: Fleet, standard: SignOn
    ) -> None:
        account = Account("liz@example.com", groups=["support"])
        browsers = [standard.sign_in(account), standard.sign_in(replace(account, is_verified=False))]
        fleet.owner.send("DELETE", "sign-ins?name=liz@example.com")
        assert [browser.is_signed_in for browser in browsers] == [False, False]

    def test_a_tokens_sign_in_ends_and_the_token_stays(self, fleet: Fleet) -> None:
        token = add_token(fleet.owner, "pager", "developer", "acme")
        browser = Person.with_token(fleet.flightdeck, token)
        fleet.owner.send("DELETE", "sign-ins?name=token:pager")
        assert not browser.is_signed_in
        assert fleet.flightdeck.admin(token).attempt("GET", "workspaces").status_code == 200

    @pytest.mark.parametrize("query", ["", "?name="])
    def test_ending_needs_a_name(self, fleet: Fleet, standard: SignOn, query: str) -> None:
        browser = standard.sign_in(SAM)
        assert fleet.owner.attempt("DELETE", f"sign-ins{query}").is_client_error
        assert browser.is_signed_in

    def test_only_an_owner_sees_or_ends_them(self, fleet: Fleet, standard: SignOn) -> None:
        browser = standard.sign_in(Account("max@example.com", groups=["support"]))
        [listed] = sign_ins(fleet.owner, "user:max@example.com")
        policy_admin = fleet.flightdeck.admin(add_token(fleet.owner, "policies", "policy-admin"))
        for someone in (policy_admin, browser):
            assert someone.attempt("GET", "sign-ins").status_code == 403
            assert someone.attempt("DELETE", f"sign-ins/{listed['id']}").status_code == 403
            assert someone.attempt("DELETE", "sign-ins?name=user:max@example.com").status_code == 403
        assert browser.is_signed_in
