import os

import pytest
from waiting import until

import daskrig
from daskrig import Aws, Preload


@pytest.mark.slow
def test_a_client_that_a_worker_keeps_signs_with_renewed_keys_that_have_no_expiry(
    tmp_path, monkeypatch
):
    def issue(name):
        (tmp_path / "new").write_text(
            f"[default]\naws_access_key_id = {name}\naws_secret_access_key = s\n"
            f"aws_session_token = token-{name}\n"
        )
        (tmp_path / "new").replace(tmp_path / "keys")

    def connect():
        import botocore.session

        return botocore.session.Session().create_client("s3")

    def sign():  # which sends nothing
        place = {"Bucket": "survey", "Key": "k"}
        return daskrig.preloaded("s3").generate_presigned_url("get_object", place)

    for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setattr("daskrig._setup.driver._LOOK_SECONDS", 0.02)
    issue("first")
    aws = Aws(file=tmp_path / "keys", region="us-east-1", endpoint="http://127.0.0.1:9")
    with daskrig.Cluster(workers=1, setup=[aws, Preload("s3", connect)], progress=False) as cluster:
        assert "token-first" in cluster.submit(sign).result()
        issue("second")
        until(lambda: cluster.submit(sign).result().count("second") == 2)
