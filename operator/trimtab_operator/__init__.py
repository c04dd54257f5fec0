"""The Trimtab operator and command line. Nothing in this package is a public API."""
