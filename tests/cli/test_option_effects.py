"""Every option of every command either changes the result or is a usage error."""

import json
import shlex
import shutil
from typing import NamedTuple

import click
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from support.files import read_directory, write_file
from support.frames import FRAMES, flip_bit
from support.images import create_image
from support.shards import write_records

import recordio
from recordio import cli
from recordio.concurrency import task_runner, thread_pool

VOC_ANNOTATION = """<annotation><filename>a.jpg</filename><object><name>cat</name><bndbox>
<xmin>1</xmin><ymin>2</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></object></annotation>"""
COCO_ANNOTATIONS = {
    "images": [{"id": 1, "file_name": "a.jpg"}],
    "categories": [{"id": 1, "name": "cat"}],
    "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 9, 9]}],
}
TEXT_FILES = {
    "labels.csv": "file,label,age,note\na.jpg,cat,-999,x\nb.jpg,dog,3,-999\n",
    "labels.jsonl": '{"file": "a.jpg", "label": "cat"}\n',
    "pairs.csv": "left,right,label\na.jpg,b.jpg,cat\nb.jpg,a.jpg,dog\n",
    "colons.csv": "file:label\na.jpg:cat\nb.jpg:dog\n",
    "tags.csv": "file,label\na.jpg,cat+dog\nb.jpg,dog\n",
    "flags.csv": "file,cat,dog\na.jpg,1,-1\nb.jpg,0,1\n",
    "numbers.csv": "file,label\na.jpg,1.234\nb.jpg,7.125\n",
    "list.txt": "a.jpg cat\nb.jpg dog\n",
    "names.txt": "a.jpg\nb.jpg\n",
    "boxes.csv": "file,class,kind,x,y,w,h\na.jpg,cat,pet,1,2,9,9\n",
    "classes.txt": "dog\ncat\n",
    "coco.json": json.dumps(COCO_ANNOTATIONS),
    "voc/a.xml": VOC_ANNOTATION,
    "captions/a.txt": "A cat",
    "captions/b.txt": "A dog",
    "rows.jsonl": '{"x": -999, "y": {"z": -999.0}}\n{"x": 1, "y": {"z": 0.5}}\n',
}


class Case(NamedTuple):
    """`command_line` succeeds with `option`, and without it exits with `baseline_status`."""

    command_line: str
    option: str
    baseline_status: int = 0


class Effects(NamedTuple):
    """Everything that a command's run can change."""

    exit_status: int
    output: str
    files: dict[str, bytes]
    executors: set[int | str]  # the requested thread counts, and "ray"


