"""Random valid models, and the campaign that checks them. docs/testing.md describes both."""
