"""`tercel bench`."""

from tercel.cli.common import DeviceOptions, Json, get_overrides, print_json


def run_command(
    model: str | None = None,
    *,
    batch_size: int | None = None,
    image_size: int | None = None,
    device_config: DeviceOptions = None,
    json: Json = False,
) -> None:
    """Measure a model's training and prediction throughput.

    It needs no data and no download.

    Args:
        model: A name from `tercel models`. Default: the Mask R-CNN that `train` would choose.
        batch_size: Images per training step. Default: as in training.
        image_size: The input size in pixels. Default: the preset's image size.
    """
    from tercel.api.benchmark import bench

    result = bench(model, batch_size=batch_size, image_size=image_size, **get_overrides(device_config))
    if json:
        print_json(vars(result))
        return
    print(f"{result.model} at size {result.image_size} on {result.device} in {result.precision}, in images per second:")
    warmup_text = f"after {result.startup_seconds:.0f} s to warm up"
    print(f"{result.train:8.1f}  training at batch {result.batch_size}, {warmup_text}")
    print(f"{result.predict_one:8.1f}  predicting one file at a time")
    print(f"{result.predict_many:8.1f}  predicting many files")
