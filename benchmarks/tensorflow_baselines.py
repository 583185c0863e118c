"""The TensorFlow baselines. Where tf.data has several suitable pipelines, the fastest one counts.

Each `measure_*` function has the unit of its counterpart in recordio_benchmarks.py. TensorFlow is
imported inside functions, so that only the child processes load it.
"""

import functools
import itertools

import workloads
from timing import IMAGE_RUN_SECONDS, RUN_SECONDS, measure_job_rate, measure_read_rate
from workloads import BOX_KEYS, BOX_LABEL_KEY, MASK_KEY, PHOTO_COUNT, ensure_shards, get_workload

import recordio
from recordio import FeatureList, Raw, VarLen
from recordio.concurrency.thread_pool import resolve_thread_count


def _measure_fastest(pipelines, *args, **kwargs):
    """Return the highest rate among `pipelines`, with the arguments of `measure_read_rate`."""
    return max(
        measure_read_rate(lambda pipeline=pipeline: pipeline, *args, **kwargs)
        for pipeline in pipelines
    )


def _create_batch_parser(tf, features):
    """Return a function that parses a batch of payloads as recordio does with `features`."""

    def convert_spec(spec):
        if isinstance(spec, Raw):
            return tf.io.FixedLenFeature((), tf.string)
        dtype = tf.string if spec.dtype == "bytes" else tf.as_dtype(spec.dtype)
        if isinstance(spec, FeatureList):
            return tf.io.FixedLenSequenceFeature(spec.shape, dtype)
        if isinstance(spec, VarLen):
            return tf.io.RaggedFeature(dtype)
        return tf.io.FixedLenFeature(spec.shape, dtype)

    context_specs, sequence_specs = {}, {}
    for key, spec in features.items():
        specs = sequence_specs if isinstance(spec, FeatureList) else context_specs
        specs[key] = convert_spec(spec)

    def parse_batch(payloads):
        if sequence_specs:
            return tf.io.parse_sequence_example(payloads, context_specs, sequence_specs)
        batch = tf.io.parse_example(payloads, context_specs)
        for key, spec in features.items():
            if isinstance(spec, Raw):
                batch[key] = tf.reshape(tf.io.decode_raw(batch[key], tf.uint8), (-1, *spec.shape))
        return batch

    return parse_batch


def _create_batch_pipelines(tf, workload_name, shuffle=False, batch_size=None):
    """Return up to three pipelines that yield the parsed batches of a workload.

    In order: sequential; a parallel map with prefetch; and batching inside a parallel interleave.
    """
    autotune = tf.data.AUTOTUNE
    paths = ensure_shards(workload_name)
    workload = get_workload(workload_name)
    parse_batch = _create_batch_parser(tf, workload.features)
    compression = "GZIP" if workload_name == "gzip" else ""

    def read_batches(source, shuffle_buffer_size=10_000):
        records = tf.data.TFRecordDataset(source, compression, buffer_size=1 << 18)
        if shuffle:
            records = records.shuffle(shuffle_buffer_size)
        return records.batch(batch_size or workload.batch_size)

    path_dataset = tf.data.Dataset.from_tensor_slices(paths)
    pipelines = [
        read_batches(paths).map(parse_batch),
        read_batches(paths).map(parse_batch, autotune).prefetch(autotune),
    ]
    if len(paths) < 100:  # with more shards, each is too small to fill a batch
        interleaved = path_dataset.interleave(
            lambda path: read_batches(path, 5000).map(parse_batch),
            num_parallel_calls=autotune,
            deterministic=False,
        )
        pipelines.append(interleaved.prefetch(autotune))
    return pipelines


def measure_batches(workload_name, shuffle=False, batch_size=None, gil_seconds=0, cold_cache=False):
    import tensorflow as tf

    workload = get_workload(workload_name)
    return _measure_fastest(
        _create_batch_pipelines(tf, workload_name, shuffle, batch_size),
        batch_size or workload.batch_size,
        workload.record_count,
        gil_seconds=gil_seconds,
        cold_paths=ensure_shards(workload_name) if cold_cache else None,
    )


def _sample_crop_box(tf, shape):
    """Return the top, left, height and width of a random resized crop of an image of `shape`."""
    offset, size, _ = tf.image.sample_distorted_bounding_box(
        shape,
        tf.zeros((1, 0, 4)),
        min_object_covered=0,
        use_image_if_no_bounding_boxes=True,
        aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(0.08, 1),
        max_attempts=10,
    )
    return tf.concat((offset[:2], size[:2]), 0)


