"""One of the two processes of test_hosts.py: `host.py PORT FOLDER NUMBER`."""

import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np

import jquant
from jquant.checkpoint import safetensors_files
from jquant.models.weights import state_dict
from tests.sharding.helpers import IDS, share


def count_reads():
    """A list that gets the size of everything that is read from a checkpoint."""
    sizes, read = [], safetensors_files.Entry.read

    def counted(*args):
        sizes.append((array := read(*args)).nbytes)
        return array

    safetensors_files.Entry.read = counted
    return sizes


def die_at(tensor):
    convert = state_dict.to_tensor

    def dying(name, array):
        if tensor in name:
            os.kill(os.getpid(), signal.SIGKILL)
        return convert(name, array)

    state_dict.to_tensor = dying


def main(port, folder, number):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, number, coordinator_bind_address=address, shutdown_timeout_seconds=2
    )
    mesh, sizes = jax.make_mesh((2,), ("model",)), count_reads()
    lm = jquant.load_model(folder / "packed", mesh=mesh, precision="exact")
    np.savez(
        folder / f"results-{number}",
        logits=lm.logits(IDS),
        sampled=lm.generate_ids(IDS, 1, temperature=100.0),
        held=share(lm.params),
        read=sum(sizes),
    )
    lm.save(folder / "saved")
    try:
        lm.save(folder)
    except OSError as error:
        print("Refused:", error, flush=True)

    if number == 1:
        die_at("layers.1")
    lm.params["model"]["norm"]["scale"] *= 2
    lm.save(folder / "saved")


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
