"""Reads a metrics server, as Prometheus would."""

import urllib.request


def text_at(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as reply:
        return reply.read().decode()


def scrape(url):
    """Values by name, and then by source and the value of any other label."""
    from prometheus_client.parser import text_string_to_metric_families

    found = {}
    for family in text_string_to_metric_families(text_at(url)):
        for name, labels, value, *_ in family.samples:
            key, values = (labels.pop("source", None), *labels.values()), found.setdefault(name, {})
            assert key not in values
            values[key] = value
    return found