def measure_raw_pixels(per_record_only=False):
    """Measure shifting, flipping and normalizing 32×32 images.

    The pipelines are a per-record map and, unless `per_record_only` is set, a per-batch gather
    with and without XLA.
    """
    import tensorflow as tf

    autotune = tf.data.AUTOTUNE
    gains = 1 / 255 / tf.constant(workloads.PIXEL_STD)
    biases = -tf.constant(workloads.PIXEL_MEAN) / workloads.PIXEL_STD

    def normalize_images(images):
        return tf.cast(images, tf.float32) * gains + biases

    def augment_record(record):
        padded = tf.pad(record["image"], ((4, 4), (4, 4), (0, 0)))
        shifted = tf.image.random_crop(padded, (32, 32, 3))
        return tf.image.random_flip_left_right(shifted), record["label"]

    def gather_pixels(images, random_values):
        """`random_values` has 3 integers below 18 per image: for y, for x and for the flip."""
        row_indices = random_values[:, :1] % 9 + tf.range(32)
        column_order = tf.where(random_values[:, 2:] < 9, tf.range(32), 31 - tf.range(32))
        column_indices = random_values[:, 1:2] % 9 + column_order
        padded = tf.pad(images, ((0, 0), (4, 4), (4, 4), (0, 0)))
        rows = tf.gather(padded, row_indices, axis=1, batch_dims=1)
        return normalize_images(tf.gather(rows, column_indices, axis=2, batch_dims=1))

    def create_gather_pipeline(batches, gather):
        def augment_batch(batch):
            random_values = tf.random.uniform((tf.shape(batch["label"])[0], 3), 0, 18, tf.int32)
            return gather(batch["image"], random_values), batch["label"]

        return batches.map(augment_batch, autotune, deterministic=False).prefetch(autotune)

    _, parallel, interleaved = _create_batch_pipelines(tf, "raw")
    gather_pipelines = [
        create_gather_pipeline(batches, gather)
        for batches in (parallel, interleaved)
        for gather in (gather_pixels, tf.function(gather_pixels, jit_compile=True))
    ]
    per_record_pipeline = (
        interleaved.unbatch()
        .map(augment_record, autotune, deterministic=False)
        .batch(256)
        .map(lambda images, labels: (normalize_images(images), labels), autotune)
        .prefetch(autotune)
    )
    pipelines = [] if per_record_only else gather_pipelines
    record_count = get_workload("raw").record_count
    return _measure_fastest([*pipelines, per_record_pipeline], 256, record_count)


def measure_annotated_photos(antialias=True):
    import tensorflow as tf

    specs = {key: tf.io.FixedLenFeature((), tf.string) for key in ("image/encoded", MASK_KEY)}
    specs |= {key: tf.io.RaggedFeature(tf.float32) for key in BOX_KEYS}
    specs[BOX_LABEL_KEY] = tf.io.RaggedFeature(tf.int64)

    def decode_record(payload):
        record = tf.io.parse_single_example(payload, specs)
        shape = tf.io.extract_jpeg_shape(record["image/encoded"])
        crop_box = _sample_crop_box(tf, shape)
        image = tf.io.decode_and_crop_jpeg(record["image/encoded"], crop_box, 3)
        image = tf.cast(tf.image.resize(image, (224, 224), antialias=antialias), tf.uint8)

        mask = tf.io.decode_png(record[MASK_KEY], 1)
        mask = tf.slice(mask, tf.pad(crop_box[:2], [(0, 1)]), tf.concat((crop_box[2:], [1]), 0))
        mask = tf.image.resize(mask, (224, 224), "nearest")

        # Each (y, x) pair becomes (x, y, x, y), the layout of a box.
        image_size, crop_offset, crop_size = (
            tf.cast(tf.tile(pair[::-1], [2]), tf.float32)
            for pair in (shape[:2], crop_box[:2], crop_box[2:])
        )
        boxes = tf.stack([record[key] for key in BOX_KEYS], 1)
        boxes = tf.clip_by_value((boxes * image_size - crop_offset) / crop_size * 224, 0, 224)
        is_visible = tf.reduce_all(boxes[:, 2:] > boxes[:, :2], 1)

        if tf.random.uniform(()) < 0.5:
            image = tf.reverse(image, [1])
            mask = tf.reverse(mask, [1])
            boxes = tf.gather(boxes, [2, 1, 0, 3], axis=1) * [-1, 1, -1, 1] + [224, 0, 224, 0]
        return image, mask, boxes[is_visible], record[BOX_LABEL_KEY][is_visible]

    pipelines = (
        tf.data.TFRecordDataset(workloads.ensure_annotated_photo_shards())
        .map(decode_record, parallelism, deterministic=False)
        .padded_batch(64)
        .prefetch(tf.data.AUTOTUNE)
        for parallelism in (tf.data.AUTOTUNE, resolve_thread_count())
    )
    return _measure_fastest(pipelines, 64, PHOTO_COUNT, max_seconds=IMAGE_RUN_SECONDS)