CONVERT = "convert photos out"
RESHARD = "reshard shards out/x"
IMPORT = "import numbers.csv out/x"
CONVERT_WITH_LABELS = "convert flat out --labels"
# The arguments of the commands that read shards, where {} is the source.
SHARD_COMMANDS = {
    "validate": "validate {}",
    "count": "count {}",
    "head": "head {}",
    "inspect": "inspect {}",
    "view": "view {}",
    "extract": "extract {} out",
    "index": "index {}",
    "reshard": "reshard {} out/x",
    "repair": "repair {} out",
    "export": "export {} out.parquet",
}
ALL_COMMANDS = {name: line.format("shards") for name, line in SHARD_COMMANDS.items()}
ALL_COMMANDS |= {"convert": CONVERT, "import": IMPORT}
CASES = [
    *(Case(line, "--json") for line in ALL_COMMANDS.values()),
    *(
        Case(line, "--threads 3")
        for name, line in ALL_COMMANDS.items()
        if name not in ("head", "view", "import")
    ),
    *(Case(ALL_COMMANDS[name], "--ray") for name in ("convert", "validate", "index", "reshard")),
    *(
        Case(line.format("shards"), "--split train[:3]")
        for line in SHARD_COMMANDS.values()
        if not line.startswith(("index", "repair"))
    ),
    Case("index splits", "--split val"),
    Case("repair splits out", "--split val"),
    *(
        Case(SHARD_COMMANDS[name].format("partial"), "--allow-partial", int(name != "inspect"))
        for name in ("validate", "count", "inspect", "extract", "index", "reshard", "export")
    ),
    *(
        Case(f"{name} shards", "--output out", 2)
        for name in ("extract", "reshard", "repair", "export")
    ),
    Case("convert photos", "--output out", 2),
    Case("import numbers.csv", "--output out", 2),
    Case("view shards", "--output out.png"),
    Case("inspect shards", "--output out.html"),
    Case("convert photos shards", "--overwrite", 2),
    Case("inspect shards --html old/a.html", "--overwrite", 2),
    Case("view shards old/a.png", "--overwrite", 2),
    Case("extract shards -o old", "--overwrite", 2),
    Case("index old/a.tfrecord --dali", "--overwrite", 2),
    Case("reshard splits/val* shards/train.tfrecord", "--overwrite", 2),
    Case("repair images.tfrecord old/a.tfrecord", "--overwrite", 2),
    Case("export shards old/a.parquet", "--overwrite", 2),
    Case("import numbers.csv shards/train.tfrecord", "--overwrite", 2),
    *(Case(line, "--shards 2") for line in (CONVERT, RESHARD, IMPORT)),
    *(Case(line, "--compression gzip") for line in (CONVERT, RESHARD, IMPORT)),
    *(Case(line, "--max-bytes 10") for line in (RESHARD, IMPORT)),
    Case("convert flat out", "--labels labels.csv"),
    Case(f"{CONVERT_WITH_LABELS} pairs.csv", "--image-column right", 2),
    Case(f"{CONVERT_WITH_LABELS} labels.csv", "--label-column age"),
    Case(f"{CONVERT_WITH_LABELS} tags.csv", "--label-separator +"),
    Case(f"{CONVERT_WITH_LABELS} labels.csv", "--label-type text"),
    Case(f"{CONVERT_WITH_LABELS} labels.csv", "--no-label"),
    Case(f"{CONVERT_WITH_LABELS} labels.csv", "--missing -999"),
    Case(f"{CONVERT_WITH_LABELS} labels.csv", "--missing x"),
    Case(f"{CONVERT_WITH_LABELS} flags.csv", "--missing -1"),
    Case(f"{CONVERT_WITH_LABELS} labels.csv", "--text-column age"),
    Case(f"{CONVERT_WITH_LABELS} colons.csv", "--separator :", 1),
    Case(f"{CONVERT_WITH_LABELS} list.txt", "--header-line 1"),
    Case(f"{CONVERT_WITH_LABELS} book.xlsx", "--sheet second", 2),
    Case(f"{CONVERT_WITH_LABELS} numbers.csv", "--decimal ,"),
    Case(f"{CONVERT_WITH_LABELS} coco.json", "--box-format xyxy"),
    Case(f"{CONVERT_WITH_LABELS} boxes.csv --label-column class", "--box-format xywh"),
    Case("convert flat out", "--masks masks"),
    Case(CONVERT, "--no-label"),
    Case(CONVERT, "--classes classes.txt"),
    Case(CONVERT, "--class-depth 2"),
    Case(CONVERT, "--fractions 0.5,0.5"),
    Case(CONVERT, "--layout imagenet"),
    Case(CONVERT, "--raw"),
    Case(CONVERT, "--size 8"),
    Case(CONVERT, "--max-side 8"),
    Case(CONVERT, "--quality 50"),
    Case(CONVERT, "--no-shuffle"),
    Case(CONVERT, "--seed 1"),
    Case(f"{CONVERT} --no-shuffle --fractions 0.5,0.5", "--seed 1"),
    Case(CONVERT, "--dry-run"),
    Case("convert corrupt_images out", "--skip-bad", 1),
    Case("convert photos shards", "--append", 2),
    Case("validate images.tfrecord", "--deep"),
    Case("head shards", "--count 1"),
    Case("view shards", "--count 1"),
    Case("view two_images.tfrecord", "--key thumbnail"),
    Case("extract two_images.tfrecord out", "--key thumbnail"),
    Case("index shards", "--dali"),
    Case(RESHARD, "--max-records 3"),
    Case(RESHARD, "--shuffle"),
    Case(f"{RESHARD} --shuffle", "--seed 1"),
    Case("reshard images.tfrecord out/x", "--dedupe"),
    Case("reshard images.tfrecord out/x --dedupe", "--dedupe-images"),
    Case(IMPORT, "--float32"),
    Case(IMPORT, "--decimal ,"),
    Case("import tags.csv out/x", "--header-line 0"),
    Case(IMPORT, "--missing 1.234"),
    Case(IMPORT, "--text-column label"),
    Case("import colons.csv out/x", "--separator :"),
    Case("import book.xlsx out/x", "--sheet second", 2),
    Case("import rows.jsonl out/x", "--missing -999"),
    Case("import rows.jsonl out/x", "--text-column x"),
    Case("import partitioned out/x", "--missing 2020"),
    Case("import partitioned out/x", "--text-column year"),
]
# These exit with status 1, with or without the option.
FAILING_CASES = [Case("validate corrupt.tfrecord", "--max-problems 1", 1)]

