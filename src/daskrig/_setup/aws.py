"""Find the driver's AWS credentials, as variables for its workers."""

import gc
import os
import sys
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from daskrig._errors import ConfigError
from daskrig._setup.actions import SetVariables
from daskrig._setup.context import StepContext
from daskrig._spec.steps import Aws

_MOST_SECONDS = 5.0  # between two looks at temporary credentials
_KEYS = {
    "access_key": "AWS_ACCESS_KEY_ID",
    "secret_key": "AWS_SECRET_ACCESS_KEY",
    "token": "AWS_SESSION_TOKEN",
}


class SetAwsVariables(SetVariables):
    """botocore reads keys with no expiry only once, so clients that a worker keeps are told.

    An invented expiry would do that too, but would end each subprocess that outlasts it.
    """

    def apply(self, context: StepContext) -> None:
        old = _keys_in_use()
        super().apply(context)
        new = _keys_in_use()
        if (module := sys.modules.get("botocore.credentials")) and new != old:
            for each in gc.get_objects():
                if issubclass(type(each), module.Credentials) and old.items() <= vars(each).items():
                    vars(each).update(new)


def _keys_in_use() -> dict[str, str | None]:
    return {name: os.environ.get(variable) for name, variable in _KEYS.items()}


class AwsLogin:
    def __init__(self, step: Aws) -> None:
        if step.file and not os.path.isfile(step.file):
            raise ConfigError(
                f"`Aws` can't find its credentials file, {step.file}. Correct `file`."
            )
        self._step = step
        self._session: Any = None
        self._stamps: list[int] = []
        self._values: dict[str, str | None] = {}
        self._due = 0.0
        self._problem = ""

    def read(self) -> SetAwsVariables:
        """The current values. botocore renews temporary credentials as their end comes near."""
        try:
            import botocore.exceptions as errors
        except ImportError:
            raise ConfigError(
                "`Aws` needs botocore. Install daskrig's `aws` extra, or `pip install botocore`."
            ) from None
        try:
            if self._session is None or self._file_stamps() != self._stamps:
                self._open_session()
            if time.time() >= self._due:
                self._values = self._resolve()
                self._problem = ""
        except errors.ConfigParseError as error:  # its cause quotes the file
            raise ConfigError(f"{error}. It needs a `[default]` or other profile.") from None
        except ConfigError:
            raise
        except (errors.BotoCoreError, errors.ClientError, RuntimeError, ValueError) as error:
            self._due = time.time() + _MOST_SECONDS
            self._problem = str(error)
        if self._problem:  # It stands until the next look.
            raise ConfigError(
                f"`Aws` can't get credentials: {self._problem}\n"
                "  Check the profile, or log in again."
            )
        return SetAwsVariables(self._values)

    def _open_session(self) -> None:
        import botocore.session

        step = self._step
        before = self._session and self._session.get_credentials()
        # Naming a profile makes botocore pass over the variables. Under `debug` they are ours.
        by_profile = step.file or (before and before.method != "env")
        usual = os.environ.get("AWS_DEFAULT_PROFILE") or os.environ.get("AWS_PROFILE") or "default"
        session = botocore.session.Session(profile=step.profile)
        if step.file:
            session.set_config_variable("credentials_file", step.file)
        if by_profile and not step.profile and usual in session.available_profiles:
            session.set_config_variable("profile", usual)
        elif step.file and not step.profile:
            raise ConfigError(
                f"{step.file} has no profile `{usual}`. Give `Aws` one of its own as `profile`."
            )
        self._session = session
        self._due = 0.0
        self._stamps = self._file_stamps()

    def _file_stamps(self) -> list[int]:
        """Login tools rewrite these files."""
        stamps = []
        for name in ("credentials_file", "config_file"):
            with suppress(OSError):
                path = os.path.expanduser(self._session.get_config_variable(name))
                stamps.append(os.stat(path).st_mtime_ns)
        return stamps

    def _resolve(self) -> dict[str, str | None]:
        step = self._step
        session = self._session
        if (credentials := session.get_credentials()) is None:
            raise ConfigError(
                "`Aws` found no credentials. Run `aws configure`, set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or give it a `profile` or a `file`."
            )
        keys = credentials.get_frozen_credentials()
        expiry = getattr(credentials, "_expiry_time", None)  # botocore has no public name for it
        left = expiry.timestamp() - time.time() if expiry else float("inf")
        self._due = time.time() + min(_MOST_SECONDS, left / 4)
        values = {
            **{variable: getattr(keys, name) or None for name, variable in _KEYS.items()},
            # With this, a client that a worker keeps reads the variables again before they expire.
            "AWS_CREDENTIAL_EXPIRATION": expiry.isoformat() if expiry else None,
            "AWS_SECURITY_TOKEN": None,
            "AWS_PROFILE": None,
            "AWS_DEFAULT_PROFILE": None,
        }
        region = step.region or os.environ.get("AWS_REGION")
        if region := region or session.get_config_variable("region"):
            values |= {"AWS_REGION": region, "AWS_DEFAULT_REGION": region}
        endpoint = step.endpoint or os.environ.get("AWS_ENDPOINT_URL")
        if endpoint := endpoint or session.get_scoped_config().get("endpoint_url"):
            values["AWS_ENDPOINT_URL"] = endpoint
        if endpoint := step.endpoint or os.environ.get("AWS_ENDPOINT_URL_S3") or endpoint:
            url = urlsplit(endpoint)
            values |= {
                "AWS_ENDPOINT_URL_S3": endpoint,
                # GDAL's names.
                "AWS_S3_ENDPOINT": url.netloc + url.path.rstrip("/"),
                "AWS_HTTPS": "YES" if url.scheme == "https" else "NO",
                "AWS_VIRTUAL_HOSTING": "FALSE",
            }
        return values