def measure_images(workload_name, crop="random", antialias=True, ratio=1):
    """Measure decoding images, and cropping and resizing them to 224×224.

    crop: "random", "center", or None to decode small images at their stored size.
    ratio: the JPEG decoder's downscaling factor.
    """
    import tensorflow as tf

    autotune = tf.data.AUTOTUNE
    is_png = workload_name in ("png", "png32")
    decode_image = tf.io.decode_png if is_png else tf.io.decode_jpeg
    specs = {
        "image": tf.io.FixedLenFeature((), tf.string),
        "label": tf.io.FixedLenFeature((), tf.int64),
    }

    def compute_crop_box(shape):
        if crop == "random":
            return _sample_crop_box(tf, shape)
        side = tf.reduce_min(shape[:2])
        return tf.concat(((shape[:2] - side) // 2, (side, side)), 0)

    def decode_record(payload):
        record = tf.io.parse_single_example(payload, specs)
        if crop is None:
            return decode_image(record["image"], 3), record["label"]
        if is_png:
            image = decode_image(record["image"], 3)
            crop_box = compute_crop_box(tf.shape(image))
            image = tf.image.crop_to_bounding_box(image, *tf.unstack(crop_box, 4))
        else:
            crop_box = compute_crop_box(tf.io.extract_jpeg_shape(record["image"]))
            image = tf.io.decode_and_crop_jpeg(record["image"], crop_box // ratio, 3, ratio)
        image = tf.cast(tf.image.resize(image, (224, 224), antialias=antialias), tf.uint8)
        if crop == "random":
            image = tf.image.random_flip_left_right(image)
        return image, record["label"]

    def decode_batch(batch):
        images = tf.map_fn(
            lambda file: decode_image(file, 3), batch["image"], fn_output_signature="uint8"
        )
        return images, batch["label"]

    workload = get_workload(workload_name)
    records = tf.data.TFRecordDataset(ensure_shards(workload_name))
    pipelines = [
        records.map(decode_record, parallelism, deterministic=False)
        .batch(workload.batch_size)
        .prefetch(autotune)
        for parallelism in (autotune, resolve_thread_count())
    ]
    if crop is None:  # for small images, also parse and decode a whole batch in each map call
        batches = _create_batch_pipelines(tf, workload_name)[1]
        batches = batches.map(decode_batch, autotune, deterministic=False)
        pipelines.append(batches.prefetch(autotune))
    return _measure_fastest(
        pipelines, workload.batch_size, workload.record_count, max_seconds=IMAGE_RUN_SECONDS
    )


def measure_bucketing():
    import tensorflow as tf

    autotune = tf.data.AUTOTUNE
    parse_batch = _create_batch_parser(tf, workloads.DOCUMENT_FEATURES)
    records = tf.data.TFRecordDataset(workloads.ensure_document_shards(), buffer_size=1 << 18)
    specs = {"tokens": tf.io.FixedLenSequenceFeature((), tf.int64, allow_missing=True)}

    def parse_record(payload):
        return tf.io.parse_single_example(payload, specs)

    document_datasets = (
        records.map(parse_record, autotune),
        records.map(parse_record),
        records.batch(256)
        .map(parse_batch, autotune)
        .unbatch()
        .map(lambda document: {"tokens": tf.identity(document["tokens"])}),
    )
    pipelines = (
        documents.bucket_by_sequence_length(
            lambda document: tf.size(document["tokens"]),
            workloads.BUCKET_BOUNDARIES,
            workloads.BUCKET_BATCH_SIZES,
        )
        for documents in document_datasets
    )
    return max(
        measure_read_rate(functools.partial(pipeline.prefetch, autotune)) for pipeline in pipelines
    )


def measure_windows(include_frames, shuffle):
    """Measure a pipeline that decodes each frame once, and gathers all windows of an episode."""
    import tensorflow as tf

    autotune = tf.data.AUTOTUNE
    specs = {
        key: tf.io.FixedLenSequenceFeature([7], tf.float32, allow_missing=True)
        for key in workloads.STEP_FEATURES
    }
    if include_frames:
        specs["steps/image"] = tf.io.FixedLenSequenceFeature((), tf.string, allow_missing=True)

    def extract_windows(payload):
        steps = tf.io.parse_single_example(payload, specs)
        if include_frames:
            steps["steps/image"] = tf.map_fn(
                lambda file: tf.io.decode_jpeg(file, 3),
                steps["steps/image"],
                fn_output_signature=tf.uint8,
            )
        window_count = tf.shape(steps["steps/state"])[0] - 3
        step_indices = tf.range(window_count)[:, None] + tf.range(4)
        return {key: tf.gather(values, step_indices) for key, values in steps.items()}

    records = tf.data.TFRecordDataset(workloads.ensure_episode_shards(), buffer_size=1 << 20)
    windows = records.map(extract_windows, autotune)
    if shuffle:
        pipelines = [windows.unbatch().shuffle(1000).batch(64)]
    else:
        pipelines = [windows.unbatch().batch(64), windows.rebatch(64)]
    seconds = IMAGE_RUN_SECONDS if include_frames else RUN_SECONDS
    return max(
        measure_read_rate(functools.partial(pipeline.prefetch, autotune), 64, max_seconds=seconds)
        for pipeline in pipelines
    )


def measure_reading_only(workload_name):
    """Measure reading records, which verifies their CRCs, without parsing them."""
    import tensorflow as tf

    autotune = tf.data.AUTOTUNE
    paths, record_count = workloads.get_command_input(workload_name)
    batch_size = 64 if workload_name == "jpeg" else 4096

    def interleave_shards(buffer_size):
        return tf.data.Dataset.from_tensor_slices(paths).interleave(
            lambda path: tf.data.TFRecordDataset(path, buffer_size=buffer_size).batch(batch_size),
            num_parallel_calls=autotune,
            deterministic=False,
        )

    pipelines = [
        tf.data.TFRecordDataset(paths).batch(batch_size).prefetch(autotune),
        interleave_shards(None),
        interleave_shards(1 << 20),
    ]
    return _measure_fastest(pipelines, batch_size, record_count)


def _serialize_example(tf, row):
    features = {}
    for key, value in row.items():
        if isinstance(value, bytes):
            features[key] = tf.train.Feature(bytes_list=tf.train.BytesList(value=[value]))
        elif isinstance(value, float):
            features[key] = tf.train.Feature(float_list=tf.train.FloatList(value=[value]))
        else:
            integers = [value] if isinstance(value, int) else value.tolist()
            features[key] = tf.train.Feature(int64_list=tf.train.Int64List(value=integers))
    return tf.train.Example(features=tf.train.Features(feature=features)).SerializeToString()


def measure_write(workload_name, record_count):
    import tensorflow as tf

    rows = workloads.generate_rows(workload_name, record_count)

    def write_rows(output_directory):
        with tf.io.TFRecordWriter(str(output_directory / "x"), "") as writer:
            for row in rows:
                writer.write(_serialize_example(tf, row))

    return measure_job_rate(write_rows, record_count)


def measure_gzip_write(workload_name, record_count):
    import tensorflow as tf

    paths = ensure_shards(workload_name)
    payloads = list(itertools.islice(recordio.read_records(paths), record_count))

    def write_payloads(output_directory):
        with tf.io.TFRecordWriter(str(output_directory / "x"), "GZIP") as writer:
            for payload in payloads:
                writer.write(payload)

    return measure_job_rate(write_payloads, record_count)


def measure_filter_and_save(workload_name, key, use_batch_mask):
    """Measure filtering per record, or per batch with `use_batch_mask`. Only `key` is parsed."""
    import tensorflow as tf

    specs = {key: tf.io.FixedLenFeature((), tf.int64)}
    record_count = get_workload(workload_name).record_count
    if not use_batch_mask:
        record_count //= 4  # the per-record filter is much slower

    def is_selected(payloads):
        return tf.io.parse_example(payloads, specs)[key] % 2 == 1

    def save_filtered(output_directory):
        paths = ensure_shards(workload_name)
        records = tf.data.TFRecordDataset(paths, buffer_size=8 << 20).take(record_count)
        if use_batch_mask:
            batches = records.batch(1024).map(
                lambda batch: tf.boolean_mask(batch, is_selected(batch)), tf.data.AUTOTUNE
            )
        else:
            batches = records.filter(is_selected).batch(1024)
        with tf.io.TFRecordWriter(str(output_directory / "x")) as writer:
            for batch in batches.prefetch(tf.data.AUTOTUNE).as_numpy_iterator():
                for payload in batch:
                    writer.write(payload)

    return measure_job_rate(save_filtered, record_count)


def measure_convert():
    """Measure a typical conversion script, which decodes each photo to get its shape."""
    import tensorflow as tf

    source = workloads.ensure_photo_directory()

    def convert_photos(output_directory):
        with tf.io.TFRecordWriter(str(output_directory / "x")) as writer:
            for path in source.rglob("*.jpg"):
                photo = path.read_bytes()
                height, width, channels = tf.io.decode_jpeg(photo).shape
                row = {
                    "image": photo,
                    "label": 1,
                    "filename": path.name.encode(),
                    "height": height,
                    "width": width,
                    "channels": channels,
                }
                writer.write(_serialize_example(tf, row))

    return measure_job_rate(convert_photos, PHOTO_COUNT)
