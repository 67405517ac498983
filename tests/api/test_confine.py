"""No URL but the mock's is left in a body. Nothing here is sent anywhere."""

import pytest

from .confine import confine

MOCK = "http://127.0.0.1:1/mock"
OTHER = "https://other.invalid/"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"id": "a", "url": OTHER}, {"id": "a", "url": MOCK}),
        ({"issuer": "anything", "jwks-url": None}, {"issuer": MOCK, "jwks-url": MOCK}),
        ({"workspaces": [{"agents": [{"url": "a"}]}]}, {"workspaces": [{"agents": [{"url": MOCK}]}]}),
        ({"format": "pagerduty"}, {"format": "pagerduty", "url": MOCK}),
        ({"format": "pagerduty", "url": None}, {"format": "pagerduty", "url": MOCK}),
        ({"format": {"pagerduty": None}}, {"format": "pagerduty", "url": MOCK}),
        ({"format": "OpsGenie"}, {"format": "opsgenie", "url": MOCK}),
        ({"auth": {"token-url": "a"}}, {"auth": {"token-url": MOCK}}),
        ({"new-field": OTHER}, {"new-field": MOCK}),
        (["a", "ht\ttp:other.invalid", "pagerduty"], ["a", MOCK, MOCK]),
        (["a", {"pagerduty": None}], [MOCK]),
        (f"url: {OTHER}", MOCK),
        (b"format: pagerduty", MOCK.encode()),
    ],
)
def test_every_url_becomes_the_mock(body: object, expected: object) -> None:
    assert confine(body, MOCK) == expected


def test_other_data_stays_as_it_was_generated() -> None:
    body = {"id": "\0", "format": "json", "issuers": [], "events": [1.5, None, True]}
    assert confine(body, MOCK) == body


def test_a_body_of_an_unknown_kind_is_not_let_through() -> None:
    with pytest.raises(TypeError):
        confine(object(), MOCK)
