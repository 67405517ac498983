"""Stand-ins for the vendors that receive webhooks.

They are stricter than the vendors: they refuse unknown fields, and anything that a vendor would cut short.
"""
