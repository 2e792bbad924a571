"""`tercel models`."""

from tercel.cli.common import Json, print_json, print_table


def run_command(*, json: Json = False) -> None:
    """List the model presets and their initial weights."""
    from tercel.models.registry import list_initial_weights, list_presets

    rows = []
    for name, preset in list_presets().items():
        row = {"name": name, "task": preset.architecture.task, "backbone": preset.architecture.backbone}
        rows.append(row | {"image_size": preset.resize_config.size, "weights": list_initial_weights(name)[0]})
    if json:
        print_json({"models": rows})
    else:
        display_rows = [row | {"backbone": str(row["backbone"]).partition(".")[0]} for row in rows]  # fits 80 columns
        print_table([key.replace("_", " ") for key in rows[0]], [list(row.values()) for row in display_rows], 3)
        print("\nTraining starts from the weights shown. Models with coco weights can predict without training.")
