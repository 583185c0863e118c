"""One rank of a training job under a real framework. test_frameworks.py starts two of them.

Usage: python distributed_training.py SCENARIO DATA_DIRECTORY OUTPUT_PREFIX

It calls the function run_SCENARIO, and writes `results` to OUTPUT_PREFIX-RANK.json. The result of a
run is the list of batches that reached its steps, or the message of the UsageError that it raised.
A run named "VARIANTfrom N" resumes the run "VARIANTcomplete" after N steps.
"""

import contextlib
import json
import os
import sys
import zlib

import numpy as np

from recordio import Dataset, Fixed, Image, UsageError

SCENARIO, DATA_DIRECTORY, OUTPUT_PREFIX = sys.argv[1:4]
RANK = int(os.environ.get("RANK") or os.environ["LOCAL_RANK"])
EPOCH_COUNT = 3
BATCH_SIZE = 4
FEATURES = {"image": Image(8, crop="random", flip=True), "i": Fixed("int64")}
results = {}


def record_batch(run_name, batch):
    """Append the id and the crop checksum of each row that is not padding to the run's result."""
    is_valid = np.asarray(batch.get("_valid", np.ones(len(batch["i"]))), bool)
    ids = np.asarray(batch["i"])[is_valid]
    images = np.asarray(batch["image"])[is_valid]
    rows = [[int(i), zlib.crc32(image.tobytes())] for i, image in zip(ids, images, strict=True)]
    results.setdefault(run_name, []).append(rows)


@contextlib.contextmanager
def record_usage_error(run_name):
    """If the block raises UsageError, store its message as the run's result."""
    try:
        yield
    except UsageError as error:
        results[run_name] = str(error)


def open_dataset():
    return Dataset(DATA_DIRECTORY, FEATURES)


def build_training_pipeline():
    return open_dataset().shuffle(seed=0).distribute().batch(BATCH_SIZE)


def build_evaluation_pipeline():
    return open_dataset().distribute().batch(BATCH_SIZE)


def build_filtered_pipeline():
    """Return an infinite pipeline whose state differs between the ranks."""
    records = open_dataset().shuffle(seed=0).repeat().filter(lambda record: record["i"] % 3 > 0)
    return records.distribute().batch(BATCH_SIZE)


def run_lightning():
    import lightning
    import torch
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning_runs import create_trainer, wrap_in_pytorch_loader

    from recordio.torch import DataLoader

    class Model(lightning.LightningModule):
        def __init__(self, run_name):
            super().__init__()
            self.run_name = run_name
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch, batch_index):
            record_batch(self.run_name, batch)
            return self.weight.sum()

        def validation_step(self, batch, batch_index):
            record_batch(self.run_name, batch)

        def configure_optimizers(self):
            if self.run_name.startswith("scheduled"):  # Make Lightning start the loader early.
                assert self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), 0.1)

    def create_ddp_trainer(*callbacks, **options):
        return create_trainer(
            *callbacks,
            devices=2,
            strategy="ddp",
            max_epochs=EPOCH_COUNT,
            enable_checkpointing=bool(callbacks),
            **options,
        )

    def train_and_resume(variant, create_loader, **options):
        loader = create_loader()  # The first is created before Lightning initializes the ranks.
        directory = OUTPUT_PREFIX + variant
        save_each_step = ModelCheckpoint(directory, "{step}", every_n_train_steps=1, save_top_k=-1)
        save_each_epoch = ModelCheckpoint(directory, "{epoch}", save_top_k=-1)
        trainer = create_ddp_trainer(save_each_step, save_each_epoch, **options)
        trainer.fit(Model(f"{variant}complete"), loader)
        epoch_length = len(results[f"{variant}complete"]) // EPOCH_COUNT
        checkpoint_names = {
            epoch_length + 2: f"step={epoch_length + 2}",
            epoch_length: f"step={epoch_length}",
            2 * epoch_length: "epoch=1",
        }
        for step_count, checkpoint_name in checkpoint_names.items():
            run_name = f"{variant}from {step_count}"
            path = f"{directory}/{checkpoint_name}.ckpt"
            with record_usage_error(run_name):
                create_ddp_trainer(**options).fit(Model(run_name), create_loader(), ckpt_path=path)

    train_and_resume("", lambda: DataLoader(build_training_pipeline()))
    train_and_resume(
        "infinite ", lambda: DataLoader(build_training_pipeline().repeat()), limit_train_batches=5
    )
    train_and_resume(
        "filtered ", lambda: DataLoader(build_filtered_pipeline()), limit_train_batches=5
    )
    train_and_resume("scheduled ", lambda: DataLoader(build_training_pipeline()))
    train_and_resume("iterable ", lambda: wrap_in_pytorch_loader(build_training_pipeline()))
    train_and_resume("workers ", lambda: wrap_in_pytorch_loader(build_training_pipeline(), 1))
    create_ddp_trainer().validate(Model("evaluation"), DataLoader(build_evaluation_pipeline()))
    undistributed_loader = DataLoader(open_dataset().shuffle().batch(BATCH_SIZE))
    with record_usage_error("without distribute"):
        create_ddp_trainer().fit(Model("unused"), undistributed_loader)


