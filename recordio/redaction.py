"""Removes URL credentials from text. It is applied to every exception message and log record."""

import functools
import logging
import re

# `pathlib` turns "://" into ":/", or into ":\" on Windows. A scheme is longer than a drive letter.
_URL_PATTERN = r"(?P<scheme>[a-z][a-z0-9+.-]{{1,31}})(?P<separator>:[/\\]+)(?P<rest>{})"
_URL_IN_TEXT = re.compile(_URL_PATTERN.format(r"\S*?(?=[.,:;)\]'\"]*(?:\s|$))"), re.I)
_URL_IN_PATH = re.compile(_URL_PATTERN.format(".*"), re.I | re.S)
# A URL that starts with a host and a port has no credentials, even if its path contains "@".
_HOST_AND_PORT = re.compile(r"(\[[^@]*?\](:\d+)?|([\w-]+\.[\w.-]+|localhost):\d+)([/\\?#]|$)", re.I)
# A password may contain any character. The "@4" of `name@4.tfrecord` is a shard count.
_USER_AND_PASSWORD = re.compile(
    r"(?!arn:)[^/\\?#:]*:(?:(?!\?[\w-]+=).)*@(?!\d+(\.[a-z][^/]*)?(\?|$))", re.I | re.S
)
# A message may truncate a URL before its "@". An S3 access point starts with "arn:".
_TRUNCATED_PASSWORD = re.compile(r"(?!arn:)[^/\\?#:@\[]+:(?!\d+([/\\?#]|$))[^/\\].*", re.S)
# A user name or a token, without a password.
_TOKEN = re.compile(r"[^/\\?#]*@")
_CONTAINER_SCHEMES = ("abfs", "abfss", "az", "wasb", "wasbs")  # container@account
# Outside HTTP, a "?" with no parameter after it is a wildcard.
_QUERY = re.compile(r"[?#][\w%.&-]+=.*", re.S)
# A query with a secret parameter, after a file name that has no scheme.
_SIGNED_FILE_NAME = re.compile(
    r"\?(?=(?:[^\s?]*&)?[\w-]*(?:sig|signature|token|key|credential|password|secret)=)[^\s'\"]*",
    re.I,
)


def redact_text(text: str) -> str:
    """Remove the user name, password and query of each URL in `text`."""
    return _SIGNED_FILE_NAME.sub("", _redact_urls(_URL_IN_TEXT, text))


def redact_path(path: str) -> str:
    """Remove the credentials from a single path or URL, whose password may contain spaces."""
    return _redact_urls(_URL_IN_PATH, path)


def _redact_urls(pattern: re.Pattern[str], text: str) -> str:
    if ":/" not in text and ":\\" not in text:
        return text
    return pattern.sub(functools.partial(_redact_url, pattern), text)


def _redact_url(pattern: re.Pattern[str], match: re.Match[str]) -> str:
    """Return the URL that `pattern` matched, without its credentials."""
    scheme, rest = match["scheme"].lower(), match["rest"]
    # In a chained URL such as `zip://a::https://b`, or in a list, each URL has its own credentials.
    rest, *next_urls = re.split(r"(?=(?:::|[,;|'\"])[a-z][a-z0-9+.-]+:[/\\])", rest, flags=re.I)
    if not _HOST_AND_PORT.match(rest):
        if credentials := _USER_AND_PASSWORD.match(rest):
            rest = rest[credentials.end() :]
        elif pattern is _URL_IN_TEXT and _TRUNCATED_PASSWORD.match(rest):
            rest = "***"
        elif scheme not in _CONTAINER_SCHEMES and (credentials := _TOKEN.match(rest)):
            rest = rest[credentials.end() :]
    if scheme in ("http", "https"):
        rest = rest.partition("?")[0]
    rest = _QUERY.sub("", rest)
    redacted_urls = (_redact_urls(pattern, url) for url in next_urls)
    return "".join((match["scheme"], match["separator"], rest, *redacted_urls))


def _redact_log_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact_text(record.getMessage()), ()
    return True


logging.getLogger("recordio").addFilter(_redact_log_record)
