"""Tests of the Helm chart, the Compose file, the image's context, the alert rules and the dashboard."""