TABLE_OPTIONS = ["--separator ,", "--header-line 0", "--sheet first", "--decimal ,"]
LABEL_TABLE_OPTIONS = [
    *TABLE_OPTIONS,
    "--missing x",
    "--text-column age",
    "--image-column file",
    "--label-column age",
    "--label-separator +",
    "--label-type number",
]
INAPPLICABLE_OPTIONS = {
    RESHARD: ["--seed 3", "--seed 0"],
    "reshard old/a.tfrecord out/x": ["--dedupe-images"],
    "inspect shards": ["--overwrite"],
    IMPORT: ["--sheet first", "--text-column absent"],
    "import book.xlsx out/x --sheet first": ["--separator ,"],
    "import rows.jsonl out/x": [*TABLE_OPTIONS, "--text-column absent"],
    "import rows.parquet out/x": [*TABLE_OPTIONS, "--missing 1", "--text-column x"],
    "import numbers.csv rows.parquet out/x": ["--missing 1"],
    "import partitioned out/x": ["--missing 1", "--text-column x"],
    f"{CONVERT} --no-shuffle": ["--seed 3"],
    "convert photos --dry-run": ["--append", "--overwrite"],
    "convert flat gzip --append": ["--compression none"],
    CONVERT: [*LABEL_TABLE_OPTIONS, "--box-format xyxy"],
    f"{CONVERT_WITH_LABELS} captions": [*LABEL_TABLE_OPTIONS, "--box-format xyxy"],
    f"{CONVERT_WITH_LABELS} coco.json": [*LABEL_TABLE_OPTIONS, "--no-label", "--class-depth 1"],
    f"{CONVERT_WITH_LABELS} voc": [
        *LABEL_TABLE_OPTIONS,
        "--no-label",
        "--class-depth 1",
        "--box-format xywh",
    ],
    f"{CONVERT_WITH_LABELS} labels.csv": [
        "--sheet first",
        "--class-depth 1",
        "--text-column absent",
    ],
    f"{CONVERT_WITH_LABELS} labels.csv --no-label": ["--label-type number", "--label-separator +"],
    f"{CONVERT_WITH_LABELS} labels.csv --label-type text": ["--label-separator +"],
    f"{CONVERT_WITH_LABELS} labels.jsonl": ["--separator ,", "--header-line 1", "--sheet first"],
    f"{CONVERT_WITH_LABELS} book.xlsx --sheet first": ["--separator ,"],
    f"{CONVERT_WITH_LABELS} flags.csv": ["--label-type class", "--label-separator +"],
    f"{CONVERT_WITH_LABELS} names.txt": ["--class-depth 1", "--label-type number"],
    f"{CONVERT_WITH_LABELS} boxes.csv --box-format xywh --label-column class": [
        "--label-column kind",
        "--label-type number",
        "--label-separator +",
        "--class-depth 1",
    ],
}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    for name, text in TEXT_FILES.items():
        write_file(root / name, text)
    for seed in range(8):
        class_name = ("cat", "dog")[seed % 2]
        write_file(root / f"photos/{class_name}/breed{seed % 4}/{seed}.jpg", create_image(seed))
    for seed, stem in enumerate("ab", 10):
        write_file(root / f"flat/{stem}.jpg", create_image(seed))
        write_file(root / f"masks/{stem}.png", create_image(seed, kind="PNG", mode="L"))
    write_file(root / "corrupt_images/a.jpg", create_image())
    write_file(root / "corrupt_images/b.jpg", create_image()[:200])
    write_file(root / "corrupt.tfrecord", flip_bit(flip_bit(FRAMES, 14), 66))
    for name in ("a.html", "a.png", "a.parquet", "a.tfrecord.idx"):
        write_file(root / "old" / name, "previous output")
    write_file(root / "old/a.tfrecord", FRAMES)
    write_records(root / "images.tfrecord", [{"image": create_image(), "i": i} for i in (0, 0, 1)])
    write_records(
        root / "two_images.tfrecord", [{"image": create_image(), "thumbnail": create_image(1)}]
    )
    recordio.convert_images(root / "photos", root / "shards")
    recordio.convert_images(root / "flat", root / "gzip", compression="gzip")
    recordio.convert_images(root / "photos", root / "splits", fractions=[0.5, 0.5])
    recordio.convert_images(root / "photos", root / "partial", shards=3)
    (root / "partial/train.tfrecord-00001-of-00003").unlink()
    (root / "partitioned/year=2020").mkdir(parents=True)
    for name in ("rows.parquet", "partitioned/year=2020/rows.parquet"):
        pyarrow.parquet.write_table(pa.table({"x": [1, 2]}), root / name)
    workbook = openpyxl.Workbook()
    for title in ("first", "second"):
        sheet = workbook.create_sheet(title)
        sheet.append(["file", "label"])
        sheet.append(["a.jpg", title])
    workbook.save(root / "book.xlsx")
    return root


