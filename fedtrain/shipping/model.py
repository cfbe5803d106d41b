"""What `load_model` returns: the export, and the Keras model behind it."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from fedtrain.config import Config
from fedtrain.config.options import Option, text
from fedtrain.errors import UserError
from fedtrain.runs import spreadsheet, storage
from fedtrain.serving import exported
from fedtrain.serving.predictor import ExportedModel
from fedtrain.system import references

if TYPE_CHECKING:
    from fedtrain.bridge import tf

FORMATS = ("keras", "onnx", "tflite")


class Predictor(ExportedModel):
    """A trained model that takes data in any form that training does, and goes into other files."""

    def __init__(
        self, run_dir: str | Path, model: str | Callable[..., object] | None = None
    ) -> None:
        """Opens a run's export. `model` is its --model, if that was an object or has moved."""
        super().__init__(run_dir)
        self._model = model

    @functools.cached_property
    def keras_model(self) -> tf.keras.Model:
        """The Keras model from what `encode` gives to `logits`. Building it runs a --model file."""
        from fedtrain.shipping import checks

        model = self._rebuilt()
        checks.check_keras_model(self, model, "The Keras model")
        return model

    def export(self, format: str, output: str | os.PathLike[str]) -> Path:
        """Writes the model as `keras`, `onnx` or `tflite`, if that agrees with the SavedModel."""
        Option(text, "", choices=FORMATS).checked("format", format)
        path = Path(output).expanduser()
        if path.is_dir() or self.folder.resolve() in path.resolve().parents:
            raise UserError(
                f"--output must name a file outside the export, such as model.{format}."
            )
        if format == "keras" and path.suffix != ".keras":
            raise UserError("Keras opens only a file that ends in .keras; change --output.")
        from fedtrain.shipping import files, onnx_graph

        if format == "onnx":
            onnx_graph.refuse_early(self.schema)
        with tempfile.TemporaryDirectory() as folder:
            written = Path(folder) / f"model.{format}"
            files.WRITERS[format](self, self.keras_model, written)
            with spreadsheet.writing(path), storage.replacing(path) as file:
                file.write(written.read_bytes())
        return path

    def model_options(self) -> dict[str, object]:
        """Returns the options that build the Keras model again, or refuses a run that has none."""
        options, weights = (
            exported.read_notes(self.folder).model,
            exported.read_weights(self.folder),
        )
        if options is None and self._model is None:
            raise UserError(
                f"{self.folder} does not say what its model is; name the whole run directory."
            )
        options = dict(options or {}) | ({} if self._model is None else {"model": self._model})
        if "model_fn" in options or "feature_columns" in options or weights.get("names"):
            raise UserError(
                "This Estimator run is more than a Keras model, because of its --model_fn, "
                "--feature_columns, --crosses, --num_buckets or --embedding_width. Use its "
                "SavedModel."
            )
        if options.get("model") is None:
            raise UserError("The run's model was a Python object; give it again as --model.")
        if self._model is None and _would_repeat_a_script(options["model"]):
            raise UserError(
                f"The run's model is {options['model']}, and fetching it would run that whole "
                'script again. Put its work under `if __name__ == "__main__":`, or give the '
                "function again as --model."
            )
        return options

    def _rebuilt(self) -> tf.keras.Model:
        from fedtrain import models
        from fedtrain.bridge import layers
        from fedtrain.models import named_inputs
        from fedtrain.runs.checkpoints import check_shapes

        options, weights = self.model_options(), exported.read_weights(self.folder)
        settings = Config.from_applicable(**options).resolved().select(models.ModelSettings)
        model = models.new_model(settings, self.schema)
        check_shapes(weights["weights"], layers.variables(model), self.folder)
        layers.set_weights(model, weights["weights"])
        return named_inputs.taking_them_apart(model, self.schema.inputs)


def _would_repeat_a_script(model: str) -> bool:
    is_loaded = references.is_in_memory(model, "--model")
    return not is_loaded and references.is_of_an_unguarded_script(model, "--model")
