"""The package's only import of TensorFlow Federated."""

from fedtrain.backends.federated.engines import tff_install
from fedtrain.bridge import tf
from fedtrain.errors import UserError, first_line
from fedtrain.system.quiet import quiet_import

try:
    with quiet_import():
        import tensorflow_federated as tff
except ImportError as error:
    raise UserError(f"{first_line(error)}: {tff_install.instructions()}") from error

__all__ = ["tf", "tff"]
