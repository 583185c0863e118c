"""Stopping, resuming, validating and combining loaders in Lightning, on one process."""

import copy
import itertools
import json
import pickle

import lightning
import pytest
import torch
from lightning_runs import (
    HookCheckpointSaver,
    RecordingModule,
    ValidatingModule,
    build_constant_pipeline,
    build_packed_pipeline,
    create_trainer,
    read_epochs,
    wrap_in_pytorch_loader,
)
from support.paths import ROOT
from support.processes import run_python

from recordio import UsageError
from recordio.torch import DataLoader, IterableDataset
from recordio.torch.lightning import create_callback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

PACKED_EPOCH_ENDS = [7, 13, 21]
GOLDEN_CHECKPOINTS = json.loads((ROOT / "tests/golden/v1/lightning.json").read_text())


def wrap_in_pytorch_worker(dataset):
    return wrap_in_pytorch_loader(dataset, worker_count=1)


WRAPPERS = [DataLoader, wrap_in_pytorch_loader, wrap_in_pytorch_worker]


def read_batches(pipeline, epoch_count, max_batch_count=None):
    return sum(read_epochs(pipeline, epoch_count, max_batch_count), [])


def create_constant_loader():
    return DataLoader(build_constant_pipeline())


def create_packed_loader():
    return DataLoader(build_packed_pipeline())


def fit_module(create_loader, *callbacks, checkpoint_path=None, validation_loader=None, **options):
    module_class = RecordingModule if validation_loader is None else ValidatingModule
    module = module_class(create_loader)
    trainer = create_trainer(*callbacks, **options)
    trainer.fit(module, val_dataloaders=validation_loader, ckpt_path=checkpoint_path)
    return module


def fit_and_validate(create_loader, *callbacks, **options):
    validation_loader = DataLoader(build_constant_pipeline(4))
    return fit_module(create_loader, *callbacks, validation_loader=validation_loader, **options)


@pytest.fixture
def fit_and_save(tmp_path):
    """A function that fits, and returns the batches and the path of the default checkpoint."""

    def run_fit(create_loader, **options):
        module = fit_module(
            create_loader, enable_checkpointing=True, default_root_dir=tmp_path, **options
        )
        return module.batches, module.trainer.checkpoint_callback.best_model_path

    return run_fit


# Epochs


@pytest.mark.parametrize("wrap_pipeline", WRAPPERS)
def test_reloaded_loader_continues_the_epochs(fit_and_save, wrap_pipeline):
    def create_loader():
        return wrap_pipeline(build_packed_pipeline())

    options = {"reload_dataloaders_every_n_epochs": 1}
    initial_batches, path = fit_and_save(create_loader, max_epochs=2, **options)
    resumed_batches = fit_module(
        create_loader, checkpoint_path=path, max_epochs=4, **options
    ).batches
    assert initial_batches + resumed_batches == read_batches(build_packed_pipeline(), 4)


@pytest.mark.parametrize("wrap_pipeline", WRAPPERS)
def test_second_fit_has_a_new_order(wrap_pipeline):
    loader = wrap_pipeline(build_constant_pipeline())
    batches = [
        batch for _ in range(2) for batch in fit_module(lambda: loader, max_epochs=1).batches
    ]
    assert batches == read_batches(build_constant_pipeline(), 2)


@pytest.mark.parametrize("wrap_pipeline", WRAPPERS)
def test_cycled_loader_has_a_new_order_in_each_cycle(wrap_pipeline):
    loaders = {
        "long": create_constant_loader(),
        "short": wrap_pipeline(build_constant_pipeline(12)),
    }
    expected = read_batches(build_constant_pipeline(12), 4)
    assert fit_module(lambda: loaders, max_epochs=2).batches == expected


