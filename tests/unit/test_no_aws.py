"""Tests cannot reach AWS, even where one forgets its stand-in."""

from urllib.parse import urlsplit

import boto3
import pytest


@pytest.mark.parametrize("service", ["s3", "sts", "iam", "sagemaker-runtime", "codeartifact"])
def test_a_client_has_a_loopback_endpoint_and_dummy_credentials(service):
    session = boto3.Session()
    assert urlsplit(session.client(service).meta.endpoint_url).hostname == "127.0.0.1"
    assert session.get_credentials().secret_key == "testing"
