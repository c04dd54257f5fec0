"""Prometheus series, turned into vendor-neutral signals."""