def run_lightning_variable_length():
    from lightning_runs import (
        HookCheckpointSaver,
        ValidatingModule,
        build_packed_pipeline,
        create_trainer,
        wrap_in_pytorch_loader,
    )

    from recordio.torch import DataLoader

    def fit_module(variant, wrap_pipeline, data_seed, *callbacks, checkpoint_path=None, **options):
        module = ValidatingModule(lambda: wrap_pipeline(build_packed_pipeline(data_seed)))
        trainer = create_trainer(
            *callbacks, devices=2, strategy="ddp", max_epochs=EPOCH_COUNT, **options
        )
        validation_loader = wrap_pipeline(build_packed_pipeline(data_seed))
        trainer.fit(module, val_dataloaders=validation_loader, ckpt_path=checkpoint_path)
        results[f"{data_seed} {variant}"] = {
            "batches": module.batches,
            "validation_steps": module.validation_steps,
            "validations": module.validations,
        }

    for data_seed in (38, 16):
        directory = f"{OUTPUT_PREFIX}{data_seed}"
        fit_module("complete", DataLoader, data_seed, HookCheckpointSaver(directory))
        fit_module("iterable", wrap_in_pytorch_loader, data_seed)
        fit_module("limited", DataLoader, data_seed, limit_train_batches=2)
        for name in ("batch_end-4", "epoch_end-4", "batch_end-5"):
            fit_module(name, DataLoader, data_seed, checkpoint_path=f"{directory}/{name}.ckpt")