@pytest.mark.parametrize("wrap_pipeline", WRAPPERS)
@pytest.mark.parametrize("max_batch_count", [1, 3])
def test_abandoned_loops_advance_the_epoch_on_one_of_several_ranks(
    monkeypatch, wrap_pipeline, max_batch_count
):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    module = fit_module(
        lambda: wrap_pipeline(build_constant_pipeline(48)),
        validation_loader=wrap_pipeline(build_constant_pipeline(40)),
        max_epochs=3,
        limit_train_batches=max_batch_count,
        limit_val_batches=3,
    )
    assert module.batches == read_batches(build_constant_pipeline(48), 3, max_batch_count)
    assert module.validations == read_epochs(build_constant_pipeline(40), 3, 3)


def test_set_epoch_in_a_hook_takes_precedence():
    pipeline = build_packed_pipeline()

    class EpochSelector(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            pipeline.set_epoch(2 - trainer.current_epoch)

    module = fit_and_validate(lambda: DataLoader(pipeline), EpochSelector(), max_epochs=3)
    assert module.batches == sum(reversed(read_epochs(build_packed_pipeline(), 3)), [])
    assert module.validation_steps == [8, 14, 21]


def test_learning_rate_finder_runs_before_training(tmp_path):
    module = RecordingModule(create_packed_loader)
    module.lr = 0.1
    finder = lightning.pytorch.callbacks.LearningRateFinder(num_training_steps=3)
    create_trainer(finder, max_epochs=2, default_root_dir=tmp_path).fit(module)
    assert module.batches[3:] == read_batches(build_packed_pipeline(), 2)


# Epochs of different lengths


@pytest.mark.parametrize("wrap_pipeline", WRAPPERS)
def test_variable_epoch_length_trains_every_batch_and_validates(wrap_pipeline):
    module = fit_and_validate(lambda: wrap_pipeline(build_packed_pipeline()), max_epochs=3)
    assert module.batches == read_batches(build_packed_pipeline(), 3)
    assert module.validation_steps == PACKED_EPOCH_ENDS


@pytest.mark.parametrize(
    ("options", "expected_steps"),
    [
        ({"val_check_interval": 0.5}, [3, 6, 10, 13, 17, 21]),
        ({"val_check_interval": 4}, [4, 11, 17, 21]),
        ({"limit_train_batches": 7}, [7, 13, 20]),
        ({"limit_train_batches": 0.5}, [3, 6, 10]),
        ({"accumulate_grad_batches": 4}, [2, 4, 6]),
    ],
)
def test_trainer_options_apply_to_the_length_of_each_epoch(options, expected_steps):
    module = fit_and_validate(create_packed_loader, max_epochs=3, **options)
    assert module.validation_steps == expected_steps


def test_combined_loader_supports_a_variable_epoch_length():
    loaders = {"short": create_packed_loader(), "other": torch.utils.data.DataLoader(range(6))}
    assert fit_and_validate(lambda: loaders, max_epochs=3).validation_steps == PACKED_EPOCH_ENDS


def test_callbacks_see_the_length_of_the_current_epoch():
    lengths = []

    class LengthRecorder(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            lengths.append({trainer.num_training_batches})

        def on_train_batch_end(self, trainer, *_):
            lengths[-1] |= {trainer.num_training_batches, len(trainer.train_dataloader)}

    fit_module(create_packed_loader, LengthRecorder(), max_epochs=3)
    assert lengths == [{7}, {6}, {8}]


@pytest.mark.parametrize("wrap_pipeline", WRAPPERS)
def test_variable_length_validation_reads_every_batch(wrap_pipeline):
    validation_loader = wrap_pipeline(build_packed_pipeline())
    module = fit_module(create_constant_loader, validation_loader=validation_loader, max_epochs=3)
    assert module.validations == read_epochs(build_packed_pipeline(), 1) * 3


def test_variable_length_loader_for_training_and_validation_raises():
    loader = create_packed_loader()
    with pytest.raises(UsageError, match="second loader for validation"):
        fit_module(lambda: loader, validation_loader=loader, max_epochs=4)


@pytest.mark.parametrize("wrap_pipeline", [DataLoader, wrap_in_pytorch_loader])
def test_length_inside_a_loop_is_that_of_the_current_epoch(wrap_pipeline):
    loader = wrap_pipeline(build_packed_pipeline())
    for length in (7, 6, 8):
        assert len(loader) == length
        assert [len(loader) for _ in loader] == [length] * length


# Checkpoints


def test_state_can_be_loaded_before_the_ranks_are_initialized(monkeypatch):
    loader = create_constant_loader()
    loader.load_state_dict(iter(build_constant_pipeline()).get_next_epoch_state())
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    expected = read_epochs(build_constant_pipeline(), 2)[1]
    assert fit_module(lambda: loader, max_epochs=1).batches == expected


@pytest.mark.parametrize("stop_option", [{"max_epochs": 3}, {"max_steps": 21}])
@pytest.mark.parametrize("run_fit", [fit_module, fit_and_validate])
def test_resume_is_exact_from_every_hook(tmp_path, run_fit, stop_option):
    saver = HookCheckpointSaver(tmp_path)
    expected = run_fit(create_packed_loader, saver, **stop_option).batches
    assert expected == read_batches(build_packed_pipeline(), 3)
    for path, hook_name, step in saver.checkpoints:
        # With any loader, Lightning can skip an epoch after a checkpoint from an epoch's start.
        if step in (2, 7, 9, 13) and (hook_name != "epoch_start" or "max_steps" in stop_option):
            module = run_fit(create_packed_loader, checkpoint_path=path, **stop_option)
            assert module.batches == expected[step:], path
            if run_fit is fit_and_validate:
                later_ends = [end for end in PACKED_EPOCH_ENDS if end > step]
                assert [end for end in module.validation_steps if end > step] == later_ends, path


@pytest.mark.parametrize("step_count", [6, 8])
def test_resume_is_exact_after_max_steps(fit_and_save, step_count):
    initial_batches, path = fit_and_save(create_constant_loader, max_steps=step_count)
    resumed_batches = fit_module(create_constant_loader, checkpoint_path=path, max_steps=18).batches
    assert initial_batches + resumed_batches == read_batches(build_constant_pipeline(), 3)


def test_checkpoint_after_fit_excludes_the_prefetched_batch(tmp_path):
    def create_loader():
        return DataLoader(build_constant_pipeline().repeat())

    module = fit_module(create_loader, max_steps=5)
    module.trainer.save_checkpoint(tmp_path / "last.ckpt")
    resumed_batches = fit_module(
        create_loader, checkpoint_path=tmp_path / "last.ckpt", max_steps=9
    ).batches
    assert module.batches + resumed_batches == read_batches(
        build_constant_pipeline().repeat(), 1, 9
    )


@pytest.mark.parametrize("batch_size", [2, 8])
def test_resume_with_another_batch_size_finishes_the_epoch(tmp_path, batch_size):
    def create_loader(batch_size):
        return DataLoader(build_constant_pipeline(batch_size=batch_size))

    saver = HookCheckpointSaver(tmp_path)
    records = sum(fit_and_validate(lambda: create_loader(4), saver, max_epochs=2).batches, [])
    path = tmp_path / "batch_end-4.ckpt"
    module = fit_and_validate(lambda: create_loader(batch_size), checkpoint_path=path, max_epochs=2)
    assert sum(module.batches, []) == records[16:]
    assert module.validation_steps[-2:] == [4 + 8 // batch_size, 4 + 32 // batch_size]


@pytest.mark.parametrize("golden", GOLDEN_CHECKPOINTS, ids=lambda golden: golden["name"])
def test_golden_checkpoint_resumes_at_the_next_batch(tmp_path, golden):
    build_pipeline = {
        "packed": build_packed_pipeline,
        "infinite": lambda: build_constant_pipeline().repeat(),
    }.get(golden["loader"], build_constant_pipeline)
    wrap_pipeline = wrap_in_pytorch_loader if golden["loader"] == "iterable" else DataLoader
    module = RecordingModule(None)
    options = golden["options"]
    # The golden file is JSON, so it omits the tensors.
    tensors = {
        "optimizer_states": [module.configure_optimizers().state_dict()],
        "state_dict": module.state_dict(),
    }
    torch.save(golden["checkpoint"] | tensors, tmp_path / "golden.ckpt")
    resumed_batches = fit_module(
        lambda: wrap_pipeline(build_pipeline()), checkpoint_path=tmp_path / "golden.ckpt", **options
    ).batches
    max_batch_count = options.get("limit_train_batches") or options.get("max_steps")
    expected = read_batches(build_pipeline(), 3, max_batch_count)[: options.get("max_steps")]
    assert golden["trained_batches"] + resumed_batches == expected


@pytest.mark.parametrize("position", [4, 6])
def test_saved_loader_epoch_takes_precedence_over_lightning_epoch(fit_and_save, position):
    """The first release was one epoch ahead of Lightning, and saved the end of a finished one."""
    _, path = fit_and_save(create_constant_loader, max_steps=position)
    iterator = iter(build_constant_pipeline())
    iterator = iterator.load_state_dict(iterator.get_next_epoch_state())
    assert len(list(itertools.islice(iterator, position))) == position
    checkpoint = torch.load(path)
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = [iterator.state_dict()]
    torch.save(checkpoint, path)
    expected = read_batches(build_constant_pipeline(), 3)[6 + position :]
    assert (
        fit_module(create_constant_loader, checkpoint_path=path, max_steps=12).batches == expected
    )


def test_pytorch_loader_rejects_a_mid_epoch_checkpoint(fit_and_save):
    def create_loader():
        return wrap_in_pytorch_loader(build_constant_pipeline())

    _, path = fit_and_save(create_loader, max_steps=8)
    with pytest.raises(UsageError, match="middle of an epoch"):
        fit_module(create_loader, checkpoint_path=path, max_steps=18)


class CustomWrapper:
    def __init__(self, pipeline):
        self.loader = DataLoader(pipeline)

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return iter(self.loader)


def wrap_in_chain_dataset(pipeline):
    chained = torch.utils.data.ChainDataset([IterableDataset(pipeline)])
    return torch.utils.data.DataLoader(chained, None)


@pytest.mark.parametrize("wrap_pipeline", [CustomWrapper, wrap_in_chain_dataset])
def test_wrapped_loader_resumes_at_the_next_epoch(fit_and_save, wrap_pipeline):
    initial_batches, path = fit_and_save(
        lambda: wrap_pipeline(build_packed_pipeline()), max_epochs=1
    )
    module = fit_and_validate(
        lambda: wrap_pipeline(build_packed_pipeline()), checkpoint_path=path, max_epochs=3
    )
    assert initial_batches + module.batches == read_batches(build_packed_pipeline(), 3)
    assert module.validation_steps == PACKED_EPOCH_ENDS[1:]


@pytest.mark.parametrize("wrap_pipeline", [DataLoader, wrap_in_pytorch_loader])
@pytest.mark.parametrize("restores_late", [False, True])
def test_resume_after_estimated_stepping_batches_is_exact_or_raises(
    fit_and_save, wrap_pipeline, restores_late
):
    class ScheduledModule(RecordingModule):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    class Strategy(lightning.pytorch.strategies.SingleDeviceStrategy):
        restore_checkpoint_after_setup = restores_late  # as in FSDP and DeepSpeed

    initial_batches, path = fit_and_save(
        lambda: wrap_pipeline(build_packed_pipeline()), max_epochs=1
    )
    module = ScheduledModule(lambda: wrap_pipeline(build_packed_pipeline()))
    trainer = create_trainer(max_epochs=3, strategy=Strategy())
    if restores_late and wrap_pipeline is not DataLoader:
        with pytest.raises(UsageError, match="estimated_stepping_batches"):
            trainer.fit(module, ckpt_path=path)
    else:
        trainer.fit(module, ckpt_path=path)
        assert initial_batches + module.batches == read_batches(build_packed_pipeline(), 3)


# Versions and registration


def test_newer_lightning_raises_only_if_the_length_changes(monkeypatch, fit_and_save):
    monkeypatch.setattr(lightning, "__version__", "2.99.0")
    initial_batches, path = fit_and_save(create_constant_loader, max_steps=8)
    resumed_batches = fit_module(create_constant_loader, checkpoint_path=path, max_steps=18).batches
    assert initial_batches + resumed_batches == read_batches(build_constant_pipeline(), 3)
    with pytest.raises(UsageError, match="got 2.99.0"):
        fit_module(create_packed_loader, max_epochs=2)


def test_older_lightning_raises_where_it_would_resume_incorrectly(monkeypatch, tmp_path):
    fit_module(create_constant_loader, HookCheckpointSaver(tmp_path), max_epochs=1)
    monkeypatch.setattr(lightning, "__version__", "2.4.0")
    module = fit_module(
        create_constant_loader, checkpoint_path=tmp_path / "epoch_end-6.ckpt", max_epochs=2
    )
    assert module.batches == read_epochs(build_constant_pipeline(), 2)[1]
    with pytest.raises(UsageError, match="Upgrade to 2.5"):
        fit_module(
            create_constant_loader, checkpoint_path=tmp_path / "batch_end-6.ckpt", max_epochs=2
        )
    monkeypatch.setattr(lightning, "__version__", "2.1.4")
    with pytest.raises(UsageError, match="2.2 or later"):
        fit_module(create_constant_loader, max_epochs=1)


@pytest.mark.parametrize("wrap_pipeline", [DataLoader, wrap_in_pytorch_loader])
def test_trainer_without_the_callback_raises(wrap_pipeline):
    trainer = create_trainer(max_epochs=1)
    trainer.callbacks.clear()
    with pytest.raises(UsageError, match="create_callback"):
        trainer.fit(RecordingModule(lambda: wrap_pipeline(build_constant_pipeline())))


def test_copied_and_pickled_callbacks_handle_each_hook_once():
    callbacks = pickle.loads(pickle.dumps(create_callback())), copy.deepcopy(create_callback())
    module = fit_module(
        lambda: wrap_in_pytorch_loader(build_packed_pipeline()), *callbacks, max_epochs=3
    )
    assert module.batches == read_batches(build_packed_pipeline(), 3)


def test_loader_is_released_after_an_exception():
    class FailingCallback(lightning.Callback):
        def on_train_batch_end(self, *_):
            raise ZeroDivisionError

    loader = create_constant_loader()
    with pytest.raises(ZeroDivisionError):
        fit_module(lambda: loader, FailingCallback(), max_epochs=1)
    loader.sampler.set_epoch(2)
    assert [batch["i"].tolist() for batch in loader] == read_epochs(build_constant_pipeline(), 3)[2]


@pytest.mark.slow
def test_pytorch_lightning_package_loads_the_callback_without_heavy_imports():
    code = """
        import sys, torch, pytorch_lightning as pl

        class Module(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.zeros(1))

            def training_step(self, batch):
                return self.weight.sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        pl.Trainer(max_epochs=1, barebones=True).fit(Module(), torch.utils.data.DataLoader(range(3)))
        print(sorted({"numba", "recordio.pipeline.dataset", "lightning"} & sys.modules.keys()))

        sys.path.insert(0, sys.argv[1])
        from lightning_runs import build_packed_pipeline
        from recordio.torch import DataLoader
        trainer = pl.Trainer(max_epochs=3, barebones=True)
        trainer.fit(Module(), DataLoader(build_packed_pipeline()))
        print(trainer.global_step)
    """
    assert run_python(code, ROOT / "tests/interop").stdout.split() == ["[]", "21"]
