"""Tests with Schemathesis that the admin API answers as its own OpenAPI description says."""
