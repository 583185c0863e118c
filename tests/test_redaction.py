"""No message, log record or report contains the credentials of a URL."""

import json
import logging
import pickle
from pathlib import Path

import pytest
from support.files import read_directory, write_file
from support.images import create_image

import recordio
from recordio import DataError, UsageError
from recordio.cli import run_command
from recordio.storage.paths import redact_url

HOST = "127.0.0.1:1"
SECRET_URLS = {
    f"https://user:SECRET@{HOST}/a": f"https://{HOST}/a",
    f"https://SECRET@{HOST}/a": f"https://{HOST}/a",
    f"https://user:ab/SECRET@{HOST}/a": f"https://{HOST}/a",
    f"https://user:12/SECRET@{HOST}/a": f"https://{HOST}/a",
    f"https://user:a@b/c#d?SECRET@{HOST}/a": f"https://{HOST}/a",
    f"https://me@example.com:SECRET@{HOST}/a@4.tfrecord": f"https://{HOST}/a@4.tfrecord",
    f"https://user:SECRET@{HOST}/a?user=a@SECRET": f"https://{HOST}/a",
    f"HTTPS://{HOST}/a?SECRET": f"HTTPS://{HOST}/a",
    f"https://{HOST}/a#access_token=SECRET": f"https://{HOST}/a",
    f"htps://{HOST}/a?sig=SECRET": f"htps://{HOST}/a",
    f"https:/user:SECRET@{HOST}/a": f"https:/{HOST}/a",
    f"simplecache::https://user:SECRET@{HOST}/a": f"simplecache::https://{HOST}/a",
    f"zip://a::https://user:SECRET@{HOST}/b": f"zip://a::https://{HOST}/b",
    "s3://id:ab/SECRET@bucket/a": "s3://bucket/a",
    "abfss://container@account/a?sv=1&sig=SECRET": "abfss://container@account/a",
}


@pytest.mark.parametrize("url", SECRET_URLS)
def test_credentials_are_removed(url):
    expected = SECRET_URLS[url]
    assert redact_url(url) == expected
    error = UsageError(f"Can't read {url}. Or {url!r}.")
    assert str(error) == f"Can't read {expected}. Or {expected!r}."


@pytest.mark.parametrize(
    "path",
    [
        "abfss://container@account.dfs.core.windows.net/a",
        "s3://bucket/part-?/split=train/a@4",
        "s3://arn:aws:s3:us-east-1:1:accesspoint/name/a@b",
        "hf://datasets/team/data@main/a",
        "hdfs://namenode:8020/a@4",
        "http://127.0.0.1:8000/data@v1/a",
        "http://[::1]:8000/a",
        "C:/me@home/a",
        "me@home/a?b=1",
    ],
)
def test_path_without_credentials_is_unchanged(path):
    assert redact_url(path) == path
    assert str(UsageError(f"Can't read {path}.")) == f"Can't read {path}."


@pytest.mark.parametrize("text", ["'https://user:SECRET", "a.tfrecord?sv=1&sig=SECRET"])
def test_partial_url_is_redacted(text):
    assert "SECRET" not in str(UsageError(text))


@pytest.mark.parametrize(
    "source",
    [
        f"simplecache::http://user:SECRET@{HOST}/a.tfrecord",
        f"htps://{HOST}/a.tfrecord?sig=SECRET",
        f" http://{HOST}/a.tfrecord?sig=SECRET",
        Path(f"http://user:SECRET@{HOST}/a.tfrecord"),
    ],
    ids=["chained", "misspelled", "indented", "pathlib"],
)
def test_error_for_unusual_url_is_redacted(source):
    with pytest.raises(recordio.Error) as error_info:
        recordio.count(source)
    assert "SECRET" not in repr(error_info.value)


def test_data_error_attributes_are_redacted():
    url = f"https://user:SECRET@{HOST}/a"
    assert b"SECRET" not in pickle.dumps(DataError(url, url))


def test_log_record_is_redacted(caplog):
    logging.getLogger("recordio").warning("Skipped %s.", f"https://{HOST}/a?sig=SECRET")
    assert caplog.messages == [f"Skipped https://{HOST}/a."]


def test_usage_error_of_command_is_redacted(capsys):
    assert run_command(["head", "a", "-n", f"https://user:SECRET@{HOST}/a"]) == 2
    assert "SECRET" not in capsys.readouterr().err


@pytest.fixture
def label_file(tmp_path):
    for index, name in enumerate("ab"):
        write_file(tmp_path / f"images/{name}.jpg", create_image(index))
    rows = f"file,label\na.jpg,cat\nb.jpg,dog\nhttps://user:SECRET@{HOST}/c.jpg?sig=SECRET,dog\n"
    return write_file(tmp_path / "labels.csv", rows)


def test_error_for_label_cell_is_redacted(tmp_path, label_file):
    with pytest.raises(DataError, match="c.jpg") as error_info:
        recordio.convert_images(tmp_path / "images", tmp_path / "out", labels=label_file)
    assert "SECRET" not in str(error_info.value)


def test_report_and_manifest_of_label_cell_are_redacted(tmp_path, label_file):
    report = recordio.convert_images(
        tmp_path / "images", tmp_path / "out", labels=label_file, skip_bad=True
    )
    assert len(report["skipped"]) == 1
    assert "SECRET" not in json.dumps(report)
    assert b"SECRET" not in b"".join(read_directory(tmp_path / "out").values())