@pytest.fixture
def observe_command(input_directory, tmp_path, monkeypatch, capsys):
    """Return a function that runs a command on a copy of the inputs and returns its `Effects`."""
    executors = set()

    def record_thread_count(name, thread_count, minimum):
        """Replaces the validation in `resolve_thread_count`, which sizes every thread pool."""
        executors.add(thread_count)
        return thread_count

    def run_without_ray(function, tasks, weights, update_progress, *_):
        executors.add("ray")
        return task_runner._run_on_threads(function, tasks, weights, update_progress, 1)

    monkeypatch.setattr(thread_pool, "validate_integer", record_thread_count)
    monkeypatch.setattr(task_runner, "_run_on_ray", run_without_ray)

    def run_command(command_line):
        directory = tmp_path / "work"
        monkeypatch.chdir(tmp_path)
        shutil.rmtree(directory, ignore_errors=True)
        monkeypatch.chdir(shutil.copytree(input_directory, directory))
        executors.clear()
        exit_status = cli.run_command(shlex.split(command_line))
        output = "".join(capsys.readouterr())
        return Effects(exit_status, output, read_directory(directory), set(executors))

    return run_command


@pytest.mark.parametrize("command_name", cli.cli.commands)
def test_every_option_has_a_case(command_name):
    tested_flags = {
        case.option.split()[0]
        for case in CASES + FAILING_CASES
        if case.command_line.split()[0] == command_name
    }
    untested_options = [
        option.name
        for option in cli.cli.commands[command_name].params
        if isinstance(option, click.Option)
        and tested_flags.isdisjoint(option.opts + option.secondary_opts)
    ]
    assert untested_options == []


@pytest.mark.parametrize("case", CASES + FAILING_CASES, ids=lambda case: " ".join(case[:2]))
def test_option_changes_the_result(observe_command, case):
    baseline = observe_command(case.command_line)
    result = observe_command(f"{case.command_line} {case.option}")
    assert baseline.exit_status == case.baseline_status, baseline.output
    assert result.exit_status == int(case in FAILING_CASES), result.output
    assert result != baseline


@pytest.mark.parametrize("command_line", ALL_COMMANDS.values())
def test_result_is_repeatable_without_an_option(observe_command, command_line):
    """Otherwise `test_option_changes_the_result` would pass for any option."""
    assert observe_command(command_line) == observe_command(command_line)


@pytest.mark.parametrize(
    ("command_line", "option"),
    [(line, option) for line, options in INAPPLICABLE_OPTIONS.items() for option in options],
)
def test_inapplicable_option_is_a_usage_error(observe_command, command_line, option):
    result = observe_command(f"{command_line} {option}")
    assert result.exit_status == 2
    assert option in result.output


def test_python_error_names_the_parameter_and_value(input_directory, tmp_path):
    with pytest.raises(recordio.UsageError, match="seed=3 has no effect without shuffle=True"):
        recordio.reshard(input_directory / "shards", tmp_path / "x", seed=3)


def test_from_images_rejects_an_inapplicable_option(input_directory):
    with pytest.raises(recordio.UsageError, match="box_format='xywh' has no effect"):
        recordio.Dataset.from_images(
            input_directory / "flat", labels=input_directory / "voc", box_format="xywh"
        )


def test_missing_must_be_text(input_directory, tmp_path):
    with pytest.raises(recordio.UsageError, match="missing must .*-999"):
        recordio.import_table(input_directory / "labels.csv", tmp_path / "x", missing=-999)


def test_decimal_comma_does_not_change_numeric_labels(input_directory):
    rows = [{"file": "a.jpg", "label": 1.125}, {"file": "b.jpg", "label": "2,5"}]
    dataset = recordio.Dataset.from_images(input_directory / "flat", labels=rows, decimal=",")
    assert [record["label"] for record in dataset] == [1.125, 2.5]