def run_lightning_tensor_parallel():
    from lightning.pytorch.strategies import ModelParallelStrategy
    from lightning_runs import RecordingModule, create_trainer, wrap_in_pytorch_loader

    from recordio.torch import DataLoader

    class ParallelModule(RecordingModule):
        def configure_model(self):
            """ModelParallelStrategy requires this hook."""

    def fit_module(run_name, loader, tensor_parallel_size):
        strategy = ModelParallelStrategy(2 // tensor_parallel_size, tensor_parallel_size)
        module = ParallelModule(lambda: loader)
        create_trainer(devices=2, strategy=strategy, max_epochs=2).fit(module)
        results[run_name] = module.batches

    fit_module("tensor parallel", DataLoader(build_training_pipeline()), 2)
    results["after fit"] = [batch["i"].tolist() for batch in DataLoader(build_training_pipeline())]
    fit_module("iterable", wrap_in_pytorch_loader(build_training_pipeline(), 1), 2)
    undistributed_loader = DataLoader(open_dataset().shuffle(seed=0).batch(BATCH_SIZE))
    fit_module("without distribute", undistributed_loader, 2)
    fit_module("data parallel", DataLoader(build_training_pipeline()), 1)


def run_accelerate_tensor_parallel():
    import torch
    from accelerate import Accelerator, ParallelismConfig

    from recordio.torch import DataLoader

    accelerator = Accelerator(cpu=True)
    for name in ("tp_size", "cp_size", "dp_replicate_size"):
        # Accelerator(parallelism_config=) makes this assignment, but accepts only GPUs.
        accelerator.state.device_mesh = ParallelismConfig(**{name: 2}).get_device_mesh("cpu")
        reference_loader = accelerator.prepare(torch.utils.data.DataLoader(range(36)))
        loader = DataLoader(open_dataset().take(36).distribute().batch(1))
        results[name] = [int(batch["i"]) for batch in loader]
        results[f"{name} expected"] = [int(batch) for batch in reference_loader]


def run_accelerate():
    import torch
    from accelerate import Accelerator

    from recordio.torch import DataLoader, IterableDataset

    def run_epochs(run_name, resume_step=0):
        """Train from the checkpoint of `resume_step` or, if that is 0, save one at each step."""
        accelerator = Accelerator(cpu=True)
        loader = DataLoader(build_training_pipeline())
        accelerator.register_for_checkpointing(loader)
        if resume_step:
            accelerator.load_state(f"{OUTPUT_PREFIX}/{resume_step}")
        for epoch in range(max(resume_step - 1, 0) // len(loader), EPOCH_COUNT):
            loader.set_epoch(epoch)
            for batch in loader:
                record_batch(run_name, batch)
                if not resume_step:
                    accelerator.save_state(f"{OUTPUT_PREFIX}/{len(results[run_name])}")
        accelerator.wait_for_everyone()
        return accelerator, loader

    accelerator, loader = run_epochs("complete")
    for step_count in (2, len(loader), len(loader) + 1):
        run_epochs(f"from {step_count}", step_count)
    loader.set_epoch(EPOCH_COUNT - 1)
    for batch in loader.skip(3):
        record_batch(f"from {(EPOCH_COUNT - 1) * len(loader) + 3}", batch)
    for batch in DataLoader(build_evaluation_pipeline()):
        record_batch("evaluation", batch)

    def read_prepared_loader(dataset):
        return list(accelerator.prepare(torch.utils.data.DataLoader(dataset, BATCH_SIZE)))

    with record_usage_error("without distribute"):
        list(DataLoader(open_dataset().shuffle().batch(BATCH_SIZE)))
    with record_usage_error("prepared map-style dataset"):
        read_prepared_loader(open_dataset().distribute())
    with record_usage_error("prepared iterable dataset"):
        read_prepared_loader(IterableDataset(open_dataset().distribute()))
    with record_usage_error("skip_first_batches"):
        next(iter(accelerator.skip_first_batches(loader, 2)))


def run_transformers():
    import torch
    from transformers import Trainer, TrainingArguments

    from recordio.torch import IterableDataset

    class Model(torch.nn.Module):
        def __init__(self, run_name):
            super().__init__()
            self.run_name = run_name
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def forward(self, image, i):
            record_batch(self.run_name, {"image": image, "i": i})
            return {"loss": self.weight.sum(), "ids": i} if self.training else {"ids": i}

    def create_trainer(run_name, **options):
        arguments = TrainingArguments(
            OUTPUT_PREFIX,
            use_cpu=True,
            ddp_backend="gloo",
            num_train_epochs=EPOCH_COUNT,
            per_device_train_batch_size=BATCH_SIZE,
            per_device_eval_batch_size=BATCH_SIZE,
            report_to=[],
            disable_tqdm=True,
            **options,
        )
        dataset = IterableDataset(open_dataset().shuffle())
        return Trainer(Model(run_name), arguments, train_dataset=dataset)

    create_trainer("complete", save_steps=1).train()
    epoch_length = len(results["complete"]) // EPOCH_COUNT
    for step_count in (2, epoch_length, epoch_length + 1):
        trainer = create_trainer(f"from {step_count}", save_strategy="no")
        trainer.train(f"{OUTPUT_PREFIX}/checkpoint-{step_count}")
    # `predict` gathers the ids of all ranks, so each rank reports half of them, as one batch.
    predicted_ids = create_trainer("unused").predict(open_dataset()).predictions.tolist()
    results["evaluation"] = [[[i, 0] for i in predicted_ids[RANK::2]]]


def run_keras():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras
    import torch

    class Model(keras.Model):
        def call(self, batch):
            return batch["i"]

        def train_step(self, data):
            record_batch(self.name, data[0])
            return {}

        test_step = train_step

    def create_model(run_name):
        model = Model(name=run_name)
        model.add_weight(shape=(1,))
        model.compile(loss="mse")
        return model

    def add_targets(pipeline):
        return pipeline.map(lambda batch: (batch, batch["i"]))

    torch.distributed.init_process_group("gloo")
    for initial_epoch in range(EPOCH_COUNT):
        pipeline = add_targets(build_training_pipeline())
        step_count = initial_epoch * len(pipeline)
        create_model(f"from {step_count}" if step_count else "complete").fit(
            (pair for pair in pipeline.repeat().skip(step_count)),
            steps_per_epoch=len(pipeline),
            epochs=EPOCH_COUNT,
            initial_epoch=initial_epoch,
            verbose=0,
        )
    pipeline = add_targets(build_evaluation_pipeline())
    create_model("evaluation").evaluate((pair for pair in pipeline), steps=len(pipeline), verbose=0)


def run_jax():
    import jax
    import orbax.checkpoint as ocp

    pipeline = build_training_pipeline()  # It is built before JAX initializes the ranks.
    address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(address, 2, RANK, coordinator_bind_address=address)
    with ocp.CheckpointManager(OUTPUT_PREFIX) as manager:
        for _ in range(EPOCH_COUNT):
            iterator = iter(pipeline)
            for batch in iterator:
                record_batch("complete", batch)
                step_count = len(results["complete"])
                manager.save(step_count, args=ocp.args.JsonSave(iterator.state_dict()))
        manager.wait_until_finished()
        for step_count in (2, len(pipeline), len(pipeline) + 1):
            pipeline = build_training_pipeline()
            state = manager.restore(step_count, args=ocp.args.JsonRestore())
            iterator = iter(pipeline).load_state_dict(state)
            while iterator.number < EPOCH_COUNT:
                for batch in iterator:
                    record_batch(f"from {step_count}", batch)
                iterator = iter(pipeline)
    for batch in build_evaluation_pipeline():
        record_batch("evaluation", batch)


globals()[f"run_{SCENARIO}"]()
if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
    distributed.barrier()
    distributed.destroy_process_group()
with open(f"{OUTPUT_PREFIX}-{RANK}.json", "w") as file:
    json.dump(results, file)
