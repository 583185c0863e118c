"""Code outside a stage's module uses only the `Stage` interface, whose defaults are safe."""

import ast
import importlib
import inspect
from dataclasses import dataclass

import pytest
from support.datasets import create_range
from support.paths import ROOT

from recordio import UsageError
from recordio.pipeline.core.stage import Stage

# Methods whose result names a stage. Comparing one is equivalent to a type check.
NAMING_METHODS = {"describe", "describe_for_repr", "get_registry_key"}


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def list_subclasses(base):
    return [cls for child in base.__subclasses__() for cls in (child, *list_subclasses(child))]


def list_checked_class_names(node):
    """Return the names of the classes that `node` tests a value against."""
    match node:
        case ast.Call(func=ast.Name("isinstance" | "issubclass"), args=[_, classes]):
            expressions = [classes]
        case ast.Compare(left=ast.Call(func=ast.Name("type"))):
            expressions = node.comparators
        case ast.MatchClass():
            expressions = [node.cls]
        case _:
            return []
    parts = [part for expression in expressions for part in ast.walk(expression)]
    return [getattr(part, "id", None) or getattr(part, "attr", None) for part in parts]


@pytest.fixture(scope="module")
def syntax_nodes():
    """The module name and each syntax node of every source file."""
    return [
        (get_module_name(path), node)
        for path in (ROOT / "recordio").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    ]


def test_only_its_own_module_checks_for_a_concrete_stage(syntax_nodes):
    for path in (ROOT / "recordio/pipeline").rglob("[!_]*.py"):
        importlib.import_module(get_module_name(path))
    stage_modules = {
        cls.__name__: cls.__module__
        for cls in list_subclasses(Stage)
        if cls.__module__.startswith("recordio.") and not inspect.isabstract(cls)
    }
    assert {"Batch", "Distribute", "Filter"} <= stage_modules.keys()
    violations = [
        f"{module_name}:{node.lineno}: {class_name}"
        for module_name, node in syntax_nodes
        for class_name in list_checked_class_names(node)
        if stage_modules.get(class_name, module_name) != module_name
    ]
    assert violations == []


def test_no_pipeline_module_compares_the_name_of_a_stage(syntax_nodes):
    violations = [
        f"{module_name}:{node.lineno}"
        for module_name, node in syntax_nodes
        if module_name.startswith("recordio.pipeline.") and isinstance(node, ast.Compare)
        for operand in (node.left, *node.comparators)
        if getattr(getattr(operand, "func", operand), "attr", None) in NAMING_METHODS
    ]
    assert violations == []


@dataclass(frozen=True, eq=False)
class SwapPairs(Stage):
    """A stage that overrides only the abstract methods."""

    parent: Stage

    def plan(self, context, epoch_key, positions, read_options):
        return self.parent.plan(context, epoch_key, positions ^ 1, read_options)

    def describe(self):
        return "swap_pairs()"


def swap_pairs(dataset):
    return dataset._with_root(SwapPairs(dataset._root))


def test_new_stage_is_not_run_on_segments():
    dataset = swap_pairs(create_range(10).filter(lambda record: record["i"] < 6).repeat())
    elements = dataset.distribute(1, 2).take(4)
    assert [element["i"] for element in elements] == [0, 2, 4, 0]


@pytest.mark.parametrize("method_name", ["shuffle", "shuffle_shards", "cache", "unbatch"])
def test_no_transformation_moves_before_a_new_stage(method_name):
    dataset = swap_pairs(create_range(8).distribute(0, 2))
    with pytest.raises(UsageError, match=method_name):
        getattr(dataset, method_name)()


def test_new_stage_after_distribute_resumes_only_with_the_same_world_size():
    def iterate_rank(world_size):
        return iter(swap_pairs(create_range(12).distribute(0, world_size)))

    iterator = iterate_rank(2)
    next(iterator)
    state = iterator.state_dict()
    assert [element["i"] for element in iterate_rank(2).load_state_dict(state)] == [0, 6, 4, 10, 8]
    with pytest.raises(UsageError, match="swap_pairs.*world size"):
        iterate_rank(3).load_state_dict(state)
