"""libFuzzer targets for every reader of files. docs/testing.md describes them."""
